//! Writes all that a copy shows beyond the host as one saved layer, of plain files, directories and whiteouts.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, Mode};
use rustix::io::Errno;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;

use crate::base::{self, UPPER};
use crate::entry::{Entry, Trees};
use crate::path::RelPath;
use crate::scan::same_content;
use crate::tree::{self, Access, Node, Time, Tree};
use crate::walk::{Skip, Walk};
use crate::{Layer, Workspace, attributes, disk, owner, rebuild};

impl Layer {
    /// Makes the saved layer `key`. The overlay may be mounted. A file of the upper directory that equals the one in
    /// the saved layer `earlier` is linked to that. Nothing is synced, and after a failure the caller deletes `key`.
    pub fn flatten(&self, workspace: Workspace<'_>, key: &str, earlier: Option<&str>) -> Result<()> {
        let step = "save the sandbox's changes";
        [key].into_iter().chain(earlier).try_for_each(base::check_key).step(step)?;
        let _guard = self.lock();
        self.finish_interrupted(workspace.directory)?;
        let layers = self.saved_layers()?;
        let top = Node::at(self.directory.as_fd(), UPPER.as_bytes()).step(step)?.unwrap_or_default();
        let mut trees = self.trees(workspace.directory, Access::Read)?;
        let mut write = || {
            fs::mkdirat(&layers, key, Mode::RWXU).step(step)?;
            let mut writer = Writer {
                new: Tree::open(&layers, key, Access::AsIs).step(step)?,
                // It only saves room, so it may be gone.
                earlier: earlier.and_then(|earlier| Tree::open(&layers, earlier, Access::AsIs).ok()),
                written: HashMap::new(),
                linked: HashSet::new(),
            };
            writer.fill(&mut trees, workspace)?;
            attributes::set(layers.as_fd(), key.as_bytes(), &top).step(step)
        };
        write().map_err(disk::blame_state)
    }
}

struct Writer {
    new: Tree,
    earlier: Option<Tree>,
    /// Where each file with several names was written first.
    written: HashMap<Identity, RelPath>,
    /// The inodes of saved layers that the new one shares. Two files that are only equal must not become one.
    linked: HashSet<u64>,
}

/// Whether a file is the host's, and its inode, size and time.
type Identity = (bool, u64, u64, Time);

impl Writer {
    fn fill(&mut self, trees: &mut Trees, workspace: Workspace<'_>) -> Result<()> {
        let (mut walk, mut directories) = (Walk::new(trees, workspace.xattrs, Skip::Removed), Vec::new());
        while let Some(mut entries) = walk.next(trees)? {
            for entry in &mut entries {
                let Some(new) = entry.new else { continue };
                let owner =
                    owner::stored(trees, entry, &new, workspace).step_with(|| format!("save {}", entry.path))?;
                entry.new = Some(Node { owner, ..new });
            }
            let saved = entries.iter().filter(|entry| entry.saved.is_some());
            let linkable = rebuild::linkable(trees, saved, workspace)?;
            for entry in &entries {
                self.add(trees, entry, &linkable).step_with(|| format!("save {}", entry.path))?;
            }
            directories.extend(entries.into_iter().filter(Entry::is_dir));
        }
        // Filling a directory changes its time, and its mode may forbid it.
        for entry in directories.iter().rev() {
            self.finish_directory(trees, entry).step_with(|| format!("save {}", entry.path))?;
        }
        Ok(())
    }

    fn add(&mut self, trees: &mut Trees, entry: &Entry, linkable: &BTreeSet<&RelPath>) -> io::Result<()> {
        let name = entry.path.name();
        let Some(new) = entry.new.filter(|new| !new.is_dir()) else {
            return rebuild::copy(trees, entry, self.new.parent(&entry.path)?).map(drop);
        };
        if new.links > 1 {
            let identity = (entry.source.is_some(), new.inode, new.size, new.modified);
            if let Some(first) = self.written.get(&identity) {
                let from = self.new.parent(first)?.try_clone_to_owned()?;
                if link(from.as_fd(), first.name(), self.new.parent(&entry.path)?, name) {
                    return Ok(());
                }
            }
            self.written.insert(identity, entry.path.clone());
        }
        if linkable.contains(&entry.path) && self.link_saved(trees, entry)
            || self.link_earlier(trees, entry, &new).unwrap_or(false)
        {
            return Ok(());
        }
        let parent = self.new.parent(&entry.path)?;
        if let Some(((_readable, from), to)) = rebuild::copy(trees, entry, parent)? {
            attributes::copy_xattrs(&from, &to)?;
        }
        attributes::set(parent, name, &new)
    }

    fn link_saved(&mut self, trees: &mut Trees, entry: &Entry) -> bool {
        let (tree, path) = trees.of(entry);
        entry.new.is_some_and(|new| self.linked.insert(new.inode))
            && matches!((tree.parent(path), self.new.parent(&entry.path)), (Ok(from), Ok(to))
                if link(from, path.name(), to, entry.path.name()))
    }

    fn link_earlier(&mut self, trees: &mut Trees, entry: &Entry, new: &Node) -> io::Result<bool> {
        let Some(earlier) = self.earlier.as_mut().filter(|_| new.kind == FileType::File) else { return Ok(false) };
        let looks = |node: &Node| (node.kind, node.size, node.modified, node.mode, node.owner);
        let Some(old) = earlier.node(&entry.path)?.filter(|old| looks(old) == looks(new)) else { return Ok(false) };
        let (tree, path) = trees.of(entry);
        let ((_readable, ours), theirs) = (tree.open_readable(path)?, earlier.file(&entry.path)?);
        let name = entry.path.name();
        Ok(same_content(&ours, &theirs)?
            && attributes::xattrs(&ours)? == attributes::xattrs(&theirs)?
            && self.linked.insert(old.inode)
            && link(earlier.parent(&entry.path)?, name, self.new.parent(&entry.path)?, name))
    }

    fn finish_directory(&mut self, trees: &mut Trees, entry: &Entry) -> io::Result<()> {
        let (parent, name, (tree, path)) = (self.new.parent(&entry.path)?, entry.path.name(), trees.of(entry));
        let (_readable, from) = tree.open_readable(path)?;
        attributes::copy_xattrs(&from, &tree::open_directory(parent, name)?.into())?;
        attributes::set(parent, name, &entry.new.ok_or(Errno::STALE)?)
    }
}

/// Whether the link was made. A file that has too many, or that is not ours to link, is copied instead.
fn link(from: BorrowedFd<'_>, old: &[u8], to: BorrowedFd<'_>, new: &[u8]) -> bool {
    fs::linkat(from, old, to, new, AtFlags::empty()).is_ok()
}
