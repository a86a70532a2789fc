//! Imports an image from an OCI layout or from what `docker save` writes, by following its documents to its layers.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use sandboxd_images::messages::{Descriptor, Extent, LAYOUT_INDEX, Manifest, Request, SAVED_MANIFEST, SavedImage};
use sandboxd_images::{Digest, limits};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::images::{ImageInfo, Reference};
use sandboxd_protocol::{Error, Result, text};

use super::add::{Blob, Pending};
use super::staging::{Staging, check_json_size};
use crate::blocking;

pub enum Layout {
    /// Only fixed names and digests are looked up in it, never a name from a helper.
    Directory(OwnedFd),
    /// A plain tar, and where its files are.
    Archive(File, BTreeMap<String, Extent>),
}

/// One of a layout's files.
struct Part {
    name: String,
    digest: Option<Digest>,
}

impl Layout {
    pub async fn import(&self, staging: &Staging, name: Reference) -> Result<ImageInfo> {
        let (config, layers) = match self {
            // A newer `docker save` writes an index too, which may list platforms that the archive lacks.
            Self::Archive(_, members) if members.contains_key(SAVED_MANIFEST) => {
                self.saved_image(staging, &name).await?
            }
            _ => self.indexed_image(staging, &name).await?,
        };
        let pending = Pending::new(staging, self.read(&config).await?).await?;
        pending.missing_layers(layers.len())?;
        pending.add(name, |number| self.blob(&layers[number]), || {}).await
    }

    /// Its configuration and its layers.
    async fn indexed_image(&self, staging: &Staging, name: &Reference) -> Result<(Part, Vec<Part>)> {
        let mut next = Part { name: LAYOUT_INDEX.to_owned(), digest: None };
        for depth in 0..=limits::NESTED_INDEXES {
            match staging.read_manifest(self.read(&next).await?, (depth == 0).then_some(name)).await? {
                Manifest::Index(entry) => next = entry.into(),
                Manifest::Image { config, layers } => {
                    return Ok((config.into(), layers.into_iter().map(Part::from).collect()));
                }
            }
        }
        Err(Error::limit(format!("its indexes are nested deeper than the limit of {}", limits::NESTED_INDEXES)))
    }

    async fn saved_image(&self, staging: &Staging, name: &Reference) -> Result<(Part, Vec<Part>)> {
        let json = self.read(&Part { name: SAVED_MANIFEST.to_owned(), digest: None }).await?;
        let SavedImage { config, layers } = staging.ask(Request::ReadSaved(json.into(), name.to_string()), &[]).await?;
        // The configuration is named by its digest, and has those of the layers.
        let hex = config.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
        let config = Part { digest: format!("sha256:{hex}").parse().ok(), name: config };
        Ok((config, layers.into_iter().map(|name| Part { name, digest: None }).collect()))
    }

    async fn read(&self, part: &Part) -> Result<Vec<u8>> {
        let ((file, Extent { offset, length }), name, digest) = (self.open(part).await?, part.show(), part.digest);
        check_json_size(length)?;
        blocking::run(move || {
            let mut json = vec![0; length as usize];
            file.read_exact_at(&mut json, offset).step_with(|| format!("read {name}"))?;
            match Digest::of(&json) {
                found if digest.is_none_or(|digest| digest == found) => Ok(json),
                found => Err(Error::invalid(format!("{name} is damaged: its digest is {found}; get a new copy"))),
            }
        })
        .await
    }

    async fn blob(&self, part: &Part) -> Result<Blob> {
        let (file, extent) = self.open(part).await?;
        Ok(Blob { file: file.into(), extent: Some(extent), digest: part.digest })
    }

    async fn open(&self, part: &Part) -> Result<(File, Extent)> {
        let (name, step) = (part.name.clone(), format!("open {}", part.show()));
        let missing = Error::not_found(format!("it lacks {}; get a whole copy", part.show()));
        let dir = match self {
            Self::Archive(file, members) => {
                return Ok((file.try_clone().step(&step)?, *members.get(&name).ok_or(missing)?));
            }
            Self::Directory(dir) => dir.try_clone().step(&step)?,
        };
        blocking::run(move || {
            // A link would let a layout that someone else made hand one of the caller's files to the helper.
            let (flags, how) = (OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, rustix::fs::ResolveFlags::BENEATH);
            let file = match rustix::fs::openat2(dir, name, flags, Mode::empty(), how) {
                Err(Errno::NOENT) => return Err(missing),
                Err(Errno::XDEV) => return Err(Error::invalid(format!("{step}: a link leads out of the layout"))),
                other => File::from(other.step(&step)?),
            };
            let found = file.metadata().step(&step)?;
            if !found.is_file() {
                return Err(Error::invalid(format!("{step}: it is not a regular file")));
            }
            Ok((file, Extent { offset: 0, length: found.len() }))
        })
        .await
    }
}

impl Part {
    fn show(&self) -> String {
        text::escape(&*text::shorten(&self.name, limits::MEMBER_NAME_BYTES))
    }
}

impl From<Descriptor> for Part {
    fn from(Descriptor { digest, .. }: Descriptor) -> Self {
        Self { name: format!("blobs/sha256/{}", digest.hex()), digest: Some(digest) }
    }
}
