//! Secrets, recordings, and people who attach.

use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::stream::{Down, Up};
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, in_every_mode};
use serde_json::json;

use crate::lab::{Lab, call};
use crate::person::Person;

#[test]
fn a_secret_arrives_and_is_kept_nowhere() {
    let lab = Lab::new(Mode::User);
    for (name, flags) in [("unseen", "-s"), ("echoed", ""), ("edited", "-e")] {
        let script = format!("read {flags} -p 'Password: ' word; echo \"got ${{word^^}} $word\"");
        let mut session = lab.open_with(json!({ "shell": "bash", "args": ["-c", script], "record": name }));
        let cases = json!([
            { "pattern": "Password: ", "tag": "continue", "respond": "hunter2\n", "secret": true },
            { "pattern": r"got HUNTER2 \*{7}\n", "tag": "ok" },
        ]);
        let result = session.check("expect_cases", json!({ "cases": cases }), json!({ "tag": "ok" }));
        session.finish();
        let (header, recorded) = lab.recording(name);
        assert_eq!((&header["version"], &header["width"], &header["height"]), (&json!(2), &json!(80), &json!(24)));
        assert_eq!(recorded, session.transcript());
        assert!(!format!("{result} {recorded} {:?}", session.screen()).contains("hunt"), "{recorded}");
    }
    lab.assert_not_stored("hunter2");
}

in_every_mode!(a_person_types_a_password_and_hands_back);
fn a_person_types_a_password_and_hands_back(mode: Mode) {
    let lab = Lab::new(mode);
    let mut subscriber = lab.sandbox.client();
    let script = "read -sp 'Password: ' word; echo \"<${word^^} $word>\"; cat";
    let mut session = lab.open_with(json!({ "shell": "bash", "args": ["-c", script], "record": "cast" }));
    call(&mut subscriber, "subscribe", &json!({})).unwrap();
    let cases = json!([{ "pattern": "Password: ", "tag": "needs_user", "label": "login" }]);
    session.check("expect_cases", json!({ "cases": cases }), json!({ "tag": "needs_user" }));
    let Event::NeedsUser { session_id, label, .. } = subscriber.next_event().unwrap() else { panic!("another event") };
    assert_eq!((&session_id, label.as_deref()), (&session.session_id(), Some("login")));
    assert!(session.wait(Until::Input).password_prompt);
    assert!(lab.world.on_host("sbx shells").contains("needs you"));

    let mut person = Person::new(&lab.world);
    person.start(&format!("sbx attach --read-only {session_id}"));
    person.expect("Password:");
    person.send("ignored\r\x03");
    person.check_end(0);
    session.check("wait", json!({ "until": "handback", "timeout_secs": 0 }), json!({ "reached": false }));

    person.start(&format!("sbx attach {session_id}"));
    person.expect("Password:");
    person.send("huntex\x7fr2\r\x1d");
    let back = session.wait(Until::Handback);
    assert!(person.check_end(0).contains(&format!("sbx attach {session_id}")));
    assert_eq!(back.output + &session.wait(Until::Input).output, "<HUNTER2 hunter2>\n");
    assert!(!lab.world.on_host("sbx shells").contains("needs you"));
    session.check("close", json!({}), json!({}));
    assert_eq!(lab.recording("cast").1, "Password: <HUNTER2 *******>\r\n");
    lab.assert_not_stored("hunter2");
}

#[test]
fn a_watcher_can_change_nothing() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.open("cat", &[]);
    let signal = Up::Signal(sandboxd_protocol::Signal::INT);
    for frame in [Up::Input(b"typed\n".into()), Up::EndOfInput, signal, Up::Resize { rows: 5, cols: 5 }] {
        let (mut frames, mut keys) = lab.attach(json!({ "session_id": session.session_id(), "read_only": true }));
        keys.send(frame).unwrap();
        let error = std::iter::repeat_with(|| frames.receive()).find_map(Result::err).unwrap();
        assert_eq!(error.kind(), Some(ErrorKind::Denied));
    }
    assert_eq!((session.wait(Until::Input).output.as_str(), session.screen().lines.len()), ("", 24));
}

#[test]
fn the_one_who_opened_it_loses_nothing_and_a_watcher_slows_nothing() {
    let lab = Lab::new(Mode::User);
    let flood = "read; head -c 5M /dev/zero; exit 4";
    let drain = |frames: &mut sandboxd_client::FrameReader| {
        let (mut zeros, mut dropped) = (0, 0);
        loop {
            match frames.receive().unwrap() {
                Down::Output(_, bytes) => zeros += bytes.iter().filter(|&&byte| byte == 0).count() as u64,
                Down::Dropped(count) => dropped += count,
                Down::Exit(outcome) => return (zeros, dropped, outcome.exit_code),
                _ => {}
            }
        }
    };
    let mut session = lab.script(flood);
    let (mut owner, mut keys) = lab.attach(json!({ "shell": { "shell": "bash", "args": ["-c", flood] } }));
    let (mut watcher, _keys) =
        lab.attach(json!({ "session_id": session.session_id(), "read_only": true, "offset": 0 }));
    keys.send(Up::Input(b"\n".into())).unwrap();
    session.send("\n");
    session.wait(Until::Exit);
    let (zeros, dropped, code) = drain(&mut watcher);
    assert_eq!((dropped > 0, zeros + dropped >= 5 << 20, code), (true, true, Some(4)));
    assert_eq!(drain(&mut owner), (5 << 20, 0, Some(4)));
}

#[test]
fn a_secret_sent_right_behind_its_command_waits_for_it() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.open("bash", &[]);
    session.send("python3 -c 'import getpass; print(len(getpass.getpass()), \"long\")'\n");
    session.send_secret("7770\n");
    session.expect("4 long");
    // That one is also in every mark of the shell.
    session.wait(Until::Command);
    session.check_exec("echo next", "next\n", 0);
}

#[test]
fn a_secret_that_the_shell_wraps_or_scrolls_is_masked() {
    let lab = Lab::new(Mode::User);
    for (name, env) in [("wrapped", json!({ "LC_ALL": "C" })), ("scrolled", json!({ "TERM": "dumb" }))] {
        let mut session = lab.open_with(json!({ "env": env, "record": name }));
        // Not letters, which turn up by chance in the name of the directory in the prompt.
        session.send_secret(&format!("export TOKEN={}\n", "@%".repeat(80)));
        session.wait(Until::Command);
        session.check_exec("echo ${#TOKEN}; exit", "160\nexit\n", 0);
        session.finish();
        let shown = format!("{} {}", lab.recording(name).1, session.transcript());
        assert!(!shown.contains("@%"), "{name}: {shown:?}");
    }
}
