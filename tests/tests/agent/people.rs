//! The agent with a person at a terminal: approvals, handing over a prompt, and Ctrl-C.

use std::process::Stdio;

use sandboxd_tests::{Finished, Mode, World, eventually, finish};
use serde_json::{Value, json};

use crate::in_every_api;
use crate::person::Person;
use crate::script::{Api, Reply, Step, calls, says};
use crate::server::{Server, events};

fn at_terminal(server: &Server, world: &World, args: &[&str]) -> Person {
    Person::start(server.serve(world.command("setsid")), &[&["sbx"], server.subcommand(), args].concat(), "")
}

fn hangs() -> Reply {
    Reply::default().call("run_command", json!({ "command": "touch started; sleep 600", "timeout_secs": 600 }))
}

fn wait_until_it_hangs(world: &World) {
    eventually("the command has started", || std::fs::remove_file(world.workspace.join("started")).is_ok());
}

in_every_api!(it_fixes_a_test_and_answers_a_prompt);

fn it_fixes_a_test_and_answers_a_prompt(api: Api) {
    let world = World::new(Mode::User);
    world.write("workspace/add", "#!/bin/sh\necho $(($1 - $2))\n");
    world.write("workspace/check", "#!/bin/sh\n[ $(./add 2 3) = 5 ] && echo PASS || { echo FAIL; exit 1; }\n");
    world.write(
        "workspace/release",
        "#!/bin/bash\nread -p 'Version? ' version; echo $version >VERSION; echo Released\n",
    );
    world.on_host("chmod +x *");
    let check = || calls("run_command", json!({ "command": "./check" }));
    let cases = json!([{ "pattern": "Version\\? ", "tag": "continue", "respond": "1.2\n" }, { "pattern": "Released", "tag": "ok" }]);
    let server = Server::start(
        api,
        [
            Step::Status(429, "retry-after: 0.1\r\n", "Slow down".to_owned()),
            check(),
            calls("run_command", json!({ "command": "rm check" })),
            Step::Cut(Reply::default().call("write_file", json!({ "path": "cut", "content": "" }))),
            calls("read_file", json!({ "path": "add" })),
            calls("write_file", json!({ "path": "add", "content": "#!/bin/sh\necho $(($1 + $2))\n" })),
            check(),
            calls("open_shell", json!({ "shell": "./release" })),
            calls("shell_expect_cases", json!({ "session_id": "$terminal", "cases": cases })),
            says("Fixed, and released as 1.2 — voilà."),
        ],
    );
    let mut person = at_terminal(&server, &world, &["Fix the test, then release"]);
    person.sees("429: Slow down; trying again in 0.1 s");
    person.sees("./check").sees("Allow?").types("a\n").sees("FAIL");
    person.sees("rm check").sees("Allow?").types("n\n").sees("broke off");
    person.sees("write_file").sees("Allow?").types("y\n").sees("PASS");
    person.sees("./release").sees("Allow?").types("y\n");
    person.sees("Fixed, and released as 1.2 ").sees("800 tokens in (320 cached), 80 out");
    assert_eq!(person.sees_end(), 0);
    assert_eq!(world.on_host("./check; cat VERSION; echo *"), "PASS\n1.2\nVERSION add check release");
    let results = server.results();
    assert!(results[0].contains("FAIL") && results[1].contains("the user refused") && results[4].contains("PASS"));
    assert_eq!(serde_json::from_str::<Value>(&results[6]).unwrap()["tag"], "ok");
}

fn asks_for_a_password() -> [Step; 4] {
    let program = ["-c", "read -sp 'Password: ' word; echo got ${#word} letters; exec cat"];
    [
        calls("open_shell", json!({ "shell": "bash", "args": program })),
        calls(
            "shell_expect_cases",
            json!({ "session_id": "$terminal", "cases": [{ "pattern": "Password: ", "tag": "needs_user" }] }),
        ),
        calls("shell_close", json!({ "session_id": "$terminal" })),
        says("Finished."),
    ]
}

#[test]
fn needs_user_hands_over_the_terminal() {
    let (world, server) = (World::new(Mode::User), Server::start(Api::Anthropic, asks_for_a_password()));
    let mut person = at_terminal(&server, &world, &["--approval", "off", "Log in"]);
    person.sees("asks you to answer").sees("Password:").types("sesame\r").sees("got 6 letters").types("\x1d");
    assert_eq!(person.sees("Finished.").sees_end(), 0);
    let told = &server.results()[1];
    assert!(told.contains("handed it back") && told.contains("got 6 letters"), "{told}");
    assert!(!server.last_request().to_string().contains("sesame"));
}

#[test]
fn with_nobody_there_the_model_is_told_so() {
    let (world, server) = (World::new(Mode::User), Server::start(Api::Openai, asks_for_a_password()));
    server.run(&world, &["--approval", "off", "Log in"]).success();
    assert!(server.results()[1].contains("No person is here"));

    let server = Server::start(Api::Openai, [calls("run_command", json!({ "command": "touch file" })), says("Oh.")]);
    let run = server.run(&world, &["Make a file"]);
    assert!(run.stderr.contains("no terminal to ask on"), "{run:?}");
    assert!(server.results()[0].starts_with("denied"));
    assert_eq!(world.on_host("ls"), "");
}

#[test]
fn it_can_wait_for_sbx_approve() {
    let world = World::new(Mode::User);
    let server = Server::start(Api::Openai, [calls("run_command", json!({ "command": "touch file" })), says("Made.")]);
    let agent =
        server.agent(&world, &["--json", "--wait-for-user", "Make a file"]).stdout(Stdio::piped()).spawn().unwrap();
    let question = || world.connect().call("list_approvals", json!({}))["approvals"][0]["approval_id"].clone();
    eventually("a question waits", || question().is_string());
    let id = question();
    finish(&mut world.sbx(&["approve", id.as_str().unwrap()])).success();
    let run = Finished::from(agent.wait_with_output().unwrap());
    assert_eq!(events(&run, "approval_required")[0]["approval_id"], id);
    assert_eq!((run.code, world.on_host("ls").as_str()), (Some(0), "file"));
}

#[test]
fn in_a_conversation_ctrl_c_cancels_and_gives_the_word_back() {
    let world = World::new(Mode::User);
    let later = json!({ "path": "later", "content": "" });
    let server =
        Server::start(Api::Anthropic, [Step::Reply(hangs().call("write_file", later)), Step::Silence, says("Bye.")]);
    let mut person = at_terminal(&server, &world, &["--approval", "off"]);
    person.sees("> ").types("Hang\n");
    wait_until_it_hangs(&world);
    person.types("\x03").sees("interrupted").sees("> ");
    assert_eq!(world.connect().call("list_processes", json!({}))["processes"], json!([]));
    person.types("Think\n");
    eventually("the model is asked", || server.requests().len() == 2);
    person.types("\x03").sees("interrupted").sees("> ").types("Stop\n").sees("Bye.").sees("> ").types("\x04");
    assert_eq!(person.sees_end(), 0);
    assert!(
        matches!(&server.results()[..], [first, second] if first.starts_with("cancelled") && second.starts_with("not run"))
    );
    assert_eq!(world.on_host("ls"), "");
}

#[test]
fn in_a_task_one_ctrl_c_cancels_the_tool_and_a_second_ends_it() {
    let world = World::new(Mode::User);
    let server = Server::start(Api::Openai, [Step::Reply(hangs()), Step::Reply(hangs())]);
    let mut person = at_terminal(&server, &world, &["--approval", "off", "Hang"]);
    for _ in 0..2 {
        wait_until_it_hangs(&world);
        person.types("\x03").sees("cancelled");
    }
    assert_eq!((person.sees_end(), server.requests().len()), (130, 2));
}

#[test]
fn ctrl_c_at_a_question_is_a_no() {
    let (world, server) = (World::new(Mode::User), Server::start(Api::Openai, [Step::Reply(hangs())]));
    let mut person = at_terminal(&server, &world, &["-i", "Hang"]);
    person.sees("Allow?").types("\x03").sees("interrupted").sees("> ").types("\x03");
    assert_eq!((person.sees_end(), world.on_host("ls").as_str()), (130, ""));
}
