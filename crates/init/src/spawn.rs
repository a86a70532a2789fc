//! Starts one command: in a session of its own, with default signal handling and descriptors 0 to 2 only.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::fcntl::OFlag;
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags};
use nix::sys::signal::SigSet;
use rustix::fs::Access;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};

use crate::messages::{Failed, Spawn, Step, Streams};

pub struct Started {
    pub pid: Pid,
    /// The master and the slave of its terminal, if it has one.
    pub terminal: Vec<OwnedFd>,
}

pub fn start(command: &Spawn, streams: Vec<OwnedFd>) -> Result<Started, Failed> {
    let failed = |step| move |error: io::Error| Failed::new(step, &error);
    let (actions, terminal) = connect(command.streams, &streams).map_err(failed(Step::Prepare))?;
    rustix::process::chdir(&command.cwd).map_err(io::Error::from).map_err(failed(Step::EnterDirectory))?;
    let mut result = Err(Errno::NOENT.into());
    for name in &command.programs {
        result = find(name, &command.env).and_then(|path| execute(&path, name, command, &actions));
        if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            break;
        }
    }
    let pid = result.map_err(failed(Step::Execute))?;
    Ok(Started { pid, terminal })
}

fn connect(kind: Streams, given: &[OwnedFd]) -> io::Result<(PosixSpawnFileActions, Vec<OwnedFd>)> {
    let mut actions = PosixSpawnFileActions::init()?;
    match (kind, given) {
        (Streams::Given, [_, _, _]) => {
            given.iter().zip(0..).try_for_each(|(fd, number)| actions.add_dup2(fd.as_raw_fd(), number))?;
            Ok((actions, Vec::new()))
        }
        (Streams::Given, _) => Err(Errno::MFILE.into()),
        (Streams::Terminal { rows, cols }, _) => {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = rustix::pty::openpt(flags);
            // POSIX has `EAGAIN` for "no terminal left", which would be taken for the limit on processes.
            let master = master.map_err(|cause| if cause == Errno::AGAIN { Errno::NOSPC } else { cause })?;
            rustix::pty::unlockpt(&master)?;
            rustix::termios::tcsetwinsize(&master, Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 })?;
            let mut modes = rustix::termios::tcgetattr(&master)?;
            modes.input_modes |= InputModes::IUTF8;
            rustix::termios::tcsetattr(&master, OptionalActions::Now, &modes)?;
            // A session's leader gets the first terminal that it opens as its controlling one.
            let name = rustix::pty::ptsname(&master, Vec::new())?;
            actions.add_open(0, name.as_c_str(), OFlag::O_RDWR, nix::sys::stat::Mode::empty())?;
            actions.add_dup2(0, 1).and(actions.add_dup2(0, 2))?;
            // The terminal helper may open no device.
            let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
            Ok((actions, vec![master, slave]))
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

fn execute(path: &CStr, name: &CStr, command: &Spawn, actions: &PosixSpawnFileActions) -> io::Result<Pid> {
    let mut attributes = PosixSpawnAttr::init()?;
    let new_session = PosixSpawnFlags::from_bits_retain(libc::POSIX_SPAWN_SETSID.into());
    attributes
        .set_flags(new_session | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF | PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK)?;
    attributes.set_sigdefault(&crate::sys::every_signal())?;
    attributes.set_sigmask(&SigSet::empty())?;
    let spawn = |path: &CStr, first: &[&CStr]| {
        let args: Vec<&CStr> = first.iter().copied().chain(command.args.iter().map(CString::as_c_str)).collect();
        nix::spawn::posix_spawn(path, actions, &attributes, &args, &command.env)
    };
    let pid = match spawn(path, &[name]) {
        // Shells and `execvp` take a text file without `#!` for a shell script.
        Err(nix::Error::ENOEXEC) if is_text(path) => spawn(c"/bin/sh", &[c"sh", path]),
        other => other,
    }?;
    Pid::from_raw(pid.as_raw()).ok_or(Errno::SRCH.into())
}

fn is_text(path: &CStr) -> bool {
    use rustix::fs::{Mode, OFlags};
    let mut start = [0; 128];
    let file =
        rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    file.and_then(|file| rustix::io::read(file, &mut start)).is_ok_and(|count| !start[..count].contains(&0))
}
