//! A kill or a full disk at any step leaves the old state or the new one.

use std::fs;
use std::path::PathBuf;

use rustix::mount::UnmountFlags;
use sandboxd_tests::{Mode, Wire, World, unshare_mounts};
use serde_json::{Value, json};

use crate::support::{KEEP_BUSY, count_layers, sbx};

/// A sandbox with a system and a copy, and its snapshot `old`. Both parts have the same word in them at any time.
fn prepare(world: &World) {
    world.import_small_image("small", "", &[]);
    sbx(world, "create --name box --image small --cow");
    write(&mut world.connect(), "old", "");
    sbx(world, "snapshot box old");
}

fn write(wire: &mut Wire, word: &str, more: &str) {
    let command = format!("rm -f /word-* word-*; echo {word} >/word-{word}; echo {word} >word-{word}; {more}");
    assert_eq!(wire.call("run_command", json!({ "sandbox_id": "box", "command": command }))["exit_code"], 0);
}

/// The word of a sandbox, or of a new one from a snapshot.
#[track_caller]
fn read(wire: &mut Wire, mut place: Value) -> String {
    place["command"] = json!("cat /word-* word-*");
    let ran = wire.call("run_command", place);
    let words = Vec::from_iter(ran["stdout"].as_str().unwrap().lines());
    assert!(words.len() == 2 && words[0] == words[1], "a mix: {ran}");
    words[0].to_owned()
}

/// Each is a method and its parameters, with what the sandbox runs meanwhile.
fn calls() -> [(&'static str, Value, &'static str); 4] {
    [
        ("snapshot_sandbox", json!({ "sandbox_id": "box", "name": "made" }), ""),
        ("snapshot_sandbox", json!({ "sandbox_id": "box", "name": "made" }), KEEP_BUSY),
        ("restore_sandbox", json!({ "sandbox_id": "box", "snapshot_id": "old" }), ""),
        ("fork_sandbox", json!({ "sandbox_id": "box", "name": "made" }), ""),
    ]
}

/// Checks all that there is after one of [`calls`], and removes what that made.
fn check(world: &World, method: &str, is_done: bool) {
    let mut wire = world.connect();
    let word = read(&mut wire, json!({ "sandbox_id": "box" }));
    let allowed: &[&str] = match (method, is_done) {
        ("restore_sandbox", true) => &["old"],
        ("restore_sandbox", false) => &["old", "new"],
        _ => &["new"],
    };
    assert!(allowed.contains(&&*word), "{method} left {word}");
    let (snapshots, sandboxes) = (wire.call("list_snapshots", json!({})), wire.call("list_sandboxes", json!({})));
    let made = [&snapshots["snapshots"], &sandboxes["sandboxes"]].map(|all| all.as_array().unwrap().len() - 1);
    assert!(!is_done || method == "restore_sandbox" || made[0] + made[1] == 1, "{snapshots} {sandboxes}");
    if made[0] > 0 {
        assert_eq!(read(&mut wire, json!({ "sandbox": { "from_snapshot": "made" } })), "new");
        wire.call("remove_snapshot", json!({ "snapshot_id": "made" }));
    }
    if made[1] > 0 {
        assert_eq!(read(&mut wire, json!({ "sandbox_id": "made" })), "new");
        wire.call("destroy_sandbox", json!({ "sandbox_id": "made", "discard": true }));
    }
    wire.call("restore_sandbox", json!({ "sandbox_id": "box", "snapshot_id": "old" }));
    assert_eq!(read(&mut wire, json!({ "sandbox_id": "box" })), "old");
}

fn check_nothing_is_left(world: &World) {
    ["rm --discard box", "snapshots rm old", "prune"].iter().for_each(|words| _ = sbx(world, words));
    assert_eq!(count_layers(world), 0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_kill_at_any_step_leaves_no_mix() {
    use nix::sys::signal::{Signal, kill};
    let world = World::new(Mode::User);
    prepare(&world);
    for (method, params, meanwhile) in calls() {
        for step in 0.. {
            let mut wire = world.connect();
            write(&mut wire, "new", meanwhile);
            let worker = world.on_host(&format!("pgrep -P {} -x sandboxd-worker", world.daemon.id()));
            let (worker, (attached, is_attached)) =
                (nix::unistd::Pid::from_raw(worker.parse().unwrap()), std::sync::mpsc::channel());
            let tracer = std::thread::spawn(move || crate::tracer::kill_at_step(worker, step, &attached));
            is_attached.recv().unwrap();
            let is_done = wire.try_call(method, params.clone()).is_ok();
            let _ = kill(worker, Signal::SIGKILL);
            tracer.join().unwrap();
            check(&world, method, is_done);
            if is_done {
                assert!(step > 3, "{method} had only {step} steps");
                break;
            }
        }
    }
    check_nothing_is_left(&world);
}

/// An ext4 whose free inodes can be used up, so that each new name in turn is the one that fails.
struct Disk(PathBuf);

impl Disk {
    /// Leaves `free` inodes.
    fn fill(&self, free: u64) {
        fs::create_dir(self.0.join("filler")).unwrap();
        let count = rustix::fs::statvfs(&self.0).unwrap().f_ffree.saturating_sub(free);
        (0..count).for_each(|number| _ = fs::File::create(self.0.join(format!("filler/{number}"))));
    }

    fn empty(&self) {
        fs::remove_dir_all(self.0.join("filler")).unwrap();
    }
}

#[test]
fn a_full_disk_at_any_step_leaves_no_mix() {
    unshare_mounts();
    let mut world = World::with(Mode::User, |_, top| {
        let make =
            "truncate -s 64M disk; mkfs.ext4 -q -N 600 disk; mkdir daemon/state; mount -o loop disk daemon/state";
        sandboxd_tests::finish(std::process::Command::new("sh").args(["-ec", make]).current_dir(top)).success();
    });
    prepare(&world);
    let disk = Disk(world.top.join("daemon/state"));
    for (method, params, meanwhile) in calls() {
        for free in 0.. {
            let mut wire = world.connect();
            write(&mut wire, "new", meanwhile);
            wire.call("prune", json!({}));
            disk.fill(free);
            let result = wire.try_call(method, params.clone());
            disk.empty();
            check(&world, method, result.is_ok());
            let Err(error) = result else {
                assert!(free > 0, "{method} needed no room");
                break;
            };
            assert!(error.to_string().contains("make room"), "{method} with {free}: {error}");
        }
    }
    check_nothing_is_left(&world);
    world.daemon.stop();
    rustix::mount::unmount(&disk.0, UnmountFlags::DETACH).unwrap();
}
