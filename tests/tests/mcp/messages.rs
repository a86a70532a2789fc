//! The protocol beneath the tools: handshakes, and messages that are wrong.

use sandboxd_tests::{Mode, World};
use serde_json::{Value, json};

use crate::session::Session;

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
    for (line, id, code) in [
        ("[]", None, -32600),
        (r#"{"id":"x","method":"ping"}"#, None, -32600),
        (r#"{"jsonrpc":"2.0","id":1.5,"method":"ping"}"#, None, -32600),
        (r#"{"jsonrpc":"2.0","id":"x","method":"ping","params":[]}"#, None, -32600),
        (r#"{"jsonrpc":"2.0","id":"x","method":"prompts/list"}"#, Some("x"), -32601),
        (r#"{"jsonrpc":"2.0","id":"x","method":"tools/call"}"#, Some("x"), -32602),
        (r#"{"jsonrpc":"2.0","id":"x","method":"tools/call","params":{"name":5}}"#, Some("x"), -32602),
        (&too_long, Some("x"), -32600),
    ] {
        // Neither of these gets an answer.
        session.send_line("not JSON");
        session.send(json!({ "method": "notifications/unknown" }));
        session.send_line(line);
        let response = session.receive(|_| true);
        assert_eq!((response["id"].as_str(), response["error"]["code"].as_i64()), (id, Some(code)), "{line:.80}");
    }
    assert_eq!(session.call("run_command", json!({ "command": "echo on" }))["stdout"], "on\n");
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
