//! Moves a command's input or output to a pipe of the daemon's, once so much has passed that frames would be slow.
//!
//! Output is spliced on. Input is always copied: a spliced page stays shared with the caller's file, or with the memory
//! of the program before this one, and a command that kept it would see whatever is written there later.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::pipe::SpliceFlags;
use sandboxd_client::FrameReader;
use sandboxd_protocol::stream::PIPE_BYTES;

use crate::{output, sys};

/// A stream is bulk after this much. Most commands never get there, and so cost no pipe and no thread.
const BULK_BYTES: usize = 1 << 20;

/// How many more bytes make a stream bulk. `None` once it is, or if it must stay in frames.
pub struct Countdown(Option<usize>);

/// The daemon's pipe of standard output.
pub struct OutputPipe {
    pipe: OwnedFd,
    /// `None` if standard output is a pipe too, and nothing need be copied. Into a file, `splice` would refuse to
    /// append, and would race with others who share the offset.
    buffer: Option<Vec<u8>>,
}

pub struct Ready {
    pub frame: bool,
    pub pipe: bool,
}

impl Countdown {
    pub fn new(has_pipes: bool) -> Self {
        Self(has_pipes.then_some(BULK_BYTES))
    }

    /// Whether it is time to ask for a pipe, now that `count` more bytes of `stream` have passed. A terminal gets none.
    pub fn runs_out(&mut self, count: usize, stream: impl IsTerminal) -> bool {
        let Some(left) = self.0 else { return false };
        self.0 = left.checked_sub(count);
        self.0.is_none() && !stream.is_terminal()
    }
}

impl OutputPipe {
    pub fn new(pipe: OwnedFd) -> Self {
        let is_pipe = prepare(io::stdout());
        Self { pipe, buffer: (!is_pipe).then(|| Vec::with_capacity(PIPE_BYTES)) }
    }

    /// Waits until a frame comes or the pipe can be read.
    pub fn wait(&self, frames: &FrameReader) -> io::Result<Ready> {
        let Some(socket) = frames.idle_socket() else {
            return Ok(Ready { frame: true, pipe: rustix::io::ioctl_fionread(&self.pipe)? > 0 });
        };
        let mut watched = [socket.as_fd(), self.pipe.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        let [frame, pipe] = watched.map(|source| !source.revents().is_empty());
        Ok(Ready { frame, pipe })
    }

    /// Moves some of it to standard output, and returns how much. That is 0 at its end.
    pub fn pass_on(&mut self) -> io::Result<usize> {
        let stdout = io::stdout();
        if let Some(buffer) = &mut self.buffer {
            buffer.clear();
            rustix::io::retry_on_intr(|| rustix::io::read(&self.pipe, rustix::buffer::spare_capacity(buffer)))?;
            return output::write_all(stdout.as_fd(), buffer).map(|()| buffer.len());
        }
        loop {
            match rustix::pipe::splice(&self.pipe, None, &stdout, None, PIPE_BYTES, SpliceFlags::empty()) {
                // If standard output does not block, then neither side of the splice does.
                Err(Errno::AGAIN) => {
                    let _ = rustix::event::poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], None);
                    let _ = rustix::event::poll(&mut [PollFd::new(&stdout, PollFlags::OUT)], None);
                }
                Err(Errno::INTR) => {}
                moved => return Ok(moved?),
            }
        }
    }
}

/// Has this thread move `stream` in few, large steps: if it is a pipe, that becomes as large as the daemon's, should the
/// user's allowance have room. Says whether it is one.
pub fn prepare(stream: impl AsFd) -> bool {
    sys::schedule_as_batch();
    let size = rustix::pipe::fcntl_getpipe_size(&stream);
    if size.is_ok_and(|size| size < PIPE_BYTES) {
        let _ = rustix::pipe::fcntl_setpipe_size(&stream, PIPE_BYTES);
    }
    size.is_ok()
}
