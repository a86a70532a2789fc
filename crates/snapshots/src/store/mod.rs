//! The stored snapshots of one user, in `snapshots` in the state directory. All of that user's workers share it.
//!
//! | Name | Content |
//! |---|---|
//! | `layers/KEY` | a tree that never changes once something refers to it |
//! | `records/ID`, `records/ID.NAME` | a snapshot's [`Record`] |
//! | `records/.held-KEY` | a record that counts only while somebody has it locked |
//! | `records/.restoring-SANDBOX` | the record that a sandbox's files are being set to |
//!
//! A snapshot appears, and goes, by one link or rename. Whatever nothing refers to is [`garbage`]. Nothing is synced, so
//! a snapshot reaches the disk as any write does.

mod files;
mod garbage;
mod listing;
mod restoring;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use sandboxd_layers::SAVED_LAYERS;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use self::files::{HELD, RECORDS, STORE, lock};
pub use self::files::{layer_path, new_key, open_layer};
pub use self::garbage::{InUse, garbage, images};
pub use self::listing::{Listed, Name, check_name, list};
use crate::{Record, limits};

/// While this exists nothing counts as garbage. So layers can be made that nothing refers to yet.
pub struct Store {
    state: PathBuf,
    lock: File,
}

/// A record whose layers stay while this exists, also if its snapshot is removed.
#[derive(Debug)]
pub struct Held {
    pub record: Record,
    /// Of the snapshot that it was opened as.
    pub name: Option<Name>,
    _lock: File,
}

impl Held {
    /// Says that an error is its snapshot's.
    pub fn blame(&self, error: Error) -> Error {
        self.name.iter().fold(error, |error, name| name.blame(error))
    }
}

impl Store {
    /// Makes it if there is none. It waits while garbage is being looked for.
    pub fn open(state: &Path) -> Result<Self> {
        let open = || {
            if !fs::exists(state.join(RECORDS))? {
                DirBuilder::new().recursive(true).mode(0o700).create(state.join(SAVED_LAYERS))?;
                // A system's root user must search it, and for root's worker that is another user.
                fs::set_permissions(state.join(SAVED_LAYERS), Permissions::from_mode(0o755))?;
                DirBuilder::new().recursive(true).mode(0o700).create(state.join(RECORDS))?;
            }
            lock(&state.join(STORE), FlockOperation::LockShared)
        };
        Ok(Self { state: state.to_owned(), lock: open().step("open the store of snapshots")? })
    }

    /// As [`Self::open`], but `None` if there is none.
    pub fn if_present(state: &Path) -> Result<Option<Self>> {
        state.join(RECORDS).exists().then(|| Self::open(state)).transpose()
    }

    /// Makes an empty layer that belongs to this uid and gid, or else to the worker. Returns its key.
    pub fn new_layer(&self, owner: Option<(u32, u32)>) -> Result<(String, OwnedFd)> {
        let key = new_key();
        let (path, (uid, gid)) = (layer_path(&self.state, &key), owner.unzip());
        let made = DirBuilder::new().mode(0o700).create(&path).and_then(|()| std::os::unix::fs::chown(&path, uid, gid));
        Ok((key, made.and_then(|()| File::open(&path)).step("make a layer")?.into()))
    }

    /// For a layer that is about to replace ones that are on the disk.
    pub fn sync(&self) -> Result<()> {
        rustix::fs::syncfs(&self.lock).step("sync the snapshots")
    }

    /// Keeps a record's layers.
    pub fn hold(&self, record: Record) -> Result<Held> {
        Ok(self.write(record).step("write the snapshot's record")?.0)
    }

    /// Makes a snapshot.
    pub fn publish(&self, record: Record, name: Option<String>) -> Result<Name> {
        const STEP: &str = "write the snapshot's record";
        let _names = lock(&self.state.join(RECORDS), FlockOperation::LockExclusive).step(STEP)?;
        self.check_room(name.as_deref())?;
        let (name, (_, path)) = (Name::new(name), self.write(record).step(STEP)?);
        fs::rename(path, self.record_path(&name.file())).step(STEP).map(|()| name)
    }

    /// Fails if one more snapshot with this name could not be published now.
    pub fn check_room(&self, name: Option<&str>) -> Result<()> {
        let all = listing::names(&self.state)?;
        if let Some(name) = name.filter(|name| all.iter().any(|other| other.name.as_deref() == Some(name))) {
            return Err(Error::conflict(format!(
                "a snapshot is named `{name}` already; choose another name, or remove it with `sbx snapshots rm {name}`"
            )));
        }
        if all.len() >= limits::SNAPSHOTS {
            let most = limits::SNAPSHOTS;
            return Err(Error::limit(format!("you have {most} snapshots; remove some with `sbx snapshots rm`")));
        }
        Ok(())
    }

    /// Opens a snapshot by its id or name.
    pub fn find(state: &Path, word: &str) -> Result<Held> {
        let name = listing::find(state, word)?;
        let held = Self::open(state)?.open_record(&name.file()).and_then(|held| held.ok_or_else(listing::removed));
        let held = held.and_then(|held| held.record.content.check_workspace().map(|()| held));
        Ok(Held { name: Some(name.clone()), ..held.map_err(|error| name.blame(error))? })
    }

    /// Removes a snapshot, even a damaged one, and returns it. It needs no free space.
    pub fn remove(state: &Path, word: &str) -> Result<Listed> {
        let listed = listing::read(state, listing::find(state, word)?);
        Self::open(state)?.release(&listed.name.file()).step("remove the snapshot")?;
        Ok(listed)
    }

    pub fn has(state: &Path, name: &Name) -> bool {
        state.join(RECORDS).join(name.file()).exists()
    }

    fn write(&self, record: Record) -> io::Result<(Held, PathBuf)> {
        let path = self.record_path(&format!("{HELD}{}", new_key()));
        let mut file = File::create_new(&path)?;
        file.write_all(&record.to_json()?)?;
        rustix::fs::flock(&file, FlockOperation::LockShared)?;
        Ok((Held { record, name: None, _lock: file }, path))
    }

    /// `None` if there is no such file.
    fn open_record(&self, file: &str) -> Result<Option<Held>> {
        let file = match lock(&self.record_path(file), FlockOperation::LockShared) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file.step("open its record")?,
        };
        let record = Record::read(&file)?;
        if let Some(key) = record.content.layers().find(|key| !layer_path(&self.state, key).is_dir()) {
            return Err(Error::not_found(format!("its layer {key} is missing; `sbx snapshots rm` removes the rest")));
        }
        Ok(Some(Held { record, name: None, _lock: file }))
    }

    /// From now on the record counts only for those who hold it.
    fn release(&self, file: &str) -> io::Result<()> {
        fs::rename(self.record_path(file), self.record_path(&format!("{HELD}{}", new_key())))
    }

    fn record_path(&self, file: &str) -> PathBuf {
        self.state.join(RECORDS).join(file)
    }
}
