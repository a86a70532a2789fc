//! What a release stored opens whole. In each module a `freeze_…` test has the programs write a sample, and the other
//! tests open that sample of every release.

mod archive;
mod changes;
mod histories;
mod images;
mod logs;
mod originals;
mod snapshots;
mod storage;
mod systems;

use std::path::{Path, PathBuf};

use sandboxd_tests::{Mode, Wire, World};
use serde_json::{Value, json};

use crate::frozen;

/// Stands in a sample for the temporary directory that it was written in.
const TOP: &str = "/srv/sample";

/// A world whose daemon has made the caller's state directory, and has stopped.
fn stopped_world(mode: Mode) -> World {
    let mut world = World::new(mode);
    world.connect().call("hello", json!({}));
    world.daemon.stop();
    world
}

/// The caller's state directory, from the top of the world.
fn state(world: &World) -> PathBuf {
    format!("daemon/state/users/{}", world.mode.uid()).into()
}

fn save_sample(world: &World, name: &str, text: &str) {
    frozen::write(name, &text.replace(world.top.to_str().unwrap(), TOP));
}

/// A sample, as if it had been written in this world.
fn load_sample(world: &World, path: &Path) -> String {
    frozen::read(path).replace(TOP, world.top.to_str().unwrap())
}

/// Each frozen file named `sample`. A format that is newer than the first release has its first one in the directory `first`.
fn samples(first: &str, sample: &str) -> Vec<PathBuf> {
    let releases = frozen::releases();
    let first = releases[0].with_file_name(first).join(sample);
    releases.iter().map(|release| release.join(sample)).filter(|path| path.exists()).chain([first]).collect()
}

/// Starts a daemon on each of [`samples`].
fn for_each_sample(first: &str, sample: &str, check: impl Fn(&World)) {
    for path in samples(first, sample) {
        let mut world = stopped_world(Mode::User);
        archive::unpack(&world.top, &load_sample(&world, &path));
        world.restart();
        check(&world);
    }
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

/// Makes a call that needs approval and answers it. Returns the parameters to repeat it with.
fn answered(wire: &mut Wire, method: &str, mut params: Value, decision: &str) -> Value {
    params["approval_id"] = json!(wire.refusal(method, params.clone()).approval_id.unwrap());
    wire.call("resolve_approval", json!({ "approval_id": params["approval_id"], "decision": decision }));
    params
}
