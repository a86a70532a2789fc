//! A daemon of a task's own, in a temporary directory. It ends with the task, however that ends.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

pub struct Daemon {
    child: Child,
    programs: PathBuf,
    dir: TempDir,
}

impl Daemon {
    /// Starts the `sandboxd` in `programs`, and returns when it is listening.
    pub fn start(programs: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("sbx-xtask-").tempdir()?;
        let log = dir.path().join("daemon.log");
        let mut command = Command::new(programs.join("sandboxd"));
        command.args(["--no-config", "--exit-with-stdin", "--socket"]).arg(dir.path().join("api.sock"));
        command.arg("--state-dir").arg(dir.path().join("state"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&log)?);
        let child = command.spawn().with_context(|| format!("start sandboxd in {}", programs.display()))?;
        let mut daemon = Self { child, programs: programs.to_owned(), dir };
        // It closes its output when it is listening, or by exiting.
        daemon.child.stdout.take().context("sandboxd has no output")?.read_to_end(&mut Vec::new())?;
        ensure!(daemon.socket().exists(), "the daemon did not start: {}", fs::read_to_string(log)?.trim());
        Ok(daemon)
    }

    /// The supervisor.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("api.sock")
    }

    pub fn state(&self) -> PathBuf {
        self.dir.path().join("state")
    }

    /// `sbx`, talking to this daemon.
    pub fn sbx(&self) -> Command {
        let mut command = Command::new(self.programs.join("sbx"));
        command.env("SBX_SOCKET", self.socket());
        command
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // `wait` closes its input, which stops it.
        let _ = self.child.wait();
    }
}
