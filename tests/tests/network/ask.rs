//! Under `ask`, a connection to an unlisted host waits for a person.

use std::process::Stdio;

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Finished, Mode, PATIENCE, Wire, eventually, finish, in_every_mode};
use serde_json::{Value, json};

use crate::internet::{Internet, PUBLIC, assert_denied, echo, output, serve};
use crate::person::Person;
use crate::session::Session;

in_every_mode!(a_person_answers_once_always_or_no);

const GET: &str = "curl -fsS web.test/hello";

fn waiting(internet: &Internet) -> Vec<Value> {
    internet.world.connect().call("list_approvals", json!({}))["approvals"].as_array().unwrap().clone()
}

fn question(internet: &Internet) -> Value {
    eventually("a question waits", || !waiting(internet).is_empty());
    waiting(internet).remove(0)
}

/// Runs a line, and gives its one question this answer with `sbx`.
fn answered(internet: &Internet, wire: &mut Wire, line: &str, answer: &[&str]) -> (Value, Value) {
    let id = wire.0.send("run_command", &json!({ "command": line, "timeout_secs": PATIENCE.as_secs() })).unwrap();
    let question = question(internet);
    finish(internet.world.sbx(answer).arg(question["approval_id"].as_str().unwrap())).success();
    (serde_json::from_str(wire.0.answer(id).unwrap().get()).unwrap(), question)
}

fn a_person_answers_once_always_or_no(mode: Mode) {
    let internet = Internet::with_web(mode);
    let network = json!({ "ask": true, "allow": ["other.test"], "deny": ["denied.test"] });
    let mut wire = internet.sandbox(network.clone());
    let (refused, asked) = answered(&internet, &mut wire, GET, &["deny"]);
    assert_eq!([&asked["method"], &asked["command"], &asked["reason"]], ["connect", "web.test:80", "unlisted_host"]);
    assert_denied(refused, "web.test:80", "the user refused");
    assert_eq!(internet.lookups(), [""; 0]);

    for answer in [&["approve"][..], &["approve"], &["approve", "--always"]] {
        assert_eq!(output(answered(&internet, &mut wire, GET, answer).0), "hello");
    }
    assert_eq!(output(wire.run(&format!("{GET}; curl -fsS other.test/hello"))), "hello\nhello");
    assert_eq!(output(internet.sandbox(network).run(GET)), "hello");
    assert_denied(internet.sandbox(json!({ "allow": ["other.test"] })).run(GET), "web.test", "--allow web.test");
    let rules = wire.call("list_rules", json!({}));
    assert_eq!(rules["rules"][0]["prefix"], "connect to web.test:80");
    wire.call("remove_rule", json!({ "rule_id": rules["rules"][0]["rule_id"] }));
    assert_denied(answered(&internet, &mut wire, GET, &["deny"]).0, "web.test:80", "the user refused");

    // The first attempt is held on any port.
    serve(&format!("{PUBLIC}:7000"), echo);
    let line = "exec 3<>/dev/tcp/web.test/7000; echo there >&3; head -1 <&3";
    assert_eq!(output(answered(&internet, &mut wire, line, &["approve"]).0), "there");

    // No answer lifts `deny`, or leads to a private address.
    assert_denied(wire.run("curl -fsS denied.test"), "denied.test", "network.deny");
    let private = answered(&internet, &mut wire, "curl -fsS private.test/hello", &["approve"]).0;
    assert_denied(private, "private.test:80", "--add-host");
}

#[test]
fn no_answer_means_no_and_a_model_cannot_give_one() {
    let internet = Internet::with_web(Mode::User);
    let mut wire = internet.sandbox(json!({ "ask": true, "ask_timeout_secs": 1 }));
    assert_denied(wire.run(GET), "web.test:80", "nobody answered within 1 s");
    assert!(waiting(&internet).is_empty() && internet.hosts_asked_for().is_empty());

    let (mut model, id) = internet.world.sandbox(json!({ "network": { "ask": true } }));
    model.call("use_sandbox", json!({ "sandbox_id": id, "restrict": true }));
    model.0.send("run_command", &json!({ "command": GET, "timeout_secs": PATIENCE.as_secs() })).unwrap();
    let answer = json!({ "approval_id": question(&internet)["approval_id"], "decision": "allow" });
    assert_eq!(model.refusal("resolve_approval", answer).kind, ErrorKind::Denied);
    wire.call("destroy_sandbox", json!({ "sandbox_id": id }));
    assert!(waiting(&internet).is_empty() && internet.hosts_asked_for().is_empty());
}

#[test]
fn sbx_asks_on_its_terminal_and_the_command_does_not_get_the_answer() {
    let internet = Internet::with_web(Mode::User);
    let script = format!("printf '\\033[8m'; {GET}; {GET}; read -r line; echo got $line");
    for kind in ["-t", "-T"] {
        let words = ["sbx", "run", kind, "--ask", "--", "sh", "-c", &script];
        let mut person = Person::start(internet.world.command("setsid"), &words, "");
        person.sees("web.test:80").sees("Allow?");
        assert!(
            person.seen.rfind("\x1b[8m") < person.seen.rfind("\x1b[0m"),
            "the question is concealed: {:?}",
            person.seen
        );
        person.types("y\n").sees("hello").sees("Allow?").types("n\n");
        person.sees("curl: ").types("mine\n").sees("got mine").sees("the user refused");
        assert_eq!(person.sees_end(), 0);
    }
}

#[test]
fn with_no_terminal_to_ask_on_sbx_says_how_to_answer() {
    let internet = Internet::with_web(Mode::User);
    let approve = || {
        let id = question(&internet)["approval_id"].as_str().unwrap().to_owned();
        move |internet: &Internet| finish(&mut internet.world.sbx(&["approve", &id])).success()
    };
    let full_screen = format!("printf '\\033[?1049h'; read -r line; {GET}");
    let words = ["sbx", "run", "--ask", "--", "sh", "-c", &full_screen];
    let mut person = Person::start(internet.world.command("setsid"), &words, "");
    person.sees("\x1b[?1049h").types("\n").sees("in another terminal lets the sandbox connect to web.test:80");
    approve()(&internet);
    assert!(person.sees("hello").sees_end() == 0 && !person.seen.contains("Allow?"));

    let mut sbx = internet.world.sbx(&["run", "--ask", "--", "sh", "-c", GET]);
    let mut child = sbx.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert!(crate::internet::read_line(child.stderr.as_mut().unwrap()).contains("waiting: `sbx approve "));
    approve()(&internet);
    assert_eq!(Finished::from(child.wait_with_output().unwrap()).success(), "hello");
}

#[test]
fn an_mcp_client_gets_a_form() {
    let internet = Internet::with_web(Mode::User);
    let forms = json!({ "elicitation": { "form": {} } });
    let mut session = Session::with_capabilities(&internet.world, &["--ask"], forms.clone());
    let command = json!({ "command": format!("echo >>runs; {GET}") });
    for (action, printed) in [("decline", None), ("accept", Some("hello\n"))] {
        let id = session.begin("run_command", command.clone());
        let form = session.receive(|message| message["method"] == "elicitation/create");
        assert!(form["params"]["message"].as_str().unwrap().contains("web.test:80"), "{form}");
        session.send(json!({ "id": form["id"], "result": { "action": action, "content": {} } }));
        assert_eq!(session.result(id)["structuredContent"]["stdout"].as_str().filter(|text| !text.is_empty()), printed);
    }

    // In the newer protocol the question is a result, and the client repeats the call with the answer.
    let mut session = Session::without_handshake(&internet.world, &["--ask"]);
    let meta = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": forms,
    });
    let mut call = json!({ "name": "run_command", "arguments": command, "_meta": meta });
    let id = session.request("tools/call", call.clone());
    call["requestState"] = session.result(id)["requestState"].take();
    call["inputResponses"] = json!({ "approval": { "action": "accept", "content": { "decision": "allow" } } });
    let id = session.request("tools/call", call);
    assert_eq!(session.result(id)["structuredContent"]["stdout"], "hello\n");
    assert_eq!(internet.world.on_host("wc -l <runs"), "3");
}
