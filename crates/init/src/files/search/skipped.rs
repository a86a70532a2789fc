//! The words for what a search has to leave out.

use std::io;

use sandboxd_protocol::text;

/// An entry of a result's `skipped`.
pub fn problem(path: &[u8], cause: &str) -> String {
    format!("{}: {cause}", text::shorten(&text::escape(path), 300))
}

pub fn describe(cause: io::Error) -> String {
    cause.raw_os_error().map_or_else(|| cause.to_string(), |errno| nix::Error::from_raw(errno).desc().to_lowercase())
}
