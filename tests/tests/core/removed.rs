//! The host moves or removes what a running sandbox or daemon stands on.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::os::unix::net::UnixListener;

use sandboxd_client::Client;
use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, Wire, World, eventually, finish, in_every_mode};
use serde_json::json;

use crate::support::{Calls, OTHER, after, configure, contains, daemon_uid, failed, sbx, text};

in_every_mode!(
    a_replaced_workspace_is_not_written_to_in_silence,
    a_replaced_grant_is_reported_once,
    a_removed_socket_comes_back,
    a_removed_state_directory_comes_back_or_the_error_names_the_step,
    a_second_daemon_names_the_first,
);

fn a_replaced_workspace_is_not_written_to_in_silence(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({}));
    let session_id = wire.call("open_shell", json!({}))["session_id"].take();
    world.on_host("cd ..; mv workspace old; mkdir workspace");
    for (method, params) in [
        ("run_command", json!({ "command": "touch new" })),
        ("write_file", json!({ "path": "new", "content": "" })),
        ("open_shell", json!({})),
        ("shell_exec", json!({ "session_id": session_id, "command": "touch new" })),
        ("shell_batch", json!({ "session_id": session_id, "steps": [{ "type": "exec", "command": "touch new" }] })),
    ] {
        wire.refuses(method, params, ErrorKind::Conflict, "was moved, removed or replaced");
    }
    failed(&sbx(&world, &["exec", &id, "--", "touch", "new"]), 125, &["put that back, or create another"]);
    assert_eq!(world.on_host("ls -A . ../old | grep -c new || :"), "0");

    world.on_host("cd ..; rmdir workspace; mv old workspace");
    wire.output("touch new");
    assert!(world.workspace.join("new").exists());
}

fn a_replaced_grant_is_reported_once(mode: Mode) {
    let world = World::new(mode);
    let granted = world.write("out/file", "").with_file_name("");
    let (mut wire, _) = world.sandbox(json!({ "filesystem": { "write": [granted] } }));
    world.on_host("mv ../out ../old; mkdir ../out");
    contains(text(&wire.run("true")["warnings"][0]), "/out was moved, removed or replaced");
    assert_eq!(wire.run("true").get("warnings").and_then(|all| all.get(0)), None);
}

fn a_removed_socket_comes_back(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({}));
    wire.output("echo kept >/tmp/file");
    let access = || world.daemon.socket().metadata().map(|socket| (socket.mode(), socket.uid(), socket.gid())).ok();
    let before = access();
    fs::remove_file(world.daemon.socket()).unwrap();
    eventually("the socket is back", || access().is_some());
    assert_eq!(access(), before);
    assert_eq!(sbx(&world, &["exec", &id, "--", "cat", "/tmp/file"]).success(), "kept");
}

fn a_removed_state_directory_comes_back_or_the_error_names_the_step(mode: Mode) {
    let world = World::new(mode);
    let state = world.top.join("daemon/state");
    for (removed, flag) in [(state.clone(), "--cow"), (state.join(format!("users/{}", mode.uid())), "--name=box")] {
        let id = sbx(&world, &["create", flag]).success();
        fs::remove_dir_all(removed).unwrap();
        let step = format!("`kill {}`", world.daemon.id());
        failed(&sbx(&world, &["exec", &id, "--", "true"]), 125, &["state directory", "`sbx rm`", &step]);
        sbx(&world, &["rm", "--discard", &id]).success();
        assert_eq!(world.run(&[], "echo again").success(), "again");
        contains(sbx(&world, &["audit"]).success(), "echo again");
    }
    assert_eq!(state.join("socket").read_link().unwrap(), world.daemon.socket());
}

fn a_second_daemon_names_the_first(mode: Mode) {
    let world = World::new(mode);
    let mut second = world.command("sandboxd");
    second.args(["--no-config", "--socket", "../daemon/second.sock", "--state-dir", "../daemon/state"]);
    failed(&finish(&mut after("", daemon_uid(mode), &second)), 1, &[&format!("`kill {}`", world.daemon.id())]);
}

#[test]
fn what_another_has_put_in_the_sockets_place_is_left_alone() {
    let mut world = World::new(Mode::Root);
    let (socket, other) = (world.daemon.socket().to_owned(), world.top.join("daemon/other.sock"));
    let _listener = UnixListener::bind(&other).unwrap();
    let inode = other.metadata().unwrap().ino();
    fs::rename(other, &socket).unwrap();
    let step = format!("`kill {}`", world.daemon.id());
    eventually("the log names the step", || world.daemon.log().contains(&step));
    world.daemon.stop();
    assert_eq!(socket.metadata().unwrap().ino(), inode);
}

#[test]
fn nothing_is_made_again_through_a_link_or_in_another_users_directory() {
    for is_link in [true, false] {
        let world = World::new(Mode::Root);
        let [own, planted] = ["daemon", "planted"].map(|name| world.top.join(name));
        let mut wire = world.connect();
        wire.call("hello", json!({}));
        if is_link {
            symlink(&world.home, &planted).unwrap();
        } else {
            fs::create_dir(&planted).and_then(|()| chown(&planted, Some(OTHER), None)).unwrap();
        }
        let exchange = rustix::fs::RenameFlags::EXCHANGE;
        rustix::fs::renameat_with(rustix::fs::CWD, &own, rustix::fs::CWD, &planted, exchange).unwrap();
        let log = || fs::read_to_string(planted.join("daemon.log")).unwrap();
        eventually("the log says why not", || log().contains("put the removed socket"));
        assert_eq!(fs::read_dir(&own).unwrap().count(), 0);
    }
}

#[test]
fn a_daemon_that_serves_other_pid_namespaces_waits_for_its_sandboxes_to_end() {
    let world = World::with(Mode::User, |daemon, top| configure(daemon, top, "allow_other_pid_namespaces = true"));
    let (mut wire, id) = world.sandbox(json!({}));
    fs::remove_file(world.daemon.socket()).unwrap();
    eventually("the log says why not", || world.daemon.log().contains("only when no sandbox runs"));
    assert!(!world.daemon.socket().exists());
    wire.call("destroy_sandbox", json!({ "sandbox_id": id }));
    eventually("the socket is back", || world.daemon.socket().exists());
}

#[test]
fn no_state_is_kept_where_a_running_sandbox_has_no_cover_or_could_have_planted_it() {
    let world = World::new(Mode::Root);
    let (mut wire, id) = world.sandbox(json!({}));
    let (state, step) = (world.top.join("daemon/state"), format!("`kill {}`", world.daemon.id()));
    let another_user = || Wire(Client::over(world.socket_as(OTHER).unwrap()));
    fs::remove_dir_all(&state).unwrap();
    another_user().refuses("hello", json!({}), ErrorKind::Busy, &step);
    assert!(!state.exists());

    wire.call("destroy_sandbox", json!({ "sandbox_id": id }));
    fs::create_dir_all(state.join("users")).unwrap();
    another_user().refuses("hello", json!({}), ErrorKind::Io, &step);
    fs::remove_dir(state.join("users")).unwrap();
    another_user().call("hello", json!({}));
}

#[test]
fn no_sandbox_starts_with_a_grant_above_a_path_that_the_daemon_will_make_again() {
    for removed in ["state directory", "socket"] {
        let world = World::with(Mode::Root, |daemon, top| configure(daemon, top, "allow_other_pid_namespaces = true"));
        let above = json!({ "filesystem": { "read": [world.top.join("daemon")] } });
        // This sandbox keeps the path from coming back during the test.
        let (mut wire, _) = world.sandbox(above.clone());
        match removed {
            "socket" => fs::remove_file(world.daemon.socket()).unwrap(),
            _ => fs::remove_dir_all(world.top.join("daemon/state")).unwrap(),
        }
        let error = wire.refusal("create_sandbox", above);
        assert_eq!(error.kind, ErrorKind::Busy, "{removed}: {error}");
        contains(error.message, "cannot be hidden until it is back");
    }
}
