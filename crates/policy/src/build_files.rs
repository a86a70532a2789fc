//! Opens a build's context, its Dockerfile and its ignore file. Their names and links may be a stranger's, and errors quote
//! what they hold, so none may lead to a hidden path.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use sandboxd_protocol::text;

use crate::paths;
use crate::view::{Cover, View};

/// What a sandbox of the build's profile would see. Every path here is absolute, and all of this blocks.
pub struct BuildFiles(pub(crate) Arc<View>);

impl BuildFiles {
    /// What that sandbox could not read, free of links.
    pub fn hidden(&self) -> impl Iterator<Item = &Path> {
        self.hiding().map(|cover| &*cover.path)
    }

    /// Also returns its path without links.
    pub fn open_context(&self, written: &Path) -> io::Result<(PathBuf, OwnedFd)> {
        let (path, links) = paths::walk(written)?;
        self.refuse_hidden(&path)?;
        if let Some(link) = paths::untrusted_link(&self.0, &links) {
            let link = text::escape(&*link.at.to_string_lossy());
            return Err(io::Error::other(format!(
                "{link} is a link that a command could have made; name the real path"
            )));
        }
        Ok((path.clone(), paths::open_dir(&path)?))
    }

    /// A file that the caller has named, which may be outside the context.
    pub fn open_named(&self, context: &Path, written: &Path) -> io::Result<File> {
        let (path, links) = paths::walk(written)?;
        if path.starts_with(context) || links.iter().any(|link| link.at.starts_with(context)) {
            return self.open_beneath(context, &path);
        }
        if paths::untrusted_link(&self.0, &links).is_some() {
            self.refuse_hidden(&path)?;
        }
        paths::reopen_to_read(paths::open_without_links(&path, OFlags::PATH)?)
    }

    /// A file that was found by its usual name. It must be in the context, or beneath its own directory if that is not.
    pub fn open_found(&self, context: &Path, written: &Path) -> io::Result<File> {
        let (dir, _) = paths::walk(written.parent().unwrap_or(written))?;
        self.open_beneath(if dir.starts_with(context) { context } else { &dir }, &paths::walk(written)?.0)
    }

    /// Both are free of links. One that has appeared since is not followed.
    fn open_beneath(&self, top: &Path, path: &Path) -> io::Result<File> {
        let leads_out = |_| io::Error::other("a link leads out of the context; put the file itself there");
        let below = Path::new(".").join(path.strip_prefix(top).map_err(leads_out)?);
        self.refuse_hidden(path)?;
        let top = paths::open_without_links(top, OFlags::PATH)?;
        paths::reopen_to_read(paths::open_beneath(top.as_fd(), &below, OFlags::PATH)?)
    }

    fn refuse_hidden(&self, path: &Path) -> io::Result<()> {
        // The workspace, or another grant of the caller's, can be inside a hidden directory.
        let granted = self.0.grant(path).filter(|grant| grant.kind.is_named());
        let applies = |cover: &&Cover| granted.is_none_or(|grant| cover.path.starts_with(&grant.path));
        match self.hiding().filter(applies).find(|cover| path.starts_with(&cover.path)) {
            Some(cover) => Err(io::Error::other(format!(
                "sandboxes may not read {}; build from a copy of what is needed",
                text::escape(&*cover.path.to_string_lossy())
            ))),
            None => Ok(()),
        }
    }

    fn hiding(&self) -> impl Iterator<Item = &Cover> {
        self.0.covers.iter().filter(|cover| cover.kind.hides())
    }
}
