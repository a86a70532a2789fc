//! Relays chosen descriptors above 2 between this process and pipes that the command has under the same numbers.
//!
//! They are those of `--fd` and of a shell's process substitution. Any other may have been left open by mistake.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use anyhow::{Result, anyhow, bail};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use sandboxd_client::FrameWriter;
use sandboxd_protocol::stream::{DESCRIPTOR_BYTES, DESCRIPTOR_NUMBERS, Descriptor, Direction, Up};

use crate::{interrupt, output, sys};

/// What a descriptor's number follows in a path.
pub const DIRECTORIES: [&str; 2] = ["/dev/fd/", "/proc/self/fd/"];

/// Shells leave the numbers below this to their users.
const FIRST_SUBSTITUTION: u16 = 10;

#[derive(Default)]
pub struct Descriptors {
    /// Until [`Self::start`].
    inputs: BTreeMap<u16, OwnedFd>,
    /// For each input's thread: its last frame has been written.
    written: BTreeMap<u16, mpsc::Sender<()>>,
    outputs: BTreeMap<u16, OwnedFd>,
    /// The first write that failed, unless it only had no reader.
    failure: Option<sandboxd_protocol::Error>,
}

impl Descriptors {
    pub fn take(words: &[OsString], asked: &[u16]) -> Result<Self> {
        let mut chosen = Vec::from_iter(words.iter().filter_map(substitution).chain(asked.iter().copied()));
        chosen.sort_unstable();
        chosen.dedup();
        let mut descriptors = Self::default();
        for number in chosen {
            let closed =
                || anyhow!("`--fd {number}`: that descriptor is not open; add `{number}<FILE` or `{number}>FILE`");
            let fd = sys::take_inherited(number.into()).ok_or_else(closed)?;
            let is_directory = FileType::from_raw_mode(rustix::fs::fstat(&fd)?.st_mode) == FileType::Directory;
            match rustix::fs::fcntl_getfl(&fd)? & (OFlags::RWMODE | OFlags::PATH) {
                OFlags::RDONLY if !is_directory => descriptors.inputs.insert(number, fd),
                OFlags::WRONLY => descriptors.outputs.insert(number, fd),
                // As after `3>&1`.
                OFlags::RDWR if rustix::termios::isatty(&fd) => descriptors.outputs.insert(number, fd),
                _ => bail!(
                    "descriptor {number} is relayed as a pipe, so it must be a stream that goes one way; open it with \
                    `{number}<` or `{number}>`, or grant its path with `--rw` and open it inside"
                ),
            };
        }
        Ok(descriptors)
    }

    /// What to ask the daemon for.
    pub fn list(&self) -> Vec<Descriptor> {
        let inputs = self.inputs.keys().map(|&number| Descriptor { number, direction: Direction::Input });
        inputs.chain(self.outputs.keys().map(|&number| Descriptor { number, direction: Direction::Output })).collect()
    }

    /// Starts a thread for each input. The signals that `sbx` waits for must be blocked by now.
    pub fn start(&mut self, writer: &Arc<Mutex<FrameWriter>>) -> io::Result<()> {
        for (number, fd) in std::mem::take(&mut self.inputs) {
            let ((sender, written), writer) = (mpsc::channel(), writer.clone());
            self.written.insert(number, sender);
            std::thread::Builder::new().spawn(move || forward(number, &fd, &writer, &written))?;
        }
        Ok(())
    }

    /// Takes the daemon's frame.
    pub fn receive(&mut self, number: u16, bytes: &[u8], writer: &Mutex<FrameWriter>) {
        // It fails if the thread has ended with its input.
        self.written.get(&number).into_iter().for_each(|written| _ = written.send(()));
        let Some(fd) = self.outputs.get(&number) else { return };
        let result = interrupt::writing(|| output::write_all(fd.as_fd(), bytes));
        if bytes.is_empty() || result.is_err() {
            self.outputs.remove(&number);
        }
        if let Err(cause) = result {
            // A lost connection is reported by the reader.
            let _ = writer.lock().send(Up::Descriptor(number, Vec::new()));
            if cause.kind() != io::ErrorKind::BrokenPipe {
                self.failure
                    .get_or_insert(sandboxd_protocol::Error::io(format!("write to descriptor {number}"), cause));
            }
        }
    }

    /// The command's own writes succeeded, so only `sbx` can report that some were lost.
    pub fn finish(&mut self) -> sandboxd_protocol::Result<()> {
        self.outputs.clear();
        self.failure.take().map_or(Ok(()), Err)
    }
}

/// The pipe that a shell has put in the place of `<(…)` or `>(…)`, as in `/dev/fd/63` or `--file=/dev/fd/63`.
fn substitution(word: &OsString) -> Option<u16> {
    let word = word.to_str().filter(|word| !word.contains(char::is_whitespace))?;
    let number: u16 = DIRECTORIES.iter().find_map(|directory| word.rsplit_once(directory))?.1.parse().ok()?;
    let is_pipe = || {
        let stat = rustix::fs::stat(format!("/proc/self/fd/{number}"));
        stat.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
    };
    let is_shells = number >= FIRST_SUBSTITUTION && DESCRIPTOR_NUMBERS.contains(&number);
    (is_shells && sys::is_inherited(number.into()) && is_pipe()).then_some(number)
}

fn forward(number: u16, fd: &OwnedFd, writer: &Mutex<FrameWriter>, written: &mpsc::Receiver<()>) {
    loop {
        let mut chunk = vec![0; DESCRIPTOR_BYTES];
        let count = match rustix::io::read(fd, &mut chunk) {
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = rustix::event::poll(&mut [PollFd::new(fd, PollFlags::IN)], None);
                continue;
            }
            read => read.inspect_err(|cause| output::note(format!("read descriptor {number}: {cause}"))).unwrap_or(0),
        };
        chunk.truncate(count);
        if writer.lock().send(Up::Descriptor(number, chunk)).is_err() || count == 0 {
            return;
        }
        if written.recv().is_err() {
            return;
        }
    }
}
