//! Lets a setter act as the thread that made a call, in a sandbox that has more than one user.

use std::io::Read;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Gid, Uid};
use rustix::thread::CapabilitySet;
use sandbox_core::confine::privileges;
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::limits;

/// What decides a thread's access to files.
#[derive(Serialize, Deserialize)]
pub struct Rights {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    capabilities: u64,
    umask: u32,
}

impl Rights {
    pub fn of(caller: Caller) -> Result<Self> {
        let mut bytes = Vec::new();
        let file = std::fs::File::from(caller.entry("status", OFlags::RDONLY)?);
        file.take(limits::STATUS_BYTES).read_to_end(&mut bytes).map_err(|_| Errno::SRCH)?;
        Self::parse(&String::from_utf8_lossy(&bytes)).ok_or(Errno::PERM)
    }

    fn parse(status: &str) -> Option<Self> {
        let words = |key| Some(status.split('\n').find_map(|line| line.strip_prefix(key))?.split_whitespace());
        // The fourth id is the one for files.
        let id = |key| words(key)?.nth(3)?.parse().ok();
        Some(Self {
            uid: id("Uid:")?,
            gid: id("Gid:")?,
            groups: words("Groups:")?.map(|group| group.parse().ok()).collect::<Option<_>>()?,
            capabilities: u64::from_str_radix(words("CapEff:")?.next()?, 16).ok()?,
            umask: u32::from_str_radix(words("Umask:")?.next()?, 8).ok()?,
        })
    }

    /// For this process, for good.
    pub fn assume(&self) -> Result<()> {
        // Root has the groups of the sandbox's caller, which have no number here.
        if (self.uid, self.gid) != (0, 0) {
            rustix::thread::set_thread_groups(&Vec::from_iter(self.groups.iter().copied().map(Gid::from_raw)))?;
            rustix::thread::set_thread_res_gid(None, Gid::from_raw(self.gid), None)?;
            rustix::thread::set_thread_res_uid(None, Uid::from_raw(self.uid), None)?;
        }
        rustix::process::umask(Mode::from(self.umask));
        privileges::raise_only(CapabilitySet::from_bits_retain(self.capabilities)).map_err(|_| Errno::PERM)
    }
}
