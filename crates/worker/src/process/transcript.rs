//! One output stream of a command: always read, bounded, and addressed by offset.
//!
//! Its buffer starts small and doubles, up to the size that was asked for, while the sandbox's budget has room.

mod backlog;
mod diverted;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandboxd_output::HeadTail;
use sandboxd_protocol::processes::Stream;
use sandboxd_protocol::stream::Down;
use sandboxd_protocol::values::Size;
use sandboxd_protocol::{Encoding, Result};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{Notify, RwLock, mpsc, watch};

use super::client_pipe::{self, ClientPipe};
use crate::budget::Reservation;
use crate::instance::Job;
use crate::{blocking, limits};

/// The first read is small, since most commands print little. Reads grow to the size of the pipe.
const FIRST_READ_BYTES: usize = 4 << 10;
pub(super) const LARGEST_READ_BYTES: usize = 256 << 10;

pub struct Transcript {
    /// A large read holds this on another thread. So does a client's pipe, for as long as it has a backlog.
    buffer: Arc<RwLock<HeadTail>>,
    /// What the buffer may grow to.
    wanted_bytes: usize,
    reservation: Mutex<Reservation>,
    progress: watch::Sender<Progress>,
    refused: Notify,
    /// On its way to [`Self::collect`].
    client_pipe: Mutex<Option<ClientPipe>>,
    has_client_pipe: Notify,
}

#[derive(Default)]
struct Progress {
    total: u64,
    bytes_held: usize,
    is_finished: bool,
}

pub struct Read {
    pub bytes: Vec<u8>,
    /// Between the offset that was asked for and `bytes`.
    pub dropped: u64,
    pub next_offset: u64,
    pub eof: bool,
}

impl Transcript {
    pub fn new(wanted_bytes: usize, reservation: Reservation) -> Self {
        let buffer = Arc::new(RwLock::new(HeadTail::new(wanted_bytes.min(limits::LEAST_OUTPUT_BYTES))));
        Self {
            buffer,
            wanted_bytes,
            reservation: Mutex::new(reservation),
            progress: Default::default(),
            refused: Notify::new(),
            client_pipe: Mutex::new(None),
            has_client_pipe: Notify::new(),
        }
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
                () = self.has_client_pipe.notified() => {
                    let client = self.client_pipe.lock().take();
                    if let Some((client, tap)) = client.zip(tap) {
                        let Some(returned) = self.collect_through(client, pipe, tap, job).await else { return };
                        pipe = returned;
                    }
                }
                count = read_some(&mut pipe, &mut chunk, &mut size) => if count == 0 { return },
            }
            self.record(stream, chunk, tap).await;
        }
        // Only what is there now counts, or a child that keeps printing would keep the call from returning.
        let last = read_up_to(&pipe, rustix::io::ioctl_fionread(&pipe).unwrap_or(0) as usize);
        self.record(stream, last, tap).await;

        if !job.wait().await.left_nothing {
            let transcript = Arc::downgrade(self);
            tokio::spawn(async move {
                let mut chunk = Vec::new();
                while read_some(&mut pipe, &mut chunk, &mut size).await > 0 {
                    if let Some(transcript) = transcript.upgrade() {
                        let before = transcript.bytes_held();
                        transcript.push(&chunk).await;
                        (transcript.bytes_held() > before).then(&grew);
                    }
                    chunk = Vec::new();
                }
            });
        }
    }

    pub async fn record(&self, stream: Stream, chunk: Vec<u8>, tap: Option<&mpsc::Sender<Down>>) {
        if !chunk.is_empty() {
            self.push(&chunk).await;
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

    /// From now on what it holds counts against the registry's limit for ended commands, and not the sandbox's budget.
    pub fn finish(&self) {
        self.reservation.lock().resize(0);
        self.client_pipe.lock().take();
        self.progress.send_modify(|progress| progress.is_finished = true);
    }

    /// At most `most` bytes with no gap in them, from `offset` or from the first kept byte after it.
    pub async fn read(&self, offset: u64, most: usize, patience: Option<Duration>) -> Result<Read> {
        let mut changes = self.progress.subscribe();
        let arrival =
            async { drop(changes.wait_for(|progress| progress.total > offset || progress.is_finished).await) };
        let _ = tokio::time::timeout(patience.unwrap_or(Duration::MAX), arrival).await;
        let buffer = self.buffer.clone().read_owned().await;
        let (is_finished, unread) = (self.progress.borrow().is_finished, buffer.end().saturating_sub(offset));
        let read = move || {
            let (start, bytes) = buffer.read(offset, most);
            let next_offset = start + bytes.len() as u64;
            Read { bytes, dropped: start - offset, next_offset, eof: is_finished && next_offset >= buffer.end() }
        };
        blocking::if_large(most.min(unread as usize), read).await
    }

    /// Its head and tail, and how many bytes are missing between them. In text, a line marks the gap.
    pub async fn whole(&self, encoding: Encoding) -> Result<(String, u64)> {
        let buffer = self.buffer.clone().read_owned().await;
        blocking::if_large(buffer.bytes_held(), move || match encoding {
            Encoding::Base64 => (encoding.encode(&buffer.copy(0..buffer.end())), buffer.dropped()),
            Encoding::Utf8 => {
                let (bytes, dropped) = buffer.with_gap_marked();
                (String::from_utf8(bytes).unwrap_or_else(|invalid| encoding.encode(invalid.as_bytes())), dropped)
            }
        })
        .await
    }

    /// What is kept of the last `count` bytes.
    pub async fn last(&self, count: usize) -> Vec<u8> {
        let buffer = self.buffer.read().await;
        buffer.copy(buffer.end().saturating_sub(count as u64)..buffer.end())
    }

    /// Says so, if the budget has cost output that would have been kept.
    pub async fn budget_warning(&self) -> Option<String> {
        let buffer = self.buffer.read().await;
        (buffer.dropped() > 0 && buffer.capacity() < self.wanted_bytes).then(|| {
            let [kept, budget] =
                [buffer.capacity(), self.reservation.lock().total()].map(|bytes| Size::Bytes(bytes as u64));
            format!(
                "only {kept} of the output was kept, as the sandbox's running commands share {budget} for theirs; \
                write it to a file, or raise `--memory`"
            )
        })
    }

    /// How much has been written.
    pub fn total(&self) -> u64 {
        self.progress.borrow().total
    }

    /// What it takes up in memory.
    pub fn bytes_held(&self) -> usize {
        self.progress.borrow().bytes_held
    }

    async fn push(&self, bytes: &[u8]) {
        self.append(&mut *self.buffer.write().await, bytes);
    }

    fn append(&self, buffer: &mut HeadTail, bytes: &[u8]) {
        let needed = (buffer.end() as usize).saturating_add(bytes.len()).min(self.wanted_bytes);
        while buffer.dropped() == 0 && buffer.capacity() < needed {
            let (mut reservation, capacity) = (self.reservation.lock(), (buffer.capacity() * 2).min(self.wanted_bytes));
            let reserved = reservation.bytes() + capacity - buffer.capacity();
            if !reservation.resize(reserved) {
                break;
            }
            buffer.grow(capacity);
        }
        buffer.push(bytes);
        self.progress
            .send_modify(|progress| (progress.total, progress.bytes_held) = (buffer.end(), buffer.bytes_held()));
    }
}

/// Reads bytes that are known to be in a pipe. If its writer has set `O_DIRECT`, each read gives only one write's worth.
fn read_up_to(pipe: impl AsFd, wanted: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(wanted);
    while bytes.len() < wanted && matches!(rustix::io::read(&pipe, rustix::buffer::spare_capacity(&mut bytes)), Ok(1..))
    {
    }
    bytes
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
            client_pipe::enlarge(&*pipe, LARGEST_READ_BYTES);
        }
    }
    count
}
