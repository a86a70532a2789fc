//! The layers that a process puts on itself, each checked as it goes on.

pub mod landlock;
pub mod privileges;
pub mod reader;

use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

/// Loads the allow-list of `profiles/seccomp.toml`.
pub fn load_seccomp() -> Result<()> {
    crate::sys::load_seccomp(include_bytes!(concat!(env!("OUT_DIR"), "/seccomp.bpf")))
        .step("load the seccomp filter")
        .map_err(|error| error.advise("the kernel needs CONFIG_SECCOMP_FILTER"))
}
