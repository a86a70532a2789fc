//! A caller gains nothing through the daemon, and callers are kept apart.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;

use sandboxd_client::Client;
use sandboxd_protocol::ErrorKind::{Denied, Io, LimitExceeded, NotFound};
use sandboxd_tests::{Mode, USER, Wire, World, finish, in_every_mode, in_modes};
use serde_json::json;

use crate::cgroups::Delegated;
use crate::host;
use crate::support::{Calls, OTHER, RESERVED, after, configure, failed, has, probing, sbx, utf8};

in_every_mode!(
    a_peer_in_another_pid_namespace_is_refused_unless_configured,
    the_number_of_sandboxes_has_a_ceiling,
    ceilings_cut_defaults_and_refuse_more,
    the_worker_is_the_caller_and_only_one_thread_clones,
);
in_modes!(paths_are_opened_with_the_callers_rights: user = User, rootless = Rootless);
in_modes!(only_root_chooses_a_user: user = User, rootless = Rootless);

fn connect_as(world: &World, uid: u32) -> Wire {
    Wire(Client::over(world.socket_as(uid).unwrap()))
}

#[test]
fn users_of_one_daemon_are_kept_apart() {
    let world = World::new(Mode::User);
    let (mut own, id) = world.sandbox(json!({ "name": "mine" }));
    let pid = own.start("echo private >/tmp/f; echo ready; exec cat");
    for (uid, runs_as) in [(OTHER, OTHER), (0, RESERVED)] {
        let mut other = connect_as(&world, uid);
        assert_eq!(other.call("list_sandboxes", json!({}))["sandboxes"], json!([]));
        assert_eq!(other.call("list_processes", json!({ "all": true }))["processes"], json!([]));
        for method in ["use_sandbox", "destroy_sandbox", "subscribe"] {
            other.refuses(method, json!({ "sandbox_id": id }), NotFound, &id);
        }
        for method in ["kill_process", "read_process_output", "write_process_input", "process_stats", "attach"] {
            other.refuses(method, json!({ "pid": pid }), NotFound, "pid");
        }
        other.call("create_sandbox", json!({ "name": "mine" }));
        let ran = other.call("run_command", json!({ "sandbox_id": "mine", "command": "id -u; cat /tmp/f" }));
        has(&ran, json!({ "stdout": format!("{runs_as}\n"), "exit_code": 1 }));
    }
    assert_eq!(host::named(&world, host::WORKER).len(), 3);
    assert_eq!(own.output("id -u; cat /tmp/f"), format!("{USER}\nprivate"));
    assert_eq!(own.call("process_stats", json!({ "pid": pid }))["status"], "running");
}

fn paths_are_opened_with_the_callers_rights(mode: Mode) {
    let world = World::new(mode);
    let (locked, inner) = (world.top.join("locked"), world.top.join("locked/inner"));
    let profile = world.write("locked/inner/profile.toml", "[env]\nset = { SEEN = 'yes' }\n");
    chown(&locked, Some(OTHER), Some(OTHER)).unwrap();
    let specs = [
        json!({ "workspace": inner }),
        json!({ "filesystem": { "read": [inner] } }),
        json!({ "filesystem": { "write": [profile] } }),
        json!({ "profile": profile }),
    ];
    let mut wire = world.connect();
    for spec in specs {
        fs::set_permissions(&locked, Permissions::from_mode(0o700)).unwrap();
        let error = wire.refusal("create_sandbox", spec.clone());
        assert!(error.kind == Io && error.is_errno("EACCES") && error.message.contains(utf8(&inner)), "{error:?}");
        fs::set_permissions(&locked, Permissions::from_mode(0o755)).unwrap();
        wire.call("create_sandbox", spec);
    }

    // A grant shows a path. It changes no owner or mode.
    for (name, permissions) in [("secret", 0o600), ("public", 0o644)] {
        fs::write(locked.join(name), "dummy").unwrap();
        fs::set_permissions(locked.join(name), Permissions::from_mode(permissions)).unwrap();
    }
    probing(&world, json!({ "filesystem": { "write": [locked] } })).probe(&[
        ("read ../locked/secret", "EACCES"),
        ("write ../locked/public", "EACCES"),
        ("write ../locked/new", "EACCES"),
        ("read ../locked/public", "ok"),
    ]);
}

#[test]
fn a_callers_groups_count_and_the_daemons_do_not() {
    let world = World::new(Mode::User);
    let file = world.write("team/inner/file", "shared");
    chown(world.top.join("team"), Some(OTHER), Some(OTHER)).unwrap();
    fs::set_permissions(world.top.join("team"), Permissions::from_mode(0o750)).unwrap();
    let run_with = |groups: &str| {
        let mut command = world.command("setpriv");
        command.uid(0).gid(USER).args([&format!("--reuid={USER}"), groups]);
        finish(command.args(["sbx", "run", "--ro", utf8(&file), "--", "cat", utf8(&file)]))
    };
    assert_eq!(run_with(&format!("--groups={OTHER}")).success(), "shared");
    failed(&run_with("--clear-groups"), 125, &["permission denied"]);
    assert_eq!(world.run(&[], "id -G").success(), USER.to_string());
}

fn only_root_chooses_a_user(mode: Mode) {
    let world = World::new(mode);
    for uid in [0, OTHER, RESERVED] {
        world.connect().refuses("create_sandbox", json!({ "user": uid }), Denied, "only root");
    }
    assert_eq!(world.run(&["--user", &USER.to_string()], "id -u").success(), USER.to_string());
}

fn a_peer_in_another_pid_namespace_is_refused_unless_configured(mode: Mode) {
    let from_afar = |world: &World| {
        finish(&mut after(r#"set -- unshare --pid --fork "$@""#, mode.uid(), &world.sbx(&["run", "--", "echo", "hi"])))
    };
    let world = World::new(mode);
    failed(&from_afar(&world), 125, &["another PID namespace", "allow_other_pid_namespaces"]);
    sbx(&world, &["ls"]).success();

    // Even a sandbox that is handed a second name for the socket is refused.
    fs::hard_link(world.daemon.socket(), world.workspace.join("api.sock")).unwrap();
    let inside = world.run(&["--ro", "../bin"], "sbx --socket api.sock ls");
    assert!(inside.code == Some(125) && inside.stdout.is_empty(), "{inside:#?}");

    let world = World::with(mode, |command, top| configure(command, top, "allow_other_pid_namespaces = true"));
    assert_eq!(from_afar(&world).success(), "hi");
}

#[test]
fn only_the_owner_may_connect_by_default() {
    let world = World::new(Mode::Rootless);
    assert_eq!(world.daemon.socket().metadata().unwrap().mode() & 0o777, 0o600);
    assert_eq!(world.socket_as(OTHER).unwrap_err().kind(), std::io::ErrorKind::PermissionDenied);
    assert_eq!(world.connect().call("hello", json!({}))["rootless"], true);
}

#[test]
fn a_rootless_daemon_serves_its_user_alone() {
    let world = World::with(Mode::Rootless, |command, _| _ = command.args(["--socket-mode", "666"]));
    for uid in [OTHER, 0] {
        connect_as(&world, uid).refuses("hello", json!({}), Denied, "alone");
    }
    world.connect().call("hello", json!({}));
}

#[test]
fn the_reserved_id_cannot_connect() {
    let world = World::new(Mode::Root);
    connect_as(&world, RESERVED).refuses("hello", json!({}), Denied, "reserved");
    connect_as(&world, OTHER).call("hello", json!({}));
}

#[test]
fn a_client_refuses_another_users_daemon() {
    let world = World::with(Mode::Rootless, |command, _| _ = command.args(["--socket-mode", "666"]));
    failed(&finish(world.sbx(&["ls"]).uid(OTHER).gid(OTHER)), 125, &["neither you nor root"]);
    sbx(&world, &["ls"]).success();
}

fn the_number_of_sandboxes_has_a_ceiling(mode: Mode) {
    let config = format!("[ceilings]\nsandboxes = 1\n[users.{}]\nsandboxes = 2\n", mode.uid());
    let world = World::with(mode, |command, top| configure(command, top, &config));
    let mut wire = world.connect();
    assert_eq!(wire.call("hello", json!({}))["limits"]["sandboxes"], 2);
    wire.call("create_sandbox", json!({ "name": "a" }));
    wire.call("create_sandbox", json!({ "network": { "mode": "host" } }));
    wire.refuses("create_sandbox", json!({}), LimitExceeded, "ceiling");
    wire.call("destroy_sandbox", json!({ "sandbox_id": "a" }));
    wire.call("create_sandbox", json!({}));
    if mode != Mode::Rootless {
        let mut other = connect_as(&world, OTHER);
        other.call("create_sandbox", json!({}));
        other.refuses("create_sandbox", json!({}), LimitExceeded, "ceiling");
    }
}

fn ceilings_cut_defaults_and_refuse_more(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "[ceilings]\nmemory = '128M'\npids = 40\ncpus = 1\n") else { return };
    let mut wire = daemon.world.connect();
    has(&wire.call("create_sandbox", json!({}))["enforced"], json!({ "memory": 128 << 20, "pids": 40, "cpus": 1.0 }));
    for limits in [json!({ "memory": "129M" }), json!({ "pids": 41 }), json!({ "cpus": 1.5 })] {
        wire.refuses("create_sandbox", json!({ "limits": limits }), LimitExceeded, "ceiling");
    }
    assert_eq!(wire.call("create_sandbox", json!({ "limits": { "pids": 39 } }))["enforced"]["pids"], 39);
    let mut capped = probing(&daemon.world, json!({ "layers": { "cgroup": "optional" } }));
    capped.probe(&[("threads 60", "EAGAIN"), ("threads 10", "ok")]);
    for (mebibytes, exit_code) in [(160, 137), (32, 0)] {
        assert_eq!(capped.run(&format!("probe hold {mebibytes}"))["exit_code"], exit_code, "{mebibytes} MiB");
    }
}

fn the_worker_is_the_caller_and_only_one_thread_clones(mode: Mode) {
    let world = World::new(mode);
    world.sandbox(json!({})).0.start("echo ready; exec cat");
    let worker = host::named(&world, host::WORKER)[0];
    assert_eq!(host::status(worker, "Uid").unwrap(), vec![mode.uid().to_string(); 4].join("\t"));
    // Root's keeps CHOWN, DAC_OVERRIDE, DAC_READ_SEARCH and FOWNER.
    let capabilities = if mode == Mode::Root { "000000000000000f" } else { "0000000000000000" };
    assert_eq!(host::status(worker, "CapPrm").unwrap(), capabilities);
    let reaper = host::named(&world, "sbx-keeper")[0];
    let init = host::status(reaper, "PPid").unwrap().parse().unwrap();
    for pid in [world.daemon.id(), init, reaper] {
        assert_eq!(host::status(pid, "Threads").unwrap(), "1");
    }
}

#[test]
fn a_sandbox_that_has_ended_leaves_room_at_once() {
    let world = World::with(Mode::User, |command, top| configure(command, top, "[ceilings]\nsandboxes = 1\n"));
    let mut wire = world.connect();
    for _ in 0..40 {
        assert_eq!(wire.call("run_command", json!({ "command": "true", "sandbox": {} }))["exit_code"], 0);
    }
}
