//! Commands and terminals: the way from a request to a running process, its output, and its outcome.

mod attachment;
mod client_pipe;
mod command;
mod denials;
mod descriptors;
mod finish;
pub mod hints;
mod long_line;
mod observed;
mod open_terminal;
mod pipes;
mod record;
mod registry;
mod resources;
mod run_command;
mod start;
mod terminal;
mod terminal_denials;
mod transcript;

pub use self::attachment::Attachment;
pub use self::client_pipe::ClientPipe;
pub use self::command::{Command, Inherited};
pub use self::descriptors::Descriptors;
pub use self::open_terminal::{Owner, open_terminal};
pub use self::pipes::Pipes;
pub use self::record::{KillOnDrop, Process, Streams};
pub use self::registry::Registry;
pub use self::run_command::run_command;
pub use self::start::Started;
pub use self::terminal::{Terminal, session_id};
