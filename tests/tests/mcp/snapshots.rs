//! A model's snapshots: only of its own sandbox, bounded, and gone with it.

use sandboxd_protocol::ErrorKind::{Denied, InvalidParams, NotFound};
use sandboxd_tests::{Mode, World, eventually, in_every_mode};
use serde_json::{Value, json};

use crate::session::{Session, text};

in_every_mode!(a_model_goes_back_and_leaves_nothing, a_restore_gives_no_way_around_the_disk_limit);

fn start(world: &World, flags: &[&str]) -> Session {
    Session::start(world, &[&["--tools", "commands,snapshots"], flags].concat())
}

fn run(session: &mut Session, command: &str) -> String {
    text(&session.call("run_command", json!({ "command": command }))["stdout"]).trim_end().to_owned()
}

fn names(listed: &Value) -> Vec<&str> {
    listed["snapshots"].as_array().unwrap().iter().map(|it| text(&it["name"])).collect()
}

fn layers(world: &World) -> usize {
    let store = format!("daemon/state/users/{}/snapshots/layers", world.mode.uid());
    std::fs::read_dir(world.top.join(store)).unwrap().count()
}

fn a_model_goes_back_and_leaves_nothing(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/file", "0");
    let mut session = start(&world, &["--cow"]);
    run(&mut session, "echo 1 | tee file /tmp/file");
    session.call("snapshot_sandbox", json!({ "name": "one" }));
    run(&mut session, "echo 2 | tee file /tmp/file");
    session.call("run_command", json!({ "command": "sleep 600", "wait": false }));
    assert_eq!(session.call("restore_sandbox", json!({ "snapshot_id": "one" }))["ended_processes"], 1);
    assert_eq!(run(&mut session, "cat file /tmp/file"), "1\n1");
    assert!(session.error("snapshot_sandbox", json!({ "name": "one" })).starts_with("conflict"));

    let calls = [(); 10].map(|()| session.begin("snapshot_sandbox", json!({})));
    assert_eq!(calls.iter().filter(|id| session.result(**id)["isError"] == false).count(), 7);
    assert!(session.error("snapshot_sandbox", json!({})).contains("has 8 snapshots"));
    session.call("remove_snapshot", json!({ "snapshot_id": "one" }));
    session.call("snapshot_sandbox", json!({ "name": "one" }));

    // The copy is kept for review, with the layer that it stands on.
    session.kill();
    eventually("the snapshots are gone", || layers(&world) == 1);
    assert_eq!(world.on_host("id=$(sbx ls -q); sbx apply $id >&2; cat file"), "1");
    eventually("nothing is left", || layers(&world) == 0);
}

#[test]
fn the_users_snapshots_and_other_sandboxes_do_not_exist_for_it() {
    let world = World::new(Mode::User);
    let (mut user, other) = world.sandbox(json!({}));
    let theirs = user.call("snapshot_sandbox", json!({ "sandbox_id": other, "name": "ready" }))["snapshot_id"].clone();
    let (mut model, own) = world.sandbox(json!({}));
    user.call("snapshot_sandbox", json!({ "sandbox_id": own, "name": "before" }));
    assert_eq!(model.refusal("snapshot_sandbox", json!({})).kind, InvalidParams);
    model.call("use_sandbox", json!({ "sandbox_id": own, "restrict": true, "snapshots": true }));
    for method in ["restore_sandbox", "remove_snapshot", "list_snapshots"] {
        for word in [&theirs, &json!("ready"), &json!("before"), &json!("befor")] {
            let refusal = model.refusal(method, json!({ "snapshot_id": word }));
            assert!(refusal.kind == NotFound && !refusal.message.contains("did you mean"), "{refusal}");
        }
    }
    assert_eq!(model.refusal("snapshot_sandbox", json!({ "sandbox_id": other })).kind, NotFound);
    assert_eq!(model.refusal("fork_sandbox", json!({ "sandbox_id": own })).kind, Denied);
    model.call("snapshot_sandbox", json!({ "name": "ready" }));
    assert_eq!(names(&model.call("list_snapshots", json!({}))), ["ready"]);
    assert_eq!(names(&user.call("list_snapshots", json!({}))), ["ready", "before"]);

    let mut plain = world.connect();
    for snapshots in [false, true] {
        plain.call("use_sandbox", json!({ "sandbox_id": own, "restrict": true, "snapshots": snapshots }));
        assert_eq!(plain.refusal("list_snapshots", json!({})).kind, Denied);
    }
}

#[test]
fn a_restore_keeps_the_rules_whatever_became_of_their_files() {
    let world = World::new(Mode::User);
    let outside = world.write("outside/data/file", "unseen");
    let outside = outside.parent().unwrap().parent().unwrap().display();
    world.write("workspace/conf/key", "unseen");
    world.write("workspace/sub/data/file", "granted");
    let rules = "[filesystem]\nhide = ['conf/key']\nread = ['sub/data']\nwrite_if_present = ['later']\n";
    let profile = world.write("workspace/rules.toml", rules);
    let mut session = start(&world, &["--profile", profile.to_str().unwrap()]);
    session.call("snapshot_sandbox", json!({ "name": "one" }));
    std::fs::write(&profile, format!("[filesystem]\nread = ['{outside}']\n")).unwrap();
    run(&mut session, &format!("mv conf moved; mv sub old; ln -s {outside} sub; ln -s {outside} later"));
    let id = session.begin("restore_sandbox", json!({ "snapshot_id": "one" }));
    let restored = session.result(id);
    let seen = run(&mut session, &format!("cat conf/key moved/key {outside}/data/file later/data/file sub/data/file"));
    assert_eq!(seen, "granted", "{restored}");
}

#[test]
fn a_restore_is_approved_and_logged_as_a_change() {
    let world = World::new(Mode::User);
    let mut session = start(&world, &["--approval", "ask"]);
    session.call("snapshot_sandbox", json!({ "name": "one" }));
    let id = session.begin("restore_sandbox", json!({ "snapshot_id": "one" }));
    let (mut user, mut waiting) = (world.connect(), Value::Null);
    eventually("the user is asked", || {
        waiting = user.call("list_approvals", json!({}))["approvals"][0].clone();
        !waiting.is_null()
    });
    user.call("resolve_approval", json!({ "approval_id": waiting["approval_id"], "decision": "allow" }));
    assert_eq!(session.result(id)["isError"], false);
    assert!(world.on_host("sbx audit").contains("restore_sandbox . --snapshot=one"));
}

fn a_restore_gives_no_way_around_the_disk_limit(mode: Mode) {
    let world = World::new(mode);
    let mut session = start(&world, &["--cow", "--disk", "16M"]);
    run(&mut session, "head -c 10M /dev/urandom >first");
    session.call("snapshot_sandbox", json!({ "name": "one" }));
    // What they share counts once.
    session.call("snapshot_sandbox", json!({ "name": "two" }));
    session.call("restore_sandbox", json!({ "snapshot_id": "one" }));
    for name in ["one", "two"] {
        session.call("remove_snapshot", json!({ "snapshot_id": name }));
    }
    run(&mut session, "head -c 10M /dev/urandom >second");
    let before = layers(&world);
    assert!(session.error("snapshot_sandbox", json!({})).contains("`--disk` of 16"));
    assert_eq!(layers(&world), before);
    run(&mut session, "rm second");
    session.call("snapshot_sandbox", json!({}));
}
