//! Building images from Dockerfiles.

mod buildah;
mod cache;
mod context;
mod faults;
mod network;
mod reference;
mod refusals;
mod tree;

use std::process::Command;

use sandboxd_tests::{Finished, Mode, World, finish};
use serde_json::{Value, json};

/// With the image `small`.
fn world(mode: Mode) -> World {
    let world = World::with_range(mode);
    world.import_small_image("small", "", &[]);
    world
}

/// `sbx image build -t built FLAGS .` in the workspace, with this Dockerfile.
fn command(world: &World, flags: &[&str], dockerfile: &str) -> Command {
    world.write("workspace/Dockerfile", dockerfile);
    let mut command = world.sbx(&["image", "build", "-t", "built", "."]);
    command.args(flags);
    command
}

fn build(world: &World, flags: &[&str], dockerfile: &str) -> Finished {
    finish(&mut command(world, flags, dockerfile))
}

/// The parameters of such a build.
fn request(world: &World, dockerfile: &str) -> Value {
    json!({ "context": world.workspace, "name": "built", "dockerfile_text": dockerfile, "progress": true })
}

fn describe(world: &World, name: &str) -> Value {
    world.connect().call("list_images", json!({ "name": name }))["images"][0].take()
}
