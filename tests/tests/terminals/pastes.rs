//! Text and then Enter submit, also in a program that takes quick input for a paste.

use sandboxd_protocol::Encoding;
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, in_every_mode};
use serde_json::json;

use crate::lab::{Lab, Session};

/// An Enter that comes in one read with other keys is pasted, as in Ink. With an argument, so is one that comes within
/// that many seconds of them, as in Codex.
const PROGRAM: &str = r"
import os, sys, time, tty
window, text, last = float(sys.argv[1]), b'', 0
tty.setraw(0)
os.write(1, b'\x1b[?2004h? ' if window else b'? ')
while True:
    keys, now = os.read(0, 4096), time.monotonic()
    text += keys
    if keys.endswith(b'\r'):
        is_typed = keys == b'\r' and now - last > window
        os.write(1, b'%s %d.\r\n? ' % (b'submitted' if is_typed else b'pasted', len(text) - 1))
        text = b''
    last = now";

fn start(lab: &Lab, window: &str) -> Session {
    let mut session = lab.open("python3", &["-ISc", PROGRAM, window]);
    session.wait(Until::Input);
    session
}

#[track_caller]
fn verdict(session: &mut Session) -> String {
    session.expect(r"(\w+ \d+)\.").captures.remove(1)
}

in_every_mode!(text_and_enter_submit);
fn text_and_enter_submit(mode: Mode) {
    let lab = Lab::new(mode);
    let steps = json!([{ "type": "send", "input": "hi" }, { "type": "keys", "keys": ["Enter"] }]);
    let case = |secret| json!({ "cases": [{ "pattern": r"\? ", "tag": "ok", "respond": "hi\n", "secret": secret }] });
    for window in ["0", "0.12"] {
        let mut session = start(&lab, window);
        for calls in [
            vec![("batch", json!({ "steps": steps }))],
            vec![("write", json!({ "input": "hi" })), ("keys", json!({ "keys": ["Enter"] }))],
            vec![("write", json!({ "input": "hi" })), ("write", json!({ "input": "\n" }))],
            vec![("keys", json!({ "keys": ["h", "i", "Enter"] }))],
            vec![("write", json!({ "input": "hi\n" }))],
            vec![("write", json!({ "input": "hi\r" }))],
            vec![("expect_cases", case(false))],
            vec![("expect_cases", case(true))],
        ] {
            calls.iter().for_each(|(method, params)| _ = session.check(method, params.clone(), json!({})));
            assert_eq!(verdict(&mut session), "submitted 2", "{window}: {calls:?}");
        }
    }
}

#[test]
fn each_line_of_a_dialogue_submits_and_only_the_end_of_a_document() {
    let lab = Lab::new(Mode::User);
    let mut session = start(&lab, "0");
    session.send("a\nbc\n");
    session.press(&["Down", "Enter", "x", "Enter"]);
    assert_eq!([(); 4].map(|()| verdict(&mut session)), [1, 2, 3, 1].map(|length| format!("submitted {length}")));

    let mut session = start(&lab, "0.12");
    session.send(&"line\n".repeat(100));
    assert_eq!(verdict(&mut session), "pasted 4");
    session.expect("submitted");
}

#[test]
fn base64_and_alt_enter_are_typed_at_once() {
    let lab = Lab::new(Mode::User);
    let mut session = start(&lab, "0.12");
    session.check("write", json!({ "input": Encoding::Base64.encode(b"hi\r"), "encoding": "base64" }), json!({}));
    assert_eq!(verdict(&mut session), "pasted 2");
    session.press(&["M-Enter"]);
    assert_eq!(verdict(&mut session), "pasted 1");
}

#[test]
fn a_key_that_ends_the_program_does_not_fail_its_line() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script(r"stty raw; printf '\033[?2004h'; head -c 1");
    session.wait(Until::Input);
    session.check("write", json!({ "input": "q\n" }), json!({ "written": 2 }));
}
