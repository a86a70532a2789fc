//! A command inherits from `sbx` what it would from its shell, or `sbx` says what it does not.

use std::os::unix::process::CommandExt;

use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::stream::{Down, Up};
use sandboxd_tests::{Finished, Mode, World, finish, in_every_mode};
use serde_json::json;

in_every_mode!(
    limits_niceness_and_processors_are_the_callers,
    resources_do_not_stick_to_the_next_command,
    a_command_gets_no_more_than_the_daemon_has,
    process_substitutions_are_relayed,
    other_descriptors_are_relayed_only_when_asked_for,
    a_command_that_cannot_seek_is_told_how_to,
    a_make_inside_a_make_runs_in_parallel,
);

/// A script of the caller's, outside any sandbox.
fn shell(world: &World, script: &str) -> Finished {
    finish(world.command("bash").args(["-c", script]))
}

/// It must succeed, and `sbx` must have nothing to say.
#[track_caller]
fn quietly(world: &World, script: &str) -> String {
    let ran = shell(world, script);
    assert_eq!(ran.stderr, "", "{script}");
    ran.success()
}

fn limits_niceness_and_processors_are_the_callers(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/show", "cat /proc/self/limits; nice; grep Cpus_allowed_list /proc/self/status");
    let id = world.on_host("sbx create");
    let set = "ulimit -n 200 -f 9000 -t 900 -u 5000 -s 4096 -c 0 -l 32 -i 500 -q 4096 -x 70 -v 90000000; ulimit -Sn 100; \
        nice -n 7 taskset -c $(grep Cpus_allowed_list /proc/self/status | grep -o '[0-9]*$')";
    let outside = quietly(&world, &format!("{set} sh show"));
    for start in ["sbx run --", "sbx run -t --", &format!("sbx exec {id} --")] {
        assert_eq!(quietly(&world, &format!("{set} {start} sh show")).replace('\r', ""), outside, "{start}");
    }
    let logged = format!("pid=$({set} sbx exec -d {id} -- sh show); sbx wait $pid >/dev/null; sbx logs $pid");
    assert_eq!(quietly(&world, &logged), outside);
    quietly(&world, &format!("echo 'sh show >shown; exit' | ({set} sbx shell)"));
    assert_eq!(world.on_host("cat shown"), outside);
    assert_eq!(quietly(&world, "sbx run -- true"), "");
}

fn resources_do_not_stick_to_the_next_command(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let show = "echo $PPID; cat /proc/self/limits; nice; grep Cpus_allowed_list /proc/self/status";
    let before = wire.run(show)["stdout"].clone();
    for resource in ["nofile", "as", "nproc", "fsize", "stack", "data"] {
        let resources = json!({ "limits": [{ "resource": resource, "soft": 0, "hard": 0 }], "nice": 19, "cpus": [0] });
        wire.call("run_command", json!({ "command": "true", "args": [], "resources": resources }));
        assert_eq!(wire.run(show)["stdout"], before, "{resource}");
    }
    let twice = json!({ "resource": "cpu" });
    for resources in [
        json!({ "limits": [{ "resource": "cpu", "soft": 2, "hard": 1 }] }),
        json!({ "limits": [twice, twice] }),
        json!({ "limits": [{ "resource": "files" }] }),
        json!({ "nice": 20 }),
        json!({ "cpus": [1024] }),
    ] {
        let refusal = wire.refusal("run_command", json!({ "command": "true", "resources": resources }));
        assert_eq!(refusal.kind, ErrorKind::InvalidParams, "{resources}");
    }
}

fn a_command_gets_no_more_than_the_daemon_has(mode: Mode) {
    let world = World::with(mode, |daemon, _| {
        let mut limited = std::process::Command::new("nice");
        limited.args(["-n", "5", "prlimit", "--nofile=400", "--cpu=5000"]).arg(daemon.get_program());
        limited
            .args(daemon.get_args())
            .env_clear()
            .envs(daemon.get_envs().filter_map(|(name, value)| Some((name, value?))));
        if mode == Mode::Rootless {
            limited.uid(mode.uid()).gid(mode.uid());
        }
        *daemon = limited;
    });
    let daemons = world.on_host("nice -n 5 nice");
    let ran = shell(&world, "ulimit -n 1000; nice -n 1 sbx run -- sh -c 'ulimit -Hn; ulimit -Ht; nice'");
    assert_eq!(ran.stdout, format!("300\n5000\n{daemons}\n"));
    assert_eq!(ran.stderr.lines().count(), 1, "{ran:#?}");
    assert!(["ulimit -n 300", "ulimit -t 5000", "niceness"].iter().all(|part| ran.stderr.contains(part)), "{ran:#?}");
    assert_eq!(quietly(&world, "ulimit -n 400 -t 5000; nice -n 5 sbx run -- sh -c 'ulimit -n'"), "300");
}

#[test]
fn a_daemon_on_demand_does_not_keep_its_first_callers_soft_limits_and_processors() {
    let world = World::new(Mode::Rootless);
    let show = "sh -c 'ulimit -f; nproc'";
    let script = format!(
        "unset SBX_SOCKET; export XDG_RUNTIME_DIR=$HOME/run; mkdir -m 700 $XDG_RUNTIME_DIR
        (ulimit -Sf 5000; taskset -c 0 sbx run -- {show}); sbx run -- {show}"
    );
    let ran = shell(&world, &script);
    let socket = std::os::unix::net::UnixStream::connect(world.on_host("find ~/run -type s")).unwrap();
    let daemon = rustix::net::sockopt::socket_peercred(&socket).unwrap().pid;
    rustix::process::kill_process(daemon, rustix::process::Signal::TERM).unwrap();
    assert_eq!(ran.stderr, "");
    assert_eq!(ran.success(), format!("10000\n1\n{}", world.on_host(show)));
}

fn process_substitutions_are_relayed(mode: Mode) {
    let world = World::new(mode);
    for flag in ["-T", "-t"] {
        let run = |rest: &str| quietly(&world, &format!("sbx run {flag} -- {rest}"));
        assert_eq!(run("cat <(echo hi)"), "hi");
        assert_eq!(run("cmp <(seq 300000) <(seq 300000)"), "");
        assert_eq!(run("head -1 <(yes)"), "y");
        assert_eq!(
            run("dd status=none if=<(seq 300000) of=>(cksum >sum); wait $!; cat sum"),
            world.on_host("seq 300000 | cksum")
        );
        assert_eq!(run("dd status=none if=/dev/zero of=>(true); echo $?"), "141");
    }
    // What the command has is a pipe of the daemon's, and not the caller's.
    let pipes = quietly(&world, "exec 20< <(true); readlink /dev/fd/20; sbx run -- readlink /dev/fd/20");
    assert!(
        matches!(pipes.lines().collect::<Vec<_>>()[..], [ours, its] if ours != its && its.starts_with("pipe:")),
        "{pipes}"
    );
    assert!(shell(&world, "sbx run -d -- cat <(echo hi)").stderr.contains("sbx: descriptor 63 stays outside"));
}

fn other_descriptors_are_relayed_only_when_asked_for(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/script", "echo x >&3; true");
    world.write("home/input", "x\n");
    for (command, redirect, then) in [
        ("sh -c 'echo x >&3' ", "3>~/out", "cat ~/out"),
        ("sh script", "3>~/out", "cat ~/out"),
        ("python3 -c 'import os; os.write(3, b\"x\")'", "3>~/out", "cat ~/out"),
        ("cat /dev/fd/3", "3<~/input", ""),
        ("cat /dev/fd/3", "3< <(echo x)", ""),
    ] {
        let refused = shell(&world, &format!("sbx run -- {command} {redirect}\n{then}"));
        assert_eq!((refused.stdout.as_str(), refused.stderr.matches("`--fd 3`").count()), ("", 1), "{refused:#?}");
        assert_eq!(quietly(&world, &format!("sbx run --fd 3 -- {command} {redirect}\n{then}")), "x");
    }
    assert_eq!(quietly(&world, "sbx run -- ls /proc/self/fd 7<~/input 30< <(true)"), "0\n1\n2\n3");
    assert_eq!(quietly(&world, "sbx run -- sh -c 'exec 3>&1; echo x >&3' 3>~/out"), "x");
    for (rest, cause) in [
        ("--fd 3 -- true", "not open"),
        ("--fd 3 -- true 3<>~/input", "one way"),
        ("--fd 3 -- true 3<.", "one way"),
        ("--fd 600 -- true 600<~/input", "from 3 to 511"),
        ("--fd 3 -- sh script 3>/dev/full", "write to descriptor 3"),
    ] {
        let ran = shell(&world, &format!("sbx run {rest}"));
        assert!(ran.code == Some(125) && ran.stderr.contains(cause), "{ran:#?}");
    }
}

#[test]
fn a_client_cannot_queue_more_than_a_frame_for_a_descriptor() {
    let world = World::new(Mode::User);
    let full = || Up::Descriptor(3, vec![0; 64 << 10]);
    for frames in [vec![full(); 8], vec![Up::Descriptor(3, vec![0; 65 << 10])], vec![Up::Descriptor(4, vec![0])]] {
        let (mut wire, _) = world.sandbox(json!({}));
        let descriptors = json!([{ "number": 3, "direction": "input" }]);
        wire.call("attach", json!({ "run": { "command": "sleep 600" }, "descriptors": descriptors }));
        let (mut reader, mut writer) = wire.0.into_frames().unwrap();
        // The daemon may have closed the connection before the last.
        frames.into_iter().for_each(|frame| drop(writer.send(frame)));
        let last = std::iter::repeat_with(|| reader.receive()).find(|frame| !matches!(frame, Ok(Down::Descriptor(..))));
        assert!(last.unwrap().unwrap_err().kind().is_some());
    }
}

fn a_command_that_cannot_seek_is_told_how_to(mode: Mode) {
    let world = World::new(mode);
    let file = world.write("home/input", "Illegal seek\n").display().to_string();
    world.write("workspace/seek.py", "import sys; sys.stdin.seek(8); print(sys.stdin.read())");
    let refused = shell(&world, "sbx run -- python3 seek.py <~/input");
    assert!(refused.stderr.contains("sbx: standard input") && refused.stderr.contains("`--ro FILE`"), "{refused:#?}");
    assert_eq!(quietly(&world, &format!("sbx run --ro {file} -- sh -c 'python3 seek.py <{file}'")), "seek");
    assert_eq!(quietly(&world, "sbx run -- cat <~/input 2>&1"), "Illegal seek");
    assert!(!shell(&world, "cat ~/input | sbx run -- python3 seek.py").stderr.contains("sbx:"));
}

fn a_make_inside_a_make_runs_in_parallel(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkfifo meet");
    // Neither recipe can end unless the other runs.
    world.write("workspace/inner", "all: a b\na:\n\t@echo met$(NAME) >meet\nb:\n\t@cat meet\n");
    world.write("workspace/Makefile", "all:\n\t+@sbx run --timeout 100s $(PASS) -- make -f inner\n");
    let plain = shell(&world, "make -s -j4");
    assert!(plain.stderr.starts_with("sbx: make's jobserver") && plain.stderr.lines().count() == 1, "{plain:#?}");
    assert_eq!(plain.success(), "met");
    assert_eq!(quietly(&world, "PASS='-e MAKEFLAGS=-j2' make -s -j4"), "met");
    let without = shell(&world, "make -s -j4 NAME=-secret");
    assert!(without.stdout == "met\n" && without.stderr.contains("`-e MAKEFLAGS`"), "{without:#?}");
    assert_eq!(shell(&world, "PASS='-e MAKEFLAGS' make -s -j4 NAME=-secret").success(), "met-secret");
    assert_eq!(quietly(&world, "MAKEFLAGS=-j4 sbx run --approval ask -t -- printenv MAKEFLAGS"), "-j4");
}
