//! The official Python and TypeScript clients, with each handshake. They are installed on first use, at pinned
//! versions, under the build directory.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use sandboxd_tests::{Mode, World, built_programs, finish};
use serde_json::{Value, json};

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
    let seen: Value =
        serde_json::from_str(&finish(world.command(program).arg(script).arg(handshake)).success()).unwrap();
    assert_eq!(seen["version"], version);
    let tools = "run_command wait_for_process read_process_output kill_process list_processes process_stats \
        open_shell shell_exec shell_write shell_keys shell_read shell_expect shell_expect_cases shell_wait shell_batch \
        shell_signal shell_screen shell_close read_file write_file list_dir stat_path make_dir remove_path fetch_url";
    assert_eq!(seen["tools"], json!(tools.split_whitespace().collect::<Vec<_>>()));
    assert_eq!(seen["command"]["stdout"], "hello\n", "{seen}");
    assert_eq!(seen["prompt"]["captures"], json!(["Hello, Ada!", "Ada"]), "{seen}");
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
    let files = ["drive.mjs", "package.json", "package-lock.json"];
    let directory = install(&files, &[&["npm", "ci", "--ignore-scripts", "--no-audit"]]);
    let node = finish(Command::new("node").args(["--print", "process.execPath"])).success();
    [node.into(), directory.join("drive.mjs")]
}

/// A directory with these files of `clients/`, in which the commands have succeeded once.
fn install(files: &[&str], commands: &[&[&str]]) -> PathBuf {
    let read = |name| fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mcp/clients").join(name)).unwrap();
    let contents: Vec<_> = files.iter().map(read).collect();
    let mut hasher = DefaultHasher::new();
    (&contents, commands).hash(&mut hasher);
    let directory = built_programs().with_file_name("mcp-clients").join(format!("{:016x}", hasher.finish()));
    fs::create_dir_all(&directory).unwrap();
    let lock = File::create(directory.join("lock")).unwrap();
    lock.lock().unwrap();
    if !directory.join("installed").exists() {
        files.iter().zip(contents).for_each(|(name, content)| fs::write(directory.join(name), content).unwrap());
        commands
            .iter()
            .for_each(|words| drop(finish(Command::new("env").args(*words).current_dir(&directory)).success()));
        File::create(directory.join("installed")).unwrap();
    }
    directory
}
