//! `shell_exec` goes on working, whatever a command does to its shell.

use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, in_every_mode};
use serde_json::json;

use crate::lab::{Lab, Session};

const SHELLS: [&str; 5] = ["bash", "dash", "busybox ash", "zsh", "fish"];
/// fish cannot redirect its own streams.
const BOURNE: [&str; 4] = ["bash", "dash", "busybox ash", "zsh"];

fn open(lab: &Lab, shell: &str) -> Session {
    let words: Vec<_> = shell.split(' ').collect();
    lab.open(words[0], &words[1..])
}

/// Checks output, errors and an exit code.
#[track_caller]
fn check_works(session: &mut Session) {
    session.check_exec("echo out", "out\n", 0);
    session.check_exec("sh -c 'printf err >&2; exit 3'", "err", 3);
}

in_every_mode!(one_shell_can_replace_another);
fn one_shell_can_replace_another(mode: Mode) {
    let lab = Lab::new(mode);
    let mut session = lab.open("bash", &[]);
    for shell in ["bash", "dash", "dash", "zsh", "fish", "busybox ash", "env -i bash --noediting", "bash -l"] {
        let line = format!("echo going; exec {shell}");
        let result = session.check("exec", json!({ "command": line }), json!({ "status": "exited", "exit_code": 0 }));
        assert!(result["output"].as_str().unwrap().starts_with("going\n"), "{result}");
        check_works(&mut session);
    }
    session.send("cd /usr; exec zsh -f\n");
    session.wait(Until::Command);
    session.check("exec", json!({ "command": "pwd" }), json!({ "output": "/usr\n", "cwd": "/usr" }));
    session.send("exec dash\n");
    check_works(&mut session);
}

#[test]
fn hooks_are_typed_only_at_a_shells_prompt() {
    let lab = Lab::new(Mode::User);
    for (shell, command) in [
        ("bash", "read -e line; echo \"<$line>\""),
        ("dash", "read line; echo \"<$line>\""),
        ("fish", "read -P '' line; echo \"<$line>\""),
        ("bash", "echo 'read line </dev/tty; echo \"<$line>\"' >script; exec sh <script"),
        ("bash", "echo 'read line; echo \"<$line>\"' >rc; ENV=./rc exec dash"),
        ("bash", "exec bash -c 'read -e line; echo \"<$line>\"'"),
        ("bash", "echo 'read line; echo \"<$line>\"' >rc; exec bash --rcfile rc"),
    ] {
        let mut session = lab.open(shell, &[]);
        session.check("exec", json!({ "command": command }), json!({ "status": "waiting_for_input" }));
        session.check("wait", json!({ "until": "command", "timeout_secs": 0.1 }), json!({ "reached": false }));
        session.send("mine\n");
        session.expect("<mine>");
    }
    for (shell, line) in [("zsh", "touch half \\\n"), ("dash", "trap : INT; until read line; do :; done\n")] {
        let mut session = lab.open(shell, &[]);
        session.send(line);
        session.wait(Until::Input);
        if shell == "dash" {
            session.check("signal", json!({}), json!({}));
        }
        session.refuse("exec", json!({ "command": "true" }), ErrorKind::Busy, "away from its prompt");
    }
    let mut session = lab.open_with(json!({ "shell": "zsh", "no_hooks": true }));
    session.refuse("exec", json!({ "command": "true" }), ErrorKind::Unsupported, "shell_write");
}

#[test]
fn a_shell_reads_the_files_that_the_sandboxs_variables_name() {
    let world = sandboxd_tests::World::new(Mode::User);
    world.write("workspace/dots/.zshrc", "mine=yes");
    let variables = json!({ "ZDOTDIR": "dots", "ENV": "./dots/.zshrc" });
    let (mut wire, _) = world.sandbox(json!({ "env": { "set": variables } }));
    for shell in ["zsh", "dash"] {
        let session = wire.call("open_shell", json!({ "shell": shell }))["session_id"].clone();
        let executed = crate::lab::exec(&mut wire, &session, "echo $mine $ZDOTDIR $ENV");
        assert_eq!(executed["output"], "yes dots ./dots/.zshrc\n", "{shell}");
    }
}

#[test]
fn zsh_and_fish_read_the_users_files() {
    let lab = Lab::new(Mode::User);
    lab.world.write("workspace/.zshenv", "early=1");
    lab.world.write("workspace/.zshrc", "late=2 HISTFILE=history; precmd_functions=()");
    lab.world.write("workspace/.config/fish/config.fish", "set early 1; set late 2");
    for shell in ["zsh", "fish"] {
        let env = json!({ "HOME": lab.world.workspace, "XDG_CONFIG_HOME": lab.world.workspace.join(".config") });
        let mut session = lab.open_with(json!({ "shell": shell, "env": env }));
        session.check_exec(r#"echo "$early $late $ZDOTDIR$HISTFILE""#, "1 2 \n", 0);
        assert!(!session.transcript().contains("/run/sbx"), "{shell}");
    }
}

#[test]
fn a_secret_at_any_prompt_is_masked() {
    let lab = Lab::new(Mode::User);
    let wide = json!({ "TERM": "dumb", "PS1": format!("{}> ", "-".repeat(100)) });
    for (shell, env) in [("zsh", json!({})), ("fish", json!({})), ("bash", wide)] {
        let mut session = lab.open_with(json!({ "shell": shell, "env": env }));
        session.send_secret(&format!(" export A_LONG_NAME_FOR_A_TOKEN='{}'\n", "@=".repeat(80)));
        session.wait(Until::Command);
        session.check_exec("printenv A_LONG_NAME_FOR_A_TOKEN | wc -c", "161\n", 0);
        assert!(!session.transcript().contains("@="), "{shell}");
    }
}

#[test]
fn odd_settings_change_no_command() {
    let lab = Lab::new(Mode::User);
    for shell in BOURNE {
        let mut session = open(&lab, shell);
        session.check_exec("IFS=0123456789ek; trap '' INT", "", 0);
        for _ in 0..11 {
            session.check_exec("echo 'a\n^b'", "a\n^b\n", 0);
        }
        session.check("write", json!({ "input": "echo half " }), json!({}));
        session.wait(Until::Input);
        session.press(&["C-c"]);
        session.check_exec("echo whole", "whole\n", 0);
    }
}

#[test]
fn a_shell_that_waits_for_a_pipe_is_continued_after_any_interrupt() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.open("bash", &[]);
    session.check_exec("exec > >(trap '' INT; exec cat)", "", 0);
    // It stops with no mark, as if Ctrl-C had discarded that.
    session.send("trap '' INT; echo stopping >&2; kill -STOP $$\n");
    session.expect("stopping\n");
    session.press(&["C-c"]);
    check_works(&mut session);
}

#[test]
fn a_start_up_file_may_start_another_shell() {
    let lab = Lab::new(Mode::User);
    lab.world.write("workspace/.bashrc", "exec zsh -f");
    check_works(&mut lab.open_with(json!({ "env": { "HOME": lab.world.workspace } })));
}

in_every_mode!(output_through_a_pipe_is_whole);
fn output_through_a_pipe_is_whole(mode: Mode) {
    let lab = Lab::new(mode);
    let slow = "while IFS= read -r line; do sleep 0.02; echo \"$line\"; done | cat";
    for (shell, redirection, rounds) in [
        ("bash", "exec > >(tee log)", 100),
        ("zsh", "exec > >(tee log)", 20),
        ("dash", "mkfifo fifo; (tee log <fifo &); exec >fifo; rm fifo", 20),
        ("bash", &format!("exec > >(tee log | {slow})"), 3),
    ] {
        let mut session = open(&lab, shell);
        session.check_exec(&format!("{redirection}; echo 0"), "0\n", 0);
        for round in 1..=rounds {
            session.check_exec(&format!("echo {round}"), &format!("{round}\n"), 0);
        }
        let logged: String = (0..=rounds).map(|round| format!("{round}\n")).collect();
        session.check_exec("cmp log log && cat log >&2", &logged, 0);
    }
}

#[test]
fn prompts_that_go_through_a_pipe_stay_out_of_the_output() {
    let lab = Lab::new(Mode::User);
    for (shell, redirection) in [
        ("bash", "exec > >(tee log) 2>&1"),
        ("bash", "exec 2> >(tee log >&2)"),
        ("zsh", "exec > >(tee log) 2>&1"),
        ("dash", "mkfifo fifo; (cat <fifo &); exec >fifo 2>&1; rm fifo"),
    ] {
        let mut session = open(&lab, shell);
        session.check_exec(redirection, "", 0);
        (0..5).for_each(|_| check_works(&mut session));
    }
}

#[test]
fn streams_may_go_to_a_file_or_be_closed() {
    let lab = Lab::new(Mode::User);
    for shell in BOURNE {
        let mut session = open(&lab, shell);
        session.check_exec("exec 2>errors", "", 0);
        session.check_exec("echo out; echo err >&2; false", "out\n", 1);
        session.check_exec("echo $?; grep -c 'err$' errors; grep -c '777[0]' errors", "1\n1\n0\n", 1);
        session.check("exec", json!({ "command": "cat" }), json!({ "status": "waiting_for_input" }));
        session.check("signal", json!({}), json!({}));
        session.check_exec("exec 2>&-", "", 0);
        session.check_exec("echo out; false", "out\n", 1);
        session.check_exec("exec >/dev/null 2>&1; echo out", "", 0);
        session.check_exec("exec >/dev/tty 2>&1", "", 0);
        check_works(&mut session);
    }
}

#[test]
fn a_users_own_prompt_is_kept_and_is_no_output() {
    let lab = Lab::new(Mode::User);
    for (shell, setup) in [
        ("bash", r#"PROMPT_COMMAND='code=$?; echo hook; PS1="one\nmine$code> "'"#),
        ("bash", r#"unset PROMPT_COMMAND PS0; shopt -u promptvars; PS1='mine3> '"#),
        ("bash", r#"echo 'PROMPT_COMMAND=("echo hook" "PS1=mine\$?\>")' >rc; . ./rc"#),
        ("bash", r#"set -o vi; export PS1='mine$?> '"#),
        ("bash", r#"set +o emacs; PS1='mine$?> '"#),
        ("dash", r#"export PS1='mine$?> '"#),
        ("busybox ash", r#"PS1='mine$?> '"#),
        ("zsh", r#"precmd() { echo hook; PS1='mine%?> ' }; preexec() { echo before }"#),
        ("zsh", r#"bindkey -v; precmd_functions=(); PS1='mine%?> ' RPS1=right"#),
        ("fish", r#"fish_vi_key_bindings; function fish_prompt; echo mine$status\>; end"#),
    ] {
        let mut session = open(&lab, shell);
        session.check_exec(setup, "", 0);
        check_works(&mut session);
        session.expect("mine3>");
        session.check_exec("echo a!\necho b", "a!\nb\n", 0);
    }
}

#[test]
fn an_interrupt_brings_back_a_prompt_whose_hooks_were_removed_by_hand() {
    let lab = Lab::new(Mode::User);
    for (shell, line) in [("bash", "unset PROMPT_COMMAND"), ("dash", "PS1='> '")] {
        let mut session = lab.open(shell, &[]);
        session.send(&format!("{line}; echo done\n"));
        session.expect("done\n");
        session.wait(Until::Input);
        session.check("signal", json!({}), json!({}));
        check_works(&mut session);
    }
}

#[test]
fn a_text_that_is_not_whole_gives_the_shells_error_alone() {
    let lab = Lab::new(Mode::User);
    for shell in SHELLS {
        let mut session = open(&lab, shell);
        for command in [
            "echo 'a",
            "echo $(",
            "echo ${a",
            "echo a |",
            "if true",
            "if (\ntouch ran\nfi",
            "true\ndone\ntouch ran\nuntil :; do :",
        ] {
            if shell == "fish" && command.contains("done") {
                continue;
            }
            let result = session.exec(command);
            let is_alone = !["eval", "sbx", "until"].iter().any(|word| result.output.contains(word));
            assert!(result.exit_code > Some(0) && !result.output.is_empty() && is_alone, "{shell}: {result:?}");
            session.check_exec("alias other=true\necho next", "next\n", 0);
        }
        if !["zsh", "fish"].contains(&shell) {
            session.check("exec", json!({ "command": "if true; then\nfi\ntouch ran" }), json!({ "exit_code": 2 }));
            session.check("exec", json!({ "command": "( )" }), json!({ "exit_code": 2 }));
        }
        for command in ["", " \n", "# it's a comment"] {
            session.check_exec(command, "", 0);
        }
        session.check_exec("echo 'a!b' \"c!d\" # it's text\ntest -e ran", "a!b c!d\n", 1);
    }
}

#[test]
fn any_text_reaches_the_shell_as_it_is() {
    let lab = Lab::new(Mode::User);
    let controls: String = ('\x01'..' ').chain(['\x7f', 'é']).collect();
    for shell in SHELLS {
        let mut session = open(&lab, shell);
        for text in [format!("{controls}\x1b[201~"), "long ".repeat(4000), "long\n".repeat(200_000)] {
            session.check("exec", json!({ "command": format!("printf %s '{text}' >text") }), json!({ "exit_code": 0 }));
            assert!(std::fs::read(lab.world.workspace.join("text")).unwrap() == text.as_bytes(), "{shell}");
        }
    }
}

#[test]
fn an_interrupt_ends_all_lines_and_none_is_a_commands_input() {
    let lab = Lab::new(Mode::User);
    for shell in SHELLS {
        let mut session = open(&lab, shell);
        session.check("exec", json!({ "command": "cat\ntouch ran" }), json!({ "output": "", "exit_code": null }));
        session.check("signal", json!({}), json!({}));
        assert_eq!(session.wait(Until::Command).exit_code, Some(130), "{shell}");
        session.check_exec("test -e ran", "", 1);
    }
}

#[test]
fn reports_of_background_jobs_are_left_out() {
    let lab = Lab::new(Mode::User);
    for shell in SHELLS {
        let mut session = open(&lab, shell);
        session.check_exec("sh -c 'until [ -e go ]; do sleep 0.01; done' &", "", 0);
        session.check_exec("touch go; wait; rm go; echo '[1] 2'", "[1] 2\n", 0);
    }
}

#[test]
fn the_smallest_terminal_works() {
    let lab = Lab::new(Mode::User);
    for shell in SHELLS {
        let words: Vec<_> = shell.split(' ').collect();
        check_works(&mut lab.open_with(json!({ "shell": words[0], "args": words[1..], "rows": 1, "cols": 1 })));
    }
}
