//! Paths as text. No link is looked at.

/// Without `.`, `..` and spare slashes, and with none at either end. `..` goes no higher than the start.
pub fn clean(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => _ = names.pop(),
            name => names.push(name),
        }
    }
    names.join("/")
}

/// `path` as seen from the directory `from`, with a slash at its start.
pub fn absolute(from: &str, path: &str) -> String {
    format!("/{}", if path.starts_with('/') { clean(path) } else { clean(&format!("{from}/{path}")) })
}
