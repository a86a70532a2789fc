//! What `sbx` itself prints. All text that a user, a file or a command chose is escaped on the way.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use sandboxd_protocol::processes::{DenialKind, Outcome};
use sandboxd_protocol::text;
use serde::Serialize;

/// The exit code for a failure of `sbx` or the daemon, as in `env`, `timeout` and `docker run`.
pub const OWN_FAILURE: u8 = 125;
/// As `timeout` exits.
const TIMED_OUT: u8 = 124;
const BROKEN_PIPE: u8 = 128 + 13;

/// Writes all of `bytes`, also to a descriptor that another program has made non-blocking.
pub fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN) => _ = rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(())
}

pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    write_all(io::stdout().as_fd(), bytes.as_ref()).context("write to standard output")
}

pub fn line(text: impl AsRef<[u8]>) -> Result<()> {
    print(text::escape(text) + "\n")
}

/// One line of JSON. Beside what JSON requires, it escapes the controls that a terminal would obey.
pub fn json(value: &impl Serialize) -> Result<()> {
    let mut line = String::new();
    for character in serde_json::to_string(value)?.chars() {
        if character.is_control() {
            line.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            line.push(character);
        }
    }
    print(line + "\n")
}

/// Columns as wide as their widest cell.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let escaped = rows.into_iter().map(|row| row.map(text::escape));
    let rows: Vec<[String; N]> = [header.map(str::to_owned)].into_iter().chain(escaped).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let render = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    print(rows.iter().map(render).collect::<String>())
}

/// A line from `sbx` on standard error.
pub fn note(message: impl AsRef<[u8]>) {
    // There is nowhere to report that this failed.
    let _ = io::stderr().write_all(format!("sbx: {}\n", text::escape(message)).as_bytes());
}

/// Reports a failure of our own, and returns the exit code for it.
pub fn fail(error: &anyhow::Error) -> u8 {
    if error.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe) {
        return BROKEN_PIPE;
    }
    note(format!("{error:#}"));
    OWN_FAILURE
}

/// Says what the sandbox had to do with how a command ended.
pub fn explain(outcome: &Outcome) {
    warn(&outcome.warnings);
    for denial in &outcome.denials {
        match denial.kind {
            DenialKind::Memory | DenialKind::Pids => note(&denial.hint),
            _ => note(format!("denied {}: {}", denial.target, denial.hint)),
        }
    }
    outcome.learned.as_deref().into_iter().for_each(learned);
    if outcome.timed_out {
        note(format!("timed out after {:.1}s; `--timeout` sets the limit", outcome.duration_ms as f64 / 1000.0));
    }
}

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(format!("warning: {warning}")));
}

/// What `--learn` found.
pub fn learned(profile: &str) {
    note("these profile lines allow the hosts that were reached:");
    profile.lines().for_each(|line| eprintln!("{}", text::escape(line)));
}

pub fn exit_code(outcome: &Outcome) -> u8 {
    if outcome.timed_out { TIMED_OUT } else { outcome.exit_code.map_or(TIMED_OUT, |code| code as u8) }
}

/// A size in its largest unit, such as `1.5G`.
pub fn bytes(count: u64) -> String {
    let unit = [("G", 30), ("M", 20), ("K", 10)].into_iter().find(|(_, shift)| count >> shift > 0);
    unit.map_or(count.to_string(), |(letter, shift)| format!("{:.1}{letter}", count as f64 / f64::from(1 << shift)))
}

/// The name that a wire enum has in JSON.
pub fn name(value: &impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|name| Some(name.as_str()?.to_owned())).unwrap_or_default()
}
