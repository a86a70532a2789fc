//! Finding a marker after much output on a terminal, beside only reading that output and dropping it.

use std::fs::{self, File};
use std::io::{Read, Write};

use anyhow::{Result, ensure};
use rustix::pty::OpenptFlags;
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{in_blocks, time};
use super::setting::Setting;
use super::wire::{PATIENCE_SECS, Wire};

/// The clock starts at the line that this waits for.
const SCRIPT: &str = "read go; cat log; echo finished-42";
const LINE: &str = "   Compiling something v1.2.3 (/home/somebody/projects/something/crates/some)\n";

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let mebibytes = setting.size(40, 1);
    let log = LINE.repeat((mebibytes << 20) / LINE.len());
    fs::write(setting.workspace.join("log"), &log)?;
    let mut wire = setting.lasting(json!({}))?;
    let [ours, drained] = in_blocks(setting.few(6), [&mut || expect(&mut wire), &mut || drain(setting, log.len())])?;
    let row = Row::new(format!("A marker after {mebibytes} MiB on a PTY"), "ms", ours);
    Ok(vec![row.beside("only draining the PTY", drained).target(Target::AtMost(1.25))])
}

fn expect(wire: &mut Wire) -> Result<f64> {
    let session = wire.call("open_shell", json!({ "shell": "sh", "args": ["-c", SCRIPT] }))?["session_id"].take();
    let elapsed = time(|| {
        wire.call("shell_write", json!({ "session_id": session, "input": "\n" }))?;
        let params = json!({ "session_id": session, "pattern": r"finished-\d+", "timeout_secs": PATIENCE_SECS });
        let found = wire.call("shell_expect", params)?;
        ensure!(found["matched"] == true, "the marker was not found: {}", found["reason"]);
        Ok(())
    })?;
    wire.call("shell_close", json!({ "session_id": session }))?;
    Ok(elapsed)
}

fn drain(setting: &Setting, least: usize) -> Result<f64> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut master = File::from(rustix::pty::openpt(flags)?);
    rustix::pty::unlockpt(&master)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut shell = setting.command("sh")?.args(["-c", SCRIPT]).stdin(slave.try_clone()?).stdout(slave).spawn()?;
    let (mut buffer, mut total) = (vec![0; 64 << 10], 0);
    let elapsed = time(|| {
        master.write_all(b"\n")?;
        // A terminal ends with EIO.
        while let Ok(count @ 1..) = master.read(&mut buffer) {
            total += count;
        }
        Ok(())
    })?;
    ensure!(shell.wait()?.success() && total > least, "only {total} bytes came through the terminal");
    Ok(elapsed)
}
