//! One command's round trip through a shell on a terminal, beside pexpect and tmux.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{in_blocks, time};
use super::setting::Setting;
use crate::shell::Run;

pub const WORK: &str = "`shell_exec` of `echo hi`";

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let mut shell_exec = echo_hi(setting)?;

    // Debian's pexpect is for Debian's Python, which need not be the first in PATH.
    let mut python = setting.command("/usr/bin/python3")?;
    python.args(["-c", include_str!("pexpect_peer.py")]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut python = python.spawn()?;
    let (mut ask, answers) = python.stdin.take().zip(python.stdout.take()).context("python has no pipes")?;
    let mut answers = BufReader::new(answers).lines();
    let pexpect = move || {
        writeln!(ask)?;
        Ok(answers.next().context("pexpect stopped")??.parse()?)
    };

    let tmux = Tmux::start(setting)?;
    let [ours, pexpect, keys] =
        in_blocks(setting.bursts(), [&mut shell_exec, &mut { pexpect }, &mut || tmux.echo_hi()])?;
    python.wait()?;
    let screen = tmux.command(&["capture-pane", "-p"])?.read()?;
    ensure!(screen.lines().any(|line| line == "hi"), "tmux's shell ran nothing: {screen}");

    let row = || Row::new(WORK, "ms", ours.clone());
    Ok(vec![
        row().beside("pexpect, no send delay", pexpect).target(Target::AtMost(1.5)).goal(1.2),
        row().beside("tmux send-keys, capture-pane", keys).target(Target::AtMost(0.25)),
    ])
}

/// Opens a shell in a new sandbox, and returns what times one command in it.
pub fn echo_hi(setting: &Setting) -> Result<impl FnMut() -> Result<f64>> {
    let mut wire = setting.connect()?;
    let id = wire.create(setting.spec(json!({})))?;
    let session = wire.open_shell(&id)?;
    Ok(move || time(|| wire.echo_hi(&session)))
}

/// A server on a socket of its own.
struct Tmux<'a>(&'a Setting);

impl<'a> Tmux<'a> {
    fn start(setting: &'a Setting) -> Result<Self> {
        let tmux = Self(setting);
        tmux.command(&["new-session", "-d", "env", "HISTFILE=", "bash", "--norc"])?.run()?;
        Ok(tmux)
    }

    /// It does not wait for the output to appear, which favours tmux.
    fn echo_hi(&self) -> Result<f64> {
        let mut send = self.command(&["send-keys", "echo hi", "Enter"])?;
        let mut capture = self.command(&["capture-pane", "-p"])?;
        time(|| send.run().and_then(|()| capture.read()))
    }

    fn command(&self, args: &[&str]) -> Result<Command> {
        let mut command = self.0.command("tmux")?;
        command.args(["-f", "/dev/null", "-S"]).arg(self.0.scratch().join("tmux.sock")).args(args);
        Ok(command)
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        let _ = self.command(&["kill-server"]).and_then(|mut command| command.run());
    }
}
