//! What the sandbox refused a command in a terminal, in that command's results.

use sandboxd_protocol::connection::Event;
use sandboxd_protocol::processes::Denial;
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, PATIENCE, Wire, World, in_every_mode};
use serde_json::{Value, json};

use crate::lab::{Lab, call, exec};

const LOG: &str = "touch: cannot touch '/usr/logged': Read-only file system\n";

fn targets(denials: &[Denial]) -> Vec<&str> {
    denials.iter().map(|denial| denial.target.as_str()).collect()
}

/// The targets of the denials in a result.
fn targets_in(result: &Value) -> Vec<&str> {
    result["denials"].as_array().into_iter().flatten().map(|denial| denial["target"].as_str().unwrap()).collect()
}

fn shell(wire: &mut Wire) -> Value {
    wire.call("open_shell", json!({}))["session_id"].clone()
}

fn wait(wire: &mut Wire, session_id: &Value) -> Value {
    wire.call("shell_wait", json!({ "session_id": session_id, "until": "command", "timeout_secs": PATIENCE.as_secs() }))
}

in_every_mode!(a_shell_gives_the_denials_that_run_command_gives);
fn a_shell_gives_the_denials_that_run_command_gives(mode: Mode) {
    let world = World::new(mode);
    world.write(world.workspace.join("log"), LOG);
    let (mut wire, _) = world.sandbox(json!({}));
    let session = shell(&mut wire);
    for (line, count) in [
        ("touch /usr/new", 1),
        ("echo hi", 0),
        ("touch /usr/new; true", 1),
        ("false", 0),
        ("cat log", 0),
        ("grep -i read log | tail -1", 0),
        ("unshare -U true", 1),
        ("sh -c 'exit 159'", 1),
        ("cat missing", 0),
        ("false # touch: cannot touch '/usr/said': Read-only file system", 0),
    ] {
        let wanted = wire.run(line)["denials"].as_array().unwrap().clone();
        assert_eq!(wanted.len(), count, "{line}");
        let denials = |result: Value| result["denials"].as_array().cloned().unwrap_or_default();
        assert_eq!(denials(exec(&mut wire, &session, line)), wanted, "{line}");
        assert_eq!(denials(wait(&mut wire, &session)).len(), 0, "{line}");
        wire.call("shell_write", json!({ "session_id": session, "input": format!("{line}\n") }));
        assert_eq!(denials(wait(&mut wire, &session)), wanted, "typed: {line}");
        assert_eq!(denials(wait(&mut wire, &session)).len(), 0, "typed: {line}");
    }
}

#[test]
fn a_denial_is_its_own_commands_and_is_published_once() {
    let lab = Lab::new(Mode::User);
    let (mut shell, mut subscriber) = (lab.open("bash", &[]), lab.sandbox.client());
    call(&mut subscriber, "subscribe", &json!({})).unwrap();

    assert_eq!(shell.exec("cd /usr; touch early; read; echo late; false").denials, []);
    shell.send("\n");
    shell.expect("late");
    assert_eq!(targets(&shell.wait(Until::Command).denials), ["/usr/early"]);

    shell.send("touch unheard; echo $?$?\n");
    shell.expect("11\n.*[$#] ");
    shell.send("false\n");
    assert_eq!(shell.wait(Until::Command).denials, []);

    let steps = ["touch one; true", "true", "touch two"].map(|command| json!({ "type": "exec", "command": command }));
    let batched = shell.check("batch", json!({ "steps": steps }), json!({ "completed": 3 }));
    let steps = Vec::from_iter(batched["steps"].as_array().unwrap().iter().map(targets_in));
    assert_eq!(steps, [&["/usr/one"][..], &[], &["/usr/two"]]);

    shell.send("touch /usr/last || exit 3\n");
    assert_eq!(targets(&shell.wait(Until::Exit).denials), ["/usr/last"]);
    assert_eq!(shell.wait(Until::Exit).denials, []);

    let mut published = Vec::new();
    loop {
        match subscriber.next_event().unwrap() {
            Event::Denial { denial, pid, .. } if pid == Some(shell.pid()) => published.push(denial),
            Event::ProcessExited { .. } => break,
            _ => {}
        }
    }
    assert_eq!(targets(&published), ["/usr/early", "/usr/one", "/usr/two", "/usr/last"]);
}

#[test]
fn a_program_without_a_shell_has_its_denials_at_its_end() {
    let lab = Lab::new(Mode::User);
    lab.world.write(lab.world.workspace.join("log"), LOG);
    assert_eq!(targets(&lab.open("touch", &["/usr/new"]).wait(Until::Exit).denials), ["/usr/new"]);
    assert_eq!(lab.open("cat", &["log"]).wait(Until::Exit).denials, []);
}

#[test]
fn what_was_observed_goes_to_the_command_that_was_running() {
    const HOG: &str = "tail /dev/zero";
    const LOOKUP: &str = "getent hosts refused.test";
    let world = World::new(Mode::User);
    let (mut wire, _) = world.sandbox(json!({ "limits": { "memory": "64M" }, "network": { "allow": ["other.test"] } }));
    let session = shell(&mut wire);
    for line in [HOG, LOOKUP] {
        let wanted = wire.run(line)["denials"].clone();
        assert_eq!(wanted.as_array().unwrap().len(), 1, "{line}");
        assert_eq!(exec(&mut wire, &session, "false")["denials"], Value::Null, "{line}");
        for _ in 0..2 {
            assert_eq!(exec(&mut wire, &session, &format!("{line}; true"))["denials"], wanted);
        }

        assert_eq!(exec(&mut wire, &session, &format!("{line}; read"))["denials"], wanted);
        wire.call("shell_write", json!({ "session_id": session, "input": "\n" }));
        assert_eq!(wait(&mut wire, &session)["denials"], Value::Null, "{line}");

        wire.run(line);
        for (typed, wanted) in [("false", &Value::Null), (line, &wanted)] {
            wire.call("shell_write", json!({ "session_id": session, "input": format!("{typed}\n") }));
            assert_eq!(wait(&mut wire, &session)["denials"], *wanted, "{typed}");
        }

        let steps = ["true", &format!("{line}; true"), "true"].map(|it| json!({ "type": "exec", "command": it }));
        let batched = wire.call("shell_batch", json!({ "session_id": session, "steps": steps }));
        assert_eq!([0, 1, 2].map(|step| &batched["steps"][step]["denials"]), [&Value::Null, &wanted, &Value::Null]);
    }
}
