//! Shows what the caller's `PATH` and `LD_LIBRARY_PATH` find, read-only.
//!
//! A start must not wait for a directory that no command may need, so nothing on a remote filesystem is looked at.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::Resolver;
use super::covers::Wanted;
use crate::host_files;
use crate::paths::{self, Link, Opened};
use crate::view::{GrantKind, SECRETS_IN_HOME, TEMPORARY};
use crate::{host_mounts, limits};

/// What the programs in `PREFIX/bin` load from `PREFIX`.
const BESIDE_BIN: [&str; 5] = ["lib", "lib64", "libexec", "include", "pyvenv.cfg"];

/// What only an installation has, which is then shown whole: conda's, Go's and Java's.
const INSTALLATIONS: [&str; 3] = ["conda-meta", "pkg/tool", "lib/jvm.cfg"];

/// The one system directory in which people put links of their own. The others are too large to list at each start.
const LOCAL_PROGRAMS: &str = "/usr/local/bin";

struct Search<'a, 'b> {
    resolver: &'a mut Resolver<'b>,
    covers: &'a [Wanted<'a>],
    remote: Vec<PathBuf>,
    prefixes: Vec<PathBuf>,
    grants_left: usize,
}

impl Resolver<'_> {
    /// Returns the directories above each `bin` that is the user's own.
    pub(super) fn grant_search_paths(&mut self, covers: &[Wanted<'_>]) -> Vec<PathBuf> {
        let (profile, caller, view) = (self.profile, self.caller, &self.resolved.view);
        let mut remote = host_mounts::remote();
        remote.retain(|mount| !view.home.starts_with(mount) && !view.workspace.starts_with(mount));
        let grants_left = limits::SEARCH_PATH_GRANTS;
        let mut search = Search { resolver: self, covers, remote, prefixes: Vec::new(), grants_left };
        let dirs = |name: &str| {
            let dirs = caller.variables.get(name).into_iter().flat_map(std::env::split_paths);
            dirs.filter(|dir| dir.is_absolute()).take(limits::SEARCH_PATH_ENTRIES)
        };
        let usual = profile.list(|file| &file.env.path).filter_map(|dir| caller.expand(dir, Path::new("/")));
        let on_path = Vec::from_iter(dirs("PATH"));
        on_path.iter().cloned().chain(usual.filter(|dir| !on_path.contains(dir))).for_each(|dir| search.programs(&dir));
        for dir in dirs("LD_LIBRARY_PATH") {
            search.open(&dir).into_iter().for_each(|found| search.show(found));
        }
        search.prefixes
    }
}

impl Search<'_, '_> {
    fn programs(&mut self, dir: &Path) {
        let Some(found) = self.open(dir).filter(|found| found.kind() == Some(FileType::Directory)) else { return };
        if self.may_be_diverted(dir, &found) {
            return;
        }
        let dir = found.path.clone();
        self.prefix(&dir);
        self.show(found);
        let is_listed = self.resolver.resolved.view.grant(&dir).is_some_and(|grant| match grant.kind {
            GrantKind::Toolchain => true,
            GrantKind::System => dir == Path::new(LOCAL_PROGRAMS),
            _ => false,
        });
        for entry in is_listed.then(|| host_files::entries(&dir)).into_iter().flatten().take(limits::PROGRAMS) {
            // A link to a neighbour needs nothing more than the neighbour does.
            if entry.file_type().is_ok_and(|kind| kind.is_symlink())
                && paths::read_link(&entry.path()).is_ok_and(|target| target.components().count() > 1)
            {
                self.linked_program(&entry.path());
            }
        }
    }

    /// Whether `dir` is itself a link to a directory of another name. It can be another project's, where a command
    /// could have made that link. One in the home itself or in `.local` is taken for the user's own.
    fn may_be_diverted(&self, dir: &Path, found: &Opened) -> bool {
        let is_users = |parent: &Path| parent == self.resolver.caller.home || parent.ends_with(".local");
        let is_suspect =
            |link: &Link| link.at.file_name() == dir.file_name() && !link.at.parent().is_some_and(is_users);
        dir.file_name() != found.path.file_name() && found.links.iter().any(is_suspect)
    }

    /// Only the program itself is shown, and not the directory that it happens to be in.
    fn linked_program(&mut self, link: &Path) {
        let is_program = |found: &Opened| {
            rustix::fs::fstat(&found.fd)
                .is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFREG && it.st_mode & 0o111 != 0)
        };
        let Some(found) = self.open(link).filter(is_program) else { return };
        if !self.resolver.resolved.view.is_from_host(&found.path) {
            if self.covers.iter().any(|cover| cover.kind.hides() && found.path.starts_with(&cover.path)) {
                return;
            }
            match found.path.ancestors().filter(|dir| dir.ends_with("node_modules")).last() {
                Some(packages) => self.open(packages).into_iter().for_each(|packages| self.show(packages)),
                None => found.path.parent().into_iter().for_each(|dir| self.prefix(dir)),
            }
        }
        self.show(found);
    }

    /// Shows what the programs in `dir` need from the directory above it.
    fn prefix(&mut self, dir: &Path) {
        let view = &self.resolver.resolved.view;
        let is_own =
            view.grant(dir).is_none_or(|grant| !grant.kind.is_from_host() || grant.kind == GrantKind::Toolchain);
        let prefix = dir.parent().filter(|prefix| is_own && dir.ends_with("bin") && !self.is_too_wide(prefix));
        let Some(prefix) = prefix.filter(|prefix| !self.prefixes.iter().any(|known| known == prefix)) else { return };
        self.prefixes.push(prefix.to_owned());
        if view.is_from_host(prefix) {
            return;
        }
        let is_installation = INSTALLATIONS.iter().any(|mark| self.open(&prefix.join(mark)).is_some());
        for name in if is_installation { &[""] } else { &BESIDE_BIN[..] } {
            let found = self.open(&prefix.join(name)).filter(|found| found.path.starts_with(prefix));
            found.into_iter().for_each(|found| self.show(found));
        }
    }

    fn show(&mut self, found: Opened) {
        let has_secrets = |dir| self.resolver.caller.home.join(dir).starts_with(&found.path);
        let is_too_wide = self.is_too_wide(&found.path) || SECRETS_IN_HOME.into_iter().any(has_secrets);
        let resolver = &mut *self.resolver;
        if resolver.resolved.view.is_from_host(&found.path) {
            resolver.resolved.links.extend(found.links);
        } else if self.grants_left > 0 && !is_too_wide && resolver.has_room() {
            self.grants_left -= 1;
            // What is there for all users is shown as the system is, so root's commands get no more of it than they do.
            let is_for_all = |path: &Path| host_files::metadata(path).is_ok_and(|it| it.mode() & 0o004 != 0);
            let path = found.path.clone();
            let is_system = !path.starts_with(&resolver.caller.home) && path.ancestors().all(is_for_all);
            resolver.grant(found, GrantKind::Toolchain);
            is_system.then(|| resolver.mark_system(&path));
        }
    }

    /// Whether a directory holds much besides programs.
    fn is_too_wide(&self, dir: &Path) -> bool {
        let view = &self.resolver.resolved.view;
        let mut places = [&*view.home, &view.workspace].into_iter().chain(TEMPORARY.map(Path::new));
        places.any(|place| place.starts_with(dir))
    }

    /// `None` for what is missing, remote, or behind a link that a command could have made.
    fn open(&self, path: &Path) -> Option<Opened> {
        let is_local = |path: &Path| !self.remote.iter().any(|mount| path.starts_with(mount));
        if !self.remote.is_empty() && !is_local(&paths::walk_trusting(path, is_local).ok()?.0) {
            return None;
        }
        self.resolver.open_optional(path).ok()?
    }
}
