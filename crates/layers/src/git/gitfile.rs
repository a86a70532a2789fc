//! Parses the `.git` file of a linked worktree or a submodule, which gitrepository-layout(5) calls a gitfile.
//!
//! It does no I/O: a sandbox can write such a file, and each caller has its own safe way to open one.

/// The path of the git directory, as it is written. A relative one starts at the directory that holds the file.
///
/// As in git, only line ends are trimmed: a trailing space is part of the path.
pub fn parse_gitfile(content: &[u8]) -> Option<&[u8]> {
    let mut path = content.strip_prefix(b"gitdir: ")?;
    while let [rest @ .., b'\n' | b'\r'] = path {
        path = rest;
    }
    Some(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_is_the_one_that_git_follows() {
        for (content, path) in [
            ("gitdir: ../a/.git/worktrees/b\n", Some("../a/.git/worktrees/b")),
            ("gitdir: /a\r\n\n", Some("/a")),
            ("gitdir: /a \n", Some("/a ")),
            ("gitdir:/a", None),
            ("/a\n", None),
        ] {
            assert_eq!(parse_gitfile(content.as_bytes()), path.map(str::as_bytes), "{content:?}");
        }
    }
}
