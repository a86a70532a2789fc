//! The terminal helper and the proxy helper: what they can reach, when they run, and what their death ends.

use std::fs;
use std::io::{ErrorKind as IoKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, PATIENCE, Wire, World, eventually, in_every_mode};
use serde_json::{Value, json};

use crate::cgroups::Delegated;
use crate::host::{self, PROXY, TERMINAL};
use crate::support::{BRIEFLY_READY, Calls, command_uid, contains, has, text, world_with};

in_every_mode!(
    whatever_holds_a_terminal_or_a_proxied_socket_is_confined,
    a_helper_runs_only_while_it_is_needed,
    a_dead_terminal_helper_ends_its_terminals_and_nothing_else,
    a_dead_proxy_resets_its_connections_and_is_replaced,
    a_stalled_helper_holds_up_only_its_own_terminals,
    an_ended_terminal_is_searched_after_its_sandbox_and_helper_have_gone,
    helpers_are_charged_to_their_sandbox_and_take_none_of_its_processes,
    a_helper_that_has_no_sandbox_has_a_cgroup_of_its_own,
    a_start_that_fails_keeps_the_published_ports_for_the_next,
    a_read_that_is_cancelled_as_it_is_answered_loses_nothing,
    a_helper_waits_for_a_worker_that_is_behind,
    a_proxy_that_crashes_is_gone,
    a_port_is_free_for_the_next_sandbox_at_once,
    a_fetch_that_its_sandbox_does_not_outlast_says_so_and_is_logged,
);

fn open(wire: &mut Wire, params: Value) -> Value {
    wire.call("open_shell", params)["session_id"].take()
}

#[track_caller]
fn works(wire: &mut Wire, session_id: &Value) {
    let params = json!({ "session_id": session_id, "command": "echo hi", "timeout_secs": PATIENCE.as_secs() });
    has(&wire.call("shell_exec", params), json!({ "output": "hi\n" }));
}

#[track_caller]
fn only(world: &World, name: &str) -> u32 {
    let mut found = Vec::new();
    eventually(&format!("there is one {name}"), || {
        found = host::named(world, name);
        found.len() == 1
    });
    found[0]
}

/// A server on this machine's loopback, and a sandbox that reaches it as `server.test`.
fn with_server(world: &World, mut keys: Value) -> (TcpListener, u16, Wire) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    keys["network"] = json!({ "allow": [format!("server.test:{port}")], "hosts": { "server.test": "127.0.0.1" } });
    (server, port, world.sandbox(keys).0)
}

/// Starts a command that prints what `server` sends it, and returns its pid and the server's end.
fn connect(wire: &mut Wire, server: &TcpListener) -> (Value, TcpStream) {
    let port = server.local_addr().unwrap().port();
    (wire.start(&format!("exec 3<>/dev/tcp/server.test/{port}; echo ready; cat <&3")), server.accept().unwrap().0)
}

/// The daemon's processes that have a descriptor whose link in `/proc` is `chosen`.
fn holders(world: &World, chosen: impl Fn(&str) -> bool) -> Vec<u32> {
    let holds = |pid: &u32| {
        let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        links.filter_map(|link| link.path().read_link().ok()).any(|target| chosen(&target.to_string_lossy()))
    };
    host::descendants(world).into_iter().chain([world.daemon.id()]).filter(holds).collect()
}

/// The descriptor of the one directory that a terminal helper holds.
fn shared_dir(helper: u32) -> i32 {
    let is_dir = |fd: &i32| fs::metadata(format!("/proc/{helper}/fd/{fd}")).is_ok_and(|found| found.is_dir());
    let [fd] = Vec::from_iter((0..64).filter(is_dir))[..] else { panic!("it holds several directories") };
    fd
}

/// How `/proc` names each TCP socket of this machine's that has this port at its own end.
fn sockets_at(port: u16) -> Vec<String> {
    let table = fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    rows.filter(|row| row[1] == format!("0100007F:{port:04X}")).map(|row| format!("socket:[{}]", row[9])).collect()
}

fn whatever_holds_a_terminal_or_a_proxied_socket_is_confined(mode: Mode) {
    let world = World::with(mode, |daemon, _| _ = daemon.env("DUMMY_TOKEN", "dummy"));
    let secret = world.write("home/secret", "dummy");
    let (server, _, mut wire) = with_server(&world, json!({}));
    let session_id = open(&mut wire, json!({}));
    works(&mut wire, &session_id);
    let (_, connection) = connect(&mut wire, &server);
    let published = wire.call("publish_port", json!({ "host_port": 0, "port": 80 }))["host_port"].as_u64().unwrap();
    let sockets = [connection.peer_addr().unwrap().port(), published as u16].map(sockets_at).concat();

    let (terminal, proxy) = (only(&world, TERMINAL), only(&world, PROXY));
    assert_eq!(holders(&world, |link| link.ends_with("/ptmx")), [terminal]);
    assert_eq!(holders(&world, |link| sockets.iter().any(|socket| socket == link)), [proxy]);
    for helper in [terminal, proxy] {
        let field = |name| host::status(helper, name).unwrap();
        assert_eq!([field("Seccomp"), field("NoNewPrivs")], ["2", "1"]);
        for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
            assert_eq!(u64::from_str_radix(&field(set), 16), Ok(0), "{set}");
        }
        for ids in [field("Uid"), field("Gid")] {
            assert!(ids.split_whitespace().all(|id| id.parse() == Ok(command_uid(mode))), "{ids}");
        }
        assert_eq!(fs::read_dir(format!("/proc/{helper}/root")).unwrap().count(), 0);
        assert!(fs::read(format!("/proc/{helper}/environ")).unwrap().iter().all(|byte| *byte == 0));
    }
    #[cfg(target_arch = "x86_64")]
    check_what_a_helper_can_do(terminal, proxy, secret.to_str().unwrap());
    works(&mut wire, &session_id);
    assert!(secret.exists());
}

/// Has each helper make system calls, as a bug in it could.
#[cfg(target_arch = "x86_64")]
fn check_what_a_helper_can_do(terminal: u32, proxy: u32, secret: &str) {
    use libc::{AF_INET, AF_UNIX, AT_FDCWD, EACCES, EAFNOSUPPORT, ENOENT, ENOSYS, O_RDONLY, SOCK_STREAM};

    use crate::inject::Argument::*;
    use crate::inject::errno_of;

    let shared_dir = shared_dir(terminal);
    let open = |dir, path| (libc::SYS_openat, vec![Number(dir), Text(path), Number(O_RDONLY)]);
    let socket = |family| (libc::SYS_socket, vec![Number(family), Number(SOCK_STREAM), Number(0)]);
    let cases = [
        (terminal, open(shared_dir, "."), 0),
        (terminal, open(shared_dir, ".."), EACCES),
        (terminal, open(AT_FDCWD, secret), ENOENT),
        (terminal, (libc::SYS_fchmod, vec![Number(shared_dir), Number(0o755)]), ENOSYS),
        (terminal, socket(AF_INET), ENOSYS),
        (terminal, (libc::SYS_kill, vec![Number(proxy as i32), Number(0)]), ENOSYS),
        (proxy, (libc::SYS_fcntl, vec![Number(0), Number(libc::F_DUPFD_CLOEXEC), Number(0)]), 0),
        (proxy, (libc::SYS_fcntl, vec![Number(0), Number(libc::F_SETOWN), Number(1)]), libc::EPERM),
        (proxy, socket(AF_INET), 0),
        (proxy, socket(AF_UNIX), EAFNOSUPPORT),
        (proxy, open(AT_FDCWD, secret), ENOSYS),
        (proxy, (libc::SYS_execve, vec![Text("/missing"), Number(0), Number(0)]), ENOSYS),
    ];
    for (helper, (call, arguments), errno) in cases {
        assert_eq!(errno_of(helper, call, &arguments), errno, "system call {call} with {arguments:?}");
    }
}

fn a_helper_runs_only_while_it_is_needed(mode: Mode) {
    // The daemon is in a network with no way out, whatever the sandbox tries.
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    let world = World::new(mode);
    let count = || [TERMINAL, PROXY].map(|name| host::named(&world, name).len());
    let (mut wire, sandbox_id) = world.sandbox(json!({ "network": { "allow": ["server.test"] } }));
    wire.output("true");
    assert_eq!(count(), [0, 0]);

    // The kernel refuses this before there is a proxy to see it.
    let refused = wire.run("exec 3<>/dev/tcp/192.0.2.1/80");
    has(&refused["denials"][0], json!({ "kind": "network", "target": "192.0.2.1:80" }));
    let sessions = [(); 2].map(|()| open(&mut wire, json!({})));
    assert_eq!(count(), [1, 1]);
    sessions.iter().for_each(|session_id| _ = wire.call("shell_close", json!({ "session_id": session_id })));
    eventually("the last terminal has taken its helper with it", || count() == [0, 1]);

    open(&mut wire, json!({}));
    wire.call("destroy_sandbox", json!({ "sandbox_id": sandbox_id }));
    assert_eq!(count(), [0, 0]);
}

fn a_dead_terminal_helper_ends_its_terminals_and_nothing_else(mode: Mode) {
    let world = World::new(mode);
    let (server, _, mut wire) = with_server(&world, json!({}));
    let (command, mut connection) = connect(&mut wire, &server);
    let opened = wire.call("open_shell", json!({ "shell": "sh", "args": ["-c", "trap '' HUP; exec sleep 600"] }));
    let (helper, session) = (only(&world, TERMINAL), json!({ "session_id": opened["session_id"] }));
    let (mut other, _) = world.sandbox(json!({}));
    let bystander = open(&mut other, json!({}));
    let waiting = json!({ "session_id": opened["session_id"], "pattern": "never", "timeout_secs": PATIENCE.as_secs() });
    let waiting = wire.0.send("shell_expect", &waiting).unwrap();
    // As if it died with a command's file in place, under the name that the next helper tries first.
    let dir = fs::File::open(format!("/proc/{helper}/fd/{}", shared_dir(helper))).unwrap();
    let leave_file = move || {
        nix::unistd::setfsgid(command_uid(mode).into());
        nix::unistd::setfsuid(command_uid(mode).into());
        rustix::fs::openat(dir, "0", rustix::fs::OFlags::CREATE, 0o444.into()).unwrap();
    };
    std::thread::spawn(leave_file).join().unwrap();

    host::signal(helper, Signal::KILL);
    contains(wire.0.answer(waiting).unwrap_err().to_string(), "terminal helper has died");
    contains(text(&wire.wait(&opened["pid"])["warnings"][0]), "terminal helper has died");
    wire.refuses("shell_read", session.clone(), ErrorKind::Conflict, "open_shell");
    wire.call("shell_close", session);
    assert_eq!(host::named(&world, "sleep"), [0; 0]);

    works(&mut other, &bystander);
    let again = open(&mut wire, json!({}));
    works(&mut wire, &again);
    connection.write_all(b"alive\n").and_then(|()| connection.shutdown(std::net::Shutdown::Write)).unwrap();
    has(&wire.wait(&command), json!({ "exit_code": 0 }));
}

fn a_dead_proxy_resets_its_connections_and_is_replaced(mode: Mode) {
    let world = World::new(mode);
    let (server, _, mut wire) = with_server(&world, json!({}));
    let session_id = open(&mut wire, json!({}));
    let (command, mut connection) = connect(&mut wire, &server);
    connection.write_all(b"half").unwrap();
    wire.call("read_process_output", json!({ "pid": command, "offset": 6, "wait_ms": PATIENCE.as_millis() }));
    let address = wire.output("getent hosts server.test");
    let published = wire.call("publish_port", json!({ "host_port": 0, "port": 8000 }))["host_port"].as_u64().unwrap();
    let serve =
        "import socket; s = socket.create_server(('127.0.0.1', 8000)); print(flush=True); s.accept()[0].send(b'in')";
    wire.start(&format!("python3 -c \"{serve}\""));

    host::signal(only(&world, PROXY), Signal::KILL);
    // Neither end can take the break for the end of the data.
    assert_eq!(connection.read(&mut [0]).unwrap_err().kind(), IoKind::ConnectionReset);
    let outcome = wire.wait(&command);
    assert_eq!(outcome["exit_code"], 1);
    contains(text(&outcome["warnings"][0]), "network proxy died");

    works(&mut wire, &session_id);
    connect(&mut wire, &server);
    assert_ne!(wire.output("getent hosts server.test"), address);
    let mut answer = String::new();
    TcpStream::connect(("127.0.0.1", published as u16)).unwrap().read_to_string(&mut answer).unwrap();
    assert_eq!(answer, "in");
}

fn a_stalled_helper_holds_up_only_its_own_terminals(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let session_id = open(&mut wire, json!({}));
    let helper = only(&world, TERMINAL);
    host::signal(helper, Signal::STOP);
    let stalled = wire.0.send("shell_screen", &json!({ "session_id": session_id })).unwrap();

    wire.output("true");
    assert_eq!(wire.call("list_shells", json!({}))["shells"][0]["session_id"], session_id);
    let (mut other, _) = world.sandbox(json!({}));
    let bystander = open(&mut other, json!({}));
    works(&mut other, &bystander);
    host::signal(helper, Signal::CONT);
    wire.0.answer(stalled).unwrap();
}

fn an_ended_terminal_is_searched_after_its_sandbox_and_helper_have_gone(mode: Mode) {
    let world = world_with(mode, BRIEFLY_READY);
    let mut wire = world.connect();
    let opened = wire
        .call("open_shell", json!({ "shell": "printf", "args": [r"one\n\033[1mtwo\033[0m\nthree"], "sandbox": {} }));
    wire.wait(&opened["pid"]);
    eventually("only the worker is left", || host::descendants(&world).len() == 1);

    let mut call = |method, mut params: Value| {
        params["session_id"] = opened["session_id"].clone();
        wire.call(method, params)
    };
    has(&call("shell_expect", json!({ "pattern": "two" })), json!({ "matched": true, "output": "one\ntwo" }));
    assert_eq!(call("shell_screen", json!({}))["lines"].as_array().unwrap()[..4], ["one", "two", "three", ""]);
    has(&call("shell_read", json!({})), json!({ "output": "\nthree", "eof": true, "exit_code": 0 }));
    has(&call("shell_read", json!({})), json!({ "output": "" }));
    has(&call("shell_close", json!({})), json!({ "exit_code": 0 }));
    let raw = wire.call("read_process_output", json!({ "pid": opened["pid"] }));
    has(&raw, json!({ "data": "one\r\n\x1b[1mtwo\x1b[0m\r\nthree", "eof": true }));
    assert_eq!(host::named(&world, TERMINAL), [0; 0]);
}

fn helpers_are_charged_to_their_sandbox_and_take_none_of_its_processes(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let world = &daemon.world;
    // Init, a reaper and the shell.
    let (server, port, mut wire) = with_server(world, json!({ "limits": { "pids": 3 } }));
    let session_id = open(&mut wire, json!({ "args": ["--norc"] }));
    let line = format!("exec 3<>/dev/tcp/server.test/{port}; echo connected $?\n");
    wire.call("shell_write", json!({ "session_id": session_id, "input": line }));
    let expect = json!({ "session_id": session_id, "pattern": r"connected \d", "timeout_secs": PATIENCE.as_secs() });
    assert_eq!(wire.call("shell_expect", expect)["captures"][0], "connected 0");
    server.accept().unwrap();
    wire.refuses("run_command", json!({ "command": "true" }), ErrorKind::LimitExceeded, "--pids");

    let cgroups = |pid: u32| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let shell = cgroups(only(world, "bash"));
    contains(&shell, "/sbx-");
    assert_eq!([TERMINAL, PROXY].map(|name| cgroups(only(world, name))), [&*shell; 2]);
}

fn a_read_that_is_cancelled_as_it_is_answered_loses_nothing(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    // The helper answers the query only after it has taken in the word, which wakes the read first.
    let script = r"stty -echo -icanon; until [ -e go ]; do sleep 0.01; done
        printf 'word\033[6n'; read -d R; printf '\033[6n'; read -d R; touch answered; exec cat";
    let session_id = open(&mut wire, json!({ "args": ["-c", script] }));
    let read = json!({ "session_id": session_id, "wait_ms": PATIENCE.as_millis() });
    let waiting = wire.0.send("shell_read", &read).unwrap();
    wire.call("shell_screen", json!({ "session_id": session_id }));

    let worker = only(&world, host::WORKER);
    host::signal(worker, Signal::STOP);
    eventually("the worker has stopped", || host::status(worker, "State").unwrap().starts_with('T'));
    let cancel = wire.0.send("cancel", &json!({ "id": waiting })).unwrap();
    world.write("workspace/go", "");
    eventually("the helper has answered", || world.workspace.join("answered").exists());
    host::signal(worker, Signal::CONT);

    wire.0.answer(cancel).unwrap();
    let first = wire.0.answer(waiting).map(|result| result.get().to_owned()).unwrap_or_default();
    let second = wire.call("shell_read", json!({ "session_id": session_id }));
    assert_eq!(format!("{first} {second}").matches("word").count(), 1, "{first} {second}");
}

fn a_helper_waits_for_a_worker_that_is_behind(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let script = r"stty -echo -icanon; until [ -e go ]; do sleep 0.01; done
        printf '%2000s\033[6n'; read -d R; printf '\033[6n'; read -d R; touch answered; exec cat";
    let opened = wire.call("open_shell", json!({ "args": ["-c", script] }));
    // Together the answers are more than the channel holds.
    let read = json!({ "pid": opened["pid"], "wait_ms": PATIENCE.as_millis() });
    let reads = [(); 400].map(|()| wire.0.send("read_process_output", &read).unwrap());
    wire.call("shell_screen", json!({ "session_id": opened["session_id"] }));

    let worker = only(&world, host::WORKER);
    host::signal(worker, Signal::STOP);
    world.write("workspace/go", "");
    eventually("the helper has answered", || world.workspace.join("answered").exists());
    host::signal(worker, Signal::CONT);
    reads.into_iter().for_each(|read| contains(wire.0.answer(read).unwrap().get(), "        "));
}

fn a_proxy_that_crashes_is_gone(mode: Mode) {
    let world = World::new(mode);
    let (server, _, mut wire) = with_server(&world, json!({}));
    let (command, _connection) = connect(&mut wire, &server);
    host::signal(only(&world, PROXY), Signal::SEGV);
    contains(text(&wire.wait(&command)["warnings"][0]), "network proxy died");
}

/// The pause point: the worker asks for the helper while the supervisor is stopped, and is then stopped in turn.
fn a_helper_that_has_no_sandbox_has_a_cgroup_of_its_own(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, BRIEFLY_READY) else { return };
    let (world, mut wire) = (&daemon.world, daemon.world.connect());
    let opened = wire.call("open_shell", json!({ "shell": "true", "sandbox": {} }));
    wire.wait(&opened["pid"]);
    eventually("only the worker is left", || {
        host::descendants(world).len() == 1 && daemon.sandbox_cgroups().is_empty()
    });
    let worker = only(world, host::WORKER);
    host::stop(world.daemon.id());
    let call = wire.0.send("shell_screen", &json!({ "session_id": opened["session_id"] })).unwrap();
    (0..3).for_each(|_| drop(wire.call("hello", json!({}))));
    host::stop(worker);
    host::signal(world.daemon.id(), Signal::CONT);

    let helper = only(world, TERMINAL).to_string();
    let holds = |files: &[&str], value: &str| {
        let paths = daemon.sandbox_cgroups().into_iter().flat_map(|dir| files.iter().map(move |file| dir.join(file)));
        paths.filter_map(|path| fs::read_to_string(path).ok()).any(|text| text.trim() == value)
    };
    eventually("it is in a cgroup with limits", || {
        holds(&["cgroup.procs"], &helper)
            && holds(&["memory.max", "memory.limit_in_bytes"], "536870912")
            && holds(&["pids.max"], "16")
    });
    host::signal(worker, Signal::CONT);
    wire.0.answer(call).unwrap();
    eventually("the cgroup has gone with it", || daemon.sandbox_cgroups().is_empty());
}

fn a_start_that_fails_keeps_the_published_ports_for_the_next(mode: Mode) {
    // No other test can take a port here.
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    assert!(std::process::Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
    let world = World::new(mode);
    let needed = world.write("home/needed", "");
    let spec = json!({ "workspace": world.workspace, "filesystem": { "copy_on_write": true, "read": [needed] }, "network": { "publish": ["8001:80"] } });
    let (mut wire, _) = world.sandbox(spec);
    wire.call("unpublish_port", json!({ "host_port": 8001 }));
    [8002, 8003].into_iter().for_each(|port| _ = wire.call("publish_port", json!({ "host_port": port, "port": 80 })));
    wire.output("touch change");
    fs::remove_file(&needed).unwrap();
    wire.call("apply_changes", json!({}));
    contains(wire.refusal("run_command", json!({ "command": "true" })).message, "needed");

    let _taken = TcpListener::bind("127.0.0.1:8002").unwrap();
    world.write("home/needed", "");
    contains(text(&wire.run("true")["warnings"][0]), "8002");
    assert_eq!([8001, 8003].map(|port| TcpListener::bind(("127.0.0.1", port)).is_err()), [false, true]);
}

fn a_port_is_free_for_the_next_sandbox_at_once(mode: Mode) {
    let world = World::new(mode);
    let (mut first, mut second) = (world.connect(), world.connect());
    let publish = |port: &str| json!({ "ephemeral": true, "network": { "publish": [port] } });
    let port = first.call("create_sandbox", publish("0:80"))["ports"][0].take();
    // This holds the first sandbox's end open.
    let proxy = only(&world, PROXY);
    host::signal(proxy, Signal::STOP);
    drop(first);
    eventually("the first has ended", || second.call("list_sandboxes", json!({}))["sandboxes"] == json!([]));
    assert_eq!(second.call("create_sandbox", publish(text(&port)))["ports"][0], port);
}

fn a_fetch_that_its_sandbox_does_not_outlast_says_so_and_is_logged(mode: Mode) {
    let world = World::new(mode);
    let (server, port, mut wire) = with_server(&world, json!({}));
    let sandbox_id = wire.run("true")["sandbox_id"].take();
    let fetch = json!({ "url": format!("http://server.test:{port}/"), "timeout_secs": PATIENCE.as_secs() });
    let fetch = wire.0.send("fetch_url", &fetch).unwrap();
    let mut connection = server.accept().unwrap().0;
    connection.read_exact(&mut [0]).unwrap();
    world.connect().call("destroy_sandbox", json!({ "sandbox_id": sandbox_id }));
    contains(wire.0.answer(fetch).unwrap_err().to_string(), "has ended");
    contains(wire.call("read_audit", json!({})).to_string(), &format!("server.test:{port}"));
}
