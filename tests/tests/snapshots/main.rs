//! Snapshots, restores and forks.

mod bad_input;
mod faults;
mod files;
mod model;
mod processes;
mod random;
mod rules;
mod store;
mod support;
#[cfg(target_arch = "x86_64")]
mod tracer;
