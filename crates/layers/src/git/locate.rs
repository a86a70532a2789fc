//! Finds the git directory of a work tree, and reads the files in it.
//!
//! A work tree's repository can lie outside the workspace. Only the host's own files may lead there.

use std::io;

use gix_config::file::Metadata;
use rustix::fs::CWD;
use sandboxd_protocol::files::FileType;

use super::gitfile::parse_gitfile;
use super::objects::ObjectFormat;
use crate::entry::Trees;
use crate::limits::{MAX_CONFIG_BYTES, MAX_LINK_FILE_BYTES};
use crate::path::RelPath;
use crate::tree::{Access, Tree};
use crate::view::{self, View};

/// How much of a configuration is parsed, which can take over 100 times its size. Git writes the format at the top.
const PARSED_CONFIG_BYTES: usize = 64 << 10;

/// All of its paths are from the root directory.
pub struct Locator {
    pub workspace: RelPath,
}

impl Locator {
    pub fn new(workspace: &str) -> Self {
        Self { workspace: RelPath::parse(workspace.as_bytes()).unwrap_or_default() }
    }

    /// That of the repository which git finds from the host's workspace. Outside any, git uses SHA-1.
    pub fn object_format(&self, trees: &mut Trees) -> io::Result<ObjectFormat> {
        let Some((_, git)) = self.nearest(trees, &self.workspace)? else { return Ok(ObjectFormat::Sha1) };
        let config = self.common_directory(trees, git)?.join(b"config");
        let config = self.read(trees, View::HOST, &config, &mut { MAX_CONFIG_BYTES })?.unwrap_or_default();
        format_in(&config)
    }

    /// The top and the git directory of the host's nearest work tree at or above `directory`.
    pub fn nearest(&self, trees: &mut Trees, directory: &RelPath) -> io::Result<Option<(RelPath, RelPath)>> {
        for top in directory.prefixes().rev() {
            if let Some(git) = self.git_directory(trees, View::HOST, &top)? {
                return Ok(Some((top, git)));
            }
        }
        Ok(None)
    }

    /// What a git directory of the host's shares with the repository's other worktrees.
    pub fn common_directory(&self, trees: &mut Trees, git: RelPath) -> io::Result<RelPath> {
        match self.read(trees, View::HOST, &git.join(b"commondir"), &mut { MAX_LINK_FILE_BYTES })? {
            Some(common) => Ok(git.resolve(common.trim_ascii_end()).ok_or(io::ErrorKind::InvalidData)?),
            None => Ok(git),
        }
    }

    /// Where the `.git` in `top` is, or leads to.
    pub fn git_directory(&self, trees: &mut Trees, view: View, top: &RelPath) -> io::Result<Option<RelPath>> {
        let git = top.join(b".git");
        let git = match self.kind(trees, view, &git)? {
            None => return Ok(None),
            Some(FileType::Directory) => return Ok(self.kind(trees, view, &git.join(b"HEAD"))?.map(|_| git)),
            Some(_) => self.read(trees, view, &git, &mut { MAX_LINK_FILE_BYTES })?,
        };
        let git = git.and_then(|text| top.resolve(parse_gitfile(&text)?));
        let git = git.ok_or(io::ErrorKind::InvalidData)?;
        let is_sandboxes = top.join(b".git").strip(&self.workspace).is_some_and(|path| view.change(&path).is_some());
        if is_sandboxes && !git.is_within(&self.workspace) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        self.kind(trees, view, &git.join(b"HEAD"))?.ok_or(io::ErrorKind::NotFound)?;
        Ok(Some(git))
    }

    pub fn kind(&self, trees: &mut Trees, view: View, path: &RelPath) -> io::Result<Option<FileType>> {
        let node = match path.strip(&self.workspace) {
            Some(inside) => view.node(trees, &inside)?,
            None => Tree::open(CWD, "/", Access::AsIs)?.node(path)?,
        };
        Ok(node.map(|node| node.kind))
    }

    pub fn read(&self, trees: &mut Trees, view: View, path: &RelPath, budget: &mut u64) -> io::Result<Option<Vec<u8>>> {
        match path.strip(&self.workspace) {
            Some(inside) => view.read(trees, &inside, budget),
            None if self.kind(trees, view, path)? != Some(FileType::File) => Ok(None),
            None => view::read_within(&Tree::open(CWD, "/", Access::AsIs)?.file(path)?, budget).map(Some),
        }
    }
}

fn format_in(config: &[u8]) -> io::Result<ObjectFormat> {
    let whole_lines = |start: &[u8]| start.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    let start = &config[..config.get(..PARSED_CONFIG_BYTES).map_or(config.len(), whole_lines)];
    // Git follows no include for an extension.
    let config = gix_config::File::from_bytes_no_includes(start, Metadata::api(), Default::default());
    let name = config.map_err(|_| io::ErrorKind::InvalidData)?.string("extensions.objectFormat");
    Ok(if name.is_some_and(|name| name == "sha256") { ObjectFormat::Sha256 } else { ObjectFormat::Sha1 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_start_of_a_huge_configuration_is_parsed() {
        let start = "[extensions]\n\tobjectformat = sha256";
        let huge = format!("{start}\n{}[not valid", "[branch \"b\"]\n".repeat(PARSED_CONFIG_BYTES));
        for config in [start, &huge] {
            assert!(matches!(format_in(config.as_bytes()), Ok(ObjectFormat::Sha256)));
        }
    }
}
