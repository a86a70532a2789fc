//! What the review and the apply need to know of git. Its files are read here; git is never run, since a repository's
//! configuration can make it execute anything.

mod bytes;
pub mod carried;
pub mod commit;
pub mod compare;
pub mod fuzzing;
pub mod gitfile;
pub mod hazards;
pub mod ignored;
pub mod index;
pub mod locate;
pub mod new_commits;
pub mod object_reader;
pub mod objects;
mod pack;
pub mod reflog;
pub mod refs;
mod reftable;
pub mod repository;
pub mod rescue;
pub mod start_commit;
mod tracked;
