//! The two calls of nested sandboxes that a reaper answers, because a filter cannot read their arguments.

pub mod new_mount;
pub mod open_in_root;
mod tracee;
