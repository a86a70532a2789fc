//! Builds an image from a Dockerfile. `context` reads the caller's files, `prepare` does all that can refuse a build
//! before its first step, `steps` turns each step into a layer, and `command` runs one `RUN` in a sandbox.
//!
//! A layer reaches the cache, and the image the index, by one rename each. Until then it is garbage to anyone else.

mod command;
mod context;
mod prepare;
mod steps;

pub use self::command::Runner;
pub use self::prepare::Prepared;
pub use self::steps::build;
