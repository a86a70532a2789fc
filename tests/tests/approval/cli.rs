//! The question on a terminal, and the subcommands for answering from elsewhere.

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::{Value, json};

use crate::person::Person;
use crate::{DANGEROUS, answer, ask, asking, assert_has, entries, pending};

in_every_mode!(sbx_run_asks_on_its_terminal, a_command_on_a_terminal_is_judged_as_on_pipes);

const QUESTION: &str = "Allow? ";

/// A script in the foreground of a terminal.
fn at_terminal(world: &World, script: &str) -> Person {
    Person::start(world.command("setsid"), &["bash", "-c", script], "")
}

fn sbx_run_asks_on_its_terminal(mode: Mode) {
    let world = World::new(mode);
    let run = || at_terminal(&world, "sbx run -T --approval ask -- mktemp made.XXX");
    let count = || world.on_host("ls | wc -l");
    for (keys, code) in [("n\n", 125), ("\n", 125), ("\x04", 125), ("\x03", -libc::SIGINT)] {
        assert_eq!(run().sees("mktemp made.XXX").sees(QUESTION).types(keys).sees_end(), code, "{keys:?}");
    }
    assert!(pending(&mut world.connect()).is_empty());
    assert_eq!(count(), "0");
    assert_eq!(run().sees(QUESTION).types("what\n").sees(QUESTION).types("y\n").sees_end(), 0);
    assert_eq!(run().sees(QUESTION).types("a\n").sees("remembered `mktemp made.XXX`").sees_end(), 0);
    assert_eq!(run().sees_end(), 0);
    assert_eq!(count(), "3");
}

fn a_command_on_a_terminal_is_judged_as_on_pipes(mode: Mode) {
    let world = World::new(mode);
    let run = |command: &str| at_terminal(&world, &format!("sbx run --approval ask -- {command}"));
    assert_eq!(run("tty").sees("/dev/pts/").sees_end(), 0);
    let mut first = run("mktemp made.XXX");
    first.sees("run_command needs approval").sees("[a]lways").types("a\n").sees("remembered `mktemp made.XXX`");
    assert_eq!([first.sees_end(), run("mktemp made.XXX").sees_end()], [0, 0]);
    for command in ["bash", "env sh", "python3", "python3 -i script.py"] {
        assert_eq!(run(command).sees("takes keys").sees("[N]o: ").types("n\n").sees_end(), 125, "{command}");
    }

    // What passes as read-only can write to its own terminal, and neither to another nor to a file.
    world.write("workspace/ls", "#!/bin/sh\nfor to in /dev/stdout /dev/pts/0 made; do echo >$to; echo $to=$?; done");
    let id = world.on_host("chmod +x ls; PATH=$PWD:$PATH sbx create --approval ask");
    let mut wire = world.connect();
    let other = ask(&mut wire, "open_shell", json!({ "shell": "cat", "no_hooks": true, "sandbox_id": id }));
    answer(&mut wire, &other, "allow");
    wire.call("open_shell", other);
    let mut person =
        at_terminal(&world, &format!("sbx exec {id} -T -- true; sbx exec {id} -- ls; sbx exec {id} -- ls"));
    for _ in 0..2 {
        person.sees("/dev/stdout=0").sees("/dev/pts/0=2").sees("made=2");
    }
    assert_eq!(person.sees_end(), 0);
}

#[test]
fn neither_type_ahead_nor_a_pipe_answers() {
    let world = World::new(Mode::User);
    let script = "printf 'y\\nmore\\n' | sbx run --approval ask -- tee made";
    let start = || Person::start(world.command("setsid"), &["bash", "-c", script], "y\ny");
    assert_eq!(start().sees(QUESTION).types("\n").sees("not approved").sees_end(), 125);
    assert!(!world.workspace.join("made").exists());
    assert_eq!(start().sees(QUESTION).types("yes\n").sees_end(), 0);
    assert_eq!(world.on_host("cat made"), "y\nmore");
}

#[test]
fn with_nobody_to_ask_the_answer_is_no() {
    let world = World::new(Mode::User);
    let run = "sbx run -T --approval ask -- touch made";
    let piped = finish(world.command("bash").args(["-c", &format!("echo y | {run}")]));
    assert!(piped.code == Some(125) && piped.stderr.contains("no terminal to ask on"), "{piped:?}");
    // A terminal is there, but not for a background job, or for a program whose streams another one holds.
    for script in [format!("set -m; {run} & wait $!"), format!("said=$({run} 2>&1 </dev/null); echo $said")] {
        at_terminal(&world, &script).sees("no terminal to ask on").sees_end();
    }
    let mut wire = world.connect();
    assert!(pending(&mut wire).is_empty() && !world.workspace.join("made").exists());
    assert_has(entries(&mut wire).last().unwrap(), json!({ "command": "touch", "decision": "deny" }));
}

#[test]
fn a_question_that_is_answered_elsewhere_closes() {
    let world = World::new(Mode::User);
    let (mut wire, id) = asking(&world);
    let mut person = at_terminal(&world, &format!("sbx exec {id} -T -- touch made"));
    person.sees(QUESTION);
    let open = pending(&mut wire).remove(0);
    answer(&mut wire, &open, "allow");
    assert_eq!(person.sees("answered elsewhere").sees_end(), 0);
    assert!(world.workspace.join("made").exists());
}

#[test]
fn sbx_approvals_waits_and_asks_about_each() {
    let world = World::new(Mode::User);
    let (mut wire, _) = asking(&world);
    let disguised = json!({ "command": "touch made #\r\x1b[2Kls", "env": { "A": "\x1b[8m" }, "stdin": "\u{202e}" });
    let early = ask(&mut wire, "run_command", disguised);
    let mut person = at_terminal(&world, "sbx approvals --wait");
    person.sees(r"\u{202e}").sees(r"A=\u{1b}[8m").sees(r"touch made #\r\u{1b}[2Kls").sees(QUESTION).types("y\n");
    assert_eq!(wire.call("run_command", early)["exit_code"], 0);

    let late = ask(&mut wire, "run_command", json!({ "command": DANGEROUS }));
    person.sees("DANGEROUS").sees("[N]o: ").types("n\n");
    assert_eq!(wire.refusal("run_command", late).kind, ErrorKind::Denied);

    // Ctrl-C leaves the question for someone else.
    ask(&mut wire, "make_dir", json!({ "path": "dir" }));
    assert_eq!(person.sees(QUESTION).types("\x03").sees_end(), -libc::SIGINT);
    assert_eq!(pending(&mut wire).len(), 1);
    assert!(!(person.seen.clone() + &finish(&mut world.sbx(&["audit"])).success()).contains(['\x1b', '\u{202e}']));
}

#[test]
fn approve_deny_and_rules() {
    let world = World::new(Mode::User);
    let (mut wire, _) = asking(&world);
    let sbx = |args: &[&str]| finish(&mut world.sbx(args));
    let calls = ["touch once", "touch ever", "touch never"].map(|line| json!({ "command": line }));
    let asked = calls.clone().map(|call| ask(&mut wire, "run_command", call));
    let [once, ever, never] = asked.each_ref().map(|asked| asked["approval_id"].as_str().unwrap());
    let listed = sbx(&["approvals"]).success();
    assert!([once, ever, never, "touch never"].iter().all(|text| listed.contains(text)), "{listed}");

    for args in [&["approve", once][..], &["approve", ever, "--always"], &["deny", never]] {
        sbx(args).success();
    }
    assert_eq!(sbx(&["approve", never]).code, Some(125));
    assert_eq!(asked.clone().map(|asked| wire.try_call("run_command", asked).is_ok()), [true, true, false]);
    assert_eq!(sbx(&["approvals", "--json"]).success(), r#"{"approvals":[]}"#);

    let rules = sbx(&["rules"]).success();
    let [_, rule] = rules.lines().collect::<Vec<_>>()[..] else { panic!("{rules}") };
    assert!(rule.ends_with("touch ever"), "{rule}");
    let remove = ["rules", "rm", rule.split(' ').next().unwrap()];
    assert_eq!([sbx(&remove).code, sbx(&remove).code], [Some(0), Some(125)]);
    ask(&mut wire, "run_command", calls[1].clone());
}

#[test]
fn sbx_check_runs_nothing() {
    let world = World::new(Mode::User);
    let (mut wire, id) = asking(&world);
    let check = |args: &[&str]| finish(world.sbx(&["check", "--json"]).args(args)).success().parse::<Value>().unwrap();
    assert_has(&check(&["--", "ls; touch made"]), json!({ "class": "mutating", "decision": "allow" }));
    assert_has(&check(&["--", "echo", "; touch made"]), json!({ "class": "read_only" }));
    assert_has(&check(&["--sandbox", &id, "touch", "made"]), json!({ "decision": "ask", "mode": "ask" }));
    let plain = finish(&mut world.sbx(&["check", "--approval", "auto", "--", DANGEROUS])).success();
    assert!(plain.starts_with("class     dangerous\ndecision  ask (dangerous)\n"), "{plain}");
    assert!(entries(&mut wire).is_empty() && pending(&mut wire).is_empty() && world.on_host("ls").is_empty());
}
