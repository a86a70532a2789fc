//! What a sandbox knows of the snapshots that it came from and that were taken of it. Nothing here does I/O.

use std::sync::Arc;

use sandboxd_protocol::sandboxes::CreatedSandbox;
use sandboxd_snapshots::store::{Held, Name};

#[derive(Default)]
pub struct Lineage {
    /// Its files as they were last saved or restored. The next snapshot shares what is unchanged with them.
    pub last: Option<Arc<Held>>,
    /// Nothing can have changed since `last` was saved.
    pub is_as_last: bool,
    pub due: Option<Due>,
    pub phase: Phase,
    /// If it was made with the changes of another's copy.
    pub borrowed: Option<Borrowed>,
}

/// What is left to do of putting a snapshot's files in place.
#[derive(Clone)]
pub enum Due {
    /// All of it, before any use.
    All(Arc<Held>),
    /// At the next start: its private directories, and a system that the start makes.
    AtStart(Arc<Held>),
}

#[derive(Default)]
pub enum Phase {
    #[default]
    Usual,
    /// Its files are being saved, and calls wait.
    Saving,
    /// It was idle, and is being started again on its saved files. To its user it is still running, as described here.
    Restarting(Box<CreatedSandbox>),
}

pub struct Borrowed {
    pub layers: Vec<String>,
    /// The snapshot that has them too.
    pub snapshot: Option<Name>,
    /// It ends with its command or its connection, or has not been handed to its user yet.
    pub is_passing: bool,
}

impl Due {
    pub fn held(&self) -> &Arc<Held> {
        let (Self::All(held) | Self::AtStart(held)) = self;
        held
    }
}
