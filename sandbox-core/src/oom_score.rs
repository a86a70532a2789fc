//! Keeps the OOM killer away from init, whose death would end the whole sandbox.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::process::DumpableBehavior;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use crate::confine::privileges;
use crate::plan::Privilege;

/// Init's `oom_score_adj`, through which its children are made the OOM killer's first choice.
///
/// A non-dumpable process cannot open its own, so init raises its score for the moment of each fork.
/// In that moment only size tells init from its children, so it first makes itself smaller than any reaper.
pub struct OomScore {
    file: File,
    own: i32,
}

impl OomScore {
    pub fn open(privilege: Privilege) -> Result<Self> {
        const PATH: &str = "/proc/self/oom_score_adj";
        if privilege == Privilege::Rootless {
            // Only the user who owns the daemon could use this moment.
            rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).step("open init's OOM score")?;
        }
        let file = File::options().read(true).write(true).open(PATH);
        privileges::forbid_tracing()?;
        let file = file.step("open init's OOM score")?;
        let own = io::read_to_string(&file).step("read init's OOM score")?.trim().parse().unwrap_or(0);
        Ok(Self { file, own })
    }

    /// Runs `body`, which forks, with the score that init's children are to have.
    pub fn raised<T>(&self, body: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let set = |score: i32| self.file.write_at(score.to_string().as_bytes(), 0);
        set((self.own.max(0) + 500).min(1000))?;
        let result = body();
        set(self.own).and(result)
    }
}

impl AsFd for OomScore {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
