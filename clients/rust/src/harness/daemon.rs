//! A daemon of a test's own. It stops when it is dropped, and when the test's process dies.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{Client, Error, Result};

#[derive(Debug)]
pub struct Daemon {
    child: Child,
    /// What started it, until it is stopped.
    command: Option<AssertUnwindSafe<Command>>,
    socket: PathBuf,
    log: PathBuf,
    _dir: Option<TempDir>,
}

impl Daemon {
    /// Starts the installed `sandboxd` in a temporary directory, and returns when it is listening.
    pub fn start() -> Result<Self> {
        let dir = tempfile::tempdir().map_err(failed)?;
        let mut command = Command::new(built_program().map_or_else(crate::daemon_program, Ok)?);
        command.arg("--no-config");
        let mut daemon = Self::start_in(command, dir.path())?;
        daemon._dir = Some(dir);
        Ok(daemon)
    }

    /// Starts `command`, a `sandboxd` with options of the caller's, with `api.sock` and `state` in `dir`.
    pub fn start_in(mut command: Command, dir: &Path) -> Result<Self> {
        let (socket, log) = (dir.join("api.sock"), dir.join("daemon.log"));
        command.arg("--socket").arg(&socket).arg("--state-dir").arg(dir.join("state")).arg("--exit-with-stdin");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&log).map_err(failed)?);
        let child = command.spawn().map_err(failed)?;
        let mut daemon = Self { child, command: Some(AssertUnwindSafe(command)), socket, log, _dir: None };
        // It closes its output when it is listening, or by exiting.
        daemon.child.stdout.take().map(|mut output| output.read_to_end(&mut Vec::new())).transpose().map_err(failed)?;
        if daemon.log().contains("listening on") {
            Ok(daemon)
        } else {
            Err(Error::NoDaemon(format!("the daemon did not start: {}", daemon.log().trim())))
        }
    }

    pub fn connect(&self) -> Result<Client> {
        Client::connect(&self.socket)
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// The supervisor's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has written to standard error.
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Stops it in order, and returns when its sandboxes and their cgroups are gone.
    pub fn stop(&mut self) {
        // `wait` closes its input. It fails only if the child has been waited for elsewhere.
        let was_killed = self.child.wait().is_ok_and(|status| status.signal().is_some());
        // The cgroups of a daemon that was killed are removed only by the next one with its state.
        if let Some(mut command) = self.command.take().filter(|_| was_killed) {
            let _ = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().and_then(|mut next| next.wait());
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.stop();
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{}", self.log());
        }
    }
}

/// Cargo puts tests and examples one directory below the programs that it builds.
fn built_program() -> Option<PathBuf> {
    let own = std::env::current_exe().ok()?;
    let dir = own.parent().filter(|dir| dir.ends_with("deps") || dir.ends_with("examples"))?;
    Some(dir.with_file_name("sandboxd")).filter(|program| program.is_file())
}

fn failed(cause: io::Error) -> Error {
    Error::NoDaemon(sandboxd_protocol::Error::io("start a private daemon", cause).message)
}
