//! The wire protocol of sandboxd: one typed definition of every method.
//!
//! The JSON Schemas and the protocol reference are generated from these types. Nothing here does I/O.

pub mod approval;
pub mod changes;
pub mod error;
pub mod files;
pub mod method;
pub mod network;
pub mod processes;
pub mod sandboxes;
pub mod spec;
pub mod terminals;
pub mod text;
pub mod values;

pub use error::{Error, ErrorKind, Result};
pub use method::{Empty, Method};
pub use values::{Encoding, Millis, Pid, Seconds, Signal};

/// Rises only when a change would break an existing client. Additions show in `hello`'s `features`.
pub const PROTOCOL_VERSION: u32 = 1;
