//! Says which rule decides a path's access, and which flag allows more. Nothing here does I/O.
//!
//! No flag is offered for a directory that holds secrets, or for one around such a directory.

use std::path::{Path, PathBuf};

use sandboxd_protocol::sandboxes::{Access, Explanation};
use sandboxd_protocol::text;

use crate::view::{Cover, CoverKind, Grant, GrantKind, Moved, Rule, SECRETS_IN_HOME, SettingsCopy, View};

/// Directories with secrets at any depth.
const SECRETS: [&str; 3] = ["/run/secrets", "/etc/ssh", "/etc/ssl/private"];

/// Directories in which each entry holds all that one user or one service keeps, secrets too.
const OWNERS: [&str; 3] = ["/home", "/run/user", "/var/lib"];

/// A flag with its path, as a person would type it.
pub fn flag(name: &str, path: &Path) -> String {
    format!("{name} {}", text::quote(&path.to_string_lossy()))
}

impl View {
    /// Whether a hint may name a path for a grant.
    pub fn can_offer(&self, path: &Path) -> bool {
        let hidden = || self.covers.iter().filter(|cover| cover.kind.hides());
        let is_public = path.extension().is_some_and(|it| it == "pub") || path.ends_with("known_hosts");
        let owners = Vec::from_iter(OWNERS.map(PathBuf::from).into_iter().chain([self.home.join(".config")]));
        let filtered = self.settings.iter().filter(|copy| !copy.left_out.is_empty()).map(|copy| copy.source.clone());
        let mut secrets = (SECRETS.into_iter().chain(["/root"]).map(PathBuf::from).chain(owners.clone()))
            .chain(SECRETS_IN_HOME.map(|dir| self.home.join(dir)))
            .chain(hidden().filter(|cover| cover.kind == CoverKind::DefaultHide).map(|cover| cover.path.clone()))
            .chain(filtered);
        let is_among =
            |cover: &Cover| path.starts_with(&cover.path) && !(is_public && cover.kind == CoverKind::DefaultHide);
        !secrets.any(|secret| secret.starts_with(path))
            && !hidden().any(is_among)
            && (is_public || !SECRETS.iter().any(|dir| path.starts_with(dir)))
            && !owners.iter().any(|dir| path.parent() == Some(dir))
    }

    /// The path that `--rw` has to name so that commands can change `path`, which they see read-only.
    pub fn to_make_writable<'a>(&'a self, path: &'a Path) -> Option<&'a Path> {
        let candidates = match self.rule(path) {
            Rule::Cover(Cover { path: top, kind: CoverKind::DefaultProtect | CoverKind::GitConfig }) => {
                return Some(top);
            }
            // A grant of a whole system directory is not ID-mapped, so root's commands still could not write to it.
            Rule::Grant(grant @ Grant { is_system: true, .. }) => [Some(path).filter(|path| *path != grant.path), None],
            Rule::Grant(grant) => [Some(&*grant.path), Some(path)],
            _ => [None, None],
        };
        candidates.into_iter().flatten().find(|path| *path == self.workspace || self.can_offer(path))
    }

    /// As [`Self::explain`], for a path of the sandbox's. `locate` follows the links in one of the host's.
    pub fn explain_inside(&self, path: &Path, locate: impl Fn(&Path) -> PathBuf) -> Explanation {
        let target = path.to_string_lossy().into_owned();
        let (access, rule, hint) = match (self.on_host(path), self.mount_at(path), &self.moved_workspace) {
            (Some(on_host), _, None) => return self.explain(&locate(&on_host)),
            (Some(on_host), ..) => return Explanation { target, ..self.explain(&locate(&on_host)) },
            (None, Some(Moved { from, to, is_writable }), _) => (
                if *is_writable { Access::Write } else { Access::Read },
                format!(
                    "filesystem.mounts or --mount shows {} at {}, less what is hidden or protected in it",
                    from.display(),
                    to.display()
                ),
                (!is_writable).then(|| "leave out its `:ro` to let commands change it".to_owned()),
            ),
            (None, _, Some(Moved { from, to, .. })) if path.starts_with(from) && self.is_from_host(from) => {
                (Access::None, format!("the workspace is shown at {}", to.display()), None)
            }
            (None, ..) => (Access::Private, "the sandbox has its own copy of its image".to_owned(), None),
        };
        Explanation { target, access, rule, hint }
    }

    pub fn explain(&self, path: &Path) -> Explanation {
        let show = || {
            Some(if self.can_offer(path) {
                format!(
                    "`{}` shows the host's, and `{}` lets commands change it",
                    flag("--ro", path),
                    flag("--rw", path)
                )
            } else {
                "the host's may have secrets in it, so grant only the part that is needed".to_owned()
            })
        };
        let lift = || self.to_make_writable(path).map(|path| format!("`{}` lifts that", flag("--rw", path)));
        let (access, rule, hint) = match (self.rule(path), self.copy_of(path)) {
            (_, Some(copy)) => {
                explain_copy(copy, if self.is_from_host(&copy.at) { Access::Read } else { Access::Private })
            }
            (Rule::Kernel, _) if self.devices.iter().any(|device| device == path) => {
                (Access::Write, format!("filesystem.devices or --device grants {}", path.display()), None)
            }
            (Rule::Kernel, _) => {
                let device = sandbox_core::plan::can_be_device(path).then(|| flag("--device", path));
                let hint = device.map(|flag| format!("`{flag}` grants a device of the host's"));
                (Access::Private, "the sandbox has its own /proc, /sys and /dev".to_owned(), hint)
            }
            (Rule::Nothing, _) => (Access::None, "no grant covers it".to_owned(), show()),
            (Rule::Cover(Cover { path: top, kind }), _) => {
                let (at, own) = (top.display(), Some("remove that entry to lift it".to_owned()));
                let (rule, hint) = match kind {
                    CoverKind::DefaultProtect => {
                        (format!("filesystem.protect keeps {at} read-only, as the host later executes it"), lift())
                    }
                    CoverKind::Protect => (format!("your filesystem.protect keeps {at} read-only"), own),
                    CoverKind::GitConfig => {
                        (format!("commands change a copy of {at}, and only harmless keys reach the host"), lift())
                    }
                    CoverKind::Filtered => (format!("{at} is a copy without secrets"), None),
                    CoverKind::DefaultHide => (
                        format!("filesystem.hide covers {at}, as it holds secrets"),
                        Some(match self.can_offer(path) {
                            true => format!("`{}` shows this one public file", flag("--ro", path)),
                            false => "do the step that needs them outside the sandbox".to_owned(),
                        }),
                    ),
                    CoverKind::Hide if self.secret_paths.iter().any(|secret| path.starts_with(secret)) => (
                        format!("{at} has one of the sandbox's secrets, or is your SSH agent"),
                        Some("use the secret's variable, or $SSH_AUTH_SOCK".to_owned()),
                    ),
                    CoverKind::Hide => (format!("your filesystem.hide or --hide covers {at}"), own),
                    CoverKind::RootOnly => (format!("only root may read {at}"), None),
                    CoverKind::Daemon => (format!("{at} is the daemon's own, and is hidden whatever is granted"), None),
                };
                let access = if *kind == CoverKind::GitConfig { Access::Private } else { Access::Read };
                (if kind.hides() { Access::None } else { access }, rule, hint)
            }
            (Rule::Grant(Grant { path: top, kind, .. }), _) => {
                let at = top.display();
                let read_only = |key: &str| (Access::Read, format!("{key} shows {at} read-only"), lift());
                match kind {
                    GrantKind::SystemCopy => {
                        (Access::Private, format!("the sandbox has a copy of what anyone may read in {at}"), None)
                    }
                    GrantKind::System => read_only("filesystem.system"),
                    GrantKind::Toolchain => read_only("filesystem.toolchains, PATH or a tool's setting"),
                    GrantKind::Read => read_only("filesystem.read or --ro"),
                    GrantKind::ReadOnlyWorkspace => read_only("filesystem.workspace_access"),
                    GrantKind::Cache => {
                        (Access::Private, format!("filesystem.caches shows {at}, and never changes the host's"), lift())
                    }
                    GrantKind::PrivateCache => {
                        (Access::Private, format!("the workspace has its own cache {at}"), show())
                    }
                    GrantKind::Private => (Access::Private, format!("the sandbox has its own {at}"), show()),
                    GrantKind::NamedHome => (Access::Private, format!("the sandbox has a named home at {at}"), show()),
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

    /// The copy that commands get in place of the host's file at `path`.
    pub fn copy_of(&self, path: &Path) -> Option<&SettingsCopy> {
        let is_filtered = matches!(self.rule(path), Rule::Cover(cover) if cover.kind == CoverKind::Filtered);
        let copy = self.settings.iter().find(|copy| copy.source == path || copy.at == path);
        copy.filter(|_| is_filtered || !self.is_from_host(path))
    }
}

fn explain_copy(
    SettingsCopy { source, at, left_out }: &SettingsCopy,
    access: Access,
) -> (Access, String, Option<String>) {
    let place = if source == at { String::new() } else { format!(" at {}", at.display()) };
    let rule = format!("the sandbox has a copy of {}{place}", source.display());
    if left_out.is_empty() {
        return (access, format!("{rule}, with all of its settings"), None);
    }
    let rule = format!("{rule}, without what holds a secret or cannot be told from one: {}", left_out.join(", "));
    (access, rule, Some("set what is needed in the project or with -e; a grant of the file shows all of it".to_owned()))
}
