//! Seeded random operations in a copy-on-write sandbox and on a plain copy, which must end up equal.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use sandboxd_protocol::Encoding;
use sandboxd_tests::{Mode, PATIENCE, Wire, World, in_every_mode};
use serde_json::json;

use crate::support::*;

in_every_mode!(apply_and_the_patch_both_give_the_plain_copy);

const NAMES: &[&[u8]] = &[b"a", b"a.b", b"c d", b"e\n\"\x1b", b"\xff\xc3\xa9"];

/// The indices choose among what is there when its turn comes.
#[derive(Debug, Clone)]
struct Operation {
    action: Action,
    old: Index,
    directory: Index,
    name: &'static [u8],
    content: Vec<u8>,
}

#[derive(Debug, Clone, Copy)]
enum Action {
    Create,
    MakeDirectory,
    Link,
    Append,
    WriteFile,
    Chmod(u32),
    Move,
    Remove,
    ReplaceWithFile,
    ReplaceWithDirectory,
}

fn operation(actions: &'static [Action]) -> impl Strategy<Value = Operation> {
    let lines = vec(select(&["a\n", "b\n", "c\r\n", "\n", "-- é\n", "end"][..]), 0..20);
    let content = prop_oneof![3 => lines.prop_map(|lines| lines.concat().into_bytes()), 1 => vec(any::<u8>(), 0..100)];
    (select(actions), any::<[Index; 2]>(), select(NAMES), content)
        .prop_map(|(action, [old, directory], name, content)| Operation { action, old, directory, name, content })
}

fn apply_and_the_patch_both_give_the_plain_copy(mode: Mode) {
    use Action::*;
    const BUILD: &[Action] = &[Create, Create, Create, MakeDirectory, MakeDirectory, Link];
    const CHANGE: &[Action] = &[
        Create,
        MakeDirectory,
        Link,
        Append,
        WriteFile,
        Chmod(0o700),
        Chmod(0o755),
        Move,
        Move,
        Move,
        Remove,
        ReplaceWithFile,
        ReplaceWithDirectory,
    ];
    let world = World::new(mode);
    let cases = std::env::var("SANDBOXD_TEST_SEEDS").map_or(8, |count| count.parse().unwrap());
    let rng_seed = RngSeed::Fixed(mode as u64);
    let config = Config { cases, rng_seed, max_shrink_iters: 50, failure_persistence: None, ..Config::default() };
    let result = TestRunner::new(config).run(&(vec(operation(BUILD), 0..40), vec(operation(CHANGE), 1..30)), |case| {
        check(&world, &case.0, &case.1);
        Ok(())
    });
    result.unwrap();
}

fn check(world: &World, build: &[Operation], change: &[Operation]) {
    let [plain, patched] = ["plain", "patched"].map(|name| world.top.join(name));
    for left in [&plain, &patched].into_iter().filter(|left| left.exists()) {
        fs::remove_dir_all(left).unwrap();
    }
    fs::create_dir(&plain).unwrap();
    build.iter().for_each(|operation| drop(perform(operation, &plain)));
    world.on_host(
        "rm -rf ./*; cp -a ../plain/. .; cp -a . ../patched; find ../patched -mindepth 1 -type d -empty -delete",
    );
    let before = snapshot(&world.workspace);

    let (mut wire, id) = world.sandbox(json!({ "filesystem": { "copy_on_write": true } }));
    for operation in change {
        if let Ok((old, fresh)) = perform(operation, &plain) {
            repeat(operation, &mut wire, &old, &fresh);
        }
    }
    assert_eq!(snapshot(&world.workspace), before);
    world.on_host(&format!("cd ../patched; sbx diff {id} >../patch; test ! -s ../patch || git apply ../patch"));
    assert_eq!(as_git_sees(&patched), as_git_sees(&plain));
    assert_eq!(wire.call("apply_changes", json!({}))["remaining"], 0);
    assert_eq!(snapshot(&world.workspace), snapshot(&plain));
    wire.call("destroy_sandbox", json!({ "sandbox_id": id }));
}

/// Does it to a plain tree, and returns the two paths that it chose. It fails if it makes no sense there.
fn perform(operation: &Operation, top: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let files = snapshot(top);
    let of_type = |wanted: fn(u32) -> bool| {
        files.iter().filter(move |(_, (mode, _))| wanted(mode & libc::S_IFMT)).map(|(path, _)| path.clone())
    };
    let directories: Vec<_> = of_type(|kind| kind == libc::S_IFDIR).chain([PathBuf::new()]).collect();
    let fresh = operation.directory.get(&directories).join(OsStr::from_bytes(operation.name));
    let candidates: Vec<_> = match operation.action {
        Action::Create | Action::MakeDirectory | Action::Link => vec![fresh.clone()],
        Action::Append | Action::WriteFile => of_type(|kind| kind == libc::S_IFREG).collect(),
        Action::Chmod(_) => of_type(|kind| kind != libc::S_IFLNK).collect(),
        _ => of_type(|_| true).collect(),
    };
    if candidates.is_empty() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let old = operation.old.get(&candidates).clone();
    let (from, to, content) = (top.join(&old), top.join(&fresh), &operation.content);
    let remove = || if directories.contains(&old) { fs::remove_dir_all(&from) } else { fs::remove_file(&from) };
    match operation.action {
        Action::Create => fs::File::create_new(to)?.write_all(content),
        Action::MakeDirectory => fs::create_dir(to),
        Action::Link => symlink("../nowhere", to),
        Action::Append => fs::File::options().append(true).open(&from)?.write_all(content),
        Action::WriteFile => fs::write(&from, content),
        Action::Chmod(mode) => fs::set_permissions(&from, fs::Permissions::from_mode(mode)),
        Action::Move if old == fresh => Err(io::ErrorKind::InvalidInput.into()),
        Action::Move => fs::rename(&from, to),
        Action::Remove => remove(),
        Action::ReplaceWithFile => remove().and_then(|()| fs::write(&from, content)),
        Action::ReplaceWithDirectory => {
            remove().and_then(|()| fs::create_dir(&from)).and_then(|()| fs::write(from.join("a"), content))
        }
    }?;
    Ok((old, fresh))
}

/// Does the same in the sandbox, with the tools that a person would use.
fn repeat(operation: &Operation, wire: &mut Wire, old: &Path, fresh: &Path) {
    let [old, fresh] = [old, fresh].map(|path| Encoding::Base64.encode(path.as_os_str().as_bytes()));
    let content = Encoding::Base64.encode(&operation.content);
    let script = match operation.action {
        Action::WriteFile => {
            let params = json!({ "path": old, "path_encoding": "base64", "content": content, "encoding": "base64" });
            return drop(wire.call("write_file", params));
        }
        Action::Create => r#"cat >"$1""#,
        Action::MakeDirectory => r#"mkdir "$1""#,
        Action::Link => r#"ln -s ../nowhere "$1""#,
        Action::Append => r#"cat >>"$0""#,
        Action::Chmod(mode) => &format!(r#"chmod {mode:o} "$0""#),
        Action::Move => r#"mv -T "$0" "$1""#,
        Action::Remove => r#"rm -r "$0""#,
        Action::ReplaceWithFile => r#"rm -r "$0"; cat >"$0""#,
        Action::ReplaceWithDirectory => r#"rm -r "$0"; mkdir "$0"; cat >"$0/a""#,
    };
    let [flags, script] = ["-ec", script].map(|word| Encoding::Base64.encode(word.as_bytes()));
    let params = json!({
        "command": "sh", "args": [flags, script, old, fresh], "args_encoding": "base64",
        "stdin": content, "encoding": "base64", "timeout_secs": PATIENCE.as_secs(),
    });
    let ran = wire.call("run_command", params);
    assert_eq!(ran["exit_code"], 0, "{ran:#}");
}

/// Git keeps no directories, and of a mode only the execute bit.
fn as_git_sees(top: &Path) -> Snapshot {
    let files = snapshot(top).into_iter().filter(|(_, (mode, _))| mode & libc::S_IFMT != libc::S_IFDIR);
    files.map(|(path, (mode, content))| (path, (mode & (libc::S_IFMT | 0o100), content))).collect()
}
