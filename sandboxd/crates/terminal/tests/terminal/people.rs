//! The screen, secrets, recordings, and people who attach.

use sandboxd_protocol::terminals::Screen;
use sandboxd_terminal::{AttachOptions, Chunk};
use serde_json::{Value, json};

use crate::harness::{open, open_with, python, script};

#[tokio::test]
async fn keys_follow_the_cursor_mode() {
    let session = python(
        r"tty.setraw(0)
for mode in 'lh': os.write(1, f'\x1b[?1{mode}go'.encode()); print(os.read(0, 99))",
    );
    for wanted in [r"b'\x1b[A\x03\x1bx\x1b[1;5D\x1b[15~'", r"b'\x1bOA\x03\x1bx\x1b[1;5D\x1b[15~'"] {
        session.expect("go").await;
        session.press(&["Up", "C-c", "M-x", "ctrl-left", "F5"]).await;
        assert_eq!(session.expect("'\n").await.trim(), wanted);
    }
}

#[tokio::test]
async fn a_query_is_answered_once() {
    let program = r"tty.setraw(0); os.write(1, b'\x1b[5;7H\x1b[6n'); print(os.read(0, 99))";
    let session = python(program);
    session.terminal.finished().await;
    session.expect(r"\[5;7R'").await;

    let session = python(program);
    let person = session.terminal.attach(AttachOptions { answers_queries: true, ..Default::default() }).unwrap();
    session.wait("input").await;
    person.write(b"\x1b[1;2R").await.unwrap();
    session.expect(r"b'\\x1b\[1;2R'").await;
}

#[tokio::test]
async fn a_resize_may_split_a_wide_character() {
    let session = script("printf 'ab界界'; read; stty size");
    session.wait("input").await;
    for cols in [3, 1, 5, 20] {
        session.check("resize", json!({ "rows": 10, "cols": cols }), json!({})).await;
        assert!(session.terminal.screen().unwrap().lines.concat().contains('界') || cols != 3);
    }
    session.send("\n").await;
    session.expect("10 20").await;
    assert!(session.terminal.screen().unwrap().lines.contains(&"10 20".to_owned()));
}

#[tokio::test]
async fn a_secret_arrives_and_is_kept_nowhere() {
    let late = "print('Password: ', end='', flush=True); time.sleep(0.2)
modes = termios.tcgetattr(0); modes[3] &= ~termios.ECHO; termios.tcsetattr(0, termios.TCSAFLUSH, modes); word = input()";
    for reader in [late, "word = input('Password: ')", "import readline; word = input('Password: ')"] {
        let code = format!("import termios, time\n{reader}\nprint('got', word[::-1])");
        let session = open_with(json!({ "shell": "python3", "args": ["-c", code], "record": "cast" }));
        let cases = json!([
            { "pattern": "Password: ", "tag": "continue", "respond": "hunter2\n", "secret": true },
            { "pattern": "got 2retnuh", "tag": "ok" },
        ]);
        let result = session.check("expect_cases", json!({ "cases": cases }), json!({ "tag": "ok" })).await;
        session.terminal.finished().await;
        let cast = std::fs::read_to_string(session.home.path().join("cast")).unwrap();
        let events: Vec<Value> = cast.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!((&events[0]["version"], &events[0]["width"]), (&json!(2), &json!(80)));
        let recorded: String = events[1..].iter().map(|event| event[2].as_str().unwrap()).collect();
        assert_eq!(recorded, session.terminal.read_output(Default::default()).await.unwrap().data);
        assert!(!format!("{result} {recorded} {:?}", session.terminal.screen()).contains("hunt"), "{recorded}");
    }
}

#[tokio::test]
async fn a_person_takes_over_and_hands_back() {
    let session = script("read -sp 'Password: ' word; echo ${#word}; cat");
    let cases = json!([{ "pattern": "Password: ", "tag": "needs_user", "label": "login" }]);
    session.check("expect_cases", json!({ "cases": cases }), json!({ "tag": "needs_user" })).await;
    assert_eq!(session.needs_user.lock().unwrap().try_recv().unwrap().label.unwrap(), "login");
    assert_eq!(session.wait("input").await["password_prompt"], true);
    let watcher = session.terminal.attach(AttachOptions { read_only: true, ..Default::default() }).unwrap();
    watcher.write(b"x").await.unwrap_err();
    drop(watcher);
    session.check("wait", json!({ "until": "handback", "timeout_secs": 0 }), json!({ "reached": false })).await;
    let person = session.terminal.attach(AttachOptions::default()).unwrap();
    let (back, _) = tokio::join!(session.wait("handback"), async move { person.write(b"hunter2\r").await.unwrap() });
    let outputs = [back, session.wait("input").await].map(|result| result["output"].as_str().unwrap().to_owned());
    assert_eq!(outputs.concat(), "7\n");
    assert!(!session.terminal.summary().needs_user);
}

#[tokio::test]
async fn a_redraw_reproduces_the_screen() {
    let session = script(r"printf '\033[?1049h\033[3;5H\033[1;31mred\033[0m 界\033[9;2Hend\033[4;4H'; cat");
    session.wait("input").await;
    let person = session.terminal.attach(AttachOptions::default()).unwrap();
    let Chunk::Output { bytes, .. } = person.next().await else { panic!("no redraw") };
    let redraw = String::from_utf8(bytes).unwrap();
    assert!(redraw.contains("\x1b[0;1;31mred"));
    let copy = open("printf", &["%s", &redraw]);
    copy.terminal.finished().await;
    let screen: Screen = copy.terminal.screen().unwrap();
    assert_eq!((&screen.lines[2][..], screen.alternate), ("    red 界", true));
    assert_eq!(screen, session.terminal.screen().unwrap());
}

#[tokio::test]
async fn a_lossless_reader_slows_the_program_and_a_watcher_does_not() {
    let session = script("head -c 3M /dev/zero; exit 4");
    let start = AttachOptions { offset: Some(0), ..Default::default() };
    let reader = session.terminal.attach(AttachOptions { lossless: true, ..start }).unwrap();
    let watcher = session.terminal.attach(AttachOptions { read_only: true, ..start }).unwrap();
    session.check("wait", json!({ "until": "exit", "timeout_secs": 0.3 }), json!({ "reached": false })).await;
    let mut received = Vec::new();
    while let Chunk::Output { bytes, .. } = reader.next().await {
        received.extend(bytes);
    }
    assert!(received == vec![0; 3 << 20]);
    assert!(matches!(watcher.next().await, Chunk::Output { dropped_bytes: 0x30_0000, .. }));
    assert_eq!(watcher.next().await, Chunk::Ended(Some(4)));
    let output = session.terminal.read_output(Default::default()).await.unwrap();
    assert_eq!((output.dropped_bytes, output.next_offset, output.eof), (2 << 20, 3 << 20, true));
}
