//! Finds the repository of a linked worktree or a submodule, which lies outside the workspace.
//!
//! The `.git` file that points there is workspace content, so it counts only if the repository points back.

use std::path::{Path, PathBuf};

use crate::profile::read_text;

pub struct Repository {
    /// What a commit writes to. Free of links.
    pub dir: PathBuf,
    /// The files that the host's git executes or is steered by.
    pub protect: Vec<PathBuf>,
}

pub fn repository(workspace: &Path) -> Option<Repository> {
    let pointer = workspace.join(".git");
    // Through a link, another worktree's pointer would pass for this one's.
    pointer.symlink_metadata().ok().filter(|metadata| metadata.is_file())?;
    let follow = |from: &Path, written: &str| from.join(written.trim_end_matches('\n')).canonicalize().ok();
    let git_dir = follow(workspace, read_text(&pointer).ok()?.strip_prefix("gitdir: ")?)?;
    let dir = match read_text(&git_dir.join("gitdir")) {
        Ok(back) => {
            let worktrees = git_dir.parent().filter(|parent| parent.ends_with("worktrees"))?;
            let points_back = git_dir.join(back.trim_end_matches('\n')).parent()?.canonicalize().ok()? == workspace;
            points_back.then_some(worktrees.parent()?)?
        }
        Err(_) => {
            let config = read_text(&git_dir.join("config")).ok()?;
            let (.., back) = settings(&config).find(|(section, key, _)| section == "core" && key == "worktree")?;
            (follow(&git_dir, back)? == workspace).then_some(git_dir.as_path())?
        }
    };
    // A pointer and its answer could both have been written in here, to pass for a repository just above.
    if git_dir.starts_with(workspace) || workspace.starts_with(dir) || !dir.join("objects").is_dir() {
        return None;
    }
    let own = ["commondir", "gitdir", "config.worktree"].map(|name| git_dir.join(name));
    let protect = [pointer, dir.join("hooks"), dir.join("config")].into_iter().chain(own).collect();
    Some(Repository { dir: dir.to_owned(), protect })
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
