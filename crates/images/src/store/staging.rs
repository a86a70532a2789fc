//! The directory in which one pull, import or build works. It is garbage as soon as its owner lets go of it, or dies.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use sandbox_core::plan::UPPER;
use sandbox_core::system::InsideIds;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::index::Index;
use super::locks::{Lock, Locks};
use super::{IMAGES, LAYERS, RECORDS, STAGING, files};

const EMPTY: &str = "empty";

#[derive(Debug)]
pub struct Staging {
    pub(super) store: PathBuf,
    name: String,
    _owned: Locks,
}

impl Staging {
    /// Makes the store too, if there is none.
    pub fn new(state: &Path) -> Result<Self> {
        let (store, name) = (state.join(IMAGES), files::new_name());
        Index::load(&store)?;
        let make = || {
            files::make_readable(&store)?;
            [RECORDS, LAYERS, STAGING].iter().try_for_each(|part| files::make_readable(&store.join(part)))?;
            let locks = Locks::open(&store)?;
            locks.try_own(Lock::Staging(&name))?;
            let staging = Self { store, name, _owned: locks };
            [staging.path(), staging.empty_dir()].iter().try_for_each(|path| files::make_readable(path))?;
            io::Result::Ok(staging)
        };
        make().step("make a directory in the store of images")
    }

    pub fn path(&self) -> PathBuf {
        self.store.join(STAGING).join(&self.name)
    }

    /// The root of a helper that only parses.
    pub fn empty_dir(&self) -> PathBuf {
        self.path().join(EMPTY)
    }

    /// [`Self::empty_dir`], from [`IMAGES`].
    pub fn empty_layer(&self) -> String {
        format!("{STAGING}/{}/{EMPTY}", self.name)
    }

    /// A file with no name, to write and read. Its room is free again once it is closed.
    pub fn new_file(&self) -> Result<File> {
        let path = self.path().join(files::new_name());
        let file = File::options().read(true).write(true).create_new(true).open(&path);
        file.and_then(|file| fs::remove_file(&path).map(|()| file)).step("make a file in the store of images")
    }

    /// Makes the directory of a layer, with an empty [`UPPER`]. Returns its path from [`IMAGES`].
    pub fn new_layer(&self, ids: &InsideIds) -> Result<String> {
        let layer = format!("{STAGING}/{}/{}", self.name, files::new_name());
        for path in [self.store.join(&layer), self.store.join(&layer).join(UPPER)] {
            let made = fs::create_dir(&path).and_then(|()| chown(&path, Some(ids.root.0), Some(ids.root.1)));
            made.step("make a directory for a layer")?;
        }
        Ok(layer)
    }
}
