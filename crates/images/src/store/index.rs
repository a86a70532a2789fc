//! The list of images, and finding one by its name or id.

use std::path::Path;
use std::{fs, io};

use sandboxd_protocol::error::Context;
use sandboxd_protocol::images::Reference;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{RECORDS, files};
use crate::Digest;

const INDEX: &str = "index.json";
const DRAFT: &str = "index.draft";
/// Of the whole store.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Index {
    version: u32,
    /// The oldest first.
    pub images: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub id: Digest,
    /// Each in full.
    pub names: Vec<String>,
    pub record: String,
    /// Identifies the root tarball that it was last imported from.
    pub source: Option<String>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// An image, and the name that it was found by, if not by its id.
pub struct Found<'a> {
    pub entry: &'a Entry,
    pub name: Option<&'a str>,
}

impl Index {
    /// It may list images whose record has been deleted.
    pub fn load(store: &Path) -> Result<Self> {
        let Some(json) = files::if_present(fs::read(store.join(INDEX))).step("read the list of images")? else {
            return Ok(Self { version: VERSION, images: Vec::new() });
        };
        match serde_json::from_slice(&json) {
            Ok(index @ Self { version: VERSION, .. }) => Ok(index),
            _ => Err(match serde_json::from_slice(&json) {
                Ok(Versioned { version }) if version > VERSION => {
                    Error::unsupported(format!("the store of images has format {version}; use a newer sandboxd"))
                }
                _ => Error::io("read the list of images", io::Error::other("it is damaged"))
                    .advise(format!("delete images/{INDEX} in the state directory, and pull or import them again")),
            }),
        }
    }

    /// Only the images that exist.
    pub fn load_existing(store: &Path) -> Result<Self> {
        let mut index = Self::load(store)?;
        let records = files::names(&store.join(RECORDS)).step("list the images")?;
        index.images.retain(|entry| records.contains(&entry.record));
        Ok(index)
    }

    /// The caller has the store's lock.
    pub fn save(&self, store: &Path) -> io::Result<()> {
        let draft = store.join(DRAFT);
        let saved = files::write_json(&draft, self).and_then(|file| file.sync_all());
        saved.and_then(|()| fs::rename(&draft, store.join(INDEX))).inspect_err(|_| _ = fs::remove_file(&draft))?;
        files::sync_directory(store)
    }

    /// `word` is a name, or the start of an id. Without `sha256:`, that needs `fewest_digits`.
    pub fn find(&self, word: &str, fewest_digits: usize) -> Result<Option<Found<'_>>> {
        let reference = word.parse::<Reference>();
        if let Ok(wanted) = reference.as_ref().map(Reference::to_string) {
            for entry in &self.images {
                if let Some(name) = entry.names.iter().find(|name| **name == wanted) {
                    return Ok(Some(Found { entry, name: Some(name) }));
                }
            }
        }
        let (digits, fewest) = word.strip_prefix("sha256:").map_or((word, fewest_digits), |digits| (digits, 1));
        if digits.len() < fewest || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return reference.map(|_| None);
        }
        let mut found = self.images.iter().filter(|entry| entry.id.hex().starts_with(digits));
        match (found.next(), found.next()) {
            (Some(_), Some(_)) => {
                Err(Error::invalid(format!("several images' ids start with {digits}; give more of it")))
            }
            (entry, _) => Ok(entry.map(|entry| Found { entry, name: None })),
        }
    }

    pub fn forget_name(&mut self, name: &str) {
        self.images.iter_mut().for_each(|entry| entry.names.retain(|other| other != name));
    }
}
