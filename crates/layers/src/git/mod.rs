//! What the review and the apply need to know of git. Its files are read here; git is never run, since a repository's
//! configuration can make it execute anything.

mod bytes;
pub mod gitfile;
mod hazards;
pub mod ignored;
mod index;
mod objects;
mod reflog;
mod refs;
mod reftable;
pub mod repository;
pub mod rescue;
mod tracked;
