//! What each group of benchmarks starts with: a daemon and a workspace that no other group has used.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::sampling::Pace;
use super::wire::Wire;
use crate::daemon::Daemon;
use crate::shell;

/// All that either side inherits. Cargo's `LD_LIBRARY_PATH`, for one, would slow every `exec` outside the sandbox.
const VARIABLES: [&str; 6] = ["PATH", "HOME", "LANG", "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN"];

/// Long enough for the processors to go idle and their caches cold.
const PAUSE: Duration = Duration::from_millis(1500);

const FILES_PER_DIRECTORY: usize = 100;

/// How many samples the benchmarks take, and how large their inputs are.
#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Full,
    Quick,
}

pub struct Setting {
    pub daemon: Daemon,
    pub workspace: PathBuf,
    /// The environment of every command.
    pub variables: BTreeMap<&'static str, OsString>,
    programs: PathBuf,
    size: Size,
    scratch: TempDir,
}

impl Setting {
    pub fn new(programs: &Path, size: Size) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("sbx-bench-").tempdir()?;
        let workspace = scratch.path().join("workspace");
        fs::create_dir(&workspace)?;
        let daemon = Daemon::start(programs)?;
        let variables = VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))).collect();
        Ok(Self { daemon, workspace, variables, programs: programs.to_owned(), size, scratch })
    }

    /// A directory beside the workspace.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Makes an empty home directory beside the workspace.
    pub fn home(&self, name: &str) -> Result<PathBuf> {
        let home = self.scratch().join(name);
        fs::create_dir(&home)?;
        Ok(home)
    }

    pub fn second_daemon(&self) -> Result<Daemon> {
        Daemon::start(&self.programs)
    }

    pub fn size<T>(&self, full: T, quick: T) -> T {
        if self.size == Size::Quick { quick } else { full }
    }

    /// For work that takes milliseconds or less: 300 samples, back to back.
    pub fn bursts(&self) -> Pace {
        self.size(Pace::new(6, 50), Pace::new(2, 3)).warmed()
    }

    /// For work that takes a good part of a second or more: `samples` in all, in two blocks.
    pub fn few(&self, samples: usize) -> Pace {
        self.size(Pace::new(2, samples / 2), Pace::new(1, 1))
    }

    /// As [`Self::few`], with a pause before each sample, as a person or an agent makes between commands.
    pub fn paused(&self, samples: usize) -> Pace {
        self.few(samples).warmed().pausing(self.pause())
    }

    pub fn pause(&self) -> Duration {
        self.size(PAUSE, PAUSE / 10)
    }

    /// A program in the workspace. It is looked up now, so that the search is not timed.
    pub fn command(&self, program: impl AsRef<Path>) -> Result<Command> {
        let program = program.as_ref();
        let path = shell::find(program).with_context(|| format!("{} is not installed", program.display()))?;
        let mut command = Command::new(path);
        command.env_clear().envs(&self.variables);
        command.current_dir(&self.workspace).stdin(Stdio::null());
        Ok(command)
    }

    pub fn sbx(&self, args: &[&str]) -> Result<Command> {
        let mut command = self.command(self.programs.join("sbx"))?;
        command.env("SBX_SOCKET", self.daemon.socket()).args(args);
        Ok(command)
    }

    pub fn connect(&self) -> Result<Wire> {
        Wire::connect(&self.daemon)
    }

    /// The default profile on the workspace, with `keys` added.
    pub fn spec(&self, mut keys: Value) -> Value {
        keys["workspace"] = json!(self.workspace);
        keys
    }

    /// A connection whose default is a new lasting sandbox.
    pub fn lasting(&self, keys: Value) -> Result<Wire> {
        let mut wire = self.connect()?;
        let id = wire.create(self.spec(keys))?;
        wire.call("use_sandbox", json!({ "sandbox_id": id }))?;
        Ok(wire)
    }
}

/// Makes `count` small files under `top`, of which the first is `0/0`.
pub fn fill(top: &Path, count: usize) -> Result<()> {
    for index in 0..count {
        let dir = top.join((index / FILES_PER_DIRECTORY).to_string());
        if index % FILES_PER_DIRECTORY == 0 {
            fs::create_dir_all(&dir)?;
        }
        fs::write(dir.join(index.to_string()), "text\n")?;
    }
    // Otherwise the kernel would write them out during the measurement.
    Ok(rustix::fs::syncfs(fs::File::open(top)?)?)
}
