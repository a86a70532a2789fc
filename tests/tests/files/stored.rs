//! What an earlier release stored must keep opening. Never edit a sample in `stored`: add one for a new format.

use std::fs;
use std::path::Path;
use std::process::Command;

use sandboxd_tests::{Mode, World, finish, in_every_mode};

use crate::support::*;

in_every_mode!(the_first_format_opens_and_a_later_one_is_left_alone);

fn the_first_format_opens_and_a_later_one_is_left_alone(mode: Mode) {
    let mut world = World::new(mode);
    world.on_host("echo old | tee clash edited gone token; mkdir .sandboxd-apply-0123456789ab-1");
    // A first copy-on-write run makes the store.
    world.run(&["--cow"], "true").success();
    world.daemon.stop();
    let state = world.top.join("daemon/state");
    let store = state.join(snapshot(&state).keys().find(|path| path.ends_with("changes")).unwrap());
    let (sample, later) = (store.join("0123456789ab"), store.join("ba9876543210"));
    for (path, content) in V1 {
        let content = content.replace("WORKSPACE", world.workspace.to_str().unwrap());
        write(&sample.join(path), &content);
        write(&later.join(path), &content.replace(r#""version":1"#, r#""version":2"#));
    }
    // Git can hold neither an empty directory nor the device that stands for a deletion.
    let script = r#"mkdir work; mknod upper/gone c 0 0; chown -R --reference=.. .."#;
    finish(Command::new("sh").args(["-ec", script]).current_dir(&sample)).success();
    let untouched = snapshot(&later);

    world.restart();
    assert_eq!(status(&world, "sample"), "!M clash M edited D gone *A guarded !A lost A src/added");
    let script = "echo $GREETING $(cat edited src/added token)";
    assert_eq!(sbx(&world, &["exec", "sample", "--", "sh", "-c", script]), "hello new new");
    sbx(&world, &["apply", "--force", "--overwrite", "sample"]);
    let expected = "clash:new edited:new guarded:new lost:new src/added:new token:old";
    assert_eq!(world.on_host("test ! -e .sandboxd-apply-*; echo $(grep -r . | sort)"), expected);
    assert_eq!(snapshot(&later), untouched);
    assert!(world.daemon.log().contains("has format 2"), "{}", world.daemon.log());
}

macro_rules! sample {
    ($version:literal: $($path:literal),*) => {
        &[$(($path, include_str!(concat!("stored/", $version, "/", $path)))),*]
    };
}

/// A sandbox that was killed at the start of an apply.
const V1: &[(&str, &str)] = sample!("v1": "sandbox.json", "baseline.json", "journal.json",
    "upper/clash", "upper/edited", "upper/guarded", "upper/lost", "upper/src/added");

fn write(path: &Path, content: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}
