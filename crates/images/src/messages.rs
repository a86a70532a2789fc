//! What a worker and a store helper say to each other: one request, and a `Result` of its answer.

use std::collections::BTreeMap;

use sandboxd_dockerfile::plan::{Placement, Selection};
use sandboxd_protocol::images::ImageConfig;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Digest, limits};

/// This machine's, as images name it.
pub const ARCHITECTURE: &str = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => "amd64",
    b"aarch64" => "arm64",
    _ => std::env::consts::ARCH,
};

/// The file that marks an OCI layout.
pub const LAYOUT_MARKER: &str = "oci-layout";
pub const LAYOUT_INDEX: &str = "index.json";
/// The list of images that `docker save` writes.
pub const SAVED_MANIFEST: &str = "manifest.json";

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Delete all that is beneath the helper's root. Answered with `()`.
    Empty,
    /// Answered with the bytes that its root takes on disk, as a `u64`.
    Measure,
    /// As `Measure`, for each of these names in its root. Answered with a `Vec<u64>`.
    MeasureEach(Vec<String>),
    /// Copy between the trees that come with this. Answered with `()`.
    Copy(Vec<sandboxd_snapshots::copy::Job>),
    /// Parse an image's configuration. Answered with [`Config`].
    ReadConfig(ByteBuf),
    /// Parse a manifest or an index, OCI's or Docker's. Answered with [`Manifest`]. Of several images in a layout's
    /// index, the one with this name or tag is meant.
    ReadManifest(ByteBuf, Option<String>),
    /// Parse the `manifest.json` of `docker save`, with a name as above. Answered with [`SavedImage`].
    ReadSaved(ByteBuf, String),
    /// Say what the tar file that comes with this is. An empty file follows it. Answered with [`Archive`].
    ReadArchive,
    /// Apply the layer that comes with this to the helper's root. Answered with [`Unpacked`].
    Unpack(Unpack),
    /// Write these files of the helper's root to the file that comes with this, in at most this many bytes. Answered with
    /// their [`Digest`].
    Select(Selection, u64),
    /// Put what [`select`](crate::select) has written to the file that comes with this in the helper's root. Answered with
    /// [`Placed`].
    Place(Place),
    /// Remove what is no part of the layer that is the helper's root. Answered as `Measure` is.
    Trim(Scaffolding),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Config {
    /// The digest of each layer's tar, the bottom one first.
    pub diff_ids: Vec<Digest>,
    pub settings: ImageConfig,
    /// The fields that `settings` lacks, since they were malformed or too large.
    pub dropped: Vec<String>,
}

impl Config {
    pub fn check(&self) -> Result<()> {
        let ImageConfig { env, user, working_dir, .. } = &self.settings;
        let settings = || env.iter().chain(user).chain(working_dir);
        check_layer_count(self.diff_ids.len())?;
        if settings().map(|text| text.len() + 1).sum::<usize>() > limits::SETTINGS_BYTES {
            let most = limits::SETTINGS_BYTES >> 10;
            return Err(Error::limit(format!("the image's variables take more than the limit of {most} KiB")));
        }
        if is_too_large(&self.settings) {
            let most = limits::CONFIG_BYTES >> 20;
            return Err(Error::limit(format!("the image's configuration takes more than the limit of {most} MiB")));
        }
        if settings().any(|text| text.contains('\0')) {
            return Err(Error::invalid("the image's variables, user or working directory have a null character"));
        }
        // Messages repeat these two.
        if user.iter().chain(working_dir).any(|text| text.contains(char::is_control)) {
            return Err(Error::invalid("the image's user or working directory has a control character"));
        }
        Ok(())
    }
}

pub(crate) fn is_too_large(settings: &ImageConfig) -> bool {
    settings.texts().map(|text| text.len() + 1).sum::<usize>() > limits::CONFIG_BYTES
}

pub fn check_layer_count(count: usize) -> Result<()> {
    if count <= limits::LAYERS {
        return Ok(());
    }
    let most = limits::LAYERS;
    Err(Error::limit(format!("the image has {count} layers, and the limit is {most}; build it with fewer")))
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Manifest {
    /// It is an index, and this is its entry for this machine.
    Index(Descriptor),
    Image {
        config: Descriptor,
        layers: Vec<Descriptor>,
    },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
}

/// The names of an image's files in its archive.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedImage {
    pub config: String,
    pub layers: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Archive {
    RootFilesystem,
    /// Where each file is: in the archive, or if that is compressed, in the second file, which now holds its tar.
    Image {
        members: BTreeMap<String, Extent>,
        is_compressed: bool,
    },
}

/// A part of a file.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Unpack {
    /// Where the blob is in its file. `None` for a pipe, which carries a plain tar.
    pub extent: Option<Extent>,
    /// What the blob must hash to.
    pub digest: Option<Digest>,
    /// What its tar must hash to.
    pub diff_id: Option<Digest>,
    pub position: Position,
    pub owners: Owners,
    /// What the layers below have left of [`limits::IMAGE_BYTES`].
    pub room: u64,
    /// What it may take on disk by [`limits::EXPANSION`], with what the new layers below have left.
    pub allowance: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Position {
    Bottom,
    AboveOthers,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Owners {
    Kept,
    /// The caller has no range of ids.
    AllRoot,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Unpacked {
    pub diff_id: Digest,
    pub losses: Losses,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Place {
    pub placement: Placement,
    pub manner: Manner,
    pub owners: Owners,
    /// What the layers below have left of [`limits::IMAGE_BYTES`].
    pub room: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Manner {
    /// As `COPY`.
    Merge,
    /// As `ADD`: a source that is a tar file stands for its content.
    Unpack,
    /// A directory takes the place of the destination.
    Replace,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Placed {
    pub losses: Losses,
    /// The destination, and the directories that were made on the way to it.
    pub made: Scaffolding,
}

/// Paths from the root, which lead through no link.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Scaffolding {
    pub trees: Vec<Vec<u8>>,
    /// They stay if they hold anything else. One comes before those in it.
    pub directories: Vec<Vec<u8>>,
}

/// How many entries of a layer did not come out as its tar has them. The store keeps this with the layer.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Losses {
    pub capabilities: u32,
    pub attributes: u32,
    pub high_owners: u32,
    pub owners: u32,
}

impl Losses {
    pub fn add(&mut self, more: Self) {
        self.capabilities = self.capabilities.saturating_add(more.capabilities);
        self.attributes = self.attributes.saturating_add(more.attributes);
        self.high_owners = self.high_owners.saturating_add(more.high_owners);
        self.owners = self.owners.saturating_add(more.owners);
    }
}
