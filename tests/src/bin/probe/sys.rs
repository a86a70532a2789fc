//! The probe's raw system calls.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

/// Makes any system call. Arguments that are left out are 0.
pub fn call(number: i64, args: &[i64]) -> io::Result<()> {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| args.get(index).copied().unwrap_or(0));
    // SAFETY: an address among the arguments is one that the kernel rejects, or that of memory which no Rust
    // value uses while the call runs.
    let result = unsafe { libc::syscall(number, a, b, c, d, e, f) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Gives one system call `ENOSYS`, in this process and all that it starts.
pub fn remove_call(number: u32) -> io::Result<()> {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, number, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    call(libc::SYS_seccomp, &[libc::SECCOMP_SET_MODE_FILTER.into(), 0, &raw const program as i64])
}

/// Loads a filter that allows everything, and returns its listener.
pub fn listen() -> io::Result<OwnedFd> {
    let mut allow = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    let program = libc::sock_fprog { len: 1, filter: &raw mut allow };
    rustix::thread::set_no_new_privs(true)?;
    let (operation, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the kernel only reads the program and its one instruction.
    let fd = nix::Error::result(unsafe { libc::syscall(libc::SYS_seccomp, operation, flags, &raw const program) })?;
    // SAFETY: the kernel has just made this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// The CPU time that this process has used.
pub fn cpu_milliseconds() -> io::Result<i64> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    call(libc::SYS_clock_gettime, &[libc::CLOCK_PROCESS_CPUTIME_ID.into(), &raw mut time as i64])?;
    Ok(time.tv_sec * 1000 + time.tv_nsec / 1_000_000)
}
