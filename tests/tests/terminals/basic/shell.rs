//! Shells: `shell_exec`, job control, echo and closing.

use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, in_every_mode};
use serde_json::json;

use crate::lab::Lab;

const SHELLS: [&str; 2] = ["bash", "dash"];

in_every_mode!(a_command_gives_its_own_output_and_code);
fn a_command_gives_its_own_output_and_code(mode: Mode) {
    let lab = Lab::new(mode);
    let long = "x".repeat(9000);
    let until_gone = |target| format!("while kill {target} 2>/dev/null; do sleep 0.01; done");
    let cases = [
        ("echo hi", "hi\n", 0),
        ("", "", 0),
        ("printf 'no end'; (exit 3)", "no end", 3),
        ("echo $?", "3\n", 0),
        ("cat <<EOF\none\n\t$((1 + 1))\nEOF", "one\n\t2\n", 0),
        ("echo a # note", "a\n", 0),
        ("echo 'a\tb'", "a\tb\n", 0),
        ("echo \"a!b\"", "a!b\n", 0),
        (&format!("echo {long}"), &format!("{long}\n"), 0),
        ("for i in $(seq 100); do printf '\\r%s%%' $i; done; echo", "100%\n", 0),
        ("kept=yes; f() { echo $kept; }", "", 0),
        ("f", "yes\n", 0),
        ("PS1=\"(venv) $PS1\"; echo a", "a\n", 0),
        ("PS1='> '; PROMPT_COMMAND=; echo b", "b\n", 0),
        ("sleep 1000 &", "", 0),
        (&format!("job=$!; {}; true & {}; printf d; sleep 0", until_gone("$job"), until_gone("-0 $!")), "d", 0),
        ("echo '[1]+  Done already'", "[1]+  Done already\n", 0),
    ];
    for shell in SHELLS {
        let mut session = lab.open(shell, &[]);
        for (command, output, code) in cases {
            session.check_exec(command, output, code);
        }
        session.check("exec", json!({ "command": "echo 'open" }), json!({ "exit_code": 2 }));
        assert_eq!(session.check_exec("cd /usr", "", 0)["cwd"], "/usr");
        session.send("left at the prompt");
        session.check_exec("pwd", "/usr\n", 0);
        session.check("exec", json!({ "command": "exit 9" }), json!({ "exit_code": 9, "eof": true }));
    }
}

#[test]
fn output_cannot_end_a_command() {
    let lab = Lab::new(Mode::User);
    for shell in SHELLS {
        let mut session = lab.open(shell, &[]);
        session.check_exec("true", "", 0);
        let earlier = session.transcript();
        lab.world.write("workspace/earlier", earlier);
        let prompt = if shell == "bash" { "echo \"${PS1@P}\"; eval \"$PROMPT_COMMAND\"" } else { "echo \"$PS1\"" };
        let command = format!("env; set; cat earlier; {prompt}; printf '\\033]133;D;0\\007'; echo end; false");
        let result = session.check("exec", json!({ "command": command }), json!({ "exit_code": 1 }));
        assert!(result["output"].as_str().unwrap().ends_with("end\n"), "{result}");
    }
}

in_every_mode!(a_command_can_wait_for_input_or_outlast_its_call);
fn a_command_can_wait_for_input_or_outlast_its_call(mode: Mode) {
    let lab = Lab::new(mode);
    for shell in SHELLS {
        let mut session = lab.open(shell, &[]);
        let waiting = json!({ "status": "waiting_for_input", "output": "name? ", "exit_code": null });
        session.check("exec", json!({ "command": "printf 'name? '; read x; echo \"<$x>\"; (exit 5)" }), waiting);
        session.refuse("exec", json!({ "command": "true" }), ErrorKind::Busy, "away from its prompt");
        session.send("me\n");
        session.check("wait", json!({ "until": "command" }), json!({ "output": "me\n<me>\n", "exit_code": 5 }));
        let slow = json!({ "command": "sleep 1000", "timeout_secs": 0.2 });
        session.check("exec", slow, json!({ "status": "running" }));
        session.check("close", json!({}), json!({}));
        session.refuse("read", json!({}), ErrorKind::NotFound, "open_shell");
    }
}

#[test]
fn long_output_keeps_its_head_and_tail() {
    let lab = Lab::new(Mode::User);
    let result = lab.open("bash", &[]).check("exec", json!({ "command": "seq 500000" }), json!({ "exit_code": 0 }));
    let output = result["output"].as_str().unwrap();
    assert!(output.starts_with("1\n2\n") && output.ends_with("\n500000\n"));
    assert_eq!(result["dropped_bytes"], 3_388_895 - (1 << 20));
}

in_every_mode!(signals_and_job_control_reach_the_foreground_job);
fn signals_and_job_control_reach_the_foreground_job(mode: Mode) {
    let lab = Lab::new(mode);
    for shell in SHELLS {
        let mut session = lab.open(shell, &[]);
        let job = "sh -c 'echo started >/dev/tty; exec sleep 1000'\n";
        for setup in ["true", "stty -isig"] {
            session.check_exec(setup, "", 0);
            session.send(job);
            session.expect("started");
            session.check("signal", json!({}), json!({}));
            session.send("echo $?\n");
            session.expect("130");
            session.wait(Until::Command);
        }
        session.check_exec("stty isig", "", 0);
        session.send("sh -c 'echo started; exec cat'\n");
        session.expect("started");
        session.press(&["C-z"]);
        session.wait(Until::Command);
        session.send("jobs\n");
        session.expect("Stopped.*\n");
        session.send("fg\n");
        session.expect("exec cat.?\n");
        // Only now does it have the terminal.
        session.wait(Until::Input);
        session.press(&["C-c"]);
        session.wait(Until::Command);
        session.check_exec("jobs", "", 0);
    }
}

#[test]
fn echo_is_shown_but_not_matched() {
    let lab = Lab::new(Mode::User);
    for shell in SHELLS {
        let mut session = lab.open(shell, &[]);
        for padding in [String::new(), format!(": {}; ", "pad ".repeat(50))] {
            session.send(&format!("{padding}touch flag && echo finished\n"));
            assert_eq!(session.expect("finished").output.replace('\n', "").matches("finished").count(), 2);
            session.wait(Until::Command);
            session.check_exec("rm flag", "", 0);
        }
        session.send("echo busy; until [ -e go ]; do sleep 0.01; done; rm go\n");
        session.expect("busy\n");
        session.send("touch flag; echo ahead\n");
        lab.world.write("workspace/go", "");
        assert!(!session.expect("ahead").output.ends_with("echo ahead"));
        std::fs::remove_file(lab.world.workspace.join("flag")).unwrap();
        session.wait(Until::Command);
        session.send("echo hello\n");
        assert!(!session.expect("(?m)^hello$").output.contains(['\x1b', '\r']));
        session.send(": unsaid\n");
        session.check("expect", json!({ "pattern": "unsaid", "match_echo": true }), json!({ "matched": true }));
    }
    let mut session = lab.open("bash", &[]);
    for round in 0..50 {
        session.send(":\n");
        session.send(&format!("echo round{round}\n"));
        assert!(session.expect(&format!("round{round}\n")).output.ends_with(&format!("\nround{round}\n")));
        for parts in [&["head -1\nping\n"][..], &["head -1\n", "ping\n"]] {
            session.wait(Until::Command);
            parts.iter().for_each(|part| session.send(part));
            session.expect("ping");
        }
        session.wait(Until::Command);
    }
    let mut session = lab.open("cat", &[]);
    session.send("twice\n");
    assert_eq!(session.expect("^twice\n").output, "twice\ntwice\n");
}

in_every_mode!(the_end_comes_although_a_job_holds_the_terminal);
fn the_end_comes_although_a_job_holds_the_terminal(mode: Mode) {
    let lab = Lab::new(mode);
    let mut session = lab.open("bash", &[]);
    session.send("sleep 1000 &\nexit 7\n");
    session.check("expect", json!({ "pattern": "never" }), json!({ "reason": "eof", "exit_code": 7 }));
    session.refuse("write", json!({ "input": "x" }), ErrorKind::Conflict, "code 7");
    session.check("close", json!({}), json!({ "exit_code": 7 }));
}

#[test]
fn long_lines_arrive_whole() {
    let lab = Lab::new(Mode::User);
    for length in [3999, 4000, 5000, 20_000] {
        let mut session = lab.script("stty -echo; echo ready; wc -c");
        session.expect("ready\n");
        session.wait(Until::Input);
        session.send(&format!("{}\n\x04", "x".repeat(length)));
        assert_eq!(session.expect(r"\d+\n").output, format!("{}\n", length + 1));
    }
}

in_every_mode!(a_program_that_does_not_read_blocks_nothing);
fn a_program_that_does_not_read_blocks_nothing(mode: Mode) {
    let lab = Lab::new(mode);
    let mut session = lab.script("trap '' HUP; trap 'echo poked' USR1; echo ready; while :; do sleep 0.05; done");
    session.expect("ready");
    let result = session.check("write", json!({ "input": "1234567\n".repeat(32 << 10) }), json!({}));
    assert!((1..256 << 10).contains(&result["written"].as_u64().unwrap()));
    session.check("signal", json!({ "signal": "USR1" }), json!({}));
    session.expect("poked");
    session.check("close", json!({}), json!({ "exit_code": 137 }));
}

#[test]
fn output_is_matched_on_a_line_whose_echo_stops_short() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script("echo ready; until [ -e go ]; do sleep 0.01; done; echo poked; sleep 600");
    session.expect("ready\n");
    // The kernel queues 4,095 bytes, and echoes no more until the program reads.
    session.send(&"1234567\n".repeat(512));
    let echo = json!({ "pattern": "(?:1234567\n){511}", "match_echo": true });
    session.check("expect", echo, json!({ "matched": true }));
    sandboxd_tests::eventually("the last line shows", || {
        session.check("screen", json!({}), json!({}))["cursor"]["col"] == 7
    });
    lab.world.write("workspace/go", "");
    assert_eq!(session.expect("poked").output, "1234567poked");
}

#[test]
fn what_is_left_at_the_prompt_does_not_spoil_the_next_command() {
    let lab = Lab::new(Mode::User);
    for shell in SHELLS {
        let mut session = lab.open_with(json!({ "shell": shell }));
        session.check("exec", json!({ "command": r"printf '\033[6n'" }), json!({ "exit_code": 0 }));
        session.check("exec", json!({ "command": "exit_code=7" }), json!({ "exit_code": 0 }));
        for round in 0..20 {
            // A shell can miss a signal that comes between its prompt and its read.
            session.wait(Until::Input);
            match round % 2 {
                0 => session.press(&["C-c"]),
                _ => drop(session.check("signal", json!({}), json!({}))),
            }
            session.check_exec("echo $exit_code", "7\n", 0);
        }
        session.check("exec", json!({ "command": "exec >log; cd /usr" }), json!({ "cwd": "/usr" }));
        assert_eq!(std::fs::read(lab.world.workspace.join("log")).unwrap(), b"");
    }
}
