//! When the sandbox is why a command failed, `sbx` names the rule, and a flag that really lifts it.

use sandboxd_tests::{Mode, World, finish, in_every_mode};

use crate::commands::REPOSITORY;
use crate::support::{DUMMY_SYSTEM_DIR, contains, failed, world_after};

in_every_mode!(the_flag_in_a_hint_lifts_the_refusal, other_failures_get_no_hint_or_an_honest_one);

fn the_flag_in_a_hint_lifts_the_refusal(mode: Mode) {
    let world = world_after(mode, DUMMY_SYSTEM_DIR);
    world.on_host(REPOSITORY);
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
