//! Finds the repository of a linked worktree or a submodule, which lies outside the workspace.
//!
//! The `.git` file that points there is workspace content, so it counts only if the repository points back.

use std::path::{Path, PathBuf};

use sandbox_core::text_file::read_text;

pub struct Repository {
    /// What a commit writes to. Free of links.
    pub dir: PathBuf,
    /// The files that the host's git executes or is steered by.
    pub protect: Vec<PathBuf>,
}

pub fn repository(workspace: &Path) -> Option<Repository> {
    let git_dir = pointed_to(workspace)?;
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
    let protect = [dir.join("hooks"), dir.join("config")].into_iter().chain(own).collect();
    Some(Repository { dir: dir.to_owned(), protect })
}

/// A `.git` that is a file, and the hooks and configuration that it leads to inside the workspace.
///
/// They are guarded whether or not the pointer is believed, since the host's git follows it.
pub fn steering(workspace: &Path) -> Vec<PathBuf> {
    let inside = pointed_to(workspace).filter(|git_dir| git_dir.starts_with(workspace));
    let files = inside.into_iter().flat_map(|git_dir| ["hooks", "config"].map(|name| git_dir.join(name)));
    pointer(workspace).into_iter().chain(files).collect()
}

/// Through a link, another worktree's pointer would pass for this one's.
fn pointer(workspace: &Path) -> Option<PathBuf> {
    Some(workspace.join(".git")).filter(|path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_file()))
}

fn pointed_to(workspace: &Path) -> Option<PathBuf> {
    follow(workspace, read_text(&pointer(workspace)?).ok()?.strip_prefix("gitdir: ")?)
}

fn follow(from: &Path, written: &str) -> Option<PathBuf> {
    from.join(written.trim_end_matches('\n')).canonicalize().ok()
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
