//! Finds the repository of a linked worktree or a submodule, which lies outside the workspace.
//!
//! The `.git` file that points there is workspace content, so it counts only if the repository points back.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbox_core::text_file::read_text;
use sandboxd_layers::parse_gitfile;

/// What follows from a workspace's `.git` file. It is empty if `.git` is missing or is not a regular file.
#[derive(Default)]
pub struct Gitfile {
    /// The repository outside the workspace, free of links, if it points back. Commits write to it.
    pub repository: Option<PathBuf>,
    /// The files that decide what the host's git executes: hooks, configuration, and the pointers to them.
    pub protect: Vec<PathBuf>,
}

/// Reads the `.git` file once, so that the grant and the protected paths agree on where it leads.
pub fn read_gitfile(workspace: &Path) -> Gitfile {
    let path = workspace.join(".git");
    // Through a link, another worktree's `.git` file would pass for this one's.
    if !path.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
        return Gitfile::default();
    }
    let follow = |text: String| workspace.join(OsStr::from_bytes(parse_gitfile(text.as_bytes())?)).canonicalize().ok();
    let Some(git_dir) = read_text(&path).ok().and_then(follow) else {
        return Gitfile { repository: None, protect: vec![path] };
    };
    let hooks_and_config = |dir: &Path| ["hooks", "config"].map(|name| dir.join(name));
    // A command could have written both ends of a pointer that stays in the workspace, so it earns no grant. The
    // host's git still follows it.
    if git_dir.starts_with(workspace) {
        return Gitfile { repository: None, protect: [path].into_iter().chain(hooks_and_config(&git_dir)).collect() };
    }
    let repository = verified_repository(workspace, &git_dir);
    let mut protect = Vec::new();
    if let Some(repository) = &repository {
        protect.extend(hooks_and_config(repository));
        protect.extend(["commondir", "gitdir", "config.worktree"].map(|name| git_dir.join(name)));
    }
    protect.push(path);
    Gitfile { repository, protect }
}

/// The repository that `git_dir` belongs to, if its `gitdir` file or its `core.worktree` names `workspace`.
fn verified_repository(workspace: &Path, git_dir: &Path) -> Option<PathBuf> {
    let dir = match read_text(&git_dir.join("gitdir")) {
        Ok(back) => {
            let worktrees = git_dir.parent().filter(|parent| parent.ends_with("worktrees"))?;
            let points_back = git_dir.join(back.trim_end_matches('\n')).parent()?.canonicalize().ok()? == workspace;
            points_back.then_some(worktrees.parent()?)?
        }
        Err(_) => {
            let config = read_text(&git_dir.join("config")).ok()?;
            let (.., back) = settings(&config).find(|(section, key, _)| section == "core" && key == "worktree")?;
            (git_dir.join(back).canonicalize().ok()? == workspace).then_some(git_dir)?
        }
    };
    // Granting a repository that contains the workspace would widen the workspace.
    (!workspace.starts_with(dir) && dir.join("objects").is_dir()).then(|| dir.to_owned())
}

/// The section, key and raw value of each line of a git configuration, with the names in lower case.
pub fn settings(text: &str) -> impl Iterator<Item = (String, String, &str)> {
    let mut section = String::new();
    text.lines().filter_map(move |line| {
        let mut line = line.trim();
        if let Some((name, rest)) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
            (section, line) = (name.trim().to_lowercase(), rest);
        }
        let (key, value) = line.split_once('=')?;
        Some((section.clone(), key.trim().to_lowercase(), value.trim()))
    })
}
