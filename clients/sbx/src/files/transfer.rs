//! What the two directions of `sbx cp` share: the totals, the checks, and paths as bytes.
//!
//! Each file, and each directory that is new, is built under a temporary name and renamed into place. So nobody sees
//! half of one, and a copy into a directory beneath its own source ends: the walk skips that name.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::text;
use serde::Serialize;

use super::remote::Remote;
use crate::output;

/// Directories in one path. The walk holds a descriptor and a page of names for each.
const MAX_DEPTH: usize = 128;

/// One copy in progress.
pub struct Transfer {
    pub remote: Remote,
    /// The name under which things are built.
    pub temp_name: Vec<u8>,
    pub totals: Totals,
}

#[derive(Default, Serialize)]
pub struct Totals {
    pub files: u64,
    pub directories: u64,
    pub links: u64,
    pub bytes: u64,
    /// FIFOs, sockets and devices.
    pub skipped: u64,
}

impl Transfer {
    pub fn new(remote: Remote) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        Self { remote, temp_name: format!(".sbx-cp-{}-{now:x}", std::process::id()).into(), totals: Totals::default() }
    }

    /// Whether to copy this, `depth` directories beneath the source. It is counted either way.
    pub fn admit(&mut self, path: &[u8], kind: FileType, depth: usize) -> Result<bool> {
        ensure!(depth <= MAX_DEPTH, "{} is more than {MAX_DEPTH} directories deep; pack it with tar", shown(path));
        match kind {
            FileType::File => self.totals.files += 1,
            FileType::Directory => self.totals.directories += 1,
            FileType::Symlink => self.totals.links += 1,
            _ if depth == 0 => bail!("{} is a {kind}; only files, directories and links are copied", shown(path)),
            _ => {
                output::note(format!("skipped {}: it is a {kind}", shown(path)));
                self.totals.skipped += 1;
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Refuses to put a directory in the place of anything else, or the other way round.
pub fn check_replacement(path: &[u8], old: FileType, new: FileType) -> Result<()> {
    let fits = match new {
        FileType::Directory => old == new,
        _ => matches!(old, FileType::File | FileType::Symlink),
    };
    ensure!(fits, "{} is a {old}, which a {new} does not replace; remove it, or copy elsewhere", shown(path));
    Ok(())
}

/// A path's directory and last name. There is no name in `/`, or in a path that ends with `.` or `..`.
pub fn split(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let path = &path[..=path.iter().rposition(|byte| *byte != b'/')?];
    let (directory, name) = match path.iter().rposition(|byte| *byte == b'/') {
        Some(slash) => path.split_at(slash + 1),
        None => (&b"."[..], path),
    };
    is_name(name).then_some((directory, name))
}

/// Whether this names an entry of a directory, and so can lead nowhere else.
pub fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

pub fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    match directory {
        b"." => name.into(),
        [.., b'/'] => [directory, name].concat(),
        _ => [directory, name].join(&b'/'),
    }
}

pub fn shown(path: &[u8]) -> String {
    text::shorten(&text::escape(path), 300).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_entry_of_a_directory_is_a_name() {
        for name in ["", ".", "..", "../x", "/etc", "a/b", "a\0"] {
            assert!(!is_name(name.as_bytes()), "{name}");
        }
        assert_eq!(split(b"/a//"), Some((&b"/"[..], &b"a"[..])));
        assert_eq!(split(b"..."), Some((&b"."[..], &b"..."[..])));
        assert_eq!([&b"/"[..], b"a/.", b"a/../"].map(split), [None; 3]);
    }
}
