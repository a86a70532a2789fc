//! Finds a workspace's git repository, and the files in it that decide what the host's git executes.
//!
//! A `.git` file or link is workspace content, so the repository that it names is granted only if that points back.

mod config_copy;
mod signing;
mod watch;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use sandboxd_layers::parse_gitfile;
use sandboxd_settings::repository::Base;

pub(crate) use self::config_copy::CONFIG_COPIES;
pub use self::config_copy::{ConfigCopy, Uncovered};
pub use self::signing::CommitLog;
pub use self::watch::{WATCHED_FILES, Watch};
use crate::host_files::{self, read_text};
use crate::limits;
use crate::paths::{self, Link, is_dir, kind, read_line, subdirectories};
use crate::view::View;

/// The large directories of a git directory, in which no submodule can be.
const OWN_DIRECTORIES: [&str; 8] = ["objects", "refs", "logs", "hooks", "info", "lfs", "rr-cache", "reftable"];

/// Its paths are free of links.
#[derive(Debug, Default, Clone)]
pub struct Repository {
    /// What git takes for the workspace's git directory.
    pub git_dir: Option<PathBuf>,
    /// The directory with the objects, hooks and configuration. It differs from `git_dir` in a linked worktree.
    pub common_dir: Option<PathBuf>,
    /// `common_dir`, if it is outside the workspace and points back.
    pub verified: Option<PathBuf>,
    /// The files that lead git from the workspace to `common_dir`.
    pub pointers: Vec<PathBuf>,
    /// `.git`, if it is a link.
    pub link: Option<Link>,
}

impl Repository {
    pub fn of(workspace: &Path) -> Self {
        let path = workspace.join(".git");
        let own = |dir: PathBuf| Self { git_dir: Some(dir.clone()), common_dir: Some(dir), ..Self::default() };
        match kind(&path) {
            Ok(FileType::Directory) => own(path),
            Ok(FileType::RegularFile) => {
                let target =
                    read_line(&path).and_then(|line| Some(OsStr::from_bytes(parse_gitfile(&line)?).to_owned()));
                let mut found = target.map(|target| Self::at(workspace, &workspace.join(target))).unwrap_or_default();
                found.pointers.push(path);
                found
            }
            Ok(FileType::Symlink) => {
                let link = paths::read_link(&path).ok().map(|target| Link { at: path.clone(), target });
                Self { link, ..Self::at(workspace, &path) }
            }
            Err(_) if is_repository(workspace) => own(workspace.to_owned()),
            _ => Self::default(),
        }
    }

    /// A link to another worktree's `.git` file is not followed further, as that file would pass for this one's.
    fn at(workspace: &Path, git_dir: &Path) -> Self {
        let Some(git_dir) = host_files::canonicalize(git_dir).ok().filter(|dir| is_dir(dir)) else {
            return Self::default();
        };
        let main = git_dir.parent().filter(|parent| parent.ends_with("worktrees")).and_then(Path::parent);
        let (common_dir, back, pointers) = match main.zip(read_line(&git_dir.join("gitdir"))) {
            Some((main, back)) => {
                let back = git_dir.join(OsStr::from_bytes(&back)).parent().map(Path::to_owned);
                (main, back, ["commondir", "gitdir", "config.worktree"].map(|name| git_dir.join(name)).into())
            }
            None => (&*git_dir, config(&git_dir.join("config")).and_then(|it| worktree(&it, &git_dir)), Vec::new()),
        };
        // A command could have written both ends of a pointer that stays in the workspace, so it earns no grant.
        let is_verified = !git_dir.starts_with(workspace)
            && back.is_some_and(|back| host_files::canonicalize(&back).is_ok_and(|back| back == workspace))
            && host_files::is_dir(&common_dir.join("objects"));
        let common_dir = Some(common_dir.to_owned());
        let verified = common_dir.clone().filter(|_| is_verified);
        Self { git_dir: Some(git_dir), common_dir, verified, pointers, link: None }
    }

    /// The git directories that commands can change: the repository's, and its submodules'. Also returns whether those
    /// are all. `visit` is called on each directory before it is read.
    pub fn git_dirs(&self, view: &View, visit: &mut dyn FnMut(&Path)) -> (Vec<PathBuf>, bool) {
        let is_writable = |dir: &&PathBuf| view.grant(dir).is_some_and(|grant| grant.kind.writes_through());
        let Some(common_dir) = self.common_dir.as_ref().filter(is_writable) else { return (Vec::new(), true) };
        let mut found = vec![common_dir.clone()];
        let mut waiting = Vec::new();
        for top in [common_dir].into_iter().chain(self.git_dir.iter().filter(|dir| *dir != common_dir)) {
            visit(top);
            waiting.extend(Some(top.join("modules")).filter(|modules| is_dir(modules)));
        }
        // A submodule's name can have slashes in it. Its `config` marks it, as no command can have removed that.
        for _ in 0..limits::MODULE_DIRECTORIES {
            let Some(dir) = waiting.pop().filter(|_| found.len() <= limits::SUBMODULES) else { break };
            visit(&dir);
            let is_git_dir = kind(&dir.join("config")).is_ok_and(|kind| kind != FileType::Directory);
            let is_own = |below: &PathBuf| {
                is_git_dir && OWN_DIRECTORIES.iter().any(|name| below.ends_with(name)) && !is_repository(below)
            };
            waiting.extend(subdirectories(&dir).filter(|below| !is_own(below)).take(limits::MODULE_DIRECTORIES));
            found.extend(is_git_dir.then_some(dir));
        }
        let is_complete = waiting.is_empty() && found.len() <= limits::SUBMODULES;
        found.sort();
        (found, is_complete)
    }

    /// What git needs for this repository and the sandbox does not show, each with the flag that would grant it. The
    /// workspace's content chose these paths, so only a person can decide on them.
    pub fn unseen_parts(&self, view: &View) -> Vec<(&'static str, PathBuf)> {
        let Some(common_dir) = self.common_dir.as_ref().filter(|dir| is_repository(dir)) else { return Vec::new() };
        let (mut parts, mut waiting) = (vec![("--rw", common_dir.clone())], vec![common_dir.join("objects")]);
        while let Some(objects) = waiting.pop().filter(|_| parts.len() <= limits::ALTERNATES) {
            let listed = read_text(&objects.join("info/alternates")).unwrap_or_default();
            for line in listed.lines().filter(|line| !line.starts_with('#')).take(limits::ALTERNATES) {
                let written = paths::normalise(&objects.join(line));
                if written.ends_with("objects") && host_files::is_dir(&written.join("pack")) {
                    parts.push(("--ro", written.clone()));
                    waiting.push(written);
                }
            }
        }
        parts.retain(|(_, path)| !view.is_from_host(path));
        parts
    }
}

/// The linked worktrees that lie inside their repository's directory.
pub(crate) fn worktrees_in(repository: &Path) -> Vec<PathBuf> {
    let worktree = |entry: PathBuf| {
        let pointer = paths::normalise(&entry.join(OsStr::from_bytes(&read_line(&entry.join("gitdir"))?)));
        let is_there = pointer.starts_with(repository) && pointer.ends_with(".git") && kind(&pointer).is_ok();
        Some(pointer.parent().filter(|_| is_there)?.to_owned())
    };
    subdirectories(&repository.join("worktrees")).filter_map(worktree).collect()
}

/// The files that a git directory's configuration includes, and the `.git` file that leads to it from its worktree.
pub(crate) fn steering_files(base: &Base, git_dir: &Path, home: &Path) -> Vec<PathBuf> {
    let included = |base: &Base, dir: &Path| -> Vec<PathBuf> {
        let paths = base.values("include", "path").chain(base.values("includeif", "path"));
        let paths = paths.map(|path| path.strip_prefix("~/").map_or_else(|| dir.join(path), |rest| home.join(rest)));
        paths.map(|path| paths::normalise(&path)).take(limits::GIT_INCLUDES).collect()
    };
    let mut files = included(base, git_dir);
    for index in 0..limits::GIT_INCLUDES {
        let Some(file) = files.get(index).cloned() else { break };
        files.extend(config(&file).zip(file.parent()).iter().flat_map(|(base, dir)| included(base, dir)));
    }
    files.truncate(limits::GIT_INCLUDES);
    let pointer = worktree(base, git_dir).map(|dir| paths::normalise(&dir.join(".git")));
    files.extend(pointer.filter(|pointer| kind(pointer) == Ok(FileType::RegularFile)));
    files
}

fn config(path: &Path) -> Option<Base> {
    Base::new(read_text(path).ok()?.as_bytes()).ok()
}

fn worktree(config: &Base, git_dir: &Path) -> Option<PathBuf> {
    config.values("core", "worktree").last().map(|path| git_dir.join(path))
}

pub(crate) fn is_repository(dir: &Path) -> bool {
    kind(&dir.join("HEAD")).is_ok() && kind(&dir.join("objects")).is_ok() && kind(&dir.join("refs")).is_ok()
}
