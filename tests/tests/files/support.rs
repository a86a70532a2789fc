//! What these tests share: trees to compare, and short ways to call `sbx`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandboxd_tests::{Wire, World, finish};
use serde_json::{Value, json};

pub const GIT: &str = "git -c user.name=n -c user.email=n@example.test -c maintenance.auto=false";

/// Each path beneath a directory, with its type and mode, and its content or target.
pub type Snapshot = BTreeMap<PathBuf, (u32, Vec<u8>)>;

pub fn snapshot(top: &Path) -> Snapshot {
    let (mut found, mut ahead) = (Snapshot::new(), vec![top.to_owned()]);
    while let Some(directory) = ahead.pop() {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            let stat = path.symlink_metadata().unwrap();
            let content = match stat.file_type() {
                kind if kind.is_file() => fs::read(&path).unwrap(),
                kind if kind.is_symlink() => path.read_link().unwrap().into_os_string().into_vec(),
                _ => Vec::new(),
            };
            found.insert(path.strip_prefix(top).unwrap().to_owned(), (stat.mode(), content));
            ahead.extend(stat.is_dir().then_some(path));
        }
    }
    found
}

/// The spec of a copy-on-write sandbox named `box`.
pub fn cow() -> Value {
    json!({ "name": "box", "filesystem": { "copy_on_write": true } })
}

/// The output of an `sbx` that must succeed.
#[track_caller]
pub fn sbx(world: &World, args: &[&str]) -> String {
    finish(&mut world.sbx(args)).success()
}

/// Runs an `sbx` that must fail, and say this.
#[track_caller]
pub fn sbx_fails(world: &World, args: &[&str], saying: &str) {
    let finished = finish(&mut world.sbx(args));
    assert!(finished.code == Some(125) && finished.stderr.contains(saying), "{args:?}: {finished:#?}");
}

/// The output, trimmed, of a script that must succeed in the connection's sandbox.
#[track_caller]
pub fn inside(wire: &mut Wire, script: &str) -> String {
    let ran = wire.run(&format!("set -e; {script}"));
    assert_eq!(ran["exit_code"], 0, "{ran:#}");
    ran["stdout"].as_str().unwrap().trim().to_owned()
}

/// The errno of a call that must fail.
#[track_caller]
pub fn errno(wire: &mut Wire, method: &str, params: Value) -> String {
    let error = wire.refusal(method, params);
    error.errno.unwrap_or(error.message)
}

/// A sandbox's changes, like `A new !M clash *A .envrc`: `!` marks a conflict and `*` what is sensitive.
#[track_caller]
pub fn status(world: &World, sandbox: &str) -> String {
    let show = |change: &Value| {
        let mark = |key: &str, sign| if change[key] == true { sign } else { "" };
        let kind = change["kind"].as_str().unwrap()[..1].to_uppercase();
        format!("{}{}{kind} {}", mark("conflict", "!"), mark("sensitive", "*"), change["path"].as_str().unwrap())
    };
    let listed = world.connect().call("list_changes", json!({ "sandbox_id": sandbox }));
    listed["changes"].as_array().unwrap().iter().map(show).collect::<Vec<_>>().join(" ")
}

pub fn sandboxes(world: &World) -> Vec<Value> {
    world.connect().call("list_sandboxes", json!({}))["sandboxes"].as_array().unwrap().clone()
}

/// The host's ids of the daemon's workers and launchers.
pub fn daemon_children(world: &World) -> Vec<u32> {
    let parent = format!("\nPPid:\t{}\n", world.daemon.id());
    let is_child = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|it| it.contains(&parent));
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(is_child).collect()
}
