//! The standard library's ways to look at a file, each recorded as one of the policy's [`inputs`].

#![allow(clippy::disallowed_methods)]

use std::fs::{DirEntry, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use crate::inputs::{self, Interest, checked};
use crate::paths;

pub fn metadata(path: &Path) -> io::Result<Metadata> {
    note_through_links(path, Interest::Attributes);
    checked(path.metadata())
}

pub fn exists(path: &Path) -> bool {
    metadata(path).is_ok()
}

pub fn is_dir(path: &Path) -> bool {
    metadata(path).is_ok_and(|found| found.is_dir())
}

pub fn symlink_metadata(path: &Path) -> io::Result<Metadata> {
    note_through_links(path, Interest::Attributes);
    checked(path.symlink_metadata())
}

pub fn canonicalize(path: &Path) -> io::Result<PathBuf> {
    note_through_links(path, Interest::Attributes);
    checked(path.canonicalize())
}

pub fn read_dir(dir: &Path) -> io::Result<impl Iterator<Item = DirEntry> + use<>> {
    note_through_links(dir, Interest::Entries);
    Ok(checked(dir.read_dir())?.flat_map(checked))
}

/// What a directory has, or nothing if it cannot be read.
pub fn entries(dir: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    read_dir(dir).into_iter().flatten()
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    note_through_links(path, Interest::Content);
    checked(std::fs::read(path))
}

/// As [`sandbox_core::text_file::read_text`].
pub fn read_text(path: &Path) -> io::Result<String> {
    note_through_links(path, Interest::Content);
    checked(sandbox_core::text_file::read_text(path))
}

fn note_through_links(path: &Path, interest: Interest<'_>) {
    if path.is_relative() {
        inputs::note(path, interest);
    } else if inputs::is_recording() {
        // It must not look at a remote filesystem, on which recording stops.
        let goes_on = |part: &Path| {
            inputs::note(part, Interest::Attributes);
            inputs::is_recording()
        };
        // It fails for a loop of links, which is then all that there is to note.
        paths::walk_trusting(path, goes_on).iter().for_each(|(real, _)| inputs::note(real, interest));
    }
}
