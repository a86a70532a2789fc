//! Patterns, cases, batches and the unread position.

use sandboxd_protocol::ErrorKind::{Busy, InvalidParams, LimitExceeded, Unsupported};
use serde_json::json;

use crate::harness::{open, python, script};

#[tokio::test]
async fn the_last_output_before_an_exit_is_never_lost() {
    for _ in 0..200 {
        open("sh", &["-c", "printf '%020000dMARK' 0"]).expect("0MARK$").await;
    }
}

#[tokio::test]
async fn sequences_and_characters_may_be_split() {
    let session = script(r"stty -echo; printf 'Pass\033[3'; read; printf '1mword: \342\202'; read; printf '\254\377'");
    session.check("expect", json!({ "pattern": "Pass", "raw": true, "timeout_secs": 0 }), json!({})).await;
    session.wait("input").await;
    session.send("\n").await;
    assert_eq!(session.expect("^word: ").await, "word: ");
    session.send("\n").await;
    assert_eq!(session.wait("exit").await["output"], "€\u{fffd}");

    let session = script(r"printf 'Pass\033[3'; sleep 0.1; printf '1mword: '");
    assert_eq!(session.expect("Password: ").await, "Password: ");
}

#[tokio::test]
async fn raw_and_clean_share_one_position() {
    let session = script(r"printf 'one \033[1mtwo\033[0m three\nfour'");
    session.terminal.finished().await;
    let miss = json!({ "matched": false, "reason": "eof", "output": "one two three\nfour", "pattern": "five" });
    session.check("expect", json!({ "pattern": "five" }), miss).await;
    session.check("expect", json!({ "pattern": "o(x)?(n)e" }), json!({ "captures": ["one", "", "n"] })).await;
    session
        .check("expect", json!({ "pattern": r"\[0m", "raw": true }), json!({ "output": " \x1b[1mtwo\x1b[0m" }))
        .await;
    assert_eq!(session.expect("^ three").await, " three");
    session.check("read", json!({ "raw": true }), json!({ "output": "\r\nfour", "eof": true })).await;
    session.check("read", json!({}), json!({ "output": "", "exit_code": 0 })).await;
}

#[tokio::test]
async fn a_marker_is_found_anywhere_in_a_flood() {
    let session =
        script("flood() { yes $(printf %099d 0) | head -c $1; }; flood 20M; echo MARK 42; flood 3M; echo END");
    let result = session.check("expect", json!({ "pattern": r"MARK (\d+)\n" }), json!({ "matched": true })).await;
    assert_eq!(result["captures"][1], "42");
    let kept = result["output"].as_str().unwrap().len() as u64;
    assert!(kept <= 1 << 20);
    assert_eq!(kept + result["dropped_bytes"].as_u64().unwrap(), (20 << 20) + 8);
    session.expect("END\n").await;
    let screen = session.terminal.screen().unwrap();
    assert_eq!((&screen.lines[22][..], screen.cursor.row), (&*format!("{}END", "0".repeat(28)), 23));
}

#[tokio::test]
async fn cases_respond_retry_and_fall_through() {
    let session = script(r#"for i in 1 2 3; do read -p "item $i? " a; echo "<$a>"; done"#);
    let cases = json!([
        { "pattern": r"item (?<n>\d)(x)?\? ", "tag": "continue", "respond": "${n}$2$$1$\n", "retries": 2 },
        { "pattern": r"item \d\? ", "tag": "next", "label": "third" },
    ]);
    let output = "item 1? 1$1$\n<1$1$>\nitem 2? 2$1$\n<2$1$>\nitem 3? ";
    let wanted = json!({ "matched_case": 1, "tag": "next", "label": "third", "output": output });
    session.check("expect_cases", json!({ "cases": cases }), wanted).await;
    let cases = json!([{ "pattern": r"3\? ", "tag": "fail" }, { "pattern": "^item", "tag": "ok" }]);
    let steps = json!([{ "type": "expect_cases", "cases": cases }, { "type": "send", "input": "never\n" }]);
    let wanted = json!({ "completed": 1, "total": 2, "steps": [{ "success": false, "output": "item 3? " }] });
    session.check("batch", json!({ "steps": steps }), wanted).await;
}

#[tokio::test]
async fn a_batch_runs_every_kind_of_step() {
    let steps = json!([
        { "type": "exec", "command": "cat" },
        { "type": "send", "input": "ping" },
        { "type": "keys", "keys": ["Enter"] },
        { "type": "expect", "pattern": "ping\n" },
        { "type": "signal" },
        { "type": "exec", "command": "echo $?" },
        { "type": "expect", "pattern": "never", "timeout_secs": 0 },
    ]);
    let steps_wanted = json!([
        { "status": "waiting_for_input" }, { "written": 4 }, { "step_type": "keys" }, { "output": "ping\nping\n" },
        { "index": 4 }, { "output": "130\n", "success": true }, { "success": false, "reason": "timeout" },
    ]);
    open("bash", &[]).check("batch", json!({ "steps": steps }), json!({ "completed": 7, "steps": steps_wanted })).await;
}

#[tokio::test]
async fn bad_input_harms_nothing() {
    let session = script("echo kept; cat");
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
        ("exec", json!({ "command": "true" }), Unsupported, "bash or sh"),
        ("batch", json!({ "steps": [send, { "type": "expect", "pattern": "[" }] }), InvalidParams, "steps[1]"),
        ("batch", json!({ "steps": [send, { "type": "keys", "key": "a" }] }), InvalidParams, "`keys`"),
    ] {
        session.refuse(method, params, kind, words).await;
    }
    assert_eq!(session.wait("input").await["output"], "kept\n");
}

#[tokio::test]
async fn one_call_reads_at_a_time_and_may_be_dropped() {
    let session = script("echo kept; cat");
    tokio::select! {
        biased;
        _ = session.expect("never") => unreachable!(),
        () = async {
            session.refuse("read", json!({}), Busy, "another call").await;
            session.send("\n").await;
            session.check("screen", json!({}), json!({ "alternate": false })).await;
        } => {}
    }
    session.expect("kept").await;
    session.check("wait", json!({ "until": "idle", "idle_ms": 20 }), json!({ "reached": true })).await;
}

#[tokio::test]
async fn random_bytes_leave_the_terminal_usable() {
    let session = python(
        r#"import random
random.seed(1); tty.setraw(0)
parts = [b'\x1b[', b'\x1b]', b'\x1b', b'?1049', b';', b'65535', b'999', b'2', b'\r\n', '\u0301'.encode(), '界'.encode()]
parts += [bytes([c]) for c in b'bhlHJLMP@rmSTXc\a\b\t']
out = random.randbytes(300000) + b''.join(random.choices(parts, k=200000)) + b'\x1b]0;' + b'x' * 2000000
sys.stdout.buffer.write(out + b'\x18\x1bce' + '\u0301'.encode() * 100000 + b'\r\nEND')"#,
    );
    let resizing = async {
        for (rows, cols) in [(1, 1), (30, 7), (2, 100), (24, 80)] {
            session.try_call("resize", json!({ "rows": rows, "cols": cols })).await.ok();
            tokio::task::yield_now().await;
        }
    };
    tokio::join!(session.expect("\nEND$"), resizing);
    assert_eq!(session.terminal.screen().unwrap().lines[..2], [format!("e{}", "\u{301}".repeat(8)), "END".to_owned()]);
}
