//! The protocol beneath the tools: handshakes, and messages that are wrong.

use rustix::process::{Pid, Signal, kill_process};
use sandboxd_tests::{Mode, World, eventually};
use serde_json::{Value, json};

use crate::session::{Session, text};

fn speaking(version: &str) -> Value {
    json!({ "_meta": {
        "io.modelcontextprotocol/protocolVersion": version,
        "io.modelcontextprotocol/clientCapabilities": {},
    } })
}

/// The value at `pointer` in the response.
fn ask(session: &mut Session, method: &str, params: Value, pointer: &str) -> Value {
    let id = session.request(method, params);
    session.receive(|message| message["id"] == id).pointer(pointer).cloned().unwrap_or_default()
}

#[test]
fn initialize_agrees_on_a_version_that_has_it() {
    let world = World::new(Mode::User);
    for (wanted, agreed) in [("2024-11-05", "2024-11-05"), ("2026-07-28", "2025-11-25"), ("1999", "2025-11-25")] {
        let mut session = Session::without_handshake(&world, &[]);
        assert_eq!(ask(&mut session, "ping", json!({}), "/result"), json!({}));
        assert_eq!(ask(&mut session, "tools/list", json!({}), "/error/code"), -32602);
        assert_eq!(ask(&mut session, "server/discover", speaking("2026-07-28"), "/result/resultType"), "complete");
        let client = json!({ "name": "test", "version": "1" });
        let params = json!({ "protocolVersion": wanted, "capabilities": {}, "clientInfo": client });
        assert_eq!(ask(&mut session, "initialize", params, "/result/protocolVersion"), agreed);
        let listed = ask(&mut session, "tools/list", json!({}), "/result");
        assert_eq!(Vec::from_iter(listed.as_object().unwrap().keys()), ["tools"]);
        session.end().success();
    }
}

#[test]
fn without_initialize_each_request_names_its_version() {
    let world = World::new(Mode::User);
    let mut session = Session::without_handshake(&world, &[]);
    for (method, params, pointer, expected) in [
        ("tools/list", speaking("1999"), "/error/code", json!(-32022)),
        ("tools/list", speaking("2026-07-28"), "/result/resultType", json!("complete")),
        ("tools/list", speaking("2026-07-28"), "/result/ttlMs", json!(0)),
        ("tools/list", json!({}), "/error/code", json!(-32602)),
        ("ping", speaking("2026-07-28"), "/error/code", json!(-32601)),
    ] {
        assert_eq!(ask(&mut session, method, params, pointer), expected, "{method} {pointer}");
    }
    session.end().success();
}

#[test]
fn a_wrong_message_is_refused_and_the_session_goes_on() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    let too_long =
        format!(r#"{{"jsonrpc":"2.0","id":"x","method":"ping","params":{{"a":"{}"}}}}"#, "a".repeat(17 << 20));
    let (x, null) = (&json!("x"), &Value::Null);
    let cases: [(&[u8], _, _); _] = [
        (b"not JSON", null, -32700),
        (br#"{"jsonrpc":"2.0","id":"x","method":"ping""#, null, -32700),
        (b"{\"jsonrpc\":\"2.0\",\"id\":\"x\",\"method\":\"\xff\"}", null, -32700),
        (b"[]", null, -32600),
        (b"5", null, -32600),
        (br#"[{"jsonrpc":"2.0","id":"x","method":"ping"}]"#, null, -32600),
        (br#"{"id":"x","method":"ping"}"#, x, -32600),
        (br#"{"jsonrpc":"2.0","id":"x"}"#, x, -32600),
        (br#"{"jsonrpc":"2.0","method":1}"#, null, -32600),
        (br#"{"jsonrpc":"2.0","id":null,"method":"ping"}"#, null, -32600),
        (br#"{"jsonrpc":"2.0","id":1.5,"method":"ping"}"#, &json!(1.5), -32600),
        (br#"{"jsonrpc":"2.0","id":"\ud83d","method":"ping"}"#, null, -32600),
        (br#"{"jsonrpc":"2.0","id":"x","method":"\ud83d"}"#, x, -32600),
        (br#"{"jsonrpc":"2.0","id":"x","method":"ping","\ud83d":1}"#, x, -32600),
        (br#"{"jsonrpc":"2.0","id":"x","method":"ping","params":[]}"#, x, -32600),
        (br#"{"jsonrpc":"2.0","id":"x","method":"prompts/list"}"#, x, -32601),
        (br#"{"jsonrpc":"2.0","id":"x","method":"tools/call"}"#, x, -32602),
        (br#"{"jsonrpc":"2.0","id":"x","method":"tools/call","params":{"name":5}}"#, x, -32602),
        (br#"{"jsonrpc":"2.0","id":"x","method":"tools/call","params":{"name":"nope"}}"#, x, -32602),
        (br#"{"jsonrpc":"2.0","id":"x","method":"tools/call","params":{"name":"\ud83d"}}"#, x, -32602),
        (too_long.as_bytes(), x, -32600),
        (&too_long.as_bytes()[1..], null, -32600),
    ];
    for (line, id, code) in cases {
        // None of these gets an answer.
        session.send_line(" \r");
        session.send(json!({ "method": "notifications/unknown" }));
        session.send(json!({ "method": "notifications/cancelled", "params": [] }));
        session.send(json!({ "id": null, "error": { "code": -32700, "message": "Parse error" } }));
        session.send_line(line);
        let (response, line) = (session.receive(|_| true), String::from_utf8_lossy(line));
        assert_eq!((response.get("id"), response["error"]["code"].as_i64()), (Some(id), Some(code)), "{line:.80}");
    }
    assert_eq!(session.call("run_command", json!({ "command": "echo on" }))["stdout"], "on\n");

    let mut session = Session::speaking("2025-11-25", &world, &[], json!({}));
    session.send_line("not JSON");
    assert_eq!(session.receive(|message| message["error"]["code"] == -32700).get("id"), None);
}

#[test]
fn arguments_that_cannot_be_held_fail_their_call() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    let mut write = |content: &str| {
        let params = format!(r#"{{"name":"write_file","arguments":{{"path":"made","content":{content}}}}}"#);
        session.send_line(format!(r#"{{"jsonrpc":"2.0","method":"tools/call","params":{params},"id":7}}"#));
        session.result(7)
    };
    let deep = "[".repeat(200) + &"]".repeat(200);
    for (content, cause) in [
        (r#""\ud83d""#, "surrogate pair"),
        (r#""\ude00 a""#, "surrogate pair"),
        (r#""\ud83d\u0041""#, "surrogate pair"),
        ("1e999", "out of range"),
        (&deep, "recursion"),
    ] {
        let result = write(content);
        assert!(result["isError"] == true && text(&result["content"][0]["text"]).contains(cause), "{result}");
    }
    assert_eq!(world.on_host("ls"), "");
    assert_eq!(write(r#""\ud83d\ude00 \\ud83d""#)["isError"], false);
    assert_eq!(world.on_host("cat made"), "😀 \\ud83d");
}

#[test]
fn a_version_with_batches_gets_one_answer_to_each() {
    let world = World::new(Mode::User);
    let mut session = Session::speaking("2025-03-26", &world, &[], json!({}));
    let request = |id, method, params| json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params });
    let run = |id, line| {
        request(
            id,
            "tools/call",
            json!({ "name": "run_command", "arguments": { "command": line, "timeout_secs": 600 } }),
        )
    };
    let notification = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
    world.on_host("mkfifo gate");
    session.send_line(json!([notification, notification]).to_string());
    // The first call ends only if the second runs beside it.
    let (ping, initialize) = (request("c", "ping", json!({})), request("d", "initialize", json!({})));
    let batch = json!([
        run("a", "cat gate"),
        run("b", "echo on >gate"),
        notification,
        ping,
        initialize,
        1,
        run("e", "sleep 600")
    ]);
    session.send_line(batch.to_string());
    session.send(json!({ "method": "notifications/cancelled", "params": { "requestId": "e" } }));
    let answers = session.receive(|_| true);
    let outline = answers.as_array().unwrap().iter().map(|it| json!([it["id"], it["error"]["code"]]));
    assert_eq!(
        Value::from_iter(outline),
        json!([["a", null], ["b", null], ["c", null], ["d", -32600], [null, -32600]])
    );
    assert_eq!(answers[0]["result"]["structuredContent"]["stdout"], "on\n");
    for batch in [json!([]), json!(vec![ping; 257])] {
        session.send_line(batch.to_string());
        assert_eq!(session.receive(|_| true)["error"]["code"], -32600);
    }
}

#[test]
fn the_end_of_input_ends_the_calls_in_flight() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &["--max-wait", "1h"]);
    let terminal = session.call("open_shell", json!({}))["session_id"].clone();
    let command = "trap '' INT HUP TERM; touch started.$$; sleep 600";
    session.begin("run_command", json!({ "command": command, "timeout_secs": 600 }));
    session.begin("shell_exec", json!({ "session_id": terminal, "command": command, "timeout_secs": 600 }));
    eventually("both run", || world.on_host("ls | wc -l") == "2");
    // Nobody reads this answer, which is more than the socket holds.
    world.write("workspace/long", "\"".repeat(60_000));
    for _ in 0..4 {
        session.begin("read_file", json!({ "path": "long", "max_bytes": 60_000 }));
    }
    session.end().success();
    assert_eq!(world.on_host("sbx ls -q"), "");
}

/// As when the daemon is busy with a large snapshot, or its host no longer answers.
#[test]
fn the_server_does_not_wait_for_a_slow_daemon_to_end_the_sandbox() {
    struct Stopped(Pid);
    impl Drop for Stopped {
        fn drop(&mut self) {
            let _ = kill_process(self.0, Signal::CONT);
        }
    }
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &["--cow"]);
    session.call("write_file", json!({ "path": "new", "content": "text" }));
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", world.daemon.id())).unwrap();
    let children = children.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap());
    let stopped = Vec::from_iter(children.filter(|pid| kill_process(*pid, Signal::STOP).is_ok()).map(Stopped));
    session.close_input();
    eventually("the server has left", || session.has_exited());
    drop(stopped);
    let said = session.end().stderr;
    let id = world.on_host("sbx ls -q");
    assert!(said.contains("still ending") && said.contains(&format!("`sbx apply {id}`")), "{said}");
    eventually("the sandbox has ended", || world.on_host("sbx ls").contains("stopped"));
    assert_eq!(world.on_host(&format!("sbx apply {id} >&2; cat new")), "text");
}

#[test]
fn a_request_is_answered_after_the_input_has_ended() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    let id = session.request("ping", json!({}));
    session.close_input();
    assert_eq!(session.result(id), json!({}));
}

#[test]
fn the_last_request_needs_no_newline() {
    let world = World::new(Mode::User);
    let answer = world.on_host(r#"printf '{"jsonrpc":"2.0","id":7,"method":"ping"}' | sbx mcp"#);
    assert_eq!(answer.parse::<Value>().unwrap()["id"], 7);
}
