//! What the end-to-end tests share: a real daemon for each kind of caller, in a directory of the test's own.
//!
//! The tests need root, to run the privileged daemon and to be other users.

mod small_image;

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown, lchown};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{Gid, Uid};
use sandboxd_client::harness::Daemon;
use sandboxd_client::{Client, Error};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The ordinary user. The machine need not know it.
pub const USER: u32 = 61001;

/// How long a test waits for something that should happen at once. An emulated CPU needs this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Root calls the privileged daemon.
    Root,
    /// [`USER`] calls the privileged daemon.
    User,
    /// [`USER`] calls a daemon of their own.
    Rootless,
}

/// Turns each `fn name(mode: Mode)` into the tests `name::root`, `name::user` and `name::rootless`.
#[macro_export]
macro_rules! in_every_mode {
    ($($name:ident),* $(,)?) => {
        $($crate::in_modes!($name: root = Root, user = User, rootless = Rootless);)*
    };
}

/// As [`in_every_mode`], for the two modes with a privileged daemon.
#[macro_export]
macro_rules! in_privileged_modes {
    ($($name:ident),* $(,)?) => {
        $($crate::in_modes!($name: root = Root, user = User);)*
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! in_modes {
    ($name:ident: $($test:ident = $mode:ident),*) => {
        mod $name {
            $(#[test]
            fn $test() {
                super::$name($crate::Mode::$mode);
            })*
        }
    };
}

/// A daemon, and a home directory and an empty workspace that belong to its caller.
pub struct World {
    pub daemon: Daemon,
    pub mode: Mode,
    pub home: PathBuf,
    pub workspace: PathBuf,
    /// Holds those two, `bin` and `daemon`. The caller owns it, and a sandbox does not see it.
    pub top: PathBuf,
    _dir: TempDir,
}

/// A connection that speaks plain JSON, so that tests pin the names on the wire.
pub struct Wire(pub Client);

impl World {
    pub fn new(mode: Mode) -> Self {
        Self::with(mode, |_, _| {})
    }

    /// As [`Self::new`], but a rootless daemon has a range of ids too, as a privileged one always has.
    pub fn with_range(mode: Mode) -> Self {
        if mode == Mode::Rootless {
            give_user_a_range();
        }
        Self::new(mode)
    }

    /// `adjust` gets the daemon's command and [`Self::top`].
    pub fn with(mode: Mode, adjust: impl FnOnce(&mut Command, &Path)) -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests need root; run `cargo xtask test`");
        let dir = tempfile::Builder::new().prefix("sbx-test-").tempdir_in("/tmp").unwrap();
        let top = dir.path().canonicalize().unwrap();
        for name in ["", "home", "workspace", "bin", "daemon"] {
            fs::create_dir_all(top.join(name)).unwrap();
            fs::set_permissions(top.join(name), fs::Permissions::from_mode(0o755)).unwrap();
            chown(top.join(name), Some(mode.uid()), Some(mode.uid())).unwrap();
        }
        install_programs(&top.join("bin"));
        let daemon = start_daemon(mode, &top, adjust);
        Self { daemon, mode, home: top.join("home"), workspace: top.join("workspace"), top, _dir: dir }
    }

    /// Stops the daemon if it still runs, and starts another with the same state.
    pub fn restart(&mut self) {
        self.daemon.stop();
        self.daemon = start_daemon(self.mode, &self.top, |_, _| {});
    }

    /// A program that runs as the caller, in the workspace, with a plain environment that names this daemon.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        plain_environment(&mut command, &self.top);
        command.env("SBX_SOCKET", self.daemon.socket()).current_dir(&self.workspace).stdin(Stdio::null());
        command.uid(self.mode.uid()).gid(self.mode.uid());
        command
    }

    pub fn sbx(&self, args: &[&str]) -> Command {
        let mut command = self.command(self.top.join("bin/sbx"));
        command.args(args);
        command
    }

    /// `sbx run FLAGS -- bash -c SCRIPT`.
    pub fn run(&self, flags: &[&str], script: &str) -> Finished {
        finish(self.sbx(&["run"]).args(flags).args(["--", "bash", "-c", script]))
    }

    /// Runs a script as the caller, outside any sandbox. It must succeed.
    pub fn on_host(&self, script: &str) -> String {
        finish(self.command("bash").args(["-ec", script])).success()
    }

    /// Writes a file of the caller's, with its directories, from [`Self::top`].
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.top.join(path);
        let content = content.as_ref();
        // With the caller's ids and root's rights, so that a command that waits for the file never finds it root's.
        let write = || {
            rustix::thread::set_thread_res_gid(None, Gid::from_raw(self.mode.uid()), None).unwrap();
            let rights = rustix::thread::capabilities(None).unwrap();
            rustix::thread::set_thread_res_uid(None, Uid::from_raw(self.mode.uid()), None).unwrap();
            rustix::thread::set_capabilities(None, rights).unwrap();
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, content))
        };
        std::thread::scope(|scope| scope.spawn(write).join().unwrap()).unwrap();
        let owner = Some(self.mode.uid());
        for part in path.ancestors().take_while(|part| *part != self.top) {
            match lchown(part, owner, owner) {
                // A command that was waiting for the file may have removed it already.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound && part == path => {}
                result => result.unwrap(),
            }
        }
        path
    }

    pub fn connect(&self) -> Wire {
        Wire(Client::over(self.socket_as(self.mode.uid()).unwrap()))
    }

    /// A bare connection with a user's credentials.
    pub fn socket_as(&self, uid: u32) -> std::io::Result<UnixStream> {
        // To the kernel, credentials belong to a thread.
        let connect = || {
            let (user, group) = (Uid::from_raw(uid), Gid::from_raw(uid));
            rustix::thread::set_thread_groups(&[])?;
            rustix::thread::set_thread_res_gid(group, group, group)?;
            rustix::thread::set_thread_res_uid(user, user, user)?;
            UnixStream::connect(self.daemon.socket())
        };
        let stream = std::thread::scope(|scope| scope.spawn(connect).join().unwrap())?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    /// A connection whose default is a new lasting sandbox on the workspace, with `keys` added to its spec.
    pub fn sandbox(&self, mut keys: Value) -> (Wire, String) {
        let mut wire = self.connect();
        keys["workspace"] = json!(self.workspace);
        keys["caller_env"] = keys.get("caller_env").cloned().unwrap_or_else(|| json!({ "HOME": self.home }));
        let id = wire.call("create_sandbox", keys)["sandbox_id"].as_str().unwrap().to_owned();
        wire.call("use_sandbox", json!({ "sandbox_id": id }));
        (wire, id)
    }
}

impl Mode {
    /// The caller's uid and gid.
    pub fn uid(self) -> u32 {
        if self == Self::Root { 0 } else { USER }
    }
}

impl Wire {
    pub fn try_call(&mut self, method: &str, params: Value) -> Result<Value, Error> {
        let id = self.0.send(method, &params)?;
        Ok(serde_json::from_str(self.0.answer(id)?.get())?)
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        match self.try_call(method, params) {
            Ok(result) => result,
            Err(error) => panic!("{method} failed: {error:?}"),
        }
    }

    /// The error that the daemon must answer with.
    #[track_caller]
    pub fn refusal(&mut self, method: &str, params: Value) -> sandboxd_protocol::Error {
        match self.try_call(method, params) {
            Err(Error::Refused(error)) => error,
            other => panic!("{method} was not refused: {other:?}"),
        }
    }

    /// `run_command` of a line in the connection's default sandbox.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> Value {
        self.call("run_command", json!({ "command": line, "timeout_secs": PATIENCE.as_secs() }))
    }
}

/// How a program ended.
#[derive(Debug)]
pub struct Finished {
    /// `None` after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Its output, trimmed. It must have succeeded.
    #[track_caller]
    pub fn success(&self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout.trim().to_owned()
    }
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

pub fn finish(command: &mut Command) -> Finished {
    command.output().unwrap().into()
}

/// Waits for something that gives no event, such as a directory going away.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// For a test that has to get something done before a timer of the daemon's runs out. `attempt` gets the timer's
/// seconds, and returns `None` if it was too late. It is then tried with more, so a stall costs only time.
#[track_caller]
pub fn ahead_of_timer<T>(attempt: impl FnMut(f64) -> Option<T>) -> T {
    [0.5, 2.0, 8.0, 32.0].into_iter().find_map(attempt).expect("every attempt was too late")
}

/// Gives this thread and its children mounts of their own, so that what it mounts cannot outlive the test.
pub fn unshare_mounts() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
}

/// The first uid and gid that [`give_user_a_range`] gives.
pub const RANGE: u32 = 700_000_000;

/// Gives this thread and its children account files of their own, in which [`USER`] has a name and a range of ids. A
/// rootless daemon that starts afterwards has that range.
pub fn give_user_a_range() {
    unshare_mounts();
    let (dir, range) = (tempfile::tempdir().unwrap(), format!("{USER}:{RANGE}:65536\n"));
    let accounts =
        fs::read_to_string("/etc/passwd").unwrap() + &format!("tester:x:{USER}:{USER}::/nonexistent:/bin/sh\n");
    // The files keep their names on this tmpfs, since nothing can be mounted on a mount of a removed file.
    rustix::mount::mount("tmpfs", dir.path(), "tmpfs", MountFlags::empty(), None).unwrap();
    for (name, content) in [("passwd", &accounts), ("subuid", &range), ("subgid", &range)] {
        fs::write(dir.path().join(name), content).unwrap();
        rustix::mount::mount_bind(dir.path().join(name), Path::new("/etc").join(name)).unwrap();
    }
    rustix::mount::unmount(dir.path(), UnmountFlags::DETACH).unwrap();
}

/// Runs a test in a world where `dir`, from [`World::top`], is a disk with room for 256 KiB.
pub fn with_small_disk(mode: Mode, dir: &str, test: impl FnOnce(&World)) {
    unshare_mounts();
    let mut world = World::with(mode, |_, top| {
        // The privileged daemon's state is root's.
        let owner = if dir.starts_with("daemon") && mode != Mode::Rootless { 0 } else { mode.uid() };
        let options = CString::new(format!("size=256k,mode=755,uid={owner},gid={owner}")).unwrap();
        fs::create_dir_all(top.join(dir)).unwrap();
        rustix::mount::mount("tmpfs", top.join(dir), "tmpfs", MountFlags::empty(), &*options).unwrap();
    });
    test(&world);
    world.daemon.stop();
    rustix::mount::unmount(world.top.join(dir), UnmountFlags::DETACH).unwrap();
}

/// The directory that cargo built the programs into.
pub fn built_programs() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

/// `full` under `cargo xtask stress`, which names the directory of a release build in `SBX_STRESS`.
pub fn sized(quick: usize, full: usize) -> usize {
    if std::env::var_os("SBX_STRESS").is_some() { full } else { quick }
}

/// Puts the programs where any user can run them, which the build directory may not be.
fn install_programs(bin: &Path) {
    for name in ["sandboxd", "sbx", "probe"] {
        let release = std::env::var_os("SBX_STRESS").filter(|_| name != "probe");
        let built = release.map_or_else(built_programs, PathBuf::from).join(name);
        // A copy made by this process could still be open in another thread's child, and fail with ETXTBSY.
        if fs::hard_link(&built, bin.join(name)).is_err() {
            let copied = Command::new("cp").arg(&built).arg(bin).status().unwrap();
            assert!(copied.success(), "{} is not built; run `cargo build --workspace`", built.display());
        }
    }
}

fn plain_environment(command: &mut Command, top: &Path) {
    let path = format!("{}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", top.display());
    command.env_clear().env("PATH", path).env("HOME", top.join("home")).env("LANG", "C.UTF-8").env("TERM", "xterm");
}

fn start_daemon(mode: Mode, top: &Path, adjust: impl FnOnce(&mut Command, &Path)) -> Daemon {
    let mut command = Command::new(top.join("bin/sandboxd"));
    plain_environment(&mut command, top);
    match mode {
        Mode::Rootless => command.uid(USER).gid(USER),
        Mode::Root | Mode::User => command.args(["--socket-mode", "666"]),
    };
    adjust(&mut command, top);
    if command.get_args().all(|argument| argument != "--config") {
        command.arg("--no-config");
    }
    Daemon::start_in(command, &top.join("daemon")).unwrap()
}
