//! Looks up the owner that `--chown` or `USER` names, in the `/etc/passwd` and `/etc/group` of the helper's root.

use std::fs::File;
use std::io::Read;

use rustix::fs::{CWD, Mode, OFlags};
use sandboxd_protocol::{Error, Result};

use crate::limits;

/// `named` is `USER[:GROUP]`. As in BuildKit, a name alone has its own group, and a number alone the group of that number.
pub fn find_owner(named: &str) -> Result<(u64, u64)> {
    let (user, group) = named.split_once(':').unwrap_or((named, ""));
    let (uid, own_group) = find("/etc/passwd", "user", user)?;
    Ok((uid, if group.is_empty() { own_group.unwrap_or(uid) } else { find("/etc/group", "group", group)?.0 }))
}

/// The third and the fourth field of an entry.
fn find(path: &str, kind: &str, name: &str) -> Result<(u64, Option<u64>)> {
    if let Ok(id) = if matches!(name, "" | "root") { Ok(0) } else { name.parse() } {
        return Ok((id, None));
    }
    let mut table = Vec::new();
    if let Ok(file) = rustix::fs::openat(CWD, path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) {
        let _ = File::from(file).take(limits::ACCOUNT_FILE_BYTES).read_to_end(&mut table);
    }
    let ids = |line: &str| {
        let mut ids = line.strip_prefix(name)?.strip_prefix(':')?.split(':').skip(1).map(|id| id.parse().ok());
        Some((ids.next()??, ids.next().flatten()))
    };
    let missing =
        || Error::not_found(format!("the image's {path} has no {kind} `{name}`; add it first, or give a number"));
    String::from_utf8_lossy(&table).lines().find_map(ids).ok_or_else(missing)
}
