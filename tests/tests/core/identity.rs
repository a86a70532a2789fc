//! No command runs as host uid 0, and files land with the owner that a person would expect.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use sandboxd_protocol::ErrorKind::{Denied, Unsupported};
use sandboxd_tests::{Mode, World, eventually, in_every_mode, in_privileged_modes};
use serde_json::json;

use crate::host;
use crate::support::{
    Calls, DUMMY_SYSTEM_DIR, OTHER, RESERVED, command_uid, configure, contains, failed, has, probing, world_after,
};

in_every_mode!(commands_run_as_the_caller_or_the_reserved_id, commands_have_no_capabilities);
in_privileged_modes!(system_directories_keep_their_owners);

/// A workspace on a filesystem that cannot be ID-mapped.
const UNMAPPABLE: &str = "mount -t ramfs -o mode=777 ramfs $TOP/workspace";

fn owner(world: &World, path: &str) -> (u32, u32) {
    let metadata = world.top.join(path).metadata().unwrap();
    (metadata.uid(), metadata.gid())
}

fn commands_run_as_the_caller_or_the_reserved_id(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({}));
    let uid = command_uid(mode);
    assert_eq!(wire.output("mkdir d; touch d/f; id -u; id -G; stat -c %u d/f"), format!("{uid}\n{uid}\n{uid}"));
    assert_eq!(owner(&world, "workspace/d/f"), (mode.uid(), mode.uid()));
    assert_eq!(wire.output("whoami; id -gn"), "sandbox\nsandbox");

    wire.start("echo ready; exec sleep 600");
    eventually("the command runs", || host::named(&world, "sleep").len() == 1);
    for field in ["Uid", "Gid"] {
        let on_host = host::status(host::named(&world, "sleep")[0], field).unwrap();
        assert_eq!(on_host, vec![uid.to_string(); 4].join("\t"));
    }
    let enforced = &wire.call("use_sandbox", json!({ "sandbox_id": id }))["enforced"];
    assert_eq!(enforced["uid"], uid);
    assert_eq!(enforced["id_mapping"] == true, mode == Mode::Root);
}

fn commands_have_no_capabilities(mode: Mode) {
    let world = World::new(mode);
    let mut wire = probing(&world, json!({}));
    for process in ["self", "1", "$PPID"] {
        let fields = wire.output(&format!("grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/{process}/status | cut -f2"));
        assert_eq!(fields, format!("{}1\n2", "0000000000000000\n".repeat(5)), "{process}");
    }
    let set_uid = |uid| format!("probe call {} {uid}", libc::SYS_setuid);
    assert_ne!(wire.output(&set_uid(0)), "ok");
    assert_eq!(wire.output(&set_uid(command_uid(mode))), "ok");
}

fn system_directories_keep_their_owners(mode: Mode) {
    let world = world_after(mode, &format!("{DUMMY_SYSTEM_DIR}; cd /usr/src; touch public secret; chmod 600 secret"));
    let mut wire = probing(&world, json!({}));
    assert_eq!(wire.output("stat -c %u /etc/passwd /etc /usr/bin/env /usr/src/secret"), "0\n0\n0\n0");
    wire.probe(&[("read /usr/src/secret", "EACCES"), ("read /usr/src/public", "ok")]);
}

#[test]
fn each_of_roots_grants_is_mapped_from_its_own_owner() {
    let world = World::new(Mode::Root);
    world.on_host(&format!(
        "mkdir ../cache; echo a >old; touch third; chmod 600 old third; chown {OTHER}:61003 . old; chown 61004 third"
    ));
    let before = fs::metadata(world.workspace.join("old")).unwrap();
    let mut wire = probing(&world, json!({ "filesystem": { "write": [world.top.join("cache")] } }));
    wire.probe(&[("read old", "ok"), ("write new", "ok"), ("write ../cache/new", "ok"), ("read third", "EACCES")]);
    assert_eq!(owner(&world, "workspace/new"), (OTHER, 61003));
    assert_eq!(owner(&world, "cache/new"), (0, 0));
    // A chown, even one that was undone, would show in the change time.
    let now = fs::metadata(world.workspace.join("old")).unwrap();
    assert_eq!((now.uid(), now.ctime(), now.ctime_nsec()), (OTHER, before.ctime(), before.ctime_nsec()));
}

#[test]
fn the_reserved_id_is_configurable() {
    let world = World::with(Mode::Root, |command, top| configure(command, top, "reserved_id = 61009"));
    assert_eq!(world.run(&[], "touch f; id -u").success(), "61009");
    assert_eq!(owner(&world, "workspace/f"), (0, 0));
    for id in [0, 65534] {
        let config = world.write("bad.toml", format!("reserved_id = {id}"));
        let mut daemon = world.command("sandboxd");
        daemon.args(["--socket", "s", "--state-dir", "state", "--exit-when-idle", "1ms", "--config"]).arg(config);
        failed(&sandboxd_tests::finish(&mut daemon), 1, &["reserved_id"]);
    }
}

#[test]
fn root_can_run_as_another_user_but_not_as_itself() {
    let world = World::new(Mode::Root);
    let as_other = ["--user", &OTHER.to_string()];
    failed(&world.run(&as_other, "touch f"), 1, &["Permission denied"]);
    chown(&world.workspace, Some(OTHER), None).unwrap();
    assert_eq!(world.run(&as_other, "touch f ~/f; id -u; id -G").success(), format!("{OTHER}\n{OTHER}"));
    assert_eq!(owner(&world, "workspace/f"), (OTHER, OTHER));
    for uid in [0, u32::MAX] {
        world.connect().refuses("create_sandbox", json!({ "user": uid }), Denied, "uid 0");
    }
}

#[test]
fn an_unmappable_workspace_falls_back_to_uid_0_and_says_so() {
    let dummies = "cd /usr/src; mkdir -m 700 keys; touch public secret keys/a; chmod 600 secret";
    let world = world_after(Mode::Root, &format!("{UNMAPPABLE}; {DUMMY_SYSTEM_DIR}; {dummies}"));
    let ran = world.run(&[], "touch f; id -u; grep CapPrm /proc/self/status");
    contains(&ran.stderr, "uid 0 without capabilities");
    contains(&ran.stderr, "--user UID");
    assert_eq!(ran.success(), "0\nCapPrm:\t0000000000000000");

    let created = world.connect().call("create_sandbox", json!({ "workspace": world.workspace }));
    assert!(created["enforced"]["uid"] == 0 && created["enforced"]["id_mapping"].is_null(), "{created:#}");
    let mut wire = probing(&world, json!({}));
    wire.probe(&[
        ("read /usr/src/secret", "EACCES"),
        ("read /usr/src/keys/a", "EACCES"),
        ("write /usr/src/public", "EROFS"),
        ("write /proc/sys/kernel/hostname", "EROFS"),
        ("read /usr/src/public", "ok"),
        (&format!("call {} -100 /usr/src/secret 0o644", libc::SYS_fchmodat), "EROFS"),
        (&format!("call {} -100 f 0o4755", libc::SYS_fchmodat), "EPERM"),
        ("open /proc/1/mem", "EACCES"),
        // The mode that it has anyway.
        (&format!("call {} -100 /proc/uptime 0o444", libc::SYS_fchmodat), "EROFS"),
        ("write /proc/self/comm", "ok"),
    ]);

    // The fallback is for that filesystem alone.
    let ran = world.connect().call("run_command", json!({ "command": "id -u", "sandbox": {} }));
    assert!(ran["stdout"] == format!("{RESERVED}\n") && ran["enforced"]["uid"] == RESERVED, "{ran:#}");
}

#[test]
fn root_without_cap_sys_admin_falls_back_too() {
    let world = world_after(Mode::Root, r#"set -- setpriv --bounding-set=-sys_admin "$@""#);
    let ran = world.run(&[], "touch f; id -u; grep CapPrm /proc/self/status");
    contains(&ran.stderr, "uid 0 without capabilities");
    assert_eq!(ran.success(), "0\nCapPrm:\t0000000000000000");
    let strict = json!({ "profile": "strict", "layers": { "cgroup": "optional" } });
    world.connect().refuses("create_sandbox", strict, Unsupported, "CAP_SYS_ADMIN");
}

#[test]
fn strict_refuses_an_unmappable_workspace_and_names_the_way_out() {
    let world = world_after(Mode::Root, UNMAPPABLE);
    let mut spec = json!({ "profile": "strict", "workspace": world.workspace, "layers": { "cgroup": "optional" } });
    let mut wire = world.connect();
    wire.refuses("create_sandbox", spec.clone(), Unsupported, "--user UID");
    spec["user"] = json!(OTHER);
    let ran = wire.call("run_command", json!({ "command": "touch f; id -u", "sandbox": spec }));
    has(&ran, json!({ "stdout": format!("{OTHER}\n"), "stderr": "" }));
}
