//! What a sandbox sees of the host's files, as plain data. Nothing here does I/O.

use std::path::{Path, PathBuf};

use sandbox_core::plan::{is_reserved, is_within};

/// Directories of the home in which programs keep keys and tokens that no profile lists.
pub const SECRETS_IN_HOME: [&str; 4] = [".config", ".local/share", ".local/state", ".cache"];

/// The directories for temporary files, which are each sandbox's own.
pub const TEMPORARY: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

#[derive(Debug, Clone, Default)]
pub struct View {
    pub workspace: PathBuf,
    pub home: PathBuf,
    /// Parents first, and no two at one path.
    pub grants: Vec<Grant>,
    pub covers: Vec<Cover>,
    /// The links on the way to a cover, which commands could otherwise replace. They may lead nowhere.
    pub pinned_links: Vec<PathBuf>,
    /// Those of `covers` that hide a secret's value or the SSH agent, and that no entry of `hide` asked for.
    pub secret_paths: Vec<PathBuf>,
    pub devices: Vec<PathBuf>,
    pub settings: Vec<SettingsCopy>,
    /// The git directories that commands can change, and whose hooks and configuration are guarded.
    pub git_dirs: Vec<PathBuf>,
    /// The files in them, or that their configurations name, which steer git. Some may not exist.
    pub git_files: Vec<PathBuf>,
    /// The sandbox has the workspace's grants and covers there, and not at the paths that they have here.
    pub moved_workspace: Option<Moved>,
    /// Whether the caller has said where the workspace is shown.
    pub is_workspace_placed: bool,
    /// Those of `filesystem.mounts`. They are not among the grants.
    pub mounts: Vec<Moved>,
    /// If the root filesystem is the sandbox's own to change.
    pub system: Option<SystemKind>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SystemKind {
    Image,
    HostCopy,
}

/// A tree of the host's that the sandbox sees at another path.
#[derive(Debug, Clone)]
pub struct Moved {
    pub from: PathBuf,
    pub to: PathBuf,
    pub is_writable: bool,
}

impl Moved {
    /// Where the sandbox has a path of the host's, if that is in this tree.
    pub fn inside(&self, path: &Path) -> Option<PathBuf> {
        path.strip_prefix(&self.from).ok().map(|rest| self.to.join(rest).components().collect())
    }

    /// The reverse.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        path.strip_prefix(&self.to).ok().map(|rest| self.from.join(rest).components().collect())
    }
}

/// A file of the user's settings, of which the sandbox has a copy.
#[derive(Debug, Clone)]
pub struct SettingsCopy {
    /// Free of links.
    pub source: PathBuf,
    pub at: PathBuf,
    /// The names of the settings that the copy lacks.
    pub left_out: Vec<String>,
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
    /// Part of a copy of the host's system.
    SystemCopy,
    System,
    Toolchain,
    /// A cache that shows nothing of the host's.
    PrivateCache,
    Cache,
    Private,
    NamedHome,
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
    /// A repository's configuration, of which commands change a copy.
    GitConfig,
    /// A file of settings, in whose place is a read-only copy without its secrets.
    Filtered,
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
        self > Self::NamedHome
    }

    /// Whether writes reach the host at once.
    pub fn writes_through(self) -> bool {
        matches!(self, Self::Workspace | Self::Write)
    }

    pub fn is_cache(self) -> bool {
        matches!(self, Self::Cache | Self::PrivateCache)
    }

    pub fn is_from_host(self) -> bool {
        !matches!(self, Self::PrivateCache | Self::Private | Self::NamedHome)
    }

    /// Whether commands can write there, to no effect on the host's files.
    pub fn is_own(self) -> bool {
        matches!(self, Self::Cache | Self::SystemCopy) || !self.is_from_host()
    }
}

impl CoverKind {
    pub fn hides(self) -> bool {
        matches!(self, Self::DefaultHide | Self::Hide | Self::RootOnly | Self::Daemon)
    }
}

impl View {
    /// The deepest grant at or above `path`.
    pub fn grant(&self, path: &Path) -> Option<&Grant> {
        self.grants.iter().rev().find(|grant| is_within(path, &grant.path))
    }

    /// Whether what is at `path` comes from the host.
    pub fn is_from_host(&self, path: &Path) -> bool {
        self.grant(path).is_some_and(|grant| grant.kind.is_from_host())
    }

    /// Whether the sandbox has the host's file at its own path.
    pub fn is_in_place(&self, path: &Path) -> bool {
        self.is_from_host(path) && self.moved_workspace.as_ref().is_none_or(|moved| !is_within(path, &moved.from))
    }

    /// Whether no path can be added while the sandbox runs.
    pub fn is_fixed(&self) -> bool {
        self.system.is_some() || self.moved_workspace.is_some() || !self.mounts.is_empty()
    }

    /// Where the sandbox has a grant or a cover.
    pub fn inside(&self, path: &Path) -> PathBuf {
        self.moved_workspace.as_ref().and_then(|moved| moved.inside(path)).unwrap_or_else(|| path.to_owned())
    }

    /// The innermost of `mounts` that has a path of the sandbox's.
    pub fn mount_at(&self, path: &Path) -> Option<&Moved> {
        let around = self.mounts.iter().chain(&self.moved_workspace).filter(|moved| is_within(path, &moved.to));
        let innermost = around.max_by_key(|moved| moved.to.as_os_str().len())?;
        self.mounts.iter().find(|moved| moved.to == innermost.to)
    }

    /// The path that the grants and covers know a path of the sandbox's by. `None` if they say nothing of it.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        let moved = self.moved_workspace.as_ref().filter(|moved| self.is_from_host(&moved.from));
        match moved.and_then(|moved| moved.on_host(path)) {
            _ if self.mount_at(path).is_some() => None,
            Some(path) => Some(path),
            None if moved.is_some_and(|moved| is_within(path, &moved.from)) => None,
            None if self.system == Some(SystemKind::Image) && !self.is_from_host(path) && !is_reserved(path) => None,
            None => Some(path.to_owned()),
        }
    }

    /// Whether commands can change what the host has at `path`, through a grant or a mount.
    pub fn can_write(&self, path: &Path) -> bool {
        self.grant(path).is_some_and(|grant| grant.kind.is_writable())
            || self.writable_mounts().any(|top| is_within(path, top))
    }

    /// The sources of the `mounts` that commands can change.
    pub fn writable_mounts(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.iter().filter(|moved| moved.is_writable).map(|moved| &moved.from)
    }

    /// Whether a command could have made a link at `path`.
    pub fn can_make(&self, path: &Path) -> bool {
        path.parent().is_some_and(|parent| self.can_write(parent))
    }

    /// Whether `path` is in a directory that a grant lets commands change on the host.
    pub fn has_writable_parent(&self, path: &Path) -> bool {
        path.parent().and_then(|parent| self.grant(parent)).is_some_and(|grant| grant.kind.is_writable())
    }

    /// Hide beats protect, which beats every grant.
    pub fn rule(&self, path: &Path) -> Rule<'_> {
        let covers = || self.covers.iter().filter(|cover| is_within(path, &cover.path));
        let grant = self.grant(path);
        // A hidden directory that is not shown at all can still have a grant inside it.
        let applies = |cover: &&Cover| grant.is_none_or(|grant| cover.path.starts_with(&grant.path));
        let hidden = covers().filter(|cover| cover.kind.hides()).find(applies);
        match (hidden.or_else(|| covers().find(|cover| !cover.kind.hides())), grant) {
            _ if path != Path::new("/") && is_reserved(path) => Rule::Kernel,
            (Some(cover), _) => Rule::Cover(cover),
            (None, Some(grant)) => Rule::Grant(grant),
            (None, None) => Rule::Nothing,
        }
    }
}

#[cfg(test)]
mod tests {
    use sandboxd_protocol::sandboxes::Access;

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
