//! The snapshots that restricted connections have taken of one sandbox. Nothing here does I/O.
//!
//! They are not published in the store, so their names are apart from the user's. Their files stay only while they
//! are held here, and so cannot outlive the sandbox or the worker.

use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_protocol::{Error, Result, text};
use sandboxd_snapshots::store::{Held, Name};

use crate::limits;

pub struct TemporarySnapshots {
    /// The oldest first. `None` once the sandbox has ended.
    all: Mutex<Option<Vec<Temporary>>>,
    /// Held while one is being taken, so that calls in flight together cannot pass the limits.
    pub(super) taking: tokio::sync::Mutex<()>,
    /// The layers of the snapshot that the sandbox was made from. They are the user's, and count against no limit.
    pub(super) origin: Mutex<Vec<String>>,
}

#[derive(Clone)]
pub struct Temporary {
    pub name: Name,
    pub held: Arc<Held>,
}

impl TemporarySnapshots {
    pub(super) fn new() -> Self {
        Self { all: Mutex::new(Some(Vec::new())), taking: Default::default(), origin: Mutex::default() }
    }

    pub fn list(&self) -> Vec<Temporary> {
        self.all.lock().clone().unwrap_or_default()
    }

    /// By id or name.
    pub fn find(&self, word: &str) -> Result<Temporary> {
        self.list().into_iter().find(|it| it.name.id == word || it.name.label() == word).ok_or_else(|| {
            let word = text::shorten(word, 64);
            Error::not_found(format!("no snapshot has the id or name `{word}`; `list_snapshots` lists them"))
        })
    }

    /// Fails if there is no room for one more with this name.
    pub(super) fn check_room(&self, name: Option<&str>) -> Result<()> {
        let most = limits::TEMPORARY_SNAPSHOTS;
        if let Some(name) = name.filter(|name| self.find(name).is_ok()) {
            Err(Error::conflict(format!("a snapshot is named `{name}` already; choose another name, or remove it")))
        } else if self.list().len() >= most {
            Err(Error::limit(format!("this sandbox has {most} snapshots; remove one with `remove_snapshot`")))
        } else {
            Ok(())
        }
    }

    /// False if the sandbox has ended.
    pub(super) fn add(&self, snapshot: Temporary) -> bool {
        self.all.lock().as_mut().map(|all| all.push(snapshot)).is_some()
    }

    pub fn remove(&self, word: &str) -> Result<Temporary> {
        let found = self.find(word)?;
        self.all.lock().iter_mut().for_each(|all| all.retain(|it| it.name != found.name));
        Ok(found)
    }

    /// Lets go of them all, and takes no more. Returns whether there were any.
    pub(super) fn close(&self) -> bool {
        self.all.lock().take().is_some_and(|all| !all.is_empty())
    }
}
