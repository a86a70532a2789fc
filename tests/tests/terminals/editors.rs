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

#[test]
fn a_pattern_spans_two_changes_to_a_line_that_was_read() {
    let lab = Lab::new(Mode::User);
    // The pause only lets the call see the line between the changes.
    let mut session = lab.script(r"printf 'state: old'; read -s; printf '\b\b\bnew 1'; sleep 0.2; printf '\b2'; read");
    session.expect("old");
    session.wait(Until::Input);
    session.send("\n");
    assert_eq!(session.expect("new 2").output, "\nstate: new 2");
}

#[test]
fn an_answer_that_a_program_draws_over_its_echo_is_output() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script(r"read -p 'Name: ' name; read -s; printf '\e[A\e[2KHello %s\n' $name; read");
    session.wait(Until::Input);
    session.send("Bobby\n");
    session.wait(Until::Input);
    session.send("\n");
    session.expect("Hello Bobby");
}

#[test]
fn text_that_stays_on_the_screen_stays_in_the_output() {
    let lab = Lab::new(Mode::User);
    let mut shell = lab.open("bash", &[]);
    for (printed, text) in [
        (r"a\nb\nc\n\e[3Ax", "x\nb\nc"),
        (r"a\nold\n\e[A\e[Lnew\n", "a\nold\nnew\n"),
        (r"old\n\eD\e[Anew\n", "old\nnew\n"),
        (r"old\n\v\e[Anew\n", "old\nnew\n"),
        (r"last\e[5Ftop\n", "last\ntop\n"),
    ] {
        let command = format!("printf '{printed}'");
        assert_eq!(lab.script(&command).wait(Until::Exit).output.trim_end(), text.trim_end(), "{printed}");
        assert_eq!(shell.exec(&command).output.trim_end(), text.trim_end(), "{printed}");
    }
}

#[test]
fn no_denial_quotes_a_part_of_a_secret_line() {
    let lab = Lab::new(Mode::User);
    for program in ["bash", "dash"] {
        let mut shell = lab.open(program, &[]);
        shell.wait(Until::Command);
        shell.check("write", json!({ "input": "touch /usr/dummy-secret\n", "secret": true }), json!({}));
        let reached = shell.wait(Until::Command);
        assert_eq!((reached.exit_code, reached.denials), (Some(1), Vec::new()), "{program}");
        shell.send("touch /usr/plain\n");
        assert_eq!(shell.wait(Until::Command).denials.len(), 1, "{program}");
    }
}

#[test]
fn many_drawings_of_a_list_do_not_crowd_out_the_text_before_it() {
    let lab = Lab::new(Mode::User);
    let frame = r"for row in {1..30}; do printf '\e[2K%s of layer %50s\n' $1 $row; done";
    let line =
        format!(r"draw() {{ {frame}; }}; echo first; for n in {{1..60}}; do draw $n; printf '\e[30A'; done; draw all");
    let reached = lab.script(&line).wait(Until::Exit);
    let rows = String::from_iter((1..=30).map(|row| format!("all of layer {row:50}\n")));
    assert_eq!((reached.dropped_bytes, reached.output), (0, format!("first\n{rows}")));
}
