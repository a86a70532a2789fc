//! Starts one command: in a process group of its own, with default signal handling and only its own descriptors.

use std::borrow::Cow;
use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use rustix::fs::Access;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};
use sandbox_core::sys::SingleThreaded;

use crate::messages::{Failed, Grouping, Spawn, Step, Streams};
use crate::resources::Granted;
use crate::sys;
use crate::users::User;

/// What a command is to have open.
pub struct Descriptors {
    /// Each with the number that it is to get. None has such a number now, so placing one cannot close another.
    numbered: Vec<(OwnedFd, RawFd)>,
    has_terminal: bool,
}

impl Descriptors {
    /// Also returns the master and the slave of a new terminal, for the worker.
    pub fn open(command: &Spawn, mut given: Vec<OwnedFd>) -> io::Result<(Self, Vec<OwnedFd>)> {
        let mut for_worker = Vec::new();
        if let Streams::Terminal { rows, cols } = command.streams {
            let (master, slave) = open_terminal(rows, cols)?;
            given.splice(..0, [slave.try_clone()?, slave.try_clone()?, slave]);
            // The terminal helper may open no device, and must not share the flags of the command's open file.
            let slave = rustix::pty::ioctl_tiocgptpeer(&master, TERMINAL_FLAGS)?;
            for_worker = vec![master, slave];
        }
        let numbers = Vec::from_iter((0..3).chain(command.descriptors.iter().map(|number| RawFd::from(*number))));
        if given.len() != numbers.len() {
            return Err(Errno::MFILE.into());
        }
        if let Some(highest) = command.descriptors.iter().max() {
            for fd in &mut given {
                *fd = rustix::io::fcntl_dupfd_cloexec(&fd, RawFd::from(*highest) + 1)?;
            }
        }
        Ok((
            Self { numbered: given.into_iter().zip(numbers).collect(), has_terminal: !for_worker.is_empty() },
            for_worker,
        ))
    }

    pub fn terminal(&self) -> Option<BorrowedFd<'_>> {
        self.numbered.first().filter(|_| self.has_terminal).map(|(slave, _)| slave.as_fd())
    }
}

pub fn start(
    alone: SingleThreaded,
    command: &Spawn,
    descriptors: &Descriptors,
    granted: &Granted,
) -> Result<Pid, Failed> {
    let failed = |step| move |cause: Errno| Failed::new(step, &cause.into());
    let user = command.user.as_deref().map(User::find).transpose().map_err(failed(Step::BecomeUser))?;
    let (mut env, mut cwd) = (Cow::from(&command.env), Cow::from(&command.cwd));
    if let Some(user) = &user {
        user.complete(env.to_mut());
        if let Some(rest) = command.cwd.as_bytes().strip_prefix(b"~") {
            cwd = CString::new([user.home.as_bytes(), rest].concat()).unwrap_or_default().into();
        }
        // Programs open their terminal again by its name. An id that the system lacks is reported below.
        descriptors.terminal().into_iter().for_each(|slave| _ = rustix::fs::fchown(slave, Some(user.uid), None));
    }
    rustix::process::chdir(&*cwd).map_err(failed(Step::EnterDirectory))?;
    let step = Cell::new(Step::Execute);
    // This runs in the child, where every signal is still blocked.
    let prepare = || {
        enter_group(command.grouping, descriptors.terminal())?;
        descriptors.numbered.iter().try_for_each(|(fd, number)| sys::place_descriptor(fd.as_fd(), *number))?;
        granted.apply()?;
        user.iter().try_for_each(User::assume).inspect_err(|_| step.set(Step::BecomeUser))
    };
    let spawn = |path: &CStr, first: &[&CStr]| {
        let args: Vec<&CStr> = first.iter().copied().chain(command.args.iter().map(CString::as_c_str)).collect();
        sys::spawn(alone, path, &args, &env, &prepare)
    };
    let mut result = Err(Errno::NOENT.into());
    for name in &command.programs {
        result = find(name, &env).and_then(|path| match spawn(&path, &[name]) {
            // Shells and `execvp` take a text file without `#!` for a shell script.
            Err(Errno::NOEXEC) if is_text(&path) => Ok(spawn(c"/bin/sh", &[c"sh", &path])?),
            other => Ok(other?),
        });
        if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            break;
        }
    }
    result.map_err(|error| Failed::new(step.get(), &error))
}

const TERMINAL_FLAGS: OpenptFlags = OpenptFlags::RDWR.union(OpenptFlags::NOCTTY).union(OpenptFlags::CLOEXEC);

/// Returns the master and the slave.
fn open_terminal(rows: u16, cols: u16) -> io::Result<(OwnedFd, OwnedFd)> {
    let master = rustix::pty::openpt(TERMINAL_FLAGS);
    // POSIX has `EAGAIN` for "no terminal left", which would be taken for the limit on processes.
    let master = master.map_err(|cause| if cause == Errno::AGAIN { Errno::NOSPC } else { cause })?;
    rustix::pty::unlockpt(&master)?;
    rustix::termios::tcsetwinsize(&master, Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 })?;
    let mut modes = rustix::termios::tcgetattr(&master)?;
    modes.input_modes |= InputModes::IUTF8;
    rustix::termios::tcsetattr(&master, OptionalActions::Now, &modes)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, TERMINAL_FLAGS)?;
    Ok((master, slave))
}

/// Makes this process the leader of a new group, in the foreground of `terminal`.
fn enter_group(grouping: Grouping, terminal: Option<BorrowedFd<'_>>) -> rustix::io::Result<()> {
    match grouping {
        Grouping::Session => {
            rustix::process::setsid()?;
            terminal.map_or(Ok(()), rustix::process::ioctl_tiocsctty)
        }
        Grouping::Job => {
            rustix::process::setpgid(None, None)?;
            terminal.map_or(Ok(()), |slave| rustix::termios::tcsetpgrp(slave, rustix::process::getpid()))
        }
    }
}

/// Looks a name up as a shell does: the first file in `PATH` that can run, or `EACCES` if one exists that cannot.
fn find(name: &CStr, env: &[CString]) -> io::Result<CString> {
    if name.to_bytes().contains(&b'/') {
        return Ok(name.to_owned());
    }
    let path = env.iter().find_map(|entry| entry.to_bytes().strip_prefix(b"PATH=")).unwrap_or(b"/usr/bin:/bin");
    let mut error = Errno::NOENT;
    for dir in path.split(|byte| *byte == b':') {
        let candidate = CString::new([if dir.is_empty() { b"." } else { dir }, b"/", name.to_bytes()].concat())?;
        if rustix::fs::stat(&candidate).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFREG) {
            match rustix::fs::access(&candidate, Access::EXEC_OK) {
                Ok(()) => return Ok(candidate),
                Err(cause) => error = cause,
            }
        }
    }
    Err(error.into())
}

fn is_text(path: &CStr) -> bool {
    use rustix::fs::{Mode, OFlags};
    let mut start = [0; 128];
    let file =
        rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    file.and_then(|file| rustix::io::read(file, &mut start)).is_ok_and(|count| !start[..count].contains(&0))
}
