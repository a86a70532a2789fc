//! A program that stalls delays a result, and does not change it.

use std::time::Duration;

use sandboxd_protocol::Encoding;
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, PATIENCE, in_every_mode};
use serde_json::{Value, json};

use crate::lab::{Lab, Session};

/// Longer than the engine waits for any program that is merely asleep. No test needs this time to pass in order to
/// succeed: it is for a fault to show.
const STALL: Duration = Duration::from_secs(6);

/// A call that is made while the terminal's program is stopped.
struct Case {
    name: &'static str,
    session: Session,
    method: &'static str,
    params: Value,
    /// Matches the call's result, a space, and all the output.
    wanted: &'static str,
}

/// The command with which a shell stops itself.
fn stop(name: &str) -> String {
    format!("echo $$ >{name}.pid; kill -STOP $$")
}

fn cases(lab: &Lab) -> Vec<Case> {
    let script = |name: &str, before: &str, after: &str| lab.script(&format!("{before}; {}; {after}", stop(name)));
    let write = |name, session, params, wanted| Case { name, session, method: "shell_write", params, wanted };

    lab.world.write("workspace/.bashrc", stop("starting"));
    let starting = lab.open_with(json!({ "env": { "HOME": lab.world.workspace, "PS1": "> ", "TERM": "dumb" } }));
    let mut away = lab.open("bash", &[]);
    away.send(&format!("{}\n", stop("away")));
    let mut masked = script("masked", "read -s word; printf %s ${word::4}", "echo ${word:4}");
    masked.send_secret("hunter2\n");
    vec![
        write("starting", starting, json!({ "input": "exit\n" }), r"\} > exit\nexit\n$"),
        write(
            "editor",
            script("editor", "stty raw -echo", "stty sane; read line; echo \"<$line>\""),
            json!({ "input": "word\n" }),
            r"\} word\n<word>\n$",
        ),
        write(
            "secret",
            script("secret", "printf Password:", "stty -echo; read word; echo ${#word}"),
            json!({ "input": "hunter2\n", "secret": true }),
            r"\} Password:7\n$",
        ),
        write(
            "slow",
            script("slow", "stty -echo", "head -c 262144 | wc -c"),
            json!({ "input": "1234567\n".repeat(32 << 10) }),
            r"262144\} 262144\n$",
        ),
        write("masked", masked, json!({ "input": "" }), r"\} \*{7}\n$"),
        Case {
            name: "away",
            session: away,
            method: "shell_exec",
            params: json!({ "command": "exit 5", "timeout_secs": PATIENCE.as_secs() }),
            wanted: r#""exit_code":5"#,
        },
    ]
}

in_every_mode!(a_stopped_program_is_waited_for);
fn a_stopped_program_is_waited_for(mode: Mode) {
    let lab = Lab::new(mode);
    let (mut cases, mut calls, mut faults) = (cases(&lab), Vec::new(), Vec::new());
    let is_stopped = |case: &Case| format!("[[ $(</proc/$(<{}.pid)/status) == *stopped* ]]", case.name);
    let all_stopped = cases.iter().map(is_stopped).collect::<Vec<_>>().join(" && ");
    lab.sandbox.run(&format!("until {all_stopped}; do sleep 0.01; done"));
    for Case { session, method, params, .. } in &mut cases {
        params["session_id"] = session.session_id().into();
        calls.push(session.client().send(method, params).unwrap());
    }
    std::thread::sleep(STALL);
    lab.sandbox.run("kill -CONT $(cat *.pid)");
    for (Case { name, mut session, wanted, .. }, call) in cases.into_iter().zip(calls) {
        let result = match session.client().answer(call) {
            // After a short write the program would wait for the rest.
            Ok(result) if name == "slow" && !result.get().contains("262144") => result.to_string(),
            Ok(result) => format!("{result} {}", session.wait(Until::Exit).output),
            Err(error) => error.to_string(),
        };
        if !regex::Regex::new(wanted).unwrap().is_match(&result) {
            faults.push(format!("{name}: {result:?}"));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

in_every_mode!(a_line_that_arrives_as_an_editor_gives_the_terminal_back_is_not_matched);
fn a_line_that_arrives_as_an_editor_gives_the_terminal_back_is_not_matched(mode: Mode) {
    let lab = Lab::new(mode);
    let mut session = lab.script(
        r#"stty raw -echo; printf ready; until [ -e go ]; do sleep 0.01; done
        stty sane; head -c 4095 >/dev/null; read line; echo "> $line"; echo $((line))"#,
    );
    session.expect("ready");
    // Behind a full queue the kernel keeps a line aside, and echoes it by the modes of the time when there is room.
    let filler = json!({ "input": Encoding::Base64.encode(&[b'\n'; 4095]), "encoding": "base64" });
    session.check("write", filler, json!({ "written": 4095 }));
    session.send("41 + 1\n");
    lab.world.write("workspace/go", "");
    assert_eq!(session.expect(r"4\d").output, "41 + 1\n> 41 + 1\n42");
}

in_every_mode!(
    a_short_secret_is_masked_however_long_it_waited,
    a_key_does_not_wait_behind_a_line_for_a_stopped_program
);

fn a_short_secret_is_masked_however_long_it_waited(mode: Mode) {
    let lab = Lab::new(mode);
    // It prints while it looks for input now and then, but not between seeing some and repeating it.
    let script = "stty raw -echo; printf ready; for _ in {1..110}; do printf .; sleep 0.05; read -t 0 && break; done
        head -c 3";
    let mut session = lab.script(script);
    session.expect("ready");
    let lines = json!({ "input": "dummy\n".repeat(65), "secret": true });
    session.refuse("write", lines, sandboxd_protocol::ErrorKind::LimitExceeded, "64 lines");
    session.send_secret("917\n");
    let output = session.wait(Until::Exit).output;
    assert!(output.ends_with("***"), "{output}");
}

fn a_key_does_not_wait_behind_a_line_for_a_stopped_program(mode: Mode) {
    let lab = Lab::new(mode);
    let mut session = lab.script(&format!("stty raw -echo; {}; head -c 3", stop("raw")));
    lab.sandbox.run("until [[ $(</proc/$(<raw.pid)/status) == *stopped* ]]; do sleep 0.01; done");
    let line = json!({ "session_id": session.session_id(), "input": "a\n" });
    session.client().send("shell_write", &line).unwrap();
    session.press(&["k"]);
    lab.sandbox.run("kill -CONT $(<raw.pid)");
    assert_eq!(session.wait(Until::Exit).output.trim_end(), "ka");
}
