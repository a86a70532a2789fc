//! What a sandbox is made of: its namespaces, its root, Landlock, and what stays out of it under any grant.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::{SocketAddr, UnixListener};

use sandboxd_protocol::ErrorKind::Denied;
use sandboxd_tests::{Mode, Wire, World, in_every_mode};
use serde_json::{Value, json};

use crate::support::{Calls, DUMMY_SYSTEM_DIR, contains, probing, text, utf8, world_after};

in_every_mode!(
    the_namespaces_in_enforced_are_the_sandboxs_own,
    the_flags_in_enforced_match_what_the_kernel_does,
    only_the_workspace_is_writable_and_the_rest_is_not_there,
    private_directories_are_not_shared,
    dev_is_minimal_and_proc_and_sys_are_masked,
    landlock_refuses_what_the_mounts_allow,
    the_hosts_loopback_is_out_of_reach_unless_shared,
    the_socket_and_state_are_hidden_under_any_grant,
    run_proc_sys_and_dev_stay_private_under_a_grant_of_the_root,
    a_command_starts_with_default_signals_and_never_as_pid_1,
);

/// A sandbox that can run the probe, and its `enforced`.
fn with_network(world: &World, network: &str) -> (Wire, Value) {
    let mut wire = probing(world, json!({ "network": { "mode": network } }));
    let id = wire.run("true")["sandbox_id"].take();
    let enforced = wire.call("use_sandbox", json!({ "sandbox_id": id }))["enforced"].take();
    (wire, enforced)
}

fn the_namespaces_in_enforced_are_the_sandboxs_own(mode: Mode) {
    let world = World::new(mode);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = format!("connect-loopback {}", server.local_addr().unwrap().port());
    for (network, answer) in [("none", "ECONNREFUSED"), ("host", "ok")] {
        let (mut wire, enforced) = with_network(&world, network);
        assert_eq!(enforced["network"], network);
        wire.probe(&[(&connect, answer)]);

        // The kernel gives the kinds of namespace, as links such as `mnt:[4026531841]`.
        let links = wire.output("readlink /proc/self/ns/*");
        let own = links.lines().filter_map(|link| {
            let kind = link.split_once(':').unwrap().0;
            (link != utf8(&fs::read_link(format!("/proc/self/ns/{kind}")).unwrap())).then_some(kind)
        });
        let own: BTreeSet<_> = own.collect();
        let reported = enforced["namespaces"].as_array().unwrap().iter().map(|name| match text(name) {
            "mount" => "mnt",
            "network" => "net",
            name => name,
        });
        assert_eq!(reported.collect::<BTreeSet<_>>(), own);
        assert!(own.is_superset(&["cgroup", "ipc", "mnt", "pid", "uts"].into()), "{own:?}");
        assert_eq!((own.contains("net"), own.contains("user")), (network == "none", mode == Mode::Rootless));
        assert_eq!(wire.output("exec sort /proc/[0-9]*/comm"), "sbx-init\nsbx-keeper\nsort");
        assert_eq!(wire.output("getent hosts localhost $(uname -n) | wc -l"), "2");
    }
}

fn the_flags_in_enforced_match_what_the_kernel_does(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, enforced) = with_network(&world, "none");
    // With no flags, `unshare` changes nothing and needs no privilege, so only a filter can refuse it.
    let unshare = format!("probe call {} 0", libc::SYS_unshare);
    assert_eq!(world.on_host(&unshare), "ok");
    let observed = [
        ("seccomp", wire.output(&unshare) == "EPERM"),
        ("no_new_privs", wire.output("grep ^NoNewPrivs /proc/self/status | cut -f2") == "1"),
        ("capabilities_dropped", wire.output("grep ^Cap /proc/self/status | cut -f2 | uniq") == "0".repeat(16)),
    ];
    for (flag, holds) in observed {
        assert!(holds, "{flag} has no effect in the sandbox");
        assert_eq!(enforced[flag], holds, "{flag}");
    }
    // With CAP_DAC_OVERRIDE, a file's mode would not stop the command.
    wire.output("touch /tmp/open /tmp/closed; chmod 0 /tmp/closed");
    wire.probe(&[("read /tmp/open", "ok"), ("read /tmp/closed", "EACCES")]);
}

fn only_the_workspace_is_writable_and_the_rest_is_not_there(mode: Mode) {
    let world = world_after(mode, &format!("{DUMMY_SYSTEM_DIR}; touch /usr/src/file; chmod 666 /usr/src/file"));
    for path in ["outside/file", "shown/file", "granted/file", "home/notes"] {
        world.write(path, "host");
    }
    world.on_host("ln -s ../outside/file link");
    let mut wire = probing(&world, json!({ "filesystem": { "read": ["../shown"], "write": ["../granted"] } }));
    assert_eq!(wire.output("pwd"), utf8(&world.workspace));
    wire.probe(&[
        ("write file", "ok"),
        ("write ../granted/file", "ok"),
        ("read ../shown/file", "ok"),
        ("write ../shown/file", "EROFS"),
        ("remove ../shown/file", "EROFS"),
        ("link ../shown/file alias", "EXDEV"),
        ("read /usr/src/file", "ok"),
        ("write /usr/src/file", "EROFS"),
        ("write /new", "EROFS"),
        ("read ../outside/file", "ENOENT"),
        ("read link", "ENOENT"),
        ("read ~/notes", "ENOENT"),
        ("read /../../$PWD/../outside/file", "ENOENT"),
        ("list /var/log", "ENOENT"),
    ]);
    assert_eq!(world.on_host("cat file ../granted/file ../shown/file"), "probeprobehost");
    probing(&world, json!({ "profile": "read-only" })).probe(&[
        ("read file", "ok"),
        ("write file", "EROFS"),
        ("write /tmp/file", "ok"),
    ]);
}

fn private_directories_are_not_shared(mode: Mode) {
    let world = World::new(mode);
    let (mut one, mut other) = (probing(&world, json!({})), probing(&world, json!({})));
    let name = world.top.file_name().unwrap().to_str().unwrap();
    for dir in ["/tmp", "/var/tmp", "/dev/shm", "/run", utf8(&world.home)] {
        let path = format!("{dir}/{name}.file");
        one.probe(&[(&format!("write {path}"), "ok"), (&format!("read {path}"), "ok")]);
        other.probe(&[(&format!("read {path}"), "ENOENT")]);
        assert!(!fs::exists(path).unwrap());
    }
    let segment = |flags| format!("call {} 4242 4096 {flags}", libc::SYS_shmget);
    one.probe(&[(&segment(libc::IPC_CREAT | 0o600), "ok"), (&segment(0), "ok")]);
    other.probe(&[(&segment(0), "ENOENT")]);
    one.start("exec 3<>/dev/ptmx; echo ready; exec cat");
    assert_eq!(
        (one.output("echo /dev/pts/*"), other.output("ls /dev/pts")),
        ("/dev/pts/0 /dev/pts/ptmx".into(), "ptmx".into())
    );
}

fn dev_is_minimal_and_proc_and_sys_are_masked(mode: Mode) {
    let world = World::new(mode);
    let mut wire = probing(&world, json!({}));
    assert_eq!(
        wire.output("echo $(ls /dev)"),
        "fd full mqueue null ptmx pts random shm stderr stdin stdout tty urandom zero"
    );
    wire.probe(&[
        ("write /dev/null", "ok"),
        ("write /dev/new", "EROFS"),
        ("open /dev/tty", "ENXIO"),
        ("open /proc/cmdline", "EACCES"),
        ("open /proc/timer_list", "EACCES"),
        ("read /proc/cpuinfo", "ok"),
        ("write /proc/sys/kernel/hostname", "EROFS"),
        ("write /proc/self/comm", "ok"),
        ("read /sys/devices/system/cpu/online", "ok"),
        ("list /sys/class/block", "ENOENT"),
        ("list /sys/firmware", "ENOENT"),
    ]);
    let writable = r"awk '$5 ~ /^\/(sys|proc\/sys)/ && $6 !~ /^ro/' /proc/self/mountinfo";
    assert_eq!(wire.output(writable), "");
    assert_eq!(wire.output("nproc"), world.on_host("nproc"));
}

fn landlock_refuses_what_the_mounts_allow(mode: Mode) {
    let world = World::new(mode);
    let mut wire = probing(&world, json!({}));
    let options = wire.output("awk '$5 == \"/dev/shm\" { print $6 }' /proc/self/mountinfo");
    assert!(options.starts_with("rw") && !options.contains("noexec"), "{options}");
    wire.output("mkdir a b; touch a/file; cp /bin/true /dev/shm; cp /bin/true /tmp");
    wire.probe(&[
        ("execute /dev/shm/true", "EACCES"),
        ("execute /tmp/true", "ok"),
        // These two need the right to reparent.
        ("rename a/file b/file", "ok"),
        ("link b/file a/file", "ok"),
    ]);
}

fn the_hosts_loopback_is_out_of_reach_unless_shared(mode: Mode) {
    let world = World::new(mode);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let tcp = format!("connect-loopback {}", server.local_addr().unwrap().port());
    let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name(utf8(&world.top)).unwrap()).unwrap();
    let unix = format!("connect-abstract {}", world.top.display());
    assert_eq!(world.on_host(&format!("probe {unix}")), "ok");

    let mut wire = probing(&world, json!({}));
    wire.probe(&[(&tcp, "ECONNREFUSED"), (&unix, "ECONNREFUSED")]);
    assert_eq!(wire.output("grep -v ^Iface /proc/net/route | wc -l"), "0");

    let shared = json!({ "network": { "mode": "host" } });
    let abi = world.connect().call("create_sandbox", shared.clone())["enforced"]["landlock"].as_u64().unwrap();
    probing(&world, shared).probe(&[(&tcp, "ok"), (&unix, if abi >= 6 { "EPERM" } else { "ok" })]);
}

fn the_socket_and_state_are_hidden_under_any_grant(mode: Mode) {
    let world = World::new(mode);
    let neighbour = world.top.join("daemon/other.sock");
    let _listener = UnixListener::bind(&neighbour).unwrap();
    chown(&neighbour, Some(mode.uid()), Some(mode.uid())).unwrap();
    // So that it is not the mode that refuses.
    fs::set_permissions(world.top.join("daemon/state"), fs::Permissions::from_mode(0o755)).unwrap();
    assert_eq!(world.on_host("probe connect ../daemon/api.sock; probe list ../daemon/state"), "ok\nok");

    for grant in [world.top.clone(), world.top.join("daemon")] {
        let mut wire = probing(&world, json!({ "filesystem": { "write": [grant] } }));
        wire.probe(&[("connect ../daemon/other.sock", "ok"), ("list ../daemon/state", "EACCES")]);
        let ways =
            ["connect ../daemon/api.sock", "remove ../daemon/api.sock", "link ../daemon/api.sock ../daemon/alias"];
        for action in ways.into_iter().chain(["rename ../daemon/state ../daemon/moved", "rename ../daemon ../moved"]) {
            assert_ne!(wire.output(&format!("probe {action}")), "ok", "{action}");
        }
    }
    for path in ["daemon/api.sock", "daemon/state"] {
        let spec = json!({ "filesystem": { "read": [world.top.join(path)] } });
        world.connect().refuses("create_sandbox", spec, Denied, "daemon's own");
    }
}

fn run_proc_sys_and_dev_stay_private_under_a_grant_of_the_root(mode: Mode) {
    let world =
        world_after(mode, "mount -t tmpfs tmpfs /run; touch /run/dummy; mount -t tmpfs tmpfs /mnt; touch /mnt/dummy");
    let mut wire = probing(&world, json!({ "filesystem": { "read": ["/"] } }));
    wire.probe(&[
        ("read /mnt/dummy", "ok"),
        ("write /mnt/dummy", "EROFS"),
        ("read /run/dummy", "ENOENT"),
        ("list /sys/class/block", "ENOENT"),
        ("write file", "ok"),
    ]);
    assert_eq!(wire.output("cat /proc/1/comm; ls /dev | wc -l"), "sbx-init\n14");
    for path in ["/run", "/proc", "/proc/1/root/..", "/sys/class", "/dev"] {
        let error = wire.refusal("create_sandbox", json!({ "filesystem": { "read": [path] } }));
        assert!(error.kind == Denied || error.is_errno("EACCES"), "{path}: {error:?}");
    }
}

fn a_command_starts_with_default_signals_and_never_as_pid_1(mode: Mode) {
    // The daemon's own signals and descriptors are not passed on.
    let world = world_after(mode, "trap '' USR1 INT; exec 7</dev/null");
    let mut wire = world.connect();
    let mut run = |program: &str, args: &[&str]| {
        text(&wire.call("run_command", json!({ "command": program, "args": args }))["stdout"]).to_owned()
    };
    let status = run("cat", &["/proc/self/status"]);
    contains(&status, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
    assert!(!status.contains("\nPid:\t1\n"));
    assert_eq!(run("ls", &["/proc/self/fd"]), "0\n1\n2\n3\n");
}
