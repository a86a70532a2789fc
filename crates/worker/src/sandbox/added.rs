//! What a sandbox was given while it ran, for when it starts again. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use sandboxd_policy::NamedGrant;
use sandboxd_protocol::spec::{NetworkMode, Spec};

#[derive(Debug, Default)]
pub struct Added {
    /// All since the sandbox was created. They are kept beside its spec.
    pub grants: BTreeSet<NamedGrant>,
    pub allow: BTreeSet<String>,
    pub hosts: BTreeMap<String, String>,
    /// The caller's variables that name an upstream proxy. They are not stored for a sandbox with no network.
    pub proxies: BTreeMap<String, String>,
    /// With `allow`, a new start would also reach the hosts of its built-in profile.
    pub uncovers_hosts: bool,
}

impl Added {
    /// Puts the hosts in `spec`.
    pub fn apply(&self, spec: &mut Spec) {
        let allow = &mut spec.network.allow;
        allow.extend(Vec::from_iter(self.allow.iter().filter(|host| !allow.contains(host)).cloned()));
        spec.network.hosts.extend(self.hosts.clone());
        if !self.allow.is_empty() {
            spec.network.mode = Some(NetworkMode::Allowlist);
            spec.caller_env.iter_mut().for_each(|variables| variables.extend(self.proxies.clone()));
        }
    }
}
