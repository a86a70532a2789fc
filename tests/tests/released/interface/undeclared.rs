//! What is released and is in no schema: configuration keys, other spellings, error codes, frames and exit codes.
//! A release adds rows here. None is ever changed or removed.

use std::io::{BufRead, BufReader, Write};

use sandboxd_protocol::processes::Stream;
use sandboxd_protocol::stream::{Direction, Down, Frame, Up};
use sandboxd_protocol::{Encoding, Signal};
use sandboxd_tests::{Mode, USER, World, finish};
use serde_json::{Value, json};

/// The daemon refuses a key that it does not know.
const CONFIGURATION: &str = r#"
socket = "overridden.sock"
socket_mode = "600"
socket_group = "61002"
state_dir = "overridden"
reserved_id = 65529
allow_other_pid_namespaces = false
ceilings = { sandboxes = 9, memory = "2G", cpus = 1.5, pids = 900 }
users.61001 = { sandboxes = 8, memory = "1G", cpus = 0.5, pids = 800 }
"#;

#[test]
fn every_configuration_key_is_accepted() {
    let world = World::with(Mode::User, |daemon, top| {
        std::fs::write(top.join("config.toml"), CONFIGURATION).unwrap();
        daemon.arg("--config").arg(top.join("config.toml"));
    });
    let enforced = world.connect().call("create_sandbox", json!({}))["enforced"].take();
    crate::assert_within(&json!({ "memory": 1 << 30, "cpus": 0.5, "pids": 800 }), &enforced);
}

#[test]
fn other_spellings_are_accepted() {
    let world = World::new(Mode::User);
    let (mut wire, _) = world.sandbox(json!({}));
    assert_eq!(wire.call("run_command", json!({ "command": "pwd", "working_directory": "/usr" }))["stdout"], "/usr\n");
    for spelling in ["utf8", "utf-8", "text"] {
        assert_eq!(serde_json::from_value::<Encoding>(json!(spelling)).unwrap(), Encoding::Utf8);
    }
    for spelling in [json!("SIGTERM"), json!("term"), json!("15"), json!(15)] {
        assert_eq!(serde_json::from_value::<Signal>(spelling).unwrap(), Signal::TERM);
    }
    for spelling in [json!("64m"), json!("64MB"), json!("64 MiB"), json!("0.0625G"), json!(64 << 20)] {
        assert_eq!(wire.call("create_sandbox", json!({ "limits": { "tmp": spelling } }))["enforced"]["tmp"], 64 << 20);
    }
}

#[test]
fn errors_keep_their_codes_and_data() {
    let world = World::new(Mode::User);
    let (_, id) = world.sandbox(json!({}));
    let call = |method: &str, params| json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
    let missing = call("read_file", json!({ "sandbox_id": id, "path": "absent" }));
    for (line, code, data) in [
        ("{".to_owned(), -32700, json!({ "kind": "invalid_params" })),
        (r#"{"id":1}"#.to_owned(), -32600, json!({ "kind": "invalid_params" })),
        (call("absent", json!({})).to_string(), -32601, json!({ "kind": "not_found" })),
        (call("hello", json!({ "absent": 1 })).to_string(), -32602, json!({ "kind": "invalid_params" })),
        (missing.to_string(), -32000, json!({ "kind": "io", "errno": "ENOENT" })),
    ] {
        let mut stream = world.socket_as(USER).unwrap();
        writeln!(stream, "{line}").unwrap();
        let answer: Value = BufReader::new(stream).lines().next().unwrap().unwrap().parse().unwrap();
        crate::assert_within(&json!({ "code": code, "data": data }), &answer["error"]);
    }
}

/// Both ends of every other test share this code, so they would agree on a changed number.
#[test]
fn frames_keep_their_bytes() {
    #[track_caller]
    fn check<F: Frame + Clone + PartialEq + std::fmt::Debug>(frame: F, kind: u8, payload: &[u8]) {
        let header = [kind, 0, 0, 0, payload.len() as u8];
        assert_eq!(frame.clone().encode(), (header, payload.to_vec()));
        assert_eq!(F::decode(header, payload.to_vec()).unwrap(), frame);
    }
    check(Up::Input(b"in".to_vec()), 1, b"in");
    check(Up::EndOfInput, 2, b"");
    check(Up::Signal(Signal::TERM), 3, &[15]);
    check(Up::Resize { rows: 24, cols: 258 }, 4, &[0, 24, 1, 2]);
    check(Up::CloseOutput(Stream::Stderr), 5, &[2]);
    check(Up::Detach, 6, b"");
    check(Up::AskPipe(Direction::Input), 8, &[0]);
    check(Up::UsePipe(Direction::Output), 9, &[1]);
    check(Down::Output(Stream::Stdout, b"out".to_vec()), 1, b"out");
    check(Down::Output(Stream::Stderr, b"err".to_vec()), 2, b"err");
    check(Down::Taken(258), 4, &[0, 0, 0, 0, 0, 0, 1, 2]);
    check(Down::Dropped(258), 5, &[0, 0, 0, 0, 0, 0, 1, 2]);
    check(Down::Suspend, 7, b"");
    check(Down::Pipe(Direction::Output), 9, &[1]);
    check(Down::PipeStart, 10, b"");
    check(Down::PipeEnd(b"last".to_vec()), 11, b"last");
    let exit = br#"{"status":"exited","exit_code":3,"timed_out":false,"duration_ms":1,"denials":[]}"#;
    assert!(matches!(Down::from_parts(3, exit.to_vec()), Some(Down::Exit(outcome)) if outcome.exit_code == Some(3)));
    let failed = br#"{"kind":"busy","message":"why"}"#;
    assert!(matches!(Down::from_parts(6, failed.to_vec()), Some(Down::Failed(error)) if error.message == "why"));
}

/// Those of `sbx agent` need a model's server, and are in its own tests.
#[test]
fn exit_codes_are_kept() {
    let world = World::new(Mode::User);
    world.on_host("touch plain; sbx create --name box");
    for (line, code) in [
        ("sbx run -- sh -c 'exit 7'", 7),
        ("sbx exec box -- sh -c 'exit 7'", 7),
        ("sbx wait $(sbx exec box -d -- sh -c 'exit 7')", 7),
        ("sbx run --timeout 10ms -- sleep 600", 124),
        ("sbx wait --timeout 10ms $(sbx exec box -d -- sleep 600)", 124),
        ("sbx run --no-such-flag -- true", 125),
        ("sbx exec absent -- true", 125),
        ("setsid --wait sbx run --approval ask -- touch refused", 125),
        ("sbx run -- ./plain", 126),
        ("sbx run -- ./absent", 127),
        ("sbx run -- sh -c 'kill -TERM $$'", 143),
        ("sandboxd --config absent.toml", 1),
    ] {
        let finished = finish(world.command("bash").args(["-c", &format!("{line}; exit $?")]));
        assert_eq!(finished.code, Some(code), "{line}: {finished:#?}");
    }
}
