//! A terminal's place among sandboxes, processes and connections.

use sandboxd_protocol::ErrorKind::{Denied, InvalidParams, NotFound};
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, World, eventually, in_every_mode};
use serde_json::json;

use crate::lab::{Lab, exec, outcome};

in_every_mode!(the_terminal_is_the_sandboxs_own_and_the_shell_is_confined);
fn the_terminal_is_the_sandboxs_own_and_the_shell_is_confined(mode: Mode) {
    let lab = Lab::new(mode);
    let outside = lab.world.write("outside", "text");
    let mut session = lab.open_with(json!({ "rows": 7, "cols": 93, "cwd": "/usr", "env": { "KEPT": "yes" } }));
    session.check_exec(
        "tty; ls -1 /dev/pts; stty size </dev/tty; pwd; echo $KEPT",
        "/dev/pts/0\n0\nptmx\n7 93\n/usr\nyes\n",
        0,
    );
    session.check_exec("[ -O /dev/pts/0 ] && [ $(id -u) != 0 ]", "", 0);
    session.check_exec(&format!("cat {} 2>/dev/null", outside.display()), "", 1);
    session.check_exec("ls -1 /proc/self/fd", "0\n1\n2\n3\n", 0);
    // Commands reach the shell through files, which the sandbox must not be able to replace.
    session.check_exec("touch \"${BASH_SOURCE%/*}/planted\" 2>/dev/null", "", 1);
}

in_every_mode!(it_outlives_its_connection_and_closing_ends_all_that_it_started);
fn it_outlives_its_connection_and_closing_ends_all_that_it_started(mode: Mode) {
    let world = World::new(mode);
    let (mut first, sandbox_id) = world.sandbox(json!({}));
    let opened = first.call("open_shell", json!({ "agent": "tester" }));
    let (session_id, pid) = (&opened["session_id"], &opened["pid"]);
    let command = "kept=yes; (trap '' HUP; sleep 1000 & echo $! >child)";
    exec(&mut first, session_id, command);
    drop(first);

    let mut wire = world.connect();
    wire.call("use_sandbox", json!({ "sandbox_id": sandbox_id }));
    assert_eq!(exec(&mut wire, session_id, "echo $kept")["output"], "yes\n");
    assert_eq!(&wire.call("list_shells", json!({}))["shells"][0]["session_id"], session_id);
    assert_eq!(&wire.call("list_processes", json!({ "agent": "tester" }))["processes"][0]["pid"], pid);
    assert_eq!(wire.run("kill -0 $(cat child)")["exit_code"], 0);
    // The kernel wakes a reader just before it sends SIGHUP, so bash may see the end of its input first.
    let code = wire.call("shell_close", json!({ "session_id": session_id }))["exit_code"].take();
    assert!(code == 129 || code == 0, "{code}");
    assert_eq!(wire.run("kill -0 $(cat child)")["exit_code"], 1);
    assert_eq!(outcome(&mut wire, pid)["exit_code"], code);
    assert_eq!(wire.call("list_shells", json!({}))["shells"], json!([]));
    for session_id in [session_id, &json!("unknown")] {
        assert_eq!(wire.refusal("shell_read", json!({ "session_id": session_id })).kind, NotFound);
    }
}

#[test]
fn it_ends_with_a_default_sandbox_or_by_its_pid() {
    let lab = Lab::new(Mode::User);
    let mut wire = lab.world.connect();
    let pid = lab.world.connect().call("open_shell", json!({}))["pid"].clone();
    eventually("the shell ends", || wire.call("process_stats", json!({ "pid": pid }))["status"] != "running");

    let mut session = lab.open("cat", &[]);
    wire.call("kill_process", json!({ "pid": session.pid() }));
    assert_eq!(session.wait(Until::Exit).exit_code, Some(143));
}

#[test]
fn a_restricted_connection_sees_only_its_own() {
    let lab = Lab::new(Mode::User);
    let session = lab.open("cat", &[]);
    let (mut wire, sandbox_id) = lab.world.sandbox(json!({}));
    wire.call("use_sandbox", json!({ "sandbox_id": sandbox_id, "restrict": true }));
    assert_eq!(wire.call("list_shells", json!({}))["shells"], json!([]));
    for method in ["shell_screen", "shell_close", "attach"] {
        assert_eq!(wire.refusal(method, json!({ "session_id": session.session_id() })).kind, NotFound);
    }
    assert_eq!(wire.refusal("open_shell", json!({ "record": "cast" })).kind, Denied);
    assert!(wire.call("open_shell", json!({}))["session_id"].is_string());
}

in_every_mode!(a_recording_is_the_callers_and_follows_no_link);
fn a_recording_is_the_callers_and_follows_no_link(mode: Mode) {
    let lab = Lab::new(mode);
    let outside = lab.world.write("outside", "kept");
    lab.sandbox.run(&format!("ln -s {} link", outside.display()));
    lab.world.connect().refusal("open_shell", json!({ "sandbox_id": lab.sandbox.id(), "record": "link" }));
    assert_eq!(std::fs::read_to_string(outside).unwrap(), "kept");
    lab.open_with(json!({ "shell": "echo", "args": ["hi"], "record": "cast" })).finish();
    assert_eq!(lab.recording("cast").1, "hi\r\n");
    lab.world.on_host("test -O cast");
}

#[test]
fn a_terminal_that_cannot_open_says_why() {
    let world = World::new(Mode::User);
    let (mut wire, _) = world.sandbox(json!({}));
    assert_eq!(wire.refusal("open_shell", json!({ "rows": 0 })).kind, InvalidParams);
    assert_eq!(wire.refusal("open_shell", json!({ "shell": "" })).kind, InvalidParams);
    assert!(wire.refusal("open_shell", json!({ "cwd": "nowhere" })).message.contains("nowhere"));
    assert!(wire.refusal("open_shell", json!({ "record": "nowhere/cast" })).message.contains("nowhere"));
    assert_eq!(wire.call("list_shells", json!({}))["shells"], json!([]));
}
