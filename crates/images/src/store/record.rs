//! What is stored about one image.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use sandbox_core::system::InsideIds;
use sandboxd_protocol::images::{ImageConfig, ImageInfo, Reference};
use sandboxd_protocol::text;
use serde::{Deserialize, Serialize};

use super::RECORDS;
use super::index::Entry;
use super::layer::{self, Layer};

/// Its file's modification time is that of its last use.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub ids: StoredIds,
    #[serde(flatten)]
    pub config: ImageConfig,
    /// Without this, `config` lacks `dropped`, or if there are none, all but the variables, the user and the working directory.
    #[serde(default)]
    pub is_config_whole: bool,
    /// Fields of the image's own configuration that were malformed or too large.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<String>,
    /// The bottom one first.
    pub layers: Vec<Layer>,
    /// In seconds since 1970.
    pub stored_at: u32,
}

/// The ids that own an image's files.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredIds {
    root: (u32, u32),
    range: Option<(u32, u32)>,
}

impl From<&InsideIds> for StoredIds {
    fn from(&InsideIds { root, range }: &InsideIds) -> Self {
        Self { root, range }
    }
}

impl Record {
    pub fn new(ids: &InsideIds, config: ImageConfig, layers: Vec<Layer>) -> Self {
        let stored_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().try_into().unwrap_or(u32::MAX);
        Self { ids: ids.into(), config, is_config_whole: true, dropped: Vec::new(), layers, stored_at }
    }

    pub fn dropped_warning(&self) -> Option<String> {
        let fields = text::escape(&*text::shorten(&self.dropped.join(", "), 200));
        (!fields.is_empty()).then(|| format!("dropped from its configuration, as malformed or too large: {fields}"))
    }

    pub fn path(store: &Path, name: &str) -> PathBuf {
        store.join(RECORDS).join(name)
    }

    /// `None` if it is damaged.
    pub fn load(store: &Path, name: &str) -> io::Result<Option<Self>> {
        Ok(serde_json::from_slice(&fs::read(Self::path(store, name))?).ok())
    }
}

/// An image under one of its names. `record` is `None` if it is damaged.
pub fn describe(entry: &Entry, record: Option<&Record>, name: Option<&str>) -> ImageInfo {
    let layers = record.map_or(&[][..], |record| &record.layers);
    let stored_at = SystemTime::UNIX_EPOCH + Duration::from_secs(record.map_or(0, |record| record.stored_at.into()));
    let damaged = record.is_none().then(|| "its record is damaged; pull or import it again".to_owned());
    ImageInfo {
        image_id: entry.id.to_string(),
        name: name.and_then(|name| name.parse().ok()).as_ref().map(Reference::short).unwrap_or_default(),
        size: layers.iter().fold(0, |sum, layer| layer.bytes.saturating_add(sum)),
        stored_at: humantime::format_rfc3339_seconds(stored_at).to_string(),
        config: record.map(|record| record.config.clone()).unwrap_or_default(),
        warnings: layer::warnings(layers).chain(record.and_then(Record::dropped_warning)).chain(damaged).collect(),
    }
}

/// An image once for each of its names, or once if it has none.
pub fn describe_all(entry: &Entry, record: Option<&Record>) -> Vec<ImageInfo> {
    let names = entry.names.iter().map(|name| Some(name.as_str())).chain(entry.names.is_empty().then_some(None));
    names.map(|name| describe(entry, record, name)).collect()
}
