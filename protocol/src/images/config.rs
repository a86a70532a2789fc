//! An image's configuration: what a Dockerfile sets beside files.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Sandboxes use `env`, `user` and `working_dir`. The rest is for clients, and for builds on the image.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImageConfig {
    /// Each as `NAME=value`.
    pub env: Vec<String>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// What runs an instruction in shell form. Empty for `/bin/sh -c`.
    pub shell: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// Such as `80/tcp`.
    #[schemars(with = "Vec<String>")]
    pub exposed_ports: BTreeSet<String>,
    #[schemars(with = "Vec<String>")]
    pub volumes: BTreeSet<String>,
    pub stop_signal: Option<String>,
    pub healthcheck: Option<Healthcheck>,
    /// Instructions that a build on this image starts with.
    pub on_build: Vec<String>,
    /// From `MAINTAINER`.
    pub author: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Healthcheck {
    /// `NONE`, or `CMD` and a program with its arguments, or `CMD-SHELL` and a line.
    pub test: Vec<String>,
    pub interval_ms: Option<u64>,
    pub timeout_ms: Option<u64>,
    pub start_period_ms: Option<u64>,
    pub start_interval_ms: Option<u64>,
    pub retries: Option<u32>,
}

impl ImageConfig {
    /// Every string in it.
    pub fn texts(&self) -> impl Iterator<Item = &String> {
        let lists = [&self.env, &self.entrypoint, &self.cmd, &self.shell, &self.on_build].into_iter().flatten();
        lists
            .chain([&self.user, &self.working_dir, &self.stop_signal, &self.author].into_iter().flatten())
            .chain(self.labels.iter().flat_map(|(name, value)| [name, value]))
            .chain(self.exposed_ports.iter().chain(&self.volumes))
            .chain(self.healthcheck.iter().flat_map(|healthcheck| &healthcheck.test))
    }
}
