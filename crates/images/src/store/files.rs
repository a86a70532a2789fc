//! The few ways in which the store reads and writes its own files.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde::Serialize;

pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The names in a directory. None if it is missing.
pub fn names(path: &Path) -> io::Result<Vec<String>> {
    let entries = if_present(fs::read_dir(path))?.into_iter().flatten();
    entries.filter_map(|entry| entry.map(|entry| entry.file_name().into_string().ok()).transpose()).collect()
}

/// Makes a directory that a system's root user can read, which for root's worker is another user.
pub fn make_readable(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
        _ => fs::set_permissions(path, Permissions::from_mode(0o755)),
    }
}

pub fn write_json(path: &Path, value: &impl Serialize) -> io::Result<File> {
    let mut file = File::create(path)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    Ok(file)
}

/// Notes a use. If this fails, the file only seems older than it is.
pub fn touch(path: &Path) {
    let _ = File::open(path).and_then(|file| file.set_modified(std::time::SystemTime::now()));
}

pub fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn new_name() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
