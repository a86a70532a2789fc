//! What a sandbox sees of the host's files, as plain data, and why. Nothing here does I/O.

use std::path::{Path, PathBuf};

use sandboxd_protocol::sandboxes::{Access, Explanation};
use sandboxd_protocol::text;

#[derive(Debug, Clone, Default)]
pub struct View {
    pub workspace: PathBuf,
    pub home: PathBuf,
    /// Parents first, and no two at one path.
    pub grants: Vec<Grant>,
    pub covers: Vec<Cover>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    pub path: PathBuf,
    pub kind: GrantKind,
    /// Whether it is one of the operating system's directories, which are never ID-mapped.
    pub is_system: bool,
}

/// At one path, a later kind wins over an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GrantKind {
    System,
    Toolchain,
    Cache,
    Private,
    ReadOnlyWorkspace,
    Workspace,
    Read,
    Write,
    /// The workspace, as a copy.
    Copy,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cover {
    pub path: PathBuf,
    pub kind: CoverKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CoverKind {
    /// From a built-in profile. A grant of exactly this path lifts it.
    DefaultProtect,
    Protect,
    /// From a built-in profile. A grant of exactly this path lifts it.
    DefaultHide,
    Hide,
    /// Readable by root alone, in a sandbox that has to run as uid 0.
    RootOnly,
    /// The daemon's socket or state.
    Daemon,
}

/// The rule that decides a path's access.
#[derive(Debug, Clone, Copy)]
pub enum Rule<'a> {
    Cover(&'a Cover),
    Grant(&'a Grant),
    /// `/proc`, `/sys` or `/dev`.
    Kernel,
    Nothing,
}

impl GrantKind {
    /// Whether writes reach the host, at once or when they are applied.
    pub fn is_writable(self) -> bool {
        matches!(self, Self::Workspace | Self::Write | Self::Copy)
    }

    /// Whether the caller chose this path.
    pub fn is_named(self) -> bool {
        self > Self::Private
    }
}

impl CoverKind {
    pub fn hides(self) -> bool {
        !matches!(self, Self::DefaultProtect | Self::Protect)
    }
}

impl View {
    /// The deepest grant at or above `path`.
    pub fn grant(&self, path: &Path) -> Option<&Grant> {
        self.grants.iter().rev().find(|grant| path.starts_with(&grant.path))
    }

    /// Whether what is at `path` comes from the host.
    pub fn is_from_host(&self, path: &Path) -> bool {
        self.grant(path).is_some_and(|grant| grant.kind != GrantKind::Private)
    }

    /// Whether `path` is in a directory that commands can change on the host.
    pub fn has_writable_parent(&self, path: &Path) -> bool {
        path.parent().and_then(|parent| self.grant(parent)).is_some_and(|grant| grant.kind.is_writable())
    }

    /// Hide beats protect, which beats every grant.
    pub fn rule(&self, path: &Path) -> Rule<'_> {
        let covers = || self.covers.iter().filter(|cover| path.starts_with(&cover.path));
        let grant = self.grant(path);
        // A hidden directory that is not shown at all can still have a grant inside it.
        let applies = |cover: &&Cover| grant.is_none_or(|grant| cover.path.starts_with(&grant.path));
        let hidden = covers().filter(|cover| cover.kind.hides()).find(applies);
        match (hidden.or_else(|| covers().find(|cover| !cover.kind.hides())), grant) {
            _ if path != Path::new("/") && sandbox_core::plan::is_reserved(path) => Rule::Kernel,
            (Some(cover), _) => Rule::Cover(cover),
            (None, Some(grant)) => Rule::Grant(grant),
            (None, None) => Rule::Nothing,
        }
    }

    pub fn explain(&self, path: &Path) -> Explanation {
        let flag = |flag: &str, path: &Path| format!("`{flag} {}`", text::quote(&path.to_string_lossy()));
        let show = || {
            Some(format!("{} shows the host's, and {} lets commands change it", flag("--ro", path), flag("--rw", path)))
        };
        let lift = |path: &Path| Some(format!("{} lifts that", flag("--rw", path)));
        let (access, rule, hint) = match self.rule(path) {
            Rule::Kernel => (Access::Private, "the sandbox has its own /proc, /sys and /dev".to_owned(), None),
            Rule::Nothing => (Access::None, "no grant covers it".to_owned(), show()),
            Rule::Cover(Cover { path: top, kind }) => {
                let (at, own) = (top.display(), Some("remove that entry to lift it".to_owned()));
                let (rule, hint) = match kind {
                    CoverKind::DefaultProtect => {
                        (format!("filesystem.protect keeps {at} read-only, as the host later executes it"), lift(top))
                    }
                    CoverKind::Protect => (format!("your filesystem.protect keeps {at} read-only"), own),
                    CoverKind::DefaultHide => (
                        format!("filesystem.hide covers {at}, as it holds secrets"),
                        Some(format!("{} hands them to the command", flag("--ro", top))),
                    ),
                    CoverKind::Hide => (format!("your filesystem.hide or --hide covers {at}"), own),
                    CoverKind::RootOnly => (format!("only root may read {at}"), None),
                    CoverKind::Daemon => (format!("{at} is the daemon's own, and is hidden whatever is granted"), None),
                };
                (if kind.hides() { Access::None } else { Access::Read }, rule, hint)
            }
            Rule::Grant(Grant { path: top, kind, .. }) => {
                let at = top.display();
                match kind {
                    GrantKind::System => (
                        Access::Read,
                        format!("filesystem.system shows {at} read-only"),
                        lift(path).map(|hint| format!("{hint}, though owners and modes still apply")),
                    ),
                    GrantKind::Toolchain => {
                        (Access::Read, format!("filesystem.toolchains shows {at} read-only"), lift(top))
                    }
                    GrantKind::Read => {
                        (Access::Read, format!("filesystem.read or --ro shows {at} read-only"), lift(top))
                    }
                    GrantKind::ReadOnlyWorkspace => {
                        (Access::Read, format!("filesystem.workspace_access shows {at} read-only"), lift(top))
                    }
                    GrantKind::Cache => (
                        Access::Private,
                        format!("filesystem.caches shows {at} and keeps changes in the sandbox"),
                        lift(top),
                    ),
                    GrantKind::Private => (Access::Private, format!("the sandbox has its own {at}"), show()),
                    GrantKind::Workspace => (Access::Write, format!("the workspace is {at}"), None),
                    GrantKind::Copy => {
                        (Access::Write, format!("the workspace is a copy of {at}, for `sbx apply`"), None)
                    }
                    GrantKind::Write => (Access::Write, format!("filesystem.write or --rw grants {at}"), None),
                }
            }
        };
        Explanation { target: path.to_string_lossy().into_owned(), access, rule, hint }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hide_beats_protect_which_beats_write() {
        let grant = |path: &str, kind| Grant { path: path.into(), kind, is_system: false };
        let cover = |path: &str, kind| Cover { path: path.into(), kind };
        let view = View {
            grants: vec![
                grant("/h", GrantKind::Private),
                grant("/h/.ssh/known_hosts", GrantKind::Read),
                grant("/w", GrantKind::Workspace),
                grant("/w/p/w", GrantKind::Write),
            ],
            covers: vec![
                cover("/w/p", CoverKind::Protect),
                cover("/w/p/h", CoverKind::Hide),
                cover("/h/.ssh", CoverKind::DefaultHide),
            ],
            ..View::default()
        };
        let cases = [
            ("/w/a", Access::Write),
            ("/wide", Access::None),
            ("/w/p/w/a", Access::Read),
            ("/w/p/h/a", Access::None),
            ("/h/a", Access::Private),
            ("/h/.ssh/id", Access::None),
            ("/h/.ssh/known_hosts", Access::Read),
            ("/proc/1", Access::Private),
        ];
        for (path, access) in cases {
            assert_eq!(view.explain(Path::new(path)).access, access, "{path}");
        }
    }
}
