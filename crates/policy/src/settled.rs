//! Where a sandbox's grants and covers led when they were first resolved.
//!
//! A profile is resolved again for each widening and each start of a copy. By then the host or a command may have
//! changed a link on the way, so these paths are used as they were found.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::view::Cover;

#[derive(Debug, Clone, Default)]
pub struct Settled {
    pub grants: BTreeSet<NamedGrant>,
    /// Those that were reached through a link or a `..`, whether or not they were needed then.
    pub covers: Vec<Cover>,
}

/// A path that was granted by name. A copy stores those that were added to it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedGrant {
    /// Free of links.
    pub path: PathBuf,
    /// The path as it was named, if that went through a link.
    pub alias: Option<PathBuf>,
    pub is_writable: bool,
}
