//! Has a thread make system calls in place of the one that waits for a listener, as a debugger would.

use libc::user_regs_struct as Registers;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;
use rustix::io::{Errno, Result};
use sandbox_core::sys::replace_tracee_signal_mask;

/// The kernel's `MAX_ERRNO`.
const LAST_ERRNO: u64 = 4095;

/// A thread that is stopped just after a system call.
pub struct Tracee {
    thread: Pid,
    /// As that call left them.
    registers: Registers,
    /// Why it can make no more calls: it has died, or has stopped for a signal that cannot be blocked.
    interruption: Option<WaitStatus>,
}

impl Tracee {
    /// Runs `end_call`, which ends the call that `thread` waits in with `ENOSYS` and says whether it still waited. If so,
    /// and if the thread can be traced, that call returns the result of `work` instead.
    pub fn replace_result(
        thread: rustix::process::Pid,
        end_call: impl FnOnce() -> bool,
        work: impl FnOnce(&mut Self) -> Result<u64>,
    ) {
        let id = Pid::from_raw(thread.as_raw_pid());
        let seized = ptrace::seize(id, Options::PTRACE_O_TRACESYSGOOD).and_then(|()| ptrace::interrupt(id));
        let has_waited = end_call();
        // From here on, a request fails only if the thread has been killed.
        let Ok(stop) = seized.and_then(|()| wait(id)) else { return };
        let Ok(mut registers) = ptrace::getregs(id) else { return };
        // If the caller has died, this is another thread with its id. If a signal ended the call first, it is to be
        // restarted, and on AArch64 the kernel has already moved the program counter back.
        if !has_waited || *result_register(&mut registers) != failure(Errno::NOSYS) {
            let _ = ptrace::detach(id, signal_to_deliver(stop));
            return;
        }
        let Ok(mask) = replace_tracee_signal_mask(thread, u64::MAX) else { return };
        let mut tracee = Self { thread: id, registers, interruption: None };
        let result = work(&mut tracee).unwrap_or_else(failure);
        *result_register(&mut tracee.registers) = result;
        let signal = tracee.interruption.and_then(signal_to_deliver);
        let _ = replace_tracee_signal_mask(thread, mask);
        let _ = ptrace::setregs(id, tracee.registers).and_then(|()| ptrace::detach(id, signal));
    }

    /// The call must not be one that goes to this process's listener. An interruption gives `EAGAIN`.
    pub fn call(&mut self, number: libc::c_long, args: [u64; 6]) -> Result<u64> {
        if self.interruption.is_some() {
            return Err(Errno::AGAIN);
        }
        ptrace::setregs(self.thread, before_call(self.registers, number as u64, args)).map_err(|_| Errno::SRCH)?;
        // It stops as it enters the call, and as it leaves it.
        for _ in 0..2 {
            match ptrace::syscall(self.thread, None::<Signal>).and_then(|()| wait(self.thread)) {
                Ok(WaitStatus::PtraceSyscall(_)) => {}
                other => {
                    self.interruption = Some(other.unwrap_or(WaitStatus::StillAlive));
                    return Err(Errno::AGAIN);
                }
            }
        }
        let result = *result_register(&mut ptrace::getregs(self.thread).map_err(|_| Errno::SRCH)?);
        match result.wrapping_neg() {
            errno @ 1..=LAST_ERRNO => Err(Errno::from_raw_os_error(errno as i32)),
            _ => Ok(result),
        }
    }
}

/// What the result register holds after a call that failed.
fn failure(errno: Errno) -> u64 {
    (errno.raw_os_error() as u64).wrapping_neg()
}

/// The signal that a thread stopped for, which is lost unless its tracer passes it on.
fn signal_to_deliver(stop: WaitStatus) -> Option<Signal> {
    match stop {
        WaitStatus::PtraceEvent(_, signal, 0) => Some(signal),
        _ => None,
    }
}

/// Leaves the news in place, since a command's end is for its reaper's own loop to take.
fn wait(thread: Pid) -> nix::Result<WaitStatus> {
    waitid(Id::Pid(thread), WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL)
}

/// Goes back to the instruction that made the last call, which is two bytes long.
#[cfg(target_arch = "x86_64")]
fn before_call(after: Registers, rax: u64, [rdi, rsi, rdx, r10, r8, r9]: [u64; 6]) -> Registers {
    Registers { rip: after.rip.wrapping_sub(2), rax, rdi, rsi, rdx, r10, r8, r9, ..after }
}

#[cfg(target_arch = "x86_64")]
fn result_register(registers: &mut Registers) -> &mut u64 {
    &mut registers.rax
}

/// Goes back to the instruction that made the last call, which is four bytes long.
#[cfg(target_arch = "aarch64")]
fn before_call(mut after: Registers, number: u64, args: [u64; 6]) -> Registers {
    after.regs[..6].copy_from_slice(&args);
    after.regs[8] = number;
    Registers { pc: after.pc.wrapping_sub(4), ..after }
}

#[cfg(target_arch = "aarch64")]
fn result_register(registers: &mut Registers) -> &mut u64 {
    &mut registers.regs[0]
}
