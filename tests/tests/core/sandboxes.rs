//! The Sandboxes methods, and how long each kind of sandbox lasts.

use sandboxd_protocol::ErrorKind::{Conflict, Denied, InvalidParams, NotFound};
use sandboxd_protocol::Method;
use sandboxd_protocol::method::{Callers, Visitor};
use sandboxd_tests::{Mode, Wire, World, ahead_of_timer, eventually, in_every_mode};
use serde_json::{Value, json};

use crate::host;
use crate::support::{Calls, has, text};

in_every_mode!(
    a_sandbox_lasts_until_it_is_destroyed,
    default_and_ephemeral_sandboxes_end_with_their_connection,
    a_spec_gives_a_fresh_sandbox_that_ends_with_the_command,
    an_idle_sandbox_ends_and_a_busy_one_does_not,
    a_restricted_connection_sees_one_sandbox_for_good,
);

fn listed(wire: &mut Wire) -> Vec<Value> {
    wire.call("list_sandboxes", json!({}))["sandboxes"].as_array().unwrap().clone()
}

fn a_sandbox_lasts_until_it_is_destroyed(mode: Mode) {
    let world = World::new(mode);
    let created = world.connect().call("create_sandbox", json!({ "name": "build" }));
    assert_eq!(created["workspace"], "/workspace");
    let mut wire = world.connect();
    wire.refuses("create_sandbox", json!({ "name": "build" }), Conflict, "build");
    wire.refuses("use_sandbox", json!({ "sandbox_id": "biuld" }), NotFound, "did you mean `build`");
    has(&listed(&mut wire)[0], json!({ "sandbox_id": created["sandbox_id"], "name": "build", "state": "running" }));

    wire.call("run_command", json!({ "sandbox_id": created["sandbox_id"], "command": "ls -A >/tmp/was; touch file" }));
    wire.call("use_sandbox", json!({ "sandbox_id": "build" }));
    assert_eq!(wire.output("cat /tmp/was; ls"), "file");
    let pid = wire.start("trap '' TERM; setsid sleep 600 & echo ready; sleep 600");
    wire.call("destroy_sandbox", json!({ "sandbox_id": "build" }));
    assert_eq!(host::named(&world, "sleep"), [0; 0]);
    has(&wire.wait(&pid), json!({ "status": "signaled", "signal": 9 }));
    assert!(listed(&mut wire).is_empty());
    wire.refuses("run_command", json!({ "command": "true" }), NotFound, "has ended");
    wire.refuses("destroy_sandbox", json!({ "sandbox_id": "build" }), NotFound, "build");
    assert_ne!(wire.call("create_sandbox", json!({ "name": "build" }))["sandbox_id"], created["sandbox_id"]);
}

fn default_and_ephemeral_sandboxes_end_with_their_connection(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, mut other) = (world.connect(), world.connect());
    wire.call("create_sandbox", json!({ "name": "lasting" }));
    wire.call("create_sandbox", json!({ "ephemeral": true }));
    wire.start("touch file; echo ready; exec cat");
    assert_eq!(wire.output("ls"), "file");
    assert_eq!(other.output("ls"), "");
    assert_eq!(listed(&mut other).len(), 4);
    drop(wire);
    eventually("two have ended", || listed(&mut other).len() == 2 && host::named(&world, "cat").is_empty());
    assert_eq!(listed(&mut other)[0]["name"], "lasting");
}

fn a_spec_gives_a_fresh_sandbox_that_ends_with_the_command(mode: Mode) {
    let world = World::new(mode);
    let mut wire = world.connect();
    for _ in 0..2 {
        let line = "ls; touch file; grep ^Seccomp: /proc/self/status; setsid sleep 600 &";
        let ran = wire.call("run_command", json!({ "command": line, "sandbox": {} }));
        assert!(ran["stdout"] == "Seccomp:\t2\n" && ran["enforced"]["seccomp"] == true, "{ran:#}");
        assert!(listed(&mut wire).is_empty() && host::named(&world, "sleep").is_empty());
    }
    let background = json!({ "command": "cat", "sandbox": {}, "wait": false, "open_stdin": true });
    let pid = world.connect().call("run_command", background)["pid"].take();
    assert_eq!(listed(&mut wire).len(), 1);
    wire.call("write_process_input", json!({ "pid": pid, "eof": true }));
    assert_eq!(wire.wait(&pid)["exit_code"], 0);
    assert!(listed(&mut wire).is_empty());
    wire.refuses(
        "run_command",
        json!({ "command": "true", "sandbox": {}, "sandbox_id": "a" }),
        InvalidParams,
        "not both",
    );
}

fn an_idle_sandbox_ends_and_a_busy_one_does_not(mode: Mode) {
    let world = World::new(mode);
    let mut busy = world.connect();
    let (id, pid, secs) = ahead_of_timer(|secs| {
        let id = busy.call("create_sandbox", json!({ "idle_timeout_secs": secs }))["sandbox_id"].take();
        let command = json!({ "sandbox_id": id, "command": "sleep 600", "wait": false });
        Some((id, busy.try_call("run_command", command).ok()?["pid"].take(), secs))
    });
    // This one is younger, so the other's time has passed too when it ends.
    busy.call("create_sandbox", json!({ "idle_timeout_secs": secs }));
    eventually("the idle one has ended", || listed(&mut busy).len() < 2);
    assert_eq!(listed(&mut busy)[0]["sandbox_id"], id);
    busy.call("kill_process", json!({ "pid": pid }));
    eventually("the other has ended", || listed(&mut busy).is_empty());
}

fn a_restricted_connection_sees_one_sandbox_for_good(mode: Mode) {
    let world = World::new(mode);
    let (mut free, other) = world.sandbox(json!({ "name": "other" }));
    let foreign = free.start("echo ready; exec cat");
    let (mut wire, own) = world.sandbox(json!({}));
    wire.call("subscribe", json!({}));
    wire.call("use_sandbox", json!({ "sandbox_id": own, "restrict": true }));
    wire.call("use_sandbox", json!({ "sandbox_id": own, "restrict": false }));

    for method in ["use_sandbox", "destroy_sandbox", "subscribe", "list_processes"] {
        wire.refuses(method, json!({ "sandbox_id": other }), NotFound, &other);
    }
    wire.refuses("run_command", json!({ "command": "true", "sandbox_id": "othre" }), NotFound, "`sbx ls`");
    for method in
        ["process_stats", "wait_for_process", "read_process_output", "write_process_input", "kill_process", "attach"]
    {
        wire.refuses(method, json!({ "pid": foreign }), NotFound, "pid");
    }
    let widening = [
        ("create_sandbox", json!({})),
        ("run_command", json!({ "command": "true", "sandbox": {} })),
        ("attach", json!({ "run": { "command": "true", "sandbox": {} } })),
        ("explain", json!({ "target": "/", "sandbox": {} })),
        ("show_profile", json!({})),
    ];
    for (method, params) in widening {
        wire.refuses(method, params, Denied, "restricted");
    }
    assert_eq!(listed(&mut wire).len(), 1);
    assert_eq!(wire.call("list_processes", json!({ "all": true }))["processes"], json!([]));

    free.output("true");
    assert_eq!(text(&wire.run("true")["sandbox_id"]), own);
    assert_eq!(wire.0.next_event().unwrap().sandbox_id(), Some(&*own));
}

#[test]
fn every_method_whose_type_closes_it_is_refused_to_a_restricted_connection() {
    struct Closed(Vec<&'static str>);
    impl Visitor for Closed {
        fn visit<M: Method>(&mut self) {
            self.0.extend((M::CALLERS != Callers::All).then_some(M::NAME));
        }
    }
    let world = World::new(Mode::User);
    let (mut wire, own) = world.sandbox(json!({}));
    wire.call("use_sandbox", json!({ "sandbox_id": own, "restrict": true }));
    let calls = [
        ("create_sandbox", json!({})),
        ("destroy_sandbox", json!({ "sandbox_id": own })),
        ("widen_sandbox", json!({ "sandbox_id": own, "read": [world.top] })),
        ("provide_secrets", json!({ "sandbox_id": own, "values": {} })),
        ("list_profiles", json!({})),
        ("show_profile", json!({})),
        ("which_profile", json!({})),
        ("show_project", json!({ "workspace": world.workspace })),
        ("trust_project", json!({ "workspace": world.workspace, "digest": "" })),
        ("init_project", json!({ "workspace": world.workspace })),
        ("revoke_trust", json!({ "workspace": world.workspace })),
        ("publish_port", json!({ "host_port": 0, "port": 80 })),
        ("unpublish_port", json!({ "host_port": 80 })),
        ("apply_changes", json!({})),
        ("stop_sandbox", json!({ "sandbox_id": own })),
        ("pull_image", json!({ "name": "127.0.0.1:1/a" })),
        ("import_image", json!({ "path": world.workspace, "name": "a" })),
        ("build_image", json!({ "context": world.workspace, "name": "a" })),
        ("list_images", json!({})),
        ("remove_image", json!({ "name": "a" })),
        ("snapshot_sandbox", json!({ "sandbox_id": own })),
        ("restore_sandbox", json!({ "sandbox_id": own, "snapshot_id": "a" })),
        ("fork_sandbox", json!({ "sandbox_id": own })),
        ("list_snapshots", json!({})),
        ("remove_snapshot", json!({ "snapshot_id": "a" })),
        ("disk_usage", json!({})),
        ("prune", json!({})),
        ("remove_home", json!({ "name": "a" })),
        ("resolve_approval", json!({ "approval_id": "a", "decision": "deny" })),
        ("remove_rule", json!({ "rule_id": "r" })),
    ];
    let by_parameter = [
        ("check_command", json!({ "command": "true", "sandbox": {} })),
        ("open_shell", json!({ "sandbox": {} })),
        ("open_shell", json!({ "record": "cast" })),
        ("attach", json!({ "shell": { "sandbox": {} } })),
        ("attach", json!({ "shell": { "record": "cast" } })),
    ];
    let mut closed = Closed(Vec::new());
    sandboxd_protocol::visit(&mut closed);
    assert!(closed.0.iter().all(|method| calls.iter().any(|(name, _)| name == method)), "one is not tried");
    for (method, params) in calls.into_iter().chain(by_parameter) {
        wire.refuses(method, params, Denied, "restricted");
    }
}

#[test]
fn a_call_that_only_asks_about_a_spec_forks_no_launcher() {
    let world = World::new(Mode::User);
    let mut wire = world.connect();
    wire.call("show_profile", json!({}));
    wire.call("explain", json!({ "target": "/", "sandbox": {} }));
    wire.call("check_command", json!({ "command": "true", "sandbox": {} }));
    // The supervisor hears a worker before it accepts its next connection.
    world.connect().call("hello", json!({}));
    assert_eq!(crate::host::descendants(&world).len(), 1);
}
