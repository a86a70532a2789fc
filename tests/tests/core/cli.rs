//! Each subcommand of `sbx`, as a person would use it.

use std::io::{BufRead, Write};
use std::process::Stdio;

use rustix::process::{Pid, Signal};
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde_json::{Value, json};

use crate::support::{OTHER, after, contains, failed, has, sbx, spawn_until_ready, utf8};

in_every_mode!(
    create_exec_ls_and_rm,
    detach_ps_logs_kill_and_wait,
    the_workspace_is_the_work_tree_and_never_home,
    doctor_tries_each_layer,
);

fn json_of(world: &World, args: &[&str]) -> Value {
    serde_json::from_str(&sbx(world, args).stdout).unwrap()
}

fn create_exec_ls_and_rm(mode: Mode) {
    let world = World::new(mode);
    let id = sbx(&world, &["create", "--name", "dev", "-e", "A=1"]).success();
    world.on_host("mkdir sub; sbx exec dev -- sh -c 'echo kept >/tmp/file'");
    let script = "cd sub; echo in | sbx exec dev -e B=2 -- sh -c 'cat - /tmp/file; echo $A$B ${PWD##*/}'";
    assert_eq!(world.on_host(script), "in\nkept\n12 sub");
    assert_eq!(world.on_host("cd /usr; sbx exec dev -- pwd"), utf8(&world.workspace));
    assert_eq!(sbx(&world, &["exec", &id, "-w", "/usr", "--", "pwd"]).success(), "/usr");
    assert_eq!(sbx(&world, &["exec", "dev", "--", "sh", "-c", "exit 9"]).code, Some(9));

    let listed = sbx(&world, &["ls"]).success();
    let row: Vec<_> = listed.lines().nth(1).unwrap().split_whitespace().collect();
    assert!([&id, "dev", "running", utf8(&world.workspace)].iter().all(|cell| row.contains(cell)), "{listed}");
    assert_eq!(json_of(&world, &["ls", "--json"])["sandboxes"][0]["sandbox_id"], id);
    failed(&sbx(&world, &["rm", "nowhere", "dev"]), 125, &["nowhere"]);
    assert_eq!(sbx(&world, &["ls", "-q"]).success(), "");
    failed(&sbx(&world, &["exec", "dev", "--", "true"]), 125, &["dev", "sbx ls"]);
}

fn detach_ps_logs_kill_and_wait(mode: Mode) {
    let world = World::new(mode);
    let script = "trap 'echo last; echo sorry >&2; exit 6' USR1; echo ready; while :; do sleep 600 & wait; done";
    let pid = world.run(&["-d"], script).success();
    let (mut follower, rest) = spawn_until_ready(world.sbx(&["logs", "-f", &pid]).stderr(Stdio::null()));
    assert_eq!(sbx(&world, &["logs", &pid]).success(), "ready");
    let listed = sbx(&world, &["ps"]).success();
    assert!(listed.lines().nth(1).is_some_and(|row| row.starts_with(&pid) && row.contains("running")), "{listed}");
    failed(&sbx(&world, &["wait", "--timeout", "10ms", &pid]), 124, &["still running"]);

    sbx(&world, &["kill", "-s", "USR1", &pid]).success();
    assert_eq!(sbx(&world, &["wait", &pid]).code, Some(6));
    assert_eq!(std::io::read_to_string(rest).unwrap(), "last\n");
    assert!(follower.wait().unwrap().success());
    let logs = sbx(&world, &["logs", &pid]);
    assert!(logs.stdout == "ready\nlast\n" && logs.stderr.ends_with("sorry\n"), "{logs:#?}");
    assert_eq!(sbx(&world, &["ps"]).success().lines().count(), 1);
    contains(sbx(&world, &["ps", "-a"]).success(), "exited (6)");

    assert_eq!(world.on_host("p=$(sbx run -d -- sleep 600); sbx kill $p; sbx wait $p || echo $?"), "143");
    for subcommand in ["logs", "wait", "kill"] {
        failed(&sbx(&world, &[subcommand, "999999"]), 125, &["999999"]);
    }
}

fn the_workspace_is_the_work_tree_and_never_home(mode: Mode) {
    let world = World::new(mode);
    for path in ["home/notes", "home/.git/config", "home/plain/file", "workspace/.git/config", "workspace/a/b/file"] {
        world.write(path, "");
    }
    let from = |dir: &str, flags: &[&str]| {
        let mut command = world.sbx(&["run"]);
        finish(
            command
                .args(flags)
                .args(["--", "sh", "-c", "pwd; ls -A ~; test -e ../../.git"])
                .current_dir(world.top.join(dir)),
        )
    };
    let top = utf8(&world.top);
    assert_eq!(from("workspace/a/b", &[]).success(), format!("{top}/workspace/a/b"));
    assert_eq!(from("workspace", &["-w", "a/b"]).success(), format!("{top}/workspace/a/b"));
    assert_eq!(from("workspace/a/b", &["--workspace", "."]).code, Some(1));
    let below_home = from("home/plain", &[]);
    assert_eq!((below_home.stdout, &*below_home.stderr), (format!("{top}/home/plain\nplain\n"), ""));
    for dir in ["home", "", "/"] {
        let ran = from(dir, &[]);
        assert!(ran.stdout == "/workspace\n" && ran.stderr.lines().count() == 1, "{ran:#?}");
        contains(ran.stderr, "private empty one");
    }
    contains(from("home", &["--workspace", "."]).stdout, "notes");
}

#[test]
fn a_command_cannot_widen_the_next_workspace() {
    let world = World::new(Mode::User);
    world.on_host("git init -q; git init -q inner; cd inner; sbx run -- chmod +t .; sbx run -- touch ../out || true");
    assert!(!world.workspace.join("out").exists());
}

#[test]
fn its_owners_home_is_no_workspace_whatever_home_says() {
    let world = World::new(Mode::Root);
    world.write("passwd", format!("other:x:{OTHER}:{OTHER}::{}:/bin/sh\n", utf8(&world.workspace)));
    let pwd = || finish(&mut after("mount --bind $TOP/passwd /etc/passwd", 0, &world.sbx(&["run", "pwd"]))).success();
    assert_eq!(pwd(), utf8(&world.workspace));
    std::os::unix::fs::chown(&world.workspace, Some(OTHER), None).unwrap();
    assert_eq!(pwd(), "/workspace");
}

#[test]
fn a_relative_hide_that_misses_is_reported() {
    let world = World::new(Mode::User);
    world.write("workspace/.env", "dummy");
    assert_eq!(world.on_host("sbx run --hide .env -- true 2>&1"), "");
    contains(world.on_host("mkdir sub; cd sub; sbx run --hide .env -- true 2>&1"), "`--hide .env` hides nothing");
}

#[test]
fn a_signal_ends_a_run_whose_output_nobody_reads() {
    let world = World::new(Mode::User);
    let start = |flag| {
        let mut client = world.sbx(&["run", flag, "--", "yes"]).stdout(Stdio::piped()).spawn().unwrap();
        let pipe = client.stdout.take().unwrap();
        let mut held = (0, 0);
        eventually("the pipe is full and stays so", || {
            let now = rustix::io::ioctl_fionread(&pipe).unwrap();
            held = (now, if now > 0 && now == held.0 { held.1 + 1 } else { 0 });
            held.1 > 20
        });
        rustix::process::kill_process(Pid::from_child(&client), Signal::TERM).unwrap();
        (client, pipe)
    };
    for (mut client, _unread) in ["-T", "-t"].map(start) {
        eventually("sbx has ended", || client.try_wait().unwrap().is_some());
        assert_eq!(client.wait().unwrap().code(), Some(143));
    }
}

fn doctor_tries_each_layer(mode: Mode) {
    let world = World::new(mode);
    let report = json_of(&world, &["doctor", "--json"]);
    let checks = report["checks"].as_array().unwrap();
    for name in ["daemon", "namespaces", "capabilities", "seccomp", "landlock", "network"] {
        assert!(checks.iter().any(|check| check["check"] == name && check["state"] == "ok"), "{name}: {report:#}");
    }
    assert_eq!(report["ok"], true);
    let absent = sbx(&world, &["doctor", "--socket", "nothing.sock"]);
    assert!(absent.code == Some(1) && absent.stdout.contains("no daemon answers"), "{absent:#?}");
}

#[test]
fn our_own_failures_have_codes_of_their_own() {
    let world = World::new(Mode::User);
    world.write("workspace/plain", "");
    let cases: [(&[&str], i32, &str); 8] = [
        (&["run", "--", "no-such-program"], 127, "no-such-program: command not found"),
        (&["run", "--", "./plain"], 126, "permission denied"),
        (&["run"], 125, "CMD"),
        (&["run", "--memory", "lots", "--", "true"], 125, "lots"),
        (&["run", "--timeout", "soon", "--", "true"], 125, "30s"),
        (&["run", "--ro", "\x1b[2Jmissing", "--", "true"], 125, "missing"),
        (&["run", "-w", "missing", "--", "true"], 125, "missing"),
        (&["--socket", "nothing.sock", "run", "--", "true"], 125, "nothing.sock"),
    ];
    for (args, code, words) in cases {
        let ran = sbx(&world, args);
        failed(&ran, code, &[words]);
        assert!(ran.stdout.is_empty() && !ran.stderr.contains('\x1b'), "{ran:#?}");
    }
    failed(&sbx(&world, &["run", "-d", "--", "no-such-program"]), 127, &["did not start"]);
    assert_eq!(world.on_host("sbx run -- echo lost >/dev/full 2>/dev/null || echo $?"), "125");
}

#[test]
fn a_run_feels_like_the_command() {
    let world = World::new(Mode::User);
    assert_eq!(world.on_host("sbx run -- sh -c 'echo a; echo b >&2; echo c' 2>&1"), "a\nb\nc");
    assert_eq!(world.on_host("sbx run echo --json -d"), "--json -d");
    assert_eq!(world.on_host("umask 077; sbx run -- touch file; stat -c %a file"), "600");
    let ran = json_of(&world, &["run", "--json", "--", "sh", "-c", "echo a; echo b >&2; exit 2"]);
    has(&ran, json!({ "stdout": "a\n", "stderr": "b\n", "exit_code": 2, "timed_out": false }));
    let (long, called) = (["run", "--json", "--", "seq", "400000"], json!({ "command": "seq 400000" }));
    let (ran, called) = (json_of(&world, &long), world.connect().call("run_command", called));
    assert!(ran["stdout"] == called["stdout"] && ran["dropped_bytes"] == called["dropped_bytes"]);

    let mut dialogue = world.sbx(&["run", "--", "sh", "-c", "echo ready; while read line; do echo got $line; done"]);
    let (mut client, output) = spawn_until_ready(dialogue.stdin(Stdio::piped()));
    writeln!(client.stdin.as_ref().unwrap(), "one").unwrap();
    assert_eq!(output.lines().next().unwrap().unwrap(), "got one");
    assert!(client.wait().unwrap().success());
}

#[test]
fn the_users_terminal_is_never_handed_in() {
    let world = World::new(Mode::User);
    let line = "stat -Lc %d /proc/self/fd/0; sbx run -- stat -Lc %d /proc/self/fd/0 /proc/self/fd/1 /proc/self/fd/2";
    let seen = world.on_host(&format!("script -qec '{line}' /dev/null | tr -d '\\r\\0'"));
    // `script` types an end of file. If that comes before raw mode, it is read as NUL and echoed as `^@`.
    let devices: Vec<u64> = seen.replace("^@", "").lines().map(|line| line.parse().unwrap()).collect();
    assert!(devices.len() == 4 && !devices[1..].contains(&devices[0]), "{seen}");
}

#[test]
fn call_speaks_any_method() {
    let world = World::new(Mode::User);
    assert_eq!(json_of(&world, &["call", "hello"])["name"], "sandboxd");
    assert_eq!(json_of(&world, &["call", "run_command", r#"{"command": "echo hi"}"#])["stdout"], "hi\n");
    contains(world.on_host(r#"echo '{"command": "exit 4"}' | sbx call run_command -"#), r#""exit_code":4"#);
    failed(&sbx(&world, &["call", "helo"]), 125, &["did you mean `hello`"]);
    failed(&sbx(&world, &["call", "hello", "{"]), 125, &["not JSON"]);
}

#[test]
fn profiles_are_listed_shown_checked_and_extended() {
    let world = World::new(Mode::User);
    world.write(
        "home/.config/sandboxd/profiles/base.toml",
        "extends = 'read-only'\nenv.set = { A = 'base', B = 'base' }",
    );
    world.write("home/.config/sandboxd/profiles/own.toml", "extends = 'base'\nenv.set = { B = 'own' }");
    let listed = sbx(&world, &["profile", "list"]).success();
    for name in ["default", "read-only", "strict", "base", "own"] {
        contains(&listed, &format!("\n{name} "));
    }
    contains(sbx(&world, &["profile", "check", "own"]).success(), "valid");
    // What is shown is itself a profile.
    world.write("shown.toml", sbx(&world, &["profile", "show", "own"]).success());
    for profile in ["own", "../shown.toml"] {
        assert_eq!(world.run(&["--profile", profile], "echo $A $B; ! touch file").success(), "base own");
    }
}

#[test]
fn why_names_the_rule_and_the_flag() {
    let world = World::new(Mode::User);
    for path in ["workspace/.git/config", "workspace/.envrc", "workspace/.env", "home/.ssh/id", "outside/file"] {
        world.write(path, "");
    }
    let cases: [(&[&str], &[&str]); 9] = [
        (&["./new"], &["writable"]),
        (&[".git/config"], &["a copy", "--rw"]),
        (&[".envrc"], &["read-only", "filesystem.protect", "--rw"]),
        (&["--hide", ".env", ".env"], &["hidden", "--hide"]),
        (&["~/.ssh/id"], &["hidden"]),
        (&["/usr/bin"], &["read-only", "filesystem.system"]),
        (&["--ro", "../outside", "../outside/file"], &["read-only"]),
        (&["example.invalid"], &["denied", "--allow example.invalid"]),
        (&["--net", "host", "example.invalid"], &["allowed"]),
    ];
    for (args, words) in cases {
        let answer = finish(world.sbx(&["why"]).args(args)).success();
        words.iter().for_each(|word| contains(&answer, word));
    }
}

#[test]
fn completions_load_into_bash() {
    let world = World::new(Mode::User);
    let script =
        "source <(sbx completions bash); COMP_WORDS=(sbx doct) COMP_CWORD=1; _sbx sbx doct sbx; echo $COMPREPLY";
    assert_eq!(world.on_host(script), "doctor");
    for shell in ["zsh", "fish"] {
        contains(sbx(&world, &["completions", shell]).success(), "doctor");
    }
}
