//! One output stream of a command: always read, bounded, and addressed by offset.
//!
//! Of a stream that is too long it keeps the head and the tail, which is where a log says what matters.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_protocol::processes::Stream;
use sandboxd_protocol::stream::Down;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{Notify, mpsc, watch};

use crate::sandbox::Job;

/// The first read is small, since most commands print little. Reads grow to the size of the pipe.
const FIRST_READ_BYTES: usize = 4 << 10;
const LARGEST_READ_BYTES: usize = 256 << 10;

pub struct Transcript {
    kept: watch::Sender<Kept>,
    refused: Notify,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Read {
    pub bytes: Vec<u8>,
    /// Between the offset that was asked for and `bytes`.
    pub dropped: u64,
    pub next_offset: u64,
    pub eof: bool,
}

#[derive(Default)]
struct Kept {
    capacity: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
    is_finished: bool,
}

impl Transcript {
    pub fn new(capacity: usize) -> Self {
        Self { kept: watch::Sender::new(Kept { capacity, ..Kept::default() }), refused: Notify::new() }
    }

    /// Reads `pipe` until the command has ended and all that it wrote is in.
    ///
    /// A child that still holds the pipe then is read in the background, so that it can go on writing. `grew` is
    /// called whenever that takes more memory.
    pub async fn collect(
        self: &Arc<Self>,
        mut pipe: pipe::Receiver,
        stream: Stream,
        tap: Option<&mpsc::Sender<Down>>,
        job: &Job,
        grew: impl Fn() + Send + 'static,
    ) {
        let mut size = FIRST_READ_BYTES;
        let mut ended = std::pin::pin!(job.wait());
        loop {
            let mut chunk = Vec::new();
            tokio::select! {
                biased;
                _ = &mut ended => break,
                () = self.refused.notified() => return,
                count = read_some(&mut pipe, &mut chunk, &mut size) => if count == 0 { return },
            }
            self.record(stream, chunk, tap).await;
        }
        // Only what is there now counts, or a child that keeps printing would keep the call from returning.
        let mut last = vec![0; rustix::io::ioctl_fionread(&pipe).unwrap_or(0) as usize];
        let count = rustix::io::read(&pipe, last.as_mut_slice()).unwrap_or(0);
        last.truncate(count);
        self.record(stream, last, tap).await;

        if !job.wait().await.left_nothing {
            let transcript = Arc::downgrade(self);
            tokio::spawn(async move {
                let mut chunk = Vec::new();
                while read_some(&mut pipe, &mut chunk, &mut size).await > 0 {
                    if let Some(transcript) = transcript.upgrade() {
                        let before = transcript.bytes_held();
                        transcript.kept.send_modify(|kept| kept.push(&chunk));
                        (transcript.bytes_held() > before).then(&grew);
                    }
                    chunk = Vec::new();
                }
            });
        }
    }

    pub async fn record(&self, stream: Stream, chunk: Vec<u8>, tap: Option<&mpsc::Sender<Down>>) {
        if !chunk.is_empty() {
            self.kept.send_modify(|kept| kept.push(&chunk));
            if let Some(tap) = tap {
                // A client that has gone takes its command with it.
                let _ = tap.send(Down::Output(stream, chunk)).await;
            }
        }
    }

    /// Closes the pipe, so that its writers get `SIGPIPE`.
    pub fn refuse_more(&self) {
        self.refused.notify_one();
    }

    pub fn finish(&self) {
        self.kept.send_modify(|kept| kept.is_finished = true);
    }

    pub async fn read(&self, offset: u64, most: usize, patience: Option<Duration>) -> Read {
        let mut changes = self.kept.subscribe();
        let arrival = async { drop(changes.wait_for(|kept| kept.total > offset || kept.is_finished).await) };
        let _ = tokio::time::timeout(patience.unwrap_or(Duration::MAX), arrival).await;
        self.kept.borrow().read(offset, most)
    }

    /// The head, how many bytes are missing, and the tail.
    pub fn whole(&self) -> (Vec<u8>, u64, Vec<u8>) {
        let kept = self.kept.borrow();
        let tail = kept.read(kept.head.len() as u64, usize::MAX);
        (kept.head.clone(), tail.dropped, tail.bytes)
    }

    /// What is kept of the last `count` bytes.
    pub fn last(&self, count: usize) -> Vec<u8> {
        let kept = self.kept.borrow();
        let first = kept.read(kept.total.saturating_sub(count as u64), count);
        [first.bytes, kept.read(first.next_offset, count).bytes].concat()
    }

    /// How much has been written.
    pub fn total(&self) -> u64 {
        self.kept.borrow().total
    }

    /// What it takes up in memory.
    pub fn bytes_held(&self) -> usize {
        let kept = self.kept.borrow();
        kept.head.capacity() + kept.tail.capacity()
    }
}

/// Safe to cancel. Returns 0 at the end. It gives other tasks a turn, however fast the writer is.
async fn read_some(pipe: &mut pipe::Receiver, chunk: &mut Vec<u8>, size: &mut usize) -> usize {
    if *size > FIRST_READ_BYTES {
        tokio::task::yield_now().await;
    }
    // An idle stream holds no buffer.
    let _ = pipe.readable().await;
    chunk.reserve_exact(*size);
    let count = pipe.read_buf(chunk).await.unwrap_or(0);
    if count == *size && *size < LARGEST_READ_BYTES {
        *size *= 4;
        if *size == LARGEST_READ_BYTES {
            enlarge(&*pipe);
        }
    }
    count
}

/// For fewer, larger reads and writes. The user's allowance of pipe memory may not stretch to it.
pub fn enlarge(pipe: impl AsFd) {
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, LARGEST_READ_BYTES);
}

impl Kept {
    fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let (head_room, tail_room) = (self.capacity / 2, self.capacity - self.capacity / 2);
        let (head, rest) = bytes.split_at(bytes.len().min(head_room - self.head.len()));
        self.head.extend_from_slice(head);
        let rest = &rest[rest.len().saturating_sub(tail_room)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(tail_room));
        self.tail.extend(rest);
    }

    /// At most `most` bytes with no gap in them, from `offset` or from the first kept byte after it.
    fn read(&self, offset: u64, most: usize) -> Read {
        let (head_end, tail_start) = (self.head.len() as u64, self.total - self.tail.len() as u64);
        let start = if offset < head_end { offset } else { offset.max(tail_start) };
        let mut bytes =
            self.head.get(start as usize..).unwrap_or_default().iter().take(most).copied().collect::<Vec<_>>();
        if let Some(skipped) = (start + bytes.len() as u64).checked_sub(tail_start) {
            let from = self.tail.len().min(skipped as usize);
            bytes.extend(self.tail.range(from..).take(most - bytes.len()));
        }
        let next_offset = start + bytes.len() as u64;
        Read { bytes, dropped: start - offset, next_offset, eof: self.is_finished && next_offset >= self.total }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_read_or_counted_as_dropped() {
        let all: Vec<u8> = (0..40).collect();
        for (capacity, chunk, most) in [0, 1, 7, 40, 99].into_iter().flat_map(|c| [(c, 1, 3), (c, 6, 50), (c, 40, 1)]) {
            let mut kept = Kept { capacity, is_finished: true, ..Kept::default() };
            all.chunks(chunk).for_each(|chunk| kept.push(chunk));
            let (mut read, mut seen) = (Read::default(), Vec::new());
            while !read.eof {
                let offset = read.next_offset;
                read = kept.read(offset, most);
                assert_eq!(read.bytes, all[(offset + read.dropped) as usize..read.next_offset as usize]);
                seen.extend_from_slice(&read.bytes);
            }
            let expected = if capacity >= 40 {
                all.clone()
            } else {
                [&all[..capacity / 2], &all[40 - capacity.div_ceil(2)..]].concat()
            };
            assert_eq!(seen, expected, "{capacity} {chunk} {most}");
        }
    }

    #[test]
    fn an_offset_past_the_end_reads_nothing() {
        let mut kept = Kept { capacity: 8, ..Kept::default() };
        kept.push(b"abcdef");
        assert_eq!(kept.read(u64::MAX, 4), Read { next_offset: u64::MAX, ..Read::default() });
    }
}
