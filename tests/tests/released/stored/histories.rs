//! The conversations of `sbx agent`, in the form of each API.

use std::collections::BTreeSet;

use sandboxd_tests::{Mode, World};
use serde_json::{Value, json};

use super::{json_lines, load_sample, samples, save_sample};
use crate::script::{Api, Reply, Step, says};
use crate::server::{Server, events};
use crate::{assert_within, frozen};

/// Each with the directory of its first sample.
const SAMPLES: [(Api, &str, &str); 3] = [
    (Api::Anthropic, "0.1.0", "history-anthropic.jsonl"),
    (Api::Openai, "0.1.0", "history-openai.jsonl"),
    (Api::Responses, "histories-2", "history-responses.jsonl"),
];

const CONVERSATIONS: &str = "home/.local/state/sandboxd/conversations";

#[test]
fn a_history_resumes_whole() {
    let paths = |(api, first, name)| BTreeSet::from_iter(samples(first, name)).into_iter().map(move |path| (api, path));
    for (api, path) in SAMPLES.into_iter().flat_map(paths) {
        let world = World::new(Mode::User);
        // The server takes back only the messages that it has sent.
        let (server, id) = converse(&world, api);
        world.on_host(&format!("rm ../{CONVERSATIONS}/{id}.jsonl"));
        let sample = load_sample(&world, &path);
        world.write(format!("{CONVERSATIONS}/abc.jsonl"), &sample);
        assert_eq!(server.run(&world, &["--continue", "Again"]).success(), "Resumed.");

        let mut lines = json_lines(&sample);
        // The new question comes after a notice that the sandbox is another.
        let question =
            json_lines(&frozen::read(&world.top.join(format!("{CONVERSATIONS}/abc.jsonl")))).remove(lines.len());
        assert!(question["text"].as_str().unwrap().ends_with("Again"), "{question}");
        lines.push(question);
        assert_within(&request(api, &lines), &server.last_request());
    }
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_histories() {
    for (api, _, name) in SAMPLES {
        let world = World::new(Mode::User);
        world.write("workspace/AGENTS.md", "Only the sample's system prompt has this line.");
        let (_server, id) = converse(&world, api);
        save_sample(&world, name, &frozen::read(&world.top.join(format!("{CONVERSATIONS}/{id}.jsonl"))));
    }
}

/// Has a conversation with a call that succeeds and one that fails. Returns its id, and a server with one reply left.
fn converse(world: &World, api: Api) -> (Server, String) {
    let calls = Reply::default().call("run_command", json!({ "command": "echo naïve" })).call("absent", "{}");
    let server = Server::start(api, [Step::Reply(calls), says("Done."), says("Resumed.")]);
    let id = events(&server.run(world, &["--json", "Greet"]), "end")[0]["conversation"].as_str().unwrap().to_owned();
    (server, id)
}

/// What a request must hold after these lines of a history.
fn request(api: Api, lines: &[Value]) -> Value {
    let [header, question, calls, first, second, answer, again] = lines else { panic!("{lines:#?}") };
    let (calls, answer) = (&calls["message"], &answer["message"]);
    let says = |role, text: &Value| json!({ "role": role, "content": text });
    if api == Api::Responses {
        let results = [first, second].map(|it| json!({ "call_id": it["id"], "output": it["content"] }));
        let [question, again] = [question, again].map(|it| [says("user", &it["text"])]);
        let input = [&question[..], calls.as_array().unwrap(), &results, answer.as_array().unwrap(), &again].concat();
        return json!({ "instructions": header["system"], "input": input });
    }
    if api == Api::Openai {
        let [first, second] = [first, second].map(|it| json!({ "tool_call_id": it["id"], "content": it["content"] }));
        let [question, again] = [question, again].map(|it| says("user", &it["text"]));
        return json!({ "messages": [says("system", &header["system"]), question, calls, first, second, answer, again] });
    }
    let result = |it: &Value| json!({ "tool_use_id": it["id"], "content": it["content"], "is_error": it["is_error"] });
    let [question, again] = [question, again].map(|it| json!({ "role": "user", "content": [{ "text": it["text"] }] }));
    let results = json!({ "role": "user", "content": [result(first), result(second)] });
    json!({ "system": header["system"], "messages": [question, calls, results, answer, again] })
}
