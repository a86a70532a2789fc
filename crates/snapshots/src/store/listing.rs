//! The names of snapshots: checking a new one, finding one, and listing them all.

use std::fs::File;
use std::path::Path;

use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};

use super::files::{RECORDS, file_names, new_key};
use crate::{Record, limits};

const ID_DIGITS: usize = 12;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name {
    pub id: String,
    pub name: Option<String>,
}

pub struct Listed {
    pub name: Name,
    pub record: Result<Record>,
}

impl Name {
    pub fn new(name: Option<String>) -> Self {
        Self { id: new_key()[..ID_DIGITS].to_owned(), name }
    }

    /// What a person would type for it.
    pub fn label(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.id)
    }

    /// Says that an error is this snapshot's.
    pub fn blame(&self, error: Error) -> Error {
        Error { message: format!("snapshot {}: {}", self.label(), error.message), ..error }
    }

    pub(super) fn file(&self) -> String {
        self.name.as_ref().map_or_else(|| self.id.clone(), |name| format!("{}.{name}", self.id))
    }

    fn of_file(file: &str) -> Option<Self> {
        let (id, name) = file.split_once('.').map_or((file, None), |(id, name)| (id, Some(name.to_owned())));
        is_id(id).then(|| Self { id: id.to_owned(), name })
    }
}

pub fn check_name(name: &str) -> Result<()> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_plain || name.len() > limits::NAME_BYTES {
        return Err(Error::invalid(format!(
            "`{}` cannot name a snapshot; use at most {} letters, digits, `-`, `_` and `.`, starting with a letter or digit",
            text::shorten(name, 64),
            limits::NAME_BYTES
        )));
    }
    Ok(())
}

/// All snapshots, or the one with this id or name. The oldest comes first.
pub fn list(state: &Path, word: Option<&str>) -> Result<Vec<Listed>> {
    let names = word.map_or_else(|| names(state), |word| Ok(vec![find(state, word)?]))?;
    let is_there = |listed: &Listed| !listed.record.as_ref().is_err_and(|error| error.is_errno("ENOENT"));
    let mut listed = Vec::from_iter(names.into_iter().map(|name| read(state, name)).filter(is_there));
    listed.sort_by_key(|listed| listed.record.as_ref().map_or(0, |record| record.created_us));
    Ok(listed)
}

pub(super) fn read(state: &Path, name: Name) -> Listed {
    let record = File::open(state.join(RECORDS).join(name.file())).step("open its record").and_then(Record::read);
    Listed { name, record }
}

pub(super) fn names(state: &Path) -> Result<Vec<Name>> {
    let files = file_names(&state.join(RECORDS)).step("list the snapshots")?;
    Ok(files.iter().filter_map(|file| Name::of_file(file)).collect())
}

/// An id wins over a name.
pub(super) fn find(state: &Path, word: &str) -> Result<Name> {
    let all = names(state)?;
    let found = all.iter().find(|it| it.id == word).or_else(|| all.iter().find(|it| it.label() == word));
    found.cloned().ok_or_else(|| {
        let advice = text::nearest(word, all.iter().filter_map(|it| it.name.as_deref()))
            .map_or_else(|| "`sbx snapshots` lists them".to_owned(), |near| format!("did you mean `{near}`?"));
        Error::not_found(format!("no snapshot has the id or name `{}`; {advice}", text::shorten(word, 64)))
    })
}

pub(super) fn removed() -> Error {
    Error::not_found("it has just been removed")
}

fn is_id(word: &str) -> bool {
    word.len() == ID_DIGITS && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}
