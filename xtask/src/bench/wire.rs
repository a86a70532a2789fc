//! A connection that speaks plain JSON, as any client could. Each helper checks that the work was really done.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::daemon::Daemon;

/// Longer than any call should take, even in a debug build.
pub const PATIENCE_SECS: u64 = 300;

pub struct Wire(BufReader<UnixStream>);

impl Wire {
    pub fn connect(daemon: &Daemon) -> Result<Self> {
        let stream = UnixStream::connect(daemon.socket()).context("connect to the daemon")?;
        stream.set_read_timeout(Some(Duration::from_secs(2 * PATIENCE_SECS)))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.send(method, params)?;
        self.answer().with_context(|| method.to_owned())
    }

    /// One request is in flight at a time, so all can have the same id.
    pub fn send(&mut self, method: &str, params: Value) -> Result<()> {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        Ok(self.0.get_ref().write_all(format!("{request}\n").as_bytes())?)
    }

    pub fn answer(&mut self) -> Result<Value> {
        let mut line = String::new();
        ensure!(self.0.read_line(&mut line)? > 0, "the daemon closed the connection");
        let mut answer: Value = serde_json::from_str(&line)?;
        if let Some(message) = answer["error"]["message"].as_str() {
            bail!("{message}");
        }
        Ok(answer["result"].take())
    }

    /// Makes a lasting sandbox, and returns its id.
    pub fn create(&mut self, spec: Value) -> Result<String> {
        text(&self.call("create_sandbox", spec)?["sandbox_id"])
    }

    pub fn destroy(&mut self, id: &str) -> Result<()> {
        self.call("destroy_sandbox", json!({ "sandbox_id": id, "discard": true })).map(drop)
    }

    /// `run_command`, which must succeed. Returns the output.
    pub fn run(&mut self, params: Value) -> Result<String> {
        let ran = self.call("run_command", params)?;
        ensure!(ran["exit_code"] == 0, "a command failed: {ran}");
        text(&ran["stdout"])
    }

    pub fn run_true(&mut self, sandbox_id: &str) -> Result<()> {
        self.run(json!({ "command": "/bin/true", "args": [], "sandbox_id": sandbox_id })).map(drop)
    }

    /// Opens a shell, waits until it has run a command, and returns its session.
    pub fn open_shell(&mut self, sandbox_id: &str) -> Result<String> {
        let session = text(&self.call("open_shell", json!({ "sandbox_id": sandbox_id }))?["session_id"])?;
        self.echo_hi(&session)?;
        Ok(session)
    }

    pub fn echo_hi(&mut self, session: &str) -> Result<()> {
        let done = self.call("shell_exec", json!({ "session_id": session, "command": "echo hi" }))?;
        ensure!(done["exit_code"] == 0 && text(&done["output"])?.trim() == "hi", "`echo hi` gave {done}");
        Ok(())
    }
}

fn text(value: &Value) -> Result<String> {
    Ok(value.as_str().with_context(|| format!("expected a string, not {value}"))?.to_owned())
}
