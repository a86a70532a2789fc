//! The file that a recording goes to. It only ever holds whole lines, and says why it is cut short if it is.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use sandboxd_protocol::Error;

use crate::recording::limit_mark;

pub struct RecordingFile {
    file: File,
    /// For messages.
    path: String,
    length: u64,
    limit: u64,
}

impl RecordingFile {
    /// `file` is empty, and is to hold about `limit` bytes at most.
    pub fn new(file: OwnedFd, path: String, limit: u64) -> Self {
        Self { file: file.into(), path, length: 0, limit }
    }

    /// Adds whole lines. The error is a warning for a person, and ends the recording. It blocks on the disk.
    pub fn append(mut self, lines: &str) -> Result<Self, String> {
        let fitting = whole_lines(lines.as_bytes(), self.limit - self.length);
        self.write(fitting).map_err(|cause| self.failed(cause))?;
        if fitting.len() == lines.len() {
            return Ok(self);
        }
        self.write(limit_mark(&lines[fitting.len()..]).as_bytes()).map_err(|cause| self.failed(cause))?;
        let limit = self.limit >> 20;
        Err(format!("{}: it reached the limit of {limit} MiB; send bulk output to a file", self.cut_short()))
    }

    /// A network filesystem may report a full disk only now. It blocks on the disk.
    pub fn finish(self) -> Result<(), String> {
        self.file.sync_data().map_err(|cause| self.failed(cause))
    }

    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        let Err(cause) = self.file.write_all(lines) else {
            self.length += lines.len() as u64;
            return Ok(());
        };
        // Half a line would make a player refuse the file. If it cannot be taken back, the first error says why.
        let written = rustix::fs::fstat(&self.file).map_or(0, |file| (file.st_size as u64).saturating_sub(self.length));
        let _ = self.file.set_len(self.length + whole_lines(lines, written).len() as u64);
        Err(cause)
    }

    fn failed(&self, cause: io::Error) -> String {
        Error::io(self.cut_short(), cause).advise("record to another disk, or make room on this one").message
    }

    fn cut_short(&self) -> String {
        format!("the recording {} is cut short", self.path)
    }
}

/// The lines that end within `room` bytes.
fn whole_lines(lines: &[u8], room: u64) -> &[u8] {
    let head = &lines[..room.min(lines.len() as u64) as usize];
    &head[..memchr::memrchr(b'\n', head).map_or(0, |end| end + 1)]
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn the_size_limit_ends_it_with_a_mark_and_a_warning() {
        let file = File::from(memfd_create("cast", MemfdFlags::CLOEXEC).unwrap());
        let recording =
            RecordingFile::new(file.try_clone().unwrap().into(), "cast".into(), 1 << 20).append("{}\n").unwrap();
        let event = |time| format!("[{time},\"o\",\"{}\"]\n", "x".repeat(600 << 10));
        let warning = recording.append(&(event(1.5) + &event(2.5))).err().unwrap();
        assert!(warning.contains("cast") && warning.contains("limit of 1 MiB"), "{warning}");

        let mut kept = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut kept, 0).unwrap();
        let wanted = format!("{{}}\n{}[2.5,\"m\",\"the recording reached its size limit\"]\n", event(1.5));
        assert!(kept == wanted.as_bytes());
    }
}
