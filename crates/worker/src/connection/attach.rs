//! A connection that has become a stream of frames to one process.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use sandboxd_approval::Gate;
use sandboxd_init::messages::Grouping;
use sandboxd_protocol::connection::{Attach, Attached};
use sandboxd_protocol::processes::{Outcome, Stream};
use sandboxd_protocol::stream::{self, Direction, Down, Frame, Up};
use sandboxd_protocol::terminals::ShellSignal;
use sandboxd_protocol::{Error, Result, Signal};
use sandboxd_terminal::Size;
use sandboxd_terminal::messages::{AttachOptions, Chunk};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

use super::offers::Offers;
use super::reader::hang_up;
use crate::limits;
use crate::process::{
    self, ClientPipe, Command, Descriptors, Inherited, KillOnDrop, Owner, Pipes, Process, Registry, Started, Streams,
};
use crate::sandbox::Scope;

/// Frames on their way to the client. With the socket's buffer, this is all the slack that a slow reader has.
const QUEUED_FRAMES: usize = 2;

/// The most output in one frame.
const CHUNK_BYTES: usize = 128 << 10;

/// How long a job's last output gets to pass the news that it has stopped, which comes by a shorter way. It also
/// bounds how often a command can make its client hear that.
const STOP_DELAY: Duration = Duration::from_millis(50);

pub struct Attachment {
    relay: Relay,
    queued: mpsc::Receiver<Down>,
    /// For a process that this connection started.
    owner: Option<KillOnDrop>,
}

struct Relay {
    process: Arc<Process>,
    /// For a terminal.
    person: Option<process::Attachment>,
    /// Where to start in the pipes of a process that was running already.
    offset: Option<u64>,
    read_only: bool,
    frames: mpsc::Sender<Down>,
    /// Input that has come and is not yet written.
    window: AtomicUsize,
    job_control: bool,
    descriptors: Descriptors,
    offers: Offers,
}

/// What a client sends to the process, in order.
enum Input {
    Bytes(Vec<u8>),
    /// All that comes through it.
    Pipe(ClientPipe),
    End,
}

/// How the client's side ended.
enum Parting {
    HungUp,
    Detached,
}

pub async fn begin(
    scope: &Scope,
    registry: &Arc<Registry>,
    gate: &Arc<Gate>,
    request: Attach,
) -> Result<(Attached, Attachment)> {
    let Attach { pid, run, session_id, shell, timeout_secs, on_terminal, offset, read_only, job_control, descriptors } =
        request;
    let (frames, queued) = mpsc::channel(QUEUED_FRAMES);
    let is_new = run.is_some() || shell.is_some();
    if (is_new && offset.is_some()) || (shell.is_none() && timeout_secs.is_some()) {
        return Err(Error::invalid("`offset` is for a process that exists, and `timeout_secs` for `shell`"));
    }
    if !is_new && (job_control || !descriptors.is_empty()) {
        return Err(Error::invalid("`job_control` and `descriptors` are for `run` and `shell`"));
    }
    let (descriptors, for_command) = Descriptors::open(&descriptors)?;
    let grouping = if job_control { Grouping::Job } else { Grouping::Session };
    let inherited = Inherited { grouping, descriptors: for_command };
    let join = async |process: Arc<Process>| {
        let options = AttachOptions { offset, read_only, lossless: false, answers_queries: on_terminal };
        let person = match process.terminal() {
            Some(terminal) => Some(terminal.attach(options).await?),
            None => None,
        };
        Ok::<_, Error>((Started { process, enforced: None }, person))
    };
    let (Started { process, enforced }, person) = match (pid, session_id, run, shell) {
        (Some(pid), None, None, None) => join(registry.find(scope, pid)?).await?,
        (None, Some(session_id), None, None) => join(registry.find_terminal(scope, &session_id)?.0).await?,
        (None, None, Some(run), None) => {
            let command = Command::attached(*run, frames.clone(), inherited)?;
            (process::run_command(scope, registry, gate, command).await?, None)
        }
        (None, None, None, Some(shell)) => {
            let owner =
                Owner { time_limit: timeout_secs.map(|limit| limit.0), answers_queries: on_terminal, inherited };
            process::open_terminal(scope, registry, gate, *shell, Some(owner)).await?
        }
        _ => return Err(Error::invalid("give exactly one of `pid`, `session_id`, `run` and `shell`")),
    };
    let attached = Attached {
        pid: process.pid,
        sandbox_id: process.sandbox_id.clone(),
        session_id: person.as_ref().map(|_| process::session_id(process.pid)),
        enforced,
        asks: scope.sandbox(&process.sandbox_id).ok().and_then(|it| it.running()).is_some_and(|it| it.enforced.ask),
        pipes: is_new && person.is_none(),
        warnings: if is_new { process.take_warnings() } else { Vec::new() },
    };
    let (owner, offset) = (is_new.then(|| KillOnDrop::new(process.clone())), (!is_new).then(|| offset.unwrap_or(0)));
    let (window, offers) = Default::default();
    let relay = Relay { process, person, offset, read_only, frames, window, job_control, descriptors, offers };
    Ok((attached, Attachment { relay, queued, owner }))
}

impl Attachment {
    /// Relays until the process has ended and the client has all of its output, or the client goes.
    pub async fn relay(self, reader: &mut BufReader<OwnedReadHalf>, writer: &mut OwnedWriteHalf) {
        let Self { relay, mut queued, owner } = self;
        let (input, typed) = mpsc::unbounded_channel();
        let mut feed = std::pin::pin!(relay.feed(typed));
        let produce = async {
            let mut is_fed = false;
            let (mut follow, mut hear) = (std::pin::pin!(relay.follow()), std::pin::pin!(relay.hear(reader, input)));
            let last = loop {
                tokio::select! {
                    outcome = &mut follow => break outcome.map_or_else(Down::Failed, Down::Exit),
                    () = &mut feed, if !is_fed => is_fed = true,
                    parting = &mut hear => match parting {
                        Err(error) => break Down::Failed(error),
                        Ok(Parting::HungUp) => return,
                        Ok(Parting::Detached) => {
                            owner.into_iter().for_each(KillOnDrop::release);
                            relay.job_control.then(|| tokio::spawn(keep_running(relay.process.clone())));
                            if !is_fed {
                                let _ = tokio::time::timeout(limits::WRITE_DEADLINE, feed).await;
                            }
                            return;
                        }
                    },
                }
            };
            // A terminal that its owner saw to the end is closed, and leftover children live on.
            if let (Down::Exit(_), Some(owner)) = (&last, owner) {
                relay.process.terminal().into_iter().for_each(|terminal| terminal.mark_closed());
                owner.release();
            }
            let _ = relay.frames.send(last).await;
            std::future::pending().await
        };
        let write = async {
            while let Some(frame) = queued.recv().await {
                let is_last = matches!(frame, Down::Exit(_) | Down::Failed(_));
                let offered = if let Down::Pipe(direction) = frame { Some(direction) } else { None };
                let (header, payload) = frame.encode();
                let sent = match offered {
                    Some(direction) => relay.offers.send(direction, &header, writer.as_ref()).await,
                    None => 0,
                };
                // A client that has gone may have sent `Detach` first, so it is the reader that ends the relay.
                let _ = writer.write_all_buf(&mut bytes::Buf::chain(&header[sent..], payload.as_slice())).await;
                if is_last {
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

/// A job whose client has detached has no shell left to continue it.
async fn keep_running(process: Arc<Process>) {
    loop {
        // Also at first, since the relay may have taken the news of a stop.
        process.job.signal(Signal::CONT).await;
        tokio::select! {
            _ = process.job.wait() => return,
            () = process.job.stopped() => tokio::time::sleep(STOP_DELAY).await,
        }
    }
}

async fn feed_from(pipe: ClientPipe, process: Arc<Process>, frames: mpsc::Sender<Down>) {
    if let Streams::Pipes(pipes) = &process.streams {
        pipes.write_from(pipe, &frames).await;
    }
}

impl Relay {
    /// Sends all that the process has to tell, until it has ended.
    async fn follow(&self) -> Result<Outcome> {
        let job = &self.process.job;
        let report_stops = async {
            loop {
                job.stopped().await;
                tokio::time::sleep(STOP_DELAY).await;
                let _ = self.frames.send(Down::Suspend).await;
            }
        };
        let output = async { tokio::join!(self.follow_output(), self.descriptors.relay(job, &self.frames)).0 };
        tokio::select! {
            outcome = output => outcome,
            never = report_stops, if self.job_control => never,
        }
    }

    /// Sends the output, but for a command that this connection started, which sends its own.
    async fn follow_output(&self) -> Result<Outcome> {
        if let Some(person) = &self.person {
            while let Some(Chunk { bytes, dropped_bytes, .. }) = person.next().await? {
                self.send_output(Stream::Stdout, &bytes, dropped_bytes).await;
            }
        } else if let (Streams::Pipes(pipes), Some(offset)) = (&self.process.streams, self.offset) {
            tokio::try_join!(self.copy(pipes, Stream::Stdout, offset), self.copy(pipes, Stream::Stderr, offset))?;
        }
        Ok(self.process.wait().await)
    }

    async fn copy(&self, pipes: &Pipes, stream: Stream, mut offset: u64) -> Result<()> {
        loop {
            let read = pipes.output(stream).read(offset, CHUNK_BYTES, None).await?;
            self.send_output(stream, &read.bytes, read.dropped).await;
            if read.eof {
                return Ok(());
            }
            offset = read.next_offset;
        }
    }

    async fn send_output(&self, stream: Stream, bytes: &[u8], dropped: u64) {
        let notice = (dropped > 0).then_some(Down::Dropped(dropped));
        // A redraw of a large screen can be longer than a frame.
        for frame in notice.into_iter().chain(bytes.chunks(CHUNK_BYTES).map(|part| Down::Output(stream, part.into()))) {
            let _ = self.frames.send(frame).await;
        }
    }

    /// Writes the client's input. What cannot be written is never taken, so that the client stops reading its own.
    async fn feed(&self, mut typed: mpsc::UnboundedReceiver<Input>) {
        while let Some(input) = typed.recv().await {
            let input = match input {
                Input::Bytes(bytes) => Some(bytes),
                Input::End => None,
                Input::Pipe(pipe) => {
                    // It borrows the command's input, and must give that back even if this connection ends.
                    let _ = tokio::spawn(feed_from(pipe, self.process.clone(), self.frames.clone())).await;
                    continue;
                }
            };
            let written = match (&self.person, &self.process.streams, &input) {
                (Some(person), _, Some(bytes)) => {
                    if self.offset.is_none() && !self.job_control && person.asks_to_suspend(bytes).await {
                        let _ = self.frames.send(Down::Suspend).await;
                    }
                    person.write_all(bytes).await
                }
                (Some(person), _, None) => person.end_input().await,
                (None, Streams::Pipes(pipes), Some(bytes)) => pipes.write(bytes, None).await.map(drop),
                (None, Streams::Pipes(pipes), None) => {
                    pipes.close_input().await;
                    Ok(())
                }
                (None, Streams::Terminal(_), _) => return,
            };
            let (Ok(()), Some(bytes)) = (written, input) else { return };
            self.window.fetch_sub(bytes.len(), Ordering::Relaxed);
            let _ = self.frames.send(Down::Taken(bytes.len() as u64)).await;
        }
    }

    /// Reads the client's frames until it goes or breaks a rule.
    async fn hear(
        &self,
        reader: &mut BufReader<OwnedReadHalf>,
        input: mpsc::UnboundedSender<Input>,
    ) -> Result<Parting> {
        let (mut header, mut has_ended) = ([0; stream::HEADER_BYTES], false);
        while reader.read_exact(&mut header).await.is_ok() {
            let length = stream::payload_length(header)?;
            let mut payload = Vec::with_capacity(length);
            if reader.take(length as u64).read_to_end(&mut payload).await.ok() != Some(length) {
                break;
            }
            match (Up::decode(header, payload)?, &self.process.streams) {
                (Up::Detach, _) => return Ok(Parting::Detached),
                _ if self.read_only => return Err(Error::denied("this attachment is read-only")),
                (Up::Input(bytes), _) if bytes.is_empty() => {}
                (Up::Input(bytes), _) => {
                    if self.window.fetch_add(bytes.len(), Ordering::Relaxed) + bytes.len() > stream::INPUT_WINDOW {
                        return Err(Error::limit(format!(
                            "over {} bytes of input are not yet taken",
                            stream::INPUT_WINDOW
                        )));
                    }
                    _ = input.send(Input::Bytes(bytes));
                }
                (Up::EndOfInput, _) if std::mem::replace(&mut has_ended, true) => {}
                (Up::EndOfInput, _) => _ = input.send(Input::End),
                (Up::Descriptor(number, bytes), _) => self.descriptors.take(number, bytes)?,
                (Up::AskPipe(direction), Streams::Pipes(_)) if self.offset.is_none() => {
                    self.offers.ask(direction, &self.frames)?;
                }
                (Up::UsePipe(direction), Streams::Pipes(pipes)) => match (direction, self.offers.take(direction)?) {
                    (Direction::Input, pipe) => _ = input.send(Input::Pipe(pipe)),
                    (Direction::Output, pipe) => pipes.output(Stream::Stdout).divert(pipe),
                },
                (Up::AskPipe(_) | Up::UsePipe(_), _) => {
                    return Err(Error::invalid("pipes are for `attach` with `run`"));
                }
                (Up::Signal(signal), Streams::Pipes(_)) => self.process.job.signal(signal).await,
                // These two fail once the program has ended, which the client is about to hear, or if the sandbox has
                // no room for a larger screen.
                (Up::Signal(signal), Streams::Terminal(terminal)) => {
                    _ = terminal.call(ShellSignal { session_id: String::new(), signal: Some(signal) }).await;
                }
                (Up::Resize { rows, cols }, streams) => {
                    if let (size, Streams::Terminal(terminal)) = (Size::new(rows, cols)?, streams) {
                        _ = terminal.resize(size).await;
                    }
                }
                (Up::CloseOutput(stream), Streams::Pipes(pipes)) => pipes.output(stream).refuse_more(),
                (Up::CloseOutput(_), Streams::Terminal(_)) => return Ok(Parting::HungUp),
            }
        }
        hang_up(reader.get_ref()).await;
        Ok(Parting::HungUp)
    }
}
