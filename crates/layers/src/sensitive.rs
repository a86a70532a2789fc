//! Which changed paths the host may execute, or obey, without anyone asking it to.

use sandboxd_protocol::files::FileType;

use crate::entry::{self, Entry};
use crate::git::repository::{Kind, Repository};
use crate::path::RelPath;
use crate::tree::Tree;

/// Files and directories, at any depth, that shells, editors, agents and hook managers load by themselves.
const LOADED: &[&str] = &[
    ".agents",
    ".aider.conf.yml",
    ".bash_login",
    ".bash_logout",
    ".bash_profile",
    ".bashrc",
    ".cargo",
    ".claude",
    ".codex",
    ".continue",
    ".cursor",
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals.el",
    ".direnv",
    ".envrc",
    ".exrc",
    ".gdbinit",
    ".gemini",
    ".gitconfig",
    ".githooks",
    ".gitmodules",
    ".helix",
    ".hg",
    ".husky",
    ".idea",
    ".jj",
    ".kiro",
    ".lazy.lua",
    ".lefthook.yml",
    ".lldbinit",
    ".mcp.json",
    ".mise.toml",
    ".nvim.lua",
    ".nvimrc",
    ".opencode",
    ".pre-commit-config.yaml",
    ".profile",
    ".ripgreprc",
    ".roo",
    ".vimrc",
    ".vscode",
    ".windsurf",
    ".zed",
    ".zlogin",
    ".zprofile",
    ".zshenv",
    ".zshrc",
    "lefthook.yml",
    "mise.toml",
    "opencode.json",
    "opencode.jsonc",
    "sbx.toml",
];

/// Under `.git`, only what is known to be plain data is not sensitive.
const GIT_DATA_DIRECTORIES: &[&str] = &["logs", "objects", "refs", "reftable", "rr-cache"];
const GIT_DATA_FILES: &[&str] = &[
    "auto_merge",
    "commit_editmsg",
    "description",
    "exclude",
    "fetch_head",
    "gc.log",
    "head",
    "index",
    "merge_mode",
    "merge_msg",
    "merge_rr",
    "orig_head",
    "packed-refs",
    "refs",
    "shallow",
    "squash_msg",
    "tag_editmsg",
];
/// A submodule may be named `objects`, so these are sensitive even in what looks like a data directory.
const GIT_SETTINGS: &[&str] = &[
    "alternates",
    "attributes",
    "commondir",
    "config",
    "config.worktree",
    "gitdir",
    "hooks",
    "http-alternates",
    "rebase-apply",
    "rebase-merge",
    "sequencer",
];

/// The built-in list, and the paths that a profile protects.
pub struct Rules {
    protect: Vec<RelPath>,
}

impl Rules {
    pub fn new(protect: &[String]) -> Self {
        Self { protect: protect.iter().filter_map(|path| RelPath::parse(path.as_bytes())).collect() }
    }

    /// `is_changed` says whether another path changes along with this one.
    pub fn cover(
        &self,
        path: &RelPath,
        kind: FileType,
        host: &mut Tree,
        is_changed: impl Fn(&RelPath) -> bool,
    ) -> bool {
        let protected = self.protect.iter().any(|protected| {
            !protected.is_top() && path.is_within(protected) || kind == FileType::Symlink && protected.is_within(path)
        });
        // Git takes any directory with a HEAD for a repository, and obeys its configuration.
        let setting = if path.parent().name() == b"hooks" { path.parent() } else { path.clone() };
        let head = setting.parent().join(b"HEAD");
        let bare_repository = matches!(setting.name(), b"config" | b"commondir" | b"hooks")
            && git_directory(path).is_none()
            && (is_changed(&head) || host.node(&head).is_ok_and(|node| node.is_some()));
        protected || bare_repository || is_sensitive(path, kind)
    }
}

pub fn mark(entries: &mut [Entry], repositories: &[Repository], host: &mut Tree, protect: &[String]) {
    let rules = Rules::new(protect);
    for index in 0..entries.len() {
        let Entry { path, old, new, .. } = &entries[index];
        let kind = new.or(*old).unwrap_or_default().kind;
        entries[index].sensitive = rules.cover(path, kind, host, |other| entry::position(entries, other).is_some());
    }
    // These tell git where else to find objects and parents, in a bare repository too.
    for repository in repositories.iter().filter(|repository| repository.kind == Kind::Host) {
        for part in ["info", "objects"].map(|name| repository.part(entries, name)) {
            for entry in &mut entries[part] {
                entry.sensitive |= matches!(entry.path.name(), b"alternates" | b"grafts")
                    || entry.new.is_some_and(|new| new.kind == FileType::Symlink);
            }
        }
    }
}

/// The `.git` that a path is at or beneath.
pub fn git_directory(path: &RelPath) -> Option<RelPath> {
    let depth = path.names().position(|name| name.eq_ignore_ascii_case(b".git"))?;
    path.prefixes().nth(depth)
}

/// Case is ignored, as some filesystems do.
fn is_sensitive(path: &RelPath, kind: FileType) -> bool {
    let lowered = path.lossy().to_lowercase();
    let names: Vec<_> = lowered.split('/').collect();
    if let Some(git) = names.iter().rposition(|name| *name == ".git") {
        return is_loaded(&names[..git]) || !is_git_data(&names[git + 1..], kind);
    }
    is_loaded(&names)
}

/// Packages often ship their authors' editor settings, which nothing loads from there.
fn is_loaded(names: &[&str]) -> bool {
    let mut own = names.iter().take_while(|name| !matches!(**name, "node_modules" | "site-packages"));
    own.any(|name| LOADED.contains(name) || name.ends_with(".code-workspace"))
}

fn is_git_data(names: &[&str], kind: FileType) -> bool {
    match (kind, names) {
        (FileType::Directory, _) => true,
        (FileType::File, ["refs" | "logs", _, ..]) => true,
        (FileType::File, [.., "info", "grafts"]) => false,
        (FileType::File, [.., "hooks", name]) => name.ends_with(".sample"),
        (FileType::File, [directories @ .., name]) => {
            !names.iter().any(|name| GIT_SETTINGS.contains(name))
                && (GIT_DATA_FILES.contains(name) || directories.iter().any(|name| GIT_DATA_DIRECTORIES.contains(name)))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_host_executes_is_sensitive_and_a_commit_is_not() {
        let check = |path: &str, kind| is_sensitive(&RelPath::parse(path.as_bytes()).unwrap(), kind);
        let sensitive = ".git .git/config .git/commondir .git/hooks/pre-commit .GIT/hooks/index a/.git/config \
            .git/modules/objects/config .git/modules/refs/hooks/post-checkout .git/objects/info/alternates \
            .git/modules/logs/info/grafts \
            .git/rebase-merge/git-rebase-todo .git/unheard-of a/.envrc sbx.toml .vscode/tasks.json node_modules/a/.git/config";
        for path in sensitive.split(' ') {
            assert!(check(path, FileType::File), "{path}");
        }
        let plain = "src/config .git/index .git/HEAD .git/objects/ab/cd .git/refs/heads/config .git/logs/HEAD \
            .git/modules/a/refs/heads/grafts \
            .git/modules/a/index .git/hooks/update.sample .gitignore node_modules/a/.vscode/settings.json";
        for path in plain.split(' ') {
            assert!(!check(path, FileType::File), "{path}");
        }
        assert!(check(".git/objects", FileType::Symlink) && check(".vscode", FileType::Symlink));
    }
}
