//! Patterns, cases, batches and the unread position.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use sandboxd_protocol::ErrorKind::{Busy, Cancelled, InvalidParams, LimitExceeded, Unsupported};
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, eventually};
use serde_json::json;

use crate::lab::{Lab, Session, call};

/// Room for the transcript and for one answer that holds it.
const MOST_GROWTH: u64 = 24 << 20;

#[test]
fn the_last_output_before_an_exit_is_never_lost() {
    let lab = Lab::new(Mode::User);
    for _ in 0..200 {
        lab.open("sh", &["-c", "printf '%020000dMARK' 0"]).expect("0MARK$");
    }
}

#[test]
fn sequences_and_characters_may_be_split() {
    let lab = Lab::new(Mode::User);
    let mut session =
        lab.script(r"stty -echo; printf 'Pass\033[3'; read; printf '1mword: \342\202'; read; printf '\254\377'");
    session.check("expect", json!({ "pattern": "Pass", "raw": true }), json!({ "matched": true }));
    session.wait(Until::Input);
    session.send("\n");
    assert_eq!(session.expect("^word: ").output, "word: ");
    session.send("\n");
    assert_eq!(session.wait(Until::Exit).output, "€\u{fffd}");

    let mut session = lab.script(r"stty -echo; printf 'Pass\033[3'; read; printf '1mword: '");
    eventually("the first half is in", || session.transcript().ends_with("[3"));
    let waiting = start_expect(&mut session, "Password: ");
    session.send("\n");
    assert!(session.client().answer(waiting).unwrap().get().contains(r#""output":"Password: ""#));
}

#[test]
fn raw_and_clean_share_one_position() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script(r"printf 'one \033[1mtwo\033[0m three\nfour'");
    session.finish();
    let miss = json!({ "matched": false, "reason": "eof", "output": "one two three\nfour", "pattern": "five" });
    session.check("expect", json!({ "pattern": "five" }), miss);
    session.check("expect", json!({ "pattern": "o(x)?(n)e" }), json!({ "captures": ["one", "", "n"] }));
    session.check("expect", json!({ "pattern": r"\[0m", "raw": true }), json!({ "output": " \x1b[1mtwo\x1b[0m" }));
    assert_eq!(session.expect("^ three").output, " three");
    session.check("read", json!({ "raw": true }), json!({ "output": "\r\nfour", "eof": true }));
    session.check("read", json!({}), json!({ "output": "", "exit_code": 0 }));
}

#[test]
fn a_marker_is_found_anywhere_in_a_flood() {
    let lab = Lab::new(Mode::User);
    let mut session = lab
        .script("flood() { yes $(printf %099d 0) | head -c $1; }; read; flood 50M; echo MARK 42; flood 100K; echo END");
    let before = peak_memory(&lab);
    session.send("\n");
    let result = session.check("expect", json!({ "pattern": r"MARK (\d+)\n" }), json!({ "matched": true }));
    assert_eq!(result["captures"][1], "42");
    let kept = result["output"].as_str().unwrap().len() as u64;
    assert!(kept <= 1 << 20);
    assert_eq!(kept + result["dropped_bytes"].as_u64().unwrap(), (50 << 20) + 9);
    assert!(peak_memory(&lab) - before < MOST_GROWTH);
    session.expect("END\n");
    let screen = session.screen();
    assert_eq!((&screen.lines[22][..], screen.cursor.row), ("END", 23));
}

#[test]
fn cases_respond_retry_and_fall_through() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script(r#"for i in 1 2 3; do read -p "item $i? " a; echo "<$a>"; done"#);
    let cases = json!([
        { "pattern": r"item (?<n>\d)(x)?\? ", "tag": "continue", "respond": "${n}$2$$1$\n", "retries": 2 },
        { "pattern": r"item \d\? ", "tag": "next", "label": "third" },
    ]);
    let output = "item 1? 1$1$\n<1$1$>\nitem 2? 2$1$\n<2$1$>\nitem 3? ";
    let wanted = json!({ "matched_case": 1, "tag": "next", "label": "third", "output": output });
    session.check("expect_cases", json!({ "cases": cases }), wanted);
    let cases = json!([{ "pattern": r"3\? ", "tag": "fail" }, { "pattern": "^item", "tag": "ok" }]);
    let steps = json!([{ "type": "expect_cases", "cases": cases }, { "type": "send", "input": "never\n" }]);
    let wanted = json!({ "completed": 1, "total": 2, "steps": [{ "success": false, "output": "item 3? " }] });
    session.check("batch", json!({ "steps": steps }), wanted);
}

#[test]
fn a_batch_runs_every_kind_of_step() {
    let lab = Lab::new(Mode::User);
    let steps = json!([
        { "type": "exec", "command": "cat" },
        { "type": "send", "input": "ping" },
        { "type": "keys", "keys": ["Enter"] },
        { "type": "expect", "pattern": "ping\n" },
        { "type": "signal" },
        { "type": "expect", "pattern": "[$#] $" },
        { "type": "exec", "command": "echo $?" },
        { "type": "expect", "pattern": "never", "timeout_secs": 0 },
    ]);
    let steps_wanted = json!([
        { "status": "waiting_for_input" }, { "written": 4 }, { "step_type": "keys" }, { "output": "ping\nping\n" },
        { "index": 4 }, { "matched": true }, { "output": "130\n", "success": true }, { "success": false, "reason": "timeout" },
    ]);
    lab.open("bash", &[]).check("batch", json!({ "steps": steps }), json!({ "completed": 8, "steps": steps_wanted }));
}

#[test]
fn bad_input_harms_nothing() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script("echo kept; cat");
    let send = json!({ "type": "send", "input": "never\n" });
    let unknown_group = json!({ "cases": [{ "pattern": "kept", "tag": "ok", "respond": "$1" }] });
    for (method, params, kind, words) in [
        ("expect", json!({ "pattern": "(" }), InvalidParams, "unclosed group"),
        ("expect", json!({ "pattern": "(a{1000}){1000}" }), LimitExceeded, "too big"),
        ("expect", json!({ "pattern": "a".repeat(1 << 20) }), LimitExceeded, "longer"),
        ("expect_cases", json!({ "cases": [] }), InvalidParams, "empty"),
        ("expect_cases", unknown_group, InvalidParams, "$$"),
        ("keys", json!({ "keys": ["a", "Entr"] }), InvalidParams, "`Enter`"),
        ("signal", json!({ "signal": "SIGNOPE" }), InvalidParams, "unknown signal"),
        ("resize", json!({ "rows": 0, "cols": 80 }), InvalidParams, "0 rows"),
        ("exec", json!({ "command": "true" }), Unsupported, "bash, zsh, fish or sh"),
        ("batch", json!({ "steps": [send, { "type": "expect", "pattern": "[" }] }), InvalidParams, "steps[1]"),
        ("batch", json!({ "steps": [send, { "type": "keys", "key": "a" }] }), InvalidParams, "`keys`"),
    ] {
        session.refuse(method, params, kind, words);
    }
    assert_eq!(session.wait(Until::Input).output, "kept\n");
}

#[test]
fn one_call_reads_at_a_time_and_delays_nothing_else() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script("echo kept; cat");
    let waiting = start_expect(&mut session, "never");
    session.refuse("read", json!({}), Busy, "another call");
    session.send("\n");
    session.check("screen", json!({}), json!({ "alternate": false }));
    lab.open("dash", &[]).check_exec("echo other", "other\n", 0);
    call(session.client(), "cancel", &json!({ "id": waiting })).unwrap();
    assert_eq!(session.client().answer(waiting).unwrap_err().kind(), Some(Cancelled));
    session.expect("kept");
    session.check("wait", json!({ "until": "idle", "idle_ms": 20 }), json!({ "reached": true }));
}

#[test]
fn random_bytes_leave_the_terminal_usable_and_the_daemon_small() {
    let lab = Lab::new(Mode::User);
    let parts = ["\x1b[", "\x1b]", "\x1b", "?1049", ";", "65535", "999", "2", "\r\n", "\u{301}", "界"];
    let letters = "bhlHJLMP@rmSTXc\x07\x08\t".split_inclusive(|_| true);
    let parts: Vec<&str> = parts.into_iter().chain(letters).collect();
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut bytes: Vec<u8> = (0..300_000).map(|_| random.next_u32() as u8).collect();
    bytes.extend((0..200_000).flat_map(|_| parts[random.next_u32() as usize % parts.len()].bytes()));
    let last = format!("\x1b]0;{}\x18\x1bce{}\r\nEND", "x".repeat(2_000_000), "\u{301}".repeat(100_000));
    lab.world.write("workspace/last", last);
    lab.world.write("workspace/noise", bytes);
    let mut session =
        lab.script("stty raw -echo; cat noise; until [ -e sized ]; do sleep 0.01; done; cat last; sleep 1000");
    let before = peak_memory(&lab);
    for (rows, cols) in [(1, 1), (30, 7), (2, 100), (24, 80)] {
        session.check("resize", json!({ "rows": rows, "cols": cols }), json!({}));
    }
    lab.world.write("workspace/sized", "");
    session.expect("\nEND$");
    assert_eq!(session.screen().lines[..2], [format!("e{}", "\u{301}".repeat(8)), "END".to_owned()]);
    assert!(peak_memory(&lab) - before < MOST_GROWTH);
}

/// Returns the id of a `shell_expect` once it is waiting.
fn start_expect(session: &mut Session, pattern: &str) -> u64 {
    let params = json!({ "session_id": session.session_id(), "pattern": pattern, "timeout_secs": 1000 });
    let waiting = session.client().send("shell_expect", &params).unwrap();
    eventually("the expect waits", || {
        let probe = session.try_call("expect", json!({ "pattern": "never", "timeout_secs": 0 }));
        probe.is_err_and(|error| error.kind() == Some(Busy))
    });
    waiting
}

/// The most that the daemon's children have held, in bytes. The worker is one of them.
fn peak_memory(lab: &Lab) -> u64 {
    let status = |pid: std::fs::DirEntry| std::fs::read_to_string(pid.path().join("status")).ok();
    let number = |status: &str, name| {
        status.lines().find_map(|line| line.strip_prefix(name)?.trim().trim_end_matches(" kB").parse::<u64>().ok())
    };
    let all = std::fs::read_dir("/proc").unwrap().flatten().filter_map(status);
    let children = all.filter(|status| number(status, "PPid:") == Some(lab.world.daemon.id().into()));
    children.filter_map(|status| number(&status, "VmHWM:")).max().unwrap() << 10
}

#[test]
fn null_is_absent_and_groups_are_bounded() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.open("cat", &[]);
    let steps =
        json!([{ "type": "send", "input": "a\n", "secret": null }, { "type": "expect", "pattern": "a", "raw": null }]);
    session.check("batch", json!({ "steps": steps }), json!({ "completed": 2 }));
    session.refuse("write", json!({ "input": null }), InvalidParams, "input");
    let many = json!({ "pattern": "(a)".repeat(101) });
    session.refuse("expect", many, LimitExceeded, "100 groups");
}
