//! Opening an image for a sandbox. This is on the path of every start, so it never waits.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use sandbox_core::plan::UPPER;
use sandbox_core::system::InsideIds;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::index::Index;
use super::locks::{Lock, Locks};
use super::record::Record;
use super::{IMAGES, files};
use crate::Digest;

/// Fewer could be the name of an image that is yet to be pulled.
const FEWEST_DIGITS: usize = 12;

/// An image. It cannot be removed while this exists.
#[derive(Debug)]
pub struct Held {
    /// The digest of its configuration, as `sha256:…`.
    pub id: String,
    /// Each as `NAME=value`.
    pub env: Vec<String>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    /// Paths beneath [`layers_dir`](super::layers_dir), the top layer first.
    pub layers: Vec<String>,
    pub stamp: Stamp,
    _in_use: Locks,
}

/// It differs between any two images, and once an image has been removed and stored again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stamp(Digest);

/// `None` if there is no such image.
pub fn open(state: &Path, name_or_id: &str, ids: &InsideIds) -> Result<Option<Held>> {
    let store = state.join(IMAGES);
    let index = Index::load(&store)?;
    let Some(entry) = index.find(name_or_id, FEWEST_DIGITS)?.map(|found| found.entry) else { return Ok(None) };
    let step = || format!("open image {name_or_id}");
    let locks = Locks::open(&store).step_with(step)?;
    if !locks.try_share(Lock::Record(&entry.record)).step_with(step)? {
        return Err(Error::busy(format!("image {name_or_id} is being removed; try again")));
    }
    let Some(record) = files::if_present(Record::load(&store, &entry.record)).step_with(step)? else { return Ok(None) };
    let damaged = || Error::io(step(), io::Error::other("its record is damaged")).advise("pull or import it again");
    let Record { ids: owners, env, user, working_dir, layers, .. } = record.ok_or_else(damaged)?;
    if owners != ids.into() {
        return Err(Error::conflict(format!(
            "image {name_or_id} was stored when you had another group or range of ids; pull or import it again"
        )));
    }
    // If this fails, the image only seems older than it is.
    let _ = File::open(Record::path(&store, &entry.record)).and_then(|file| file.set_modified(SystemTime::now()));
    let layers = layers.iter().rev().map(|layer| format!("{}/{UPPER}", layer.key)).collect();
    let stamp = Stamp(Digest::of(&entry.record));
    Ok(Some(Held { id: entry.id.to_string(), env, user, working_dir, layers, stamp, _in_use: locks }))
}
