//! System calls that no safe library offers, one wrapper each.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use nix::sched::CloneFlags;
use rustix::mount::MountAttrFlags;
use rustix::process::Pid;

/// How a child is made.
pub struct Child<'a> {
    pub namespaces: CloneFlags,
    /// A cgroup v2 directory to be born in. Moving there afterwards would wait for an RCU grace period.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// The descriptors that it keeps, beside 0 to 2. It must use no other that its parent had.
    pub keep: &'a [BorrowedFd<'a>],
}

/// Proof that this process has one thread. It holds for good: only a helper starts any, and it gets no proof.
#[derive(Clone, Copy)]
pub struct SingleThreaded(());

impl SingleThreaded {
    pub fn check() -> io::Result<Self> {
        // The directory has a link for each thread, and two of its own.
        match rustix::fs::stat("/proc/self/task")?.st_nlink {
            3 => Ok(Self(())),
            _ => Err(io::Error::other("this process has more than one thread")),
        }
    }
}

/// Runs `body` in a copy of this process, which ends in `_exit` with its result, even on a panic.
pub fn fork(_: SingleThreaded, child: &Child<'_>, body: impl FnOnce() -> i32) -> io::Result<Pid> {
    let flags = u64::from(child.namespaces.bits().cast_unsigned());
    let signal = libc::SIGCHLD as u64;
    let result = if let Some(cgroup) = child.cgroup {
        const CLONE_INTO_CGROUP: u64 = 1 << 33;
        // `struct clone_args`: flags, then exit_signal as the fifth field and cgroup as the last.
        let args: [u64; 11] = [flags | CLONE_INTO_CGROUP, 0, 0, 0, signal, 0, 0, 0, 0, 0, cgroup.as_raw_fd() as u64];
        // SAFETY: without CLONE_VM the child has its own copy of memory, and no other thread holds a lock in it.
        unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) }
    } else if flags == 0 {
        // SAFETY: no other thread holds a lock that the child would inherit.
        unsafe { libc::fork() }.into()
    } else {
        // SAFETY: as for clone3. With a null stack the child goes on in its copy of this one.
        unsafe { libc::syscall(libc::SYS_clone, flags | signal, 0usize, 0usize, 0usize, 0usize) }
    };
    match Pid::from_raw(check(result)? as i32) {
        Some(pid) => Ok(pid),
        None => {
            let run = || close_all_but(child.keep).map_or(1, |()| body());
            let code = catch_unwind(AssertUnwindSafe(run)).unwrap_or(101);
            // SAFETY: it runs no destructor, so the parent's owners of the closed descriptors never see them.
            unsafe { libc::_exit(code) }
        }
    }
}

/// Closes every descriptor above 2 but `keep`. No owner of the others may use or drop them afterwards.
pub(crate) fn close_all_but(keep: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut kept: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd().cast_unsigned()).collect();
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().chain([u32::MAX]) {
        if first < next {
            // SAFETY: these have no owner that will run again, by the contract above.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) })?;
        }
        first = first.max(next.saturating_add(1));
    }
    Ok(())
}

/// Closes every descriptor above 2. Only for the start of `main`, before anything has opened one.
pub fn close_inherited() -> io::Result<()> {
    close_all_but(&[])
}

/// Adds attributes to a mount and all below it, and cuts them off from the host's mount events.
pub fn restrict_tree(tree: BorrowedFd<'_>, add: MountAttrFlags, id_map: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: u64::from(add.bits()) | id_map.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: id_map.map_or(0, |fd| fd.as_raw_fd() as u64),
    };
    set_mount_attributes(tree, libc::AT_RECURSIVE, &attributes)
}

/// Makes one mount read-only, and leaves those below it as they are.
pub fn make_read_only(mount: BorrowedFd<'_>) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
    set_mount_attributes(mount, 0, &attributes)
}

fn set_mount_attributes(mount: BorrowedFd<'_>, flags: i32, attributes: &libc::mount_attr) -> io::Result<()> {
    let (fd, flags, size) = (mount.as_raw_fd(), flags | libc::AT_EMPTY_PATH, size_of_val(attributes));
    // SAFETY: the kernel only reads the path and `size` bytes of `attributes`.
    check(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const *attributes, size) })
        .map(drop)
}

/// Loads a seccomp program, given as the bytes of its instructions.
pub fn load_seccomp(program: &[u8]) -> io::Result<()> {
    let header = bpf_header(program)?;
    // SAFETY: the kernel copies the instructions that `header` counts, at any alignment, before it returns.
    check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const header) }).map(drop)
}

/// As [`load_seccomp`], and returns the filter's listener. Once that has received a call, only a fatal signal ends it.
pub fn load_seccomp_with_listener(program: &[u8]) -> io::Result<OwnedFd> {
    let header = bpf_header(program)?;
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: as in `load_seccomp`.
    let fd =
        check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const header) })?;
    // SAFETY: the kernel has just made this descriptor, close-on-exec, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Attaches a packet filter, given as the bytes of its instructions.
pub fn filter_socket(socket: BorrowedFd<'_>, program: &[u8]) -> io::Result<()> {
    let header = bpf_header(program)?;
    let (fd, value, size) = (socket.as_raw_fd(), (&raw const header).cast(), size_of_val(&header) as libc::socklen_t);
    // SAFETY: as in `load_seccomp`.
    check(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, size) }.into()).map(drop)
}

fn bpf_header(program: &[u8]) -> io::Result<libc::sock_fprog> {
    let len = (program.len() / size_of::<libc::sock_filter>()).try_into().map_err(io::Error::other)?;
    Ok(libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() })
}

/// The number of a loop device that is free now.
pub fn free_loop_device(control: BorrowedFd<'_>) -> io::Result<libc::c_long> {
    const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) }.into())
}

/// Puts a file behind a loop device, until nothing has that open or mounted.
pub fn bind_loop_device(device: BorrowedFd<'_>, file: BorrowedFd<'_>) -> io::Result<()> {
    const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
    const LO_FLAGS_AUTOCLEAR: u32 = 4;
    // `struct loop_config`: the descriptor is its first word, and `info.lo_flags` its sixteenth.
    let mut config = [0u32; 76];
    (config[0], config[15]) = (file.as_raw_fd().cast_unsigned(), LO_FLAGS_AUTOCLEAR);
    // SAFETY: the kernel only reads one `loop_config`, whose 304 bytes `config` has.
    check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, config.as_ptr()) }.into()).map(drop)
}

/// The newest Landlock ABI that the kernel speaks.
pub fn landlock_abi() -> io::Result<u32> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory and makes no descriptor.
    check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, VERSION) }).map(|abi| abi as u32)
}

/// The supplementary groups that a socket's peer had when it connected.
pub fn peer_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut groups = vec![0u32; 64];
    loop {
        let mut size = size_of_val(groups.as_slice()) as libc::socklen_t;
        let (fd, buffer) = (socket.as_raw_fd(), groups.as_mut_ptr().cast());
        // SAFETY: the kernel writes at most `size` bytes, which is the length of `groups`.
        let result = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &raw mut size) };
        let result = check(result.into());
        groups.resize(size as usize / size_of::<u32>(), 0);
        match result {
            Err(error) if error.raw_os_error() == Some(libc::ERANGE) => {}
            other => return other.map(|_| groups),
        }
    }
}

/// A child that ended or stopped.
pub struct Reaped {
    pub pid: Pid,
    pub status: i32,
    /// Its own and that of the children it waited for.
    pub cpu: Duration,
    pub peak_bytes: u64,
}

/// Takes one child's news without waiting. With no children left it fails with `ECHILD`.
pub fn reap() -> io::Result<Option<Reaped>> {
    let mut status = 0;
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    let options = libc::WNOHANG | libc::WUNTRACED | libc::__WALL;
    // SAFETY: the kernel writes one `int` and one `rusage`, both of which live on this frame.
    let pid = check(unsafe { libc::wait4(-1, &raw mut status, options, usage.as_mut_ptr()) }.into())?;
    // SAFETY: `rusage` is all integers, and was zeroed.
    let usage = unsafe { usage.assume_init() };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Ok(Pid::from_raw(pid as i32).map(|pid| Reaped {
        pid,
        status,
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        peak_bytes: usage.ru_maxrss as u64 * 1024,
    }))
}

/// Sets which signals a stopped tracee blocks, and returns those that it blocked before.
pub fn replace_tracee_signal_mask(tracee: Pid, mask: u64) -> io::Result<u64> {
    let (pid, size, mut before) = (tracee.as_raw_pid(), size_of_val(&mask), 0u64);
    // SAFETY: the kernel writes `size` bytes, which is the size of `before`.
    check(unsafe { libc::syscall(libc::SYS_ptrace, libc::PTRACE_GETSIGMASK, pid, size, &raw mut before) })?;
    // SAFETY: the kernel only reads `size` bytes of `mask`.
    check(unsafe { libc::syscall(libc::SYS_ptrace, libc::PTRACE_SETSIGMASK, pid, size, &raw const mask) })?;
    Ok(before)
}

/// Gives a signal its default handling.
pub fn reset_signal(which: nix::sys::signal::Signal) -> io::Result<()> {
    use nix::sys::signal::{SigHandler, signal};
    // SAFETY: it installs no handler.
    Ok(unsafe { signal(which, SigHandler::SigDfl) }.map(drop)?)
}

/// A socket that a stranger has written to. Its queue can hold other sockets that are set to linger, and whoever closes
/// it last waits for them, unless a signal comes. So it is closed under a timer.
pub struct Untrusted(Option<OwnedFd>);

impl Untrusted {
    pub fn new(_: SingleThreaded, socket: impl Into<OwnedFd>) -> Self {
        Self(Some(socket.into()))
    }
}

impl AsFd for Untrusted {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("it is taken only on drop").as_fd()
    }
}

impl Drop for Untrusted {
    fn drop(&mut self) {
        use nix::sys::signal::{SigHandler, Signal, signal};
        extern "C" fn interrupt(_: libc::c_int) {}
        let every = |microseconds| {
            let time = libc::timeval { tv_sec: 0, tv_usec: microseconds };
            let timer = libc::itimerval { it_interval: time, it_value: time };
            // SAFETY: the kernel only reads `timer`.
            unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &raw const timer, 0usize) };
        };
        // SAFETY: the handler does nothing.
        let before = unsafe { signal(Signal::SIGALRM, SigHandler::Handler(interrupt)) };
        every(10_000);
        self.0 = None;
        every(0);
        // SAFETY: this was the signal's handling a moment ago, and no other thread has changed it.
        let _ = before.and_then(|before| unsafe { signal(Signal::SIGALRM, before) });
    }
}

/// Replaces the command line that `ps` shows, which would otherwise be the daemon's, paths and all.
pub fn set_title(_: SingleThreaded, title: &std::ffi::CStr) -> io::Result<()> {
    unsafe extern "C" {
        static program_invocation_name: *mut u8;
    }
    static LENGTH: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    let length = *LENGTH.get_or_init(|| std::env::args_os().map(|argument| argument.len() + 1).sum());
    // SAFETY: libc sets it to `argv[0]` before `main`, and nothing writes it afterwards.
    let start = unsafe { program_invocation_name };
    // SAFETY: the kernel lays the arguments end to end in writable memory, and no other thread is reading them.
    let line = unsafe { std::slice::from_raw_parts_mut(start, length) };
    let shown = title.count_bytes().min(length.saturating_sub(1));
    line.fill(0);
    line[..shown].copy_from_slice(&title.to_bytes()[..shown]);
    Ok(rustix::thread::set_name(title)?)
}

/// Erases the daemon's variables from this process's memory. A user's own daemon may have secrets among them.
pub fn wipe_environment(_: SingleThreaded) {
    unsafe extern "C" {
        static environ: *const *mut libc::c_char;
    }
    // SAFETY: libc sets it before `main`, and no other thread can be changing it.
    let entries = unsafe { environ };
    for index in 0.. {
        // SAFETY: the array ends in a null pointer, at which the loop stops.
        let entry = unsafe { *entries.wrapping_add(index) };
        if entry.is_null() {
            break;
        }
        // SAFETY: each entry is a string that ends in NUL.
        let length = unsafe { libc::strlen(entry) };
        // SAFETY: the kernel put it in writable memory, since we set no variable. It stays a valid, empty string.
        unsafe { entry.write_bytes(0, length) };
    }
}

/// The path by which this process can name one of its descriptors.
pub fn fd_path(fd: BorrowedFd<'_>) -> String {
    let number: RawFd = fd.as_raw_fd();
    format!("/proc/self/fd/{number}")
}

/// The machine's memory, in bytes.
pub fn total_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram * u64::from(machine.mem_unit)
}

fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
