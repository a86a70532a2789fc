//! What one layer may cost as it is unpacked: entries, steps along paths, and room on disk.

use sandboxd_protocol::{Error, Result};

use crate::limits::{self, check_room};
use crate::messages::Unpack;

/// What a directory takes, and the unit of a file's content.
pub const DISK_BLOCK: u64 = 4096;

pub struct Budget {
    most_entries: u64,
    entries: u64,
    steps: u64,
    bytes: u64,
    room: u64,
    allowance: u64,
}

impl Budget {
    pub fn new(&Unpack { extent, room, allowance, .. }: &Unpack) -> Self {
        let by_size = extent.map_or(limits::ENTRIES, |extent| extent.length / limits::BLOB_BYTES_PER_ENTRY);
        let most_entries = limits::ENTRIES.min(limits::FREE_ENTRIES + by_size);
        Self { most_entries, entries: 0, steps: 0, bytes: 0, room, allowance }
    }

    pub fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        check("entries", self.entries, self.most_entries)
    }

    pub fn count_step(&mut self) -> Result<()> {
        self.steps += 1;
        check("steps through links", self.steps, self.most_entries * limits::STEPS_PER_ENTRY)
    }

    /// Before this much is written.
    pub fn charge(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes.div_ceil(DISK_BLOCK).saturating_mul(DISK_BLOCK));
        check_room(self.bytes, self.room, self.allowance)
    }
}

fn check(what: &str, count: u64, most: u64) -> Result<()> {
    if count <= most {
        return Ok(());
    }
    Err(Error::limit(format!("there are more {what} than the limit of {most} for a layer of this size")))
}
