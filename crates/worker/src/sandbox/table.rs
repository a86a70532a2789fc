//! The table of a worker's sandboxes, which finds one by id or name.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_protocol::{Error, Result, text};

use super::entry::Sandbox;
use crate::limits;

/// Each sandbox under its id, and again under its name.
#[derive(Default)]
pub struct Table(Mutex<HashMap<String, Arc<Sandbox>>>);

impl Table {
    /// By id or name, among those that are `visible`.
    pub fn find(&self, name: &str, visible: impl Fn(&Sandbox) -> bool) -> Result<Arc<Sandbox>> {
        let found = self.0.lock().get(name).cloned();
        found.filter(|sandbox| visible(sandbox)).ok_or_else(|| {
            let others: Vec<_> = self.all().into_iter().filter(|sandbox| visible(sandbox)).collect();
            let advice = text::nearest(name, others.iter().filter_map(|sandbox| sandbox.record.name.as_deref()))
                .map_or_else(|| "`sbx ls` lists them".to_owned(), |near| format!("did you mean `{near}`?"));
            Error::not_found(format!("no sandbox has the id or name `{}`; {advice}", text::shorten(name, 64)))
        })
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        let table = self.0.lock();
        let mut all: Vec<_> =
            table.iter().filter(|(key, sandbox)| **key == sandbox.record.id).map(|entry| entry.1.clone()).collect();
        all.sort_by_key(|sandbox| sandbox.record.created_at);
        all
    }

    pub fn any_running(&self) -> bool {
        self.0.lock().values().any(|sandbox| sandbox.description().is_some())
    }

    pub(super) fn check_name(&self, name: &str) -> Result<()> {
        let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character));
        if !is_plain || name.len() > limits::NAME_BYTES {
            return Err(Error::invalid(format!(
                "`{}` cannot name a sandbox; use at most {} letters, digits, `-`, `_` and `.`, starting with a letter or digit",
                text::shorten(name, 64),
                limits::NAME_BYTES
            )));
        }
        if self.0.lock().contains_key(name) {
            return Err(Error::conflict(format!(
                "a sandbox is named `{name}` already; remove it or choose another name"
            )));
        }
        Ok(())
    }

    pub(super) fn insert(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        // Another call may have taken the name during the launch.
        sandbox.record.name.iter().try_for_each(|name| self.check_name(name))?;
        self.0
            .lock()
            .extend(sandbox.record.name.iter().chain([&sandbox.record.id]).map(|key| (key.clone(), sandbox.clone())));
        Ok(())
    }

    pub(super) fn remove(&self, sandbox: &Sandbox) {
        let mut table = self.0.lock();
        // Once it is out, its name may be another's.
        if table.remove(&sandbox.record.id).is_some() {
            sandbox.record.name.as_ref().map(|name| table.remove(name));
        }
    }
}
