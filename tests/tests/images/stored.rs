//! Short forms for importing an image, and for looking at what is stored.

use std::path::{Path, PathBuf};
use std::process::Command;

use sandboxd_protocol::Error;
use sandboxd_tests::{World, finish};
use serde_json::{Value, json};

#[track_caller]
pub fn import(world: &World, path: impl AsRef<Path>, name: &str) -> Value {
    world.connect().call("import_image", json!({ "path": world.top.join(path), "name": name }))
}

#[track_caller]
pub fn refused_import(world: &World, path: impl AsRef<Path>) -> Error {
    world.connect().refusal("import_image", json!({ "path": world.top.join(path), "name": "refused" }))
}

pub fn names(world: &World) -> Vec<String> {
    let listed = world.connect().call("list_images", json!({}));
    listed["images"].as_array().unwrap().iter().map(|image| image["name"].as_str().unwrap().to_owned()).collect()
}

pub fn store_dir(world: &World) -> PathBuf {
    world.top.join(format!("daemon/state/users/{}/images", world.mode.uid()))
}

/// The entries of one of the store's directories.
pub fn entries(world: &World, dir: &str) -> Vec<PathBuf> {
    store_dir(world).join(dir).read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

/// Every path in the store, and the index.
pub fn snapshot(world: &World) -> String {
    as_root(world, &format!("cd {}; find . | sort; cat index.json", store_dir(world).display()))
}

/// Runs a script in [`World::top`]. It must succeed.
#[track_caller]
pub fn as_root(world: &World, script: &str) -> String {
    finish(Command::new("bash").args(["-ec", script]).current_dir(&world.top)).success()
}

/// Runs a script in a sandbox of an image that has busybox.
#[track_caller]
pub fn run_in(world: &World, image: &str, script: &str) -> String {
    finish(&mut world.sbx(&["run", "--image", image, "--", "/bin/busybox", "sh", "-ec", script])).success()
}

#[track_caller]
pub fn contains(whole: impl ToString, part: &str) {
    assert!(whole.to_string().contains(part), "`{part}` is not in: {}", whole.to_string());
}
