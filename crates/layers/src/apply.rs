//! Applies a layer's changes: refuses conflicts and sensitive changes that the caller has not allowed, and hands the
//! rest to the journal.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::os::fd::BorrowedFd;
use std::sync::LazyLock;

use sandboxd_protocol::changes::{Applied, ApplyChanges};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};

use crate::entry::{Entry, count};
use crate::git::rescue::{self, Rescue};
use crate::journal::{self, Recovery, Rest};
use crate::limits::{MAX_DIFF_FILE_BYTES, MAX_NOTES};
use crate::path::Selection;
use crate::plan::Plan;
use crate::scan::Scan;
use crate::tree::Node;
use crate::view::View;
use crate::{Layer, Workspace, rebuild};

#[derive(Debug, PartialEq, Eq)]
pub struct Sensitive {
    /// The paths of the sensitive changes, at most [`MAX_NOTES`].
    pub paths: Vec<String>,
    /// A hash of the name, mode and content of every sensitive change. Its key is random, so it can be compared only
    /// within this process.
    pub digest: u64,
}

impl Layer {
    /// Finishes or undoes an apply or discard that was interrupted. Call it at start, before mounting; every call
    /// that takes a [`Workspace`] also begins with it.
    pub fn recover(&self, workspace: BorrowedFd<'_>) -> Result<Recovery> {
        let _guard = self.lock();
        self.finish_interrupted(workspace)
    }

    /// The overlay must be unmounted.
    pub fn apply(&self, workspace: Workspace<'_>, request: &ApplyChanges) -> Result<Applied> {
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let _guard = self.lock();
        let scan = self.scan(workspace)?;
        scan.check_named(&selection)?;
        let Scan { entries, repositories, mut trees } = scan;
        let Plan { mut taken, remaining, skipped } = Plan::new(&entries, &repositories, &selection);
        let rescue =
            rescue::plan(self.metadata(), &repositories, View(&taken), View(&Vec::from_iter(&entries)), &mut trees);
        let Rescue { entries: made, rescued, more } = rescue.map_err(|error| error.advise("nothing was applied"))?;
        if let Some(paths) = name_some(&taken, |entry| entry.conflict).filter(|_| request.overwrite != Some(true)) {
            return Err(Error::conflict(format!(
                "the host changed {paths} since the sandbox was made, so nothing was applied; \
                 apply other paths, discard these, or replace the host's with `overwrite`"
            )));
        }
        if let Some(paths) = name_some(&taken, |entry| entry.sensitive).filter(|_| request.force != Some(true)) {
            return Err(Error::denied(format!(
                "nothing was applied, because the host may later execute what is sensitive: {paths}; \
                 read it, then apply with `force`, or discard it"
            )));
        }
        let applied =
            Applied { applied: count(&taken), remaining: count(&remaining), skipped, rescued, more_rescued: more };
        taken.retain(|entry| !made.contains_key(&entry.path));
        taken.extend(made.values());
        taken.sort_by(|one, other| one.path.cmp(&other.path));
        rebuild::build(self, workspace, &mut trees, &remaining, &taken)?;
        let rest = if remaining.is_empty() { Rest::Nothing } else { Rest::Changes };
        journal::apply(self, workspace.directory, &taken, trees, rest)?;
        Ok(applied)
    }

    /// The sensitive changes that an apply would take, however many others there are.
    pub fn sensitive(&self, workspace: Workspace<'_>, request: &ApplyChanges) -> Result<Sensitive> {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let _guard = self.lock();
        let Scan { entries, repositories, mut trees } = self.scan(workspace)?;
        let mut digest = KEY.build_hasher();
        for entry in entries.iter().filter(|entry| entry.sensitive) {
            (entry.path.bytes(), entry.new.map(|new| new.mode)).hash(&mut digest);
            if let Some(new) = entry.applied().filter(|new| !new.is_dir()) {
                // Of a file too large to have been shown, the start will do.
                let (start, (tree, path)) = (Node { size: new.size.min(MAX_DIFF_FILE_BYTES), ..new }, trees.of(entry));
                let content = tree.content(path, &start).step_with(|| format!("read {}", entry.path))?;
                (new.kind == FileType::Symlink, new.size, content).hash(&mut digest);
            }
        }
        let plan = Plan::new(&entries, &repositories, &selection);
        let taken = plan.taken.iter().filter(|entry| entry.sensitive && entry.counts());
        Ok(Sensitive {
            paths: taken.take(MAX_NOTES).map(|entry| entry.path.lossy()).collect(),
            digest: digest.finish(),
        })
    }

    pub(crate) fn scan(&self, workspace: Workspace<'_>) -> Result<Scan> {
        self.finish_interrupted(workspace.directory)?;
        Scan::new(self, workspace)
    }

    pub(crate) fn finish_interrupted(&self, workspace: BorrowedFd<'_>) -> Result<Recovery> {
        let recovery = journal::recover(self, workspace)?;
        rebuild::restore_upper(self, workspace).step("open the sandbox's changes")?;
        Ok(recovery)
    }
}

fn name_some(entries: &[&Entry], wanted: fn(&Entry) -> bool) -> Option<String> {
    const NAMED: usize = 5;
    let (own, implied): (Vec<&Entry>, _) =
        entries.iter().filter(|entry| wanted(entry)).partition(|entry| !entry.implied);
    let found = if own.is_empty() { implied } else { own };
    let names = found.iter().take(NAMED).map(|entry| entry.path.to_string()).collect::<Vec<_>>().join(", ");
    match found.len() {
        0 => None,
        1..=NAMED => Some(names),
        total => Some(format!("{names} and {} more (`sbx diff` marks them all)", total - NAMED)),
    }
}
