//! What must hold of the readers of git's objects for any bytes. The fuzz target calls this, which panics if it does not.

use std::fs::File;
use std::io::Write;
use std::time::Instant;

use rustix::fs::{MemfdFlags, memfd_create};

use super::commit::Commit;
use super::compare::parse_tree;
use super::pack;
use crate::limits::{COMMITS_TIME, MAX_OBJECT_BYTES, MAX_PARENTS};

/// `bytes` are read as an object, as an index, and as a pack with an object at `offset`.
pub fn objects(bytes: &[u8], offset: u64) {
    let mut file = File::from(memfd_create("pack", MemfdFlags::CLOEXEC).expect("a file can be made"));
    file.write_all(bytes).expect("it can be written");
    drop(pack::find(&file, &[offset as u8; 20]));
    let packed = pack::read(&file, &file, offset, 20, Instant::now() + COMMITS_TIME);
    for content in packed.iter().map(|(_, content)| &content[..]).chain([bytes]) {
        assert!(content.len() <= 2 * MAX_OBJECT_BYTES);
        assert!(Commit::parse(content).is_none_or(|it| it.parents.len() <= MAX_PARENTS && !it.subject.contains('\n')));
        assert!(parse_tree(content, 20).iter().flatten().all(|(name, _)| name != b".." && !name.contains(&b'/')));
    }
}
