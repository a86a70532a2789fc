//! What these tests share.

use std::fs;
use std::path::PathBuf;

use sandboxd_tests::{Finished, Mode, World, finish};

/// One that has the image `small`.
pub fn world(mode: Mode) -> World {
    let world = World::with_range(mode);
    world.import_small_image("small", "", &[]);
    world
}

/// `words` are split at spaces.
pub fn try_sbx(world: &World, words: &str) -> Finished {
    finish(&mut world.sbx(&Vec::from_iter(words.split_whitespace())))
}

#[track_caller]
pub fn sbx(world: &World, words: &str) -> String {
    try_sbx(world, words).success()
}

#[track_caller]
pub fn refuses(world: &World, words: &str, cause: &str) {
    let finished = try_sbx(world, words);
    assert!(finished.code == Some(125) && finished.stderr.contains(cause), "no refusal with {cause:?}: {finished:#?}");
}

/// The script's output, on one line.
#[track_caller]
pub fn exec(world: &World, sandbox: &str, script: &str) -> String {
    let output = finish(&mut world.sbx(&["exec", sandbox, "--", "sh", "-ec", script])).success();
    Vec::from_iter(output.split_whitespace()).join(" ")
}

/// With this a sandbox is not idle, so its changes are copied.
pub const KEEP_BUSY: &str = "sleep 1000 >/dev/null 2>&1 &";

pub fn store(world: &World) -> PathBuf {
    world.top.join(format!("daemon/state/users/{}/snapshots", world.mode.uid()))
}

pub fn count_layers(world: &World) -> usize {
    fs::read_dir(store(world).join("layers")).unwrap().count()
}

/// The file of the snapshot with this name.
pub fn record(world: &World, name: &str) -> PathBuf {
    let mut all = fs::read_dir(store(world).join("records")).unwrap().map(|entry| entry.unwrap().path());
    all.find(|path| path.extension().is_some_and(|it| it == name)).unwrap()
}
