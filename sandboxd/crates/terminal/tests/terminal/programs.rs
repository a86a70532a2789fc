//! Real interactive programs, and every way of waiting for input.

use serde_json::json;

use crate::harness::{open, python};

#[tokio::test]
async fn waiting_for_input_is_told_from_the_kernel() {
    for (call, wants_input) in [
        ("os.read(fd, 1)", true),
        ("os.readv(fd, [bytearray(1)])", true),
        ("select.select([fd], [], [])", true),
        ("p = select.poll(); p.register(fd, select.POLLIN); p.poll()", true),
        ("p = select.epoll(); p.register(fd, select.EPOLLIN); p.poll()", true),
        ("p = select.epoll(); p.register(fd, select.EPOLLIN); select.select([p], [], [])", true),
        ("import threading; threading.Thread(target=input).start(); time.sleep(100)", true),
        ("time.sleep(100)", false),
        ("os.read(os.pipe()[0], 1)", false),
        ("select.select([os.pipe()[0]], [], [fd])", false),
        ("os.read(os.openpty()[1], 1)", false),
    ] {
        let session =
            python(&format!("fd = os.open('/dev/tty', os.O_RDWR); print('ready? ', end='', flush=True)\n{call}"));
        session.expect("ready").await;
        let params = json!({ "until": "input", "timeout_secs": if wants_input { 30.0 } else { 0.1 } });
        assert_eq!(session.check("wait", params, json!({})).await["reached"], wants_input, "{call}");
    }
}

#[tokio::test]
async fn repls_answer_and_their_echo_is_passed_over() {
    for (program, args, line, answer) in [
        ("python3", &[][..], "print(6 * 7) # 41\n", "42"),
        ("node", &[], "console.log(6 * 7) // 41\n", "42"),
        ("gdb", &["-q", "-nx"], "output 41 + 1\n", "42"),
    ] {
        let session = open(program, args);
        // Once before the program is ready, and once at its prompt.
        for _ in 0..2 {
            session.send(line).await;
            session.check("expect", json!({ "pattern": r"\b4[12]" }), json!({ "captures": [answer] })).await;
            session.wait("input").await;
        }
        session.press(&["C-d"]).await;
        assert_eq!(session.wait("exit").await["exit_code"], 0);
    }
}

#[tokio::test]
async fn less_and_vim_are_driven_by_the_screen() {
    let session = open("bash", &[]);
    let waiting = json!({ "status": "waiting_for_input" });
    session.check("exec", json!({ "command": "seq 100 >file; less file" }), waiting.clone()).await;
    session.press(&["Down", "Down"]).await;
    session.wait("input").await;
    let screen = session.terminal.screen().unwrap();
    assert_eq!((&screen.lines[0][..], screen.alternate), ("3", true));
    session.press(&["q"]).await;
    session.wait("command").await;
    session.check("exec", json!({ "command": "vim -u NONE -N note" }), waiting).await;
    session.send("ihello").await;
    session.expect("hello").await;
    assert_eq!(session.terminal.screen().unwrap().lines[0], "hello");
    session.press(&["Escape", ":", "x", "Enter"]).await;
    session.wait("command").await;
    session.exec("cat note", "hello\n", 0).await;
}

#[tokio::test]
async fn git_stages_hunks_and_uses_no_pager() {
    let session = open("bash", &[]);
    let setup = "git init -q -b main; seq 40 >f; git add f; git -c user.name=t -c user.email=t@example.test commit -qm \"$(seq 99)\"";
    session.exec(setup, "", 0).await;
    session.check("exec", json!({ "command": "git log" }), json!({ "exit_code": 0 })).await;
    session.send("sed -i 's/^1$/a/; s/^40$/z/' f; git add -p\n").await;
    let cases = json!([
        { "pattern": r"\(1/2\) Stage.*\? ", "tag": "continue", "respond": "y\n" },
        { "pattern": r"\(2/2\) Stage.*\? ", "tag": "ok", "respond": "n\n" },
    ]);
    session.check("expect_cases", json!({ "cases": cases }), json!({ "tag": "ok" })).await;
    session.wait("command").await;
    session.exec("git show :f | sed -n '1p; $p'", "a\n40\n", 0).await;
}

#[tokio::test]
async fn ssh_keygen_takes_a_passphrase() {
    let session = open("bash", &[]);
    let wanted = json!({ "status": "waiting_for_input", "password_prompt": true });
    session.check("exec", json!({ "command": "ssh-keygen -q -t ed25519 -a 1 -f key" }), wanted).await;
    session.check("write", json!({ "input": "open sesame\n", "secret": true }), json!({})).await;
    let cases = json!([{ "pattern": "again: ", "tag": "ok", "respond": "open sesame\n", "secret": true }]);
    session.check("expect_cases", json!({ "cases": cases }), json!({ "tag": "ok" })).await;
    assert_eq!(session.wait("command").await["exit_code"], 0);
    session.exec("ssh-keygen -y -P 'open sesame' -f key | cut -c -11", "ssh-ed25519\n", 0).await;
}
