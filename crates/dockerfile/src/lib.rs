//! Turns a Dockerfile into a [`Plan`]: the steps of a build, with every variable expanded and every flag checked.
//!
//! It does no I/O. `lines` and `syntax` read the file, `stages` chooses what to build, and `stage` follows one stage's
//! instructions. Where the Dockerfile reference is silent, the result is BuildKit's.

mod budget;
mod chmod;
mod copy;
mod flags;
mod healthcheck;
pub mod limits;
mod lines;
mod paths;
mod patterns;
pub mod plan;
mod run;
mod stage;
mod stages;
mod syntax;
mod variables;
mod words;

pub use self::chmod::Chmod;
pub use self::lines::at;
pub use self::patterns::{Patterns, Wildcard};
pub use self::plan::Plan;
pub use self::stages::{Options, check_platform, plan};
pub use self::syntax::Dockerfile;
