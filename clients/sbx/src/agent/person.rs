//! What comes from the person between questions: their messages, and Ctrl-C.

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use tokio::net::unix::pipe::Receiver;

/// More than any model's context holds.
const MESSAGE_BYTES: u64 = 8 << 20;

/// Ctrl-C as an event, in place of the end of the process. It holds a signalfd, which is read like a pipe.
pub struct Interrupts(Receiver);

impl Interrupts {
    /// Must come before any thread is started, since a thread that does not block the signal would die of it.
    pub fn catch() -> Result<Self> {
        let interrupt = SigSet::from(Signal::SIGINT);
        interrupt.thread_block().context("catch Ctrl-C")?;
        let signals = SignalFd::with_flags(&interrupt, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK);
        let signals = signals.context("catch Ctrl-C")?.as_fd().try_clone_to_owned();
        Ok(Self(signals.and_then(Receiver::from_owned_fd_unchecked).context("catch Ctrl-C")?))
    }

    pub async fn next(&self) {
        if !self.take() {
            while self.0.readable().await.is_ok() && self.0.try_io(|| self.read()).is_err() {}
        }
    }

    /// Whether Ctrl-C was pressed and has not been noticed yet.
    pub fn take(&self) -> bool {
        self.read().is_ok()
    }

    fn read(&self) -> io::Result<usize> {
        Ok(rustix::io::read(&self.0, &mut [0; size_of::<siginfo>()])?)
    }
}

/// The next line of standard input that is not blank, or `None` at its end.
pub async fn next_message() -> Result<Option<String>> {
    let read = || {
        loop {
            if io::stdin().is_terminal() {
                // The prompt is only a courtesy.
                let _ = io::stderr().write_all(b"> ");
            }
            let mut line = Vec::new();
            let count =
                io::stdin().lock().take(MESSAGE_BYTES).read_until(b'\n', &mut line).context("read a message")?;
            ensure!((count as u64) < MESSAGE_BYTES, "a message is at most {MESSAGE_BYTES} bytes; put it in a file");
            match String::from_utf8_lossy(&line).trim() {
                _ if count == 0 => return Ok(None),
                "" => {}
                message => return Ok(Some(message.to_owned())),
            }
        }
    };
    tokio::task::spawn_blocking(read).await?
}
