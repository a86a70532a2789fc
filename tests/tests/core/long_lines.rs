//! Command lines that are too long to be one argument of a program.

use sandboxd_protocol::ErrorKind::LimitExceeded;
use sandboxd_tests::{Mode, Wire, World, in_every_mode};
use serde_json::{Value, json};

use crate::support::{Calls, contains, has, text};

/// The shortest argument that Linux refuses.
const TOO_LONG: usize = 128 << 10;
const LONGEST: usize = 2 << 20;

in_every_mode!(a_long_line_runs_as_a_short_one_does, a_heredoc_arrives_whole_at_any_size);

/// `script`, with a comment at its end that brings it to this size.
fn padded(script: &str, bytes: usize) -> String {
    format!("{script}\n{}", "#".repeat(bytes - script.len() - 1))
}

fn run(wire: &mut Wire, line: &str) -> [Value; 3] {
    let ran = wire.call("run_command", json!({ "command": line, "stdin": "typed\n", "timeout_secs": 120 }));
    ["exit_code", "stdout", "stderr"].map(|field| ran[field].clone())
}

fn a_long_line_runs_as_a_short_one_does(mode: Mode) {
    let (world, scripts) = (
        World::new(mode),
        [
            r#"echo "$0" $# $- $? ${BASH_SOURCE-none}; cat; exit 3"#,
            "ls /proc/$$/fd; set | cut -d= -f1; env | sort",
            "echo $LINENO\n\necho $LINENO; no-such-program",
            "return 3; echo on",
            "set -e; trap 'echo failed' ERR; trap 'echo left' EXIT; false; echo on",
            "shopt -s expand_aliases; alias a='echo b'\na",
            "printf %s '\x01\x7f\r\\' \"'\" '$1'; kill -0 $$",
        ],
    );
    let (mut wire, _) = world.sandbox(json!({}));
    for script in scripts {
        assert_eq!(run(&mut wire, &padded(script, TOO_LONG)), run(&mut wire, script), "{script}");
    }
    let [code, output, errors] = run(&mut wire, &padded("echo first\nif", TOO_LONG));
    assert_eq!((code, output), (json!(2), json!("first\n")));
    contains(text(&errors), "syntax error");
}

fn a_heredoc_arrives_whole_at_any_size(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({ "env": { "set": { "LC_ALL": "C.UTF-8" } } }));
    for bytes in [TOO_LONG - 1, TOO_LONG, 140_000, LONGEST] {
        let row = "it's \"naïve\" \\ $HOME `false` 日本\r\n";
        let content = row.repeat((bytes - 100) / row.len());
        let line = padded(&format!("cat >file <<'END'\n{content}END"), bytes);
        assert_eq!(run(&mut wire, &line), [json!(0), json!(""), json!("")], "{bytes}");
        assert!(std::fs::read_to_string(world.workspace.join("file")).unwrap() == content, "{bytes}");
    }
    wire.refuses("run_command", json!({ "command": padded("true", LONGEST + 1) }), LimitExceeded, "`stdin`");
}

#[test]
fn a_long_line_leaves_relayed_descriptors_alone() {
    let world = World::new(Mode::User);
    let attach = |numbers: std::ops::RangeInclusive<u16>| {
        let descriptors = Vec::from_iter(numbers.map(|number| json!({ "number": number, "direction": "output" })));
        json!({ "run": { "command": padded("ls /proc/$$/fd >listed; :", TOO_LONG) }, "descriptors": descriptors })
    };
    let (mut wire, _) = world.sandbox(json!({}));
    wire.refuses("attach", attach(3..=9), LimitExceeded, "a free descriptor below 10");
    wire.call("attach", attach(3..=8));
    let mut frames = wire.0.into_frames().unwrap();
    while !matches!(frames.0.receive().unwrap(), sandboxd_protocol::stream::Down::Exit(_)) {}
    // The shell keeps its standard output at 10 while that is redirected, or has forked by then.
    assert_eq!(world.on_host("grep -vx 10 listed | xargs"), "0 1 2 3 4 5 6 7 8");
}

#[test]
fn a_long_line_that_cannot_be_loaded_fails() {
    let world = World::new(Mode::User);
    let (mut wire, _) = world.sandbox(json!({}));
    for start in ["exec 3<&-", "exec 3>trace", "exec 3>&1"] {
        world.write("workspace/start", start);
        let ran =
            wire.call("run_command", json!({ "command": padded("true", TOO_LONG), "env": { "BASH_ENV": "./start" } }));
        has(&ran, json!({ "exit_code": 127 }));
        contains(text(&ran["stderr"]), "needs descriptor 3");
    }
}

#[test]
fn an_argument_or_variable_that_linux_refuses_is_explained() {
    let (world, long) = (World::new(Mode::User), "x".repeat(TOO_LONG));
    let (mut wire, _) = world.sandbox(json!({}));
    for request in [json!({ "command": "echo", "args": [long] }), json!({ "command": "true", "env": { "A": long } })] {
        let ran = wire.call("run_command", request);
        has(&ran, json!({ "exit_code": 126 }));
        contains(text(&ran["stderr"]), "less than 128 KiB");
    }
}
