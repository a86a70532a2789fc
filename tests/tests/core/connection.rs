//! The Connection methods: `hello`, `cancel`, `subscribe` and `attach`, and how a connection ends.

use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;

use sandboxd_client::{Error, FrameReader, FrameWriter};
use sandboxd_protocol::ErrorKind::{self, Busy, Cancelled, Denied, InvalidParams, LimitExceeded, NotFound};
use sandboxd_protocol::Signal;
use sandboxd_protocol::processes::{Outcome, Stream};
use sandboxd_protocol::stream::{Down, INPUT_WINDOW, Up};
use sandboxd_tests::{Mode, Wire, World, eventually, in_every_mode};
use serde_json::{Value, json};

use crate::host;
use crate::support::{Calls, has};

in_every_mode!(
    hello_describes_the_daemon,
    cancel_kills_what_the_request_started_and_nothing_else,
    subscribers_hear_of_starts_denials_and_exits,
    an_attached_command_takes_input_and_signals,
    attach_follows_a_running_command_from_an_offset,
    a_closed_connection_ends_what_it_waited_on,
    a_half_closed_connection_gets_its_answers,
    a_half_closed_connection_is_notified_until_it_closes,
);

fn hello_describes_the_daemon(mode: Mode) {
    let world = World::new(mode);
    let hello = world.connect().call("hello", json!({}));
    let version = env!("CARGO_PKG_VERSION");
    has(&hello, json!({ "name": "sandboxd", "version": version, "protocol": 1, "rootless": mode == Mode::Rootless }));
    assert!(hello["features"].as_array().unwrap().contains(&json!("run_command")));
    assert_eq!(hello["limits"]["default_output_bytes"], 1 << 20);
}

#[track_caller]
fn is_refusal<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind) {
    assert!(matches!(&result, Err(Error::Refused(error)) if error.kind == kind), "wanted {kind:?}, got {result:?}");
}

fn start_sleeping(world: &World, wire: &mut Wire) -> u64 {
    let id = wire.0.send("run_command", &json!({ "command": "setsid sleep 600 & sleep 600", "timeout_secs": 600 }));
    eventually("both sleep", || host::named(world, "sleep").len() == 2);
    id.unwrap()
}

fn cancel_kills_what_the_request_started_and_nothing_else(mode: Mode) {
    let world = World::new(mode);
    let mut wire = world.connect();
    let pid = wire.start("echo ready; exec cat");
    let waiting = wire.0.send("wait_for_process", &json!({ "pid": pid, "timeout_ms": 600_000 })).unwrap();
    let running = start_sleeping(&world, &mut wire);
    assert_eq!(wire.output("echo overtakes"), "overtakes");
    assert_eq!(world.connect().call("cancel", json!({ "id": running }))["cancelled"], false);
    for id in [waiting, running] {
        assert_eq!(wire.call("cancel", json!({ "id": id }))["cancelled"], true);
        is_refusal(wire.0.answer(id), Cancelled);
        assert_eq!(wire.call("cancel", json!({ "id": id }))["cancelled"], false);
    }
    eventually("the command has gone", || host::named(&world, "sleep").is_empty());
    assert_eq!(wire.call("process_stats", json!({ "pid": pid }))["status"], "running");
}

fn subscribers_hear_of_starts_denials_and_exits(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/.envrc", "");
    let (mut wire, id) = world.sandbox(json!({ "name": "watched" }));
    let (mut one, mut all) = (world.connect(), world.connect());
    one.call("subscribe", json!({ "sandbox_id": "watched" }));
    all.call("subscribe", json!({}));
    let mut elsewhere = world.connect();
    let first = elsewhere.run("true");
    let pid = wire.run("echo >.envrc")["pid"].take();
    wire.call("destroy_sandbox", json!({ "sandbox_id": id }));

    let next = |wire: &mut Wire| serde_json::to_value(wire.0.next_event().unwrap()).unwrap();
    assert_eq!(next(&mut all)["params"]["pid"], first["pid"]);
    let wanted = [
        ("process_started", json!({ "pid": pid, "command": "echo >.envrc" })),
        ("denial", json!({ "pid": pid, "kind": "file", "target": world.workspace.join(".envrc") })),
        ("process_exited", json!({ "pid": pid, "exit_code": 1 })),
        ("sandbox_ended", json!({ "sandbox_id": id })),
    ];
    for (method, params) in wanted {
        let event = next(&mut one);
        assert_eq!(event["method"], method);
        has(&event["params"], params);
    }
}

fn attach(world: &World, params: Value) -> (FrameReader, FrameWriter) {
    let mut wire = world.connect();
    wire.call("attach", params);
    wire.0.into_frames().unwrap()
}

/// Standard output, standard error and the input taken, up to the last frame.
fn drain(reader: &mut FrameReader) -> Result<([String; 2], u64, Outcome), Error> {
    let (mut output, mut taken) = (<[String; 2]>::default(), 0);
    loop {
        match reader.receive()? {
            Down::Output(stream, bytes) => output[stream as usize] += str::from_utf8(&bytes).unwrap(),
            Down::Taken(count) => taken += count,
            Down::Exit(outcome) => return Ok((output, taken, outcome)),
            other => panic!("unexpected {other:?}"),
        }
    }
}

fn an_attached_command_takes_input_and_signals(mode: Mode) {
    let world = World::new(mode);
    let (mut reader, mut writer) = attach(&world, json!({ "run": { "command": "cat; echo done >&2; exit 3" } }));
    writer.send(Up::Input(b"typed".into())).and(writer.send(Up::EndOfInput)).unwrap();
    let (output, taken, outcome) = drain(&mut reader).unwrap();
    assert_eq!((output, taken, outcome.exit_code), (["typed".into(), "done\n".into()], 5, Some(3)));

    // A signal does not wait behind input that nobody reads.
    let (mut reader, mut writer) = attach(&world, json!({ "run": { "command": "sleep", "args": ["600"] } }));
    writer.send(Up::Input(vec![0; INPUT_WINDOW])).and(writer.send(Up::Signal(Signal::TERM))).unwrap();
    assert_eq!(drain(&mut reader).unwrap().2.signal, Some(15));

    let (mut reader, mut writer) = attach(&world, json!({ "run": { "command": "sleep", "args": ["600"] } }));
    writer.send(Up::Input(vec![0; INPUT_WINDOW])).and(writer.send(Up::Input(vec![0]))).unwrap();
    is_refusal(drain(&mut reader), LimitExceeded);
    eventually("the command has gone", || host::named(&world, "sleep").is_empty());
}

fn attach_follows_a_running_command_from_an_offset(mode: Mode) {
    let world = World::new(mode);
    let mut wire = world.connect();
    let pid = wire.start("echo ready; exec head -1");

    let (mut reader, mut writer) = attach(&world, json!({ "pid": pid, "read_only": true }));
    assert_eq!(reader.receive().unwrap(), Down::Output(Stream::Stdout, b"ready\n".into()));
    writer.send(Up::Signal(Signal::KILL)).unwrap();
    is_refusal(reader.receive(), Denied);
    for (frame, kind) in [([99, 0, 0, 0, 0], InvalidParams), ([1, 255, 255, 255, 255], LimitExceeded)] {
        let mut raw = world.connect();
        raw.call("attach", json!({ "pid": pid, "offset": 6 }));
        raw.0.stream().write_all(&frame).unwrap();
        is_refusal(raw.0.into_frames().unwrap().0.receive(), kind);
    }

    // None of those has ended it.
    let (mut reader, mut writer) = attach(&world, json!({ "pid": pid, "offset": 3 }));
    writer.send(Up::Input(b"more\n".into())).unwrap();
    let (output, _, outcome) = drain(&mut reader).unwrap();
    assert_eq!((&*output[0], outcome.exit_code), ("dy\nmore\n", Some(0)));

    wire.refuses("attach", json!({}), InvalidParams, "pid");
    wire.refuses("attach", json!({ "pid": 999_999 }), NotFound, "999999");
    start_sleeping(&world, &mut wire);
    wire.refuses("attach", json!({ "pid": pid }), Busy, "in flight");
}

fn a_closed_connection_ends_what_it_waited_on(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let background = wire.start("echo ready; exec cat");
    start_sleeping(&world, &mut wire);
    drop(wire);
    eventually("the command has gone", || host::named(&world, "sleep").is_empty());
    assert_eq!(world.connect().call("process_stats", json!({ "pid": background }))["status"], "running");
}

fn a_half_closed_connection_gets_its_answers(mode: Mode) {
    let world = World::new(mode);
    let mut socket = world.socket_as(mode.uid()).unwrap();
    // The first has no id and gets no answer. The last has no line end.
    let lines = r#"{"jsonrpc":"2.0","method":"hello"}

        {"jsonrpc":"2.0","id":"slow","method":"run_command","params":{"command":"until test -e f; do sleep 0.01; done"}}
        {"jsonrpc":"2.0","id":2,"method":"run_command","params":{"command":"touch f"}}"#;
    socket.write_all(lines.replace('\n', "\r\n").as_bytes()).and(socket.shutdown(Shutdown::Write)).unwrap();
    let answers = std::io::read_to_string(socket).unwrap();
    let answers: Vec<Value> = answers.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(answers.len(), 2, "{answers:#?}");
    for id in [json!("slow"), json!(2)] {
        let answer = answers.iter().find(|answer| answer["id"] == id).unwrap();
        assert!(answer["jsonrpc"] == "2.0" && answer["result"]["exit_code"] == 0, "{answer:#}");
    }
}

fn a_half_closed_connection_is_notified_until_it_closes(mode: Mode) {
    let world = World::new(mode);
    let (mut other, _) = world.sandbox(json!({}));
    let mut socket = world.socket_as(mode.uid()).unwrap();
    let create = json!({ "id": 1, "method": "create_sandbox", "params": { "ephemeral": true } });
    let lines = format!("{}\n{create}\n", json!({ "method": "subscribe" }));
    socket.write_all(lines.as_bytes()).and(socket.shutdown(Shutdown::Write)).unwrap();
    let mut heard = BufReader::new(socket).lines().map(|line| line.unwrap().parse::<Value>().unwrap());
    assert!(heard.find(|line| line["id"] == 1).unwrap()["result"].is_object());
    other.run("true");
    assert!(heard.any(|line| line["method"] == "process_exited"));

    let mut count = || other.call("list_sandboxes", json!({}))["sandboxes"].as_array().unwrap().len();
    assert_eq!(count(), 2);
    drop(heard);
    eventually("its ephemeral sandbox has ended", || count() == 1);
}

#[test]
fn a_half_closed_attachment_lasts_until_its_last_frame() {
    let world = World::new(Mode::User);
    let (mut wire, _) = world.sandbox(json!({}));
    wire.call("attach", json!({ "run": { "command": "cat; echo done" } }));
    let socket = wire.0.stream().try_clone().unwrap();
    let (mut reader, mut writer) = wire.0.into_frames().unwrap();
    writer.send(Up::EndOfInput).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    let (output, _, outcome) = drain(&mut reader).unwrap();
    assert_eq!((&*output[0], outcome.exit_code), ("done\n", Some(0)));
}

#[test]
fn every_kind_of_id_is_answered() {
    let world = World::new(Mode::User);
    let ids = [json!(null), json!(0), json!(-1), json!(u64::MAX), json!(1.5), json!(""), json!("naïve")];
    for id in ids {
        let mut socket = world.socket_as(world.mode.uid()).unwrap();
        for (method, params) in [
            ("hello", json!(null)),
            ("absent", json!({})),
            ("attach", json!({})),
            ("run_command", json!({ "command": "sleep 600" })),
            ("cancel", json!({ "id": id })),
        ] {
            writeln!(socket, "{}", json!({ "id": id, "method": method, "params": params })).unwrap();
        }
        socket.shutdown(Shutdown::Write).unwrap();
        let answers = Vec::from_iter(BufReader::new(socket).lines().map(|it| it.unwrap().parse::<Value>().unwrap()));
        assert!(answers.len() == 5 && answers.iter().all(|answer| answer.get("id") == Some(&id)), "{answers:#?}");
        assert!(answers.iter().any(|answer| answer["result"]["cancelled"] == true), "{answers:#?}");
    }
}

#[test]
fn the_rust_client_sends_much_before_it_reads_and_outlasts_a_timeout() {
    let world = World::new(Mode::User);
    let Wire(mut client) = world.sandbox(json!({})).0;
    let request = json!({ "command": "cat", "stdin": "x".repeat(200_000), "timeout_secs": 120 });
    let ids: Vec<u64> = (0..100).map(|_| client.send("run_command", &request).unwrap()).collect();
    assert!(ids.into_iter().all(|id| client.answer(id).unwrap().get().len() > 200_000));

    let waiting = client.send("run_command", &json!({ "command": "until [ -e go ]; do sleep 0.01; done" })).unwrap();
    client.stream().set_read_timeout(Some(std::time::Duration::from_millis(1))).unwrap();
    assert!(matches!(client.answer(waiting), Err(Error::TimedOut)));
    world.write("workspace/go", "");
    eventually("the answer comes", || client.answer(waiting).is_ok());
}
