//! Our processes inside a sandbox: PID 1, and the children that it starts for the worker.
//!
//! They are confined as the commands are, and have no privilege on the host. The worker trusts nothing that they send.

mod caller;
mod child_events;
pub mod files;
mod freezer;
mod job_control;
mod limits;
mod listener;
pub mod messages;
mod nested;
mod path_walk;
mod pid1;
pub mod placeholders;
pub mod probe;
mod proc_stat;
mod process_tree;
pub mod read_only;
mod reaper;
mod resolve;
mod resources;
mod set_id;
mod setter;
mod spawn;
#[allow(unsafe_code)]
mod sys;
pub mod users;

pub use self::pid1::run;
