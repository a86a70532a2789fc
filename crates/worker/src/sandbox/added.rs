//! What a sandbox was given while it ran, as additions to its spec for when it starts again. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use sandboxd_protocol::spec::{NetworkMode, Spec};

#[derive(Debug, Default)]
pub struct Added {
    pub read: Vec<String>,
    pub write: Vec<String>,
    pub allow: BTreeSet<String>,
    pub hosts: BTreeMap<String, String>,
    /// The caller's variables that name an upstream proxy. They are not stored for a sandbox with no network.
    pub proxies: BTreeMap<String, String>,
}

impl Added {
    pub fn apply(&self, spec: &mut Spec) {
        // No grant can be taken back, so one that the host has removed must not keep the sandbox from starting.
        spec.filesystem.read_if_present.extend_from_slice(&self.read);
        spec.filesystem.write_if_present.extend_from_slice(&self.write);
        let allow = &mut spec.network.allow;
        allow.extend(Vec::from_iter(self.allow.iter().filter(|host| !allow.contains(host)).cloned()));
        spec.network.hosts.extend(self.hosts.clone());
        if !self.allow.is_empty() {
            spec.network.mode = Some(NetworkMode::Allowlist);
            spec.caller_env.iter_mut().for_each(|variables| variables.extend(self.proxies.clone()));
        }
    }
}
