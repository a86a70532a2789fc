//! Kills at random moments, shortages, and clients that misbehave. Others go on, stored data stays whole, and
//! nothing is left behind.

use std::fs;
use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::Signal;
use sandboxd_client::{Client, Error};
use sandboxd_protocol::ErrorKind::{Io, LimitExceeded};
use sandboxd_tests::{Mode, PATIENCE, Wire, World, eventually, in_every_mode, in_privileged_modes, sized};
use serde_json::{Value, json};

use crate::cgroups::Delegated;
use crate::host;
use crate::support::{
    BRIEFLY_READY, Calls, OTHER, RESERVED, after, configure, contains, daemon_uid, sbx, text, world_after, world_with,
};

in_every_mode!(
    kills_at_random_moments_leave_nothing_and_lose_nothing,
    a_full_state_disk_is_an_error_and_loses_nothing,
    a_shortage_of_descriptors_is_an_error_and_passes,
    a_shortage_of_terminals_stays_in_its_sandbox,
);
in_privileged_modes!(clients_that_stall_or_vanish_hold_up_nobody);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Victim {
    Client,
    Init,
    Worker,
    Supervisor,
}

/// A stopped sandbox with an unapplied change, and a remembered answer.
fn store_data(world: &World) {
    let mut wire = world.connect();
    let spec = json!({ "workspace": world.workspace, "filesystem": { "copy_on_write": true } });
    let ran = wire.call("run_command", json!({ "command": "echo precious >kept", "sandbox": spec }));
    assert_eq!(ran["unapplied_changes"], true, "{ran:#}");
    let spec = json!({ "workspace": world.workspace, "approval": { "mode": "ask" } });
    let approval_id = wire.refusal("run_command", json!({ "command": "cargo test", "sandbox": spec })).approval_id;
    wire.call("resolve_approval", json!({ "approval_id": approval_id, "decision": "always" }));
}

fn check_stored_data(world: &World) {
    let mut wire = world.connect();
    // A worker that is still dying holds its changes for a moment.
    eventually("the changes are there", || {
        let listed = wire.call("list_sandboxes", json!({}));
        let kept = listed["sandboxes"].as_array().unwrap().iter().filter(|one| one["unapplied_changes"] == true);
        let mut diff = |one: &Value| wire.call("diff_changes", json!({ "sandbox_id": one["sandbox_id"] }));
        kept.filter(|one| text(&diff(one)["patch"]).contains("+precious\n")).count() == 1
    });
    assert_eq!(wire.call("list_rules", json!({}))["rules"][0]["prefix"], "cargo test");
    assert_ne!(wire.call("read_audit", json!({}))["entries"], json!([]));
}

/// One round of ordinary use. It fails only with an error that says something, and never by waiting.
fn use_daemon(world: &World, round: usize) -> Result<(), Error> {
    let mut wire = Wire(Client::over(world.socket_as(world.mode.uid()).map_err(|_| Error::Lost)?));
    let filesystem = json!({ "copy_on_write": round.is_multiple_of(3) });
    let spec = json!({ "workspace": world.workspace, "ephemeral": true, "filesystem": filesystem });
    let id = wire.try_call("create_sandbox", spec)?["sandbox_id"].take();
    wire.try_call("use_sandbox", json!({ "sandbox_id": id }))?;
    wire.try_call("run_command", json!({ "command": "setsid sleep 600 & seq 5000" }))?;
    wire.try_call("write_file", json!({ "path": format!("file-{round}"), "content": "text" }))?;
    let session_id = wire.try_call("open_shell", json!({ "shell": "sh" }))?["session_id"].take();
    wire.try_call("shell_exec", json!({ "session_id": session_id, "command": "echo hi" }))?;
    wire.try_call("destroy_sandbox", json!({ "sandbox_id": id, "discard": true })).map(drop)
}

/// Kills `victim` while three clients and an `sbx run` are at work.
fn kill_under_load(world: &World, victim: Victim, random: &mut TestRng) {
    let (is_over, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    let load = || {
        while !is_over.load(SeqCst) {
            let started = std::time::Instant::now();
            let result = use_daemon(world, rounds.fetch_add(1, SeqCst));
            assert!(started.elapsed() < PATIENCE, "{victim:?}: a call hung: {result:?}");
            assert!(victim != Victim::Client || result.is_ok(), "{result:?}");
        }
    };
    std::thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(load)));
        let mut command = world.sbx(&["run", "--", "sh", "-c", "setsid sleep 600 & sleep 600"]);
        let mut client = command.stderr(Stdio::null()).spawn().unwrap();
        // This waits for nothing: it chooses the moment.
        std::thread::sleep(Duration::from_micros(random.random_range(0..80_000)));
        eventually("there is one to kill", || {
            let mut found = match victim {
                Victim::Client => vec![client.id()],
                Victim::Supervisor => vec![world.daemon.id()],
                Victim::Worker => host::named(world, host::WORKER),
                Victim::Init => host::named(world, host::INIT),
            };
            found.retain(|pid| host::uid(*pid) != Some(OTHER));
            !found.is_empty() && host::try_signal(found[random.random_range(0..found.len())], Signal::KILL)
        });
        is_over.store(true, SeqCst);
        client.kill().and(client.wait()).unwrap();
    });
}

fn kills_at_random_moments_leave_nothing_and_lose_nothing(mode: Mode) {
    let Some(mut daemon) = Delegated::new(mode, BRIEFLY_READY) else { return };
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    store_data(&daemon.world);
    let mounts = host::mounts_beneath(&daemon.world.top);
    for victim in [Victim::Client, Victim::Init, Victim::Worker, Victim::Supervisor].repeat(sized(1, 25)) {
        let world = &daemon.world;
        let mut bystander = (mode != Mode::Rootless).then(|| Wire(Client::over(world.socket_as(OTHER).unwrap())));
        let held = bystander.as_mut().map(|wire| wire.start("echo ready; exec cat"));
        kill_under_load(world, victim, &mut random);
        if victim == Victim::Supervisor {
            let holds_process =
                |dir: &std::path::PathBuf| fs::read(dir.join("cgroup.procs")).is_ok_and(|pids| !pids.is_empty());
            eventually("its sandboxes have died", || !daemon.sandbox_cgroups().iter().any(holds_process));
            daemon.restart();
        } else if let Some(mut wire) = bystander {
            assert_eq!(wire.call("process_stats", json!({ "pid": held }))["status"], "running", "{victim:?}");
            assert_eq!(wire.output("echo unharmed"), "unharmed");
        }
        // A connection that was handed to a worker just as it died is lost with it.
        eventually("the daemon serves again", || use_daemon(&daemon.world, 1).is_ok());
        check_stored_data(&daemon.world);
    }
    let world = &daemon.world;
    eventually("no sandbox is left", || {
        host::named(world, host::INIT).is_empty() && daemon.sandbox_cgroups().is_empty()
    });
    eventually("no connection is left", || {
        host::sockets(world.daemon.id()) <= 1 + host::named(world, host::WORKER).len()
    });
    assert_eq!(host::mounts_beneath(&world.top), mounts);
}

fn a_full_state_disk_is_an_error_and_loses_nothing(mode: Mode) {
    let owner = crate::support::daemon_uid(mode);
    let disk =
        format!("mkdir $TOP/daemon/state; mount -t tmpfs -o size=1m,mode=700,uid={owner} tmpfs $TOP/daemon/state");
    let world = world_after(mode, &disk);
    store_data(&world);
    let (mut wire, id) = world.sandbox(json!({ "filesystem": { "copy_on_write": true } }));
    let running = wire.start("echo ready; exec cat");
    contains(text(&wire.run("head -c 2M /dev/zero >filler")["stderr"]), "No space left");

    // The log's last page has room for a few more entries.
    let refusal = (0..100).find_map(|_| wire.try_call("run_command", json!({ "command": "true" })).err());
    assert!(matches!(&refusal, Some(Error::Refused(error)) if error.is_errno("ENOSPC")), "{refusal:?}");
    let spec = json!({ "workspace": world.workspace, "filesystem": { "copy_on_write": true } });
    wire.refuses("create_sandbox", spec, Io, "no space left");
    assert_eq!(wire.call("process_stats", json!({ "pid": running }))["status"], "running");

    sbx(&world, &["rm", "--discard", &id]).success();
    assert_eq!(world.run(&[], "echo again").success(), "again");
    check_stored_data(&world);
}

fn a_shortage_of_descriptors_is_an_error_and_passes(mode: Mode) {
    let _turn = crate::support::descriptors_in_flight();
    // Each limit makes another step the one that fails.
    for limit in (200..).take(sized(3, 24)) {
        let world = World::with(mode, |command, top| {
            configure(command, top, BRIEFLY_READY);
            *command = after(&format!("ulimit -n {limit}"), daemon_uid(mode), command);
        });
        let (mut wire, _) = world.sandbox(json!({}));
        let at_rest = || host::descriptors(host::named(&world, host::WORKER)[0]);
        wire.output("true");
        eventually("no launcher is kept ready", || host::named(&world, host::INIT).len() == 1);
        let before = at_rest();

        let mut greedy = world.connect();
        for (method, params) in [
            ("create_sandbox", json!({ "ephemeral": true })),
            ("open_shell", json!({ "shell": "cat" })),
            ("run_command", json!({ "command": "exec cat", "wait": false, "open_stdin": true })),
        ] {
            greedy.output("true");
            let Some(Error::Refused(error)) = (0..limit).find_map(|_| greedy.try_call(method, params.clone()).err())
            else {
                panic!("{method} was never refused")
            };
            assert!(
                ["descriptors", "too many open files"].iter().any(|words| error.message.contains(words)),
                "{error:?}"
            );
            if mode != Mode::Rootless {
                assert_eq!(Wire(Client::over(world.socket_as(OTHER).unwrap())).output("echo unharmed"), "unharmed");
            }
            drop(greedy);
            eventually("the descriptors are back", || at_rest() <= before);
            greedy = world.connect();
        }
        assert_eq!(wire.output("echo again"), "again");
    }
}

fn a_shortage_of_terminals_stays_in_its_sandbox(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let holder =
        wire.start("for i in $(seq 300); do { exec {fd}<>/dev/ptmx; } 2>/dev/null || break; done; echo $i; cat");
    assert_eq!(wire.call("read_process_output", json!({ "pid": holder }))["data"], "257\n");
    wire.refuses("open_shell", json!({}), LimitExceeded, "no terminal left");
    world.connect().call("open_shell", json!({}));
    wire.call("kill_process", json!({ "pid": holder, "signal": "SIGKILL" }));
    eventually("the terminals are free", || wire.try_call("open_shell", json!({})).is_ok());
}

#[test]
fn descriptors_that_a_command_leaves_in_flight_stop_no_other_sandbox() {
    // The count is of a uid in all of the machine, so no other test has this one.
    const ALONE: u32 = 61003;
    let world = world_after(Mode::User, "ulimit -n 2048");
    let connect = || Wire(Client::over(world.socket_as(ALONE).unwrap()));
    let mut wire = connect();
    let created = wire.call("create_sandbox", json!({ "workspace": world.top.join("bin") }));
    wire.call("use_sandbox", json!({ "sandbox_id": created["sandbox_id"] }));
    let holder = wire.start("ulimit -n hard; exec ./probe park-descriptors");
    assert_eq!(wire.call("read_process_output", json!({ "pid": holder }))["data"], "ETOOMANYREFS\n");
    assert_eq!(connect().output("echo unharmed"), "unharmed");
}

fn clients_that_stall_or_vanish_hold_up_nobody(mode: Mode) {
    let world = world_with(mode, BRIEFLY_READY);
    let mut wire = world.connect();
    wire.output("true");
    let worker = host::named(&world, host::WORKER)[0];
    let request = |params: Value, method| format!("{}\n", json!({ "id": 1, "method": method, "params": params }));
    let flood = json!({ "command": "head -c 4M /dev/zero" });
    let stalls = [
        r#"{"id": 1, "method": "run_comm"#.to_owned(),
        request(flood, "run_command").repeat(4),
        request(json!({ "run": { "command": "yes" } }), "attach"),
        request(json!({ "run": { "command": "cat" } }), "attach") + "\x01\0\0\x10\0half a frame",
        request(json!({ "shell": { "shell": "yes" } }), "attach"),
        request(json!({}), "subscribe"),
    ];
    let stall = |bytes: &String| {
        let mut socket = world.socket_as(mode.uid()).unwrap();
        socket.write_all(bytes.as_bytes()).unwrap();
        socket
    };
    eventually("no launcher is kept ready", || host::named(&world, host::INIT).len() == 1);
    let before = host::descriptors(worker);
    let stalled: Vec<_> = stalls.iter().map(stall).collect();
    eventually("their commands run", || host::named(&world, "yes").len() == 2);
    assert_eq!(wire.output("echo served"), "served");
    drop(stalled);
    stalls.iter().cycle().take(sized(12, 600)).for_each(|bytes| drop(stall(bytes)));
    eventually("their sandboxes have gone", || host::named(&world, host::INIT).len() == 1);
    eventually("the descriptors are back", || host::descriptors(worker) <= before);
    assert_eq!(wire.output("echo served"), "served");
}

#[test]
fn a_lingering_socket_in_a_refused_connection_does_not_hold_the_supervisor() {
    let world = World::new(Mode::User);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut lingering = TcpStream::connect(server.local_addr().unwrap()).unwrap();
    lingering.set_nonblocking(true).unwrap();
    while lingering.write(&[0; 65536]).is_ok() {}
    rustix::net::sockopt::set_socket_linger(&lingering, Some(2 * PATIENCE)).unwrap();

    // While it is stopped, the connection comes to hold the last reference.
    host::signal(world.daemon.id(), Signal::STOP);
    let refused = world.socket_as(RESERVED).unwrap();
    let (mut space, fds) = ([MaybeUninit::uninit(); 64], [lingering.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
    rustix::net::sendmsg(&refused, &[IoSlice::new(b"\n")], &mut control, SendFlags::empty()).unwrap();
    drop(lingering);
    host::signal(world.daemon.id(), Signal::CONT);
    assert_eq!(world.connect().output("echo served"), "served");
}
