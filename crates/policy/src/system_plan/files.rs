//! A system's generated files and its whiteouts, as they are collected.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbox_core::system::GeneratedKind;

#[derive(Default)]
pub(crate) struct Files {
    pub(super) generated: BTreeMap<PathBuf, GeneratedKind>,
    pub(super) hidden: BTreeSet<PathBuf>,
}

impl Files {
    pub fn link(&mut self, at: impl AsRef<Path>, target: impl AsRef<Path>) {
        let target = target.as_ref().as_os_str().as_bytes().to_vec().into();
        self.generated.insert(at.as_ref().to_owned(), GeneratedKind::Link { target });
    }

    pub(super) fn write(&mut self, at: &str, mode: u32, text: String) {
        self.generated.insert(at.into(), GeneratedKind::File { mode, content: text.into_bytes().into() });
    }

    /// An empty one, whatever the base has there.
    pub(super) fn replace_directory(&mut self, at: &Path, mode: u32) {
        self.hidden.insert(at.to_owned());
        self.generated.insert(at.to_owned(), GeneratedKind::Directory { mode });
    }
}
