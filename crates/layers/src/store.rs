//! The stored form of a user's copy-on-write sandboxes: one directory each, named by its id.
//!
//! | Name | Content |
//! |---|---|
//! | `sandbox.json` | [`Metadata`] |
//! | `baseline.json` | what the host is known to have had |
//! | `upper`, `work` | the overlay's directories |
//! | `journal.json`, `next`, `previous` | only during an apply or discard |
//! | `leftover-N` | an earlier `upper` with another user's directory in it |
//!
//! Every JSON file is `{"version": 1, "data": …}` and is replaced atomically. A directory whose name starts with a
//! dot is being made or removed.

use std::fs::{DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::baseline::{self, Baseline};
use crate::{disk, journal, tree};

pub const UPPER: &str = "upper";
const WORK: &str = "work";
const METADATA: &str = "sandbox.json";
const VERSION: u32 = 1;

/// The directory that holds one user's layers.
pub struct Store {
    directory: OwnedFd,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metadata {
    /// Letters, digits, `-` and `_`.
    pub id: String,
    pub name: Option<String>,
    /// The workspace's absolute path on the host.
    pub workspace: String,
    /// In milliseconds since 1970.
    pub created_ms: u64,
    /// Whatever it takes to start the sandbox again.
    pub spec: serde_json::Value,
}

/// One sandbox's changes. No other process can open it until this is dropped; calls on it take turns.
pub struct Layer {
    pub(crate) directory: OwnedFd,
    metadata: Metadata,
    turn: Mutex<()>,
}

impl Store {
    /// Makes the directory if need be.
    pub fn open(path: &Path) -> Result<Self> {
        let step = || format!("open {}", text::escape(path.as_os_str().as_encoded_bytes()));
        DirBuilder::new().recursive(true).mode(0o700).create(path).step_with(step)?;
        Ok(Self { directory: File::open(path).step_with(step)?.into() })
    }

    /// Clears away what an interrupted `create` or `remove` left.
    pub fn sweep(&self) -> Result<()> {
        for name in self.names()?.iter().filter(|name| name.starts_with(".new-") || name.starts_with(".gone-")) {
            if let Ok(_lock) = self.without_drafting(|| self.lock(name)) {
                // It holds nobody's data, and the next sweep tries again.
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
        let id = &metadata.id;
        check_id(id)?;
        let step = || format!("store sandbox {id}");
        if tree::exists(&self.directory, id).step_with(step)? {
            return Err(Error::conflict(format!("sandbox {id} is stored already; choose another id")));
        }
        let draft = format!(".new-{id}");
        let directory = self.without_drafting(|| {
            fs::mkdirat(&self.directory, &draft, Mode::RWXU).step_with(step)?;
            self.lock(&draft)
        })?;
        let fill = || {
            make_upper(&directory, UPPER, workspace).step_with(step)?;
            fs::mkdirat(&directory, WORK, Mode::RWXU).step_with(step)?;
            let baseline = write(&directory, baseline::FILE, &Baseline::now(&directory)?).step_with(step)?;
            write(&directory, METADATA, &metadata).and_then(|file| file.sync_all()).step_with(step)?;
            baseline.sync_all().step_with(step)?;
            fs::fsync(&directory).step_with(step)?;
            fs::renameat(&self.directory, &draft, &self.directory, id).step_with(step)?;
            fs::fsync(&self.directory).step_with(step)
        };
        fill().inspect_err(|_| drop(tree::remove_all(&self.directory, &draft)))?;
        Ok(Layer { directory, metadata, turn: Mutex::default() })
    }

    /// Opens a stored layer; `busy` if another worker has it. Call [`Layer::recover`] next.
    pub fn load(&self, id: &str) -> Result<Layer> {
        check_id(id)?;
        let directory = self.lock(id)?;
        let metadata = Metadata { id: id.into(), ..load(&directory, METADATA)? };
        Ok(Layer { directory, metadata, turn: Mutex::default() })
    }

    /// Deletes a layer with all its changes. Its overlay must be unmounted. If some file cannot be deleted, that is
    /// an error, but the layer is gone from [`Store::list`] all the same.
    pub fn remove(&self, layer: &Layer) -> Result<()> {
        let _turn = layer.take_turn();
        self.delete(&layer.metadata.id)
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

    /// Runs `work` while nobody else has a draft that is made and not yet locked.
    fn without_drafting<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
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

impl Layer {
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The upper and work directories, as `O_PATH` descriptors. Ask anew for each mount: an apply or a discard
    /// replaces the upper one.
    pub fn overlay_directories(&self) -> Result<(OwnedFd, OwnedFd)> {
        let _turn = self.take_turn();
        if tree::exists(&self.directory, journal::FILE).step("look for an interrupted apply")? {
            return Err(Error::busy("an apply was interrupted; `sbx diff` on this sandbox finishes or undoes it"));
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = |name| fs::openat(&self.directory, name, flags, Mode::empty()).step("open the sandbox's changes");
        Ok((open(UPPER)?, open(WORK)?))
    }

    /// Whether nothing at all has been written. Unlike [`Layer::has_changes`] it needs no workspace.
    pub fn is_untouched(&self) -> Result<bool> {
        let _turn = self.take_turn();
        let look = || -> io::Result<bool> {
            if tree::exists(&self.directory, journal::FILE)? {
                return Ok(false);
            }
            let mut upper = tree::Tree::open(&self.directory, UPPER, tree::Access::Read)?;
            Ok(tree::names(upper.parent(&Default::default())?, 1)?.is_empty())
        };
        look().step("open the sandbox's changes")
    }

    pub(crate) fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes an empty upper directory. Its mode is the one that the sandbox sees on its workspace.
pub fn make_upper(directory: impl AsFd, name: &str, workspace: impl AsFd) -> io::Result<()> {
    fs::mkdirat(&directory, name, Mode::RWXU)?;
    Ok(fs::chmodat(
        &directory,
        name,
        Mode::from_raw_mode(fs::fstat(workspace)?.st_mode & 0o1777),
        fs::AtFlags::empty(),
    )?)
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    data: T,
}

pub fn load<T: DeserializeOwned>(directory: impl AsFd, name: &str) -> Result<T> {
    let step = || format!("read the sandbox's {name}");
    let file = fs::openat(directory, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).step_with(step)?;
    let json = io::read_to_string(File::from(file)).step_with(step)?;
    let Versioned::<&RawValue> { version, data } = serde_json::from_str(&json).step_with(step)?;
    if version != VERSION {
        return Err(Error::unsupported(format!("the sandbox's {name} has format {version}; use a newer sandboxd")));
    }
    serde_json::from_str(data.get()).step_with(step)
}

/// Replaces a file, durably.
pub fn save(directory: impl AsFd, name: &str, data: &impl Serialize) -> Result<()> {
    const DRAFT: &str = "draft.json";
    let replace = || -> io::Result<()> {
        tree::remove_all(&directory, DRAFT)?;
        write(&directory, DRAFT, data)?.sync_all()?;
        fs::renameat(&directory, DRAFT, &directory, name)?;
        Ok(fs::fsync(&directory)?)
    };
    // Part of a draft would hold on to the last of a full disk.
    let replaced = replace().inspect_err(|_| drop(tree::remove_all(&directory, DRAFT)));
    replaced.step_with(|| format!("write the sandbox's {name}")).map_err(disk::blame_state)
}

fn write(directory: impl AsFd, name: &str, data: &impl Serialize) -> io::Result<File> {
    let mut writer = BufWriter::new(tree::create(directory, name)?);
    serde_json::to_writer(&mut writer, &Versioned { version: VERSION, data })?;
    writer.write_all(b"\n")?;
    Ok(writer.into_inner()?)
}

fn check_id(id: &str) -> Result<()> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if (1..=128).contains(&id.len()) && id.bytes().all(plain) {
        return Ok(());
    }
    Err(Error::invalid("a sandbox id is 1 to 128 letters, digits, `-` and `_`"))
}
