//! The denials that were observed: what the kernel's counters and the network say was refused while a command ran.

use sandboxd_protocol::processes::{Denial, DenialKind};
use sandboxd_protocol::values::Size;

use crate::instance::{Counts, Instance};

/// The target of a denial by a limit that is not the sandbox's.
const OUTER_LIMIT: &str = "a limit above the sandbox";

pub fn denials(instance: &Instance, before: Counts, after: Counts) -> Vec<Denial> {
    let memory = (after.killed_for_memory > before.killed_for_memory).then(|| memory(instance, before, after));
    let pids = (after.refused_forks > before.refused_forks).then(|| pids(instance));
    memory.into_iter().chain(pids).chain(instance.network.log().refused_since(before.refused_connections)).collect()
}

/// The filter kills with `SIGSYS` for a call of another architecture, and for nothing else. A shell in between turns
/// that signal into the same exit code.
pub fn foreign_call(exit_code: Option<i32>) -> Option<Denial> {
    (exit_code == Some(128 + libc::SIGSYS)).then(foreign_program)
}

pub fn foreign_program() -> Denial {
    let example = if cfg!(target_arch = "x86_64") { "i386 or x32" } else { "32-bit ARM" };
    Denial {
        kind: DenialKind::Syscall,
        target: "a 32-bit system call".to_owned(),
        hint: format!(
            "exit code 159 is SIGSYS, with which every sandbox kills a program of another architecture, such as \
            {example}; use a build for {}, or run it under an emulator such as qemu-user",
            std::env::consts::ARCH
        ),
    }
}

fn memory(instance: &Instance, before: Counts, after: Counts) -> Denial {
    let reached = instance.enforced.memory.filter(|limit| instance.counters.reached_memory(*limit, before, after));
    let (target, hint) = match reached.map(Size::Bytes) {
        Some(limit) => (
            limit.to_string(),
            format!("a process was killed at the sandbox's memory limit of {limit}; `--memory` raises it"),
        ),
        None => (
            OUTER_LIMIT.to_owned(),
            "a process was killed because the machine, or a cgroup above the sandbox, ran out of memory; \
            free some, or raise the memory limit of the daemon's service or container"
                .to_owned(),
        ),
    };
    Denial { kind: DenialKind::Memory, target, hint }
}

pub fn pids(instance: &Instance) -> Denial {
    let (target, hint) = match instance.enforced.pids.filter(|limit| instance.counters.reached_pids(*limit)) {
        Some(limit) => (
            limit.to_string(),
            format!("the sandbox reached its limit on processes and threads, {limit}; `--pids` raises it"),
        ),
        None => (
            OUTER_LIMIT.to_owned(),
            "the machine, or a cgroup above the sandbox, reached its limit on processes and threads; \
            end some, or raise that limit of the daemon's service or container"
                .to_owned(),
        ),
    };
    Denial { kind: DenialKind::Pids, target, hint }
}
