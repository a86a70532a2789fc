//! What is stored about one snapshot. It grants nothing, and holds no variable and no secret.

use std::io::Read;
use std::path::Path;

use sandboxd_layers::base;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub sandbox_id: String,
    pub sandbox_name: Option<String>,
    /// In microseconds since 1970.
    pub created_us: u64,
    pub content: Content,
}

/// A sandbox's files, and what they lie on. Each layer is named by its key.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Content {
    /// On the host. Without one, the workspace is part of the system or is a private directory.
    pub workspace: Option<String>,
    /// These two are as in the sandbox's spec.
    pub workspace_at: Option<String>,
    pub user: Option<u32>,
    pub system: Option<System>,
    pub copy: Option<Copy>,
    /// A sandbox that is not running has none.
    pub private: Option<Private>,
    /// Whether the home is in `system` or `private`.
    pub has_home: bool,
    /// The named home and the writable paths of the host's, each as a person would read it.
    pub left_out: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct System {
    /// The id of its image. Without one it is a copy of the host's system.
    pub image: Option<String>,
    /// As in the sandbox's spec.
    pub root: Option<bool>,
    /// For a copy of the host's, when the host's packages had last changed as it was made.
    pub packages_changed: Option<u64>,
    /// The uid and gid that were 0 inside, and the first of those that were 1.
    pub ids: ((u32, u32), Option<(u32, u32)>),
    /// The top one first.
    pub layers: Vec<String>,
}

/// The changes to a copy-on-write workspace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Copy {
    /// The top one first.
    pub layers: Vec<String>,
    /// A directory beside the layers, with what the copy knew of the host's files.
    pub history: String,
    /// Paths from the workspace whose change needs consent to be applied, beside the built-in ones.
    pub sensitive: Vec<String>,
}

/// The directories that a sandbox has in memory, and has written to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Private {
    /// It has each of `directories` under its number, from 0. Without any, there is none.
    pub layer: Option<String>,
    pub directories: Vec<Directory>,
    /// The workspace for whose later sandboxes the changes to caches were to be kept.
    pub caches_kept_for: Option<String>,
    /// About what they took in memory.
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Directory {
    /// Its path in the sandbox, with `~` for the home.
    pub at: String,
    /// It holds the changes to a cache, as a layer does.
    pub is_cache: bool,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    data: T,
}

impl Content {
    /// The keys of all that it needs.
    pub fn layers(&self) -> impl Iterator<Item = &String> {
        let system = self.system.iter().flat_map(|system| &system.layers);
        let copy = self.copy.iter().flat_map(|copy| copy.layers.iter().chain([&copy.history]));
        system.chain(copy).chain(self.private.iter().flat_map(|private| &private.layer))
    }

    pub fn has_workspace(&self) -> bool {
        self.copy.is_some() || self.workspace.is_none()
    }

    /// Fails if it has changes to a workspace that is gone.
    pub fn check_workspace(&self) -> Result<()> {
        match self.workspace.as_ref().filter(|path| self.copy.is_some() && !Path::new(path).is_dir()) {
            Some(path) => Err(Error::not_found(format!(
                "its workspace {path} is missing, and it holds only the changes to that; put the directory back"
            ))),
            None => Ok(()),
        }
    }
}

impl Record {
    pub(crate) fn read(mut file: impl Read) -> Result<Self> {
        let mut json = Vec::new();
        file.read_to_end(&mut json).step("read its record")?;
        let is_whole = |record: &Self| record.content.layers().all(|key| base::check_key(key).is_ok());
        let record = match serde_json::from_slice::<Versioned<Option<&RawValue>>>(&json) {
            Ok(Versioned { version, .. }) if version > VERSION => {
                return Err(Error::unsupported(format!(
                    "it has format {version}, which is from a later release; use a newer sandboxd"
                )));
            }
            Ok(Versioned { version: VERSION, data: Some(data) }) => serde_json::from_str(data.get()).ok(),
            _ => None,
        };
        record
            .filter(is_whole)
            .ok_or_else(|| Error::unsupported("its record is damaged; `sbx snapshots rm` removes it"))
    }

    pub(crate) fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Versioned { version: VERSION, data: self })
    }
}
