//! Stopping a sandbox, and what of it outlasts the daemon.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde_json::{Value, json};

use crate::support::{as_root, assert_fails, exec, sbx, systems, world};

in_every_mode!(
    a_system_outlasts_a_stop_and_the_daemon,
    a_plain_sandbox_keeps_its_files_over_a_stop,
    a_copy_and_a_system_come_back_together,
    no_command_can_keep_it_from_starting_again,
    nothing_is_left_of_one_that_does_not_last,
);

fn listed(world: &World) -> Vec<Value> {
    world.connect().call("list_sandboxes", json!({}))["sandboxes"].as_array().unwrap().clone()
}

fn count_systems(world: &World) -> usize {
    fs::read_dir(systems(world)).unwrap().count()
}

fn kill_daemon(world: &World) {
    kill_process(Pid::from_raw(world.daemon.id() as i32).unwrap(), Signal::KILL).unwrap();
}

fn a_system_outlasts_a_stop_and_the_daemon(mode: Mode) {
    let mut world = world(mode);
    let id = sbx(&world, &["create", "--name", "box", "--image", "small", "--no-workspace", "-e", "A=kept"]);
    exec(
        &world,
        "box",
        "rm /bin/vi; echo 1 >/tmp/a; echo 2 >~/b; echo 3 >c; su ann -c 'umask 077; mkdir ~/d; echo 4 >~/d/e'",
    )
    .success();
    let pid = sbx(&world, &["exec", "box", "-d", "sleep", "1000"]);
    sbx(&world, &["stop", "box"]);
    assert_eq!(finish(&mut world.sbx(&["wait", &pid])).code, Some(137));
    // Its name now means another image.
    world.import_small_image("small", "touch newer", &[]);

    let check = |world: &World| {
        let sandboxes = listed(world);
        assert_eq!((&sandboxes[0]["sandbox_id"], &sandboxes[0]["state"]), (&json!(id), &json!("stopped")));
        sbx(world, &["prune"]);
        let read = "test ! -e /bin/vi && test ! -e /newer && echo $A $(cat /tmp/a ~/b c /home/ann/d/e)";
        assert_eq!(exec(world, "box", read).success(), "kept 1 2 3 4");
        assert_eq!(listed(world)[0]["state"], "running");
    };
    check(&world);
    world.restart();
    check(&world);
    kill_daemon(&world);
    world.restart();
    check(&world);

    let image = listed(&world)[0]["enforced"]["image"].as_str().unwrap().to_owned();
    world.restart();
    let mut wire = world.connect();
    assert_eq!(wire.refusal("remove_image", json!({ "name": image })).kind, sandboxd_protocol::ErrorKind::Busy);
    let usage = wire.call("disk_usage", json!({}));
    assert!(usage["items"].as_array().unwrap().iter().any(|it| it["kind"] == "system" && it["name"] == id), "{usage}");
    sbx(&world, &["rm", "box"]);
    assert_eq!((listed(&world).len(), count_systems(&world)), (0, 0));
    wire.call("remove_image", json!({ "name": image }));
}

fn a_plain_sandbox_keeps_its_files_over_a_stop(mode: Mode) {
    let world = World::new(mode);
    sbx(&world, &["create", "--name", "box"]);
    exec(&world, "box", "echo 1 >/tmp/a; echo 2 >~/b; setsid sleep 1000 >/dev/null 2>&1 &").success();
    let session = sbx(&world, &["shell", "box", "-d"]);
    sbx(&world, &["stop", "box"]);
    assert_eq!(listed(&world)[0]["state"], "stopped");
    assert_eq!(exec(&world, "box", "cat /tmp/a ~/b; pgrep -c '^(sleep|bash)$' || true").success(), "1\n2\n0");
    assert_eq!(listed(&world)[0]["state"], "running");
    world.connect().refusal("shell_exec", json!({ "session_id": session, "command": "true" }));
    assert_fails(&finish(&mut world.sbx(&["stop", "bux"])), "did you mean `box`?");
}

fn a_copy_and_a_system_come_back_together(mode: Mode) {
    let mut world = world(mode);
    sbx(&world, &["create", "--name", "box", "--image", "small", "--cow", "--workspace-at", "/app"]);
    exec(&world, "box", "echo 1 >/a").success();
    world.restart();
    exec(&world, "box", "cp /a b").success();
    world.restart();
    assert_eq!(exec(&world, "box", "cat /a /app/b").success(), "1\n1");
    assert_eq!(world.on_host("ls"), "");
    assert_fails(&finish(&mut world.sbx(&["rm", "box"])), "has unapplied changes");
    sbx(&world, &["apply", "box"]);
    assert_eq!(exec(&world, "box", "cat /a; echo 2 >c").success(), "1");
    sbx(&world, &["rm", "--discard", "box"]);
    assert_eq!((world.on_host("ls").as_str(), count_systems(&world)), ("b", 0));
}

fn no_command_can_keep_it_from_starting_again(mode: Mode) {
    let world = world(mode);
    world.write("workspace/file", "kept");
    sbx(&world, &["create", "--name", "box", "--image", "small", "--workspace-at", "/a/b/c"]);
    exec(&world, "box", "cd /; mv /a /moved; ln -s moved /a; chown -h ann /a /; chmod 1700 /").success();
    sbx(&world, &["stop", "box"]);
    assert_eq!(exec(&world, "box", "cat /a/b/c/file; readlink /a.~1~").success(), "keptmoved");
}

fn nothing_is_left_of_one_that_does_not_last(mode: Mode) {
    let mut world = world(mode);
    let fill = "su ann -c 'umask 077; mkdir ~/d; touch ~/d/mark'";
    let marks = |world: &World| as_root(world, "find daemon -name mark 2>/dev/null || true");
    world.run_in_image(&[], fill).success();
    eventually("its changes are deleted", || marks(&world).is_empty());

    let mut wire = world.connect();
    let id = &wire.call("create_sandbox", json!({ "system": { "image": "small" }, "ephemeral": true }))["sandbox_id"];
    wire.call("run_command", json!({ "sandbox_id": id, "command": fill }));
    wire.call("stop_sandbox", json!({ "sandbox_id": id }));
    assert_eq!(wire.call("run_command", json!({ "sandbox_id": id, "command": "ls /home/ann/d" }))["stdout"], "mark\n");
    kill_daemon(&world);
    world.restart();
    eventually("the next worker has deleted them", || listed(&world).is_empty() && count_systems(&world) == 0);
}

#[test]
fn a_record_that_cannot_be_read_starts_nothing_and_loses_nothing() {
    let mut world = world(Mode::User);
    sbx(&world, &["create", "--name", "box", "--image", "small"]);
    exec(&world, "box", "touch /mark").success();
    world.daemon.stop();
    as_root(&world, "sed -i 's/^{\"version\":1/{\"version\":2/' daemon/state/users/*/systems/*/meta.json");
    world.restart();
    let found = &listed(&world)[0];
    let id = found["sandbox_id"].as_str().unwrap();
    assert!(found["problem"].as_str().unwrap().contains("use a newer sandboxd"), "{found}");
    assert_fails(&exec(&world, id, "true"), "format 2");
    sbx(&world, &["prune"]);
    assert_ne!(as_root(&world, "find daemon -name mark"), "");
    sbx(&world, &["rm", "--discard", id]);
    assert_eq!(count_systems(&world), 0);
}

#[test]
fn an_idle_timeout_ends_a_stopped_sandbox_too() {
    let world = world(Mode::User);
    sandboxd_tests::ahead_of_timer(|seconds| {
        let id = sbx(&world, &["create", "--image", "small", "--idle-timeout", &seconds.to_string()]);
        (finish(&mut world.sbx(&["stop", &id])).code == Some(0)).then_some(())
    });
    eventually("it has ended", || listed(&world).is_empty() && count_systems(&world) == 0);
}
