//! The tail of a stream of bytes, addressed by offset from the stream's start.

use std::collections::VecDeque;
use std::ops::Range;

use crate::limits::TRANSCRIPT_BYTES;

#[derive(Default)]
pub struct Ring {
    bytes: VecDeque<u8>,
    end: u64,
}

impl Ring {
    /// The offset of the oldest byte that is kept.
    pub fn start(&self) -> u64 {
        self.end - self.bytes.len() as u64
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn last(&self) -> Option<u8> {
        self.bytes.back().copied()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.end += bytes.len() as u64;
        let bytes = &bytes[bytes.len().saturating_sub(TRANSCRIPT_BYTES)..];
        self.bytes.drain(..(self.bytes.len() + bytes.len()).saturating_sub(TRANSCRIPT_BYTES));
        self.bytes.reserve_exact((self.bytes.len() + bytes.len()).next_power_of_two() - self.bytes.len());
        self.bytes.extend(bytes);
    }

    /// Appends as much of `range` as is kept.
    pub fn copy_to(&self, range: Range<u64>, target: &mut Vec<u8>) {
        let index = |offset: u64| (offset.clamp(self.start(), self.end) - self.start()) as usize;
        let (from, to) = (index(range.start), index(range.end.max(range.start)));
        let (front, back) = self.bytes.as_slices();
        target.extend_from_slice(&front[from.min(front.len())..to.min(front.len())]);
        target.extend_from_slice(&back[from.saturating_sub(front.len())..to.saturating_sub(front.len())]);
    }

    pub fn copy(&self, range: Range<u64>) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.copy_to(range, &mut bytes);
        bytes
    }
}
