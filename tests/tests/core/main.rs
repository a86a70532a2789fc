//! The daemon, `sbx run` and the invariants of the sandbox.
//!
//! Whatever a test tries to reach is a dummy of its own. Where that has to be at a system path, the daemon
//! runs in a mount namespace in which the dummy covers that path.

mod abandoned;
mod bad_input;
mod budgets;
mod bulk;
mod callers;
mod cgroups;
mod cli;
mod commands;
mod confinement;
mod connection;
mod fail_closed;
mod faults;
mod files;
mod helpers;
mod hints;
mod host;
mod identity;
mod init;
#[cfg(target_arch = "x86_64")]
mod inject;
mod lifetime;
mod limits;
mod load;
mod long_lines;
mod nested;
mod on_demand;
mod processes;
mod ready;
mod ready_or_fresh;
mod ready_staleness;
mod removed;
mod sandboxes;
mod support;
mod syscalls;
mod widen;
mod workloads;
mod worktrees;
