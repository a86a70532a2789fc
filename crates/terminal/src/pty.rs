//! The system calls on a PTY. None waits for the program.

use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};
use rustix::termios::{self, LocalModes, SpecialCodeIndex, Termios, Winsize};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::limits::{COLS, ROWS};

/// A terminal's size, within the limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    rows: u16,
    cols: u16,
}

impl Size {
    pub fn new(rows: u16, cols: u16) -> Result<Self> {
        if (1..=ROWS).contains(&rows) && (1..=COLS).contains(&cols) {
            return Ok(Self { rows, cols });
        }
        Err(Error::invalid(format!("a terminal cannot have {rows} rows and {cols} cols"))
            .advise(format!("use 1 to {ROWS} rows and 1 to {COLS} cols")))
    }

    pub fn rows(self) -> u16 {
        self.rows
    }

    pub fn cols(self) -> u16 {
        self.cols
    }
}

pub struct Pty {
    pub master: AsyncFd<OwnedFd>,
    /// Never read. It shows whether input is still queued, and keeps the terminal up while a program has it closed.
    slave: OwnedFd,
}

impl Pty {
    pub fn new(master: OwnedFd) -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = ioctl_tiocgptpeer(&master, flags).step("open the terminal's slave side")?;
        rustix::io::ioctl_fionbio(&master, true).step("make the terminal non-blocking")?;
        Ok(Self {
            master: sandboxd_ipc::watch(master, Interest::READABLE | Interest::WRITABLE).step("watch the terminal")?,
            slave,
        })
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
        termios::tcsetwinsize(&self.master, size).step("resize the terminal")
    }

    pub fn modes(&self) -> Result<Termios> {
        termios::tcgetattr(&self.master).step("read the terminal's modes")
    }

    /// Whether the terminal takes a line without showing it.
    pub fn at_password_prompt(&self) -> bool {
        self.modes().is_ok_and(|modes| is_canonical(&modes) && !echoes(&modes))
    }

    /// Whether there is input that the program could read and has not.
    pub fn input_queued(&self) -> bool {
        readable(&self.slave)
    }

    pub fn output_queued(&self) -> bool {
        readable(&self.master)
    }

    /// Whether `input` has a Ctrl-Z that would stop the terminal's own program under a shell. The kernel drops it here,
    /// as nothing in the program's session could continue it.
    pub fn is_lost_stop(&self, input: &[u8]) -> bool {
        let is_typed = self.modes().is_ok_and(|modes| {
            let key = modes.special_codes[SpecialCodeIndex::VSUSP];
            modes.local_modes.contains(LocalModes::ISIG) && key != 0 && input.contains(&key)
        });
        let leader_would_stop = || {
            let leader = termios::tcgetsid(&self.master).ok()?.as_raw_pid();
            let status = std::fs::read_to_string(format!("/proc/{leader}/status")).ok()?;
            let mask = |name| u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix(name))?, 16).ok();
            Some((mask("SigIgn:\t")? | mask("SigCgt:\t")?) >> (Signal::TSTP.as_raw() - 1) & 1 == 0)
        };
        is_typed && !self.job_in_foreground() && leader_would_stop() == Some(true)
    }

    /// Whether a job other than the session's leader has the terminal. False if they are out of our sight.
    pub fn job_in_foreground(&self) -> bool {
        matches!((termios::tcgetpgrp(&self.master), termios::tcgetsid(&self.master)), (Ok(job), Ok(leader)) if job != leader)
    }
}

pub fn is_canonical(modes: &Termios) -> bool {
    modes.local_modes.contains(LocalModes::ICANON)
}

pub fn echoes(modes: &Termios) -> bool {
    modes.local_modes.contains(LocalModes::ECHO)
}

/// Polling a terminal also delivers the bytes that are on their way to it, so the answer is exact.
fn readable(fd: &impl AsFd) -> bool {
    let mut fds = [PollFd::new(fd, PollFlags::IN)];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents() == PollFlags::IN
}
