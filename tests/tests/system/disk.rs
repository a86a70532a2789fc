//! `--disk`: a filesystem of that size where the daemon is root, and measuring elsewhere.

use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode, in_privileged_modes};
use serde_json::json;

use crate::support::{as_root, assert_fails, exec, sbx, world};

in_privileged_modes!(a_full_disk_refuses_writes_and_lasts, an_edit_that_does_not_fit_keeps_no_room);
in_every_mode!(a_deep_directory_hides_nothing_from_the_limit, a_copy_and_a_named_home_are_measured);

/// It writes 1 MiB about every 10 ms, up to 2 GiB.
fn fill(file: &str) -> String {
    format!("for i in $(seq 2048); do head -c 1048576 /dev/zero >>{file} || exit; sleep 0.01; done")
}

fn a_full_disk_refuses_writes_and_lasts(mode: Mode) {
    let mut world = world(mode);
    let loops =
        |world: &World| as_root(world, "cat /sys/block/loop*/loop/backing_file 2>/dev/null | grep -c $PWD || true");
    sbx(&world, &["create", "--name", "box", "--image", "small", "--disk", "32M"]);
    let full = exec(&world, "box", "echo kept >/kept; dd if=/dev/zero of=/big bs=1M count=64");
    assert_fails(&full, "No space left on device");
    assert!(full.stderr.contains("`--disk` raises that"), "{full:?}");
    world.restart();
    assert_eq!(exec(&world, "box", "rm /big; head -c 9000000 /dev/zero >/b && cat /kept").success(), "kept");
    assert_eq!(as_root(&world, "stat -c %u:%a:%s daemon/state/users/*/systems/*/files/disk"), "0:600:33554432");

    // The kernel must never mount what the caller could have written.
    sbx(&world, &["stop", "box"]);
    as_root(&world, "cd daemon/state/users/*/systems/*/files; cp disk copy; mv copy disk");
    assert_fails(&exec(&world, "box", "true"), "not one that this daemon made");
    sbx(&world, &["rm", "box"]);
    eventually("the loop device is free", || loops(&world) == "0");
    assert_fails(&world.run_in_image(&["--disk", "1M"], "true"), "not a size from 16M up");
}

fn an_edit_that_does_not_fit_keeps_no_room(mode: Mode) {
    let world = world(mode);
    sbx(&world, &["create", "--name", "box", "--image", "small", "--disk", "16M"]);
    exec(&world, "box", "printf %020d 0 >/f; ln /f /twin").success();
    let edit = json!({ "sandbox_id": "box", "path": "/f", "old": "0", "new": "1".repeat(1 << 20), "all": true });
    assert!(world.connect().refusal("edit_file", edit).is_errno("ENOSPC"));
    assert_eq!(exec(&world, "box", "head -c 4000000 /dev/zero >/more && cat /f").success(), "0".repeat(20));
}

#[test]
fn a_rootless_system_is_measured() {
    let world = world(Mode::Rootless);
    sbx(&world, &["create", "--name", "box", "--image", "small", "--disk", "16M"]);
    let killed = finish(&mut world.sbx(&["exec", "box", "--as", "ann", "--", "sh", "-c", &fill("~/big")]));
    assert_eq!(killed.code, Some(137));
    assert_fails(&killed, "more than its limit of 16M");
    assert_ne!(exec(&world, "box", "echo more >/more").code, Some(0));
    exec(&world, "box", "rm /home/ann/big").success();
    exec(&world, "box", "echo more >/more").success();
}

fn a_copy_and_a_named_home_are_measured(mode: Mode) {
    let world = World::new(mode);
    for (flag, file) in [("--cow", "big"), ("--home=work", "~/big")] {
        let killed = world.run(&[flag, "--disk", "16M"], &fill(file));
        assert_eq!(killed.code, Some(137), "{killed:?}");
        assert_fails(&killed, "more than its limit of 16M");
    }
}

#[test]
fn the_configuration_bounds_a_disk() {
    let world = World::with(Mode::User, |command, top| {
        std::fs::write(top.join("config.toml"), "ceilings.disk = '32M'").unwrap();
        command.arg("--config").arg(top.join("config.toml"));
    });
    world.run(&["--root", "--disk", "32M"], "true").success();
    assert_fails(&world.run(&["--root", "--disk", "33M"], "true"), "a `disk` of at most 32 MiB");
}

fn a_deep_directory_hides_nothing_from_the_limit(mode: Mode) {
    let world = World::new(mode);
    let script = "deep=$(printf 'd/%.0s' $(seq 300)); mkdir -p $deep; head -c 24M /dev/zero >$deep/file; sleep 20";
    let killed = world.run(&["--cow", "--disk", "16M"], script);
    assert!(killed.code == Some(137) && killed.stderr.contains("more than its limit"), "{killed:?}");
}
