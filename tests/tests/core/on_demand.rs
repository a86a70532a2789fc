//! With no daemon running, `sbx` starts one of the user's own.

use std::fs;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use sandboxd_client::harness::Daemon;
use sandboxd_tests::{Finished, Mode, World, ahead_of_timer, eventually, finish, in_every_mode, in_modes};
use serde_json::json;

use crate::host;
use crate::support::{after, command_uid, failed, utf8};

in_modes!(ten_clients_at_once_start_one_daemon: root = Root, rootless = Rootless);
in_every_mode!(an_idle_daemon_leaves_and_one_with_a_sandbox_stays);

/// Stops the daemons that `sbx` has started in this world.
struct Started<'a>(&'a World);

impl Started<'_> {
    fn supervisors(&self) -> Vec<u32> {
        let state = self.0.home.join(".local/state/sandboxd");
        let names_it = |pid: &u32| {
            let command_line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            command_line.split('\0').any(|word| word == utf8(&state))
        };
        let all: Vec<u32> = host::all().filter(names_it).collect();
        // A child has its parent's command line for a moment.
        let is_child = |pid| host::status(pid, "PPid").is_none_or(|parent| all.contains(&parent.parse().unwrap()));
        all.iter().copied().filter(|pid| !is_child(*pid)).collect()
    }

    fn stop(&self, signal: Signal) {
        for pid in self.supervisors() {
            host::signal(pid, signal);
            eventually("the daemon has stopped", || !host::is_alive(pid));
        }
    }
}

impl Drop for Started<'_> {
    fn drop(&mut self) {
        self.stop(Signal::TERM);
    }
}

/// `sbx` with no socket named, where this machine's own daemon and service manager cannot be found.
fn unguided(world: &World, args: &[&str]) -> Command {
    let mut command = world.sbx(args);
    command.env_remove("SBX_SOCKET").env("XDG_RUNTIME_DIR", &world.home).env("API_TOKEN", "dummy-secret");
    after("mount -t tmpfs tmpfs /run", world.mode.uid(), &command)
}

fn ten_clients_at_once_start_one_daemon(mode: Mode) {
    let world = World::new(mode);
    let started = Started(&world);
    let start = || unguided(&world, &["run", "--", "id", "-u"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    for client in [(); 10].map(|()| start().unwrap()) {
        assert_eq!(Finished::from(client.wait_with_output().unwrap()).success(), command_uid(mode).to_string());
    }
    let supervisors = started.supervisors();
    assert_eq!(supervisors.len(), 1);
    assert_eq!(finish(&mut unguided(&world, &["ps", "-a"])).success().lines().count(), 1 + 10);
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", supervisors[0])).unwrap();
    assert!(read("cmdline").contains("--exit-when-idle") && !read("environ").contains("dummy-secret"));

    // A socket that was left behind does not stop the next.
    started.stop(Signal::KILL);
    assert_eq!(finish(&mut unguided(&world, &["run", "--", "echo", "again"])).success(), "again");
}

#[test]
fn a_named_socket_or_a_shared_directory_starts_no_daemon() {
    let world = World::new(Mode::Rootless);
    let started = Started(&world);
    failed(&finish(unguided(&world, &["ls"]).env("SBX_SOCKET", "nothing.sock")), 125, &["nothing.sock"]);
    world.on_host("mkdir -m 777 ~/sandboxd");
    failed(&finish(&mut unguided(&world, &["ls"])), 125, &["not yours alone"]);
    assert_eq!(started.supervisors(), [0; 0]);
}

#[test]
fn a_client_without_the_variables_of_a_login_shares_its_daemon() {
    let world = World::new(Mode::Rootless);
    let started = Started(&world);
    world.on_host("mkdir -m 700 ~/run");
    let login = format!("/run/user/{}", world.mode.uid());
    let prelude = format!("mount -t tmpfs tmpfs /run; mkdir -p {login}; mount --bind $HOME/run {login}");
    let sbx = |args: &[&str], adjust: &dyn Fn(&mut Command) -> &mut Command| {
        let mut command = world.sbx(args);
        finish(&mut after(&prelude, world.mode.uid(), adjust(command.env_remove("SBX_SOCKET")))).success()
    };
    let id = sbx(&["create"], &|bare| bare);
    // With no link in a state directory to lead to it.
    let elsewhere = world.home.join("elsewhere");
    assert_eq!(sbx(&["ls", "-q"], &|it| it.env("XDG_RUNTIME_DIR", &login).env("XDG_STATE_HOME", &elsewhere)), id);
    assert_eq!(sbx(&["ls", "-q"], &|it| it.env("XDG_STATE_HOME", &elsewhere)), id);
    let environment = fs::read_to_string(format!("/proc/{}/environ", started.supervisors()[0])).unwrap();
    assert!(environment.contains(&format!("XDG_RUNTIME_DIR={login}")));
}

#[test]
fn a_directory_in_tmp_that_others_can_write_is_not_used() {
    let world = World::new(Mode::Rootless);
    let uid = world.mode.uid();
    world.on_host("mkdir -m 700 ~/run; mkdir -m 777 ~/open");
    // The client finds this `sandboxd`, which only says how it was started.
    let fake = world.write("home/bin/sandboxd", "#!/bin/sh\necho \"$@\" >&2\n");
    world.on_host("chmod +x ~/bin/sandboxd; cp \"$(command -v sbx)\" ~/bin");
    let prelude = format!(
        "mount -t tmpfs tmpfs /run; mkdir -p /run/user/{uid} /run/tmp/sandboxd-{uid} /run/tmp/bin; \
        mount --bind $HOME/run /run/user/{uid}; mount --bind $HOME/open /run/tmp/sandboxd-{uid}; \
        mount --bind {} /run/tmp/bin; mount --rbind /run/tmp /tmp; unset HOME",
        utf8(fake.parent().unwrap())
    );
    let mut sbx = world.command("/tmp/bin/sbx");
    let started = finish(&mut after(&prelude, uid, sbx.arg("ls").env_remove("SBX_SOCKET")));
    failed(&started, 125, &[&format!("--state-dir /run/user/{uid}/sandboxd/state")]);
}

#[test]
fn the_system_daemon_is_preferred() {
    let world = World::new(Mode::User);
    let started = Started(&world);
    let (_, id) = world.sandbox(json!({}));
    let system = "mount -t tmpfs tmpfs /run; mkdir /run/sandboxd; ln -s $TOP/daemon/api.sock /run/sandboxd";
    let mut command = world.sbx(&["ls", "-q"]);
    command.env_remove("SBX_SOCKET").env("XDG_RUNTIME_DIR", &world.home);
    assert_eq!(finish(&mut after(system, world.mode.uid(), &command)).success(), id);
    assert_eq!(started.supervisors(), [0; 0]);
}

fn an_idle_daemon_leaves_and_one_with_a_sandbox_stays(mode: Mode) {
    let (world, id, secs) = ahead_of_timer(|secs| {
        let world = World::with(mode, |command, _| _ = command.args(["--exit-when-idle", &format!("{secs}s")]));
        let created = finish(&mut world.sbx(&["create"]));
        (created.code == Some(0)).then(|| (world, created.success(), secs))
    });

    // This one is younger, so the other's time has passed too when it leaves.
    let mut command = world.command("sandboxd");
    command.args(["--no-config", "--exit-when-idle", &format!("{}s", 2.0 * secs)]);
    let unused = Daemon::start_in(command, &world.workspace).unwrap();
    eventually("the unused daemon has left", || !host::is_alive(unused.id()));
    assert!(!unused.socket().exists());

    world.connect().call("destroy_sandbox", json!({ "sandbox_id": id }));
    eventually("the daemon has left", || !host::is_alive(world.daemon.id()));
    assert!(!world.daemon.socket().exists());
}
