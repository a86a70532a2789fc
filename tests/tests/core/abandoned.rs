//! A call that is cancelled, or whose client goes, leaves a listed process or none.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use rustix::process::Signal;
use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, Wire, World, eventually, in_every_mode, sized};
use serde_json::{Value, json};

use crate::host;
use crate::support::{Calls, NEVER_READY, world_with};

in_every_mode!(
    a_call_that_is_given_up_just_as_its_command_starts_leaves_nothing_unlisted,
    nor_does_one_that_is_cancelled_at_any_other_moment,
    file_calls_in_a_sandbox_that_is_destroyed_say_that_it_has_ended,
);

#[track_caller]
fn all_sleeps_are_listed(world: &World, wire: &mut Wire) {
    eventually("each sleep is listed", || {
        let listed = wire.call("list_processes", json!({}))["processes"].take();
        let listed = listed.as_array().unwrap().iter().filter(|process| process["command"] == "sleep");
        listed.count() == host::named(world, "sleep").len()
    });
}

/// Gives the sandbox's idle reaper a command, so that the next call has to wait for init. Returns init.
fn occupy(world: &World, wire: &mut Wire) -> u32 {
    wire.start("echo ready; exec cat");
    eventually("the command runs", || host::named(world, "cat").len() == 1);
    host::parent(host::parent(host::named(world, "cat")[0]))
}

/// The pause point: the worker is stopped while it waits for the reaper, and wakes to find both that the command
/// runs and that nobody wants it.
fn a_call_that_is_given_up_just_as_its_command_starts_leaves_nothing_unlisted(mode: Mode) {
    let run = json!({ "command": "sleep", "args": ["600"] });
    let calls = [
        ("run_command", run.clone()),
        ("run_command", json!({ "command": "sleep", "args": ["600"], "wait": false })),
        ("open_shell", json!({ "shell": "sleep", "args": ["600"] })),
        ("attach", json!({ "run": run })),
    ];
    for ((method, params), is_cancelled) in calls.iter().flat_map(|call| [(call, true), (call, false)]) {
        let world = world_with(mode, NEVER_READY);
        let (mut observer, sandbox_id) = world.sandbox(json!({}));
        let init = occupy(&world, &mut observer);
        let mut wire = world.connect();
        wire.call("use_sandbox", json!({ "sandbox_id": sandbox_id }));
        let worker = host::named(&world, host::WORKER)[0];
        host::stop(init);
        let sockets = host::sockets(worker);
        let id = wire.0.send(method, params).unwrap();
        // A terminal has one more, for its helper.
        let expected = sockets + if *method == "open_shell" { 2 } else { 1 };
        eventually("the worker has asked for a reaper", || host::sockets(worker) >= expected);
        (0..3).for_each(|_| drop(observer.call("hello", json!({}))));

        host::stop(worker);
        host::signal(init, Signal::CONT);
        eventually("the command runs", || host::named(&world, "sleep").len() == 1);
        let reaper = host::parent(host::named(&world, "sleep")[0]);
        eventually("its reaper has said so", || host::status(reaper, "State").unwrap().starts_with('S'));
        if is_cancelled && *method != "attach" {
            wire.0.send("cancel", &json!({ "id": id })).unwrap();
        } else {
            wire.0.stream().shutdown(std::net::Shutdown::Both).unwrap();
        }
        host::signal(worker, Signal::CONT);
        observer.call("hello", json!({}));
        all_sleeps_are_listed(&world, &mut observer);
    }
}

fn nor_does_one_that_is_cancelled_at_any_other_moment(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    for round in 0..sized(150, 1000) as u64 {
        let id = wire.0.send("run_command", &json!({ "command": "sleep", "args": ["600"] })).unwrap();
        std::thread::sleep(Duration::from_micros(round * 20 % 3000));
        wire.call("cancel", json!({ "id": id }));
    }
    eventually("no command is left", || host::named(&world, "sleep").is_empty());
    assert_eq!(wire.output("echo next"), "next");
}

fn file_calls_in_a_sandbox_that_is_destroyed_say_that_it_has_ended(mode: Mode) {
    let world = world_with(mode, NEVER_READY);
    let (mut wire, sandbox_id) = world.sandbox(json!({}));
    let (worker, init) = (host::named(&world, host::WORKER)[0], occupy(&world, &mut wire));
    host::stop(init);
    let calls = [("read_file", json!({ "path": "a" })), ("write_file", json!({ "path": "b", "content": "" }))];
    let sockets = host::sockets(worker);
    let ids = calls.map(|(method, params): (_, Value)| wire.0.send(method, &params).unwrap());
    eventually("both wait for init", || host::sockets(worker) >= sockets + ids.len());
    world.connect().call("destroy_sandbox", json!({ "sandbox_id": sandbox_id }));
    for line in BufReader::new(wire.0.stream()).lines().take(ids.len()) {
        let answer: Value = line.unwrap().parse().unwrap();
        assert_eq!(answer["error"]["data"]["kind"], json!(ErrorKind::NotFound), "{answer:#}");
    }
}

#[test]
fn the_cap_on_commands_counts_those_that_are_starting() {
    let world = world_with(Mode::User, NEVER_READY);
    world.run(&["--cow"], "touch change").success();
    let mut wires = [(); 5].map(|()| world.connect());
    let limits = wires[0].call("hello", json!({}))["limits"].take();
    let [cap, at_once] = ["running_processes", "requests_in_flight"].map(|name| limits[name].as_u64().unwrap());
    let sandbox_id = wires[0].call("list_sandboxes", json!({}))["sandboxes"][0]["sandbox_id"].take();
    wires.iter_mut().for_each(|wire| drop(wire.call("hello", json!({}))));
    eventually("the sandbox has stopped", || host::named(&world, host::INIT).is_empty());

    // Each waits for the stopped sandbox to start, which takes the supervisor.
    host::stop(world.daemon.id());
    let request = json!({ "command": "true", "sandbox_id": sandbox_id });
    let (last, others) = wires.split_last_mut().unwrap();
    assert_eq!(cap, at_once * others.len() as u64);
    for wire in others.iter_mut() {
        (0..at_once).for_each(|_| _ = wire.0.send("run_command", &request).unwrap());
        // It is answered once all before it have been read, and the next call once they have all begun.
        wire.call("cancel", json!({ "id": "none" }));
        last.call("hello", json!({}));
    }
    let refused = last.try_call("run_command", request);
    others.iter().for_each(|wire| wire.0.stream().shutdown(std::net::Shutdown::Both).unwrap());
    host::signal(world.daemon.id(), Signal::CONT);
    let refusal = refused.unwrap_err();
    assert!(refusal.to_string().contains("commands are running or starting"), "{refusal:?}");
}
