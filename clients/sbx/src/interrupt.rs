//! How `sbx` itself ends after it has forwarded an interrupt to the sandboxed command.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SignalFd, siginfo};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Pid;
use sandboxd_protocol::processes::Outcome;

use crate::output;

/// After one of these, a run never counts as a success.
pub const SIGNALS: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];

/// How long one write of output may block after an interrupt before `sbx` gives up. The command's exit status is queued
/// behind that write.
const STUCK_WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// The `si_code` of a signal that a terminal sent.
const SI_KERNEL: i32 = 0x80;

/// The last of [`SIGNALS`] that was passed on, or 0.
static LAST: AtomicI32 = AtomicI32::new(0);
/// The terminal sent SIGINT to the whole job.
static SIGNALLED_BY_KEY: AtomicBool = AtomicBool::new(false);
/// Ctrl-C was read in raw mode, so nobody on this side got a signal.
static KEY_RELAYED: AtomicBool = AtomicBool::new(false);
static DIED_OF_SIGINT: AtomicBool = AtomicBool::new(false);
/// Writes begun and ended: odd during one.
static WRITES: AtomicU64 = AtomicU64::new(0);

/// Notes a signal that is being passed on.
pub fn note(signal: &siginfo) {
    if SIGNALS.iter().any(|known| *known as u32 == signal.ssi_signo) {
        LAST.store(signal.ssi_signo as i32, SeqCst);
    }
    if signal.ssi_signo == Signal::SIGINT as u32 && signal.ssi_code == SI_KERNEL {
        SIGNALLED_BY_KEY.store(true, SeqCst);
    }
}

pub fn note_relayed_key() {
    KEY_RELAYED.store(true, SeqCst);
}

/// The code to exit with for the command.
pub fn exit_code(outcome: &Outcome) -> u8 {
    DIED_OF_SIGINT.store(outcome.signal == Some(Signal::SIGINT as i32), SeqCst);
    match (output::exit_code(outcome), LAST.load(SeqCst)) {
        (0, signal @ 1..) => 128 + signal as u8,
        (code, _) => code,
    }
}

/// Dies of SIGINT if Ctrl-C killed the command, since only that makes a shell give up its loop or script.
pub fn die_as_the_command_did() {
    let leads_session = || rustix::process::getsid(None) == Ok(rustix::process::getpid());
    // The leader of a session has no shell above it to tell.
    if !DIED_OF_SIGINT.load(SeqCst) || leads_session() {
        return;
    }
    // If any of this fails, the exit code says as much.
    if KEY_RELAYED.load(SeqCst) {
        let _ = rustix::process::kill_current_process_group(rustix::process::Signal::INT);
    } else if SIGNALLED_BY_KEY.load(SeqCst) {
        let _ = nix::sys::signal::raise(Signal::SIGINT).and(SigSet::from(Signal::SIGINT).thread_unblock());
    }
}

/// Runs a write of the command's output, which may block for as long as its reader likes.
pub fn writing<T>(write: impl FnOnce() -> T) -> T {
    WRITES.fetch_add(1, SeqCst);
    let result = write();
    WRITES.fetch_add(1, SeqCst);
    result
}

/// Lets the signal thread notice that the output thread is blocked in [`writing`] after an interrupt.
#[derive(Default)]
pub struct Watch(Option<(u64, Instant)>);

impl Watch {
    /// Waits for one of `sources`, or for a while. Fails with the code to exit with once it is time to give up.
    pub fn poll(&mut self, sources: &mut [PollFd]) -> Result<(), i32> {
        let (signal, writes) = (LAST.load(SeqCst), WRITES.load(SeqCst));
        match self.0 {
            Some((seen, since)) if seen == writes && since.elapsed() >= STUCK_WRITE_TIMEOUT => return Err(128 + signal),
            Some((seen, _)) if seen == writes => {}
            _ => self.0 = (signal > 0 && writes % 2 == 1).then(|| (writes, Instant::now())),
        }
        let timeout = Timespec::try_from(STUCK_WRITE_TIMEOUT).ok().filter(|_| signal > 0);
        // After a failure no source is ready, and the caller comes back.
        let _ = rustix::event::poll(sources, timeout.as_ref());
        Ok(())
    }

    /// The next signal of a descriptor that does not block.
    pub fn next_signal(&mut self, signals: &SignalFd) -> Result<siginfo, i32> {
        loop {
            if let Ok(Some(signal)) = signals.read_signal() {
                return Ok(signal);
            }
            self.poll(&mut [PollFd::from_borrowed_fd(signals.as_fd(), PollFlags::IN)])?;
        }
    }
}

/// Whether SIGHUP is set to be ignored. A signalfd receives a blocked signal even then, so the caller has to check.
pub fn is_under_nohup() -> bool {
    is_ignored_by(rustix::process::getpid(), Signal::SIGHUP)
}

pub fn is_ignored_by(process: Pid, signal: Signal) -> bool {
    let ignored = status_field(process, "SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    ignored.is_some_and(|mask| mask >> (signal as u32 - 1) & 1 == 1)
}

/// The rest of the line in `/proc/PID/status` that starts with `name`.
pub fn status_field(process: Pid, name: &str) -> Option<String> {
    // Where /proc is another PID namespace's, only `self` is sure to be this process.
    let directory =
        if process == rustix::process::getpid() { "self".to_owned() } else { process.as_raw_nonzero().to_string() };
    let status = std::fs::read(format!("/proc/{directory}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}
