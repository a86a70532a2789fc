//! The terminal helper: a confined process that holds one sandbox's PTYs, and does all that parses their output.
//!
//! It keeps each terminal's transcript and screen, and serves the protocol's terminal methods. It never starts, signals
//! or inspects a process: it asks the worker, in [`messages`]. The worker itself uses only those messages, [`plan`],
//! which says what to start, and [`raw_output`].

mod attach;
mod batch;
mod capture;
mod cleaner;
mod command_output;
mod dialect;
mod drain;
mod echo;
mod editors;
mod enter;
mod exec;
mod expect;
#[doc(hidden)]
pub mod fuzzing;
mod helper;
mod highlights;
mod input;
mod keys;
mod last_command;
mod launch;
pub mod limits;
mod matcher;
pub mod messages;
mod need;
mod patience;
mod prompt;
mod pty;
mod pump;
pub mod raw_output;
mod recording;
mod recording_file;
mod redact;
mod redraw;
mod retracted;
mod rows;
mod saved;
mod screen;
mod script;
mod shell;
mod size;
mod state;
mod terminal;
mod threads;
mod transcript;
mod wait;
mod writer;

pub use helper::run;
pub use launch::{Installed, Integration, Launch, plan};
pub use screen::bytes_for_screen;
pub use size::Size;
pub use terminal::closed;
