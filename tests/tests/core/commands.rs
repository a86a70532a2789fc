//! Commands that other sandboxes get wrong: each must behave as it does outside.

use std::io::Read;
use std::process::Stdio;

use rustix::process::Signal;
use sandboxd_tests::{Finished, Mode, PATIENCE, World, ahead_of_timer, eventually, finish, in_every_mode};
use serde_json::json;

use crate::host;
use crate::support::{Calls, contains, failed, has, spawn_until_ready, text, utf8};

in_every_mode!(
    a_command_runs_through_all_layers,
    a_background_child_does_not_hold_the_call,
    a_timeout_ends_the_whole_tree_and_nothing_else,
    exit_codes_and_signals_are_the_commands_own,
    only_three_descriptors_are_passed_on,
    bytes_that_are_not_text_survive,
    endless_output_is_bounded,
    a_slow_reader_loses_nothing_and_a_closed_one_ends_the_run,
    signals_reach_the_command_and_an_interrupted_run_fails,
    a_server_from_one_call_answers_the_next,
    runs_share_a_workspace_and_leave_no_trace_in_it,
    commits_work_from_a_subdirectory_and_a_linked_worktree,
    links_spaces_and_accents_in_the_current_directory_work,
);

/// Makes the workspace a repository with one commit.
pub const REPOSITORY: &str = "git config --global user.name Ada; git config --global user.email ada@example.invalid
    git init -q -b main .; git commit -q --allow-empty -m first";

fn a_command_runs_through_all_layers(mode: Mode) {
    let world = World::new(mode);
    assert_eq!(world.run(&[], "echo hi >f; cat f; grep Seccomp: /proc/self/status").success(), "hi\nSeccomp:\t2");
    assert_eq!(world.on_host("stat -c %u f"), mode.uid().to_string());
    assert_eq!(world.sandbox(json!({})).0.run("cat f")["stdout"], "hi\n");
}

fn a_background_child_does_not_hold_the_call(mode: Mode) {
    let world = World::new(mode);
    let chatty = "while :; do echo more; sleep 0.01; done & echo ok";
    for line in ["tail -f /dev/null & echo ok", chatty] {
        contains(world.run(&[], line).success(), "ok");
    }
    assert_eq!(host::named(&world, "tail"), [0; 0]);

    // In a lasting sandbox the child lives on, and can go on writing.
    let (mut wire, _) = world.sandbox(json!({}));
    contains(wire.output(chatty), "ok");
    assert_eq!(wire.output("mkfifo go done; (cat go; seq 100000 && echo alive >done) & echo ok"), "ok");
    assert_eq!(wire.output("echo >go; cat done"), "alive");
}

fn a_timeout_ends_the_whole_tree_and_nothing_else(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let bystander = wire.start("echo ready; exec cat");
    wire.output("setsid tail -f /dev/null &");
    let line = "echo early; (setsid sleep 601 &); sleep 602";
    let mut run_for = |secs: f64| wire.call("run_command", json!({ "command": line, "timeout_secs": secs }));
    let ran = ahead_of_timer(|secs| Some(run_for(secs)).filter(|ran| ran["stdout"] != ""));
    has(&ran, json!({ "timed_out": true, "stdout": "early\n" }));
    assert_eq!(host::named(&world, "sleep"), [0; 0]);
    eventually("the earlier command's child runs", || host::named(&world, "tail").len() == 1);
    assert_eq!(wire.call("process_stats", json!({ "pid": bystander }))["status"], "running");
    failed(&world.run(&["--timeout", "200ms"], line), 124, &["timed out"]);
}

fn exit_codes_and_signals_are_the_commands_own(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let cases = [
        ("cat", 0, ""),
        ("false", 1, ""),
        ("yes | head -1; echo ${PIPESTATUS[0]}", 0, "y\n141\n"),
        ("kill -TERM $$", 143, ""),
        ("exit 124", 124, ""),
        ("exit 255", 255, ""),
    ];
    for (line, code, stdout) in cases {
        let signal = (code == 143).then_some(15);
        let wanted = json!({ "exit_code": code, "stdout": stdout, "stderr": "", "timed_out": false, "signal": signal });
        has(&wire.run(line), wanted);
        let ran = world.run(&[], line);
        assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (Some(code), stdout, ""), "{line}");
    }
}

fn only_three_descriptors_are_passed_on(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    wire.start("echo ready; exec cat");
    wire.call("open_shell", json!({}));
    let ids = [(); 8].map(|()| wire.0.send("run_command", &json!({ "command": "ls /proc/self/fd" })).unwrap());
    for id in ids {
        contains(wire.0.answer(id).unwrap().get(), r#""stdout":"0\n1\n2\n3\n""#);
    }
    assert_eq!(world.on_host("sbx run -- ls /proc/self/fd 7</dev/null"), "0\n1\n2\n3");
}

fn bytes_that_are_not_text_survive(mode: Mode) {
    let world = World::new(mode);
    let mut wire = world.connect();
    assert_eq!(wire.run(r"printf 'a\377b'")["stdout"], "a\u{fffd}b");
    let exact = wire.call("run_command", json!({ "command": "cat", "stdin": "Yf9i", "encoding": "base64" }));
    assert_eq!(exact["stdout"], "Yf9i");
    let through_sbx = r#"printf '\0\r\n' | sbx run -- sh -c 'printf %s "$0"; cat' $'a\377b' | od -An -tx1"#;
    assert_eq!(world.on_host(through_sbx), "61 ff 62 00 0d 0a");
}

fn endless_output_is_bounded(mode: Mode) {
    let world = World::new(mode);
    let mut wire = world.connect();
    let pid = wire.start("yes");
    eventually("far more has been written than is kept", || {
        let read = wire.call("read_process_output", json!({ "pid": pid, "offset": 1 << 20, "max_bytes": 1 }));
        read["dropped_bytes"].as_u64() > Some(96 << 20)
    });
    assert_eq!(wire.output("echo meanwhile"), "meanwhile");
    let peak = host::peak_mib(host::named(&world, host::WORKER)[0]);
    assert!(peak < 16, "the worker grew to {peak} MiB");
    wire.call("kill_process", json!({ "pid": pid }));

    let ran = wire.call("run_command", json!({ "command": "yes", "timeout_ms": 300, "max_output_bytes": 1000 }));
    assert!(ran["timed_out"] == true && text(&ran["stdout"]).len() <= 1000, "{ran:#}");
    let ran = wire.call("run_command", json!({ "command": "seq 100000", "max_output_bytes": 1000 }));
    let kept = text(&ran["stdout"]);
    assert!(kept.starts_with("1\n2\n") && kept.ends_with("\n100000\n") && kept.len() <= 1000, "{kept}");
    assert!(ran["truncated"] == true && ran["dropped_bytes"].as_u64() >= Some(588_895 - 1000), "{ran:#}");
}

fn a_slow_reader_loses_nothing_and_a_closed_one_ends_the_run(mode: Mode) {
    let world = World::new(mode);
    let content: Vec<u8> = (0..2 << 20).flat_map(u32::to_le_bytes).collect();
    world.write("workspace/big", &content);
    let mut client = world.sbx(&["run", "--", "cat", "big"]).stdout(Stdio::piped()).spawn().unwrap();
    let is_asleep = |pid: &u32| host::status(*pid, "State").is_some_and(|state| state.starts_with('S'));
    eventually("the command waits for its reader", || host::named(&world, "cat").iter().any(is_asleep));
    let mut received = Vec::new();
    client.stdout.take().unwrap().read_to_end(&mut received).unwrap();
    assert!(client.wait().unwrap().success() && received == content);

    world.on_host("sbx run -- cat <big | cmp - big");
    assert_eq!(world.on_host("sbx run -- yes 2>&1 | head -1; echo ${PIPESTATUS[0]}"), "y\n141");
    assert_eq!(world.on_host("yes | sbx run -- head -1"), "y");
}

fn signals_reach_the_command_and_an_interrupted_run_fails(mode: Mode) {
    let world = World::new(mode);
    let cases = [(Signal::TERM, 0, 143), (Signal::INT, 0, 130), (Signal::TERM, 7, 7), (Signal::USR1, 0, 0)];
    for (signal, exit, code) in cases {
        let script = format!("trap 'echo trapped; exit {exit}' TERM INT USR1; echo ready; while :; do sleep 0.1; done");
        let (mut client, output) =
            spawn_until_ready(world.sbx(&["run", "--", "sh", "-c", &script]).stderr(Stdio::null()));
        host::signal(client.id(), signal);
        assert_eq!(std::io::read_to_string(output).unwrap(), "trapped\n");
        assert_eq!(client.wait().unwrap().code(), Some(code), "{signal:?}");
    }
}

fn a_server_from_one_call_answers_the_next(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({}));
    let server = r#"perl -MIO::Socket::INET -e '$| = 1;
        $s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:80", Listen => 1)
        or die; print "ready\n"; print { $s->accept } "served\n"'"#;
    wire.start(server);
    drop(wire);
    let client = "cat </dev/tcp/localhost/80";
    assert_eq!(world.connect().run(client)["exit_code"], 1);
    let params = json!({ "command": client, "sandbox_id": id, "timeout_secs": PATIENCE.as_secs() });
    assert_eq!(world.connect().call("run_command", params)["stdout"], "served\n");
}

fn runs_share_a_workspace_and_leave_no_trace_in_it(mode: Mode) {
    let world = World::new(mode);
    world.on_host(REPOSITORY);
    let start = || {
        world
            .sbx(&["run", "--", "sh", "-c", "echo ready; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
    };
    let runs = [(); 8].map(|()| start().unwrap());
    eventually("all eight run", || host::named(&world, "cat").len() == 8);
    assert_eq!(world.on_host("git status --porcelain --ignored; ls -A"), ".git");
    for run in runs {
        assert_eq!(Finished::from(run.wait_with_output().unwrap()).success(), "ready");
    }
}

fn commits_work_from_a_subdirectory_and_a_linked_worktree(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!("{REPOSITORY}; mkdir -p a/b; git worktree add -q -b side ../linked"));
    let commit = "echo x >file; git add file; git commit -qm second";
    for (dir, branch) in [("workspace/a/b", "main"), ("linked", "side")] {
        finish(world.sbx(&["run", "--", "sh", "-ec", commit]).current_dir(world.top.join(dir))).success();
        assert_eq!(world.on_host(&format!("git log --format='%an %s' {branch}")), "Ada second\nAda first");
    }
    assert_eq!(world.on_host("git fsck --no-progress; git status --porcelain"), "");
}

fn links_spaces_and_accents_in_the_current_directory_work(mode: Mode) {
    let world = World::new(mode);
    let dir = world.write("mes données, l'été: 2/file", "hello").with_file_name("");
    let script = "cd ..; ln -s mes* link; cd link; git init -q .; mv .git/hooks hooks; ln -s ../hooks .git/hooks
        sbx run -- sh -c 'cp file copy; pwd -P'; cat copy";
    assert_eq!(world.on_host(script), format!("{}\nhello", utf8(&dir).trim_end_matches('/')));
}
