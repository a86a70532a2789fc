//! A build that is cut off leaves the old image or the new one, and nothing else that `prune` does not remove.

use rustix::process::{Pid, Signal};
use sandboxd_protocol::connection::Event;
use sandboxd_tests::{Mode, Wire, World, eventually, in_every_mode, with_small_disk};
use serde_json::{Value, json};

use super::{build, describe, request, tree, world};
use crate::faults::signal;
use crate::stored::{as_root, contains, entries, run_in};

in_every_mode!(a_kill_or_a_cancel_leaves_the_old_image, a_full_disk_leaves_the_old_image);

/// Sends a build, and returns after this many notifications.
fn start(world: &World, params: &Value, events: usize) -> (Wire, u64, Option<Event>) {
    let mut wire = world.connect();
    let id = wire.0.send("build_image", params).unwrap();
    let last = (0..events).map(|_| wire.0.next_event().unwrap()).reduce(|_, last| last);
    (wire, id, last)
}

/// No sandbox is left, and after a `prune` only this many layers.
#[track_caller]
fn check_nothing_is_left(world: &World, layers: usize) {
    let systems = world.top.join(format!("daemon/state/users/{}/systems", world.mode.uid()));
    eventually("the leftovers are gone", || {
        let mut wire = world.connect();
        wire.call("prune", json!({}));
        wire.call("list_sandboxes", json!({}))["sandboxes"] == json!([])
            && (entries(world, "layers").len(), entries(world, "staging").len()) == (layers, 0)
            && systems.read_dir().into_iter().flatten().count() == 0
    });
}

fn a_kill_or_a_cancel_leaves_the_old_image(mode: Mode) {
    let mut world = world(mode);
    let old =
        world.connect().call("build_image", request(&world, "FROM small\nRUN echo old >/file"))["image_id"].take();
    let mut endless = request(&world, "FROM small\nRUN echo new >/file\nUSER ann\nRUN touch ~/own; echo up; sleep 999");
    for way in ["cancel", "hang up", "worker", "daemon"] {
        let (mut wire, id, last) = start(&world, &endless, 4);
        assert!(matches!(&last, Some(Event::BuildOutput { text, .. }) if text == "up\n"), "{last:?}");
        match way {
            "cancel" => assert_eq!(wire.call("cancel", json!({ "id": id }))["cancelled"], true),
            "hang up" => wire.0.stream().shutdown(std::net::Shutdown::Both).unwrap(),
            "worker" => signal(&world, "sandboxd-worker", Signal::KILL),
            _ => rustix::process::kill_process(Pid::from_raw(world.daemon.id().cast_signed()).unwrap(), Signal::KILL)
                .unwrap(),
        }
        wire.0.answer(id).unwrap_err();
        if way == "daemon" {
            world.restart();
        }
        assert_eq!(describe(&world, "built")["image_id"], old, "{way}");
        check_nothing_is_left(&world, 2);
    }
    endless["timeout_secs"] = 0.2.into();
    contains(world.connect().refusal("build_image", endless), "did not end in time");
    check_nothing_is_left(&world, 2);
    assert_eq!(run_in(&world, "built", "cat /file"), "old");
}

/// After each notification the worker is at work on the next layer, or on the image.
#[test]
fn a_kill_at_any_step_leaves_a_whole_image_and_a_true_cache() {
    let world = world(Mode::User);
    let dockerfile = "FROM small\nARG N\nCOPY <<EOF /a\n$N\nEOF\nRUN cp /a /b\nCOPY <<EOF /c\n$N\nEOF";
    let numbered = |number: usize| {
        let mut params = request(&world, dockerfile);
        params["build_args"] = json!({ "N": number.to_string() });
        params
    };
    let is_at =
        |number| tree::built_changes(&world) == ["a", "b", "c"].map(|it| format!("/{it} 100644 0:0 {number}\n"));
    world.connect().call("build_image", numbered(0));
    for number in 1..=4 {
        let (mut wire, id, _) = start(&world, &numbered(number), number);
        signal(&world, "sandboxd-worker", Signal::KILL);
        let is_answered = wire.0.answer(id).is_ok();
        eventually("a new worker answers", || world.connect().try_call("hello", json!({})).is_ok());
        assert!(is_at(number) || (!is_answered && is_at(number - 1)));
        world.connect().call("build_image", numbered(number));
        assert!(is_at(number));
    }
    check_nothing_is_left(&world, 4);
}

#[test]
fn a_prune_during_a_build_takes_nothing_that_it_needs() {
    let world = world(Mode::User);
    let dockerfile = "FROM small\nRUN echo a >/a\nRUN echo up; until [ -e /go ]; do sleep 0.01; done\nRUN cp /a /b";
    let ((mut wire, id, _), mut other) = (start(&world, &request(&world, dockerfile), 4), world.connect());
    other.call("prune", json!({}));
    let sandbox = other.call("list_sandboxes", json!({}))["sandboxes"][0]["sandbox_id"].take();
    // The step may end, with its sandbox, before this is answered.
    let _ = other.try_call("write_file", json!({ "sandbox_id": sandbox, "path": "/go", "content": "" }));
    wire.0.answer(id).unwrap();
    assert_eq!(run_in(&world, "built", "cat /b"), "a");
}

/// The disk has room for 256 KiB, so for no BusyBox. A page more is free at each try, until the build fits.
fn a_full_disk_leaves_the_old_image(mode: Mode) {
    with_small_disk(mode, "daemon/state", |world| {
        world.write("workspace/file", [b'n'; 5000]);
        build(world, &[], "FROM scratch\nCOPY Dockerfile /old").success();
        let old = tree::of_image(world, "built");
        as_root(world, "! cat /dev/zero >daemon/state/filler");
        let mut failures = 0;
        while let Err(error) =
            world.connect().try_call("build_image", request(world, "FROM scratch\nCOPY file /a\nCOPY file /b"))
        {
            contains(error, "no space left on device; make room");
            assert_eq!(tree::of_image(world, "built"), old);
            as_root(world, "truncate -s -4096 daemon/state/filler");
            failures += 1;
        }
        let new = tree::of_image(world, "built");
        assert!(failures > 4 && new.len() == 2 && new["/a"] == new["/b"], "{failures} {new:?}");
        check_nothing_is_left(world, 2);
    });
}

#[test]
fn a_command_is_held_to_its_room_on_disk() {
    let world = world(Mode::User);
    let failed = build(&world, &["--disk=16M"], "FROM small\nRUN head -c 20000000 /dev/zero >/large");
    assert_eq!(failed.code, Some(1));
    contains(failed.stderr, "`--disk` raises that");
    check_nothing_is_left(&world, 1);
}
