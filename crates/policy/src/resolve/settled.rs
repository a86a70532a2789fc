//! Opens the grants, and applies the covers, that are [settled](crate::settled).

use std::path::Path;

use rustix::fs::{OFlags, fstat};
use rustix::io::Errno;
use sandboxd_protocol::{Error, Result};

use super::Resolver;
use crate::paths::{self, Opened};
use crate::settled::NamedGrant;
use crate::view::CoverKind;

impl Resolver<'_> {
    /// No grant can be taken back, so one that fails to open is left out, and never stops the sandbox.
    pub(super) fn open_settled(&mut self, grant: &NamedGrant) -> Option<Opened> {
        let (path, open) = (&grant.path, |path: &Path| paths::open_without_links(path, OFlags::PATH));
        // Root opens what is behind such a directory, but a launcher mounts it with a command's rights.
        let is_closed = |dir: &&Path| {
            self.resolved.view.is_from_host(dir)
                && open(dir)
                    .and_then(fstat)
                    .is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFDIR && it.st_mode & libc::S_IXUSR == 0)
        };
        let closed = path.ancestors().skip(1).filter(is_closed).last();
        let fd = match closed.map_or_else(|| open(path), |_| Err(Errno::ACCESS)) {
            Ok(fd) => fd,
            Err(cause) => {
                // A command can close a directory above a read-only part of a writable tree, and open it again later.
                if cause == Errno::ACCESS && !grant.is_writable {
                    self.closed.extend(
                        closed.or_else(|| path.ancestors().find(|dir| open(dir).is_ok())).map(ToOwned::to_owned),
                    );
                }
                let error = Error::io(format!("grant {}", path.display()), cause);
                self.resolved.left_out.push(format!("{error}; the sandbox has started without it"));
                return None;
            }
        };
        let mut links = Vec::new();
        if let Some(alias) = &grant.alias {
            let (now, way) = paths::walk(alias).unwrap_or_default();
            if now == *path {
                links = way;
            } else if !self.settled.grants.iter().any(|other| other.alias == grant.alias && other.path == now) {
                let (alias, path) = (alias.display(), path.display());
                self.resolved
                    .left_out
                    .push(format!("{alias} no longer leads to {path}, which is what the sandbox has"));
            }
        }
        Some(Opened { path: path.clone(), fd, links })
    }

    pub(super) fn cover_settled(&mut self) -> Result<()> {
        for cover in &self.settled.covers {
            if !self.resolved.view.covers.contains(cover) {
                self.cover(&cover.path, cover.kind)?;
            }
        }
        std::mem::take(&mut self.closed).iter().try_for_each(|dir| self.cover(dir, CoverKind::Protect))
    }
}
