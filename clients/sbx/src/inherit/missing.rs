//! Says why a command lacks a descriptor or cannot seek, when its words or its errors show that it wants to.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};

use rustix::fs::FileType;
use sandboxd_protocol::processes::{Outcome, Stream};

use super::descriptors::DIRECTORIES;
use crate::{output, sys};

/// How much of the end of a command's errors is looked at.
const EXAMINED_BYTES: usize = 4 << 10;

/// In lower case, as are the others.
const BAD_DESCRIPTOR: [&str; 4] = ["bad file descriptor", "ebadf", "/dev/fd/", "/proc/self/fd/"];
const CANNOT_SEEK: [&str; 7] =
    ["illegal seek", "mmap", "invalid seek", "espipe", "seekable", "cannot seek", "/dev/stdin"];

/// The end of a command's error output.
#[derive(Default)]
pub struct Complaints {
    /// Whether that shares [`Stream::Stdout`] with its other output, in which any words may occur.
    pub is_merged: bool,
    last: Vec<u8>,
    /// Descriptors that have been spoken of.
    explained: Vec<RawFd>,
}

impl Complaints {
    /// Speaks at once of each descriptor that `words` use and that stays outside.
    pub fn after_checking(words: &[OsString]) -> Self {
        let text = Vec::from_iter(words.iter().map(|word| word.to_string_lossy())).join(" ");
        let mut explained = Vec::new();
        for mark in DIRECTORIES.into_iter().chain(["<&", ">&"]) {
            let named = text.split(mark).skip(1).filter_map(|rest| numbers(rest).next()?.parse().ok());
            for number in named.filter(|number| sys::is_inherited(*number)) {
                let opens_it = ['<', '>'].iter().any(|sign| text.contains(&format!(" {number}{sign}")));
                if !opens_it && !explained.contains(&number) {
                    stays_outside(number);
                    explained.push(number);
                }
            }
        }
        Self { explained, ..Self::default() }
    }

    pub fn hear(&mut self, stream: Stream, bytes: &[u8]) {
        if self.is_merged || stream == Stream::Stderr {
            self.last.extend(&bytes[bytes.len().saturating_sub(EXAMINED_BYTES)..]);
            self.last.drain(..self.last.len().saturating_sub(EXAMINED_BYTES));
        }
    }

    pub fn explain(&self, outcome: &Outcome) {
        let (text, has_failed) = (String::from_utf8_lossy(&self.last).to_lowercase(), outcome.exit_code != Some(0));
        let with =
            |signs: &[&str]| Vec::from_iter(text.lines().filter(|line| signs.iter().any(|sign| line.contains(sign))));
        let lines = with(&BAD_DESCRIPTOR);
        if !lines.is_empty() && self.explained.is_empty() {
            let (named, others): (Vec<_>, Vec<_>) = inherited()
                .partition(|number| lines.iter().flat_map(|line| numbers(line)).any(|word| word == number.to_string()));
            (if named.is_empty() && has_failed { others } else { named }).into_iter().for_each(stays_outside);
        }
        if (has_failed || !self.is_merged) && !with(&CANNOT_SEEK).is_empty() {
            cannot_seek(io::stdin().as_fd(), "input", "--ro", '<');
            cannot_seek(io::stdout().as_fd(), "output", "--rw", '>');
        }
    }
}

fn stays_outside(number: RawFd) {
    output::note(format!(
        "descriptor {number} stays outside the sandbox; `--fd {number}`, without `-d`, relays it as a pipe"
    ));
}

fn cannot_seek(stream: BorrowedFd<'_>, name: &str, grant: &str, sign: char) {
    if rustix::fs::fstat(stream).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile) {
        output::note(format!(
            "standard {name} is a file here, but reaches the command as a pipe, which cannot seek or be mapped; redirect \
            inside, as in `sh -c 'CMD {sign}FILE'`, with `{grant} FILE` if it is outside the workspace"
        ));
    }
}

/// The runs of digits in `text`. The first is empty unless `text` starts with one.
fn numbers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_ascii_digit())
}

fn inherited() -> impl Iterator<Item = RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|number| sys::is_inherited(*number))
}
