//! Real interactive programs, and every way of waiting for input.

use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, in_every_mode};
use serde_json::json;

use crate::lab::{Lab, Session};
use crate::person::Person;

fn python(lab: &Lab, code: &str) -> Session {
    lab.open("python3", &["-ISc", &format!("import os, select, time\n{code}")])
}

in_every_mode!(waiting_for_input_is_told_from_the_kernel);
fn waiting_for_input_is_told_from_the_kernel(mode: Mode) {
    let lab = Lab::new(mode);
    for (call, wants_input) in [
        ("os.read(fd, 1)", true),
        ("os.readv(fd, [bytearray(1)])", true),
        ("select.select([fd], [], [])", true),
        ("p = select.poll(); p.register(fd, select.POLLIN); p.poll()", true),
        ("p = select.epoll(); p.register(fd, select.EPOLLIN); p.poll()", true),
        ("p = select.epoll(); p.register(fd, select.EPOLLIN); select.select([p], [], [])", true),
        ("import threading; threading.Thread(target=input).start(); time.sleep(1000)", true),
        ("time.sleep(1000)", false),
        ("os.read(os.pipe()[0], 1)", false),
        ("select.select([os.pipe()[0]], [], [fd])", false),
        ("os.read(os.openpty()[1], 1)", false),
    ] {
        let mut session =
            python(&lab, &format!("fd = os.open('/dev/tty', os.O_RDWR); print('ready? ', end='', flush=True)\n{call}"));
        session.expect("ready");
        let params = json!({ "until": "input", "timeout_secs": (!wants_input).then_some(0.1) });
        assert_eq!(session.check("wait", params, json!({}))["reached"], wants_input, "{call}");
    }
}

#[test]
fn repls_answer_and_their_echo_is_passed_over() {
    let lab = Lab::new(Mode::User);
    for (program, args, line, answer) in [
        ("python3", &[][..], "print(6 * 7) # 41\n", "42"),
        ("node", &[], "console.log(6 * 7) // 41\n", "42"),
        ("gdb", &["-q", "-nx"], "output 41 + 1\n", "42"),
    ] {
        let mut session = lab.open(program, args);
        // Once before the program is ready, and once at its prompt.
        for _ in 0..2 {
            session.send(line);
            session.check("expect", json!({ "pattern": r"\b4[12]" }), json!({ "captures": [answer] }));
            session.wait(Until::Input);
        }
        session.press(&["C-d"]);
        assert_eq!(session.wait(Until::Exit).exit_code, Some(0));
    }
}

#[test]
fn less_and_vim_are_driven_by_the_screen() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.open("bash", &[]);
    let waiting = json!({ "status": "waiting_for_input" });
    session.check("exec", json!({ "command": "seq 100 >file; less file" }), waiting.clone());
    session.press(&["Down", "Down"]);
    session.wait(Until::Input);
    let screen = session.screen();
    assert_eq!((&screen.lines[0][..], screen.alternate), ("3", true));
    session.press(&["q"]);
    session.wait(Until::Command);
    session.check("exec", json!({ "command": "vim -u NONE -N note" }), waiting);
    session.send("ihello");
    session.expect("hello");
    assert_eq!(session.screen().lines[0], "hello");
    session.press(&["Escape", ":", "x", "Enter"]);
    session.wait(Until::Command);
    session.check_exec("cat note", "hello\n", 0);
}

#[test]
fn git_stages_hunks_and_uses_no_pager() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.open("bash", &[]);
    let setup = "git init -q -b main; seq 40 >f; git add f; git -c user.name=t -c user.email=t@example.test commit -qm \"$(seq 99)\"";
    session.check_exec(setup, "", 0);
    session.check("exec", json!({ "command": "git log" }), json!({ "exit_code": 0 }));
    session.send("sed -i 's/^1$/a/; s/^40$/z/' f; git add -p\n");
    let cases = json!([
        { "pattern": r"\(1/2\) Stage.*\? ", "tag": "continue", "respond": "y\n" },
        { "pattern": r"\(2/2\) Stage.*\? ", "tag": "ok", "respond": "n\n" },
    ]);
    session.check("expect_cases", json!({ "cases": cases }), json!({ "tag": "ok" }));
    session.wait(Until::Command);
    session.check_exec("git show :f | sed -n '1p; $p'", "a\n40\n", 0);
}

in_every_mode!(ssh_keygen_takes_a_passphrase);
fn ssh_keygen_takes_a_passphrase(mode: Mode) {
    let lab = Lab::new(mode);
    let mut session = lab.open("bash", &[]);
    let wanted = json!({ "status": "waiting_for_input", "password_prompt": true });
    session.check("exec", json!({ "command": "ssh-keygen -q -t ed25519 -a 1 -f key" }), wanted);
    session.check("write", json!({ "input": "open sesame\n", "secret": true }), json!({}));
    let cases = json!([{ "pattern": "again: ", "tag": "ok", "respond": "open sesame\n", "secret": true }]);
    session.check("expect_cases", json!({ "cases": cases }), json!({ "tag": "ok" }));
    assert_eq!(session.wait(Until::Command).exit_code, Some(0));
    session.check_exec("ssh-keygen -y -P 'open sesame' -f key | cut -c -11", "ssh-ed25519\n", 0);
}

in_every_mode!(a_program_that_cannot_be_inspected_is_judged_by_its_prompt);
fn a_program_that_cannot_be_inspected_is_judged_by_its_prompt(mode: Mode) {
    let lab = Lab::new(mode);
    let undumpable = "import ctypes, getpass; assert ctypes.CDLL(None).prctl(4, 0) == 0";
    let mut session =
        python(&lab, &format!("{undumpable}; getpass.getpass(); input('Name: '); print('busy'); time.sleep(1000)"));
    session.check("wait", json!({ "until": "input" }), json!({ "output": "Password: ", "password_prompt": true }));
    session.send_secret("hunter2\n");
    session.check("wait", json!({ "until": "input" }), json!({ "output": "\nName: ", "password_prompt": false }));
    session.send("me\n");
    session.expect("busy\n");
    session.check("wait", json!({ "until": "input", "timeout_secs": 0.7 }), json!({ "reached": false }));
}

#[test]
fn a_secret_waits_for_a_program_that_turns_echo_off_late() {
    let lab = Lab::new(Mode::User);
    let code = "import termios, time; print('Password: ', end='', flush=True); time.sleep(0.2)
modes = termios.tcgetattr(0); modes[3] &= ~termios.ECHO; termios.tcsetattr(0, termios.TCSAFLUSH, modes)
print('got', input()[::-1])";
    let mut session = lab.open_with(json!({ "shell": "python3", "args": ["-c", code], "record": "cast" }));
    let cases = json!([{ "pattern": "Password: ", "tag": "ok", "respond": "hunter2\n", "secret": true }]);
    session.check("expect_cases", json!({ "cases": cases }), json!({ "tag": "ok" }));
    assert_eq!(session.wait(Until::Exit).output, "got 2retnuh\n");
    assert_eq!(lab.recording("cast").1, "Password: got 2retnuh\r\n");
    lab.assert_not_stored("hunter2");
}

#[test]
fn a_person_gets_their_pager_and_their_editor() {
    let lab = Lab::new(Mode::User);
    lab.world.on_host(
        "git init -q; git -c user.name=t -c user.email=t@example.test commit -q --allow-empty -m \"$(seq 99)\"",
    );
    let mut person = Person::new(&lab.world);
    person.start("sbx run -- git log");
    person.expect(r"\n:");
    person.send("q");
    assert!(!person.check_end(0).contains("99"));
    person.start("sbx run -- vim -u NONE -N note");
    person.expect("New");
    person.send("ihello\x1b:x\r");
    person.check_end(0);
    assert_eq!(lab.world.on_host("cat note"), "hello");
}
