//! Hides paths and keeps them read-only.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandbox_core::plan::{Identity, is_within};
use sandboxd_protocol::{Error, Result};

use super::{Resolver, is_absent, refuse_reserved};
use crate::context::Context;
use crate::host_files;
use crate::paths::{self, Link};
use crate::view::{Cover, CoverKind, Grant, GrantKind, View};
use crate::{root_only, ssh_agent};

/// A cover that is asked for. Its path may have links in it, and may not exist.
pub(super) struct Wanted<'a> {
    pub path: PathBuf,
    pub kind: CoverKind,
    /// As a profile has it.
    written: Option<&'a str>,
}

impl<'a> Resolver<'a> {
    pub(super) fn wanted_covers(&self, context: &Context) -> Result<Vec<Wanted<'a>>> {
        let unwritten = |path: &Path, kind| Wanted { path: path.to_owned(), kind, written: None };
        let mut wanted = Vec::from_iter(context.daemon_paths.iter().map(|path| unwritten(path, CoverKind::Daemon)));
        let (built_in, own) = (&self.profile.built_in.filesystem, &self.profile.own.filesystem);
        let lists = [
            (&own.hide, CoverKind::Hide),
            (&built_in.hide, CoverKind::DefaultHide),
            (&own.protect, CoverKind::Protect),
            (&built_in.protect, CoverKind::DefaultProtect),
        ];
        for (list, kind) in lists {
            for written in list {
                wanted.extend(self.expand(written)?.map(|path| Wanted { path, kind, written: Some(written) }));
            }
        }
        let secrets = self.profile.built_in.secrets.values().chain(self.profile.own.secrets.values());
        for secret in secrets {
            let file = secret.from_file.as_deref().map(|written| self.expand(written)).transpose()?.flatten();
            wanted.extend(file.map(|path| Wanted {
                path,
                kind: CoverKind::Hide,
                written: secret.from_file.as_deref(),
            }));
        }
        // With the first a command could pass for a secret's host, and with the second it could go round the relay.
        let has_secrets = !self.profile.secrets().is_empty();
        let trusted = ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().filter(|_| has_secrets);
        wanted.extend(trusted.filter_map(|name| Some(unwritten(&self.caller.dir(name)?, CoverKind::DefaultProtect))));
        let agent = self.caller.dir(ssh_agent::VARIABLE).filter(|_| self.profile.has_ssh_agent());
        wanted.extend(agent.map(|socket| unwritten(&socket, CoverKind::Hide)));
        wanted.extend(self.profile.paths().map(|path| unwritten(path, CoverKind::DefaultProtect)));
        Ok(wanted)
    }

    pub(super) fn cover_all(&mut self, wanted: &[Wanted<'_>], identity: Identity) -> Result<()> {
        for Wanted { path, kind, written } in wanted {
            self.cover(path, *kind)
                .map_err(|error| written.iter().fold(error, |error, it| self.profile.blame(it, error)))?;
        }
        if identity == Identity::Root {
            for path in root_only::find(&self.resolved.view) {
                self.cover(&path, CoverKind::RootOnly)?;
            }
        }
        Ok(())
    }

    pub(super) fn cover(&mut self, path: &Path, kind: CoverKind) -> Result<()> {
        let note = |real: Option<&Path>, links: &[Link]| {
            self.resolved.settled.covers.extend(real.map(|real| Cover { path: real.to_owned(), kind }));
            self.pin_links(links, kind);
        };
        let found = match paths::open_noting(path, note) {
            Ok(found) => found,
            // The daemon will create this path again, and it would then be visible: only a path that exists can be
            // covered.
            Err(cause) if is_absent(&cause) && kind == CoverKind::Daemon && self.resolved.view.is_from_host(path) => {
                return Err(Error::busy(format!(
                    "the daemon's own {} was removed, and cannot be hidden until it is back; \
                    end your sandboxes and connect again, or grant nothing above it",
                    path.display()
                )));
            }
            Err(cause) if is_absent(&cause) => return Ok(()),
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied && !self.could_unlock(path) => return Ok(()),
            Err(cause) => {
                let error = Error::io(format!("open {} to guard it", path.display()), cause);
                return Err(error.advise("make its directory searchable"));
            }
        };
        // In a copy-on-write workspace these paths stay writable. The review of the changes flags them as sensitive.
        if kind == CoverKind::DefaultProtect && self.is_in_copy(&found.path) {
            return Ok(());
        }
        let view = &mut self.resolved.view;
        // A shell's start-up file can be a link into a directory on PATH, and is not to come in that way.
        let is_start_up = path.parent() == Some(&view.home) && found.path != path;
        let is_unasked = view.grant(&found.path).is_some_and(|grant| grant.kind == GrantKind::Toolchain);
        let kind =
            if kind == CoverKind::DefaultProtect && is_start_up && is_unasked { CoverKind::DefaultHide } else { kind };
        let at = view.grants.iter().find(|grant| grant.path == found.path).map(|grant| grant.kind);
        let inside = |grant: &Grant| is_within(&grant.path, &found.path);
        let writable = view.grant(&found.path).into_iter().chain(view.grants.iter().filter(|grant| inside(grant)));
        match (kind, at) {
            (CoverKind::DefaultProtect, Some(GrantKind::Write)) => return Ok(()),
            (CoverKind::DefaultHide, Some(GrantKind::Read | GrantKind::Write)) => return Ok(()),
            // A built-in `protect` entry does not apply to a workspace that happens to lie inside it.
            (CoverKind::DefaultProtect, _) if view.workspace.starts_with(&found.path) => return Ok(()),
            _ if !kind.hides() && !writable.into_iter().any(|grant| grant.kind.is_writable()) => return Ok(()),
            _ if refuse_reserved(&found.path).is_err() => return Ok(()),
            _ => {}
        }
        // A grant of one file among the secrets holds beside a wide grant, as it does without one.
        let is_opened = kind == CoverKind::DefaultHide
            && view.is_from_host(&found.path)
            && !view.workspace.starts_with(&found.path)
            && view.grants.iter().any(|grant| inside(grant) && grant.kind.is_named());
        if is_opened {
            view.grants.retain(|grant| !inside(grant) || grant.kind.is_named());
            self.insert(found.path.clone(), GrantKind::Private);
        }
        let view = &mut self.resolved.view;
        if kind.hides() && (kind != CoverKind::DefaultHide || view.is_from_host(&found.path)) {
            let lost = view.grants.iter().filter(|grant| inside(grant) && grant.kind.is_named());
            if let Some(grant) = lost.into_iter().find(|grant| kind != CoverKind::Hide || grant.path == view.workspace)
            {
                let cover = View { covers: vec![Cover { path: found.path, kind }], ..View::default() };
                let why = cover.explain(&grant.path);
                let error = Error::denied(format!("{} cannot be granted: {}", why.target, why.rule));
                return Err(why.hint.into_iter().fold(error, Error::advise));
            }
            let is_shown = view.is_from_host(&found.path);
            let stays = |grant: &Grant| {
                !inside(grant)
                    || (!is_shown && matches!(grant.kind, GrantKind::Private | GrantKind::NamedHome))
                    || grant.path == found.path
            };
            view.grants.retain(stays);
        }
        view.covers.push(Cover { path: found.path, kind });
        Ok(())
    }

    /// Keeps commands from putting a file of their own in the place of a link. That holds wherever the link leads, and
    /// whether or not anything is there, so it tells them nothing about the host.
    fn pin_links(&mut self, links: &[Link], kind: CoverKind) {
        for Link { at, .. } in links {
            // In a copy-on-write workspace the link can be replaced, and the review of the changes flags that.
            let is_reviewed = kind == CoverKind::DefaultProtect && self.is_in_copy(at);
            let view = &mut self.resolved.view;
            if view.has_writable_parent(at) && !is_reviewed && !view.pinned_links.contains(at) {
                view.pinned_links.push(at.clone());
            }
        }
    }

    /// Whether a command could reach a path that the caller cannot, by changing the mode of the directory in its way.
    fn could_unlock(&self, path: &Path) -> bool {
        let path = paths::resolve_existing_part(path);
        let barrier = path.ancestors().find_map(|dir| Some((dir, host_files::metadata(dir).ok()?)));
        barrier.is_some_and(|(dir, metadata)| {
            metadata.uid() == rustix::process::geteuid().as_raw()
                && self.resolved.view.grant(dir).is_some_and(|grant| grant.kind.is_writable())
        })
    }
}
