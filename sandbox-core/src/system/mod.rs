//! A sandbox's own system: a writable overlay as its root filesystem, and a user namespace in which commands are root.
//!
//! That overlay is mounted from inside the user namespace. So whatever directories a worker names as its layers, the
//! kernel reaches them with no right that the sandbox's root lacks.

mod ids;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::ids::{END_OF_RANGES, IDS_IN_A_RANGE, INIT_CAPABILITIES, InsideIds, OVER_OWN_RANGE, ROOT_CAPABILITIES};
use crate::inside_path::InsidePath;

/// The file in a system's directory that holds its [`System::disk`].
pub const DISK: &str = "disk";

/// The part of a plan that describes it. Its descriptors are for an image the directory that the layers are beneath,
/// and then a directory of the sandbox's root user, for the changes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct System {
    pub base: Base,
    /// They take the place of the base's, and commands can change them.
    pub generated: Vec<Generated>,
    /// What is left out of the base.
    pub hidden: Vec<InsidePath>,
    /// Keep the changes on a filesystem of this many bytes. It takes a privileged daemon.
    pub disk: Option<u64>,
    pub durability: Durability,
    /// Make `/tmp` if the base has none, since programs count on it.
    pub needs_tmp: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Base {
    /// The relative path of each layer, the top one first.
    Image(Vec<String>),
    /// These directories of the host's root filesystem, with only what anyone may read.
    Host(Vec<InsidePath>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Durability {
    /// The changes are synced as on any filesystem.
    Synced,
    /// They are never synced, so they are of no use after a crash of the machine.
    Volatile,
}

/// A file of the sandbox's root user. Directories above it are made with mode 755.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generated {
    pub at: InsidePath,
    pub kind: GeneratedKind,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum GeneratedKind {
    /// It is merged with the base's, unless that is hidden.
    Directory {
        mode: u32,
    },
    File {
        mode: u32,
        content: ByteBuf,
    },
    Link {
        target: ByteBuf,
    },
}

impl System {
    /// How many descriptors come with it.
    pub fn descriptors(&self) -> usize {
        1 + usize::from(matches!(self.base, Base::Image(_)))
    }

    /// How many paths it names.
    pub(crate) fn paths(&self) -> usize {
        let base = match &self.base {
            Base::Image(layers) => layers.len(),
            Base::Host(shown) => shown.len(),
        };
        base + self.generated.len() + self.hidden.len()
    }
}
