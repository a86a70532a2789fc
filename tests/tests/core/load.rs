//! Many sandboxes, many commands, and runaways. `cargo xtask stress` runs these at their full size.

use std::time::Instant;

use sandboxd_tests::{Mode, PATIENCE, World, ahead_of_timer, eventually, in_every_mode, sized};
use serde_json::{Value, json};

use crate::cgroups::Delegated;
use crate::host;
use crate::support::{BRIEFLY_READY, Calls, has, probing, world_with};

in_every_mode!(runaways_stop_at_their_own_sandboxs_limits);

#[test]
fn many_sandboxes_with_terminals_live_at_once() {
    let (world, count, started) = (world_with(Mode::Root, BRIEFLY_READY), sized(50, 1000), Instant::now());
    let mut wire = world.connect();
    let mut open = |index| {
        let spec =
            json!({ "workspace": world.workspace, "ephemeral": true, "env": { "set": { "N": format!("{index}") } } });
        let id = wire.call("create_sandbox", spec)["sandbox_id"].take();
        wire.call("open_shell", json!({ "sandbox_id": id }))["session_id"].take()
    };
    let sessions: Vec<Value> = (0..count).map(&mut open).collect();
    for (index, session_id) in sessions.iter().enumerate() {
        let ran = wire.call("shell_exec", json!({ "session_id": session_id, "command": "echo $N" }));
        assert_eq!(ran["output"], format!("{index}\n"));
    }
    assert_eq!(wire.call("list_sandboxes", json!({}))["sandboxes"].as_array().unwrap().len(), count);
    drop(wire);
    eventually("only the worker is left", || host::descendants(&world).len() == 1);
    println!("{count} sandboxes with terminals came and went in {:.1?}", started.elapsed());
}

#[test]
fn memory_and_descriptors_stay_flat_over_many_commands() {
    let (world, count, started) = (world_with(Mode::Root, BRIEFLY_READY), sized(1000, 100_000), Instant::now());
    let (mut wire, _) = world.sandbox(json!({}));
    let mut run = |count: usize| {
        for index in 0..count {
            let sandbox = index.is_multiple_of(100).then(|| json!({}));
            let ran = wire.call("run_command", json!({ "command": "/bin/echo", "args": ["hi"], "sandbox": sandbox }));
            has(&ran, json!({ "exit_code": 0, "stdout": "hi\n" }));
        }
        eventually("only the worker, init and a reaper are left", || host::descendants(&world).len() == 3);
        let ours = host::descendants(&world).into_iter().chain([world.daemon.id()]);
        ours.fold((0, 0), |(memory, open), pid| (memory + host::anonymous_kib(pid), open + host::descriptors(pid)))
    };
    // The registry is full after 1,000, and the heap has settled after 10,000.
    let (before, after) = (run(sized(1100, 10_000)), run(count));
    println!("{count} commands in {:.1?}; (KiB, descriptors) went from {before:?} to {after:?}", started.elapsed());
    assert!(after.0 <= before.0 + sized(1024, 512) && after.1 <= before.1, "{before:?} {after:?}");
}

fn runaways_stop_at_their_own_sandboxs_limits(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let mut bystander = probing(&daemon.world, json!({}));
    let held = bystander.start("echo ready; exec cat");
    let mut wire = probing(&daemon.world, json!({ "limits": { "memory": "64M", "pids": 32, "cpus": 0.5 } }));
    let tree = "tree() { [ $1 = 0 ] || { tree $(($1 - 1)) & tree $(($1 - 1)) & }; sleep 600; }; tree 8";
    for (line, denial) in
        [(tree, "pids"), ("exec probe hold 512", "memory"), ("head -c 512M /dev/zero >/tmp/file", "file")]
    {
        let ran = ahead_of_timer(|secs| {
            let timeout_secs = if line == tree { secs } else { PATIENCE.as_secs_f64() };
            let ran = wire.call("run_command", json!({ "command": line, "timeout_secs": timeout_secs }));
            Some(ran).filter(|ran| ran["timed_out"] == false || ran["denials"] != json!([]))
        });
        assert!(ran["denials"].as_array().unwrap().iter().any(|seen| seen["kind"] == denial), "{line}: {ran:#}");
        bystander.probe(&[("threads 40", "ok"), ("write /tmp/file", "ok")]);
    }
    let ran =
        wire.call("run_command", json!({ "command": "rm /tmp/file; head -c 64M /dev/zero", "max_output_bytes": 1024 }));
    has(&ran, json!({ "exit_code": 0, "truncated": true }));
    assert_eq!(bystander.call("process_stats", json!({ "pid": held }))["status"], "running");
    assert_eq!(wire.output("cat /proc/[0-9]*/comm | grep -c sleep || true"), "0");
}

#[test]
fn what_ended_processes_hold_counts_in_full() {
    let world = World::new(Mode::User);
    let (mut wire, _) = world.sandbox(json!({}));
    let late = "(until [ -e go ]; do sleep 0.01; done; head -c 20M /dev/zero) &";
    let late = json!({ "command": late, "max_output_bytes": 32 << 20 });
    // A terminal keeps 1 MiB raw and 1 MiB clean.
    let full = json!({ "shell": "head", "args": ["-c", "1100K", "lines"] });
    world.write("workspace/lines", format!("{}\n", "x".repeat(79)).repeat(16 << 10));
    for (method, params, more) in [("open_shell", full, 16), ("run_command", late, 1)] {
        let first = wire.call(method, params.clone())["pid"].take();
        wire.wait(&first);
        (0..more).for_each(|_| drop(wire.call(method, params.clone())));
        (method == "run_command").then(|| world.write("workspace/go", ""));
        eventually("the first is forgotten", || wire.try_call("process_stats", json!({ "pid": first })).is_err());
    }
}
