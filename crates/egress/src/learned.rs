//! The hosts that a sandbox has reached under `learn`. The worker keeps them, so that they outlive a proxy.

use std::collections::BTreeSet;

use sandboxd_protocol::network::LearnedHosts;

use crate::host::Target;
use crate::limits::MAX_LEARNED;

#[derive(Default)]
pub struct Learned(BTreeSet<String>);

impl Learned {
    /// Takes `HOST:PORT` from a proxy. People paste the result into a profile, so anything else is dropped.
    pub fn add(&mut self, target: &str) {
        if self.0.len() < MAX_LEARNED {
            self.0.extend(Target::parse(target).map(|target| target.entry()));
        }
    }

    pub fn hosts(&self) -> LearnedHosts {
        let allow: Vec<String> = self.0.iter().cloned().collect();
        // An entry has no character that TOML would need escaped.
        let lines: String = allow.iter().map(|entry| format!("  \"{entry}\",\n")).collect();
        let profile = if allow.is_empty() { String::new() } else { format!("[network]\nallow = [\n{lines}]\n") };
        LearnedHosts { allow, profile }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_host_with_a_port_is_learned() {
        let mut learned = super::Learned::default();
        for target in ["a.test:443", "[2001:db8::1]:22", "b.test", "c\"]\n[filesystem]\nread = [\"/:80"] {
            learned.add(target);
        }
        assert_eq!(learned.hosts().allow, ["[2001:db8::1]:22", "a.test"]);
    }
}
