//! What a line end in typed text is to the program, under each of a terminal's modes.

use sandboxd_protocol::Encoding;
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, in_every_mode};
use serde_json::{Value, json};

use crate::lab::{Lab, Session};

/// The modes of readline.
const EDITOR: &str = "-icanon -icrnl";

/// Starts a program that sets `modes`, and runs `script`.
fn under(lab: &Lab, modes: &str, script: &str) -> Session {
    let mut session = lab.script(&format!("stty {modes} -echo; printf ready; {script}"));
    session.expect("ready");
    session
}

/// Checks the bytes that a program reads after a call, and returns the call's result.
#[track_caller]
fn check(lab: &Lab, modes: &str, method: &str, params: Value, wanted: &str) -> Value {
    let mut session = under(lab, modes, &format!("printf '? '; head -c {} >keys", wanted.len()));
    let result = session.check(method, params.clone(), json!({}));
    session.finish();
    assert_eq!(std::fs::read_to_string(lab.world.workspace.join("keys")).unwrap(), wanted, "{modes}: {params}");
    result
}

in_every_mode!(a_line_end_is_the_enter_key);
fn a_line_end_is_the_enter_key(mode: Mode) {
    let lab = Lab::new(mode);
    for (modes, input, wanted) in [
        ("raw", "app\n", "app\r"),
        ("raw", "a\r\nb\n\nc\r.", "a\rb\r\rc\r."),
        ("raw", &"é\n".repeat(5000), &"é\r".repeat(5000)),
        ("raw", "\x1b[200~a\nb\x1b[201~\n", "\x1b[200~a\nb\x1b[201~\r"),
        ("raw igncr", "a\n", "a\n"),
        ("-icanon", "a\n", "a\n"),
        (EDITOR, "a\nb\n", "a\rb\n"),
        ("icanon", "a\r\nb\n", "a\nb\n"),
        ("-icrnl", "a\n", "a\n"),
        ("igncr", "a\r\nb\n", "a\nb\n"),
        ("inlcr", "a\n", "a\n"),
    ] {
        assert_eq!(check(&lab, modes, "write", json!({ "input": input }), wanted)["written"], input.len());
    }
}

in_every_mode!(every_call_that_types_text_presses_enter_and_base64_is_exact);
fn every_call_that_types_text_presses_enter_and_base64_is_exact(mode: Mode) {
    let lab = Lab::new(mode);
    let case = |secret| json!({ "cases": [{ "pattern": r"\? ", "tag": "ok", "respond": "word\n", "secret": secret }] });
    for (method, params, wanted) in [
        ("write", json!({ "input": "word\n", "secret": true }), "word\r"),
        ("batch", json!({ "steps": [{ "type": "send", "input": "word\n" }] }), "word\r"),
        ("expect_cases", case(false), "word\r"),
        ("expect_cases", case(true), "word\r"),
        ("write", json!({ "input": Encoding::Base64.encode(b"a\nb\r\n"), "encoding": "base64" }), "a\nb\r\n"),
        ("keys", json!({ "keys": ["C-j", "Enter"] }), "\n\r"),
    ] {
        check(&lab, "raw", method, params, wanted);
    }
}

in_every_mode!(a_line_behind_one_that_ends_raw_mode_is_still_a_line);
fn a_line_behind_one_that_ends_raw_mode_is_still_a_line(mode: Mode) {
    let lab = Lab::new(mode);
    let script = r#"first=$(head -c 4); stty sane -echo; second=$(head -1); printf '%q %q' "$first" "$second""#;
    for modes in ["raw", EDITOR] {
        for parts in [&["app\nyes\n"][..], &["app\n", "yes\n"]] {
            let mut session = under(&lab, modes, script);
            parts.iter().for_each(|part| session.send(part));
            assert_eq!(session.wait(Until::Exit).output, r"$'app\r' yes", "{modes}: {parts:?}");
        }
    }
}
