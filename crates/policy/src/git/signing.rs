//! Notices commits in a repository whose user signs them, since git in the sandbox has no key.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use sandbox_core::plan::UPPER;

use crate::inputs::{self, Interest};
use crate::paths;

/// How much of what was added to the log is read. The first commit is enough.
const EXAMINED_BYTES: usize = 64 << 10;

/// How the entries start that git writes for a new commit.
const COMMITS: [&str; 5] = ["commit", "cherry-pick:", "revert:", "am:", "rebase (pick)"];

/// The reflog of the workspace's `HEAD`.
#[derive(Debug, Clone)]
pub struct CommitLog {
    path: PathBuf,
    /// For a copy-on-write workspace: its layers, and the log's path in them.
    in_copy: Option<(Arc<OwnedFd>, PathBuf)>,
    seen: u64,
}

impl CommitLog {
    /// Takes all that is in the log now as old. This blocks.
    pub(crate) fn new(git_dir: &Path) -> Self {
        let path = git_dir.join("logs/HEAD");
        inputs::note(&path, Interest::Content);
        Self { path, in_copy: None, seen: 0 }.at_its_end()
    }

    /// The same for the log in a copy, whose changes are in `layers`. This blocks.
    pub fn in_copy(mut self, workspace: &Path, layers: Arc<OwnedFd>) -> Self {
        self.in_copy = self.path.strip_prefix(workspace).ok().map(|below| (layers, Path::new(UPPER).join(below)));
        self.at_its_end()
    }

    fn at_its_end(mut self) -> Self {
        self.seen = self.open().and_then(|file| file.metadata().ok()).map_or(0, |found| found.len());
        self
    }

    /// A warning, if there has been a commit since the last call. This blocks.
    pub fn check(&mut self) -> Option<String> {
        let (file, mut added) = (self.open()?, vec![0; EXAMINED_BYTES]);
        let length = file.read_at(&mut added, self.seen).ok()?;
        self.seen = file.metadata().ok()?.len();
        let added = String::from_utf8_lossy(&added[..length]);
        let is_commit = |what: &str| COMMITS.iter().any(|start| what.starts_with(start)) || what.contains("Merge made");
        let (entry, what) = added.lines().filter_map(|line| line.split_once('\t')).find(|(_, what)| is_commit(what))?;
        let before = entry.get(..12).filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        let base = match before {
            "000000000000" => "--root".to_owned(),
            _ if what.starts_with("commit (amend)") => format!("{before}~"),
            _ => before.to_owned(),
        };
        Some(format!(
            "commits made in the sandbox are not signed, as your key stays outside; \
            `git rebase --force-rebase --gpg-sign {base}` on the host signs them"
        ))
    }

    fn open(&self) -> Option<File> {
        let changed = self
            .in_copy
            .as_ref()
            .and_then(|(layers, path)| paths::open_beneath(layers.as_fd(), path, OFlags::PATH).ok());
        paths::reopen_to_read(changed.or_else(|| paths::open_without_links(&self.path, OFlags::PATH).ok())?).ok()
    }
}
