//! Output that a client has been given and that is not in the transcript yet.
//!
//! It waits in a pipe, as references to the pages that the command wrote. A transcript keeps only the tail of a long
//! stream, so most of them are let go without ever being copied.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;

use rustix::pipe::{SpliceFlags, splice};
use sandboxd_output::HeadTail;

/// Room for the tail of a transcript of the default size, and for what comes next. With a longer tail, all is copied.
const BACKLOG_BYTES: usize = 1 << 20;

pub(super) struct Backlog {
    reader: PipeReader,
    writer: PipeWriter,
    null: File,
    /// How many bytes were let go. They came before those that are held.
    skipped: u64,
    held: usize,
}

impl Backlog {
    /// The most that should come at once.
    pub const STEP_BYTES: usize = 384 << 10;

    pub fn open() -> io::Result<Self> {
        let ((reader, writer), null) = (io::pipe()?, File::options().write(true).open("/dev/null")?);
        let _ = rustix::pipe::fcntl_setpipe_size(&reader, BACKLOG_BYTES);
        Ok(Self { reader, writer, null, skipped: 0, held: 0 })
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0 && self.skipped == 0
    }

    /// Takes up to `count` bytes from the pipe `source`, and returns how many. It takes fewer when it is full.
    pub fn take(&mut self, source: impl AsFd, count: usize) -> usize {
        let taken = splice(source, None, &self.writer, None, count, SpliceFlags::NONBLOCK).unwrap_or(0);
        self.held += taken;
        taken
    }

    /// Lets go of the bytes that `buffer` would drop.
    pub fn trim(&mut self, buffer: &HeadTail) {
        // Until it has dropped something, its head may have room and it may grow.
        let excess = if buffer.dropped() > 0 { self.held.saturating_sub(buffer.capacity().div_ceil(2)) } else { 0 };
        if excess > 0 {
            let count = splice(&self.reader, None, &self.null, None, excess, SpliceFlags::NONBLOCK).unwrap_or(0);
            (self.held, self.skipped) = (self.held - count, self.skipped + count as u64);
        }
    }

    /// Empties it. Returns how many bytes were let go, and those that followed them.
    pub fn drain(&mut self) -> (u64, Vec<u8>) {
        let (skipped, held) = (std::mem::take(&mut self.skipped), std::mem::take(&mut self.held));
        let bytes = super::read_up_to(&self.reader, held);
        if bytes.len() != held {
            // The command spliced a page of a file that can no longer be read. It would block the pipe for good.
            let _ = Self::open().map(|fresh| *self = fresh);
            return (skipped + held as u64, Vec::new());
        }
        (skipped, bytes)
    }
}
