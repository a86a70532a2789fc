//! A scratch state directory, and trees written and shown as lines of text.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, XattrFlags};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    /// From now on, modes bind the calling thread and those that it starts, even root's.
    pub fn new() -> Self {
        let mut sets = capabilities(None).unwrap();
        sets.effective = CapabilitySet::empty();
        set_capabilities(None, sets).unwrap();
        let scratch = Self(tempfile::tempdir().unwrap());
        fs::create_dir(scratch.state()).unwrap();
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn state(&self) -> PathBuf {
        self.path("state")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let (parent, name) = (self.0.path().parent().unwrap(), self.0.path().file_name().unwrap());
        sandboxd_layers::remove_all(File::open(parent).unwrap(), name.to_str().unwrap()).unwrap();
    }
}

/// Each entry is `file=content`, `directory/`, `link->target`, or a path and then `whiteout`, `opaque`, `fifo`,
/// `hole SIZE` or `mode OCTAL`.
pub fn make(top: &Path, entries: &[&str]) {
    for entry in entries {
        let end = entry.find(['=', '-', ' ']).unwrap_or(entry.len());
        let path = top.join(&entry[..end]);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let node = |kind| rustix::fs::mknodat(CWD, &path, kind, Mode::RUSR, 0).unwrap();
        match entry[end..].split(' ').collect::<Vec<_>>()[..] {
            [""] => fs::create_dir_all(&path).unwrap(),
            ["", "whiteout"] => node(FileType::CharacterDevice),
            ["", "fifo"] => node(FileType::Fifo),
            ["", "opaque"] => {
                fs::create_dir_all(&path).unwrap();
                rustix::fs::setxattr(&path, "user.overlay.opaque", b"y", XattrFlags::empty()).unwrap();
            }
            ["", "hole", size] => File::create(&path).unwrap().set_len(size.parse().unwrap()).unwrap(),
            ["", "mode", mode] => {
                fs::set_permissions(&path, Permissions::from_mode(u32::from_str_radix(mode, 8).unwrap())).unwrap();
            }
            [link] if link.starts_with("->") => symlink(&link[2..], &path).unwrap(),
            _ => fs::write(&path, &entry[end + 1..]).unwrap(),
        }
    }
}

/// The files, links and empty directories beneath `top`, as `make` takes them.
pub fn show(top: &Path) -> String {
    let mut shown = Vec::new();
    for entry in fs::read_dir(top).unwrap().map(Result::unwrap) {
        let (name, kind) = (entry.file_name().into_string().unwrap(), entry.file_type().unwrap());
        if kind.is_dir() {
            shown.extend(show(&entry.path()).split(' ').map(|rest| format!("{name}/{rest}")));
        } else if kind.is_symlink() {
            shown.push(format!("{name}->{}", fs::read_link(entry.path()).unwrap().display()));
        } else if kind.is_file() {
            shown.push(format!("{name}={}", fs::read_to_string(entry.path()).unwrap().trim_end_matches('\0')));
        } else {
            shown.push(format!("{name}?"));
        }
    }
    shown.sort();
    shown.join(" ")
}

pub fn mode(path: &Path) -> u32 {
    fs::symlink_metadata(path).unwrap().mode() & 0o7777
}
