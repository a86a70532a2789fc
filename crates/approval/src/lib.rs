//! The command classifier and the approval gate.
//!
//! A [`Gate`] decides each [`Call`] by its sandbox's [`Policy`], asks a person where it must, and records the outcome
//! in the [`AuditLog`].
//!
//! It runs nothing, and knows nothing of connections: its caller keeps restricted ones from answering, and makes the
//! kernel enforce [`Admitted::only_as_reader`]. Approval catches mistakes; the security boundary is the sandbox.

mod action;
mod call;
mod classify;
mod gate;
mod knowledge;
pub mod limits;
mod pattern;
mod pending;
mod policy;
mod rules;
pub mod shell;

pub use action::{Action, FileChange};
pub use call::{Call, only_reads};
pub use gate::{Admitted, Gate};
pub use policy::Policy;
pub use sandboxd_audit::AuditLog;
