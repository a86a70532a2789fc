//! The Processes methods.

use sandboxd_protocol::ErrorKind::{Conflict, Io, NotFound, Unsupported};
use sandboxd_tests::{Mode, PATIENCE, World, in_every_mode};
use serde_json::{Value, json};

use crate::host;
use crate::support::{Calls, has, text};

in_every_mode!(
    run_command_takes_a_line_or_a_program,
    a_program_that_cannot_start_is_a_result,
    a_background_command_is_read_written_and_waited_for,
    kill_process_signals_the_group_and_sigkill_ends_the_tree,
    processes_are_listed_by_sandbox_label_and_state,
    pids_are_not_reused_after_a_restart,
);

fn run_command_takes_a_line_or_a_program(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/sub/file", "");
    let (mut wire, _) = world.sandbox(json!({ "env": { "set": { "A": "sandbox", "B": "sandbox" } }, "umask": 0o027 }));
    let long = "x".repeat(300_000);
    let cases = [
        (json!({ "command": "echo {a,b} | tr a-z A-Z" }), "A B\n"),
        (json!({ "command": "printf", "args": ["%s|", "$A; *", ""] }), "$A; *||"),
        (json!({ "command": "ls", "args": [], "cwd": "sub" }), "file\n"),
        (json!({ "command": "ls", "working_directory": world.workspace.join("sub") }), "file\n"),
        (json!({ "command": "echo $A $B", "env": { "B": "call" } }), "sandbox call\n"),
        (json!({ "command": "cd /; export B=changed; umask" }), "0027\n"),
        (json!({ "command": "echo $B; ls" }), "sandbox\nsub\n"),
        (json!({ "command": "cat", "stdin": long }), &long),
        (json!({ "command": "true", "stdin": long }), ""),
        (json!({ "command": "echo a; echo b >&2; echo c", "merge_stderr": true }), "a\nb\nc\n"),
        (json!({ "command": "true", "run_on_host": false, "target_host": "", "timeout_ms": 600_000 }), ""),
    ];
    for (params, stdout) in cases {
        let wanted = json!({ "stdout": stdout, "stderr": "", "exit_code": 0, "truncated": false, "denials": [] });
        has(&wire.call("run_command", params), wanted);
    }
    has(&wire.run("echo out; echo err >&2"), json!({ "stdout": "out\n", "stderr": "err\n" }));
    wire.refuses("run_command", json!({ "command": "true", "cwd": "missing" }), Io, "workspace/missing");
    wire.refuses("run_command", json!({ "command": "true", "run_on_host": true }), Unsupported, "sbx --host");
    wire.refuses("run_command", json!({ "command": "true", "target_host": "a.invalid" }), Unsupported, "sbx --host");
}

fn a_program_that_cannot_start_is_a_result(mode: Mode) {
    let world = World::new(mode);
    world.on_host(r"touch plain; printf '\0\0' >damaged; echo 'exit 5' >bare; chmod +x damaged bare");
    let (mut wire, _) = world.sandbox(json!({}));
    let cases = [
        ("no-such-program", 127, Some("ENOENT")),
        ("echo hi", 127, Some("ENOENT")),
        ("./plain", 126, Some("EACCES")),
        ("/usr", 126, Some("EACCES")),
        ("./damaged", 126, Some("ENOEXEC")),
        ("./bare", 5, None),
    ];
    for (program, code, errno) in cases {
        let ran = wire.call("run_command", json!({ "command": program, "args": [] }));
        assert_eq!((&ran["exit_code"], ran["errno"].as_str()), (&json!(code), errno), "{program}");
        assert_eq!(text(&ran["stderr"]).contains(program), errno.is_some(), "{ran:#}");
    }
}

fn a_background_command_is_read_written_and_waited_for(mode: Mode) {
    let world = World::new(mode);
    let mut wire = world.connect();
    let started =
        wire.call("run_command", json!({ "command": "cat; echo bye >&2; exit 3", "wait": false, "open_stdin": true }));
    assert_eq!(started["status"], "running");
    let (pid, patience) = (&started["pid"], PATIENCE.as_millis());
    let mut call = |method, mut params: Value| {
        params["pid"] = pid.clone();
        wire.call(method, params)
    };
    has(&call("wait_for_process", json!({ "timeout_ms": 1 })), json!({ "status": "running", "exit_code": null }));
    has(&call("read_process_output", json!({})), json!({ "data": "", "next_offset": 0, "eof": false }));

    // `a` and the first byte of `é`, then its second.
    assert_eq!(call("write_process_input", json!({ "data": "YcM=", "encoding": "base64" }))["written"], 2);
    has(&call("read_process_output", json!({ "wait_ms": patience })), json!({ "data": "a", "next_offset": 1 }));
    call("write_process_input", json!({ "data": "qQ==", "encoding": "base64" }));
    let read = call("read_process_output", json!({ "offset": 1, "wait_ms": patience }));
    has(&read, json!({ "data": "é", "next_offset": 3, "dropped_bytes": 0, "eof": false }));

    call("write_process_input", json!({ "data": "end", "eof": true }));
    has(
        &call("wait_for_process", json!({})),
        json!({ "status": "exited", "exit_code": 3, "signal": null, "denials": [] }),
    );
    has(&call("read_process_output", json!({ "offset": 3, "max_bytes": 2 })), json!({ "data": "en", "eof": false }));
    has(&call("read_process_output", json!({})), json!({ "data": "aéend", "eof": true }));
    has(&call("read_process_output", json!({ "stream": "stderr" })), json!({ "data": "bye\n", "eof": true }));
    wire.refuses("write_process_input", json!({ "pid": pid, "data": "late" }), Conflict, "closed");

    let limited = wire.call("run_command", json!({ "command": "sleep 600", "wait": false, "kill_after_secs": 0.05 }));
    has(&wire.wait(&limited["pid"]), json!({ "status": "signaled", "timed_out": true }));
}

fn kill_process_signals_the_group_and_sigkill_ends_the_tree(mode: Mode) {
    let world = World::new(mode);
    let mut wire = world.connect();
    for (signal, number) in [(json!(null), 15), (json!("SIGINT"), 2), (json!("hup"), 1), (json!(10), 10)] {
        let pid = wire.start("exec sh -c 'echo ready; exec cat'");
        wire.call("kill_process", json!({ "pid": pid, "signal": signal }));
        has(&wire.wait(&pid), json!({ "status": "signaled", "signal": number, "exit_code": 128 + number }));
        // It has ended, so this does nothing.
        wire.call("kill_process", json!({ "pid": pid }));
    }
    let pid = wire.start("trap : TERM; sh -c 'echo ready; exec sleep 600'; exit $(($? - 100))");
    wire.call("kill_process", json!({ "pid": pid }));
    assert_eq!(wire.wait(&pid)["exit_code"], 43);

    let pid = wire.start("setsid sh -c 'echo ready; exec sleep 600' & sleep 600");
    wire.call("kill_process", json!({ "pid": pid, "signal": "SIGKILL" }));
    assert_eq!(host::named(&world, "sleep"), [0; 0]);
    has(&wire.wait(&pid), json!({ "signal": 9, "timed_out": false }));
}

fn processes_are_listed_by_sandbox_label_and_state(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({}));
    let ended = wire.call("run_command", json!({ "command": "true", "agent": "a" }))["pid"].take();
    let mut start = |mut params: Value| {
        (params["command"], params["args"], params["wait"]) = (json!("sleep"), json!(["600"]), json!(false));
        wire.call("run_command", params)["pid"].take()
    };
    let (here, there) = (start(json!({ "agent": "a" })), start(json!({ "agent": "b", "sandbox": {} })));
    let cases = [
        (json!({}), json!([here, there])),
        (json!({ "all": true }), json!([ended, here, there])),
        (json!({ "agent": "a", "all": true }), json!([ended, here])),
        (json!({ "sandbox_id": id }), json!([here])),
    ];
    for (filter, pids) in cases {
        let listed = wire.call("list_processes", filter);
        assert_eq!(
            listed["processes"].as_array().unwrap().iter().map(|entry| entry["pid"].clone()).collect::<Value>(),
            pids
        );
    }
    has(
        &wire.call("list_processes", json!({}))["processes"][0],
        json!({ "command": "sleep", "agent": "a", "state": "running" }),
    );
    let stats = wire.call("process_stats", json!({ "pid": here }));
    has(&stats, json!({ "command": "sleep", "args": ["600"], "status": "running" }));
    assert!(regex::Regex::new(r"^\d{4}-\d\d-\d\dT[\d:.]+Z$").unwrap().is_match(text(&stats["started_at"])));
}

fn pids_are_not_reused_after_a_restart(mode: Mode) {
    let mut world = World::new(mode);
    let mut last = world.connect().run("true")["pid"].as_u64().unwrap();
    for signal in [rustix::process::Signal::TERM, rustix::process::Signal::KILL] {
        host::signal(world.daemon.id(), signal);
        world.restart();
        let mut wire = world.connect();
        let next = wire.run("true")["pid"].as_u64().unwrap();
        assert!(next > last);
        wire.refuses("kill_process", json!({ "pid": last }), NotFound, &last.to_string());
        last = next;
    }
}
