//! The supervisor: one thread that accepts connections, hands each to its user's worker, and starts launchers
//! and helpers.
//!
//! It parses no client's message and no command's output, and never blocks on a worker or a sandbox.

mod children;
mod event_loop;
mod id_ranges;
mod limits;
mod own_paths;
mod peer;
mod socket;
mod startup;
mod state;
mod workers;
mod xattr_reader;

pub use self::event_loop::run;
