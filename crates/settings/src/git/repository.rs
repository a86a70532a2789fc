//! Merges a sandbox's copy of a repository's configuration with the host's file.
//!
//! Every change on the host goes into the copy. Of the changes in the copy, only harmless ones go to the host, and they
//! are written anew from their values: no byte of the copy's own text gets there.

use std::collections::BTreeSet;

use super::document::{Document, Key, Values};
pub use super::harmless::IsSafeRepository;
use super::harmless::{is_harmless, is_initial, is_url};
use crate::filter;
use crate::limits::CHANGED_KEYS;

/// What the two files had in common after the last merge.
#[derive(Debug, Clone)]
pub struct Base {
    host: Values,
    /// The URLs that this sandbox gave the host, and so may change again.
    own_urls: BTreeSet<Key>,
    /// The remotes of the branches that had an upstream at the start.
    upstreams: BTreeSet<Key>,
}

pub struct Merged {
    /// The new content of each file that changes.
    pub host: Option<Vec<u8>>,
    pub copy: Option<Vec<u8>>,
    /// The base of the next merge, once both are written.
    pub base: Base,
    /// The keys that differ in the copy and stay there.
    pub held: BTreeSet<String>,
    /// The keys that go to the host.
    pub written: BTreeSet<String>,
}

/// Which file could not be merged, and why. The reason quotes nothing from it.
#[derive(Debug)]
pub enum Unusable {
    Host(String),
    Copy(String),
}

impl Base {
    /// For a copy that starts with the host's content.
    pub fn new(host: &[u8]) -> Result<Self, String> {
        let host = Document::parse(host)?.values();
        let upstreams = host.keys().filter(|key| key.section == "branch" && key.name == "remote").cloned().collect();
        Ok(Self { host, own_urls: BTreeSet::new(), upstreams })
    }

    /// The values of `section.name`, in any subsection.
    pub fn values<'a>(&'a self, section: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
        let found = self.host.iter().filter(move |(key, _)| key.section == section && key.name == name);
        found.flat_map(|(_, values)| values.iter().filter_map(Option::as_deref))
    }

    /// The keys that are not harmless, but for those that any new repository has.
    pub fn unusual_keys(&self) -> BTreeSet<String> {
        let is_usual = |key: &Key| is_initial(key) || is_harmless(key, of(&self.host, key), &self.host, &|_| true);
        self.host.keys().filter(|key| !is_usual(key)).map(label).collect()
    }

    /// The keys that differ in `later`, in a way that no sandbox's copy may change them.
    pub fn harmful_changes(&self, later: &Self, is_safe: IsSafeRepository<'_>) -> BTreeSet<String> {
        let is_harmful = |key: &&Key| {
            !is_harmless(key, of(&later.host, key), &later.host, is_safe)
                || (is_url(key) && self.host.contains_key(key))
        };
        differing(&self.host, &later.host).iter().filter(is_harmful).map(label).collect()
    }

    /// Where both have changed a key, the host wins.
    pub fn merge(&self, host: &[u8], copy: &[u8], is_safe: IsSafeRepository<'_>) -> Result<Merged, Unusable> {
        let mut host = Document::parse(host).map_err(Unusable::Host)?;
        let mut copy = Document::parse(copy).map_err(Unusable::Copy)?;
        let (mut on_host, in_copy, mut own_urls) = (host.values(), copy.values(), self.own_urls.clone());
        let (mut held, mut written) = (BTreeSet::new(), BTreeSet::new());
        let mut is_copy_changed = false;

        let from_host = differing(&self.host, &on_host);
        for key in &from_host {
            let values = of(&on_host, key);
            if values != of(&in_copy, key) {
                copy.set(key, values);
                is_copy_changed = true;
            }
            own_urls.remove(key);
        }

        let mut from_copy =
            Vec::from_iter(differing(&on_host, &in_copy).into_iter().filter(|key| !from_host.contains(key)));
        if from_copy.len() > CHANGED_KEYS {
            return Err(Unusable::Copy(format!("has more than {CHANGED_KEYS} changed keys")));
        }
        // A remote goes with its URL, and a branch's upstream with its remote, so those are decided first.
        from_copy.sort_by_key(|key| (!is_url(key), key.name != "remote"));
        for key in from_copy {
            let values = of(&in_copy, &key);
            let is_hosts_url = is_url(&key) && on_host.contains_key(&key) && !own_urls.contains(&key);
            let follows_held = ["url", "remote"].iter().any(|first| held.contains(&key.sibling(first)));
            let is_own = |remote: &Option<String>| {
                own_urls.iter().any(|url| url.section == "remote" && url.subsection == *remote)
            };
            let is_diverted = key.name == "remote" && self.upstreams.contains(&key) && values.iter().any(is_own);
            if is_hosts_url || is_diverted || follows_held || !is_harmless(&key, values, &on_host, is_safe) {
                held.insert(key);
                continue;
            }
            host.set(&key, values);
            written.insert(label(&key));
            own_urls.extend(is_url(&key).then(|| key.clone()));
            if values.is_empty() {
                on_host.remove(&key)
            } else {
                on_host.insert(key, values.to_vec())
            };
        }
        Ok(Merged {
            host: (!written.is_empty()).then(|| host.write()).transpose().map_err(Unusable::Host)?,
            copy: is_copy_changed.then(|| copy.write()).transpose().map_err(Unusable::Copy)?,
            base: Self { host: on_host, own_urls, upstreams: self.upstreams.clone() },
            held: held.iter().map(label).collect(),
            written,
        })
    }
}

fn of<'a>(values: &'a Values, key: &Key) -> &'a [Option<String>] {
    values.get(key).map_or(&[], Vec::as_slice)
}

fn differing(one: &Values, other: &Values) -> BTreeSet<Key> {
    one.keys().chain(other.keys()).filter(|key| one.get(key) != other.get(key)).cloned().collect()
}

fn label(key: &Key) -> String {
    filter::label(&key.parts())
}
