//! The same commands, typed into a plain shell on a PTY and sent through `shell_exec`, give the same results.

use regex::Regex;
use sandboxd_tests::Mode;
use serde_json::json;

use crate::lab::Lab;
use crate::person::Person;

const COLS: u16 = 400;

struct Shell {
    name: &'static str,
    arguments: &'static [&'static str],
    /// Typed into the plain shell, so that it prints `<<STATUS>>` after each command and `<<more>>` for a further line,
    /// and then a prompt that ends in `ready>`.
    setup: &'static str,
}

const BOURNE: &str = "PS1='<<$?>>ready''>' PS2='<<more>>ready''>'";

const SHELLS: [Shell; 5] = [
    Shell { name: "bash", arguments: &["bash", "--norc"], setup: BOURNE },
    Shell { name: "dash", arguments: &["dash"], setup: BOURNE },
    Shell { name: "ash", arguments: &["busybox", "ash"], setup: BOURNE },
    Shell {
        name: "zsh",
        arguments: &["zsh", "-f"],
        setup: "PROMPT_EOL_MARK='<''<%?>>' PS1='ready''>' PS2='<''<more>>ready''>'",
    },
    Shell {
        name: "fish",
        arguments: &["fish", "--no-config"],
        setup: "function fish_prompt; echo ready''\\>; end; function s -e fish_preexec; echo '<''<start>>'; end; \
            function e -e fish_postexec; printf '<''<%s>>' $status; end",
    },
];

fn commands(shell: &str) -> Vec<String> {
    let (mut commands, mut is_for_it) = (Vec::<String>::new(), false);
    for line in include_str!("script.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let names = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).filter(|_| !line.starts_with("[ "));
        match (names, line.strip_prefix("| ")) {
            (Some(names), _) => is_for_it = names.split(' ').any(|name| name == shell),
            _ if !is_for_it => {}
            (_, Some(more)) => *commands.last_mut().unwrap() += &format!("\n{more}"),
            _ => commands.push(line.to_owned()),
        }
    }
    commands
}

fn typed(lab: &Lab, shell: &Shell, commands: &[String]) -> Vec<(String, i32)> {
    let mut command = lab.world.command("sh");
    command.args(["-c", &format!("read go; stty sane; exec {}", shell.arguments.join(" "))]);
    command.envs([("TERM", "xterm-256color"), ("LANG", "C.UTF-8"), ("PATH", "/usr/local/bin:/usr/bin:/bin")]);
    let mut person = Person::at(command, 24, COLS);
    person.send("\n");
    person.expect(r"[$#%>] ");
    person.send(&format!("{}\n", shell.setup));
    person.expect("ready>");
    let escapes = Regex::new(r"\x1b(?:\[[0-9;?]*[a-zA-Z]|\][^\x07]*\x07|\(B)|\r").unwrap();
    let mut type_line = |line: &str| {
        person.send(&format!("{line}\r"));
        let (before, status) = person.expect(r"(?s)<<(\d+|more)>>.*?ready>");
        let before = escapes.replace_all(&before, "");
        let echo_end = if shell.name == "fish" { "<<start>>\n" } else { "\n" };
        (before.split_once(echo_end).unwrap_or_default().1.to_owned(), status.parse().unwrap_or(-1))
    };
    let mut type_command = |command: &String| match shell.name {
        // Its editor has no prompt for a further line.
        "fish" if command.contains('\n') => type_line(&format!("\x1b[200~{command}\x1b[201~")),
        _ => command.lines().map(&mut type_line).fold((String::new(), 0), |(all, _), (more, code)| (all + &more, code)),
    };
    commands.iter().map(&mut type_command).collect()
}

fn check(shell: &Shell, mode: Mode) {
    let (lab, commands) = (Lab::new(mode), commands(shell.name));
    assert!(commands.len() >= 200, "{}", commands.len());
    let wanted = typed(&lab, shell, &commands);
    lab.world.on_host("find . -mindepth 1 -delete");

    let (program, args) = shell.arguments.split_first().unwrap();
    let mut session = lab.open_with(json!({ "shell": program, "args": args, "cols": COLS }));
    if shell.name == "bash" {
        session.check_exec("PS1='<<$?>>ready''>'", "", 0);
    }
    // dash counts the lines that it has read, and ours are among them.
    let line_number = Regex::new(r"dash: \d+:").unwrap();
    let mut faults = Vec::new();
    for (command, (output, code)) in commands.iter().zip(wanted) {
        let result = session.exec(command);
        let [ours, theirs] = [&result.output, &output].map(|output| line_number.replace_all(output, "dash:"));
        if (&ours, result.exit_code) != (&theirs, Some(code)) {
            faults.push(format!("{command}\n  typed: {theirs:?}, {code}\n  sent:  {ours:?}, {:?}", result.exit_code));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn bash() {
    check(&SHELLS[0], Mode::Root);
}

#[test]
fn dash() {
    check(&SHELLS[1], Mode::User);
}

#[test]
fn busybox() {
    check(&SHELLS[2], Mode::Rootless);
}

#[test]
fn zsh() {
    check(&SHELLS[3], Mode::User);
}

#[test]
fn fish() {
    check(&SHELLS[4], Mode::Rootless);
}
