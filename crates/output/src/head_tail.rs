//! A bounded buffer that keeps the head and the tail of a stream, addressed by offset from the stream's start.

use std::collections::VecDeque;
use std::ops::Range;

use sandboxd_protocol::text;

/// It takes memory only as bytes arrive, and never more than its capacity.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HeadTail {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    head_limit: usize,
    tail_limit: usize,
    end: u64,
}

impl HeadTail {
    /// Gives half of `capacity` to each end, which is where a log says what matters.
    pub fn new(capacity: usize) -> Self {
        Self { head_limit: capacity / 2, ..Self::tail_only(capacity.div_ceil(2)) }
    }

    /// Keeps the last `capacity` bytes.
    pub fn tail_only(capacity: usize) -> Self {
        Self { head: Vec::new(), tail: VecDeque::new(), head_limit: 0, tail_limit: capacity, end: 0 }
    }

    /// Keeps every byte that is pushed. It is for a stream that its source has bounded already.
    pub fn unbounded() -> Self {
        Self::new(usize::MAX)
    }

    /// A stream of `end` bytes, of which `tail` are the last. `None` if `tail` is longer than that.
    pub fn from_tail(tail: Vec<u8>, end: u64) -> Option<Self> {
        let empty = Self::tail_only(tail.len());
        (tail.len() as u64 <= end).then(|| Self { tail: tail.into(), end, ..empty })
    }

    pub fn capacity(&self) -> usize {
        self.head_limit + self.tail_limit
    }

    /// What it takes up in memory.
    pub fn bytes_held(&self) -> usize {
        self.head.capacity() + self.tail.capacity()
    }

    /// How many bytes the stream has had.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The offset of the tail's first byte.
    pub fn tail_start(&self) -> u64 {
        self.end - self.tail.len() as u64
    }

    /// How many bytes are missing between the head and the tail.
    pub fn dropped(&self) -> u64 {
        self.tail_start() - self.head.len() as u64
    }

    pub fn last(&self) -> Option<u8> {
        self.tail.back().or(self.head.last().filter(|_| self.dropped() == 0)).copied()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(self.head_limit - self.head.len()));
        self.head.reserve_exact(room_to_add(self.head.len(), head.len(), self.head_limit));
        self.head.extend_from_slice(head);
        let rest = &rest[rest.len().saturating_sub(self.tail_limit)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(self.tail_limit));
        self.tail.reserve_exact(room_to_add(self.tail.len(), rest.len(), self.tail_limit));
        self.tail.extend(rest);
        self.end += bytes.len() as u64;
    }

    /// Counts `count` bytes that the source dropped. The head ends here, and the tail starts again after them.
    pub fn skip(&mut self, count: u64) {
        if count > 0 {
            self.head_limit = self.head.len();
            self.tail.clear();
            self.end += count;
        }
    }

    /// Takes the last byte back, unless it has been dropped.
    pub fn pop(&mut self) -> Option<u8> {
        let byte = self.last()?;
        self.tail.pop_back().or_else(|| self.head.pop());
        self.end -= 1;
        Some(byte)
    }

    /// Makes it as if it had been [made](Self::new) with this capacity. It does nothing once bytes have been dropped.
    pub fn grow(&mut self, capacity: usize) {
        if self.dropped() == 0 && capacity > self.capacity() {
            let tail = Vec::from(std::mem::take(&mut self.tail));
            (self.head_limit, self.tail_limit) = (capacity / 2, capacity.div_ceil(2));
            self.end = self.head.len() as u64;
            self.push(&tail);
        }
    }

    /// At most `most` bytes with no gap in them, from `offset` or the first kept byte after it, and where they start.
    pub fn read(&self, offset: u64, most: usize) -> (u64, Vec<u8>) {
        let is_in_head = offset < self.head.len() as u64;
        let start = if is_in_head { offset } else { offset.max(self.tail_start()) };
        let end = if is_in_head && self.dropped() > 0 { self.head.len() as u64 } else { self.end };
        (start, self.copy(start..end.min(start.saturating_add(most as u64))))
    }

    /// What is kept of `range`.
    pub fn copy(&self, range: Range<u64>) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.copy_to(range, &mut bytes);
        bytes
    }

    /// Appends what is kept of `range`.
    pub fn copy_to(&self, range: Range<u64>, target: &mut Vec<u8>) {
        let ((front, back), tail_start) = (self.tail.as_slices(), self.tail_start());
        let pieces = [(0, &self.head[..]), (tail_start, front), (tail_start + front.len() as u64, back)];
        let pieces = pieces.map(|(start, piece)| {
            let index = |offset: u64| offset.saturating_sub(start).min(piece.len() as u64) as usize;
            &piece[index(range.start)..index(range.end.max(range.start))]
        });
        target.reserve(pieces.iter().map(|piece| piece.len()).sum());
        pieces.iter().for_each(|piece| target.extend_from_slice(piece));
    }

    /// The head and the tail with a line that marks any gap, and how many bytes are missing. See [`text::mark_gap`].
    pub fn with_gap_marked(&self) -> (Vec<u8>, u64) {
        match self.dropped() {
            0 => (self.copy(0..self.end), 0),
            dropped => text::mark_gap(&self.head, dropped, &self.copy(self.tail_start()..self.end)),
        }
    }

    /// Whether the whole stream is kept, and is at most `most` bytes long.
    pub fn fits(&self, most: usize) -> bool {
        self.dropped() == 0 && self.end <= most as u64
    }

    /// At most `most` bytes of the stream, half from each end, cut between characters.
    ///
    /// Unless it [fits](Self::fits), a line between the halves says how many bytes are left out. That line ends with
    /// `advice`, which is given the offset of the gap.
    pub fn excerpt(&self, most: usize, advice: impl FnOnce(usize) -> String) -> Vec<u8> {
        self.counted_excerpt(most, advice).0
    }

    /// An [excerpt](Self::excerpt), and how many bytes it leaves out.
    pub fn counted_excerpt(&self, most: usize, advice: impl FnOnce(usize) -> String) -> (Vec<u8>, u64) {
        if self.fits(most) {
            return (self.copy(0..self.end), 0);
        }
        let half = most / 2;
        let (head_end, tail_start) = match self.dropped() {
            0 => (self.end, 0),
            _ => (self.head.len() as u64, self.tail_start()),
        };
        // One byte more shows whether the cut would split a character.
        let head = self.copy(0..head_end.min(half as u64 + 1));
        let tail = self.copy(tail_start.max(self.end.saturating_sub(half as u64))..self.end);
        let is_boundary = |bytes: &[u8], at: usize| !bytes.get(at).is_some_and(|byte| text::is_continuation(*byte));
        let end = head.len().min(half);
        let end = (end.saturating_sub(3)..=end).rfind(|end| is_boundary(&head, *end)).unwrap_or(end);
        let start = (0..4).find(|start| is_boundary(&tail, *start)).unwrap_or(0);
        let (head, tail) = (&head[..end], &tail[start..]);
        let left_out = self.end - (head.len() + tail.len()) as u64;
        let gap = format!("\n[... {left_out} bytes left out; {} ...]\n", advice(end));
        ([head, gap.as_bytes(), tail].concat(), left_out)
    }
}

/// How much to reserve before `more` bytes are added to `length`: it doubles, but not past `limit`.
fn room_to_add(length: usize, more: usize, limit: usize) -> usize {
    if more == 0 { 0 } else { (length + more).next_power_of_two().min(limit) - length }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(mut buffer: HeadTail, bytes: &[u8], chunk: usize) -> HeadTail {
        bytes.chunks(chunk).for_each(|chunk| buffer.push(chunk));
        buffer
    }

    #[test]
    fn every_byte_is_read_or_counted_as_dropped() {
        let all: Vec<u8> = (0..40).collect();
        for (capacity, chunk, most) in [0, 1, 7, 40, 99].into_iter().flat_map(|c| [(c, 1, 3), (c, 6, 50), (c, 40, 1)]) {
            let buffer = filled(HeadTail::new(capacity), &all, chunk);
            let (mut offset, mut seen) = (0, Vec::new());
            while offset < 40 {
                let (start, bytes) = buffer.read(offset, most);
                offset = start + bytes.len() as u64;
                assert_eq!(bytes, all[start as usize..offset as usize]);
                seen.extend(bytes);
            }
            let kept = capacity.min(40);
            assert_eq!(seen, [&all[..kept / 2], &all[40 - kept.div_ceil(2)..]].concat(), "{capacity} {chunk} {most}");
            assert_eq!((buffer.copy(0..99), buffer.dropped()), (seen, 40 - kept as u64));
            assert!(buffer.bytes_held() <= capacity);
        }
    }

    #[test]
    fn an_offset_past_the_end_reads_nothing() {
        assert_eq!(filled(HeadTail::new(8), b"abcdef", 6).read(u64::MAX, 4), (u64::MAX, Vec::new()));
    }

    #[test]
    fn one_that_grew_keeps_what_a_larger_one_would() {
        let mut grown = filled(HeadTail::new(4), b"abcd", 1);
        grown.grow(10);
        assert_eq!(filled(grown, b"efghijklmn", 3), filled(HeadTail::new(10), b"abcdefghijklmn", 1));

        let mut too_late = filled(HeadTail::new(4), b"abcde", 1);
        too_late.grow(10);
        assert_eq!((too_late.capacity(), too_late.copy(0..5)), (4, b"abde".to_vec()));
    }

    #[test]
    fn an_excerpt_keeps_whole_characters_and_counts_the_rest() {
        let excerpt = |text: &str, most| {
            filled(HeadTail::unbounded(), text.as_bytes(), 2).excerpt(most, |offset| format!("from {offset}"))
        };
        assert_eq!(excerpt("abcdef", 6), b"abcdef");
        assert_eq!(excerpt("abcdefg", 4), b"ab\n[... 3 bytes left out; from 2 ...]\nfg");
        assert_eq!(excerpt("€€€€", 8), "€\n[... 6 bytes left out; from 3 ...]\n€".as_bytes());
    }

    #[test]
    fn skipped_bytes_are_one_gap_that_no_excerpt_crosses() {
        let mut buffer = HeadTail::unbounded();
        for (skipped, bytes) in [(0, "ab"), (0, "c"), (5, "lost"), (2, "yz")] {
            buffer.skip(skipped);
            buffer.push(bytes.as_bytes());
        }
        assert_eq!((buffer.end(), buffer.dropped(), buffer.fits(99)), (16, 11, false));
        assert_eq!(
            buffer.excerpt(99, |offset| format!("from {offset}")),
            b"abc\n[... 11 bytes left out; from 3 ...]\nyz"
        );
    }

    #[test]
    fn bytes_are_taken_back_as_far_as_a_gap() {
        for (bytes, taken) in [(&b"abcd"[..], &b"dcba"[..]), (b"abcde", b"ed")] {
            let mut buffer = filled(HeadTail::new(4), bytes, 1);
            assert_eq!(Vec::from_iter(std::iter::from_fn(|| buffer.pop())), taken);
        }
    }
}
