//! A search's `glob`. Unlike ripgrep's, it only narrows: it never brings back an ignored file.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use ignore::overrides::{Override, OverrideBuilder};
use sandboxd_protocol::{Error, Result, text};

pub struct Glob {
    matcher: Override,
    excludes: bool,
}

impl Glob {
    pub fn new(glob: Option<&str>) -> Result<Self> {
        let glob = glob.unwrap_or_default();
        let (negation, rest) = glob.strip_prefix('!').map_or(("", glob), |rest| ("!", rest));
        // The syntax is that of a line of `.gitignore`, in which these would match nothing.
        let rest = rest.strip_prefix("./").map_or(rest.to_owned(), |rest| format!("/{rest}"));
        let (start, end) = (if rest.starts_with('#') { "\\" } else { "" }, if rest.ends_with('/') { "**" } else { "" });
        let line = if negation.is_empty() { format!("{start}{rest}{end}") } else { format!("!{rest}") };
        let matcher = OverrideBuilder::new(".").add(&line).and_then(|builder| builder.build());
        let invalid = |cause: ignore::Error| {
            Error::invalid(format!("`glob` is refused: {}", text::shorten(&text::escape(cause.to_string()), 500)))
        };
        Ok(Self { matcher: matcher.map_err(invalid)?, excludes: !negation.is_empty() })
    }

    /// `directory` is as results have it, and its first `top` bytes are the search's `path`. A glob may leave those out.
    pub fn admits(&self, directory: &[u8], top: usize, name: &[u8], is_dir: bool) -> bool {
        if self.matcher.is_empty() {
            return true;
        }
        let shown = &[directory, name].concat();
        let admits = |path: &[u8]| !self.matcher.matched(OsStr::from_bytes(path), is_dir).is_ignore();
        match top {
            0 => admits(shown),
            _ if self.excludes => admits(&shown[top..]) && admits(shown),
            _ => admits(&shown[top..]) || admits(shown),
        }
    }
}
