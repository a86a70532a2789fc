//! Directory trees as JSON lines, with what git cannot hold: whiteouts, the overlay's attributes, owners and times.
//!
//! No archive can give a file its inode number or change time back, and a stored copy records both of the host's
//! files. So unpacking translates those numbers, and changes nothing else.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

type Time = (i64, i64);

#[derive(Serialize, Deserialize)]
struct Entry {
    path: PathBuf,
    mode: u32,
    owner: (u32, u32),
    inode: u64,
    modified: Time,
    changed: Time,
    /// Of a file, or a link's target.
    content: String,
    attributes: BTreeMap<String, Vec<u8>>,
}

/// `path`, which is from `top`, and all beneath it.
pub fn pack(top: &Path, path: &Path) -> String {
    let (full, mut children) = (top.join(path), Vec::new());
    let stat = full.symlink_metadata().unwrap();
    let content = match FileType::from_raw_mode(stat.mode()) {
        FileType::RegularFile => fs::read_to_string(&full).unwrap(),
        FileType::Symlink => full.read_link().unwrap().to_str().unwrap().to_owned(),
        _ => String::new(),
    };
    if stat.is_dir() {
        children.extend(full.read_dir().unwrap().map(|child| path.join(child.unwrap().file_name())));
        children.sort();
    }
    let entry = Entry {
        path: path.to_owned(),
        mode: stat.mode(),
        owner: (stat.uid(), stat.gid()),
        inode: stat.ino(),
        modified: (stat.mtime(), stat.mtime_nsec()),
        changed: changed(&stat),
        content,
        attributes: overlay_attributes(&full),
    };
    let beneath: String = children.iter().map(|child| pack(top, child)).collect();
    format!("{}\n{beneath}", serde_json::to_string(&entry).unwrap())
}

pub fn unpack(top: &Path, archive: &str) {
    let entries: Vec<Entry> = archive.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    entries.iter().for_each(|entry| create(&top.join(&entry.path), entry));
    for entry in &entries {
        let time = Timespec { tv_sec: entry.modified.0, tv_nsec: entry.modified.1 };
        let times = Timestamps { last_access: time, last_modification: time };
        rustix::fs::utimensat(CWD, top.join(&entry.path), &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    }
    let on_host = entries.iter().filter(|entry| entry.path.starts_with("workspace"));
    let host: Vec<_> = on_host.map(|entry| (entry, top.join(&entry.path).symlink_metadata().unwrap())).collect();
    for entry in entries.iter().filter(|it| it.path.ends_with("baseline.json") || it.path.ends_with("journal.json")) {
        let mut record = entry.content.parse().unwrap();
        translate(&mut record, &host);
        fs::write(top.join(&entry.path), record.to_string()).unwrap();
    }
}

fn create(path: &Path, entry: &Entry) {
    let kind = FileType::from_raw_mode(entry.mode);
    match kind {
        FileType::Directory => fs::create_dir_all(path).unwrap(),
        FileType::RegularFile => fs::write(path, &entry.content).unwrap(),
        FileType::Symlink => symlink(&entry.content, path).unwrap(),
        // A whiteout is the character device 0:0.
        _ => rustix::fs::mknodat(CWD, path, kind, Mode::empty(), 0).unwrap(),
    }
    lchown(path, Some(entry.owner.0), Some(entry.owner.1)).unwrap();
    if kind != FileType::Symlink {
        fs::set_permissions(path, fs::Permissions::from_mode(entry.mode)).unwrap();
    }
    for (name, value) in &entry.attributes {
        rustix::fs::lsetxattr(path, name, value, XattrFlags::empty()).unwrap();
    }
}

/// Makes each record of a host's file, which has an `inode`, as true of the unpacked file as it was of the packed one.
/// The baseline's instant, `since`, moves to just after the unpacking.
fn translate(record: &mut Value, host: &[(&Entry, Metadata)]) {
    if let Some((then, now)) = host.iter().find(|(then, _)| record["inode"] == then.inode) {
        record["inode"] = json!(now.ino());
        if record["changed"] == json!(then.changed) {
            record["changed"] = json!(changed(now));
        }
    }
    if let Some(since) = record.get_mut("since") {
        let (seconds, nanoseconds) = host.iter().map(|(_, now)| changed(now)).max().unwrap();
        *since = json!([seconds, nanoseconds + 1]);
    }
    match record {
        Value::Object(fields) => fields.values_mut().for_each(|field| translate(field, host)),
        Value::Array(items) => items.iter_mut().for_each(|item| translate(item, host)),
        _ => {}
    }
}

fn changed(stat: &Metadata) -> Time {
    (stat.ctime(), stat.ctime_nsec())
}

fn overlay_attributes(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut names = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap();
    let read = |name: &str| {
        let mut value = [0; 4096];
        let length = rustix::fs::lgetxattr(path, name, &mut value[..]).unwrap();
        (name.to_owned(), value[..length].to_vec())
    };
    str::from_utf8(&names[..length]).unwrap().split('\0').filter(|name| name.contains(".overlay.")).map(read).collect()
}
