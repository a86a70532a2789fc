//! Names the disk that a write found full.

use std::path::Path;

use sandboxd_policy::{Grant, GrantKind, STATE};
use sandboxd_protocol::processes::{Denial, DenialKind};
use sandboxd_protocol::values::Size;

use super::rules::Rules;

/// A disk with less room than this counts as full.
const LEAST_FREE_BYTES: u64 = 1 << 20;

/// For a write beneath `grant` that found no room.
pub fn no_space(rules: &Rules, grant: &Grant, target: &str) -> Option<Denial> {
    let hint = match grant.kind {
        GrantKind::SystemCopy => return Some(system_full(rules, target)),
        GrantKind::Private if rules.view.system.is_some() && grant.path != Path::new("/dev/shm") => {
            return Some(system_full(rules, target));
        }
        GrantKind::Private | GrantKind::PrivateCache | GrantKind::Cache => {
            return Some(private_directories_full(rules, target));
        }
        GrantKind::Copy => format!(
            "a copy's changes are kept in the daemon's state directory, {}, whose disk is full; \
            make room there, or drop some changes with `sbx discard`",
            rules.state_dir.display()
        ),
        GrantKind::NamedHome => format!(
            "a named home is kept in the daemon's state directory, {}, whose disk is full; \
            make room there, as with `sbx prune`",
            rules.state_dir.display()
        ),
        GrantKind::Workspace | GrantKind::Write => {
            format!("the host's disk that holds {} is full; make room there", grant.path.display())
        }
        _ => return None,
    };
    Some(Denial { kind: DenialKind::File, target: target.to_owned(), hint })
}

/// For a write to an unknown path: a disk of the host's that the sandbox can write to, and that is full now.
pub fn full_disk(rules: &Rules, target: &str) -> Option<Denial> {
    let is_full = |grant: &&Grant| {
        let disk = rustix::fs::statvfs(if grant.kind.writes_through() { &grant.path } else { Path::new(STATE) });
        disk.is_ok_and(|disk| {
            (disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < LEAST_FREE_BYTES)
                || (disk.f_files > 0 && disk.f_favail == 0)
        })
    };
    let is_on_disk = |grant: &&Grant| grant.kind.is_writable() || grant.kind == GrantKind::NamedHome;
    no_space(rules, rules.view.grants.iter().filter(is_on_disk).find(is_full)?, target)
}

pub fn system_full(rules: &Rules, target: &str) -> Denial {
    let hint = match rules.enforced.disk {
        Some(bytes) => format!("the sandbox's disk holds {}; `--disk` raises that", Size::Bytes(bytes)),
        None => format!(
            "the system's changes are kept in the daemon's state directory, {}, whose disk is full; make room there, as \
            with `sbx prune`",
            rules.state_dir.display()
        ),
    };
    Denial { kind: DenialKind::File, target: target.to_owned(), hint }
}

pub fn private_directories_full(rules: &Rules, target: &str) -> Denial {
    let size = Size::Bytes(rules.enforced.tmp);
    let hint = format!("/tmp and the other private directories hold {size} together; `--tmp-size` raises that");
    Denial { kind: DenialKind::File, target: target.to_owned(), hint }
}
