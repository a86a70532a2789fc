//! Has one of the daemon's own processes make a system call, to see what its confinement allows.

use nix::sys::ptrace;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use sandboxd_tests::eventually;

#[derive(Debug)]
pub enum Argument<'a> {
    Number(i32),
    Text(&'a str),
}

/// The length of the `syscall` instruction.
const INSTRUCTION_BYTES: u64 = 2;

/// The call's errno, or 0 if it succeeds. The process must be idle, and goes on as before.
pub fn errno_of(process: u32, call: i64, arguments: &[Argument<'_>]) -> i32 {
    let pid = Pid::from_raw(process as i32);
    eventually("the process waits in a system call", || {
        crate::host::status(process, "State").unwrap().starts_with('S')
    });
    ptrace::seize(pid, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(pid)).unwrap();
    waitpid(pid, None).unwrap();
    let saved = ptrace::getregs(pid).unwrap();

    let mut registers = saved;
    // Below the part of the stack that a function may use without moving the stack pointer.
    let scratch = saved.rsp - 1024;
    let values = arguments.iter().map(|argument| match argument {
        Argument::Number(number) => i64::from(*number) as u64,
        Argument::Text(text) => {
            for (word, address) in [text.as_bytes(), &[0; 8]].concat().as_chunks().0.iter().zip((scratch..).step_by(8))
            {
                ptrace::write(pid, address as _, i64::from_ne_bytes(*word)).unwrap();
            }
            scratch
        }
    });
    let slots = [&mut registers.rdi, &mut registers.rsi, &mut registers.rdx];
    slots.into_iter().zip(values).for_each(|(slot, value)| *slot = value);
    (registers.rax, registers.orig_rax, registers.rip) = (call as u64, u64::MAX, saved.rip - INSTRUCTION_BYTES);
    ptrace::setregs(pid, registers).and_then(|()| ptrace::step(pid, None)).and_then(|()| waitpid(pid, None)).unwrap();
    let result = ptrace::getregs(pid).unwrap().rax as i64;
    ptrace::setregs(pid, saved).and_then(|()| ptrace::detach(pid, None)).unwrap();
    result.min(0).unsigned_abs() as i32
}
