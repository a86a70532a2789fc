//! `sbx allow`: gives a running sandbox more paths and hosts.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use sandboxd_protocol::widen::WidenSandbox;

use crate::context::Context;
use crate::{output, spec};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("grants").required(true).multiple(true))]
pub struct Allow {
    /// An id or a name
    sandbox: String,
    /// Let it reach a host, on ports 80 and 443 unless one is named. `*.example.org` is any name below
    #[arg(value_name = "HOST[:PORT]", group = "grants")]
    hosts: Vec<String>,
    /// Show a path read-only
    #[arg(long, value_name = "PATH", group = "grants")]
    ro: Vec<PathBuf>,
    /// Show a path writable
    #[arg(long, value_name = "PATH", group = "grants")]
    rw: Vec<PathBuf>,
    /// The same as HOST[:PORT], as `sbx run` spells it
    #[arg(long, value_name = "HOST[:PORT]", group = "grants")]
    allow: Vec<String>,
    /// Pin a name to an address on the host's side
    #[arg(long, value_name = "NAME:IP", value_parser = spec::pin, group = "grants")]
    add_host: Vec<(String, String)>,
}

impl Allow {
    pub fn run(self, context: &Context) -> Result<u8> {
        for host in &self.hosts {
            ensure!(!host.starts_with(['/', '.', '~']), "`{host}` is a path; put `--ro` or `--rw` before it");
        }
        let paths = |paths: &[PathBuf]| paths.iter().map(|path| spec::absolute(path)).collect::<Result<Vec<_>>>();
        let request = WidenSandbox {
            sandbox_id: self.sandbox,
            read: paths(&self.ro)?,
            write: paths(&self.rw)?,
            allow: [self.hosts, self.allow].concat(),
            hosts: self.add_host.into_iter().collect(),
        };
        let widened = context.daemon.connect()?.call(&request)?;
        if context.json {
            output::json(&widened)?;
        } else {
            output::warn(&widened.warnings);
        }
        Ok(0)
    }
}
