//! What a command would inherit from its shell, beside its standard streams and its variables.
//!
//! The command is the daemon's child and not ours, so each of these is sent or relayed. No descriptor is handed over.

pub mod descriptors;
pub mod job;
pub mod make;
pub mod missing;
pub mod resources;

use std::ffi::OsString;

use anyhow::Result;

use self::descriptors::Descriptors;
use self::missing::Complaints;

/// What an attached command has of this process. The default is nothing.
#[derive(Default)]
pub struct Inherited {
    /// Whether it stops and continues with this process, as one job.
    pub job_control: bool,
    pub descriptors: Descriptors,
    pub complaints: Complaints,
}

impl Inherited {
    /// `asked` are the descriptors that `--fd` names.
    pub fn for_command(words: &[OsString], asked: &[u16]) -> Result<Self> {
        let descriptors = Descriptors::take(words, asked)?;
        Ok(Self { job_control: job::has_shell(), descriptors, complaints: Complaints::after_checking(words) })
    }
}
