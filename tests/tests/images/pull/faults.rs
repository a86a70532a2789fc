//! Registries that fail, lie or stall, and pulls that meet, or that end early.

use std::fs;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Pid, Signal};
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::connection::Event;
use sandboxd_tests::{Mode, PATIENCE, Wire, World, eventually, in_every_mode, with_small_disk};
use serde_json::json;

use super::image::{self, Image};
use super::server::{Reply, Server};
use super::{contains, pull, refused, store};
use crate::handmade::{ARCHITECTURE, digest};

in_every_mode!(a_pull_that_ends_early_leaves_the_store_as_it_was);

/// Its second layer never comes whole.
fn stalling(image: &Image) -> Server {
    Server::with(image, |request, image| {
        request.is_for(&image.layers[1]).then(|| Reply::from(request, image).stall_after(1000))
    })
}

/// Starts a pull from such a server, and returns its request's id once the first layer is unpacked.
fn pull_until_stalled(wire: &mut Wire, registry: &Server, image: &Image) -> u64 {
    wire.call("subscribe", json!({}));
    let id = wire.0.send("pull_image", &json!({ "name": registry.name() })).unwrap();
    let size = image.blobs[&image.layers[0]].len() as u64;
    loop {
        if let Event::ImageProgress(progress) = wire.0.next_event().unwrap()
            && (progress.unpacked_layers, progress.downloaded_bytes) == (1, size + 1000)
        {
            assert_eq!((progress.name, progress.total_layers, progress.total_bytes), (registry.name(), 2, 2 * size));
            return id;
        }
    }
}

/// The daemon's child with this name.
fn child(world: &World, name: &str) -> Option<i32> {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", world.daemon.id())).unwrap();
    let is_it = |pid: &&str| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.trim() == name);
    children.split_whitespace().find(is_it)?.parse().ok()
}

fn a_pull_that_ends_early_leaves_the_store_as_it_was(mode: Mode) {
    let (world, image) = (World::with_range(mode), Image::of(&["a", "b"]));
    pull(&world, &Server::of(&Image::of(&["c"])).name(), json!({})).unwrap();
    let (before, registry) = (store(&world), stalling(&image));
    for victim in [None, Some("sbx-registry"), Some("sandboxd-worker")] {
        let mut wire = world.connect();
        let id = pull_until_stalled(&mut wire, &registry, &image);
        check_confinement(child(&world, "sbx-registry").unwrap());
        match victim.map(|name| Pid::from_raw(child(&world, name).unwrap()).unwrap()) {
            Some(pid) => rustix::process::kill_process(pid, Signal::KILL).unwrap(),
            None => _ = wire.call("cancel", json!({ "id": id })),
        }
        wire.0.answer(id).unwrap_err();
        eventually("the helper is gone", || child(&world, "sbx-registry").is_none());
        eventually("the store is as it was", || store(&world) == before);
    }
}

fn check_confinement(helper: i32) {
    let status = fs::read_to_string(format!("/proc/{helper}/status")).unwrap();
    contains(&status, &["Seccomp:\t2", "NoNewPrivs:\t1", "CapPrm:\t0000000000000000", "CapBnd:\t0000000000000000"]);
    assert!(!status.contains("Uid:\t0\t"), "{status}");
    assert_eq!(fs::read_dir(format!("/proc/{helper}/root")).unwrap().count(), 0);
    assert!(fs::read_dir(format!("/proc/{helper}/fd")).unwrap().all(|fd| !fd.unwrap().path().is_dir()));
}

#[test]
fn a_restricted_connection_neither_pulls_nor_hears_of_pulls() {
    let (world, registry) = (World::new(Mode::User), Server::of(&Image::of(&["a"])));
    let (mut wire, sandbox_id) = world.sandbox(json!({}));
    wire.call("use_sandbox", json!({ "sandbox_id": sandbox_id, "restrict": true }));
    wire.call("subscribe", json!({}));
    assert_eq!(wire.refusal("pull_image", json!({ "name": registry.name() })).kind, ErrorKind::Denied);
    pull(&world, &registry.name(), json!({})).unwrap();
    wire.run("true");
    assert!(matches!(wire.0.next_event().unwrap(), Event::ProcessStarted { .. }));
}

#[test]
fn a_pull_ends_at_its_timeout() {
    let (world, registry) = (World::new(Mode::User), stalling(&Image::of(&["a", "b"])));
    let error =
        refused(pull(&world, &registry.name(), json!({ "timeout_secs": 0.2 })), ErrorKind::Io, &["timeout_secs"]);
    assert!(error.is_errno("ETIMEDOUT"));
}

#[test]
fn a_full_disk_leaves_the_store_as_it_was() {
    with_small_disk(Mode::User, "daemon/state", |world| {
        let (before, registry) = (store(world), Server::of(&Image::runnable()));
        let error = refused(pull(world, &registry.name(), json!({})), ErrorKind::Io, &["no space", "sbx prune"]);
        assert!(error.is_errno("ENOSPC"));
        assert_eq!(store(world), before);
    });
}

#[test]
fn a_cut_download_is_resumed_or_begun_again() {
    let (world, image) = (World::new(Mode::User), Image::of(&["resumes", "restarts"]));
    let registry = Server::with(&image, |request, image| match request.repeat {
        0 => Some(Reply::from(request, image).cut_after(50)),
        _ if request.is_for(&image.layers[1]) => Some(Reply::new(200, image.blobs[&image.layers[1]].clone())),
        _ => None,
    });
    assert_eq!(pull(&world, &registry.name(), json!({})).unwrap()["image_id"], image.id);
    assert_eq!(registry.headers(&image.layers[0], "range"), ["", "bytes=50-"]);
}

#[test]
fn tries_are_bounded() {
    let (world, image) = (World::new(Mode::User), Image::of(&["a", "b"]));
    let registry = Server::with(&image, |request, image| {
        request.is_for(&image.layers[1]).then(|| Reply::from(request, image).cut_after(10))
    });
    let before = store(&world);
    refused(pull(&world, &registry.name(), json!({})), ErrorKind::Io, &["cut short", "5 tries"]);
    assert_eq!((registry.requests(&image.layers[1]).len(), store(&world)), (5, before));
}

#[test]
fn retry_after_is_waited_for_unless_it_is_long() {
    let world = World::new(Mode::User);
    let registry = Server::with(&Image::of(&["a"]), |request, image| match request.repeat {
        _ if request.is_for("/limited/") => Some(Reply::error(429, "too many pulls").header("Retry-After", "3600")),
        0 if request.is_for("/manifests/") => Some(Reply::new(429, "").header("Retry-After", "1")),
        0 if request.is_for(&image.id) => Some(
            Reply::new(503, "")
                .header("Date", "Sun, 06 Nov 1994 08:49:37 GMT")
                .header("Retry-After", "Sun, 06 Nov 1994 08:49:38 GMT"),
        ),
        _ => None,
    });
    let start = Instant::now();
    pull(&world, &registry.name(), json!({})).unwrap();
    assert!(start.elapsed() >= Duration::from_secs(2));
    let result = pull(&world, &format!("{}/limited/app", registry.address), json!({}));
    refused(result, ErrorKind::LimitExceeded, &["rate limit", "too many pulls", "3600 s", "SBX_REGISTRY_MIRRORS"]);
}

#[test]
fn wrong_content_is_refused_and_leaves_the_store_as_it_was() {
    use ErrorKind::{InvalidParams, LimitExceeded, NotFound, Unsupported};
    let (world, image) = (World::new(Mode::User), Image::of(&["a", "b"]));
    let (before, top) = (store(&world), &*image.layers[1]);
    let entry = |architecture: &str, size: usize| {
        let mut entry = image::descriptor("manifest.v1+json", &image.manifest);
        (entry["platform"], entry["size"]) = (json!({ "os": "linux", "architecture": architecture }), json!(size));
        entry
    };
    let index = |entries| json!({ "schemaVersion": 2, "manifests": entries }).to_string().into_bytes();
    let with_size = |pointer: &str| {
        let mut manifest: serde_json::Value = serde_json::from_slice(&image.manifest).unwrap();
        *manifest.pointer_mut(pointer).unwrap() = json!(u64::MAX);
        manifest.to_string().into_bytes()
    };
    let tag = "manifests/1";
    for (target, status, body, kind, words) in [
        (top, 200, vec![1; image.blobs[top].len()], InvalidParams, "its digest is sha256:"),
        (top, 200, vec![1; image.blobs[top].len() + 1], InvalidParams, "more than its"),
        (top, 404, Vec::new(), NotFound, top),
        (&image.id, 200, vec![b' '; image.blobs[&image.id].len()], InvalidParams, "damaged"),
        (tag, 200, b"<html>".into(), InvalidParams, "may be no registry"),
        (tag, 200, b"{]".into(), InvalidParams, "malformed"),
        (tag, 200, vec![b'{'; 9 << 20], LimitExceeded, "larger than"),
        (tag, 200, with_size("/config/size"), LimitExceeded, "larger than"),
        (tag, 200, with_size("/layers/1/size"), LimitExceeded, "larger than"),
        (tag, 200, index(vec![entry("s390x", 1), entry("riscv64", 1)]), Unsupported, "linux/s390x, linux/riscv64"),
        (tag, 200, index(vec![entry(ARCHITECTURE, 1)]), InvalidParams, "its index says 1"),
        (tag, 307, Vec::new(), LimitExceeded, "redirects more than"),
    ] {
        let target = target.to_owned();
        let registry = Server::with(&image, move |request, _| {
            request.is_for(&target).then(|| Reply::new(status, body.clone()).header("Location", &request.target))
        });
        refused(pull(&world, &registry.name(), json!({})), kind, &[words]);
        assert_eq!(store(&world), before, "{words}");
    }
    let registry = Server::of(&image);
    let pinned = format!("{}/app@{}", registry.address, digest(b"another"));
    refused(pull(&world, &pinned, json!({})), InvalidParams, &["damaged"]);
    let foreign = Image::new(vec![image.blobs[top].clone()], "s390x");
    let registry = Server::of(&foreign);
    refused(pull(&world, &registry.name(), json!({})), Unsupported, &["linux/s390x"]);
    assert_eq!((registry.requests(top).len(), store(&world)), (0, before));
}

#[test]
fn an_unreachable_registry_says_so() {
    // The port is this test's, and nothing listens on it.
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let name = format!("{}/app", std::net::TcpListener::from(socket.try_clone().unwrap()).local_addr().unwrap());
    let result = pull(&World::new(Mode::User), &name, json!({}));
    refused(result, ErrorKind::Io, &["cannot be reached", "connection refused", "HTTPS_PROXY"]);
}

#[test]
fn blobs_come_in_parallel_and_each_only_once() {
    let (world, image) = (World::new(Mode::User), Image::of(&["a", "b", "a", "c"]));
    let (asked, changed) = (Mutex::new(0), Condvar::new());
    // No layer comes until all three are asked for.
    let registry = Server::with(&image, move |request, image| {
        if image.layers.iter().any(|layer| request.is_for(layer)) {
            *asked.lock().unwrap() += 1;
            changed.notify_all();
            assert!(
                !changed.wait_timeout_while(asked.lock().unwrap(), PATIENCE, |asked| *asked < 3).unwrap().1.timed_out()
            );
        }
        None
    });
    let mut wire = world.connect();
    // In one write, so that all three are there before the first ends.
    let names = [registry.name(), registry.name(), format!("{}/other", registry.address)];
    let line = |(id, name)| json!({ "id": id, "method": "pull_image", "params": { "name": name } }).to_string() + "\n";
    std::io::Write::write_all(&mut wire.0.stream(), String::from_iter((100..).zip(names).map(line)).as_bytes())
        .unwrap();
    (100..103).for_each(|id| contains(wire.0.answer(id).unwrap().get(), &[&image.id]));
    assert!(image.layers.iter().all(|layer| registry.requests(layer).len() == 1));
    assert_eq!(registry.requests(&format!("team/app/blobs/{}", image.id)).len(), 1);

    let above = Image::of(&["a", "b", "d"]);
    let registry = Server::of(&above);
    pull(&world, &registry.name(), json!({})).unwrap();
    assert_eq!(Vec::from_iter(above.layers.iter().map(|layer| registry.requests(layer).len())), [0, 0, 1]);
}
