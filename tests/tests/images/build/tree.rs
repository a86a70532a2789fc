//! Lists all that is in an image's layers. A sandbox would cover some of it with files of its own.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::mount::{MountFlags, UnmountFlags};
use sandboxd_tests::{World, unshare_mounts};
use serde_json::Value;

use super::describe;
use crate::handmade::digest;
use crate::stored::store_dir;

/// By path: the mode in octal with the type, the owner, and a link's target or a file's content.
pub type Tree = BTreeMap<String, String>;

pub fn of_image(world: &World, name: &str) -> Tree {
    let (store, id) = (store_dir(world), describe(world, name)["image_id"].take());
    let read = |path: &str| serde_json::from_slice::<Value>(&fs::read(store.join(path)).unwrap()).unwrap();
    let index = read("index.json");
    let entry = index["images"].as_array().unwrap().iter().find(|entry| entry["id"] == id).unwrap();
    let record = read(&format!("records/{}", entry["record"].as_str().unwrap()));
    let layers = record["layers"].as_array().unwrap().iter().rev();
    let layers = layers.map(|layer| format!("{}/layers/{}/upper:", store.display(), layer["key"].as_str().unwrap()));
    let (empty, root) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let options = CString::new(format!("userxattr,lowerdir={}{}", String::from_iter(layers), empty.path().display()));
    let inside = |kind: usize, id: u32| match u64::from(id) {
        id if id == record["ids"]["root"][kind] => 0,
        id => id - record["ids"]["range"][kind].as_u64().unwrap() + 1,
    };
    let list = || {
        unshare_mounts();
        rustix::mount::mount("overlay", root.path(), "overlay", MountFlags::RDONLY, &*options.unwrap()).unwrap();
        let tree = of_directory(root.path(), inside);
        rustix::mount::unmount(root.path(), UnmountFlags::DETACH).unwrap();
        tree
    };
    std::thread::scope(|scope| scope.spawn(list).join().unwrap())
}

/// `inside` turns a uid (0) or a gid (1) of the host's into the image's.
pub fn of_directory(root: &Path, inside: impl Fn(usize, u32) -> u64) -> Tree {
    let (mut tree, mut waiting) = (Tree::new(), vec![root.to_owned()]);
    while let Some(dir) = waiting.pop() {
        for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
            let found = path.symlink_metadata().unwrap();
            let content = match found.file_type() {
                kind if kind.is_symlink() => path.read_link().unwrap().display().to_string(),
                kind if kind.is_file() && found.len() > 1000 => digest(&fs::read(&path).unwrap()),
                kind if kind.is_file() => String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned(),
                _ => String::new(),
            };
            let line = format!("{:o} {}:{} {content}", found.mode(), inside(0, found.uid()), inside(1, found.gid()));
            tree.insert(format!("/{}", path.strip_prefix(root).unwrap().display()), line);
            waiting.extend(found.is_dir().then_some(path));
        }
    }
    tree
}

/// A line for each path that differs: as `after` has it, or `gone`.
pub fn changes(before: &Tree, after: &Tree) -> Vec<String> {
    let changed = after.iter().filter(|(path, line)| before.get(*path) != Some(line));
    let gone = before.keys().filter(|path| !after.contains_key(*path)).map(|path| format!("{path} gone"));
    changed.map(|(path, line)| format!("{path} {line}").trim_end_matches(' ').to_owned()).chain(gone).collect()
}

/// What the image `built` has changed in `small`.
pub fn built_changes(world: &World) -> Vec<String> {
    changes(&of_image(world, "small"), &of_image(world, "built"))
}
