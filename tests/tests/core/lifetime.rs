//! Nothing outlives its owner, and nothing of ours is left on the host.

use std::fs;
use std::process::{Child, Stdio};

use rustix::process::Signal;
use sandboxd_tests::{Mode, World, eventually, in_every_mode};
use serde_json::json;

use crate::cgroups::Delegated;
use crate::host;
use crate::support::{BRIEFLY_READY, Calls, descriptors_in_flight, sbx, spawn_until_ready, world_after};

in_every_mode!(
    a_killed_client_leaves_nothing,
    a_killed_worker_takes_its_sandboxes_with_it,
    a_dead_workers_successor_gets_only_the_connections_that_it_never_read,
    a_killed_supervisor_takes_everything_and_the_next_tidies_up,
    a_stopped_daemon_leaves_no_socket_process_or_cgroup,
    the_harness_removes_the_cgroups_of_a_daemon_that_was_killed,
    no_mount_appears_on_the_host,
);

/// A run with a child that has left its session and ignores polite signals, and the processes of its sandbox.
fn stubborn_run(world: &World) -> (Child, Vec<u32>) {
    let script = "trap '' TERM HUP; touch /tmp/file; setsid sleep 600 & echo ready; sleep 600";
    let (client, _) = spawn_until_ready(world.sbx(&["run", "--", "sh", "-c", script]).stderr(Stdio::null()));
    eventually("both children run", || host::named(world, "sleep").len() == 2);
    let workers = host::named(world, host::WORKER);
    (client, host::descendants(world).into_iter().filter(|pid| !workers.contains(pid)).collect())
}

fn all_end(processes: &[u32]) {
    eventually("the sandbox's processes have gone", || !processes.iter().any(|pid| host::is_alive(*pid)));
}

fn a_killed_client_leaves_nothing(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, BRIEFLY_READY) else { return };
    let world = &daemon.world;
    let files = || world.on_host("find .. -path ../daemon/state -prune -o -print | sort");
    let before = files();
    let (mut client, processes) = stubborn_run(world);
    assert!(!daemon.sandbox_cgroups().is_empty());
    client.kill().and(client.wait()).unwrap();
    all_end(&processes);
    eventually("only the worker is left", || host::descendants(world).len() == 1);
    eventually("the cgroups have gone", || daemon.sandbox_cgroups().is_empty());
    assert_eq!((sbx(world, &["ls", "-q"]).success(), files()), (String::new(), before));
}

fn a_killed_worker_takes_its_sandboxes_with_it(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let world = &daemon.world;
    world.sandbox(json!({})).0.start("echo ready; exec cat");
    let (mut client, processes) = stubborn_run(world);
    host::signal(host::named(world, host::WORKER)[0], Signal::KILL);
    assert_eq!(client.wait().unwrap().code(), Some(125));
    all_end(&processes);
    eventually("the cgroups have gone", || daemon.sandbox_cgroups().is_empty());
    assert_eq!(world.run(&[], "echo again").success(), "again");
}

fn a_dead_workers_successor_gets_only_the_connections_that_it_never_read(mode: Mode) {
    let _turn = descriptors_in_flight();
    let world = World::new(mode);
    world.connect().call("list_sandboxes", json!({}));
    let (supervisor, worker) = (world.daemon.id(), host::named(&world, host::WORKER)[0]);
    let hand_over = |worker| {
        host::stop(worker);
        let wire = world.connect();
        eventually("the connection waits for the worker", || host::has_descriptors_queued(worker));
        wire
    };

    // With more to hand over than its channel holds, the supervisor reaps the worker before it has heard it out.
    let (mut taken, crowd) = (hand_over(worker), 400);
    (0..crowd).for_each(|_| drop(world.connect()));
    eventually("the supervisor holds them", || host::descriptors(supervisor) > crowd);
    host::stop(supervisor);
    host::signal(worker, Signal::CONT);
    taken.call("list_sandboxes", json!({}));
    host::signal(worker, Signal::KILL);
    eventually("the worker has died", || !host::is_alive(worker));
    eventually("its threads have too", || host::status(worker, "Threads").unwrap() == "1");
    host::signal(supervisor, Signal::CONT);
    let lost = taken.try_call("list_sandboxes", json!({})).unwrap_err();
    assert!(lost.to_string().contains("connection to the daemon was lost"), "{lost:?}");

    world.connect().call("list_sandboxes", json!({}));
    let worker = host::named(&world, host::WORKER)[0];
    let mut untaken = hand_over(worker);
    let id = untaken.0.send("list_sandboxes", &json!({})).unwrap();
    host::signal(worker, Signal::KILL);
    untaken.0.answer(id).unwrap();
}

fn a_killed_supervisor_takes_everything_and_the_next_tidies_up(mode: Mode) {
    let Some(mut daemon) = Delegated::new(mode, "") else { return };
    let (mut client, _) = stubborn_run(&daemon.world);
    let processes = host::descendants(&daemon.world);
    let stored = daemon.world.top.join(format!("daemon/state/users/{}/stored", mode.uid()));
    fs::write(&stored, "data").unwrap();
    host::signal(daemon.world.daemon.id(), Signal::KILL);
    assert_ne!(client.wait().unwrap().code(), Some(0));
    all_end(&processes);
    assert!(!daemon.sandbox_cgroups().is_empty());

    let another_daemons = daemon.cgroups[0].path().join("sbx-00000000-1-1");
    fs::create_dir(&another_daemons).unwrap();
    daemon.restart();
    eventually("the leftovers have gone", || daemon.sandbox_cgroups() == std::slice::from_ref(&another_daemons));
    assert!(stored.exists());
    assert_eq!(daemon.world.run(&[], "echo again").success(), "again");
}

fn the_harness_removes_the_cgroups_of_a_daemon_that_was_killed(mode: Mode) {
    let Some(mut daemon) = Delegated::new(mode, "") else { return };
    let (mut client, _) = stubborn_run(&daemon.world);
    host::signal(daemon.world.daemon.id(), Signal::KILL);
    daemon.world.daemon.stop();
    assert!(daemon.sandbox_cgroups().is_empty());
    client.wait().unwrap();
}

fn a_stopped_daemon_leaves_no_socket_process_or_cgroup(mode: Mode) {
    let Some(mut daemon) = Delegated::new(mode, "") else { return };
    let (mut client, processes) = stubborn_run(&daemon.world);
    host::signal(daemon.world.daemon.id(), Signal::TERM);
    assert_ne!(client.wait().unwrap().code(), Some(0));
    daemon.world.daemon.stop();
    assert!(!processes.into_iter().any(host::is_alive));
    assert!(daemon.sandbox_cgroups().is_empty() && !daemon.world.daemon.socket().exists());
}

fn no_mount_appears_on_the_host(mode: Mode) {
    // As under systemd, where a mount in a copy of the namespace would spread back.
    let world = world_after(mode, "mount --make-rshared /");
    world.write("workspace/.git/hooks/hook", "");
    world.write("workspace/.env", "");
    world.write("home/.cargo/registry/file", "");
    let mounts = || fs::read_to_string(format!("/proc/{}/mountinfo", world.daemon.id())).unwrap();
    let (before, files) = (mounts(), world.on_host("find . ../home"));
    let (mut wire, _) = world.sandbox(json!({ "filesystem": { "hide": [".env", "missing"], "protect": ["absent"] } }));
    assert_eq!(wire.output("grep -c /workspace/.git/hooks /proc/self/mountinfo"), "1");
    assert_eq!((mounts(), world.on_host("find . ../home")), (before, files));
}
