//! Kills a process just before a chosen step of its work on files, counted over all its threads.

use std::fs;
use std::sync::mpsc::Sender;

use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// The calls by which a name comes, goes or moves. A new regular file counts only once it is renamed.
const STEPS: [i64; 8] = [
    libc::SYS_mkdir,
    libc::SYS_mkdirat,
    libc::SYS_rename,
    libc::SYS_renameat,
    libc::SYS_renameat2,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    libc::SYS_unlinkat,
];

/// Tells `attached` when it counts, and returns once the process is dead, by this or by anything else.
pub fn kill_at_step(process: Pid, mut step: usize, attached: &Sender<()>) {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    for thread in threads.map(|entry| Pid::from_raw(entry.unwrap().file_name().to_str().unwrap().parse().unwrap())) {
        // It may have ended.
        if ptrace::seize(thread, Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACECLONE).is_ok() {
            let _ = ptrace::interrupt(thread);
        }
    }
    attached.send(()).unwrap();
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD)) {
        let signal = if let WaitStatus::Stopped(_, signal) = status { Some(signal) } else { None };
        // As a call is entered, its result is still `ENOSYS`.
        if let WaitStatus::PtraceSyscall(thread) = status
            && ptrace::getregs(thread)
                .is_ok_and(|it| it.rax as i64 == -i64::from(libc::ENOSYS) && STEPS.contains(&(it.orig_rax as i64)))
        {
            match step.checked_sub(1) {
                Some(left) => step = left,
                None => _ = kill(process, Signal::SIGKILL),
            }
        }
        let _ = status.pid().map(|thread| ptrace::syscall(thread, signal));
    }
}
