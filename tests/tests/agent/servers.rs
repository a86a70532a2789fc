//! The habits of compatible servers: their addresses, their forms of content, and contexts that are too small.

use sandboxd_tests::{Mode, World};
use serde_json::{Value, json};

use crate::in_every_api;
use crate::script::{Api, Reply, Step, says};
use crate::server::{Server, events};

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
    let cases: [(&str, &[[u64; 2]], Option<u64>); 9] = [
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
fn an_error_with_a_way_out_names_it_and_is_not_retried() {
    let world = World::new(Mode::User);
    let status = |code, message: &str| Step::Status(code, "", message.to_owned());
    let in_stream = |message| Step::Events(vec![json!({ "type": "error", "error": { "message": message } })], json!(0));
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
