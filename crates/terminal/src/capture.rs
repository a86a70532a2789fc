//! The output of one command as it would be left on an endless screen, bounded by keeping its head and tail.

use sandboxd_output::{HeadTail, Token};
use sandboxd_protocol::text::{gap_mark, is_continuation, whole_characters};

use crate::cleaner::{Cleaned, Cleaner};
use crate::limits::EXEC_OUTPUT_BYTES;

/// Coloured output comes in many small tokens, so this much is gathered before it is stored.
const BATCH_BYTES: usize = 4096;

pub struct Capture {
    text: HeadTail,
    cleaner: Cleaner,
    /// What has yet to go into `text`.
    cleaned: Cleaned,
}

impl Capture {
    /// For a screen of this width.
    pub fn new(columns: u16) -> Self {
        Self { text: HeadTail::new(EXEC_OUTPUT_BYTES), cleaner: Cleaner::new(columns), cleaned: Cleaned::default() }
    }

    pub fn columns(&self) -> u16 {
        self.cleaner.columns
    }

    pub fn push(&mut self, token: Token) {
        self.cleaner.push(token, &mut self.cleaned);
        if self.cleaned.text.len() >= BATCH_BYTES {
            self.take_cleaned();
        }
    }

    fn take_cleaned(&mut self) {
        let Cleaned { text, retractions } = &self.cleaned;
        let (mut start, mut retractions) = (0, retractions.iter().peekable());
        for end in memchr::memchr_iter(b'\r', text) {
            self.text.push(&text[start..end]);
            match retractions.next_if(|(index, _)| *index == end) {
                Some((_, count)) => (0..*count).for_each(|_| _ = self.text.pop()),
                None => while self.text.last() != Some(b'\n') && self.text.pop().is_some() {},
            }
            start = end + 1;
        }
        self.text.push(&text[start..]);
        self.cleaned.clear();
    }

    /// The text, and how many bytes are missing from its middle.
    pub fn finish(mut self) -> (String, u64) {
        self.cleaner.finish(&mut self.cleaned);
        self.take_cleaned();
        let ((_, head), (_, tail)) =
            (self.text.read(0, usize::MAX), self.text.read(self.text.tail_start(), usize::MAX));
        if self.text.dropped() == 0 {
            return (String::from_utf8_lossy(&head).into_owned(), 0);
        }
        let head = &head[..whole_characters(&head)];
        let tail = &tail[tail.iter().take_while(|byte| is_continuation(**byte)).count()..];
        let dropped = self.text.end() - (head.len() + tail.len()) as u64;
        (String::from_utf8_lossy(&[head, gap_mark(dropped).as_bytes(), tail].concat()).into_owned(), dropped)
    }
}
