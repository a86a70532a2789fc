//! Running other programs, with errors that name them.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Runs to the end, which must be a success.
    fn run(&mut self) -> Result<()>;
    /// As `run`, and returns standard output without its last line end.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("start {}", self.get_program().display()))?;
        succeeded(self, status)
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("start {}", self.get_program().display()))?;
        succeeded(self, output.status)?;
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The words that run a program as root with this environment: none, for root.
pub fn sudo() -> Result<Vec<String>> {
    if is_root() {
        return Ok(Vec::new());
    }
    find("sudo").context("this needs root, and sudo is missing; install it, or run the task as root")?;
    // sudo replaces PATH even when it keeps the rest.
    let path = format!("PATH={}", std::env::var("PATH").context("read PATH")?);
    Ok(["sudo", "--preserve-env", "--", "env", &path].map(str::to_owned).into())
}

pub fn as_root(program: impl AsRef<Path>) -> Result<Command> {
    let words = sudo()?;
    let Some((first, rest)) = words.split_first() else { return Ok(Command::new(program.as_ref())) };
    let mut command = Command::new(first);
    command.args(rest).arg(program.as_ref());
    Ok(command)
}

/// A program in `PATH`, or at an absolute path.
pub fn find(name: impl AsRef<Path>) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(&name)).find(|path| path.is_file())
}

fn succeeded(command: &Command, status: ExitStatus) -> Result<()> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    ensure!(
        status.success(),
        "`{}` failed with {status}",
        words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
    );
    Ok(())
}
