//! The parts of a transcript's clean text that an editor has drawn over. They keep their offsets, and readers skip them.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::limits::RETRACTIONS;

/// In order, and not touching. Each ends with the `\r` that retracted it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Retracted(VecDeque<Range<u64>>);

impl Retracted {
    /// Retracts the `\r` at `offset`, and the last `count` bytes before it that are not retracted yet.
    pub fn add(&mut self, offset: u64, count: usize) {
        let mut start = offset.saturating_sub(count as u64);
        while let Some(last) = self.0.pop_back_if(|last| last.end >= start) {
            start = start.saturating_sub(last.end - last.start);
        }
        if self.0.len() == RETRACTIONS {
            self.0.pop_front();
        }
        self.0.push_back(start..offset + 1);
    }

    /// The first part that ends after `offset`.
    pub fn after(&self, offset: u64) -> Option<Range<u64>> {
        self.0.get(self.0.partition_point(|part| part.end <= offset)).cloned()
    }

    /// The pieces of `range` that are left.
    pub fn left_of(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut start = range.start;
        let pieces = std::iter::from_fn(move || {
            let part = self.after(start).unwrap_or(range.end..range.end);
            let piece = (start < range.end).then(|| start..part.start.min(range.end))?;
            start = part.end;
            Some(piece)
        });
        pieces.filter(|piece| !piece.is_empty())
    }

    /// The pieces before `end` that are left, the last first.
    pub fn left_before(&self, mut end: u64) -> impl Iterator<Item = Range<u64>> {
        let parts = self.0.range(..self.0.partition_point(|part| part.start < end)).rev();
        parts.cloned().chain(std::iter::once(0..0)).map(move |part| {
            let piece = part.end.min(end)..end;
            end = part.start;
            piece
        })
    }
}
