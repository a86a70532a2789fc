//! What a thread is blocked on, and where its descriptors lead, within one probe's time.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::time::Duration;

use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

use crate::proc_stat::{self, Stat};

/// How much processor time one probe may take, so that a busy machine changes no answer. An ordinary sandbox takes
/// well under a millisecond.
const MAX_TIME: Duration = Duration::from_millis(200);
/// How many descriptors of one wait, or of one process, are looked at. A terminal is nearly always among the first.
const MAX_DESCRIPTORS: usize = 4096;
/// How much of a file in `/proc` is read: some thousands of an epoll set's entries.
const MAX_FILE_BYTES: u64 = 256 << 10;
/// How deep epoll sets may nest, as in the kernel.
const MAX_EPOLL_DEPTH: u8 = 4;
/// `/dev/tty`, which for a foreground job is the terminal.
pub const CONTROLLING_TERMINAL: u64 = libc::makedev(5, 0);

/// One probe's look at `/proc`. Its methods fail with `TimedOut` once the time is used up.
pub struct Inspector {
    deadline: Duration,
}

pub struct Thread {
    /// Its directory in `/proc`.
    pub path: String,
    pub wait: Wait,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Wait {
    /// Blocked until one of these descriptors has input. An epoll set stands for its members.
    Input {
        fds: Vec<u64>,
        has_timeout: bool,
    },
    /// Blocked in a `read` of more than one byte from this descriptor.
    Read(u64),
    /// Asleep for a set time.
    Sleep,
    /// Asleep in some other call.
    Other {
        has_timeout: bool,
    },
    /// Runnable, or waiting for a disk.
    Running,
    Stopped,
    /// It cannot be inspected, as when its process is not dumpable.
    Hidden,
}

/// An open file of a process.
pub struct Descriptor {
    /// Its link in `/proc`, such as `pipe:[7]`.
    pub target: String,
    pub is_readable: bool,
    pub is_writable: bool,
}

impl Inspector {
    pub fn new() -> Self {
        Self { deadline: time_used() + MAX_TIME }
    }

    /// All of this PID namespace.
    pub fn processes(&self) -> io::Result<Vec<(Pid, Stat)>> {
        let mut processes = Vec::new();
        for pid in proc_stat::tasks("/proc")? {
            self.check_time()?;
            processes.extend(Stat::of(pid).ok().map(|stat| (pid, stat)));
        }
        Ok(processes)
    }

    /// Those that have not ended.
    pub fn threads(&self, pid: Pid) -> io::Result<Vec<Thread>> {
        let mut threads = Vec::new();
        for tid in proc_stat::tasks(&format!("/proc/{pid}/task")).into_iter().flatten() {
            let path = format!("/proc/{pid}/task/{tid}");
            let wait = self.wait(&path);
            self.check_time()?;
            match wait {
                Ok(wait) => threads.extend(wait.map(|wait| Thread { path, wait })),
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {}
                Err(_) => threads.push(Thread { path, wait: Wait::Hidden }),
            }
        }
        Ok(threads)
    }

    /// Whether a thread waits for input from one of these character devices.
    pub fn reads_from(&self, thread: &Thread, devices: &[u64]) -> io::Result<bool> {
        for fd in thread.fds() {
            self.check_time()?;
            if thread.device(*fd).is_some_and(|device| devices.contains(&device)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether `is_wanted` holds for one of a process's descriptors that can be inspected.
    pub fn has_descriptor(&self, pid: Pid, is_wanted: impl Fn(&Descriptor) -> bool) -> io::Result<bool> {
        for entry in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().take(MAX_DESCRIPTORS) {
            self.check_time()?;
            // The link's own mode shows how the file was opened.
            let (Ok(target), Ok(link)) = (fs::read_link(entry.path()), entry.metadata()) else { continue };
            let [is_readable, is_writable] = [0o400, 0o200].map(|bit| link.permissions().mode() & bit != 0);
            if is_wanted(&Descriptor { target: target.to_string_lossy().into_owned(), is_readable, is_writable }) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn check_time(&self) -> io::Result<()> {
        if time_used() < self.deadline { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
    }

    /// `None` for a thread that has ended.
    fn wait(&self, thread: &str) -> io::Result<Option<Wait>> {
        match Stat::read(thread)?.state {
            'S' => {}
            'Z' | 'X' => return Ok(None),
            'T' | 't' => return Ok(Some(Wait::Stopped)),
            _ => return Ok(Some(Wait::Running)),
        }
        let line = read(&format!("{thread}/syscall"))?;
        let mut words = line.split_whitespace();
        // It says `running` for one that has woken since.
        let Some(number) = words.next().and_then(|number| number.parse().ok()) else { return Ok(Some(Wait::Running)) };
        let arguments = [(); 5].map(|()| {
            words.next().and_then(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).unwrap_or_default()
        });
        let [first, second, third, fourth, fifth] = arguments;
        // The kernel ignores the upper half of a register that holds an `int`.
        let int = |register: u64| register & u64::from(u32::MAX);
        let is_millis = |register: u64| register as i32 >= 0;
        let (fds, has_timeout) = match number {
            libc::SYS_read if third > 1 => return Ok(Some(Wait::Read(int(first)))),
            // Newer versions of `cat` move their input with `splice`, whose first argument is the source too.
            libc::SYS_read | libc::SYS_readv | libc::SYS_preadv2 | libc::SYS_splice => (vec![int(first)], false),
            libc::SYS_recvfrom | libc::SYS_recvmsg => (vec![int(first)], false),
            libc::SYS_ppoll => (polled(thread, first, int(second))?, third != 0),
            libc::SYS_pselect6 => (selected(thread, int(first), second)?, fifth != 0),
            libc::SYS_epoll_pwait => (vec![int(first)], is_millis(fourth)),
            libc::SYS_epoll_pwait2 => (vec![int(first)], fourth != 0),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => (polled(thread, first, int(second))?, is_millis(third)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => (selected(thread, int(first), second)?, fifth != 0),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => (vec![int(first)], is_millis(fourth)),
            // A call that was resumed after a stop. Its arguments are still in the registers.
            libc::SYS_restart_syscall if read(&format!("{thread}/wchan"))?.contains("poll") => {
                (polled(thread, first, int(second))?, is_millis(third))
            }
            libc::SYS_restart_syscall | libc::SYS_nanosleep | libc::SYS_clock_nanosleep => (Vec::new(), true),
            _ => return Ok(Some(Wait::Other { has_timeout: number == libc::SYS_futex && fourth != 0 })),
        };
        let mut sources = Vec::new();
        self.add_sources(thread, fds, MAX_EPOLL_DEPTH, &mut sources)?;
        Ok(Some(if sources.is_empty() && has_timeout {
            Wait::Sleep
        } else {
            Wait::Input { fds: sources, has_timeout }
        }))
    }

    /// Adds `fds` to `sources`, with each epoll set's members in its place.
    fn add_sources(&self, thread: &str, fds: Vec<u64>, depth: u8, sources: &mut Vec<u64>) -> io::Result<()> {
        for fd in fds {
            self.check_time()?;
            if sources.len() == MAX_DESCRIPTORS {
                break;
            }
            if depth > 0 && target(thread, fd) == "anon_inode:[eventpoll]" {
                self.add_sources(thread, epolled(thread, fd)?, depth - 1, sources)?;
            } else {
                sources.push(fd);
            }
        }
        Ok(())
    }
}

impl Thread {
    /// The descriptors that it waits on for input.
    pub fn fds(&self) -> &[u64] {
        match &self.wait {
            Wait::Input { fds, .. } => fds,
            Wait::Read(fd) => std::slice::from_ref(fd),
            _ => &[],
        }
    }

    /// The link of a descriptor in `/proc`. Empty if it has been closed.
    pub fn target(&self, fd: u64) -> String {
        target(&self.path, fd)
    }

    /// The device number of the terminal whose master side a descriptor is.
    pub fn slave_of(&self, fd: u64) -> Option<u64> {
        let info = read(&format!("{}/fdinfo/{fd}", self.path)).ok()?;
        let index = info.lines().find_map(|line| line.strip_prefix("tty-index:"))?.trim().parse().ok()?;
        Some(libc::makedev(136, index))
    }

    pub fn device(&self, fd: u64) -> Option<u64> {
        let file = fs::metadata(format!("{}/fd/{fd}", self.path)).ok()?;
        file.file_type().is_char_device().then(|| file.rdev())
    }
}

pub fn read(path: &str) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(1024);
    File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// `task` is the directory of a process or a thread.
pub fn target(task: &str, fd: u64) -> String {
    fs::read_link(format!("{task}/fd/{fd}")).unwrap_or_default().to_string_lossy().into_owned()
}

fn polled(thread: &str, address: u64, count: u64) -> io::Result<Vec<u64>> {
    let entries = memory(thread, address, count.min(MAX_DESCRIPTORS as u64) * 8)?;
    let wanted = entries.as_chunks().0.iter().filter_map(|&[a, b, c, d, e, f, _, _]| {
        let for_input = i16::from_ne_bytes([e, f]) & (libc::POLLIN | libc::POLLRDNORM) != 0;
        u64::try_from(i32::from_ne_bytes([a, b, c, d])).ok().filter(|_| for_input)
    });
    Ok(wanted.collect())
}

fn selected(thread: &str, count: u64, read_set: u64) -> io::Result<Vec<u64>> {
    let count = if read_set == 0 { 0 } else { count.min(MAX_DESCRIPTORS as u64) };
    let bits = memory(thread, read_set, count.div_ceil(8))?;
    Ok((0..count).filter(|fd| bits[(fd / 8) as usize] >> (fd % 8) & 1 == 1).collect())
}

fn epolled(thread: &str, fd: u64) -> io::Result<Vec<u64>> {
    let entries = read(&format!("{thread}/fdinfo/{fd}"))?;
    let wanted = entries.lines().filter_map(|line| {
        let mut words = line.strip_prefix("tfd:")?.split_whitespace();
        let fd = words.next()?.parse().ok()?;
        let events = u32::from_str_radix(words.nth(1)?, 16).ok()?;
        (events & (libc::EPOLLIN | libc::EPOLLRDNORM) as u32 != 0).then_some(fd)
    });
    Ok(wanted.collect())
}

fn memory(thread: &str, address: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    File::open(format!("{thread}/mem"))?.read_exact_at(&mut bytes, address)?;
    Ok(bytes)
}

fn time_used() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
