//! How a question reaches the person, and what becomes of the call meanwhile.

use sandboxd_tests::{Mode, World, eventually, finish};
use serde_json::{Value, json};

use crate::session::{Session, text};

const ASK: [&str; 2] = ["--approval", "ask"];

fn waiting(world: &World) -> Vec<Value> {
    world.connect().call("list_approvals", json!({}))["approvals"].as_array().unwrap().clone()
}

fn the_question(world: &World) -> String {
    eventually("a question waits", || waiting(world).len() == 1);
    text(&waiting(world)[0]["approval_id"]).to_owned()
}

fn is_form(message: &Value) -> bool {
    message["method"] == "elicitation/create"
}

#[test]
fn the_mode_is_auto_unless_a_flag_or_the_profile_names_one() {
    let world = World::new(Mode::User);
    let profile = world.write("asks.toml", "[approval]\nmode = \"ask\"");
    let profile = ["--profile", profile.to_str().unwrap()];
    for (flags, reason) in [(&[][..], "mode_auto"), (&["--approval", "off"], "mode_off"), (&profile, "mutating")] {
        let (session, mut wire) = (Session::start(&world, flags), world.connect());
        let id = wire.call("list_sandboxes", json!({}))["sandboxes"][0]["sandbox_id"].clone();
        assert_eq!(wire.call("check_command", json!({ "command": "touch file", "sandbox_id": id }))["reason"], reason);
        session.end().success();
    }
}

#[test]
fn without_forms_a_call_waits_for_sbx_approve() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &ASK);
    for (verb, is_error, files) in [("deny", true, ""), ("approve", false, "file")] {
        let id = session.begin("run_command", json!({ "command": "touch file" }));
        finish(&mut world.sbx(&[verb, &the_question(&world)])).success();
        assert_eq!(session.result(id)["isError"], is_error);
        assert_eq!(world.on_host("ls"), files);
    }
    assert!(session.end().stderr.contains("waiting for `sbx approve "));
}

#[test]
fn an_approval_serves_a_wait_that_was_shortened() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &ASK);
    let mut approved = |tool, arguments| {
        let id = session.begin(tool, arguments);
        finish(&mut world.sbx(&["approve", &the_question(&world)])).success();
        let result = session.result(id);
        assert_eq!(result["isError"], false, "{result}");
        result["structuredContent"].clone()
    };
    let terminal = approved("open_shell", json!({}))["session_id"].clone();
    approved("shell_exec", json!({ "session_id": terminal, "command": "touch one", "timeout_secs": 600 }));
    approved("shell_batch", json!({ "session_id": terminal, "steps": [{ "type": "exec", "command": "touch two" }] }));
    assert_eq!(world.on_host("echo *"), "one two");
}

#[test]
fn a_late_answer_serves_the_repeated_call_once() {
    let world = World::new(Mode::User);
    let flags = ["--approval", "ask", "--max-wait", "200ms"];
    let mut session = Session::with_capabilities(&world, &flags, json!({ "elicitation": {} }));
    let append = json!({ "path": "file", "content": "x", "append": true });
    let error = session.error("write_file", append.clone());
    assert!(error.contains(&format!("`sbx approve {}`", the_question(&world))), "{error}");
    let form = session.receive(is_form);
    assert_eq!(session.error("write_file", append.clone()), error);
    assert!(!session.has_unread("elicitation/create"));
    session.send(json!({ "id": form["id"], "result": { "action": "accept", "content": { "decision": "allow" } } }));
    eventually("the answer has arrived", || waiting(&world).is_empty());
    assert_eq!(world.on_host("ls"), "");
    session.call("write_file", append.clone());
    assert!(session.error("write_file", append).starts_with("approval_required"));
    assert_eq!(world.on_host("cat file"), "x");
}

#[test]
fn only_a_yes_in_the_form_allows() {
    let world = World::new(Mode::User);
    let mut session = Session::with_capabilities(&world, &ASK, json!({ "elicitation": {} }));
    for (answer, is_allowed) in [
        (json!({ "action": "cancel" }), false),
        (json!({ "action": "decline", "content": { "decision": "allow" } }), false),
        (json!({ "action": "accept", "content": { "decision": "deny" } }), false),
        (json!({ "action": "accept", "content": { "decision": "perhaps" } }), false),
        (json!({ "action": "accept", "content": {} }), true),
        (json!({ "action": "accept", "content": { "decision": "always" } }), true),
    ] {
        let id = session.begin("run_command", json!({ "command": "touch file" }));
        let form = session.receive(is_form);
        session.send(json!({ "id": form["id"], "result": answer }));
        assert_eq!(session.result(id)["isError"], !is_allowed, "{answer}");
        assert_eq!(world.workspace.join("file").exists(), is_allowed);
    }
    assert_eq!(session.call("run_command", json!({ "command": "touch file" }))["exit_code"], 0);
}

#[test]
fn a_form_is_taken_down_when_its_question_is_gone() {
    let world = World::new(Mode::User);
    let mut session = Session::with_capabilities(&world, &ASK, json!({ "elicitation": {} }));
    let is_taken_down = |session: &mut Session, form: Value| {
        session.receive(|message| message["params"]["requestId"] == form["id"])["method"] == "notifications/cancelled"
    };
    let id = session.begin("run_command", json!({ "command": "touch file" }));
    let form = session.receive(is_form);
    session.cancel(id);
    assert!(is_taken_down(&mut session, form));
    assert_eq!((waiting(&world).len(), world.on_host("ls").as_str()), (0, ""));

    let id = session.begin("run_command", json!({ "command": "touch file" }));
    let form = session.receive(is_form);
    finish(&mut world.sbx(&["approve", &the_question(&world)])).success();
    assert!(is_taken_down(&mut session, form));
    assert_eq!(session.result(id)["structuredContent"]["exit_code"], 0);
}
