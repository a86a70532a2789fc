//! Paths inside the workspace, and the choice of them that a request makes.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use sandboxd_protocol::{Encoding, Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::limits::MAX_SELECTED_PATHS;

/// A path from the workspace, with no `.` or `..` in it. The empty one is the workspace.
///
/// Names are joined by NUL, so that a directory sorts right before all that is beneath it.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RelPath(Vec<u8>);

impl RelPath {
    /// `None` if the path has `..` or NUL in it.
    pub fn parse(path: &[u8]) -> Option<Self> {
        let names: Vec<_> = path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")).collect();
        (!path.contains(&0) && !names.contains(&&b".."[..])).then(|| Self(names.join(&0)))
    }

    pub fn from_cursor(cursor: Option<&String>) -> Result<Self> {
        cursor.map_or_else(|| Ok(Self::default()), |cursor| cursor.clone().try_into())
    }

    pub fn join(&self, name: &[u8]) -> Self {
        Self(if self.is_top() { name.into() } else { [&self.0, name].join(&0) })
    }

    pub fn concat(&self, rest: &Self) -> Self {
        if rest.is_top() { self.clone() } else { self.join(&rest.0) }
    }

    /// This path from `directory`, if it is within that.
    pub fn strip(&self, directory: &Self) -> Option<Self> {
        let rest = self.is_within(directory).then(|| &self.0[directory.len()..])?;
        Some(Self(rest.strip_prefix(&[0]).unwrap_or(rest).into()))
    }

    /// Where `path` leads from this directory, going by its names alone. An absolute one starts at the top.
    pub fn resolve(&self, path: &[u8]) -> Option<Self> {
        let start = if path.starts_with(b"/") { Self::default() } else { self.clone() };
        path.split(|byte| *byte == b'/').try_fold(start, |at, name| match name {
            b".." => Some(at.parent()),
            name => Some(at.concat(&Self::parse(name)?)),
        })
    }

    /// Which of `sorted` are at or beneath this path.
    pub fn range_in<T>(&self, sorted: &[T], path: impl Fn(&T) -> &Self) -> Range<usize> {
        let start = sorted.partition_point(|item| path(item) < self);
        start..start + sorted[start..].partition_point(|item| path(item).is_within(self))
    }

    pub fn is_top(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn names(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|byte| *byte == 0).filter(|name| !name.is_empty())
    }

    pub fn name(&self) -> &[u8] {
        self.names().next_back().unwrap_or_default()
    }

    pub fn parent(&self) -> Self {
        Self(self.0[..self.0.iter().rposition(|byte| *byte == 0).unwrap_or(0)].into())
    }

    /// Each path on the way down, from the first name to the whole.
    pub fn prefixes(&self) -> impl DoubleEndedIterator<Item = Self> {
        (1..=self.0.len())
            .filter(|end| self.0.get(*end).is_none_or(|byte| *byte == 0))
            .map(|end| Self(self.0[..end].into()))
    }

    /// Whether this is `other` or beneath it.
    pub fn is_within(&self, other: &Self) -> bool {
        other.is_top() || self.0.strip_prefix(&other.0[..]).is_some_and(|rest| matches!(rest, [] | [0, ..]))
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.iter().map(|byte| if *byte == 0 { b'/' } else { *byte }).collect()
    }

    pub fn lossy(&self) -> String {
        Encoding::Utf8.encode(&self.bytes())
    }

    /// As [`Self::lossy`], with `.` for the workspace.
    pub fn lossy_or_dot(&self) -> String {
        if self.is_top() { ".".into() } else { self.lossy() }
    }
}

/// Safe for a terminal.
impl fmt::Display for RelPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&if self.is_top() { ".".into() } else { text::escape(self.bytes()) })
    }
}

/// As stored, and as a cursor.
impl From<RelPath> for String {
    fn from(path: RelPath) -> Self {
        Encoding::Base64.encode(&path.bytes())
    }
}

impl TryFrom<String> for RelPath {
    type Error = Error;

    fn try_from(encoded: String) -> Result<Self> {
        let path = Encoding::Base64.decode("cursor", encoded).ok().and_then(|path| Self::parse(&path));
        path.ok_or_else(|| Error::invalid("the cursor is not valid; pass the `next` of an earlier call"))
    }
}

/// The `paths` of a request.
pub struct Selection(BTreeSet<RelPath>);

impl Selection {
    /// Absolute paths must lie in `workspace`. An empty list is refused, lest it be taken for everything.
    pub fn parse(paths: Option<&[String]>, encoding: Option<Encoding>, workspace: &str) -> Result<Self> {
        let Some(paths) = paths else { return Ok(Self([RelPath::default()].into())) };
        if paths.is_empty() || paths.iter().any(String::is_empty) {
            return Err(Error::invalid("paths is empty or has an empty path; leave it out to mean every change"));
        }
        if paths.len() > MAX_SELECTED_PATHS {
            return Err(Error::limit(format!("more than {MAX_SELECTED_PATHS} paths; name their directories instead")));
        }
        let parse = |path: &String| {
            let path = encoding.unwrap_or_default().decode("paths", path.clone())?;
            let inside = match path.strip_prefix(workspace.trim_end_matches('/').as_bytes()) {
                Some(rest @ ([] | [b'/', ..])) => Some(rest),
                _ => Some(&path[..]).filter(|path| !path.starts_with(b"/")),
            };
            inside.and_then(RelPath::parse).ok_or_else(|| {
                let shown = text::escape(&path);
                let shown = text::shorten(&shown, 200);
                Error::invalid(format!("{shown} is not in the workspace; write it from there, without `..`"))
            })
        };
        paths.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    pub fn is_everything(&self) -> bool {
        self.0.contains(&RelPath::default())
    }

    pub fn paths(&self) -> impl Iterator<Item = &RelPath> {
        self.0.iter()
    }

    pub fn contains(&self, path: &RelPath) -> bool {
        self.is_everything() || path.prefixes().any(|prefix| self.0.contains(&prefix))
    }

    /// Whether `path` was chosen by naming `group` or something inside it.
    pub fn reaches_into(&self, group: &RelPath, path: &RelPath) -> bool {
        self.0.iter().any(|named| !named.is_top())
            && path.prefixes().any(|prefix| prefix.is_within(group) && self.0.contains(&prefix))
    }
}
