//! When the sandbox is why a command failed, `sbx` names the rule, and a flag that really lifts it.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixListener;

use rustix::mount::{MountFlags, UnmountFlags};
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode, unshare_mounts, with_small_disk};
use serde_json::json;

use crate::commands::REPOSITORY;
use crate::support::{Calls, DUMMY_SYSTEM_DIR, OTHER, contains, failed, utf8, world_after};

in_every_mode!(
    the_flag_in_a_hint_lifts_the_refusal,
    other_failures_get_no_hint_or_an_honest_one,
    no_hint_offers_a_directory_of_secrets,
    a_command_that_succeeds_is_told_what_was_left_undone,
    a_socket_needs_a_writable_grant,
    a_hung_mount_delays_no_result,
    a_full_disk_is_named
);

fn the_flag_in_a_hint_lifts_the_refusal(mode: Mode) {
    // A device that anyone may open, and that no sandbox has by itself.
    let world = world_after(mode, &format!("{DUMMY_SYSTEM_DIR}; mount --bind /dev/zero /dev/fuse"));
    world.on_host(&format!("{REPOSITORY}; git worktree add -q ../side"));
    let files = ["outside/a file", "shown/file", "home/.ssh/id", "home/.ssh/id.pub", "home/notes", "home/.rustup/file"];
    for path in files.into_iter().chain(["workspace/.envrc"]) {
        world.write(path, "dummy");
    }
    world.on_host(
        r#"mkdir -p ~/env/bin; cp /bin/true ~/env/bin/run; printf '#!%s' ~/env/bin/run >script; chmod +x script
        git init -q --separate-git-dir ../apart.git ../apart
        git clone -q --shared . ../borrower; git clone -q --shared ../borrower ../second
        git init -q ../linked; mv ../linked/.git ../linked.git; ln -s ../linked.git ../linked/.git"#,
    );
    let cases = [
        ("", "echo >.git/hooks/pre-commit", "filesystem.protect"),
        ("", "touch edited; mv edited .envrc", "filesystem.protect"),
        ("", "touch /usr/src/new", "filesystem.system"),
        ("", "mkdir -p /usr/src/a/b", "filesystem.system"),
        ("", "echo >~/.rustup/file", "filesystem.toolchains"),
        ("", "cat '../outside/a file'", "has its own /tmp"),
        ("", "touch ../side/new", "placeholder"),
        ("", "cat ~/notes", "has its own"),
        ("", "echo >../outside/new", "lets commands make files"),
        ("", "cat ~/.ssh/id.pub", "public file"),
        ("--ro ~", "cat ~/.ssh/id.pub", "public file"),
        ("--ro ~", "echo >~/notes", "--ro shows"),
        ("", "./script", "has its own"),
        ("", "ls /dev/full /dev/fuse", "--device"),
        ("--workspace ../apart", "cd ../apart; git config user.name a", ".git leads there"),
        ("--workspace ../linked", "cd ../linked; git status", ".git leads there"),
        ("--workspace ../second", "cd ../second; git log", ".git leads there"),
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
    world.write("home/notes", "");
    let own_faults =
        ["cat missing", "cat /usr/missing", "no-such-program", "touch f; chmod 0 f; cat f", "cat ~/notes; true"];
    for script in own_faults {
        let ran = world.run(&[], script);
        assert!(!ran.stderr.is_empty() && !ran.stderr.contains("sbx:"), "{ran:#?}");
    }
    let install = world.run(&[], "apt-get install --no-download no-such-package");
    failed(&install, 100, &["`--root` or `--image NAME`"]);
    assert!(!install.stderr.contains("`--rw"), "{install:#?}");
    failed(&world.run(&[], "unshare --user true"), 1, &["namespaces", "`--nested`"]);
    failed(&world.run(&["--tmp-size", "1M"], "head -c 2M /dev/zero | tee /tmp/file >/dev/null"), 1, &["--tmp-size"]);
    let complaint = "echo 'connect: Network is unreachable' >&2; exit 1";
    failed(&world.run(&[], complaint), 1, &["network.mode", "--net host"]);
    assert!(!world.run(&["--net", "host"], complaint).stderr.contains("sbx:"));
}

fn no_hint_offers_a_directory_of_secrets(mode: Mode) {
    let world = World::new(mode);
    for path in [".ssh/id", ".aws/config", ".config/tool/token", ".cargo/credentials.toml", ".cargo/other"] {
        world.write(world.home.join(path), "dummy");
    }
    world.write("home/.pip/pip.conf", "[global]\npassword = dummy");
    let scripts = ["cat ~/.ssh/id", "cat ~/.ssh/missing.pub", "ls ~/.ssh", "cat ~/.aws/config", "ls ~/.aws/missing"];
    let unseen = [
        "ls ~/.config",
        "ls ~/.config/tool",
        "ls ~/.pip/missing",
        "ls ~/.config/missing",
        "ls ~/.cargo",
        "ls ~/.cargo/missing",
    ];
    let cases = scripts.iter().flat_map(|script| [(&[][..], script), (&["--ro", "~"], script)]);
    for (flags, script) in cases.chain(unseen.iter().map(|script| (&[][..], script))) {
        let ran = world.run(flags, script);
        assert!(ran.code != Some(0) && !ran.stderr.contains("`--r"), "{flags:?} {script}: {ran:#?}");
    }
    contains(world.run(&[], "cat ~/.ssh/id").stderr, "holds secrets");
    let new_file = world.run(&["--ro", "~"], "touch ~/new");
    failed(&new_file, 1, &[&format!("make it on the host first, and add `--rw {}/new`", world.home.display())]);
    world.on_host("touch ~/new; sbx run --ro ~ --rw ~/new -- touch ~/new");
}

fn a_command_that_succeeds_is_told_what_was_left_undone(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!(
        "{REPOSITORY}; mkdir .vscode; echo 1 >.vscode/settings.json; git add .; git commit -qm 1
        git branch first; echo 2 >.vscode/settings.json; git commit -qam 2; git branch second"
    ));
    let flag_in = |text: &str| text.split('`').nth(1).unwrap_or_else(|| panic!("no flag in {text}")).to_owned();
    let stale = world.run(&[], "git switch -q first");
    world.on_host(&format!("git switch -qf second; sbx run {} -- git switch -q first", flag_in(&stale.stderr)));
    assert_eq!(world.on_host("git status --short; cat .vscode/settings.json"), "1");

    for (script, made, on_host) in [
        ("echo x >../report.txt", "touch ../report.txt", "grep x ../report.txt"),
        ("echo x >~/report.txt", "touch ~/report.txt", "grep x ~/report.txt"),
        ("git worktree add -qf --detach ../new", "mkdir ../new", "git -C ../new status"),
    ] {
        let lost = world.run(&[], script);
        failed(&lost, 0, &["will not be on the host"]);
        let line = format!(r#"{made}; sbx run {} -- bash -c "$0"; {on_host}"#, flag_in(&lost.stderr));
        let kept = finish(world.command("bash").args(["-ec", &line, script]));
        assert_eq!((kept.code, kept.stderr.as_str()), (Some(0), ""), "{script}");
    }
    // Neither a program's own files count, nor the placeholder for the worktree that is there now.
    assert_eq!(world.run(&[], "touch ~/.history /tmp/file; mkdir -p ~/go/pkg/mod; ls ../new").stderr, "");
    failed(&world.run(&["--workspace", utf8(&world.top)], "cd ..; echo >../lost.txt"), 0, &["/tmp/lost.txt"]);
}

fn a_socket_needs_a_writable_grant(mode: Mode) {
    let world = World::new(mode);
    let socket = world.write("home/sockets/a", "").with_file_name("socket");
    let _server = UnixListener::bind(&socket).unwrap();
    fs::set_permissions(&socket, fs::Permissions::from_mode(0o777)).unwrap();
    let script = "python3 -c 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])' ~/sockets/socket";
    let abi = world.connect().call("create_sandbox", json!({ "ephemeral": true }))["enforced"]["landlock"].take();
    let read_only = world.run(&["--ro", "~/sockets"], script);
    if abi.as_u64() >= Some(9) {
        failed(&read_only, 1, &[&format!("`--rw {}`", socket.display())]);
    } else {
        read_only.success();
    }
    world.run(&["--ro", "~/sockets", "--rw", utf8(&socket)], script).success();
}

#[test]
fn a_copy_names_a_file_that_it_cannot_change() {
    for mode in [Mode::Root, Mode::User, Mode::Rootless] {
        let world = World::new(mode);
        let file = world.write("workspace/theirs", "");
        chown(&file, Some(OTHER), None).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o666)).unwrap();
        let ran = world.run(&["--cow"], "echo a >>theirs");
        if ran.code != Some(0) {
            failed(&ran, 1, &["your own user and group", "change its owner"]);
        }
        chown(&file, Some(mode.uid()), None).unwrap();
        world.run(&["--cow"], "echo a >>theirs").success();
    }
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
