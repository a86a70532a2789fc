//! Notes that a sandbox's files are being set to a snapshot's. They are in several directories, so that takes several
//! steps. Whoever finds the note takes them all again before the sandbox is used.

use std::fs;

use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::{Held, Store};

pub(super) const RESTORING: &str = ".restoring-";

impl Store {
    /// If this fails, nothing has changed.
    pub fn begin_restore(&self, sandbox_id: &str, held: &Held) -> Result<()> {
        let written = self.write(held.record.clone());
        written.and_then(|(_, path)| fs::rename(path, self.record_path(&file(sandbox_id)))).step("note the restore")
    }

    pub fn unfinished_restore(&self, sandbox_id: &str) -> Result<Option<Held>> {
        self.open_record(&file(sandbox_id))
    }

    /// There may be no note.
    pub fn end_restore(&self, sandbox_id: &str) -> Result<()> {
        match self.release(&file(sandbox_id)) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
            released => released.step("end the restore"),
        }
    }
}

fn file(sandbox_id: &str) -> String {
    format!("{RESTORING}{sandbox_id}")
}
