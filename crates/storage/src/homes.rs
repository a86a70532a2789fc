//! Home directories that last, each under a name. Each is the `files` of a slot in `homes`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::item::{Item, Kind};
use crate::limits::MAX_NAME_BYTES;
use crate::settings::{self, Hashes};
use crate::slot::{FILES, Record, Slot};
use crate::{beneath, measure};

const HOMES: &str = "homes";

/// A named home. It cannot be removed while this exists.
#[derive(Debug)]
pub struct Home {
    /// The directory that a sandbox gets. An `O_PATH` descriptor.
    pub dir: OwnedFd,
    _in_use: Slot,
}

#[derive(Serialize, Deserialize)]
struct Meta {
    settings: Hashes,
}

pub fn check_name(name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain) && !name.starts_with('.') {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "`{}` cannot name a home; use 1 to {MAX_NAME_BYTES} letters, digits, `-`, `_` and `.`, with no dot first",
        text::shorten(&text::escape(name), 2 * MAX_NAME_BYTES)
    )))
}

/// Where a home's files are.
pub fn path(state: &Path, name: &str) -> PathBuf {
    state.join(HOMES).join(name).join(FILES)
}

impl Home {
    /// Makes it if need be, and brings its copies of the user's settings up to date. Their paths are from its top.
    pub fn open(state: &Path, name: &str, settings: &[(PathBuf, String)]) -> Result<Self> {
        check_name(name)?;
        let step = || format!("open home {name}");
        let (slot, writer) = Slot::open_to_write(state, HOMES, name).step_with(step)?;
        let last = match slot.load::<Meta>().step_with(step)? {
            Record::Found(meta) => Some(meta.settings),
            // Without hashes, every file that is there counts as changed by a command, and stays.
            Record::Missing | Record::Damaged => None,
            Record::Later(version) => return Err(too_new(name, version)),
        };
        let open = || -> io::Result<_> {
            slot.start_using()?;
            let dir = open_files(&slot)?;
            let hashes = settings::update(&slot, &writer, dir.as_fd(), settings, &last.clone().unwrap_or_default())?;
            if last.as_ref() != Some(&hashes) {
                slot.save(&writer, &Meta { settings: hashes })?;
            }
            slot.touch();
            Ok(dir)
        };
        Ok(Self { dir: open().step_with(step)?, _in_use: slot })
    }
}

/// Deletes a home with all that is in it. `busy` while a sandbox has it.
pub fn remove(state: &Path, name: &str) -> Result<()> {
    check_name(name)?;
    let step = || format!("remove home {name}");
    Slot::sweep(&state.join(HOMES)).step_with(step)?;
    let slot = Slot::open(state.join(HOMES).join(name)).step_with(step)?;
    let slot =
        slot.ok_or_else(|| Error::not_found(format!("there is no home {name}; `sbx df` lists those there are")))?;
    if let Record::Later(version) = slot.load::<Meta>().step_with(step)? {
        return Err(too_new(name, version));
    }
    match slot.try_to_write().step_with(step)? {
        Some(writer) if slot.remove(&writer).step_with(step)? => Ok(()),
        _ => Err(Error::busy(format!("a sandbox is using home {name}; end it first: `sbx ls` lists the sandboxes"))),
    }
}

/// What [`remove`] could not delete, such as the files of a system's other users.
pub fn half_removed(state: &Path) -> Result<Vec<PathBuf>> {
    let names = Slot::half_removed(&state.join(HOMES)).step("list the homes")?;
    Ok(names.iter().map(|name| state.join(HOMES).join(name)).collect())
}

pub(crate) fn list(state: &Path) -> Result<Vec<Item>> {
    let item = |slot: io::Result<Slot>| {
        let slot = slot?;
        let bytes = measure::tree(&slot, FILES, measure::allocated);
        Ok(Item {
            kind: Kind::Home,
            name: slot.name(),
            bytes,
            last_used: slot.last_used()?,
            is_in_use: slot.is_in_use()?,
        })
    };
    Slot::all(state.join(HOMES)).and_then(|slots| slots.map(item).collect()).step("list the homes")
}

fn open_files(slot: &Slot) -> io::Result<OwnedFd> {
    match fs::mkdirat(slot, FILES, Mode::RWXU) {
        // A command can change the mode of its home, though not its name.
        Ok(()) | Err(Errno::EXIST) => fs::fchmod(beneath::force_directory(slot, FILES, Mode::RWXU)?.0, Mode::RWXU)?,
        Err(errno) => return Err(errno.into()),
    }
    Ok(beneath::open(slot, FILES, OFlags::PATH | OFlags::DIRECTORY)?)
}

fn too_new(name: &str, version: u32) -> Error {
    Error::unsupported(format!("home {name} has format {version}; use a newer sandboxd, or another name"))
}
