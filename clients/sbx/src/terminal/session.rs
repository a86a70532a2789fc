//! Joins this process's keyboard, screen and signals to an attached terminal.

use std::io::{self, IsTerminal};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, SigmaskHow, Signal as Raw};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use sandboxd_client::{Client, Error, FrameReader, FrameWriter};
use sandboxd_protocol::Signal;
use sandboxd_protocol::processes::{Outcome, Stream};
use sandboxd_protocol::stream::{Down, INPUT_WINDOW, Up};

use super::detach_key::{DetachKey, Finder};
use crate::approval::held::{self, Questions};
use crate::console::{self, Console};
use crate::inherit::{Inherited, job};
use crate::interrupt::{self, Watch};
use crate::relay::Sink;

const READ_BYTES: usize = 16 << 10;
const CTRL_Z: u8 = 0x1a;
/// As terminals send it to a program that has asked for kitty's or xterm's extended keys.
const CTRL_Z_CODES: [&[u8]; 2] = [b"\x1b[122;5u", b"\x1b[27;5;122~"];
const CTRL_C: u8 = 3;
const OTHER_SIGNALS: [Raw; 5] = [Raw::SIGUSR1, Raw::SIGUSR2, Raw::SIGALRM, Raw::SIGWINCH, Raw::SIGTSTP];

/// What `sbx` is to the terminal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// `sbx run` or `exec`: signals that `sbx` gets are forwarded to the program.
    Command,
    /// It opened a shell, which ends with it.
    Shell,
    /// It types in a terminal that goes on without it.
    Guest,
    Watcher,
}

pub enum Ending {
    /// How the program ended, and the code to exit with.
    Exited(Box<Outcome>, u8),
    Detached,
}

/// What the two threads share.
struct Shared {
    writer: Arc<Mutex<FrameWriter>>,
    /// Bytes of input that were sent and that the daemon has not acknowledged yet.
    in_window: AtomicUsize,
    is_detached: AtomicBool,
    is_over: AtomicBool,
    /// An eventfd that wakes the keyboard thread.
    wakeup: OwnedFd,
}

/// The thread that sends keys and signals.
struct Keyboard<'a> {
    shared: &'a Shared,
    role: Role,
    socket: UnixStream,
    finder: Finder,
    is_terminal: bool,
    is_open: bool,
}

/// Relays until the program ends or the person detaches. It leaves the signal mask as it was, and no thread behind
/// but those that read relayed descriptors.
pub fn drive(
    client: Client,
    (role, key): (Role, DetachKey),
    questions: Questions,
    sink: &mut Sink,
    inherited: &mut Inherited,
) -> Result<Ending> {
    let socket = client.stream().try_clone()?;
    let (mut reader, writer) = client.into_frames()?;
    let shared = &Shared {
        writer: Arc::new(writer.into()),
        in_window: 0.into(),
        is_detached: false.into(),
        is_over: false.into(),
        wakeup: rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?,
    };
    let is_terminal = io::stdin().is_terminal();
    let finder = if is_terminal { key } else { DetachKey::default() }.finder();
    let keyboard = Keyboard { shared, role, socket, finder, is_terminal, is_open: true };
    let handled: SigSet = interrupt::SIGNALS.into_iter().chain(OTHER_SIGNALS).collect();
    let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let mask = handled.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let ending = std::thread::scope(|scope| {
        let console = matches!(sink, Sink::Streams).then(Console::take).transpose()?;
        let asking = questions.start()?;
        std::thread::Builder::new().spawn_scoped(scope, || keyboard.run(&signals))?;
        let ending = show_output(&mut reader, shared, role, sink, inherited);
        drop(asking);
        shared.is_over.store(true, SeqCst);
        shared.wake();
        let has_message = match &ending {
            Ok(Ending::Exited(outcome, _)) => {
                outcome.timed_out || !outcome.denials.is_empty() || !outcome.warnings.is_empty()
            }
            _ => true,
        };
        let needs_line = has_message && console::is_mid_line();
        drop(console);
        if needs_line {
            crate::output::print("\n")?;
        }
        ending
    });
    mask.thread_set_mask()?;
    ending
}

fn show_output(
    reader: &mut FrameReader,
    shared: &Shared,
    role: Role,
    sink: &mut Sink,
    inherited: &mut Inherited,
) -> Result<Ending> {
    inherited.descriptors.start(&shared.writer)?;
    loop {
        match reader.receive() {
            Ok(Down::Output(stream, bytes)) => {
                inherited.complaints.hear(stream, &bytes);
                match sink {
                    Sink::Streams => {
                        interrupt::writing(|| console::show(&bytes)).context("write the terminal's output")?
                    }
                    Sink::Buffers(_) => sink.take(Stream::Stdout, &bytes)?,
                }
            }
            Ok(Down::Descriptor(number, bytes)) => inherited.descriptors.receive(number, &bytes, &shared.writer),
            Ok(Down::Taken(count)) => {
                shared.in_window.fetch_sub(count as usize, SeqCst);
                shared.wake();
            }
            Ok(Down::Exit(outcome)) => {
                inherited.descriptors.finish()?;
                let code = interrupt::exit_code(&outcome);
                return Ok(Ending::Exited(Box::new(outcome), code));
            }
            Ok(Down::Suspend) if inherited.job_control || (role == Role::Command && io::stdin().is_terminal()) => {
                // The other thread takes the signal. A program that stayed stopped would hold the person's terminal.
                if !job::ask_to_stop()? {
                    shared.writer.lock().send(Up::Signal(Signal::CONT))?;
                }
            }
            // A redraw follows what was dropped.
            Ok(_) => {}
            Err(Error::Lost) if shared.is_detached.load(SeqCst) => return Ok(Ending::Detached),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Restores the terminal and exits from the keyboard thread, since the output thread may be blocked in a write.
fn leave(code: i32) -> ! {
    console::restore();
    std::process::exit(code)
}

impl Shared {
    fn wake(&self) {
        // An eventfd's write fails only when its counter overflows.
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }
}

impl Keyboard<'_> {
    fn run(mut self, signals: &SignalFd) {
        let (stdin, shared) = (io::stdin(), self.shared);
        let mut watch = Watch::default();
        // The window may have changed since the terminal was opened.
        self.resize();
        while !shared.is_over.load(SeqCst) {
            let mut watched = [&shared.wakeup as &dyn std::os::fd::AsFd, signals, &stdin]
                .map(|source| PollFd::from_borrowed_fd(source.as_fd(), PollFlags::IN));
            let wants_keys = self.is_open && shared.in_window.load(SeqCst) + 2 * READ_BYTES <= INPUT_WINDOW;
            watch.poll(&mut watched[..2 + usize::from(wants_keys)]).unwrap_or_else(|code| leave(code));
            let [is_woken, _, is_typed] = watched.map(|source| !source.revents().is_empty());
            if is_woken {
                let _ = rustix::io::read(&shared.wakeup, &mut [0; 8]);
                continue;
            }
            if let Some(signal) = signals.read_signal().ok().flatten() {
                self.on_signal(&signal);
            } else if let Some(_turn) = is_typed.then(held::turn_to_read).flatten() {
                let mut typed = [0; READ_BYTES];
                match rustix::io::read(&stdin, &mut typed) {
                    Err(Errno::AGAIN | Errno::INTR) => {}
                    Ok(0) | Err(_) => self.on_end_of_input(),
                    Ok(count) => self.on_keys(&typed[..count]),
                }
            }
        }
    }

    fn on_keys(&mut self, typed: &[u8]) {
        let (input, is_detach_key) = self.finder.feed(typed);
        // A terminal answers a program's queries with escape sequences, which must not pass for keys.
        if self.is_terminal && (typed.contains(&CTRL_Z) || typed.ends_with(b"\r") || CTRL_Z_CODES.contains(&typed)) {
            job::note_key();
        }
        let is_leaving = is_detach_key || (self.role == Role::Watcher && self.is_terminal && input.contains(&CTRL_C));
        if self.role == Role::Command && self.is_terminal && input.contains(&CTRL_C) {
            interrupt::note_relayed_key();
        }
        if !input.is_empty() {
            if self.role != Role::Watcher {
                self.shared.in_window.fetch_add(input.len(), SeqCst);
            }
            self.send(Up::Input(input));
        }
        if is_leaving {
            self.detach();
        }
    }

    fn on_end_of_input(&mut self) {
        self.is_open = false;
        match self.role {
            Role::Watcher => {}
            // An end-of-file character would end a shell that is not ours.
            Role::Guest => self.detach(),
            Role::Command | Role::Shell => self.send(Up::EndOfInput),
        }
    }

    fn on_signal(&mut self, caught: &siginfo) {
        let Ok(signal) = Raw::try_from(caught.ssi_signo as i32) else { return };
        match signal {
            Raw::SIGWINCH => self.resize(),
            Raw::SIGTSTP => self.suspend(),
            Raw::SIGHUP if interrupt::is_under_nohup() => {}
            _ if self.role == Role::Command && signal != Raw::SIGHUP => {
                interrupt::note(caught);
                self.signal(signal);
            }
            _ => leave(128 + signal as i32),
        }
    }

    /// Stops `sbx` as a job of the person's own shell, and with it a program that it stands for.
    fn suspend(&mut self) {
        let is_command = self.role == Role::Command;
        is_command.then(|| self.signal(Raw::SIGSTOP));
        let _ = console::while_restored(job::stop);
        is_command.then(|| self.signal(Raw::SIGCONT));
        self.resize();
    }

    /// The daemon closes the connection once it has typed what came before.
    fn detach(&mut self) {
        self.is_open = false;
        self.shared.is_detached.store(true, SeqCst);
        if self.role == Role::Watcher {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
        self.send(Up::Detach);
    }

    fn resize(&mut self) {
        console::size().into_iter().for_each(|(rows, cols)| self.send(Up::Resize { rows, cols }));
    }

    fn signal(&mut self, signal: Raw) {
        Signal::from_number(signal as i32).into_iter().for_each(|signal| self.send(Up::Signal(signal)));
    }

    /// A lost connection is reported by the reader.
    fn send(&mut self, frame: Up) {
        if self.role != Role::Watcher {
            let _ = self.shared.writer.lock().send(frame);
        }
    }
}
