//! When the sandbox is why a command failed, `sbx` names the rule, and a flag that really lifts it.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;

use rustix::mount::{MountFlags, UnmountFlags};
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode, unshare_mounts, with_small_disk};
use serde_json::json;

use crate::commands::REPOSITORY;
use crate::support::{Calls, DUMMY_SYSTEM_DIR, contains, failed, world_after};

in_every_mode!(
    the_flag_in_a_hint_lifts_the_refusal,
    other_failures_get_no_hint_or_an_honest_one,
    a_hung_mount_delays_no_result,
    a_full_disk_is_named
);

fn the_flag_in_a_hint_lifts_the_refusal(mode: Mode) {
    let world = world_after(mode, DUMMY_SYSTEM_DIR);
    world.on_host(&format!("{REPOSITORY}; git worktree add -q ../side"));
    for path in ["outside/a file", "shown/file", "home/.ssh/id", "home/notes", "home/.rustup/file", "workspace/.envrc"]
    {
        world.write(path, "dummy");
    }
    let cases = [
        ("", "git remote add origin ../elsewhere", "filesystem.protect"),
        ("", "echo >.git/hooks/pre-commit", "filesystem.protect"),
        ("", "touch edited; mv edited .envrc", "filesystem.protect"),
        ("", "touch /usr/src/new", "filesystem.system"),
        ("", "mkdir -p /usr/src/a/b", "filesystem.system"),
        ("", "echo >~/.rustup/file", "filesystem.toolchains"),
        ("", "cat '../outside/a file'", "has its own /tmp"),
        ("", "touch ../side/new", "placeholder"),
        ("", "cat ~/notes", "has its own"),
        ("", "cat ~/.ssh/id", "filesystem.hide"),
        ("", "probe read .", "has its own /tmp"),
        ("--ro ~", "cat ~/.ssh/id", "filesystem.hide"),
        ("--ro ../shown", "rm ../shown/file", "--ro shows"),
        ("--profile read-only", "touch new", "filesystem.workspace_access"),
    ];
    for (flags, script, rule) in cases {
        let run = |more: &str| {
            let line = format!(r#"sbx run {flags} {more} -- bash -c "$0""#);
            finish(world.command("bash").args(["-c", &line, script]))
        };
        let refused = run("");
        let hint = refused.stderr.lines().find(|line| line.starts_with("sbx: denied"));
        let hint = hint.unwrap_or_else(|| panic!("{script} got no hint: {refused:#?}"));
        contains(hint, rule);
        let lifted = run(hint.split('`').nth(1).unwrap());
        assert!(refused.code != Some(0) && lifted.code == Some(0), "{script}: {hint}: {lifted:#?}");
    }
}

fn other_failures_get_no_hint_or_an_honest_one(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/.envrc", "");
    let own_faults =
        ["cat missing", "cat /usr/missing", "no-such-program", "touch f; chmod 0 f; cat f", "echo >.envrc; true"];
    for script in own_faults {
        let ran = world.run(&[], script);
        assert!(!ran.stderr.is_empty() && !ran.stderr.contains("sbx:"), "{ran:#?}");
    }
    failed(&world.run(&[], "unshare --user true"), 1, &["namespaces", "no flag lifts it"]);
    failed(&world.run(&["--tmp-size", "1M"], "head -c 2M /dev/zero | tee /tmp/file >/dev/null"), 1, &["--tmp-size"]);
    let complaint = "echo 'connect: Network is unreachable' >&2; exit 1";
    failed(&world.run(&[], complaint), 1, &["network.mode", "--net host"]);
    assert!(!world.run(&["--net", "host"], complaint).stderr.contains("sbx:"));
}

fn a_hung_mount_delays_no_result(mode: Mode) {
    unshare_mounts();
    // A FUSE mount whose server never answers.
    let server = File::options().read(true).write(true).open("/dev/fuse").expect("this test needs FUSE");
    let world = World::with(mode, |_, top| {
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other", server.as_raw_fd());
        fs::create_dir(top.join("hung")).unwrap();
        let options = CString::new(options).unwrap();
        rustix::mount::mount("dead", top.join("hung"), "fuse", MountFlags::empty(), &*options).unwrap();
    });
    // Dropped before the world, whose removal would hang too.
    let (server, hung) = (server, world.top.join("hung"));
    let path = format!("/usr/bin:/bin:{}/bin", hung.display());
    let (mut wire, _) = world.sandbox(json!({ "caller_env": { "HOME": world.home, "PATH": path } }));
    assert_eq!(wire.run("cat ../hung/file")["exit_code"], 1);
    assert_eq!(wire.run("no-such-program")["exit_code"], 127);
    assert_eq!(wire.refusal("read_file", json!({ "path": hung.join("file") })).errno.as_deref(), Some("ENOENT"));
    wire.refusal("run_command", json!({ "command": "true", "cwd": hung.join("dir") }));
    assert_eq!(wire.output("echo next"), "next");
    // Other hints are still given.
    world.write("home/notes", "");
    eventually("a hint comes", || wire.run("cat ~/notes")["denials"][0]["kind"] == "file");
    drop(server);
    rustix::mount::unmount(&hung, UnmountFlags::DETACH).unwrap();
}

fn a_full_disk_is_named(mode: Mode) {
    let check = |world: &World, flags: &[&str], words: &str| {
        for script in ["head -c 1M /dev/zero >big", "head -c 1M /dev/zero | tee big >/dev/null"] {
            let ran = world.run(flags, script);
            failed(&ran, 1, &[words]);
            assert!(!ran.stderr.contains("--tmp-size"), "{ran:#?}");
            world.on_host("rm -f big; sbx ls -q | xargs -r sbx rm --discard");
        }
    };
    with_small_disk(mode, "workspace", |world| {
        check(world, &[], &format!("the host's disk that holds {} is full", world.workspace.display()));
    });
    with_small_disk(mode, "daemon/state", |world| check(world, &["--cow"], "the daemon's state directory"));
}
