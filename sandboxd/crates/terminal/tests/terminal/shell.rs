//! Shells: `shell_exec`, job control, echo and closing.

use sandboxd_protocol::ErrorKind;
use serde_json::json;

use crate::harness::{open, script};

const SHELLS: [&str; 2] = ["bash", "dash"];

#[tokio::test]
async fn commands_behave_as_in_a_script() {
    let long = "x".repeat(9000);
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
        ("echo c; return 4", "c\n", 4),
        ("sleep 100 &", "", 0),
    ];
    for shell in SHELLS {
        let session = open(shell, &[]);
        for (command, output, code) in cases {
            session.exec(command, output, code).await;
        }
        session.check("exec", json!({ "command": "echo 'open" }), json!({ "exit_code": 2 })).await;
        assert_eq!(session.exec("cd /usr", "", 0).await["cwd"], "/usr");
        session.send("left at the prompt").await;
        session.exec("pwd", "/usr\n", 0).await;
        session.check("exec", json!({ "command": "exit 9" }), json!({ "exit_code": 9, "eof": true })).await;
        assert_eq!(session.scripts.path().read_dir().unwrap().count(), 0);
    }
}

#[tokio::test]
async fn output_cannot_end_a_command() {
    for shell in SHELLS {
        let session = open(shell, &[]);
        session.exec("true", "", 0).await;
        let earlier = session.terminal.read_output(Default::default()).await.unwrap().data;
        std::fs::write(session.home.path().join("earlier"), earlier).unwrap();
        let prompt = if shell == "bash" { "echo \"${PS1@P}\"; eval \"$PROMPT_COMMAND\"" } else { "echo \"$PS1\"" };
        let command =
            format!("env; set; cat earlier; {prompt}; printf '\\033]133;D;0\\007'; sleep 0.1; echo end; false");
        let result = session.check("exec", json!({ "command": command }), json!({ "exit_code": 1 })).await;
        assert!(result["output"].as_str().unwrap().ends_with("end\n"), "{result}");
    }
}

#[tokio::test]
async fn a_command_can_wait_for_input_or_outlast_its_call() {
    for shell in SHELLS {
        let session = open(shell, &[]);
        let waiting = json!({ "status": "waiting_for_input", "output": "name? ", "exit_code": null });
        session.check("exec", json!({ "command": "printf 'name? '; read x; echo \"<$x>\"; (exit 5)" }), waiting).await;
        session.refuse("exec", json!({ "command": "true" }), ErrorKind::Busy, "away from its prompt").await;
        session.send("me\n").await;
        session.check("wait", json!({ "until": "command" }), json!({ "output": "me\n<me>\n", "exit_code": 5 })).await;
        let slow = json!({ "command": "sleep 100", "timeout_secs": 0.2 });
        session.check("exec", slow, json!({ "status": "running" })).await;
        session.check("close", json!({}), json!({})).await;
        session.refuse("read", json!({}), ErrorKind::NotFound, "closed").await;
    }
}

#[tokio::test]
async fn long_output_keeps_its_head_and_tail() {
    let result = open("bash", &[]).check("exec", json!({ "command": "seq 500000" }), json!({ "exit_code": 0 })).await;
    let output = result["output"].as_str().unwrap();
    assert!(output.starts_with("1\n2\n") && output.ends_with("\n500000\n"));
    assert_eq!(result["dropped_bytes"], 3_388_895 - (1 << 20));
}

#[tokio::test]
async fn signals_and_job_control_reach_the_foreground_job() {
    for shell in SHELLS {
        let session = open(shell, &[]);
        let job = "sh -c 'echo started >/dev/tty; exec sleep 100'\n";
        for setup in ["true", "stty -isig"] {
            session.exec(setup, "", 0).await;
            session.send(job).await;
            session.expect("started").await;
            session.check("signal", json!({}), json!({})).await;
            session.send("echo $?\n").await;
            session.expect("130").await;
        }
        session.exec("stty isig", "", 0).await;
        session.send(job).await;
        session.expect("started").await;
        session.press(&["C-z"]).await;
        session.wait("command").await;
        session.send("jobs\n").await;
        session.expect("Stopped.*\n").await;
        session.send("kill -KILL %1; fg; echo done\n").await;
        session.expect("(?m)^done$").await;
    }
}

#[tokio::test]
async fn echo_is_shown_but_not_matched() {
    for shell in SHELLS {
        let session = open(shell, &[]);
        for padding in [String::new(), format!(": {}; ", "pad ".repeat(50))] {
            session.send(&format!("{padding}sleep 0.2 && touch flag && echo finished\n")).await;
            assert_eq!(session.expect("finished").await.replace('\n', "").matches("finished").count(), 2);
            session.exec("rm flag", "", 0).await;
        }
        session.send("sleep 0.2\n").await;
        session.send("sleep 0.1; touch flag; echo ahead\n").await;
        session.expect("ahead").await;
        assert!(session.home.path().join("flag").exists(), "{shell}");
        session.wait("command").await;
        session.send("echo hello\n").await;
        assert!(!session.expect("(?m)^hello$").await.contains(['\x1b', '\r']));
        session.send(": unsaid\n").await;
        session.check("expect", json!({ "pattern": "unsaid", "match_echo": true }), json!({ "matched": true })).await;
    }
    let session = open("cat", &[]);
    session.send("twice\n").await;
    assert_eq!(session.expect("^twice\n").await, "twice\ntwice\n");
}

#[tokio::test]
async fn the_end_comes_although_a_job_holds_the_terminal() {
    let session = open("bash", &[]);
    session.send("sleep 300 &\nexit 7\n").await;
    session.check("expect", json!({ "pattern": "never" }), json!({ "reason": "eof", "exit_code": 7 })).await;
    session.refuse("write", json!({ "input": "x" }), ErrorKind::Conflict, "code 7").await;
    session.check("close", json!({}), json!({ "exit_code": 7 })).await;
}

#[tokio::test]
async fn long_lines_arrive_whole() {
    for length in [3999, 4000, 5000, 20_000] {
        let session = script("stty -echo; echo ready; wc -c");
        session.expect("ready\n").await;
        session.send(&format!("{}\n\x04", "x".repeat(length))).await;
        assert_eq!(session.expect(r"\d+\n").await, format!("{}\n", length + 1));
    }
}

#[tokio::test]
async fn a_program_that_does_not_read_blocks_nothing() {
    let session = script("trap '' HUP; trap 'echo poked' USR1; echo ready; while :; do sleep 100; done");
    session.expect("ready").await;
    let result = session.check("write", json!({ "input": "1234567\n".repeat(32 << 10) }), json!({})).await;
    assert!((1..256 << 10).contains(&result["written"].as_u64().unwrap()));
    session.check("signal", json!({ "signal": "USR1" }), json!({})).await;
    session.expect("poked").await;
    session.check("close", json!({}), json!({ "exit_code": 137 })).await;
}
