//! A connection that has become a stream of frames to one process.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use sandboxd_protocol::connection::{Attach, Attached};
use sandboxd_protocol::processes::{Outcome, Stream};
use sandboxd_protocol::stream::{self, Down, Frame, Up};
use sandboxd_protocol::{Error, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

use super::client::Client;
use super::connection::hang_up;
use super::process::{self, Command, KillOnDrop, Process};

/// Frames on their way to the client. With the socket's buffer, this is all the slack that a slow reader has.
const QUEUED_FRAMES: usize = 2;

/// The most output in one frame.
const CHUNK_BYTES: usize = 128 << 10;

pub struct Attachment {
    process: Arc<Process>,
    read_only: bool,
    frames: (mpsc::Sender<Down>, mpsc::Receiver<Down>),
    /// Where to start in a process that was running already.
    offset: Option<u64>,
    /// For a command that this connection started.
    owner: Option<KillOnDrop>,
}

pub async fn begin(client: &Client, request: Attach) -> Result<(Attached, Attachment)> {
    let Attach { pid, run, offset, read_only, .. } = request;
    let frames = mpsc::channel(QUEUED_FRAMES);
    let (process, offset, owner, enforced) = match (pid, run, offset) {
        (Some(pid), None, offset) => (client.process(pid)?, Some(offset.unwrap_or(0)), None, None),
        (None, Some(run), None) => {
            let (command, name, spec) = Command::attached(*run, frames.0.clone())?;
            let started = process::start(client, command, name.as_deref(), spec).await?;
            (started.process.clone(), None, Some(KillOnDrop::new(started.process)), started.enforced)
        }
        _ => return Err(Error::invalid("give exactly one of `pid` and `run`, and `offset` only with `pid`")),
    };
    let warnings = owner.as_ref().map(|_| process.take_warnings()).unwrap_or_default();
    let attached =
        Attached { pid: process.pid, sandbox_id: process.sandbox_id.clone(), session_id: None, enforced, warnings };
    Ok((attached, Attachment { process, read_only, frames, offset, owner }))
}

impl Attachment {
    /// Relays until the process has ended and the client has all of its output, or the client goes.
    pub async fn relay(self, reader: &mut BufReader<OwnedReadHalf>, writer: &mut OwnedWriteHalf) {
        let Self { process, read_only, frames: (frames, mut queued), offset, owner } = self;
        let (input, typed) = mpsc::unbounded_channel();
        let window = AtomicUsize::new(0);
        let produce = async {
            let last = tokio::select! {
                outcome = follow(&process, offset, &frames) => Down::Exit(outcome),
                () = feed(&process, typed, &window, &frames) => return,
                heard = hear(&process, reader, read_only, input, &window) => match heard {
                    Ok(()) => return,
                    Err(error) => Down::Failed(error),
                },
            };
            if matches!(last, Down::Exit(_)) {
                owner.into_iter().for_each(KillOnDrop::release);
            }
            let _ = frames.send(last).await;
            std::future::pending().await
        };
        let write = async {
            while let Some(frame) = queued.recv().await {
                let is_last = matches!(frame, Down::Exit(_) | Down::Failed(_));
                let (header, payload) = frame.encode();
                let mut whole = bytes::Buf::chain(header.as_slice(), payload.as_slice());
                if writer.write_all_buf(&mut whole).await.is_err() || is_last {
                    return;
                }
            }
        };
        tokio::select! {
            () = produce => {}
            () = write => {}
        }
    }
}

/// Sends the output of a process that was running already; one that the connection started sends its own.
async fn follow(process: &Process, offset: Option<u64>, frames: &mpsc::Sender<Down>) -> Outcome {
    let copy = async |stream: Stream| {
        let mut offset = offset?;
        loop {
            let read = process.read_output(stream, offset, CHUNK_BYTES, None).await;
            if read.dropped > 0 {
                frames.send(Down::Dropped(read.dropped)).await.ok()?;
            }
            if !read.bytes.is_empty() {
                frames.send(Down::Output(stream, read.bytes)).await.ok()?;
            }
            if read.eof {
                return Some(());
            }
            offset = read.next_offset;
        }
    };
    tokio::join!(copy(Stream::Stdout), copy(Stream::Stderr), process.wait()).2
}

/// Writes the client's input to the process. `None` is the end of input.
async fn feed(
    process: &Process,
    mut typed: mpsc::UnboundedReceiver<Option<Vec<u8>>>,
    window: &AtomicUsize,
    frames: &mpsc::Sender<Down>,
) {
    while let Some(input) = typed.recv().await {
        let Some(bytes) = input else {
            process.close_input().await;
            break;
        };
        // Input that cannot be written is never taken, so the client stops reading its own.
        if process.write_input(&bytes, None).await.is_err() {
            break;
        }
        window.fetch_sub(bytes.len(), Ordering::Relaxed);
        let _ = frames.send(Down::Taken(bytes.len() as u64)).await;
    }
    drop(typed);
    std::future::pending().await
}

/// Reads the client's frames until it hangs up or breaks a rule.
async fn hear(
    process: &Process,
    reader: &mut BufReader<OwnedReadHalf>,
    read_only: bool,
    input: mpsc::UnboundedSender<Option<Vec<u8>>>,
    window: &AtomicUsize,
) -> Result<()> {
    let mut header = [0; stream::HEADER_BYTES];
    while reader.read_exact(&mut header).await.is_ok() {
        let mut payload = vec![0; stream::payload_length(header)?];
        if reader.read_exact(&mut payload).await.is_err() {
            break;
        }
        match Up::decode(header, payload)? {
            _ if read_only => return Err(Error::denied("this attachment is read-only")),
            Up::Input(bytes) if bytes.is_empty() => {}
            Up::Input(bytes)
                if window.fetch_add(bytes.len(), Ordering::Relaxed) + bytes.len() > stream::INPUT_WINDOW =>
            {
                return Err(Error::limit(format!("over {} bytes of input are not yet taken", stream::INPUT_WINDOW)));
            }
            Up::Input(bytes) => drop(input.send(Some(bytes))),
            Up::EndOfInput => drop(input.send(None)),
            Up::Signal(signal) => process.signal(signal).await,
            Up::CloseOutput(stream) => process.close_output(stream),
            Up::Resize { .. } | Up::Detach => return Err(Error::invalid("this process has no terminal")),
        }
    }
    hang_up(reader.get_ref()).await;
    Ok(())
}
