//! Pulling: from a real registry, and from a scripted one that misbehaves. Every server is the test's own, on loopback.

mod auth;
mod faults;
pub mod image;
mod logins;
mod missing;
mod real;
mod routes;
pub mod server;

use std::fmt::Debug;

use sandboxd_protocol::{Error, ErrorKind};
use sandboxd_tests::{World, finish};
use serde_json::{Value, json};

const PASSWORD: &str = "dummy-password";
/// `ada` with that password.
const BASIC: &str = "YWRhOmR1bW15LXBhc3N3b3Jk";

fn login() -> Value {
    json!({ "username": "ada", "password": PASSWORD })
}

/// `pull_image`, with `keys` added to its parameters.
fn pull(world: &World, name: &str, mut keys: Value) -> Result<Value, Error> {
    keys["name"] = json!(name);
    world.connect().try_call("pull_image", keys).map_err(|error| match error {
        sandboxd_client::Error::Refused(error) => error,
        other => panic!("{other}"),
    })
}

#[track_caller]
fn refused(result: Result<Value, Error>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind, kind, "{error}");
    contains(&error.message, words);
    error
}

#[track_caller]
fn contains(whole: impl AsRef<str> + Debug, words: &[&str]) {
    for word in words {
        assert!(whole.as_ref().contains(word), "no {word:?} in {whole:?}");
    }
}

/// The images that are listed, and what is in the store's directories.
fn store(world: &World) -> (Value, Vec<String>) {
    let mut find = std::process::Command::new("find");
    find.arg(world.top.join("daemon/state")).args(["-path", "*/images/*/*", "-prune", "-print"]);
    let mut paths = Vec::from_iter(finish(&mut find).stdout.lines().map(str::to_owned));
    paths.sort();
    (world.connect().call("list_images", json!({})), paths)
}

/// Fails if `secret` is in the daemon's log or its state directory.
#[track_caller]
fn check_not_kept(world: &World, secret: &str) {
    let found =
        finish(std::process::Command::new("grep").args(["-rlF", "-D", "skip", secret]).arg(world.top.join("daemon")));
    assert_eq!(found.stdout, "");
}
