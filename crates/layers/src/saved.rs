//! Puts a copy on saved layers: seals its upper directory, and takes it back to an earlier state.

use std::os::fd::{AsFd, BorrowedFd};

use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use crate::{Layer, base, disk, history, rebuild};

impl Layer {
    /// Replaces the base by one that shows the same.
    pub fn set_base(&self, keys: &[String]) -> Result<()> {
        let _guard = self.lock();
        self.refuse_interrupted()?;
        self.top_of(keys)?;
        self.checks.interrupt();
        base::write(&self.directory, keys).step("store the sandbox's saved layers").map_err(disk::blame_state)
    }

    /// Turns the upper directory into the saved layer `key`, unless it is empty. No process may be in the sandbox, and
    /// the overlay may not be used again.
    pub fn seal(&self, key: &str) -> Result<bool> {
        let _guard = self.lock();
        self.refuse_interrupted()?;
        if self.has_empty_upper()? {
            return Ok(false);
        }
        let (directory, layers) = (self.directory.as_fd(), self.saved_layers()?);
        let pushed = base::push(directory, directory, layers.as_fd(), key);
        pushed.step("save the sandbox's changes").map_err(disk::blame_state).map(|()| true)
    }

    /// Puts what the copy knows of the host's past in the empty directory `into`, in constant time.
    pub fn save_history(&self, into: BorrowedFd<'_>) -> Result<()> {
        let _guard = self.lock();
        self.refuse_interrupted()?;
        history::link(self.directory.as_fd(), into).step("save the sandbox's baseline").map_err(disk::blame_state)
    }

    /// Empties the upper directory, and takes this base and the history that [`Self::save_history`] saved. The overlay
    /// must be unmounted. If it is interrupted, it must be run again before any other use.
    pub fn reset(&self, workspace: BorrowedFd<'_>, base: &[String], history: BorrowedFd<'_>) -> Result<()> {
        let _guard = self.lock();
        let top = self.top_of(base)?;
        self.checks.interrupt();
        self.pages.clear();
        self.checks.set_large(false);
        self.finish_interrupted(workspace)?;
        // The base comes first if there is room, so that an interrupted reset does not look like an untouched copy.
        let early = base::write(&self.directory, base);
        let reset = || {
            rebuild::empty_upper(self, workspace, top.as_ref())?;
            early.or_else(|_| base::write(&self.directory, base))?;
            history::link(history, self.directory.as_fd())
        };
        reset().step("restore the sandbox's changes").map_err(disk::blame_state)
    }
}
