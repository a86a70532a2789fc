//! Changes the host's workspace so that, whenever we are killed, the next start can finish or undo it.
//!
//! 1. `Staging`: new files are written to a private directory in the workspace. Only here is much space needed.
//! 2. `Placing`: old files are moved into that directory, and new ones out of it. Undone if interrupted.
//! 3. `Placed`: the rebuilt upper directory takes over and the old files go. Finished if interrupted.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, Mode, RenameFlags};
use rustix::io::Errno;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::baseline::{self, Baseline, Seen};
use crate::entry::{Entry, Trees};
use crate::layer::{JOURNAL, Layer};
use crate::limits::DELETE_AT_ONCE;
use crate::path::RelPath;
use crate::tree::{self, Access, Node, Tree};
use crate::{disk, garbage, json_file, rebuild};

/// With more files than this, one sync of the filesystem is cheaper than one of each.
const SYNC_EACH_LIMIT: usize = 64;

#[derive(Serialize, Deserialize)]
struct Journal {
    phase: Phase,
    /// The private directory's name. It holds `new-N` and `old-N` for step N.
    #[serde(rename = "stage")]
    staging_dir: Option<String>,
    /// Sorted by path.
    steps: Vec<Step>,
    rest: Rest,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    Staging,
    Placing,
    Placed,
}

/// What is left in the sandbox afterwards.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rest {
    Nothing,
    Changes,
}

/// What the host has at a path, before and after.
#[derive(Serialize, Deserialize)]
struct Step {
    path: RelPath,
    old: Option<Node>,
    new: Option<Node>,
}

/// Writes entries to the host, all or none, and then puts the rebuilt upper directory in place.
pub fn apply(layer: &Layer, workspace: BorrowedFd<'_>, entries: &[&Entry], trees: Trees, rest: Rest) -> Result<()> {
    let unique = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    let staging_dir = format!(".sandboxd-apply-{}-{unique:x}", layer.metadata().id);
    let mut journal =
        Journal { phase: Phase::Staging, staging_dir: Some(staging_dir.clone()), steps: Vec::new(), rest };
    let attempt = || -> Result<()> {
        json_file::save(&layer.directory, JOURNAL, &journal)?;
        let host = Host::create(workspace, &staging_dir).step("make a staging directory in the workspace");
        let mut host = host.map_err(disk::blame_workspace)?;
        journal.steps = host.stage_files(entries, trees).map_err(disk::blame_workspace)?;
        journal.phase = Phase::Placing;
        json_file::save(&layer.directory, JOURNAL, &journal)?;
        host.place(&journal.steps).map_err(disk::blame_workspace)?;
        journal.phase = Phase::Placed;
        // The baseline then starts afresh, so nothing reads the steps again.
        if rest == Rest::Nothing {
            journal.steps.clear();
        }
        json_file::save(&layer.directory, JOURNAL, &journal)?;
        if entries.len() > DELETE_AT_ONCE && rebuild::swap_upper(layer).is_ok() {
            rebuild::remove_previous_later(layer);
            // If this fails, `recover` deletes them.
            let _ = host.remove_old_later(layer, entries, &staging_dir);
        }
        Ok(())
    };
    let attempt = { attempt }();
    match (attempt, recover(layer, workspace)) {
        (Ok(()), Ok(_)) | (Err(_), Ok(Recovery::Finished)) => Ok(()),
        (Ok(()), Err(error)) => Err(error.advise("the changes were applied, and the next call tidies up")),
        (Err(error), Ok(_)) => Err(error.advise("nothing was applied")),
        (Err(error), Err(undo)) => Err(error.advise(format!("the next call goes on undoing the apply ({undo})"))),
    }
}

/// Puts the rebuilt upper directory in place, and accepts what the host has at the entries' paths.
pub fn discard(layer: &Layer, workspace: BorrowedFd<'_>, entries: &[&Entry]) -> Result<()> {
    let steps = entries.iter().map(|entry| Step { path: entry.path.clone(), old: entry.old, new: entry.old }).collect();
    json_file::save(
        &layer.directory,
        JOURNAL,
        &Journal { phase: Phase::Placed, staging_dir: None, steps, rest: Rest::Changes },
    )?;
    recover(layer, workspace).map(drop)
}

/// What became of an interrupted apply or discard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recovery {
    NotNeeded,
    Finished,
    /// The host is as it was before, and the changes are still in the sandbox.
    Undone,
}

/// Finishes or undoes the journalled apply or discard, if there is one. It may be interrupted and run again.
pub fn recover(layer: &Layer, workspace: BorrowedFd<'_>) -> Result<Recovery> {
    if !tree::exists(&layer.directory, JOURNAL).step("look for an interrupted apply")? {
        rebuild::remove_unused_uppers(layer)?;
        return Ok(Recovery::NotNeeded);
    }
    let journal: Journal = json_file::load(&layer.directory, JOURNAL)?;
    if journal.phase == Phase::Placed {
        rebuild::swap_upper(layer).step("replace the sandbox's changes")?;
        // On a full disk, this makes the room for the baseline.
        rebuild::remove_unused_uppers(layer)?;
    }
    if let Some(staging_dir) = &journal.staging_dir {
        if journal.phase == Phase::Placing && tree::exists(workspace, staging_dir).step("open the workspace")? {
            Host::open(workspace, staging_dir).step("open the staging directory")?.undo(&journal.steps)?;
        }
        let remove =
            || tree::remove_all(Tree::open(workspace, ".", Access::Write)?.parent(&RelPath::default())?, staging_dir);
        remove().step_with(|| format!("remove {staging_dir} from the workspace"))?;
    }
    match journal.phase {
        Phase::Placed if journal.rest == Rest::Nothing => Baseline::now(&layer.directory)?.save(layer)?,
        Phase::Placed | Phase::Placing => record(layer, workspace, &journal)?,
        Phase::Staging => {}
    }
    let close = fs::unlinkat(&layer.directory, JOURNAL, AtFlags::empty()).and_then(|()| fs::fsync(&layer.directory));
    close.step("close the journal")?;
    rebuild::remove_unused_uppers(layer)?;
    Ok(if journal.phase == Phase::Placed { Recovery::Finished } else { Recovery::Undone })
}

/// Records the apply's own writes in the baseline, so that they are not later taken for changes by the host.
fn record(layer: &Layer, workspace: BorrowedFd<'_>, journal: &Journal) -> Result<()> {
    let mut baseline = Baseline::load(layer)?;
    let mut host = Tree::open(workspace, ".", Access::Read).step("open the workspace")?;
    let mut lstat = |path: &RelPath| host.node(path).step_with(|| format!("look at {path}"));
    let placed = journal.phase == Phase::Placed;
    for step in &journal.steps {
        let now = lstat(&step.path)?;
        if !is_as_expected(now, if placed { step.new } else { step.old }) {
            baseline.seen.insert(step.path.clone(), Seen::Conflict);
        } else if placed || baseline.seen.get(&step.path) != Some(&Seen::Conflict) && !step.is_in_conflict(&baseline) {
            baseline.seen.insert(step.path.clone(), Seen::of(now));
        }
    }
    for parent in parents(&journal.steps) {
        let now = lstat(&parent)?;
        let agrees = |seen: &Seen| matches!(seen, Seen::Present(then) if is_as_expected(now, Some(*then)));
        if baseline.seen.get(&parent).is_none_or(agrees) {
            baseline.seen.insert(parent, Seen::of(now));
        }
    }
    baseline::next_file_time(&layer.directory).step("read the file-time clock")?;
    baseline.save(layer)
}

impl Step {
    /// Whether this step was only taken because the caller chose to overwrite.
    fn is_in_conflict(&self, baseline: &Baseline) -> bool {
        baseline.seen.get(&self.path).is_some_and(|seen| match seen {
            Seen::Present(then) => !is_as_expected(self.old, Some(*then)),
            _ => self.old.is_some(),
        })
    }

    fn old_directory(&self) -> Option<Node> {
        self.old.filter(Node::is_dir)
    }

    fn new_directory(&self) -> Option<Node> {
        self.new.filter(Node::is_dir)
    }
}

/// Directories are made in place, so their inodes are not known beforehand.
fn is_as_expected(now: Option<Node>, expected: Option<Node>) -> bool {
    match (now, expected) {
        (Some(now), Some(expected)) if expected.is_dir() => now.is_dir() && now.mode == expected.mode,
        (Some(now), Some(expected)) => now.is_still(&expected),
        (now, expected) => now == expected,
    }
}

/// The directories that the steps write in. The staging directory is in the top one.
fn parents(steps: &[Step]) -> BTreeSet<RelPath> {
    steps.iter().map(|step| step.path.parent()).chain([RelPath::default()]).collect()
}

/// The workspace, open for writing.
struct Host {
    tree: Tree,
    staging_dir: std::os::fd::OwnedFd,
}

impl Host {
    fn create(workspace: BorrowedFd<'_>, staging_dir: &str) -> io::Result<Self> {
        let mut tree = Tree::open(workspace, ".", Access::Write)?;
        let top = tree.parent(&RelPath::default())?;
        fs::mkdirat(top, staging_dir, Mode::RWXU)?;
        drop(tree);
        Self::open(workspace, staging_dir)
    }

    fn open(workspace: BorrowedFd<'_>, staging_dir: &str) -> io::Result<Self> {
        let staging_dir = tree::open_directory(workspace, staging_dir)?;
        // Whoever can write in the workspace could have put another directory in its place.
        if fs::fstat(&staging_dir)?.st_uid != rustix::process::geteuid().as_raw() {
            return Err(Errno::PERM.into());
        }
        Ok(Self { tree: Tree::open(workspace, ".", Access::Write)?, staging_dir })
    }

    fn stage_files(&mut self, entries: &[&Entry], mut trees: Trees) -> Result<Vec<Step>> {
        let top = self.tree.node(&RelPath::default()).step("look at the workspace")?.unwrap_or_default();
        let mut steps = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let stage_one = |new: Node| -> io::Result<Node> {
                let keeps_owner = entry.source.is_some() || entry.made.is_some();
                let owner = if keeps_owner { new.owner } else { entry.old.unwrap_or(top).owner };
                let (name, (tree, path)) = (format!("new-{index}"), trees.of(entry));
                if new.is_dir() {
                    return Ok(Node { owner, ..new });
                } else if new.kind == FileType::Symlink {
                    fs::symlinkat(tree.target(path)?, &self.staging_dir, &name)?;
                    tree::set_owner(self.staging_dir.as_fd(), name.as_bytes(), owner)?;
                } else {
                    let file = tree::create(&self.staging_dir, &name)?;
                    match &entry.made {
                        Some(content) => (&file).write_all(content)?,
                        None => tree::copy(&tree.file(path)?, &file)?,
                    }
                    tree::set_owner(self.staging_dir.as_fd(), name.as_bytes(), owner)?;
                    fs::fchmod(&file, Mode::from_raw_mode(new.mode))?;
                    if entries.len() <= SYNC_EACH_LIMIT {
                        file.sync_all()?;
                    }
                }
                Ok(self.staged(&name)?.ok_or(Errno::NOENT)?)
            };
            let new = entry.applied().map(stage_one).transpose().step_with(|| format!("copy {}", entry.path))?;
            steps.push(Step { path: entry.path.clone(), old: entry.old, new });
        }
        self.sync(&steps, [RelPath::default()].into())?;
        Ok(steps)
    }

    fn place(&mut self, steps: &[Step]) -> Result<()> {
        let failed = |step: &Step, cause: io::Error| match Errno::from_io_error(&cause) {
            Some(Errno::STALE | Errno::EXIST | Errno::NOTEMPTY) => {
                Error::conflict(format!("the host changed {} during the apply", step.path))
            }
            _ => Error::io(format!("write {}", step.path), cause),
        };
        for (index, step) in steps.iter().enumerate().rev() {
            self.take_old(index, step).map_err(|cause| failed(step, cause))?;
        }
        for (index, step) in steps.iter().enumerate() {
            self.put_new(index, step).map_err(|cause| failed(step, cause))?;
        }
        for step in steps.iter().rev() {
            if let Some(new) = step.new_directory() {
                self.tree
                    .set_directory_mode(&step.path, new.mode, Some(new.owner.0))
                    .map_err(|cause| failed(step, cause))?;
            }
        }
        self.sync(steps, parents(steps))
    }

    fn take_old(&mut self, index: usize, step: &Step) -> io::Result<()> {
        let Some(old) = step.old else { return Ok(()) };
        if !self.tree.node(&step.path)?.is_some_and(|now| now.is_still(&old)) {
            return Err(Errno::STALE.into());
        }
        let (parent, name, kept) = (self.tree.parent(&step.path)?, step.path.name(), format!("old-{index}"));
        match step.new {
            Some(new) if old.is_dir() && new.is_dir() => {}
            _ if old.is_dir() => fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?,
            // The old file is kept as a hard link where that is possible, so that a reader never finds its name
            // missing.
            Some(new)
                if !new.is_dir() && fs::linkat(parent, name, &self.staging_dir, &kept, AtFlags::empty()).is_ok() => {}
            _ => fs::renameat(parent, name, &self.staging_dir, &kept)?,
        }
        Ok(())
    }

    fn put_new(&mut self, index: usize, step: &Step) -> io::Result<()> {
        let Some(new) = step.new else { return Ok(()) };
        if new.is_dir() {
            return if step.old_directory().is_some() { Ok(()) } else { self.make_directory(&step.path, &new) };
        }
        let staged = format!("new-{index}");
        match (self.tree.node(&step.path)?, step.old) {
            (None, _) => move_in(self.staging_dir.as_fd(), &staged, self.tree.parent(&step.path)?, step.path.name()),
            (Some(now), Some(old)) if now.is_still(&old) => {
                Ok(fs::renameat(&self.staging_dir, staged, self.tree.parent(&step.path)?, step.path.name())?)
            }
            _ => Err(Errno::STALE.into()),
        }
    }

    /// Hands the staging directory, with the old files in it, to [`garbage::hand_over`].
    fn remove_old_later(&mut self, layer: &Layer, entries: &[&Entry], staging_dir: &str) -> io::Result<()> {
        // Removing one name of a file sets the change time of its others, which later would look like the host's doing.
        for (index, entry) in entries.iter().enumerate() {
            if entry.old.is_some_and(|old| !old.is_dir() && old.links > 1) {
                fs::unlinkat(&self.staging_dir, format!("old-{index}"), AtFlags::empty())?;
            }
        }
        let (ours, top) = (fs::fstat(&self.staging_dir)?.st_ino, self.tree.parent(&RelPath::default())?);
        if Node::at(top, staging_dir.as_bytes())?.is_some_and(|found| found.inode == ours) {
            garbage::hand_over(layer, top, staging_dir);
        }
        Ok(())
    }

    /// Whatever someone has edited or added since we were interrupted is left alone.
    fn undo(&mut self, steps: &[Step]) -> Result<()> {
        for (index, step) in steps.iter().enumerate().rev() {
            self.take_back_new(index, step).step_with(|| format!("take back {}", step.path))?;
        }
        for (index, step) in steps.iter().enumerate() {
            self.put_back_old(index, step).step_with(|| format!("put back {}", step.path))?;
        }
        for step in steps.iter().rev() {
            let Some(old) = step.old_directory() else { continue };
            let mut restore = || match self.tree.node(&step.path)? {
                Some(now) if now.is_dir() => self.tree.set_directory_mode(&step.path, old.mode, Some(old.owner.0)),
                _ => Ok(()),
            };
            restore().step_with(|| format!("put back {}", step.path))?;
        }
        self.sync(steps, parents(steps))
    }

    fn take_back_new(&mut self, index: usize, step: &Step) -> io::Result<()> {
        let (Some(new), Some(now)) = (step.new, self.tree.node(&step.path)?) else { return Ok(()) };
        if new.is_dir() && now.is_dir() && step.old_directory().is_none() {
            match fs::unlinkat(self.tree.parent(&step.path)?, step.path.name(), AtFlags::REMOVEDIR) {
                Ok(()) | Err(Errno::NOTEMPTY | Errno::EXIST) => {}
                Err(errno) => return Err(errno.into()),
            }
        } else if !new.is_dir() && now.is_still(&new) {
            let needs_no_old = step.old.is_none_or(|old| old.is_dir());
            if needs_no_old || self.staged(&format!("old-{index}"))?.is_some() {
                fs::unlinkat(self.tree.parent(&step.path)?, step.path.name(), AtFlags::empty())?;
            }
        }
        Ok(())
    }

    fn put_back_old(&mut self, index: usize, step: &Step) -> io::Result<()> {
        let (Some(old), None) = (step.old, self.tree.node(&step.path)?) else { return Ok(()) };
        let kept = format!("old-{index}");
        if self.tree.find(&step.path.parent())?.is_none() {
            Ok(())
        } else if old.is_dir() {
            self.make_directory(&step.path, &old)
        } else if self.staged(&kept)?.is_some_and(|file| file.inode == old.inode) {
            move_in(self.staging_dir.as_fd(), &kept, self.tree.parent(&step.path)?, step.path.name())
        } else {
            Ok(())
        }
    }

    fn make_directory(&mut self, path: &RelPath, node: &Node) -> io::Result<()> {
        let parent = self.tree.parent(path)?;
        fs::mkdirat(parent, path.name(), Mode::RWXU)?;
        give_new_directory(parent, path.name(), node.owner)
    }

    fn staged(&self, name: &str) -> io::Result<Option<Node>> {
        Node::at(self.staging_dir.as_fd(), name.as_bytes())
    }

    fn sync(&mut self, steps: &[Step], directories: BTreeSet<RelPath>) -> Result<()> {
        let mut sync = || -> io::Result<()> {
            if steps.len() > SYNC_EACH_LIMIT {
                return Ok(fs::syncfs(&self.staging_dir)?);
            }
            for path in &directories {
                if let Some(directory) = self.tree.find(path)? {
                    fs::fsync(tree::open_directory(directory, ".")?)?;
                }
            }
            Ok(fs::fsync(&self.staging_dir)?)
        };
        sync().step("sync the workspace")
    }
}

/// Renames onto a name that was just seen to be free. Some filesystems, NFS among them, lack `RENAME_NOREPLACE`.
fn move_in(staging_dir: BorrowedFd<'_>, staged: &str, parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
    match fs::renameat_with(staging_dir, staged, parent, name, RenameFlags::NOREPLACE) {
        Err(Errno::INVAL) => Ok(fs::renameat(staging_dir, staged, parent, name)?),
        moved => Ok(moved?),
    }
}

/// Sets the owner of a directory that we just made, if it is still empty. Whoever can write in `parent` could have
/// swapped in another, which root must not `chown`.
fn give_new_directory(parent: BorrowedFd<'_>, name: &[u8], owner: (u32, u32)) -> io::Result<()> {
    let made = tree::open_directory(parent, name)?;
    if !tree::names(&made, 1)?.is_empty() {
        return Err(Errno::STALE.into());
    }
    tree::set_owner(made.as_fd(), b".", owner)
}

#[cfg(test)]
mod tests {
    use std::fs::{File, create_dir, metadata, write};
    use std::os::unix::fs::{MetadataExt, chown};

    use super::*;

    const USER: u32 = 61001;
    const OTHER: u32 = 61002;

    #[test]
    fn root_does_nothing_to_a_directory_that_was_swapped_in() {
        let top = tempfile::tempdir().unwrap();
        let (ours, theirs) = (top.path().join("ours"), top.path().join("theirs"));
        [&ours, &theirs].into_iter().for_each(|dir| create_dir(dir).unwrap());
        write(theirs.join("private"), "").unwrap();
        chown(&theirs, Some(OTHER), None).expect("this test needs root; run `cargo xtask test`");
        let state = |dir| metadata(dir).map(|found| (found.uid(), found.mode() & 0o777)).unwrap();
        let (workspace, before) = (File::open(top.path()).unwrap(), state(&theirs));

        let try_all = |name: &str| {
            let path = RelPath::default().join(name.as_bytes());
            let mut tree = Tree::open(&workspace, ".", Access::Write).unwrap();
            [
                Host::open(workspace.as_fd(), name).map(drop),
                give_new_directory(workspace.as_fd(), name.as_bytes(), (USER, USER)),
                tree.set_directory_mode(&path, 0o777, Some(USER)),
            ]
            .map(|result| result.err().and_then(|cause| Errno::from_io_error(&cause)))
        };
        assert_eq!(try_all("theirs"), [Errno::PERM, Errno::STALE, Errno::STALE].map(Some));
        assert_eq!(try_all("ours"), [None; 3]);
        assert_eq!((state(&theirs), state(&ours)), (before, (USER, 0o777)));
    }
}
