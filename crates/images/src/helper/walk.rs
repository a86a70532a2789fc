//! Deletes and measures trees of any depth, with no recursion and few descriptors. It follows no link.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RawDir};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

pub fn open_directory(parent: impl AsFd, name: impl Arg) -> Result<OwnedFd> {
    fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

pub fn empty_root() -> Result<()> {
    empty(open_directory(CWD, "/")?)
}

/// A file with several names counts once. A sandbox may be changing the tree, so what has gone is left out.
pub fn measure_root() -> Result<u64> {
    let (root, mut linked) = (open_directory(CWD, "/")?, HashSet::new());
    let bytes = |stat: &fs::Stat| u64::try_from(stat.st_blocks).unwrap_or(0).saturating_mul(512);
    let mut sum = bytes(&fs::fstat(&root)?);
    let visit = |dir: BorrowedFd<'_>, name: &CStr| {
        let Ok(stat) = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) else { return Ok(Next::Skip) };
        let is_directory = FileType::from_raw_mode(stat.st_mode).is_dir();
        if is_directory || stat.st_nlink == 1 || linked.insert(stat.st_ino) {
            sum = sum.saturating_add(bytes(&stat));
        }
        Ok(if is_directory { Next::Enter } else { Next::Skip })
    };
    walk(root, visit, |_, _| Ok(())).map(|()| sum)
}

/// Removes a name with all that is beneath it. It may be missing.
pub fn remove(parent: &OwnedFd, name: &[u8]) -> Result<()> {
    if unlink(parent.as_fd(), name)? == Next::Enter {
        empty(open_directory(parent, name)?)?;
        fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?;
    }
    Ok(())
}

fn empty(dir: OwnedFd) -> Result<()> {
    walk(dir, |dir, name| unlink(dir, name), |dir, name| fs::unlinkat(dir, name, AtFlags::REMOVEDIR))
}

fn unlink(dir: BorrowedFd<'_>, name: impl Arg) -> Result<Next> {
    match fs::unlinkat(dir, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(Next::Skip),
        Err(Errno::ISDIR) => Ok(Next::Enter),
        Err(errno) => Err(errno),
    }
}

#[derive(PartialEq, Eq)]
enum Next {
    Enter,
    Skip,
}

/// Calls `visit` for each name, and `leave` for each directory that is done or cannot be opened. It climbs back by `..`,
/// which is safe only because nothing leads out of the helper's root.
fn walk(
    mut dir: OwnedFd,
    mut visit: impl FnMut(BorrowedFd<'_>, &CStr) -> Result<Next>,
    mut leave: impl FnMut(BorrowedFd<'_>, &CStr) -> Result<()>,
) -> Result<()> {
    let mut list = |dir: &OwnedFd| {
        let mut to_enter = Vec::new();
        for_each_name(dir, |name| {
            to_enter.extend((visit(dir.as_fd(), name)? == Next::Enter).then(|| name.to_owned()));
            Ok(())
        })?;
        Ok(to_enter)
    };
    let mut waiting = list(&dir)?;
    // The name of each directory that has been entered, with its siblings that have not.
    let mut above: Vec<(CString, Vec<CString>)> = Vec::new();
    loop {
        if let Some(name) = waiting.pop() {
            match open_directory(&dir, &name) {
                Ok(child) => dir = child,
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => {
                    leave(dir.as_fd(), &name)?;
                    continue;
                }
                Err(errno) => return Err(errno),
            }
            above.push((name, std::mem::replace(&mut waiting, list(&dir)?)));
        } else if let Some((name, siblings)) = above.pop() {
            (dir, waiting) = (open_directory(&dir, "..")?, siblings);
            leave(dir.as_fd(), &name)?;
        } else {
            return Ok(());
        }
    }
}

/// `dir` has not been read before.
pub fn for_each_name(dir: &OwnedFd, mut each: impl FnMut(&CStr) -> Result<()>) -> Result<()> {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(entry) = entries.next() {
        match entry {
            Ok(entry) if [c".", c".."].contains(&entry.file_name()) => {}
            Ok(entry) => each(entry.file_name())?,
            Err(Errno::NOENT) => break,
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}
