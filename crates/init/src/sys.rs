//! The calls that init needs and no safe library offers, one wrapper each.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions};
use sandbox_core::sys::SingleThreaded;

use crate::limits;

/// Sends any signal, real-time ones too, to a process group.
pub fn signal_group(group: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: it touches no memory.
    Ok(nix::Error::result(unsafe { libc::killpg(group.as_raw_nonzero().get(), signal) }).map(drop)?)
}

/// As `posix_spawn`, which cannot set limits: runs `prepare` and then the program in a child that borrows this
/// process's memory meanwhile. The program starts with no signal blocked or ignored.
///
/// Every signal must be blocked, and `prepare` must do no more than make system calls.
pub fn spawn(
    _: SingleThreaded,
    path: &CStr,
    args: &[&CStr],
    env: &[CString],
    prepare: &dyn Fn() -> Result<(), Errno>,
) -> Result<Pid, Errno> {
    let args = Vec::from_iter(args.iter().map(|arg| arg.as_ptr()).chain([std::ptr::null()]));
    let env = Vec::from_iter(env.iter().map(|entry| entry.as_ptr()).chain([std::ptr::null()]));
    let execute = || {
        prepare()?;
        reset_signals()?;
        // SAFETY: both arrays end in a null pointer, and their strings outlive the call.
        check(unsafe { libc::execve(path.as_ptr(), args.as_ptr(), env.as_ptr()) })
    };
    let (mut result, mut stack) = (Ok(()), [0; limits::SPAWN_STACK_BYTES]);
    let child = Box::new(|| {
        result = execute();
        1
    });
    // SAFETY: this process has one thread, which sleeps until the child has called `execve` or ended, so only one of
    // them uses the memory at a time. The child's few calls fit its stack, and it takes no lock that it could die with.
    let pid = unsafe {
        nix::sched::clone(child, &mut stack, CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK, Some(libc::SIGCHLD))
    };
    let pid = Pid::from_raw(pid.map_err(errno)?.as_raw()).ok_or(Errno::SRCH)?;
    result.map(|()| pid).inspect_err(|_| _ = rustix::process::waitpid(Some(pid), WaitOptions::empty()))
}

/// Gives every signal its default handling, also the two that glibc keeps for itself, and then unblocks them.
fn reset_signals() -> Result<(), Errno> {
    // The kernel's `struct sigaction`, in which zeros mean the default, and the size of its set of signals.
    let (default, set_bytes) = ([0u64; 4], size_of::<u64>());
    for signal in (1..=u64::BITS as i32).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        // SAFETY: the kernel only reads `default`, which installs no handler.
        check(unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0usize, set_bytes) } as i32)?;
    }
    SigSet::empty().thread_set_mask().map_err(errno)
}

/// Opens `fd` under `number` too. Only for the child of [`spawn`], whose descriptors have no owner that will run again.
pub fn place_descriptor(fd: BorrowedFd<'_>, number: RawFd) -> Result<(), Errno> {
    // SAFETY: whatever had that number is not used again, by the contract above.
    check(unsafe { libc::dup2(fd.as_raw_fd(), number) })
}

/// Leaves this process's session without a controlling terminal.
pub fn give_up_terminal(slave: BorrowedFd<'_>) -> Result<(), Errno> {
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(slave.as_raw_fd(), libc::TIOCNOTTY) })
}

/// Takes the next system call that waits for a seccomp listener.
pub fn receive_call(listener: BorrowedFd<'_>) -> Result<libc::seccomp_notif, Errno> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: the kernel writes one `seccomp_notif`, whose size is part of the request's number.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) }).map(|()| call)
}

/// Fails if the process that made the call has died.
pub fn check_call_waits(listener: BorrowedFd<'_>, id: u64) -> Result<(), Errno> {
    // SAFETY: the kernel only reads `id`.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const id) })
}

/// Gives the process that made the call a descriptor, and returns its number there. `flags` is 0 or `O_CLOEXEC`.
pub fn add_descriptor(listener: BorrowedFd<'_>, id: u64, file: BorrowedFd<'_>, flags: u32) -> Result<RawFd, Errno> {
    let request =
        libc::seccomp_notif_addfd { id, flags: 0, srcfd: file.as_raw_fd() as u32, newfd: 0, newfd_flags: flags };
    // SAFETY: the kernel only reads `request`.
    let number = unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) };
    check(number).map(|()| number)
}

/// Ends the call with `result`. The kernel does not perform it.
pub fn answer_call(listener: BorrowedFd<'_>, id: u64, result: Result<i32, Errno>) -> Result<(), Errno> {
    let error = result.err().map_or(0, |cause| -cause.raw_os_error());
    let answer = libc::seccomp_notif_resp { id, val: result.unwrap_or(0).into(), error, flags: 0 };
    // SAFETY: the kernel only reads `answer`.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) })
}

/// Takes the read-only parts of this program and its libraries out of its resident set. They come back on use.
pub fn unmap_code_pages() {
    extern "C" fn unmap(object: *mut libc::dl_phdr_info, _: usize, _: *mut libc::c_void) -> libc::c_int {
        // SAFETY: `dl_iterate_phdr` passes a description that is valid until this returns.
        let object = unsafe { &*object };
        // SAFETY: that description counts the program headers, which stay mapped as long as the object does.
        let segments = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        let page = rustix::param::page_size();
        for segment in segments.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0) {
            let start = (object.dlpi_addr + segment.p_vaddr) as usize;
            let (first, end) = (start.next_multiple_of(page), (start + segment.p_filesz as usize) / page * page);
            // SAFETY: these whole pages of a read-only segment were never written to, so the file has the same bytes.
            unsafe { libc::madvise(first as *mut _, end.saturating_sub(first), libc::MADV_DONTNEED) };
        }
        0
    }
    // SAFETY: the callback does not unwind, and ignores its data pointer.
    unsafe { libc::dl_iterate_phdr(Some(unmap), std::ptr::null_mut()) };
}

fn check(result: libc::c_int) -> Result<(), Errno> {
    nix::Error::result(result).map(drop).map_err(errno)
}

fn errno(cause: nix::Error) -> Errno {
    Errno::from_raw_os_error(cause as i32)
}
