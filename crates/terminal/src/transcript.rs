//! A terminal's output, raw and clean, and the one unread position in both.
//!
//! In the stored clean text a `\r` stands where a line was redrawn. Readers get `\n` for it.

use std::collections::VecDeque;
use std::ops::Range;

use sandboxd_output::{HeadTail, Scanner, Token};
use sandboxd_protocol::text::{is_continuation, whole_characters};
use serde::{Deserialize, Serialize};

use crate::limits::TRANSCRIPT_BYTES;

/// The least distance between checkpoints, and so about the work of converting an offset.
const CHECKPOINT_BYTES: u64 = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum View {
    #[default]
    Clean,
    Raw,
}

impl View {
    pub fn of(raw: bool) -> Self {
        if raw { Self::Raw } else { Self::Clean }
    }
}

pub struct Transcript {
    pub raw: HeadTail,
    pub clean: HeadTail,
    scanner: Scanner,
    cleaner: Cleaner,
    /// Places from which cleaning can be repeated, to convert an offset from one view to the other.
    checkpoints: VecDeque<Checkpoint>,
    unread: (View, u64),
    /// Where that was before it last moved, until this is taken.
    pub unread_before: Option<(View, u64)>,
    finished: bool,
}

/// What a transcript that has ended has beside its bytes.
#[derive(Serialize, Deserialize)]
pub struct Positions(VecDeque<Checkpoint>, (View, u64), Cleaner);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Checkpoint {
    raw: u64,
    clean: u64,
    cleaner: Cleaner,
}

impl Checkpoint {
    fn offset(&self, view: View) -> u64 {
        if view == View::Raw { self.raw } else { self.clean }
    }
}

impl Default for Transcript {
    fn default() -> Self {
        let [raw, clean] = [(); 2].map(|()| HeadTail::tail_only(TRANSCRIPT_BYTES));
        let (scanner, cleaner, checkpoints, unread) = Default::default();
        Self { raw, clean, scanner, cleaner, checkpoints, unread, unread_before: None, finished: false }
    }
}

impl Transcript {
    pub fn ended(raw: HeadTail, clean: HeadTail, Positions(checkpoints, unread, cleaner): Positions) -> Self {
        Self { raw, clean, checkpoints, unread, cleaner, finished: true, ..Self::default() }
    }

    pub fn positions(&self) -> Positions {
        Positions(self.checkpoints.clone(), self.unread, self.cleaner)
    }

    /// Adds output, and shows `observe` each token with the clean offset that it is at. Returns the new clean text.
    pub fn push(&mut self, bytes: &[u8], mut observe: impl FnMut(Token, u64)) -> Vec<u8> {
        let due = self.checkpoints.back().is_none_or(|last| self.raw.end() >= last.raw + CHECKPOINT_BYTES);
        if due && self.scanner.at_rest() {
            self.checkpoints.retain(|checkpoint| checkpoint.raw >= self.raw.tail_start());
            self.checkpoints.push_back(self.here());
        }
        let mut text = Vec::with_capacity(bytes.len());
        self.scanner.feed(bytes, &mut |token| {
            observe(token, self.clean.end() + text.len() as u64);
            self.cleaner.push(token, &mut text);
        });
        self.raw.push(bytes);
        self.clean.push(&text);
        text
    }

    pub fn finish(&mut self) {
        let mut text = Vec::new();
        self.scanner.finish(&mut |token| self.cleaner.push(token, &mut text));
        self.clean.push(&text);
        self.finished = true;
    }

    /// The start of a character or sequence whose end has yet to come.
    pub fn incomplete(&self) -> &[u8] {
        self.scanner.pending()
    }

    pub fn buffer(&self, view: View) -> &HeadTail {
        if view == View::Raw { &self.raw } else { &self.clean }
    }

    /// The end of the output, short of a character that is still incomplete.
    pub fn end(&self, view: View) -> u64 {
        let end = self.buffer(view).end();
        if view == View::Clean || self.finished {
            return end;
        }
        let tail = self.raw.copy(end.saturating_sub(3)..end);
        end - (tail.len() - whole_characters(&tail)) as u64
    }

    pub fn unread(&self, view: View) -> u64 {
        self.convert(self.unread.0, self.unread.1, view)
    }

    pub fn consume(&mut self, view: View, offset: u64) {
        self.unread_before = Some(self.unread);
        if offset > self.unread(view) {
            self.unread = (view, offset);
        }
    }

    /// Moves the unread position back to where [`Self::unread_before`] was.
    pub fn rewind(&mut self, unread: (View, u64)) {
        self.unread = unread;
    }

    /// What is kept of `range`, and how many bytes before that are not.
    pub fn read(&self, view: View, range: Range<u64>) -> (Vec<u8>, u64) {
        let mut bytes = self.buffer(view).copy(range.clone());
        if range.start < self.buffer(view).tail_start() {
            bytes.drain(..bytes.iter().take(3).take_while(|&&byte| is_continuation(byte)).count());
        }
        if view == View::Clean {
            end_redrawn_lines(&mut bytes);
        }
        let dropped = range.end.saturating_sub(range.start) - bytes.len() as u64;
        (bytes, dropped)
    }

    /// The first offset in the view `to` that is at `offset` in the view `from`. For output that is no longer kept
    /// it is an estimate, which serves to count dropped bytes.
    pub fn convert(&self, from: View, offset: u64, to: View) -> u64 {
        if from == to || offset == 0 {
            return offset;
        }
        let mut kept = self.checkpoints.iter().filter(|checkpoint| checkpoint.raw >= self.raw.tail_start());
        let Some(mut at) = kept.clone().rfind(|checkpoint| checkpoint.offset(from) < offset).copied() else {
            let oldest = kept.next().copied().unwrap_or_else(|| self.here());
            return oldest.offset(to).saturating_sub(oldest.offset(from).saturating_sub(offset));
        };
        let next = kept.find(|checkpoint| checkpoint.raw > at.raw).map_or(self.raw.end(), |next| next.raw);
        let (mut scanner, mut text) = (Scanner::default(), Vec::new());
        for byte in self.raw.copy(at.raw..next) {
            if at.offset(from) >= offset {
                break;
            }
            scanner.feed(&[byte], &mut |token| at.cleaner.push(token, &mut text));
            at.raw += 1;
            at.clean += text.len() as u64;
            text.clear();
        }
        at.offset(to)
    }

    fn here(&self) -> Checkpoint {
        Checkpoint { raw: self.raw.end(), clean: self.clean.end(), cleaner: self.cleaner }
    }
}

pub fn end_redrawn_lines(text: &mut [u8]) {
    for byte in text {
        *byte = if *byte == b'\r' { b'\n' } else { *byte };
    }
}

/// Keeps the text, and of the carriage returns only those after which a line is written over.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Cleaner {
    mid_line: bool,
    returned: bool,
}

impl Cleaner {
    fn push(&mut self, token: Token, clean: &mut Vec<u8>) {
        let Token::Text(text) = token.simplified() else { return };
        let mut start = 0;
        for end in memchr::memchr_iter(b'\r', text).chain([text.len()]) {
            if let piece @ [first, ..] = &text[start..end] {
                if self.returned && self.mid_line && *first != b'\n' {
                    clean.push(b'\r');
                }
                clean.extend_from_slice(piece);
                *self = Self { mid_line: text[end - 1] != b'\n', returned: false };
            }
            self.returned |= end < text.len();
            start = end + 1;
        }
    }
}
