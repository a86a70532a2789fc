//! Servers that fail, replies that stop short, and calls that are wrong.

use sandboxd_tests::{Mode, World, finish};
use serde_json::json;

use crate::in_every_api;
use crate::script::{Api, Reply, Step, calls, says};
use crate::server::{KEY, Server, events};

fn status(code: u16, headers: &'static str) -> Step {
    Step::Status(code, headers, format!("Not with {KEY}"))
}

in_every_api!(wrong_calls_are_answered_in_order, broken_streams_are_retried, every_stop_reason_is_handled);

fn wrong_calls_are_answered_in_order(api: Api) {
    let world = World::new(Mode::User);
    let cases = [
        ("run_command", r#"{"command": "ech"#, "not valid JSON"),
        ("run_command", "[1]", "must be a JSON object"),
        ("fly", "{}", "unknown tool"),
        ("run_command", r#"{"cmd":"true"}"#, "unknown key `cmd`"),
        ("run_command", r#"{"command":"touch ran","sandbox":{}}"#, "denied: `sandbox`"),
        ("run_command", r#"{"command":"touch ran","approval_id":"1"}"#, "denied: `approval_id`"),
        ("run_command", r#"{"command":"echo fine"}"#, "fine"),
    ];
    let reply = cases.iter().fold(Reply::default(), |reply, (name, written, _)| reply.call(name, written));
    let server = Server::start(api, [Step::Reply(reply), says("Sorry.")]);
    assert_eq!(server.run(&world, &["--approval", "off", "Try"]).success(), "Sorry.");
    server
        .results()
        .iter()
        .zip(cases)
        .for_each(|(result, (_, _, expected))| assert!(result.contains(expected), "{result}"));
    assert_eq!(world.on_host("ls"), "");
}

fn broken_streams_are_retried(api: Api) {
    let world = World::new(Mode::User);
    let cut = Reply::default().call("run_command", json!({ "command": "touch ran" }));
    let server = Server::start(api, [Step::Cut(cut), Step::Overloaded, says("Through.")]);
    let run = server.run(&world, &["--json", "--approval", "off", "Try"]);
    let pauses: Vec<_> = events(&run, "retry").iter().map(|retry| retry["wait_ms"].as_u64().unwrap()).collect();
    assert!(matches!(pauses[..], [375..=500, 750..=1000]), "{run:?}");
    assert_eq!((run.code, world.on_host("ls").as_str()), (Some(0), ""));
    assert!(server.requests().iter().all(|request| *request == server.last_request()));
}

fn every_stop_reason_is_handled(api: Api) {
    let world = World::new(Mode::User);
    // The stop reason, whether a call comes with it, and how the turn ends.
    let cases: &[_] = match api {
        Api::Anthropic => &[
            ("stop_sequence", false, "done"),
            ("pause_turn", false, "done"),
            ("max_tokens", false, "max_tokens"),
            ("max_tokens", true, "done"),
            ("refusal", true, "refusal"),
            ("model_context_window_exceeded", true, "context_full"),
            ("schema_enforcement_failed", true, "done"),
            ("something_new", true, "unknown"),
        ],
        Api::Openai => &[
            ("length", false, "max_tokens"),
            ("length", true, "done"),
            ("content_filter", true, "refusal"),
            ("insufficient_system_resource", true, "done"),
            ("something_new", true, "unknown"),
        ],
        Api::Responses => &[
            ("max_output_tokens", false, "max_tokens"),
            ("max_output_tokens", true, "done"),
            ("content_filter", true, "refusal"),
            ("something_new", true, "unknown"),
        ],
    };
    for (stop, has_call, ending) in cases {
        let reply = Reply { text: "So".to_owned(), stop: Some(stop), ..Reply::default() };
        let reply = if *has_call { reply.call("run_command", json!({ "command": "touch ran" })) } else { reply };
        let server = Server::start(api, [Step::Reply(reply), says("Done."), says("Done.")]);
        let run = server.run(&world, &["--json", "--approval", "off", "Try"]);
        assert_eq!(events(&run, "turn_end")[0]["reason"], *ending, "{stop}");
        assert_eq!(run.code, Some(i32::from(*ending != "done")), "{stop}");
        assert_eq!(server.requests().len() == 2, *ending == "done" && *stop != "stop_sequence", "{stop}");
        assert_eq!(server.run(&world, &["--continue", "Go on"]).success(), "Done.");
        assert!(!world.workspace.join("ran").exists(), "{stop}");
    }
}

#[test]
fn passing_failures_are_retried_as_the_server_asks() {
    let world = World::new(Mode::User);
    let failures = || [408, 429, 500, 529].map(|code| status(code, "retry-after-ms: 20\r\n"));
    let server = Server::start(Api::Anthropic, failures().into_iter().chain([says("Through.")]));
    let run = server.run(&world, &["--json", "Try"]);
    assert_eq!(events(&run, "retry").iter().filter(|retry| retry["wait_ms"] == 20).count(), 4);
    assert_eq!(run.code, Some(0));
    let server = Server::start(Api::Anthropic, failures());
    let run = server.run(&world, &["--max-retries", "2", "Try"]);
    assert_eq!((run.code, server.requests().len()), (Some(125), 3));
}

#[test]
fn lasting_failures_are_plain_messages() {
    let world = World::new(Mode::User);
    for (step, advice) in [
        (status(400, ""), "400: Not with [key]"),
        (status(401, ""), "check the key"),
        (status(404, ""), "`--model`"),
        (status(200, ""), "no event stream"),
        (status(307, "location: /elsewhere\r\n"), "redirects are not followed"),
        (status(500, "x-should-retry: false\r\n"), "500"),
        (status(429, "retry-after: 3600\r\n"), "a pause of 3600 s"),
    ] {
        let server = Server::start(Api::Openai, [step]);
        let run = server.run(&world, &["Try"]);
        assert!(run.stderr.contains(advice) && !run.stderr.contains(KEY), "{run:?}");
        assert_eq!((run.code, server.requests().len()), (Some(125), 1));
    }
}

#[test]
fn a_missing_key_or_server_is_a_plain_message() {
    let world = World::new(Mode::User);
    let run = finish(&mut world.sbx(&["agent", "Try"]));
    assert!(run.code == Some(125) && run.stderr.starts_with("sbx: no API key is set"), "{run:?}");
    let server = Server::absent(Api::Openai);
    let run = server.run(&world, &["--max-retries", "1", "Try"]);
    assert!(run.code == Some(125) && run.stderr.contains("cannot reach http://127.0.0.1:"), "{run:?}");
    assert_eq!(world.connect().call("list_sandboxes", json!({}))["sandboxes"], json!([]));
}

#[test]
fn it_stops_at_twenty_rounds_unless_told_otherwise() {
    let world = World::new(Mode::User);
    for (flags, rounds) in [(&[][..], 20), (&["--max-rounds", "2"], 2)] {
        let server = Server::start(Api::Openai, (0..30).map(|_| calls("list_processes", json!({}))));
        let run = server.run(&world, &[flags, &["Loop"]].concat());
        assert!(run.stderr.contains(&format!("stopped after {rounds} rounds")), "{run:?}");
        assert_eq!((run.code, server.requests().len()), (Some(1), rounds));
    }
}
