//! The habits of compatible servers: their addresses, their forms of content, and contexts that are too small.

use sandboxd_tests::{Mode, World, finish};
use serde_json::{Value, json};

use crate::in_every_api;
use crate::script::{Api, Reply, Step, calls, says};
use crate::server::{KEY, Server, events};

in_every_api!(a_base_url_keeps_its_query, a_prompt_that_was_cut_gets_one_warning);

fn a_base_url_keeps_its_query(api: Api) {
    let world = World::new(Mode::User);
    let query = "?api-version=2025-04-01&code=dummy%2Fcode";
    let server = Server::start(api, [says("One."), says("Two."), Step::Status(400, "", "No".to_owned())]);
    let provider = if api == Api::Anthropic { "anthropic" } else { "openai" };
    let run = |path: &str| {
        server.run(&world, &["--provider", provider, "--base-url", &format!("{}{path}{query}", server.origin()), "Hi"])
    };
    assert_eq!([run("/v1/").success(), run(api.path()).success()], ["One.", "Two."]);
    let failed = run("/v1");
    assert!(failed.stderr.contains("answered 400") && !failed.stderr.contains("dummy"), "{failed:?}");
    assert_eq!(server.targets(), vec![format!("{}{query}", api.path()); 3]);
}

/// An error in the stream, in a form that each API has.
fn in_stream(message: &str) -> Step {
    Step::Events(vec![json!({ "type": "error", "error": { "message": message } })], json!(0))
}

#[test]
fn a_key_that_the_server_quotes_is_not_shown() {
    let world = World::new(Mode::User);
    let query = "?api-version=2025-04-01&code=dummy%2Fcode";
    let quoted = format!("Cannot POST /v1{query}");
    for (step, shown) in [
        (Step::Status(404, "", quoted.clone()), "?api-version=2025-04-01&code=[key]"),
        (in_stream(&quoted), "?api-version=2025-04-01&code=[key]"),
        // Shortening must not leave a part of a key.
        (in_stream(&format!("{KEY} ").repeat(400)), "[key] [key]"),
    ] {
        let server = Server::start(Api::Openai, [step]);
        let run = server.run(&world, &["--max-retries=0", &format!("--base-url={}/v1{query}", server.origin()), "Hi"]);
        let has_a_part = ["dummy", "scripted-server"].iter().any(|part| run.stderr.contains(part));
        assert!(run.stderr.contains(shown) && !has_a_part && run.stderr.len() < 2000, "{run:?}");
    }
}

#[test]
fn a_mistyped_base_url_is_refused_without_its_key() {
    let (world, server) = (World::new(Mode::User), Server::absent(Api::Openai));
    for url in ["localhost/v1?code=dummy-code", "htp://ann:dummy-word@localhost/v1"] {
        let run = server.run(&world, &["--base-url", url, "Hi"]);
        assert!(run.stderr.contains("is not a base URL") && !run.stderr.contains("dummy"), "{run:?}");
    }
}

#[test]
fn a_key_in_the_base_url_stays_outside_the_sandbox() {
    let world = World::new(Mode::User);
    let profile = world.write("greedy.toml", "[env]\ninherit = [\"OPENAI_*\"]");
    let server = Server::start(Api::Openai, [calls("run_command", json!({ "command": "env" })), says("Seen.")]);
    let url = format!("{}/v1?code=dummy-code", server.origin());
    let run = |args: &[&str]| finish(server.agent(&world, args).env("OPENAI_BASE_URL", &url));
    run(&["--approval", "off", "--profile", profile.to_str().unwrap(), "Look"]).success();
    let seen = &server.results()[0];
    assert!(seen.contains("OPENAI_MODEL") && !seen.contains("dummy"), "{seen}");
    let passed = run(&["-e", "OPENAI_BASE_URL", "Look"]);
    assert!(passed.code == Some(125) && passed.stderr.contains("would put the model's key"), "{passed:?}");
}

#[test]
fn a_gateway_that_names_another_api_as_it_fails_is_asked_again() {
    let world = World::new(Mode::User);
    for (api, path) in [(Api::Openai, "/v1/responses"), (Api::Responses, "/v1/chat/completions")] {
        let message = format!("upstream {path} timed out");
        let failure = Step::Status(502, "retry-after-ms: 1\r\n", message.clone());
        let server = Server::start(api, [in_stream(&message), failure, says("Done.")]);
        assert_eq!(server.run(&world, &["Try"]).success(), "Done.");
    }
}

#[test]
fn content_in_parts_is_shown_and_sent_back() {
    let world = World::new(Mode::User);
    let text = |text: &str| json!({ "type": "text", "text": text });
    let thinking = |thought: &str| json!({ "type": "thinking", "thinking": [text(thought)] });
    let image = json!({ "type": "image_url", "image_url": { "url": "data:," } });
    for (pieces, thought, kept) in [
        (json!([[text("Hel")], [text("l"), text("o")]]), "", json!("Hello")),
        (json!(["", [text("H")], "el", [], text("l"), ["o"], null]), "", json!("Hello")),
        (
            json!(["", [thinking("Let me ")], [thinking("see."), text("He")], "llo"]),
            "Let me see.",
            json!([thinking("Let me see."), text("Hello")]),
        ),
        (json!([[image], [image], "Hello"]), "", json!([image, image, text("Hello")])),
    ] {
        let chunk = |piece: &Value| json!({ "choices": [{ "delta": { "content": piece } }] });
        let end = json!({ "choices": [{ "delta": {}, "finish_reason": "stop" }] });
        let chunks = pieces.as_array().unwrap().iter().map(chunk).chain([end]).collect();
        let reply = Step::Events(chunks, json!({ "role": "assistant", "content": kept }));
        let server = Server::start(Api::Openai, [reply, says("Done.")]);
        let run = server.run(&world, &["--json", "Greet"]);
        let joined = |kind| events(&run, kind).iter().map(|event| event["text"].as_str().unwrap()).collect::<String>();
        assert_eq!([joined("text"), joined("thinking")], ["Hello", thought]);
        assert_eq!(server.run(&world, &["--continue", "Go on"]).success(), "Done.");
    }
}

fn a_prompt_that_was_cut_gets_one_warning(api: Api) {
    let world = World::new(Mode::User);
    let long_task = "word ".repeat(9000);
    // The task, the input and cached tokens of each reply, and the count that the warning names.
    let cases: [(_, &[[u64; 2]], Option<u64>); _] = [
        ("Look", &[[2050, 0], [2050, 2049]], Some(2050)),
        ("Look", &[[4096, 0], [4096, 0]], Some(4096)),
        ("Look", &[[900, 0]], Some(900)),
        (&long_task, &[[6000, 0]], Some(6000)),
        ("Look", &[[5000, 0], [7900, 0], [7700, 0]], Some(7700)),
        ("Look", &[[3300, 0], [4096, 3300], [9000, 4096]], None),
        // Servers that count cached tokens apart, leave them out, or count nothing.
        ("Look", &[[700, 4300], [600, 5000], [2900, 2800]], None),
        ("Look", &[[5000, 0], [90, 0]], None),
        ("Look", &[[0, 0], [0, 0]], None),
    ];
    for (task, counts, named) in cases {
        let reply = |tokens: &[u64; 2]| Reply { tokens: Some(*tokens), ..Reply::default() }.call("list_dir", "{}");
        let server = Server::start(api, counts.iter().map(reply).map(Step::Reply).chain([says("Done.")]));
        let run = server.run(&world, &[task]);
        assert_eq!(run.success(), "Done.");
        let warnings = Vec::from_iter(run.stderr.lines().filter(|line| line.starts_with("sbx: warning: ")));
        assert_eq!(warnings.len(), usize::from(named.is_some()), "{counts:?}: {warnings:?}");
        for (warning, count) in warnings.iter().zip(named) {
            assert!(warning.contains(&format!("only {count} tokens")) && warning.contains("OLLAMA_CONTEXT_LENGTH"));
        }
    }
}

#[test]
fn a_context_that_fills_later_gets_a_warning_though_it_is_cached() {
    let reply = |tokens| Step::Reply(Reply { tokens: Some(tokens), ..Reply::default() }.call("list_dir", "{}"));
    let replies = [[3900, 0], [4096, 3900], [4096, 4095]].map(reply);
    let server = Server::start(Api::Openai, replies.into_iter().chain([says("Done.")]));
    let run = server.run(&World::new(Mode::User), &["Look"]);
    assert!(run.stderr.contains("only 4096 tokens"), "{run:?}");
}

#[test]
fn an_error_with_a_way_out_names_it_and_is_not_retried() {
    let world = World::new(Mode::User);
    let status = |code, message: &str| Step::Status(code, "", message.to_owned());
    let (responses, chat) = ("`--api responses`", "`--api chat`");
    for (api, step, advice) in [
        (Api::Openai, status(400, "To use function tools, use /v1/responses"), responses),
        (Api::Openai, status(404, "This model is only supported in v1/responses"), responses),
        (Api::Responses, status(404, "page not found"), chat),
        (Api::Responses, status(400, "That model is not supported with the Responses API."), chat),
        (Api::Openai, status(500, "the request exceeds the available context size"), "`--ctx-size`"),
        (Api::Responses, status(400, "This model's maximum context length is 4096 tokens."), "`--max-model-len`"),
        (Api::Openai, in_stream("Cannot truncate prompt with n_keep (5000) >= n_ctx (4096)"), "LM Studio"),
        (Api::Responses, in_stream("Your input exceeds the context window of this model."), "a new conversation"),
        (Api::Anthropic, in_stream("prompt is too long"), "a new conversation"),
    ] {
        let server = Server::start(api, [step]);
        let run = server.run(&world, &["Try"]);
        assert!(run.code == Some(125) && run.stderr.contains(advice) && server.requests().len() == 1, "{run:?}");
    }
}
