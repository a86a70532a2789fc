//! The terminal engine: everything between a PTY's master side and the protocol's terminal methods.
//!
//! [`plan`] says what to start. [`Terminal::start`] takes the master side and reads it from then on. The engine never
//! starts, signals or inspects a process itself: it sends a [`Request`] to whoever can.

mod attach;
mod batch;
mod capture;
mod echo;
mod enter;
mod exec;
mod expect;
#[doc(hidden)]
pub mod fuzzing;
mod input;
mod keys;
mod launch;
pub mod limits;
mod link;
mod matcher;
mod patience;
mod pty;
mod pump;
mod recording;
mod recording_file;
mod redact;
mod redraw;
mod screen;
mod shell;
mod state;
mod terminal;
mod transcript;
mod wait;
mod writer;

pub use attach::{AttachOptions, Attachment, Chunk};
pub use launch::{Hooks, Integration, Launch, plan};
pub use link::{InputWait, NeedsUser, Request};
pub use pty::Size;
pub use terminal::{Options, Summary, Terminal};
