//! The worker: one process for each caller, running as that caller. It speaks the protocol and owns that user's
//! sandboxes.
//!
//! Its modules use each other in one direction: `connection`, then `methods`, `build`, `process`, `sandbox` and
//! `instance`. All that comes from a sandbox or a helper is untrusted here. One thread runs every task, so none may
//! block: see `blocking`.

mod audit;
mod blocking;
mod budget;
mod build;
mod cache_users;
mod clock;
mod connection;
mod deadline;
mod events;
mod helper;
mod images;
mod instance;
mod limits;
mod methods;
mod process;
mod sandbox;
mod snapshots;
mod startup;
mod supervisor;
#[allow(unsafe_code)]
mod sys;

pub use self::startup::run;
