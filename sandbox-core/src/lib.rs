//! The sandbox: from a profile to a plan, and from a plan to a confined init.
//!
//! [`profile`] and [`policy`] run in the worker, as the caller. [`launcher`] runs with privilege and
//! trusts no [`plan`]. [`init`] runs confined. Nothing here starts a thread.

pub mod bounds;
pub mod cgroup;
pub mod channel;
pub mod confine;
pub mod files;
pub mod init;
pub mod input_wait;
pub mod launcher;
pub mod plan;
pub mod policy;
pub mod profile;
pub mod stand_in;
#[allow(unsafe_code)]
pub mod sys;
