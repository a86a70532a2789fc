//! Daemons in altered surroundings, the probe, and short forms of common calls and checks.

use std::fmt::Debug;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Finished, Mode, PATIENCE, USER, Wire, World, finish};
use serde_json::{Value, json};

/// The id of root's commands, unless the configuration names another.
pub const RESERVED: u32 = 65530;

/// A second ordinary user.
pub const OTHER: u32 = 61002;

/// Held by a test that parks many descriptors in a socket, or that lowers the limit on them. The kernel refuses to send
/// one once its user has more in flight, in all of the machine, than the sender's limit.
pub fn descriptors_in_flight() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A prelude that makes `$TOP/system`, which anyone may write to, the system directory `/usr/src`.
pub const DUMMY_SYSTEM_DIR: &str = "mkdir -m 777 $TOP/system; mount --bind $TOP/system /usr/src";

/// `command` as `uid`, in a mount namespace of its own in which root has first run the shell lines `prelude`.
///
/// There `$TOP` is [`World::top`], and `"$@"` is what will run.
pub fn after(prelude: &str, uid: u32, command: &Command) -> Command {
    let mut wrapped = Command::new("unshare");
    wrapped.args(["--mount", "sh", "-ec", &format!("TOP=${{HOME%/home}}\n{prelude}\nexec \"$@\""), "sh"]);
    wrapped.args(["setpriv", &format!("--reuid={uid}"), &format!("--regid={uid}"), "--clear-groups"]);
    wrapped.arg(command.get_program()).args(command.get_args()).stdin(Stdio::null());
    wrapped.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    wrapped.current_dir(command.get_current_dir().unwrap_or(Path::new("/")));
    wrapped
}

pub fn daemon_uid(mode: Mode) -> u32 {
    if mode == Mode::Rootless { USER } else { 0 }
}

pub fn command_uid(mode: Mode) -> u32 {
    if mode == Mode::Root { RESERVED } else { USER }
}

/// A world whose daemon was started [`after`] a prelude.
pub fn world_after(mode: Mode, prelude: &str) -> World {
    World::with(mode, |command, _| *command = after(prelude, daemon_uid(mode), command))
}

/// A world in which `top/disk` is also `/mnt`.
pub fn world_with_disk(mode: Mode) -> World {
    let uid = mode.uid();
    world_after(mode, &format!("install -d -o {uid} -g {uid} $TOP/disk; mount --bind $TOP/disk /mnt"))
}

/// A configuration for tests that wait until nothing of a sandbox is left, and so also for what was made ahead.
pub const BRIEFLY_READY: &str = "ready_for = '300ms'";

/// For tests that count launchers or cgroups.
pub const NEVER_READY: &str = "ready_sandboxes = 0";

pub fn world_with(mode: Mode, config: &str) -> World {
    World::with(mode, |command, top| configure(command, top, config))
}

pub fn configure(command: &mut Command, top: &Path, config: &str) {
    std::fs::write(top.join("config.toml"), config).unwrap();
    command.arg("--config").arg(top.join("config.toml"));
}

/// A lasting sandbox, as [`World::sandbox`], that can run the probe.
pub fn probing(world: &World, mut keys: Value) -> Wire {
    let mut read = keys["filesystem"]["read"].as_array().cloned().unwrap_or_default();
    read.push(json!(world.top.join("bin")));
    keys["filesystem"]["read"] = json!(read);
    keys["env"]["set"]["PATH"] = json!(format!("{}/bin:/usr/bin:/bin:/usr/sbin:/sbin", world.top.display()));
    world.sandbox(keys).0
}

pub trait Calls {
    /// The trimmed output of a line that must succeed.
    fn output(&mut self, line: &str) -> String;
    /// Runs the probe with each action, and compares its answer.
    fn probe(&mut self, cases: &[(&str, &str)]);
    /// Starts a line in the background with its input open, and returns its pid once it has printed something.
    fn start(&mut self, line: &str) -> Value;
    fn wait(&mut self, pid: &Value) -> Value;
    /// The call must fail with this kind, and a message that holds `words`.
    fn refuses(&mut self, method: &str, params: Value, kind: ErrorKind, words: &str);
}

impl Calls for Wire {
    #[track_caller]
    fn output(&mut self, line: &str) -> String {
        let ran = self.run(line);
        assert_eq!(ran["exit_code"], 0, "{line}: {ran:#}");
        text(&ran["stdout"]).trim().to_owned()
    }

    #[track_caller]
    fn probe(&mut self, cases: &[(&str, &str)]) {
        for (action, answer) in cases {
            assert_eq!(self.output(&format!("probe {action}")), *answer, "probe {action}");
        }
    }

    #[track_caller]
    fn start(&mut self, line: &str) -> Value {
        let pid = self.call("run_command", json!({ "command": line, "wait": false, "open_stdin": true }))["pid"].take();
        let first = self.call("read_process_output", json!({ "pid": pid, "wait_ms": PATIENCE.as_millis() }));
        assert_ne!(first["data"], "", "{line} printed nothing");
        pid
    }

    #[track_caller]
    fn wait(&mut self, pid: &Value) -> Value {
        self.call("wait_for_process", json!({ "pid": pid, "timeout_ms": PATIENCE.as_millis() }))
    }

    #[track_caller]
    fn refuses(&mut self, method: &str, params: Value, kind: ErrorKind, words: &str) {
        let error = self.refusal(method, params);
        assert!(error.kind == kind && error.message.contains(words), "wanted {kind:?} with `{words}`, got {error:?}");
    }
}

/// Starts a program, and returns once it has printed the line `ready`.
#[track_caller]
pub fn spawn_until_ready(command: &mut Command) -> (Child, BufReader<ChildStdout>) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let (mut output, mut line) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    output.read_line(&mut line).unwrap();
    assert_eq!(line, "ready\n");
    (child, output)
}

pub fn sbx(world: &World, args: &[&str]) -> Finished {
    finish(&mut world.sbx(args))
}

/// The program must have exited with `code`, with each of `words` in its error output.
#[track_caller]
pub fn failed(finished: &Finished, code: i32, words: &[&str]) {
    let says_so = words.iter().all(|word| finished.stderr.contains(word));
    assert!(finished.code == Some(code) && says_so, "wanted {code} and {words:?}, got {finished:#?}");
}

/// `value` must have each of the fields of `wanted`.
#[track_caller]
pub fn has(value: &Value, wanted: Value) {
    for (key, field) in wanted.as_object().unwrap() {
        assert_eq!(value.get(key), Some(field), "`{key}` in {value:#}");
    }
}

#[track_caller]
pub fn contains(whole: impl AsRef<str> + Debug, part: &str) {
    assert!(whole.as_ref().contains(part), "`{part}` is not in {whole:?}");
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub fn utf8(path: &Path) -> &str {
    path.to_str().unwrap()
}
