//! Joins this process's streams and signals to an attached command.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal as Raw};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, Stat};
use rustix::io::Errno;
use sandboxd_client::{Client, FrameReader, FrameWriter};
use sandboxd_output::HeadTail;
use sandboxd_protocol::Signal;
use sandboxd_protocol::connection::Attached;
use sandboxd_protocol::processes::{Outcome, Stream};
use sandboxd_protocol::stream::{Direction, Down, INPUT_WINDOW, PIPE_BYTES, Up};

use crate::approval::held::{self, Questions};
use crate::bulk::{self, Countdown, OutputPipe};
use crate::inherit::{Inherited, job};
use crate::interrupt::{self, Watch};
use crate::{daemon, output};

const READ_BYTES: usize = 128 << 10;

/// Half of the daemon's pipe, so that it is filled and emptied at the same time.
const PIPED_READ_BYTES: usize = PIPE_BYTES / 2;

/// What `--json` keeps of each stream, as `run_command` does.
const KEPT_BYTES: usize = 1 << 20;

const OTHER_FORWARDED: [Raw; 6] = [Raw::SIGUSR1, Raw::SIGUSR2, Raw::SIGALRM, Raw::SIGWINCH, Raw::SIGTSTP, Raw::SIGCONT];

/// Where the command's output goes.
pub enum Sink {
    /// This process's own standard output and standard error.
    Streams,
    /// For `--json`: the head and tail of standard output and of standard error.
    Buffers([HeadTail; 2]),
}

/// What the threads share.
struct Link {
    writer: Arc<Mutex<FrameWriter>>,
    job_control: bool,
    /// Bytes of input that were sent and that the daemon has not acknowledged yet.
    in_window: Mutex<usize>,
    room: Condvar,
    /// The daemon's pipe for input, on its way to the thread that asked for it.
    input_pipe: Mutex<Option<OwnedFd>>,
}

/// Relays input, output and signals until the command ends. Returns how it did, and the code to exit with.
pub fn drive(
    client: Client,
    attached: &Attached,
    questions: Questions,
    sink: &mut Sink,
    inherited: &mut Inherited,
) -> Result<(Outcome, u8)> {
    let (mut reader, writer) = client.into_frames()?;
    let (writer, job_control) = (Arc::new(Mutex::new(writer)), inherited.job_control);
    let link =
        Arc::new(Link { writer, job_control, in_window: 0.into(), room: Condvar::new(), input_pipe: None.into() });
    let has_pipes = attached.pipes && daemon::remote().is_none();
    let forwarded: SigSet = interrupt::SIGNALS.into_iter().chain(OTHER_FORWARDED).collect();
    // With SIGTTIN blocked, reading the terminal from the background fails and does not stop the job.
    (forwarded | Raw::SIGTTIN).thread_block()?;
    let signals = SignalFd::with_flags(&forwarded, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let _asking = questions.start()?;
    inherited.descriptors.start(&link.writer)?;
    let has_input = !rustix::fs::fstat(io::stdin()).is_ok_and(|input| is_null(&input));
    if !has_input {
        link.send(Up::EndOfInput);
    }
    // A short and silent command is over before the threads would have started.
    let mut first = wait_for_first_event(&mut reader, &signals, has_input)?;
    if !matches!(first, Some(Down::Exit(_))) {
        let (for_signals, for_input) = (link.clone(), link.clone());
        std::thread::Builder::new().spawn(move || for_signals.forward_signals(&signals))?;
        let forward_input = move || for_input.forward_input(Countdown::new(has_pipes));
        has_input.then(|| std::thread::Builder::new().spawn(forward_input)).transpose()?;
    }

    let mut countdown = Countdown::new(has_pipes && matches!(sink, Sink::Streams));
    let (mut offered, mut pipe, mut failure) = (None, None::<OutputPipe>, None);
    loop {
        if let Some(ready) = pipe.as_ref().map(|pipe| pipe.wait(&reader)).transpose()? {
            if ready.pipe {
                link.pass_on(&mut pipe, &mut failure);
            }
            if !ready.frame {
                continue;
            }
        }
        match first.take().map_or_else(|| reader.receive(), Ok)? {
            Down::Output(stream, bytes) => {
                inherited.complaints.hear(stream, &bytes);
                if stream == Stream::Stdout && countdown.runs_out(bytes.len(), io::stdout()) {
                    link.send(Up::AskPipe(Direction::Output));
                }
                link.write(stream, &mut failure, || sink.take(stream, &bytes));
            }
            Down::Pipe(Direction::Input) => *link.input_pipe.lock() = reader.take_pipe(Direction::Input),
            Down::Pipe(Direction::Output) => {
                offered = reader.take_pipe(Direction::Output).inspect(|_| link.send(Up::UsePipe(Direction::Output)));
            }
            Down::PipeStart => pipe = offered.take().map(OutputPipe::new),
            Down::PipeEnd(last) => {
                while pipe.is_some() {
                    link.pass_on(&mut pipe, &mut failure);
                }
                inherited.complaints.hear(Stream::Stdout, &last);
            }
            Down::Taken(count) => {
                *link.in_window.lock() -= count as usize;
                link.room.notify_one();
            }
            Down::Exit(outcome) => {
                // The command's own writes succeeded, so only `sbx` can report that the output was lost.
                failure
                    .map_or(Ok(()), |cause| Err(sandboxd_protocol::Error::io("write the command's output", cause)))?;
                inherited.descriptors.finish()?;
                let code = interrupt::exit_code(&outcome);
                return Ok((outcome, code));
            }
            Down::Descriptor(number, bytes) => inherited.descriptors.receive(number, &bytes, &link.writer),
            // The signal thread takes it from here.
            Down::Suspend if job_control => _ = job::ask_to_stop()?,
            Down::Dropped(_) | Down::Failed(_) | Down::Suspend => {}
        }
    }
}

/// Waits for a signal, input or a frame, and returns the frame if only that has come.
fn wait_for_first_event(reader: &mut FrameReader, signals: &SignalFd, has_input: bool) -> Result<Option<Down>> {
    if let Some(socket) = reader.idle_socket() {
        let stdin = io::stdin();
        let mut watched =
            [socket.as_fd(), signals.as_fd(), stdin.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched[..2 + usize::from(has_input)], None))?;
        if watched[1..].iter().any(|source| !source.revents().is_empty()) {
            return Ok(None);
        }
    }
    Ok(Some(reader.receive()?))
}

fn is_null(file: &Stat) -> bool {
    FileType::from_raw_mode(file.st_mode) == FileType::CharacterDevice && file.st_rdev == rustix::fs::makedev(1, 3)
}

impl Link {
    /// A lost connection is reported by the reader.
    fn send(&self, frame: Up) {
        let _ = self.writer.lock().send(frame);
    }

    /// Runs a write of the command's output. If that fails, the stream is closed, and `failure` is the first cause that
    /// the caller must be told.
    fn write<T>(
        &self,
        stream: Stream,
        failure: &mut Option<io::Error>,
        write: impl FnOnce() -> io::Result<T>,
    ) -> Option<T> {
        let _turn = held::turn_to_write();
        let fail = |cause: io::Error| {
            self.send(Up::CloseOutput(stream));
            *failure = failure.take().or(Some(cause).filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe));
        };
        interrupt::writing(write).map_err(fail).ok()
    }

    /// Writes some of what `pipe` holds, and closes it at its end or after a failure.
    fn pass_on(&self, pipe: &mut Option<OutputPipe>, failure: &mut Option<io::Error>) {
        pipe.take_if(|pipe| self.write(Stream::Stdout, failure, || pipe.pass_on()).unwrap_or(0) == 0);
    }

    fn forward_signals(&self, signals: &SignalFd) {
        let mut watch = Watch::default();
        loop {
            let caught = watch.next_signal(signals).unwrap_or_else(|code| std::process::exit(code));
            let Ok(signal) = Raw::try_from(caught.ssi_signo as i32) else { continue };
            if signal == Raw::SIGHUP && interrupt::is_under_nohup() {
                continue;
            }
            interrupt::note(&caught);
            // The command must stop with us, and unless it is a job the kernel does not let SIGTSTP stop it.
            let sent = if signal == Raw::SIGTSTP { Raw::SIGSTOP } else { signal };
            Signal::from_number(sent as i32).into_iter().for_each(|sent| self.send(Up::Signal(sent)));
            if sent == Raw::SIGSTOP && self.job_control {
                job::stop();
                // For the command, if we were not stopped after all. If we were, one is pending and they merge.
                let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::CONT);
            } else if sent == Raw::SIGSTOP {
                let _ = nix::sys::signal::raise(sent);
            }
        }
    }

    fn forward_input(&self, mut countdown: Countdown) {
        let stdin = io::stdin();
        let is_terminal = stdin.is_terminal();
        let (mut chunk, mut pipe) = (Vec::new(), None);
        loop {
            self.room.wait_while(&mut self.in_window.lock(), |sent| *sent + READ_BYTES > INPUT_WINDOW);
            chunk.clear();
            chunk.reserve_exact(if pipe.is_some() { PIPED_READ_BYTES } else { READ_BYTES });
            // A read that waited for a line would take the answer to a question.
            let turn = is_terminal.then(held::turn_to_read);
            let read = match turn {
                Some(None) => Err(Errno::AGAIN),
                _ => rustix::io::read(&stdin, rustix::buffer::spare_capacity(&mut chunk)),
            };
            drop(turn);
            match read {
                Err(Errno::AGAIN | Errno::INTR) => {
                    let _ = rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None);
                }
                // A background job gets EIO from its terminal. No signal tells a running job that it is in the
                // foreground again, so poll.
                Err(Errno::IO) if rustix::termios::tcgetpgrp(&stdin).is_ok() => {
                    std::thread::sleep(Duration::from_millis(200))
                }
                Ok(0) | Err(_) => return self.send(Up::EndOfInput),
                Ok(count) => {
                    let offered = self.input_pipe.lock().take();
                    if offered.is_some() {
                        self.send(Up::UsePipe(Direction::Input));
                        bulk::prepare(&stdin);
                        pipe = offered;
                    }
                    match &pipe {
                        Some(pipe) if output::write_all(pipe.as_fd(), &chunk).is_ok() => {}
                        // The command takes no more.
                        Some(_) => return,
                        None => {
                            *self.in_window.lock() += count;
                            self.send(Up::Input(std::mem::take(&mut chunk)));
                        }
                    }
                    if countdown.runs_out(count, io::stdin()) {
                        self.send(Up::AskPipe(Direction::Input));
                    }
                }
            }
        }
    }
}

impl Sink {
    pub fn buffers() -> Self {
        Self::Buffers([KEPT_BYTES; 2].map(HeadTail::new))
    }

    pub fn take(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        match (self, stream) {
            (Self::Streams, Stream::Stdout) => output::write_all(io::stdout().as_fd(), bytes),
            (Self::Streams, Stream::Stderr) => output::write_all(io::stderr().as_fd(), bytes),
            (Self::Buffers([buffer, _]), Stream::Stdout) | (Self::Buffers([_, buffer]), Stream::Stderr) => {
                buffer.push(bytes);
                Ok(())
            }
        }
    }
}
