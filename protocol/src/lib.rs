//! The wire protocol of sandboxd: one typed definition of every method.
//!
//! The JSON Schemas and the protocol reference are generated from these types. Only `places` looks at
//! the machine.

pub mod approval;
mod approval_section;
pub mod changes;
pub mod connection;
pub mod error;
pub mod files;
pub mod images;
mod keys;
pub mod method;
pub mod network;
pub mod places;
pub mod processes;
pub mod project;
pub mod rpc;
pub mod sandboxes;
pub mod secrets;
pub mod snapshots;
pub mod spec;
pub mod storage;
pub mod stream;
pub mod terminals;
pub mod text;
pub mod tools;
pub mod values;
pub mod widen;

pub use error::{Error, ErrorKind, Result};
pub use method::{Empty, Method};
pub use values::{Encoding, Millis, Pid, Seconds, Signal};

/// Rises only when a change would break an existing client. Additions show in `hello`'s `features`.
pub const PROTOCOL_VERSION: u32 = 1;

/// Every method that the daemon serves, by family.
pub const FAMILIES: &[(&str, &[method::Description])] = &[
    ("Connection", connection::METHODS),
    ("Sandboxes", sandboxes::METHODS),
    ("Widening", widen::METHODS),
    ("Project", project::METHODS),
    ("Processes", processes::METHODS),
    ("Terminals", terminals::METHODS),
    ("Network", network::METHODS),
    ("Secrets", secrets::METHODS),
    ("Files", files::METHODS),
    ("Changes", changes::METHODS),
    ("Snapshots", snapshots::METHODS),
    ("Images", images::METHODS),
    ("Storage", storage::METHODS),
    ("Approval", approval::METHODS),
    ("Tools", tools::METHODS),
];

/// The names of all methods.
pub fn method_names() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().flat_map(|(_, methods)| methods.iter().map(|method| method.name))
}

/// Shows `visitor` the type of every method.
pub fn visit(visitor: &mut impl method::Visitor) {
    connection::visit(visitor);
    sandboxes::visit(visitor);
    widen::visit(visitor);
    project::visit(visitor);
    processes::visit(visitor);
    terminals::visit(visitor);
    network::visit(visitor);
    secrets::visit(visitor);
    files::visit(visitor);
    changes::visit(visitor);
    snapshots::visit(visitor);
    images::visit(visitor);
    storage::visit(visitor);
    approval::visit(visitor);
    tools::visit(visitor);
}
