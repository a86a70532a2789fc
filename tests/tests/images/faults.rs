//! An import that is cut off leaves the store as it was, and two of one image do the work once.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process::{Pid, Signal};
use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Finished, Mode, USER, Wire, World, eventually, in_every_mode, with_small_disk};
use serde_json::json;
use tar::EntryType;

use crate::handmade::{Layout, Tar, config, digest};
use crate::stored::{as_root, contains, entries, import, names, refused_import, snapshot};

in_every_mode!(a_kill_or_a_cancel_leaves_nothing, a_full_disk_leaves_nothing);

/// An image whose top layer has `length` bytes, nearly all of them a hole after its tar.
fn slow_image(world: &World, length: u64, hash: impl Fn(&Path) -> String) -> PathBuf {
    // Only a helper can delete what is in this.
    let owned =
        Tar::new().entry(EntryType::Directory, "owned", b"", |header| header.set_uid(33)).file("owned/file", "");
    let (layout, base) = (Layout::new(world, "slow"), owned.end());
    let top = world.write("slow/top", Tar::new().file("started", "").end());
    fs::File::options().write(true).open(&top).unwrap().set_len(length).unwrap();
    let (blobs, mut config) = ([layout.layer(&base), json!({ "digest": hash(&top), "size": length })], config(&[base]));
    fs::rename(top, layout.blob_path(&blobs[1])).unwrap();
    config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(blobs[1]["digest"].clone());
    layout.finish(&[layout.manifest(&config, &blobs)])
}

/// Returns once a helper is at the top layer.
fn start_import(world: &World, path: &Path) -> (Wire, u64) {
    let mut wire = world.connect();
    let id = wire.0.send("import_image", &json!({ "path": path, "name": "slow" })).unwrap();
    let has_started = |layer: &Path| layer.join("upper/started").exists();
    eventually("the top layer is begun", || {
        let staged = entries(world, "staging").into_iter().flat_map(fs::read_dir).flatten().flatten();
        staged.map(|entry| entry.path()).chain(entries(world, "layers")).any(|layer| has_started(&layer))
    });
    (wire, id)
}

/// The daemon's children with this name, each with its status.
fn children(world: &World, name: &str) -> Vec<(i32, String)> {
    let fields = [format!("Name:\t{name}\n"), format!("PPid:\t{}\n", world.daemon.id())];
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let all = pids.filter_map(|pid| Some((pid, fs::read_to_string(format!("/proc/{pid}/status")).ok()?)));
    all.filter(|(_, status)| fields.iter().all(|field| status.contains(field))).collect()
}

pub fn signal(world: &World, name: &str, signal: Signal) {
    for (pid, _) in children(world, name) {
        // A helper may have ended by itself.
        let _ = rustix::process::kill_process(Pid::from_raw(pid).unwrap(), signal);
    }
}

/// It has `CHOWN`, `DAC_OVERRIDE`, `FOWNER` and `FSETID` in its own namespace, and sees only the image.
fn check_helper_is_confined(world: &World) {
    let (pid, status) = children(world, "sbx-store").remove(0);
    for field in ["Seccomp:\t2", "NoNewPrivs:\t1", "CapPrm:\t000000000000001b"] {
        contains(&status, field);
    }
    assert!(!status.contains("Uid:\t0\t"), "{status}");
    assert_eq!(as_root(world, &format!("ls /proc/{pid}/root/")), "owned\nstarted");
    assert_eq!(
        as_root(
            world,
            &format!("find -L /proc/{pid}/fd -mindepth 1 -maxdepth 1 -type d ! -samefile /proc/{pid}/root/ || true")
        ),
        ""
    );
}

fn a_kill_or_a_cancel_leaves_nothing(mode: Mode) {
    let mut world = World::with_range(mode);
    import(&world, Layout::of(&world, "good", &[Tar::new().file("good", "").end()]), "good");
    let (before, endless) = (snapshot(&world), slow_image(&world, 100 << 30, |_| digest(b"never reached")));
    let is_swept = |world: &World| {
        assert_eq!(names(world), ["good:latest"]);
        eventually("the leftovers are gone", || entries(world, "staging").is_empty());
        assert_eq!(snapshot(world), before);
    };

    let (mut wire, id) = start_import(&world, &endless);
    check_helper_is_confined(&world);
    signal(&world, "sbx-store", Signal::KILL);
    contains(wire.0.answer(id).unwrap_err(), "has died");
    assert_eq!(snapshot(&world), before);

    let (mut wire, id) = start_import(&world, &endless);
    assert_eq!(wire.call("cancel", json!({ "id": id }))["cancelled"], true);
    is_swept(&world);

    let late = wire.refusal("import_image", json!({ "path": endless, "name": "slow", "timeout_secs": 0.2 }));
    assert_eq!(late.kind, ErrorKind::LimitExceeded, "{late}");
    is_swept(&world);

    let (mut wire, id) = start_import(&world, &endless);
    signal(&world, "sandboxd-worker", Signal::KILL);
    wire.0.answer(id).unwrap_err();
    is_swept(&world);

    let (mut wire, id) = start_import(&world, &endless);
    rustix::process::kill_process(Pid::from_raw(world.daemon.id().cast_signed()).unwrap(), Signal::KILL).unwrap();
    wire.0.answer(id).unwrap_err();
    world.restart();
    is_swept(&world);
}

fn a_full_disk_leaves_nothing(mode: Mode) {
    with_small_disk(mode, "daemon/state", |world| {
        let (base, large) = (Tar::new().file("base", "").end(), Tar::new().file("large", vec![1; 1 << 20]).end());
        import(world, Layout::of(world, "good", &[Tar::new().file("good", "good").end()]), "good");
        let before = snapshot(world);
        for path in [world.write("large.tar", &large), Layout::of(world, "oci", &[base, large])] {
            contains(refused_import(world, path), "no space left on device; make room");
            assert_eq!(snapshot(world), before);
        }

        as_root(world, "! cat /dev/zero >daemon/state/filler");
        world.connect().call("remove_image", json!({ "name": "good" }));
        assert!(names(world).is_empty() && entries(world, "layers").is_empty() && entries(world, "staging").is_empty());
    });
}

#[test]
fn two_workers_unpack_an_image_once() {
    let world = World::new(Mode::User);
    let path = slow_image(&world, 128 << 20, |path| digest(&fs::read(path).unwrap()));
    // This copy lacks the layers, so it can only be imported by waiting for the other.
    as_root(&world, "cp -a slow hollow; grep -LZ -e schemaVersion -e diff_ids hollow/blobs/sha256/* | xargs -0 rm");
    let (mut first, id) = start_import(&world, &path);
    signal(&world, "sbx-store", Signal::STOP);

    // Other groups get another worker.
    let mut second = world.command("setpriv");
    second.uid(0).args([format!("--reuid={USER}"), format!("--regid={USER}"), "--groups=61002".to_owned()]);
    second.args(["sbx", "image", "import", "../hollow", "second"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut second = second.spawn().unwrap();
    eventually("the second has begun", || {
        entries(&world, "staging").len() == 2 || second.try_wait().unwrap().is_some()
    });
    signal(&world, "sbx-store", Signal::CONT);

    first.0.answer(id).unwrap();
    Finished::from(second.wait_with_output().unwrap()).success();
    assert_eq!(names(&world), ["slow:latest", "second:latest"]);
}

#[test]
fn many_imports_at_once_wait_their_turn() {
    let world = World::new(Mode::User);
    let (mut wire, base) = (world.connect(), Tar::new().file("base", "").end());
    let paths = (0..12).map(|number| {
        Layout::of(&world, &format!("oci{number}"), &[base.clone(), Tar::new().file("top", number.to_string()).end()])
    });
    let send = |(number, path)| wire.0.send("import_image", &json!({ "path": path, "name": format!("i{number}") }));
    let ids = Vec::from_iter(Vec::from_iter(paths).into_iter().enumerate().map(send));
    ids.into_iter().for_each(|id| drop(wire.0.answer(id.unwrap()).unwrap()));
    assert_eq!((names(&world).len(), entries(&world, "layers").len()), (12, 13));
}
