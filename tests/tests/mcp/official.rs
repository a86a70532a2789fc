//! The official Python and TypeScript clients, with each handshake.

use std::path::PathBuf;

use sandboxd_tests::{Mode, World, finish};
use serde_json::{Value, json};

use crate::files::{PNG, decode};
use crate::installed::{self, install};

const CURRENT: (&str, &str) = ("auto", "2026-07-28");
const INITIALIZE: (&str, &str) = ("legacy", "2025-11-25");

#[test]
fn python_with_the_current_handshake() {
    check(&python(), CURRENT);
}

#[test]
fn python_with_initialize() {
    check(&python(), INITIALIZE);
}

#[test]
fn typescript_with_the_current_handshake() {
    check(&typescript(), CURRENT);
}

#[test]
fn typescript_with_initialize() {
    check(&typescript(), INITIALIZE);
}

fn check([program, script]: &[PathBuf; 2], (handshake, version): (&str, &str)) {
    let world = World::new(Mode::Root);
    world.write("workspace/greet.sh", "read -p 'Name: ' name; echo \"Hello, $name!\"");
    world.write("workspace/.dot.png", decode(PNG));
    let seen: Value =
        serde_json::from_str(&finish(world.command(program).arg(script).arg(handshake)).success()).unwrap();
    assert_eq!(seen["version"], version);
    let tools = "run_command wait_for_process read_process_output kill_process list_processes process_stats \
        open_shell shell_exec shell_write shell_keys shell_read shell_expect shell_expect_cases shell_wait shell_batch \
        shell_signal shell_screen shell_close read_file write_file edit_file search_files list_dir stat_path \
        make_dir remove_path fetch_url";
    assert_eq!(seen["tools"], json!(tools.split_whitespace().collect::<Vec<_>>()));
    assert_eq!(seen["command"]["stdout"], "hello\n", "{seen}");
    assert_eq!(seen["prompt"]["captures"], json!(["Hello, Ada!", "Ada"]), "{seen}");
    assert_eq!(seen["image"], json!(["image/png", PNG]), "{seen}");
    assert_eq!(seen["found"]["matches"][0]["path"], "greet.sh", "{seen}");
    assert_eq!(seen["unknown"], -32602, "{seen}");
    assert_eq!(seen["allowed"]["exit_code"], 0, "{seen}");
    assert!(seen["refused"]["error"].as_str().unwrap().contains("the user refused"), "{seen}");
    assert_eq!(world.on_host("echo *"), "allowed greet.sh");
    let questions = seen["questions"].as_array().unwrap();
    let asked: Vec<_> = questions.iter().map(|question| question.as_str().unwrap().lines().nth(1).unwrap()).collect();
    assert!(matches!(asked[..], ["touch allowed", "touch refused", shell] if shell.contains("greet.sh")), "{seen}");
}

fn python() -> [PathBuf; 2] {
    let directory = install(
        &["drive.py", "requirements.txt"],
        &[
            &["python3", "-m", "venv", "venv"],
            &["venv/bin/python", "-m", "pip", "install", "--quiet", "--no-deps", "-r", "requirements.txt"],
        ],
    );
    [directory.join("venv/bin/python"), directory.join("drive.py")]
}

fn typescript() -> [PathBuf; 2] {
    let [node, directory] = installed::node();
    [node, directory.join("drive.mjs")]
}
