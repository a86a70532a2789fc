//! What the model is given, what is shown, and what is saved.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use sandboxd_tests::{Finished, Mode, World, eventually, finish, in_every_mode};
use serde_json::json;

use crate::in_every_api;
use crate::script::{Api, Reply, Step, calls, says};
use crate::server::{KEY, Server, events, messages};

fn saved(world: &World, id: &str) -> PathBuf {
    world.home.join(format!(".local/state/sandboxd/conversations/{id}.jsonl"))
}

fn conversation(run: &Finished) -> String {
    events(run, "end")[0]["conversation"].as_str().unwrap().to_owned()
}

in_every_mode!(the_key_never_enters_the_sandbox);

fn the_key_never_enters_the_sandbox(mode: Mode) {
    let world = World::new(mode);
    let profile = world.write("greedy.toml", "[env]\ninherit = [\"ANTHROPIC_*\", \"MY_*\"]");
    let look = calls(
        "run_command",
        json!({ "command": "cat /proc/[0-9]*/environ | tr '\\0' '\\n' | grep -e ANTHROPIC -e MY_" }),
    );
    let server = Server::start(Api::Anthropic, [look, says("Seen.")]);
    let mut agent =
        server.agent(&world, &["--json", "--approval", "off", "--profile", profile.to_str().unwrap(), "Look"]);
    let run = finish(agent.env("MY_COPY", format!("Bearer {KEY}")).env("MY_NAME", "Ada"));
    let seen = &server.results()[0];
    assert!(seen.contains("MY_NAME=Ada") && seen.contains("ANTHROPIC_MODEL") && !seen.contains(KEY), "{seen}");
    assert!(!fs::read_to_string(saved(&world, &conversation(&run))).unwrap().contains(KEY));
    let passed = server.run(&world, &["-e", "ANTHROPIC_API_KEY", "Look"]);
    assert!(passed.code == Some(125) && passed.stderr.contains("would put the model's key"), "{passed:?}");
}

#[test]
fn the_guide_and_the_notes_are_read_through_the_sandbox() {
    let world = World::new(Mode::User);
    world.write("workspace/AGENTS.md", "Indent with tabs.");
    world.write("home/diary", "Dear diary");
    let note =
        calls("write_file", json!({ "path": "AGENT_NOTES.md", "content": "The tests are slow.\n", "append": true }));
    let server = Server::start(Api::Anthropic, [note, says("Noted."), says("Hello.")]);
    server.run(&world, &["--approval", "off", "Remember"]).success();
    assert!(server.last_request()["system"].as_str().unwrap().contains("Indent with tabs."));
    world.on_host("ln -sf ~/diary AGENTS.md");
    server.run(&world, &["Hello"]).success();
    let system = server.last_request()["system"].to_string();
    assert!(system.contains("The tests are slow.") && !system.contains("Dear diary"), "{system}");
}

#[test]
fn the_model_has_only_the_chosen_tools() {
    let world = World::new(Mode::User);
    let server = Server::start(Api::Anthropic, [calls("run_command", json!({ "command": "true" })), says("No.")]);
    server.run(&world, &["--tools", "files", "Run"]).success();
    assert!(!server.requests()[0].to_string().contains("run_command"));
    assert!(server.results()[0].contains("unknown tool"));
    assert!(server.run(&world, &["--tools", "commands", "Run"]).stderr.contains("add `files`"));
}

#[test]
fn text_is_escaped_on_the_way_to_a_terminal() {
    let world = World::new(Mode::User);
    let prints =
        Reply::default().call("run_command", json!({ "command": "printf '\\033[2Jwiped'" })).call("\x1b[2J", "{}");
    let server = Server::start(Api::Openai, [Step::Reply(prints), says("a\x1b]0;title\x07\r\u{9b}\n\tb")]);
    let run = server.run(&world, &["--approval", "off", "Print"]);
    assert_eq!(run.stdout, "a\\u{1b}]0;title\\u{7}\\r\\u{9b}\n\tb\n");
    assert!(run.stderr.contains("\\u{1b}[2Jwiped") && !run.stderr.contains('\x1b'), "{run:?}");
}

in_every_api!(json_events_tell_all, a_conversation_is_resumed, a_killed_run_is_resumed);

fn json_events_tell_all(api: Api) {
    let world = World::new(Mode::User);
    let server =
        Server::start(api, [calls("run_command", json!({ "command": "echo hi" })), says("It says hi, naïvely.")]);
    let run = server.run(&world, &["--json", "--extra-body", r#"{"temperature": 0, "cache_control": null}"#, "Greet"]);
    let joined = |kind| events(&run, kind).iter().map(|event| event["text"].as_str().unwrap()).collect::<String>();
    assert_eq!(joined("text"), "It says hi, naïvely.");
    assert!(joined("thinking").starts_with("Step 0, then.") && events(&run, "text").len() > 1);
    assert_eq!(events(&run, "tool_call")[0]["arguments"], json!({ "command": "echo hi" }));
    assert_eq!(events(&run, "tool_result")[0]["result"]["stdout"], "hi\n");
    assert_eq!(events(&run, "turn_end")[0]["reason"], "done");
    assert_eq!(
        events(&run, "end")[0]["usage"],
        json!({ "input_tokens": 200, "cached_tokens": 80, "output_tokens": 20 })
    );
    let request = server.last_request();
    assert_eq!((request.get("temperature"), request.get("cache_control")), (Some(&json!(0)), None));
}

fn a_conversation_is_resumed(api: Api) {
    let world = World::new(Mode::User);
    let server = Server::start(api, [says("One."), says("Two."), says("Three."), says("Four.")]);
    let input = File::open(world.write("input", "first\n\nsecond\n")).unwrap();
    let id = conversation(&finish(server.agent(&world, &["--json"]).stdin(input)));
    assert_eq!(saved(&world, &id).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(server.run(&world, &["--resume", &id, "third"]).success(), "Three.");
    assert_eq!(server.run(&world, &["--continue", "fourth"]).success(), "Four.");
    let order = regex::Regex::new("first.*One.*second.*Two.*third.*Three.*fourth").unwrap();
    assert!(order.is_match(&messages(&server.last_request()).to_string()));
    assert_eq!(world.on_host("ls -A"), "");
    let elsewhere =
        server.run(&world, &["--workspace", world.top.join("bin").to_str().unwrap(), "--continue", "fifth"]);
    assert!(elsewhere.stderr.contains("no saved conversation"), "{elsewhere:?}");
}

fn a_killed_run_is_resumed(api: Api) {
    let world = World::new(Mode::User);
    let hangs = json!({ "command": "touch started; sleep 600", "timeout_secs": 600 });
    let both = Reply::default().call("run_command", json!({ "command": "echo early" })).call("run_command", hangs);
    let server = Server::start(api, [Step::Reply(both), says("Back.")]);
    let output = || File::create(world.top.join("output")).unwrap();
    let mut agent =
        server.agent(&world, &["--approval", "off", "Hang"]).stdout(output()).stderr(output()).spawn().unwrap();
    eventually("the command has started", || world.workspace.join("started").exists());
    assert!(server.run(&world, &["--continue", "Again"]).stderr.contains("is going on in another"));
    agent.kill().and_then(|()| agent.wait()).unwrap();
    world.on_host("printf '{\"type\":\"res' >>$(echo ~/.local/state/sandboxd/conversations/*)");
    assert_eq!(server.run(&world, &["--continue", "Again"]).success(), "Back.");
    assert!(
        matches!(&server.results()[..], [first, second] if first.contains("early") && second.starts_with("no result"))
    );
}

#[test]
fn a_history_that_cannot_be_resumed_is_left_alone() {
    let (world, server) = (World::new(Mode::User), Server::start(Api::Anthropic, []));
    let first = "{\"version\":1,\"api\":\"anthropic\",\"workspace\":null,\"system\":\"Be brief.\"}\n\
                 {\"type\":\"user\",\"text\":\"Are you there?\"}\n";
    for (content, advice) in [
        (first.replace(":1,", ":3,"), "later release"),
        (first.replace("anthropic", "openai"), "`--provider openai`"),
        (format!("{first}nonsense\n"), "line 3"),
    ] {
        let path = world.write(saved(&world, "abc"), &content);
        let run = server.run(&world, &["--resume", "abc", "Hello"]);
        assert!(run.code == Some(125) && run.stderr.contains(advice), "{run:?}");
        assert_eq!(fs::read_to_string(path).unwrap(), content);
    }
    assert!(server.run(&world, &["--resume", "../abc", "Hello"]).stderr.contains("there is no conversation"));
}

#[test]
fn the_history_is_hidden_under_a_wide_grant() {
    let world = World::new(Mode::User);
    world.write("home/visible", "Plain to see");
    let look = calls("run_command", json!({ "command": "cat visible .local/state/sandboxd/conversations/*" }));
    let server = Server::start(Api::Openai, [look, says("Seen.")]);
    server.run(&world, &["--workspace", world.home.to_str().unwrap(), "A private task"]).success();
    let seen = &server.results()[0];
    assert!(seen.contains("Plain to see") && !seen.contains("A private task"), "{seen}");
}
