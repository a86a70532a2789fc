//! The seccomp filters, which `build.rs` compiles from the files in `profiles/`.

use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

#[derive(Debug, Clone, Copy)]
pub enum Filter {
    /// For init and every command: `seccomp.toml`.
    Sandbox,
    /// In its place where commands may make namespaces and mounts: `seccomp-nested.toml`.
    Nested,
    /// In its place for a sandbox with a system of its own: `seccomp-system.toml`.
    System,
    /// Added for a command that may write: `seccomp-reaper.toml`, with a listener in the place of its refusals.
    ReaperNotified,
    /// The same where there can be no listener.
    ReaperRefused,
    /// Added for a command that may only read: `seccomp-reader.toml`.
    Reader,
    /// For the terminal helper: `seccomp-terminal.toml`.
    Terminal,
    /// For the proxy helper: `seccomp-proxy.toml`.
    Proxy,
    /// For the registry helper: `seccomp-registry.toml`.
    Registry,
    /// For the store helper: `seccomp-store.toml`.
    Store,
    /// Added for a system that has no user but its root: `seccomp-one-id.toml`.
    OneId,
}

impl Filter {
    /// Its BPF instructions.
    pub fn program(self) -> &'static [u8] {
        match self {
            Self::Sandbox => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp.bpf")),
            Self::Nested => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-nested.bpf")),
            Self::ReaperNotified => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-reaper-notified.bpf")),
            Self::ReaperRefused => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-reaper.bpf")),
            Self::Reader => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-reader.bpf")),
            Self::Terminal => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-terminal.bpf")),
            Self::Proxy => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-proxy.bpf")),
            Self::Registry => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-registry.bpf")),
            Self::System => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-system.bpf")),
            Self::Store => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-store.bpf")),
            Self::OneId => include_bytes!(concat!(env!("OUT_DIR"), "/seccomp-one-id.bpf")),
        }
    }
}

/// Adds a filter to this thread, and to the threads and processes that it starts.
pub fn load(filter: Filter) -> Result<()> {
    crate::sys::load_seccomp(filter.program())
        .step("load the seccomp filter")
        .map_err(|error| error.advise("the kernel needs CONFIG_SECCOMP_FILTER"))
}
