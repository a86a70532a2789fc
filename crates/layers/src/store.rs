//! The stored form of a user's copy-on-write sandboxes: one directory each, named by its id.
//!
//! A directory whose name starts with a dot is being made or removed. `layer` says what each one holds.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{self, FlockOperation, Mode};
use rustix::io::Errno;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};

use crate::base::{self, UPPER};
use crate::baseline::Baseline;
use crate::layer::{BASELINE, Layer, METADATA, Metadata, WORK, make_upper};
use crate::{disk, garbage, history, json_file, tree};

/// The directory that holds one user's layers.
pub struct Store {
    directory: OwnedFd,
}

impl Store {
    /// Makes the directory if need be. The saved layers are in [`base::SAVED_LAYERS`] of its parent.
    pub fn open(path: &Path) -> Result<Self> {
        let step = || format!("open {}", text::escape(path.as_os_str().as_encoded_bytes()));
        DirBuilder::new().recursive(true).mode(0o700).create(path).step_with(step)?;
        Ok(Self { directory: File::open(path).step_with(step)?.into() })
    }

    /// Clears away what an interrupted `create` or `remove` left.
    pub fn sweep(&self) -> Result<()> {
        self.clear(|name| name.starts_with(".new-") || name.starts_with(".gone-") && !name.starts_with(garbage::PREFIX))
    }

    /// Deletes the files that large applies have replaced, which can take minutes.
    pub fn delete_garbage(&self) -> Result<()> {
        self.clear(|name| name.starts_with(garbage::PREFIX))
    }

    fn clear(&self, is_unwanted: fn(&str) -> bool) -> Result<()> {
        for name in self.names()?.iter().filter(|name| is_unwanted(name)) {
            if let Ok(_lock) = self.with_store_locked(|| self.lock(name)) {
                // A failure is ignored: the directory holds no changes that are wanted, and the next sweep tries again.
                let _ = tree::remove_all(&self.directory, name);
            }
        }
        Ok(())
    }

    /// The ids of the stored layers, sorted.
    pub fn list(&self) -> Result<Vec<String>> {
        Ok(self.names()?.into_iter().filter(|name| check_id(name).is_ok()).collect())
    }

    /// Makes an empty layer. Whatever the host does to `workspace` from now on can be a conflict.
    pub fn create(&self, metadata: Metadata, workspace: impl AsFd) -> Result<Layer> {
        let step = &format!("store sandbox {}", metadata.id);
        let layer = self.publish(metadata, |Layer { directory, .. }, metadata| {
            make_upper(directory, UPPER, workspace, None).step(step)?;
            let baseline = json_file::write(directory, BASELINE, &Baseline::now(directory)?).step(step)?;
            metadata.sync_all().and_then(|()| baseline.sync_all()).step(step)?;
            fs::fsync(directory).step(step)
        })?;
        fs::fsync(&self.directory).step(step).map(|()| layer)
    }

    /// Makes a layer that stands on saved ones, with the history that [`Layer::save_history`] saved.
    ///
    /// It syncs nothing. It holds no work yet, the saved layers are not synced either, and unmounting its overlay syncs
    /// the whole filesystem. A record that a power cut tears is listed as unreadable.
    pub fn create_on(
        &self,
        metadata: Metadata,
        workspace: impl AsFd,
        base: &[String],
        history: BorrowedFd<'_>,
    ) -> Result<Layer> {
        let step = &format!("store sandbox {}", metadata.id);
        self.publish(metadata, |layer, _| {
            base::write(&layer.directory, base).step(step)?;
            make_upper(&layer.directory, UPPER, workspace, layer.top_of(base)?.as_ref()).step(step)?;
            history::link(history, layer.directory.as_fd()).step(step)
        })
        .map_err(disk::blame_state)
    }

    /// Makes a layer under another name, and gives it its own once `fill` has completed it. That gets the file of its
    /// metadata.
    fn publish(&self, metadata: Metadata, fill: impl FnOnce(&Layer, File) -> Result<()>) -> Result<Layer> {
        let id = metadata.id.clone();
        check_id(&id)?;
        let step = || format!("store sandbox {id}");
        if tree::exists(&self.directory, &id).step_with(step)? {
            return Err(Error::conflict(format!("sandbox {id} is stored already; choose another id")));
        }
        let draft = format!(".new-{id}");
        let directory = self.with_store_locked(|| {
            fs::mkdirat(&self.directory, &draft, Mode::RWXU).step_with(step)?;
            self.lock(&draft)
        })?;
        let layer = Layer::new(directory, metadata);
        let complete = || {
            fs::mkdirat(&layer.directory, WORK, Mode::RWXU).step_with(step)?;
            fill(&layer, json_file::write(&layer.directory, METADATA, layer.metadata()).step_with(step)?)?;
            fs::renameat(&self.directory, &draft, &self.directory, &id).step_with(step)
        };
        complete().inspect_err(|_| drop(tree::remove_all(&self.directory, &draft)))?;
        Ok(layer)
    }

    /// Opens a stored layer; `busy` if another worker has it. Call [`Layer::recover`] next.
    pub fn load(&self, id: &str) -> Result<Layer> {
        check_id(id)?;
        let directory = self.lock(id)?;
        let metadata = Metadata { id: id.into(), ..json_file::load(&directory, METADATA)? };
        Ok(Layer::new(directory, metadata))
    }

    /// Deletes a layer with all its changes. Its overlay must be unmounted. If some file cannot be deleted, that is
    /// an error, but the layer is gone from [`Store::list`] all the same.
    pub fn remove(&self, layer: &Layer) -> Result<()> {
        let _guard = layer.lock();
        layer.checks.interrupt();
        self.delete(&layer.metadata().id)
    }

    /// As [`Store::remove`], for a layer that [`Store::load`] cannot open.
    pub fn remove_unread(&self, id: &str) -> Result<()> {
        check_id(id)?;
        let _lock = self.lock(id)?;
        self.delete(id)
    }

    /// The caller holds the layer's lock.
    fn delete(&self, id: &str) -> Result<()> {
        let (gone, step) = (format!(".gone-{id}"), || format!("remove the changes of sandbox {id}"));
        fs::renameat(&self.directory, id, &self.directory, &gone).step_with(step)?;
        tree::remove_all(&self.directory, &gone).step_with(step)
    }

    fn names(&self) -> Result<Vec<String>> {
        let names = tree::names(&self.directory, usize::MAX).step("list the stored sandboxes")?;
        let mut names: Vec<_> = names.into_iter().filter_map(|name| String::from_utf8(name).ok()).collect();
        names.sort();
        Ok(names)
    }

    /// Runs `work` under the store's `flock`, so that no sweep can remove a `.new-` directory between its creation and
    /// its own lock.
    fn with_store_locked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let step = "lock the stored sandboxes";
        let store = tree::open_directory(&self.directory, ".").step(step)?;
        rustix::io::retry_on_intr(|| fs::flock(&store, FlockOperation::LockExclusive)).step(step)?;
        work()
    }

    fn lock(&self, name: &str) -> Result<OwnedFd> {
        let directory = match tree::open_directory(&self.directory, name) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                return Err(Error::not_found(format!("no sandbox {name} is stored; `sbx ls` lists those that are")));
            }
            opened => opened.step_with(|| format!("open stored sandbox {name}"))?,
        };
        match fs::flock(&directory, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => Err(Error::busy(format!("another worker has sandbox {name}; use it from there"))),
            locked => locked.map(|()| directory).step_with(|| format!("lock stored sandbox {name}")),
        }
    }
}

fn check_id(id: &str) -> Result<()> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if (1..=128).contains(&id.len()) && id.bytes().all(plain) {
        return Ok(());
    }
    Err(Error::invalid("a sandbox id is 1 to 128 letters, digits, `-` and `_`"))
}
