//! What only the Responses API has: items, phases, and its own ways to fail.

use sandboxd_tests::{Mode, World, finish};
use serde_json::{Value, json};

use crate::responses_form::{function_call, message, reasoning, stream};
use crate::script::{Api, Step, says};
use crate::server::{KEY, Server, events};

/// A reply with these items, of which those in `kept` must come back.
fn reply(items: &[Value], reason: Option<&str>, kept: std::ops::Range<usize>) -> Step {
    Step::Events(stream(items, reason, [100, 0]), items[kept].into())
}

fn touches() -> Value {
    function_call("call_1", "run_command", r#"{"command":"touch ran"}"#)
}

#[test]
fn commentary_is_not_the_answer() {
    let world = World::new(Mode::User);
    let first = [reasoning(0), message("I will look.", "commentary")];
    let second = [message("Nearly there.", "commentary"), message("Here it is.", "final_answer")];
    let server = Server::start(Api::Responses, [reply(&first, None, 0..2), reply(&second, None, 0..2)]);
    assert_eq!(server.run(&world, &["Look"]).success(), "I will look.\nNearly there.\nHere it is.");
    assert_eq!(server.last_request()["input"].as_array().unwrap()[1..], first);
}

#[test]
fn reasoning_that_a_server_would_refuse_is_not_sent_back() {
    let world = World::new(Mode::User);
    let bare = json!({ "type": "reasoning", "id": "rs_bare", "summary": [], "encrypted_content": null });
    let plain = json!({ "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": "So." }] });
    let cut_off = reply(&[bare, plain, message("Well", "commentary"), reasoning(0)], Some("max_output_tokens"), 1..3);
    let only_thought = reply(&[reasoning(1)], Some("max_output_tokens"), 0..0);
    let server = Server::start(Api::Responses, [cut_off, only_thought, says("Done.")]);
    for flags in [&[][..], &["--continue"]] {
        let run = server.run(&world, &[flags, &["--json", "Think"]].concat());
        assert_eq!((&events(&run, "turn_end")[0]["reason"], run.code), (&json!("max_tokens"), Some(1)));
    }
    assert_eq!(server.run(&world, &["--continue", "Go on"]).success(), "Done.");
}

#[test]
fn either_copy_of_the_items_is_enough() {
    let items = [message("Touching.", "commentary"), touches()];
    let mut whole = stream(&items, None, [100, 0]);
    let only_at_the_end = whole.split_off(whole.len() - 1);
    whole.push(json!({ "type": "response.completed", "response": { "output": [] } }));
    for sent in [only_at_the_end, whole] {
        let world = World::new(Mode::User);
        let server = Server::start(Api::Responses, [Step::Events(sent, items.to_vec().into()), says("Done.")]);
        assert_eq!(server.run(&world, &["--approval", "off", "Touch"]).success(), "Touching.\nDone.");
        assert_eq!((server.results().len(), world.on_host("ls").as_str()), (1, "ran"));
    }
}

#[test]
fn a_refusal_is_shown_and_not_kept() {
    let world = World::new(Mode::User);
    let mut refusal = message("", "final_answer");
    refusal["content"] = json!([{ "type": "refusal", "refusal": "Not that." }]);
    let server = Server::start(Api::Responses, [reply(&[refusal, touches()], None, 0..0), says("Done.")]);
    let run = server.run(&world, &["--approval", "off", "Try"]);
    assert!(run.code == Some(1) && run.stdout == "Not that.\n" && run.stderr.contains("refused to answer"), "{run:?}");
    assert_eq!(server.run(&world, &["--continue", "Then this"]).success(), "Done.");
    assert_eq!(world.on_host("ls"), "");
}

#[test]
fn a_failed_response_runs_no_call() {
    let world = World::new(Mode::User);
    let error = |code: &str| json!({ "code": code, "message": format!("Because of {KEY}.") });
    let failed = |code| json!({ "type": "response.failed", "response": { "status": "failed", "error": error(code) } });
    for (last, code, words) in [
        (failed("server_error"), 0, "trying again"),
        (failed("invalid_prompt"), 125, "Because of [key]."),
        (failed("bio_policy"), 1, "Because of [key]."),
        (json!({ "type": "error", "code": "rate_limit_exceeded", "message": "Slow down." }), 0, "Slow down.; trying"),
        (json!({ "type": "error", "error": error("insufficient_quota") }), 125, "Because of [key]."),
    ] {
        let mut sent = stream(&[touches()], None, [100, 0]);
        *sent.last_mut().unwrap() = last;
        let server = Server::start(Api::Responses, [Step::Events(sent, Value::Null), says("Done.")]);
        let run = server.run(&world, &["--approval", "off", "Try"]);
        assert!(run.code == Some(code) && run.stderr.contains(words), "{run:?}");
        assert_eq!((server.requests().len(), world.on_host("ls").as_str()), (1 + usize::from(code == 0), ""));
    }
}

#[test]
fn a_conversation_goes_on_in_its_own_api() {
    let (world, server) = (World::new(Mode::User), Server::start(Api::Responses, [says("One."), says("Two.")]));
    server.run(&world, &["First"]).success();
    let resume = |flags: &[&str]| finish(server.serve(world.sbx(&["agent", "--continue", "Second"])).args(flags));
    let refused = resume(&["--api", "chat"]);
    assert!(refused.code == Some(125) && refused.stderr.contains("`--api responses`"), "{refused:?}");
    assert_eq!(resume(&[]).success(), "Two.");
}
