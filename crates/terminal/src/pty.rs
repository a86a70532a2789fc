//! The system calls on a PTY. None waits for the program.

use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, LocalModes, SpecialCodeIndex, Termios, Winsize};
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::size::Size;

pub struct Pty {
    pub master: AsyncFd<OwnedFd>,
    /// Never read. It shows whether input is still queued, and keeps the terminal up while a program has it closed.
    slave: OwnedFd,
}

impl Pty {
    pub fn new(master: OwnedFd, slave: OwnedFd) -> Result<Self> {
        rustix::io::ioctl_fionbio(&master, true).step("make the terminal non-blocking")?;
        Ok(Self {
            master: sandboxd_ipc::watch(master, Interest::READABLE | Interest::WRITABLE).step("watch the terminal")?,
            slave,
        })
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        let size = Winsize { ws_row: size.rows(), ws_col: size.cols(), ws_xpixel: 0, ws_ypixel: 0 };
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

    /// Whether `input` has a Ctrl-Z for the terminal's own program. The kernel lets that signal stop nothing here,
    /// as nothing in the program's session could continue it.
    pub fn has_stop_for_leader(&self, input: &[u8]) -> bool {
        let is_typed = self.modes().is_ok_and(|modes| {
            let key = modes.special_codes[SpecialCodeIndex::VSUSP];
            modes.local_modes.contains(LocalModes::ISIG) && key != 0 && input.contains(&key)
        });
        is_typed && !self.job_in_foreground()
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
