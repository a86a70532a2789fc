//! Tells from `/proc` whether a terminal's foreground job is blocked reading that terminal.
//!
//! The processes are hostile. A probe only reads `/proc`: it never stops or traces a process, opens none of their
//! files, and answers `Unknown` when it would take too long.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::time::Duration;

use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::proc_stat::{self, Stat};

/// How much processor time one probe may take, so that a busy machine changes no answer. An ordinary sandbox takes
/// well under a millisecond.
const MAX_TIME: Duration = Duration::from_millis(200);
/// How many descriptors of one `poll` or `select` are looked at. A terminal is nearly always among the first.
const MAX_DESCRIPTORS: u64 = 4096;
/// How much of a file in `/proc` is read: some thousands of an epoll set's entries.
const MAX_FILE_BYTES: u64 = 256 << 10;
/// How deep epoll sets may nest, as in the kernel.
const MAX_EPOLL_DEPTH: u8 = 4;
/// The unit of the times in `/proc`, on every architecture that we run on.
const TICK_MILLIS: u64 = 10;
/// `/dev/tty`, which for a foreground job is the terminal.
const CONTROLLING_TERMINAL: u64 = libc::makedev(5, 0);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum InputWait {
    /// A thread is blocked until the terminal has input.
    Reading,
    /// No thread is reading the terminal: all are asleep in other system calls.
    NotReading,
    /// No thread is reading the terminal, but one is runnable, stopped or waiting for a disk, or the job has ended and
    /// its shell has yet to notice. The value is the job's CPU time so far, which tells work from a stall.
    Busy(Duration),
    /// No thread was seen reading the terminal, but some could not be inspected, as when a process is not dumpable.
    Unknown,
}

/// Looks at every thread of a process group. `terminal_rdev` is the `st_rdev` of the PTY's slave side.
///
/// The caller must be allowed to trace the processes, and `/proc` must be that of its PID namespace.
pub fn probe(terminal_rdev: u64, foreground_pgid: Pid) -> InputWait {
    let deadline = time_used() + MAX_TIME;
    let mut probe = Probe { terminal_rdev, deadline, incomplete: false, asleep: false, awake: false, ticks: 0 };
    match probe.group(foreground_pgid) {
        Ok(true) => InputWait::Reading,
        Ok(false) if probe.incomplete => InputWait::Unknown,
        Ok(false) if probe.asleep && !probe.awake => InputWait::NotReading,
        Ok(false) => InputWait::Busy(Duration::from_millis(probe.ticks.saturating_mul(TICK_MILLIS))),
        Err(_) => InputWait::Unknown,
    }
}

fn time_used() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

struct Probe {
    terminal_rdev: u64,
    deadline: Duration,
    incomplete: bool,
    /// Whether any thread was seen asleep, and any neither asleep nor dead.
    asleep: bool,
    awake: bool,
    ticks: u64,
}

enum Call {
    Read,
    Poll,
    Select,
    Epoll,
    /// A sleep or a `poll` that was resumed after a stop. Its arguments are still in the registers.
    Restarted,
}

impl Probe {
    fn group(&mut self, pgid: Pid) -> io::Result<bool> {
        for pid in proc_stat::tasks("/proc")? {
            self.check_time()?;
            let process = format!("/proc/{pid}");
            let Some(stat) = Stat::read(&process).ok().filter(|stat| stat.group == Some(pgid)) else { continue };
            self.ticks += stat.own_ticks + stat.reaped_ticks;
            for tid in proc_stat::tasks(&format!("{process}/task")).into_iter().flatten() {
                self.check_time()?;
                match self.thread(&format!("{process}/task/{tid}")) {
                    Ok(true) => return Ok(true),
                    Ok(false) => {}
                    Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {}
                    Err(_) => self.incomplete = true,
                }
            }
        }
        Ok(false)
    }

    fn thread(&mut self, thread: &str) -> io::Result<bool> {
        let state = Stat::read(thread)?.state;
        self.asleep |= state == 'S';
        self.awake |= !matches!(state, 'S' | 'Z' | 'X');
        // A stopped thread still shows the call that it was in.
        if state != 'S' {
            return Ok(false);
        }
        let line = read(&format!("{thread}/syscall"))?;
        let mut words = line.split_whitespace();
        let call = words.next().and_then(|number| number.parse().ok()).and_then(classify);
        let mut argument = || words.next().and_then(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        let (Some(call), Some(first), Some(second)) = (call, argument(), argument()) else { return Ok(false) };
        // The kernel ignores the upper half of a register that holds an `int`.
        let int = |register: u64| register & u64::from(u32::MAX);
        match call {
            Call::Read => Ok(self.is_terminal(thread, int(first))),
            Call::Epoll => self.epoll(thread, int(first), MAX_EPOLL_DEPTH),
            Call::Poll => self.poll(thread, first, int(second)),
            Call::Select => self.select(thread, int(first), second),
            Call::Restarted if read(&format!("{thread}/wchan"))?.contains("poll") => {
                self.poll(thread, first, int(second))
            }
            Call::Restarted => Ok(false),
        }
    }

    fn poll(&self, thread: &str, address: u64, count: u64) -> io::Result<bool> {
        let entries = memory(thread, address, count.min(MAX_DESCRIPTORS) * 8)?;
        let wanted = entries.as_chunks().0.iter().filter_map(|&[a, b, c, d, e, f, _, _]| {
            let for_input = i16::from_ne_bytes([e, f]) & (libc::POLLIN | libc::POLLRDNORM) != 0;
            u64::try_from(i32::from_ne_bytes([a, b, c, d])).ok().filter(|_| for_input)
        });
        self.any_leads_to_terminal(thread, wanted, MAX_EPOLL_DEPTH)
    }

    fn select(&self, thread: &str, count: u64, read_set: u64) -> io::Result<bool> {
        if read_set == 0 {
            return Ok(false);
        }
        let count = count.min(MAX_DESCRIPTORS);
        let bits = memory(thread, read_set, count.div_ceil(8))?;
        let wanted = (0..count).filter(|fd| bits[(fd / 8) as usize] >> (fd % 8) & 1 == 1);
        self.any_leads_to_terminal(thread, wanted, MAX_EPOLL_DEPTH)
    }

    fn epoll(&self, thread: &str, fd: u64, depth: u8) -> io::Result<bool> {
        let entries = read(&format!("{thread}/fdinfo/{fd}"))?;
        let wanted = entries.lines().filter_map(|line| {
            let mut words = line.strip_prefix("tfd:")?.split_whitespace();
            let fd = words.next()?.parse().ok()?;
            let events = u32::from_str_radix(words.nth(1)?, 16).ok()?;
            (events & (libc::EPOLLIN | libc::EPOLLRDNORM) as u32 != 0).then_some(fd)
        });
        self.any_leads_to_terminal(thread, wanted, depth - 1)
    }

    /// Whether one of the descriptors is the terminal, or an epoll set that waits for it.
    fn any_leads_to_terminal(&self, thread: &str, fds: impl Iterator<Item = u64>, depth: u8) -> io::Result<bool> {
        for fd in fds {
            self.check_time()?;
            let is_epoll = || {
                fs::read_link(format!("{thread}/fd/{fd}")).is_ok_and(|to| to.as_os_str() == "anon_inode:[eventpoll]")
            };
            if self.is_terminal(thread, fd) || (depth > 0 && is_epoll() && self.epoll(thread, fd, depth)?) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_terminal(&self, thread: &str, fd: u64) -> bool {
        fs::metadata(format!("{thread}/fd/{fd}")).is_ok_and(|file| {
            file.file_type().is_char_device() && [self.terminal_rdev, CONTROLLING_TERMINAL].contains(&file.rdev())
        })
    }

    fn check_time(&self) -> io::Result<()> {
        if time_used() < self.deadline { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
    }
}

fn classify(number: libc::c_long) -> Option<Call> {
    Some(match number {
        // Newer versions of `cat` move their input with `splice`, whose first argument is the source too.
        libc::SYS_read | libc::SYS_readv | libc::SYS_preadv2 | libc::SYS_splice => Call::Read,
        libc::SYS_ppoll => Call::Poll,
        libc::SYS_pselect6 => Call::Select,
        libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => Call::Epoll,
        libc::SYS_restart_syscall => Call::Restarted,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => Call::Poll,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => Call::Select,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => Call::Epoll,
        _ => return None,
    })
}

fn read(path: &str) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(1024);
    File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn memory(thread: &str, address: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    File::open(format!("{thread}/mem"))?.read_exact_at(&mut bytes, address)?;
    Ok(bytes)
}
