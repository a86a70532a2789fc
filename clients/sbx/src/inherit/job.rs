//! Stops `sbx` as a job of the person's shell, and tells whether there is such a shell.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use parking_lot::Mutex;
use rustix::process::{Pid, getpid};
use rustix::termios::tcgetpgrp;

use crate::interrupt;

/// How long after a key a program may take to stop itself.
const AFTER_A_KEY: Duration = Duration::from_secs(10);

static LAST_KEY: Mutex<Option<Instant>> = Mutex::new(None);
/// Whether the rest of the job has yet to be told to stop.
static STOPS_WHOLE_JOB: AtomicBool = AtomicBool::new(false);

/// Whether a shell with job control would notice that this job has stopped, and a person could continue it.
///
/// A program that runs `sbx` with streams of its own is not to be stopped by a sandbox, and has no such shell here.
pub fn has_shell() -> bool {
    // A group whose leader is in an outer PID namespace has no number here.
    let own = nix::unistd::getpgrp();
    let Some(group) = Pid::from_raw(own.as_raw()).filter(|_| nix::unistd::getsid(None) != Ok(own)) else {
        return false;
    };
    let streams = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()].map(tcgetpgrp);
    let of_controlling_terminal = || tcgetpgrp(File::open("/dev/tty").ok()?).ok();
    let foreground = streams.into_iter().flatten().next();
    let foreground = foreground.or_else(|| (group == getpid()).then(of_controlling_terminal).flatten());
    // `timeout` also puts its command in the background. Of such parents, only a shell ignores Ctrl-Z.
    foreground.is_some_and(|foreground| {
        foreground == group || parent_of(group).is_some_and(|parent| interrupt::is_ignored_by(parent, Signal::SIGTSTP))
    })
}

/// Notes that a person has just pressed a key.
pub fn note_key() {
    *LAST_KEY.lock() = Some(Instant::now());
}

/// Does what Ctrl-Z does: `sbx` gets `SIGTSTP`, and [`stop`] passes it on to the whole job. Returns whether it did.
///
/// A command must not be able to stop a script or a `make` around `sbx`. So unless `sbx` leads the job, a person
/// must just have pressed a key.
pub fn ask_to_stop() -> io::Result<bool> {
    let is_wanted = nix::unistd::getpgrp() == nix::unistd::getpid()
        || LAST_KEY.lock().is_some_and(|pressed| pressed.elapsed() < AFTER_A_KEY);
    if is_wanted {
        STOPS_WHOLE_JOB.store(true, SeqCst);
        rustix::process::kill_process(getpid(), rustix::process::Signal::TSTP)?;
    }
    Ok(is_wanted)
}

/// Stops this process, in which `SIGTSTP` is blocked. Unlike `SIGSTOP`, it does nothing once the shell has gone.
///
/// The terminal must have been restored, since the shell takes it back as soon as its own child has stopped.
pub fn stop() {
    let stop = SigSet::from(Signal::SIGTSTP);
    let sent = if STOPS_WHOLE_JOB.swap(false, SeqCst) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(0), Signal::SIGTSTP)
    } else {
        nix::sys::signal::raise(Signal::SIGTSTP)
    };
    let _ = sent.and(stop.thread_unblock()).and(stop.thread_block());
}

fn parent_of(process: Pid) -> Option<Pid> {
    Pid::from_raw(interrupt::status_field(process, "PPid:")?.parse().ok()?)
}
