//! The clean text of real line editors, which back up and draw again.

use sandboxd_protocol::processes::Denial;
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::Mode;
use serde_json::json;

use crate::lab::{Lab, Session};

/// Each program, a line that prints 42, and what follows that line on the screen.
const EDITORS: [(&str, &[&str], &str, &str); 5] = [
    ("bash", &["--norc"], "expr 41 + 1", "42\n"),
    ("zsh", &["-f"], "expr 41 + 1", "42\n"),
    ("fish", &["--no-config"], "expr 41 + 1", "42\n"),
    ("node", &[], "Math.abs(41 + 1)", "42\n"),
    ("ipython3", &["--no-banner", "--HistoryManager.enabled=False"], "print(41 + 1)", "42\n\n"),
];

fn start(lab: &Lab, program: &str, args: &[&str]) -> Session {
    let mut session = lab.open_with(json!({ "shell": program, "args": args, "no_hooks": true, "cols": 200 }));
    session.expect(r"[$#%>:] $");
    session.wait(Until::Input);
    session
}

#[test]
fn the_text_of_a_line_editor_is_what_its_screen_shows() {
    let lab = Lab::new(Mode::User);
    for (program, args, line, answer) in EDITORS {
        let mut session = start(&lab, program, args);
        // At once, and then with a slip that is put right.
        for slip in ["", "zz\x7f\x7f"] {
            session.send(&format!("{}{slip}{}\n", &line[..2], &line[2..]));
            let mut text = session.expect(r"42\n[^$#%>:]*(:[^$#%> ]*)?[$#%>:] $").output;
            text += &session.wait(Until::Input).output;
            let screen = session.screen();
            let prompt = &screen.lines[screen.cursor.row];
            assert_eq!(text, format!("{line}\n{answer}{prompt} "), "{program}: {:?}", session.transcript());
        }
    }
}

#[test]
fn patterns_pass_over_an_echo_that_is_drawn_again() {
    let lab = Lab::new(Mode::User);
    for (program, args, line, _) in EDITORS {
        let mut session = start(&lab, program, args);
        // After the first time there is a history to suggest from, and the last line wraps before its 41.
        for zeros in [0, 0, 55] {
            session.send(&format!("{}\n", line.replace("41", &format!("{}41", "0 + ".repeat(zeros)))));
            assert_eq!(session.expect(r"\b4[12]\b").captures, ["42"], "{program}: {:?}", session.transcript());
            session.wait(Until::Input);
        }
    }
}

#[test]
fn shell_exec_gives_the_last_drawing_of_several_lines() {
    let lab = Lab::new(Mode::User);
    let frames = r"printf 'a 1%%\nb 1%%\n\033[2Aa done\n\033[Kb done\n'";
    lab.open("bash", &[]).check_exec(frames, "a done\nb done\n", 0);
}

#[test]
fn a_denial_is_found_behind_each_shells_editor() {
    let lab = Lab::new(Mode::User);
    let targets = |denials: Vec<Denial>| Vec::from_iter(denials.into_iter().map(|denial| denial.target));
    for program in ["bash", "dash", "zsh", "fish"] {
        let mut shell = lab.open(program, &[]);
        assert_eq!(targets(shell.exec("echo >/usr/one").denials), ["/usr/one"], "{program}");
        shell.send("echo >/usr/two\n");
        assert_eq!(targets(shell.wait(Until::Command).denials), ["/usr/two"], "{program}");
    }
}
