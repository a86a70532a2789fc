//! The changes that sandboxes have made to their own systems. Each is the `files` of a slot in `systems`.
//!
//! A slot belongs to the worker that has its writer's lock. Only that of a lasting sandbox has a record, so one with
//! neither a record nor an owner is a leftover.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid};
use sandbox_core::plan::UPPER;
use sandbox_core::system::DISK;
use sandboxd_layers::{Metadata, base};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::item::{Item, Kind};
use crate::slot::{FILES, Record, Slot, Writer};
use crate::{beneath, measure};

const SYSTEMS: &str = "systems";

/// No other worker can take it while this exists.
pub struct System {
    slot: Slot,
    writer: Writer,
    /// Its directory, which the sandbox's root user owns.
    pub path: PathBuf,
}

/// What it takes to start a lasting sandbox again.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lasting {
    pub sandbox: Metadata,
    /// The id of its image. Without one it is a copy of the host's system.
    pub image: Option<String>,
    /// For such a copy, when the host's packages had last changed as it was made.
    pub packages_changed: Option<u64>,
    /// The uid and gid that were 0 inside, and the first of those that were 1.
    pub ids: ((u32, u32), Option<(u32, u32)>),
    pub idle_timeout_ms: Option<u64>,
}

impl System {
    /// `owner` is the uid and gid of the sandbox's root.
    pub fn create(state: &Path, name: &str, owner: (u32, u32)) -> Result<Self> {
        let create = || {
            let (slot, writer) = Slot::open_to_write(state, SYSTEMS, name)?;
            slot.start_using()?;
            make_files(&slot, owner)?;
            io::Result::Ok(Self::new(state, slot, writer))
        };
        create().step("make a directory for the sandbox's system")
    }

    /// Those that no worker has, each with its record if it has one.
    pub fn take_all(state: &Path) -> Result<Vec<(Self, Result<Option<Lasting>>)>> {
        let take = || {
            Slot::sweep(&state.join(SYSTEMS))?;
            let mut taken = Vec::new();
            for slot in Slot::all(state.join(SYSTEMS))? {
                let slot = slot?;
                if let Some(writer) = slot.try_to_write()?
                    && slot.start_using()?
                {
                    let record = read(&slot);
                    taken.push((Self::new(state, slot, writer), record));
                }
            }
            io::Result::Ok(taken)
        };
        take().step("list the sandboxes' systems")
    }

    fn new(state: &Path, slot: Slot, writer: Writer) -> Self {
        Self { path: state.join(SYSTEMS).join(slot.name()).join(FILES), slot, writer }
    }

    pub fn name(&self) -> String {
        self.slot.name()
    }

    /// [`Self::path`], for a launcher.
    pub fn open(&self) -> Result<OwnedFd> {
        self.slot.touch();
        beneath::open(&self.slot, FILES, OFlags::PATH | OFlags::DIRECTORY).step("open the sandbox's system")
    }

    /// The saved layers that it stands on, the top one first.
    pub fn base(&self) -> Result<Vec<String>> {
        base::read(&self.slot).step("read the layers of the sandbox's system")
    }

    pub fn set_base(&self, layers: &[String]) -> Result<()> {
        base::write(&self.slot, layers).step("store the layers of the sandbox's system")
    }

    /// Whether it has no changes beyond its base, apart from any on a disk. In doubt, it has.
    pub fn is_upper_empty(&self) -> bool {
        match beneath::directory(&self.slot, Path::new(FILES).join(UPPER)) {
            Ok(upper) => beneath::names(upper, 1).is_ok_and(|names| names.is_empty()),
            Err(cause) => cause == rustix::io::Errno::NOENT,
        }
    }

    /// Whether its changes are on a filesystem of their own.
    pub fn has_disk(&self) -> bool {
        self.path.join(DISK).exists()
    }

    /// Makes its changes the layer `key` in `layers`, on top of its base. Nothing may write to them any more.
    pub fn seal(&self, layers: OwnedFd, key: &str) -> Result<()> {
        base::push(self.slot.as_fd(), self.open()?.as_fd(), layers.as_fd(), key).step("save the sandbox's system")
    }

    /// For one whose files have been deleted: gives it none but those of `layers`.
    pub fn start_over(&self, owner: (u32, u32), layers: &[String]) -> Result<()> {
        make_files(&self.slot, owner).step("make a directory for the sandbox's system")?;
        self.set_base(layers)
    }

    pub fn save(&self, record: &Lasting) -> Result<()> {
        self.slot.save(&self.writer, record).step("store the sandbox's rules")
    }

    /// Makes it a leftover.
    pub fn forget(&self) -> Result<()> {
        self.slot.forget(&self.writer).step("delete the sandbox's system").and_then(|()| self.set_base(&[]))
    }

    /// For one whose files are gone.
    pub fn remove(&self) -> Result<()> {
        self.slot
            .stop_using()
            .and_then(|()| self.slot.remove(&self.writer))
            .map(drop)
            .step("delete the sandbox's system")
    }
}

fn make_files(slot: &Slot, (uid, gid): (u32, u32)) -> io::Result<()> {
    fs::mkdirat(slot, FILES, Mode::RWXU)?;
    Ok(fs::chownat(slot, FILES, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), AtFlags::SYMLINK_NOFOLLOW)?)
}

pub(crate) fn bases(state: &Path) -> Result<Vec<(Option<String>, Vec<String>)>> {
    let base = |slot: io::Result<Slot>| {
        let slot = slot?;
        let id = if let Record::Found(Lasting { sandbox, .. }) = slot.load()? { Some(sandbox.id) } else { None };
        io::Result::Ok((id, base::read(&slot)?))
    };
    Slot::all(state.join(SYSTEMS)).and_then(|slots| slots.map(base).collect()).step("list the sandboxes' systems")
}

/// The ids of the images that lasting sandboxes stand on.
pub fn images(state: &Path) -> Result<BTreeSet<String>> {
    let slots = Slot::all(state.join(SYSTEMS)).step("list the sandboxes' systems")?;
    // A record that cannot be read is of a sandbox that cannot start.
    Ok(slots.filter_map(|slot| read(&slot.ok()?).ok()??.image).collect())
}

/// Those of lasting sandboxes, by the sandbox's id, each with its directory. The sizes leave out what the worker may not
/// read.
pub fn list(state: &Path) -> Result<Vec<(Item, PathBuf)>> {
    let item = |slot: io::Result<Slot>| {
        let slot = slot?;
        let Some(name) = read(&slot).map_or_else(|_| Some(slot.name()), |record| Some(record?.sandbox.id)) else {
            return Ok(None);
        };
        let (bytes, last_used) = (measure::tree(&slot, FILES, measure::allocated), slot.last_used()?);
        let path = state.join(SYSTEMS).join(slot.name()).join(FILES);
        Ok(Some((Item { kind: Kind::System, name, bytes, last_used, is_in_use: slot.is_in_use()? }, path)))
    };
    let items =
        Slot::all(state.join(SYSTEMS)).and_then(|slots| slots.map(item).filter_map(io::Result::transpose).collect());
    items.step("list the sandboxes' systems")
}

fn read(slot: &Slot) -> Result<Option<Lasting>> {
    match slot.load().step("read a stored sandbox")? {
        Record::Found(record) => Ok(Some(record)),
        Record::Missing => Ok(None),
        Record::Damaged => Err(Error::unsupported("the record of this stored sandbox is damaged")),
        Record::Later(version) => {
            Err(Error::unsupported(format!("this stored sandbox has format {version}; use a newer sandboxd")))
        }
    }
}
