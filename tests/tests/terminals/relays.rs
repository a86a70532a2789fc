//! Waiting for input behind relays, and in programs that read their terminal while they wait for something else.

use sandboxd_protocol::terminals::{ExecStatus, Until};
use sandboxd_tests::{Mode, in_every_mode};
use serde_json::json;

use crate::lab::{Lab, Session};

/// Longer than any silence that is taken for a prompt.
const WORK: &str = "sleep 1.2";

#[track_caller]
fn check_runs_to_its_end(session: &mut Session, command: &str) {
    let result = session.exec(command);
    assert!(result.exit_code == Some(0) && result.output.contains("finished"), "{command}: {result:?}");
}

/// The command prints `name? `, and then what it has read in angle brackets.
#[track_caller]
fn check_asks(session: &mut Session, command: &str, uncertain: bool) {
    let result = session.exec(command);
    assert_eq!((result.status, result.uncertain), (ExecStatus::WaitingForInput, uncertain), "{command}: {result:?}");
    assert!(result.output.contains("name? "), "{command}: {result:?}");
    session.send("me\n");
    assert!(session.wait(Until::Command).output.contains("<me>"), "{command}");
}

fn lab_with_question(mode: Mode) -> Lab {
    let lab = Lab::new(mode);
    lab.world.write("workspace/ask", r#"printf 'name? '; read name; echo "<$name>""#);
    lab.world.write("workspace/work", format!("printf working...; {WORK}; echo finished"));
    lab
}

in_every_mode!(script_is_seen_through);
fn script_is_seen_through(mode: Mode) {
    let lab = lab_with_question(mode);
    let mut session = lab.open("bash", &[]);
    check_runs_to_its_end(&mut session, "script -qc 'sh work' /dev/null");
    check_asks(&mut session, "script -qc \"script -qc 'sh ask' /dev/null\" /dev/null", false);
}

in_every_mode!(tmux_is_seen_through);
fn tmux_is_seen_through(mode: Mode) {
    let lab = lab_with_question(mode);
    let mut session = lab.open("bash", &[]);
    let result = session.exec("tmux -f /dev/null new-session dash");
    assert_eq!((result.status, result.uncertain), (ExecStatus::WaitingForInput, false), "{result:?}");
    session.send("until [ -e go ]; do sleep 0.01; done\n");
    session.check("wait", json!({ "until": "input", "timeout_secs": 0.7 }), json!({ "reached": false }));
    lab.world.write("workspace/go", "");
    assert!(!session.wait(Until::Input).uncertain);

    // One pane is idle and one is not, and only tmux knows which gets the keys.
    session.send("tmux split-window sleep 1000; echo split$?\n");
    session.expect("split0");
    assert!(session.wait(Until::Input).uncertain);
}

#[test]
fn behind_ssh_it_cannot_be_known() {
    let lab = lab_with_question(Mode::User);
    let mut session = lab.open("bash", &[]);
    // The server runs in the sandbox, on its loopback, as the sandbox's user.
    let setup = "ssh-keygen -q -t ed25519 -N '' -f key && /usr/sbin/sshd -f /dev/null -h $PWD/key -o PidFile=none \
        -o ListenAddress=127.0.0.1:2222 -o AuthorizedKeysFile=$PWD/key.pub -o StrictModes=no \
        && until (: </dev/tcp/127.0.0.1/2222) 2>/dev/null; do sleep 0.01; done";
    session.check_exec(setup, "", 0);
    let ssh = "ssh -F /dev/null -i key -p 2222 -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
        -o LogLevel=error -o KexAlgorithms=curve25519-sha256 127.0.0.1";
    check_runs_to_its_end(&mut session, &format!("{ssh} 'echo working; {WORK}; echo finished'"));
    check_asks(&mut session, &format!("{ssh} sh $PWD/ask"), true);

    session.send(&format!("{ssh} 'echo there; exec cat'\n"));
    session.expect("there\n");
    let unknown = json!({ "reached": false, "uncertain": true });
    session.check("wait", json!({ "until": "input", "timeout_secs": 0.7 }), unknown);
}

#[test]
fn a_spinner_that_takes_keys_is_not_waiting() {
    let lab = Lab::new(Mode::User);
    lab.world.write(
        "workspace/spin.py",
        "import select, tty\ntty.setcbreak(0)\nfor turn in range(25):\n    \
        print('\\r' + '-/|'[turn % 3], end='', flush=True); select.select([0], [], [], 0.05)\nprint('finished')",
    );
    let mut session = lab.open("bash", &[]);
    check_runs_to_its_end(&mut session, "python3 -IS spin.py");
    let listening = "import os, threading as t; t.Thread(target=os.read, args=(0, 1), daemon=True).start(); \
        t.Event().wait(0.8); print('finished')";
    check_runs_to_its_end(&mut session, &format!("python3 -ISc \"{listening}\""));
}

#[test]
fn node_waits_for_input_only_when_it_has_nothing_else_to_wait_for() {
    let lab = lab_with_question(Mode::User);
    let mut session = lab.open("bash", &[]);
    let node = |code: &str| {
        let lines = "require('readline').createInterface(process.stdin, process.stdout)";
        format!("node -e \"const lines = {lines}, end = text => {{ console.log(text); lines.close() }}; {code}\"")
    };
    let child = format!("process.stdout.write('...'); require('child_process').exec('{WORK}', () => end('finished'))");
    check_runs_to_its_end(&mut session, &node(&child));
    check_runs_to_its_end(&mut session, &node("setTimeout(end, 1200, 'finished')"));
    let question = "lines.question('name? ', name => end('<' + name + '>'))";
    check_asks(&mut session, &node(question), false);
    check_asks(&mut session, &node(&format!("setInterval(() => 0, 1e6).unref(); {question}")), true);
}

#[test]
fn an_event_loop_that_can_wake_itself_is_still_waiting() {
    let lab = Lab::new(Mode::User);
    let code = "import asyncio; loop = asyncio.new_event_loop(); loop.add_reader(0, loop.stop); \
        print('name? ', end='', flush=True); loop.run_forever(); print(f'<{input()}>')";
    check_asks(&mut lab.open("bash", &[]), &format!("python3 -ISc \"{code}\""), false);
}
