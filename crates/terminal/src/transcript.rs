//! A terminal's output, raw and clean, and the one unread position in both.
//!
//! In the stored clean text a `\r` stands where a line was begun again. Readers get `\n` for it. Text that an editor
//! has drawn over stays there too, so that no offset changes, and readers skip it.

use std::collections::VecDeque;
use std::ops::Range;

use sandboxd_output::{HeadTail, Scanner, Token};
use sandboxd_protocol::text::{is_continuation, whole_characters};
use serde::{Deserialize, Serialize};

use crate::cleaner::{Cleaned, Cleaner};
use crate::limits::TRANSCRIPT_BYTES;
use crate::retracted::Retracted;

/// The least distance between checkpoints, and so about the work of converting an offset.
const CHECKPOINT_BYTES: u64 = 4096;
/// Enough for all the output that is kept, and for some changes of width.
const CHECKPOINTS: usize = TRANSCRIPT_BYTES / CHECKPOINT_BYTES as usize + 32;
/// How much of the start of a line is looked for, when its end has been drawn over.
const LINE_BYTES: usize = 4096;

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
    pub retracted: Retracted,
    /// The screen's width. It takes effect at a checkpoint.
    pub columns: u16,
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
pub struct Positions(VecDeque<Checkpoint>, (View, u64), Cleaner, Retracted);

#[derive(Clone, Serialize, Deserialize)]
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

impl Transcript {
    pub fn new(columns: u16) -> Self {
        let [raw, clean] = [(); 2].map(|()| HeadTail::tail_only(TRANSCRIPT_BYTES));
        let (retracted, scanner, checkpoints, unread, unread_before, finished) = Default::default();
        let cleaner = Cleaner::new(columns);
        Self { raw, clean, retracted, columns, scanner, cleaner, checkpoints, unread, unread_before, finished }
    }

    pub fn ended(raw: HeadTail, clean: HeadTail, positions: Positions) -> Self {
        let Positions(checkpoints, unread, cleaner, retracted) = positions;
        let empty = Self::new(cleaner.columns);
        Self { raw, clean, retracted, checkpoints, unread, cleaner, finished: true, ..empty }
    }

    pub fn positions(&self) -> Positions {
        Positions(self.checkpoints.clone(), self.unread, self.cleaner.clone(), self.retracted.clone())
    }

    /// Adds output, and shows `observe` each token with the clean offset that it is at. Returns the new clean text.
    pub fn push(&mut self, bytes: &[u8], mut observe: impl FnMut(Token, u64)) -> Vec<u8> {
        let due = self.checkpoints.back().is_none_or(|last| self.raw.end() >= last.raw + CHECKPOINT_BYTES);
        if (due || self.columns != self.cleaner.columns) && self.scanner.at_rest() {
            self.cleaner.columns = self.columns;
            self.checkpoints.retain(|checkpoint| checkpoint.raw >= self.raw.tail_start());
            self.checkpoints.drain(..self.checkpoints.len().saturating_sub(CHECKPOINTS));
            let (raw, clean, cleaner) = (self.raw.end(), self.clean.end(), self.cleaner.trimmed());
            self.checkpoints.push_back(Checkpoint { raw, clean, cleaner });
        }
        let mut cleaned = Cleaned { text: Vec::with_capacity(bytes.len()), retractions: Vec::new() };
        self.scanner.feed(bytes, &mut |token| {
            observe(token, self.clean.end() + cleaned.text.len() as u64);
            self.cleaner.push(token, &mut cleaned);
        });
        self.raw.push(bytes);
        self.add(cleaned)
    }

    pub fn finish(&mut self) {
        let mut cleaned = Cleaned::default();
        self.scanner.finish(&mut |token| self.cleaner.push(token, &mut cleaned));
        self.cleaner.flush(&mut cleaned);
        self.add(cleaned);
        self.finished = true;
    }

    fn add(&mut self, Cleaned { text, retractions }: Cleaned) -> Vec<u8> {
        for (index, count) in retractions {
            self.retracted.add(self.clean.end() + index as u64, count);
        }
        self.clean.push(&text);
        text
    }

    /// Where the clean line starts that goes on at `offset`.
    pub fn line_start(&self, offset: u64) -> u64 {
        let (mut start, mut room) = (offset, LINE_BYTES as u64);
        for piece in self.retracted.left_before(offset) {
            start = piece.start.max(piece.end.saturating_sub(room)).max(self.clean.tail_start()).min(piece.end);
            let text = self.clean.copy(start..piece.end);
            if let Some(end) = memchr::memrchr2(b'\n', b'\r', &text) {
                return start + end as u64 + 1;
            } else if start > piece.start {
                return start + text.iter().take_while(|byte| is_continuation(**byte)).count() as u64;
            }
            room -= text.len() as u64;
        }
        start
    }

    /// For a reader at `offset` who has been given text that is now retracted: the start of the line as it is drawn now,
    /// on a line of its own, and the offset at which that line goes on.
    pub fn redrawn_line(&self, offset: u64) -> Option<(Vec<u8>, u64)> {
        let part = self.retracted.after(offset).filter(|part| part.start < offset)?;
        let is_mid_line = !matches!(self.clean.copy(offset - 1..offset)[..], [b'\n' | b'\r']);
        let mut text = Vec::from_iter(is_mid_line.then_some(b'\n'));
        let pieces = self.retracted.left_of(self.line_start(part.start)..part.start);
        pieces.for_each(|piece| self.clean.copy_to(piece, &mut text));
        Some((text, part.end))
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
        let buffer = self.buffer(view);
        let mut start = range.start;
        if start < buffer.tail_start() {
            let first = buffer.copy(buffer.tail_start()..buffer.tail_start() + 3);
            start = buffer.tail_start() + first.iter().take_while(|&&byte| is_continuation(byte)).count() as u64;
        }
        let dropped = start.min(range.end).saturating_sub(range.start);
        if view == View::Raw {
            return (buffer.copy(start..range.end), dropped);
        }
        let redrawn = self.redrawn_line(start).filter(|(_, goes_on)| *goes_on <= range.end);
        let mut bytes = redrawn.unwrap_or_default().0;
        self.retracted.left_of(start..range.end).for_each(|piece| buffer.copy_to(piece, &mut bytes));
        end_redrawn_lines(&mut bytes);
        (bytes, dropped)
    }

    /// The first offset in the view `to` that is at `offset` in the view `from`. For output that is no longer kept
    /// it is an estimate, which serves to count dropped bytes.
    pub fn convert(&self, from: View, offset: u64, to: View) -> u64 {
        if from == to || offset == 0 {
            return offset;
        }
        let mut kept = self.checkpoints.iter().filter(|checkpoint| checkpoint.raw >= self.raw.tail_start());
        let Some(mut at) = kept.clone().rfind(|checkpoint| checkpoint.offset(from) < offset).cloned() else {
            let oldest = kept.next();
            let oldest = |view| oldest.map_or(self.buffer(view).end(), |checkpoint| checkpoint.offset(view));
            return oldest(to).saturating_sub(oldest(from).saturating_sub(offset));
        };
        let next = kept.find(|checkpoint| checkpoint.raw > at.raw).map_or(self.raw.end(), |next| next.raw);
        let (mut scanner, mut cleaned) = (Scanner::default(), Cleaned::default());
        for byte in self.raw.copy(at.raw..next) {
            if at.offset(from) >= offset {
                break;
            }
            scanner.feed(&[byte], &mut |token| at.cleaner.push(token, &mut cleaned));
            at.raw += 1;
            at.clean += cleaned.text.len() as u64;
            cleaned.clear();
        }
        at.offset(to)
    }
}

pub fn end_redrawn_lines(text: &mut [u8]) {
    for byte in text {
        *byte = if *byte == b'\r' { b'\n' } else { *byte };
    }
}
