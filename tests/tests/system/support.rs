//! What these tests share.

use std::path::PathBuf;
use std::process::Command;

use sandboxd_tests::{Finished, Mode, World, finish};

/// One that has the image `small`.
pub fn world(mode: Mode) -> World {
    let world = World::with_range(mode);
    world.import_small_image("small", "", &[]);
    world
}

#[track_caller]
pub fn sbx(world: &World, args: &[&str]) -> String {
    finish(&mut world.sbx(args)).success()
}

pub fn exec(world: &World, sandbox: &str, script: &str) -> Finished {
    finish(&mut world.sbx(&["exec", sandbox, "--", "sh", "-c", script]))
}

/// Runs a script as the host's root, in [`World::top`].
#[track_caller]
pub fn as_root(world: &World, script: &str) -> String {
    finish(Command::new("sh").args(["-ec", script]).current_dir(&world.top)).success()
}

/// The directory of the caller's systems.
pub fn systems(world: &World) -> PathBuf {
    world.top.join(format!("daemon/state/users/{}/systems", world.mode.uid()))
}

#[track_caller]
pub fn assert_fails(finished: &Finished, words: &str) {
    assert!(finished.code != Some(0) && finished.stderr.contains(words), "no failure with {words:?}: {finished:#?}");
}
