//! The screen, keys, sizes and answers to queries.

use sandboxd_protocol::stream::Up;
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::Mode;
use serde_json::json;

use crate::lab::{Lab, output_through};

#[test]
fn keys_follow_the_cursor_mode() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script(
        r"stty raw -echo; for mode in l h; do printf '\033[?1%sgo' $mode; head -c 17 | tr '\033\003' EC; echo; done",
    );
    for wanted in ["E[ACExE[1;5DE[15~\n", "EOACExE[1;5DE[15~\n"] {
        session.expect("go");
        session.press(&["Up", "C-c", "M-x", "ctrl-left", "F5"]);
        assert_eq!(session.expect("\n").output, wanted);
    }
}

#[test]
fn a_query_is_answered_once() {
    let lab = Lab::new(Mode::User);
    let program = r#"stty -echo; echo ready; read; printf '\033[5;7H\033[6n'; read -rd R at; echo "<${at#??}>""#;
    let mut session = lab.script(program);
    session.expect("ready");
    session.send("\n");
    session.expect("<5;7>");

    let mut session = lab.script(program);
    session.expect("ready");
    let (mut frames, mut keys) = lab.attach(json!({ "session_id": session.session_id(), "on_terminal": true }));
    output_through(&mut frames, "ready");
    session.send("\n");
    output_through(&mut frames, "\x1b[6n");
    keys.send(Up::Input(b"\x1b[1;2R".into())).unwrap();
    session.expect("<1;2>");
}

#[test]
fn a_resize_may_split_a_wide_character() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script("printf 'ab界界'; read; stty size");
    session.wait(Until::Input);
    for cols in [3, 1, 5, 20] {
        session.check("resize", json!({ "rows": 10, "cols": cols }), json!({}));
        assert!(session.screen().lines.concat().contains('界') || cols != 3);
    }
    session.send("\n");
    session.expect("10 20");
    assert!(session.screen().lines.contains(&"10 20".to_owned()));
}

#[test]
fn a_redraw_reproduces_the_screen() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script(r"printf '\033[?1049h\033[3;5H\033[1;31mred\033[0m 界\033[9;2Hend\033[4;4H'; cat");
    session.wait(Until::Input);
    let redraw = output_through(&mut lab.attach(json!({ "pid": session.pid() })).0, "end");
    assert!(redraw.contains("\x1b[0;1;31mred"));
    let mut copy = lab.open("printf", &["%s", &redraw]);
    copy.finish();
    let screen = copy.screen();
    assert_eq!((&screen.lines[2][..], screen.alternate), ("    red 界", true));
    assert_eq!(screen, session.screen());
}
