//! Opening an image for a sandbox. This is on the path of every start, so it never waits.

use std::io;
use std::path::Path;

use sandbox_core::plan::UPPER;
use sandbox_core::system::InsideIds;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::images::ImageConfig;
use sandboxd_protocol::{Error, Result};

use super::index::Index;
use super::locks::{Lock, Locks};
use super::record::Record;
use super::{IMAGES, files};
use crate::Digest;

/// Fewer could be the name of an image that is yet to be pulled.
const FEWEST_DIGITS: usize = 12;

/// With a record's name after it, it names a build's image so far, which the index does not list. No other name has this form.
pub(super) const DRAFT: &str = "build@";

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
    /// Whether it is what a build has so far, for that build's next command.
    pub is_draft: bool,
    _in_use: Locks,
}

/// It differs between any two images, and once an image has been removed and stored again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stamp(Digest);

/// `None` if there is no such image.
pub fn open(state: &Path, name_or_id: &str, ids: &InsideIds) -> Result<Option<Held>> {
    let Some(Opened { id, name, record, locks }) = open_record(&state.join(IMAGES), name_or_id, ids)? else {
        return Ok(None);
    };
    let ImageConfig { env, user, working_dir, .. } = record.config;
    let layers = record.layers.iter().rev().map(|layer| format!("{}/{UPPER}", layer.key)).collect();
    let is_draft = id.starts_with(DRAFT);
    Ok(Some(Held { id, is_draft, env, user, working_dir, layers, stamp: Stamp(Digest::of(name)), _in_use: locks }))
}

pub(super) struct Opened {
    id: String,
    /// The record's.
    name: String,
    pub record: Record,
    pub locks: Locks,
}

pub(super) fn open_record(store: &Path, name_or_id: &str, ids: &InsideIds) -> Result<Option<Opened>> {
    let draft = name_or_id.strip_prefix(DRAFT).filter(|name| name.parse::<uuid::Uuid>().is_ok());
    let (id, name) = match draft {
        Some(name) => (name_or_id.to_owned(), name.to_owned()),
        None => match Index::load(store)?.find(name_or_id, FEWEST_DIGITS)? {
            Some(found) => (found.entry.id.to_string(), found.entry.record.clone()),
            None => return Ok(None),
        },
    };
    let step = || format!("open image {name_or_id}");
    let locks = Locks::open(store).step_with(step)?;
    if !locks.try_share(Lock::Record(&name)).step_with(step)? {
        return Err(Error::busy(format!("image {name_or_id} is being removed; try again")));
    }
    let Some(record) = files::if_present(Record::load(store, &name)).step_with(step)? else { return Ok(None) };
    let damaged = || Error::io(step(), io::Error::other("its record is damaged")).advise("pull or import it again");
    let record = record.ok_or_else(damaged)?;
    if record.ids != ids.into() {
        return Err(Error::conflict(format!(
            "image {name_or_id} was stored when you had another group or range of ids; pull or import it again"
        )));
    }
    files::touch(&Record::path(store, &name));
    Ok(Some(Opened { id, name, record, locks }))
}
