//! `sbx create`, `ls`, `stop` and `rm`, and the lookup of a sandbox's id by its name.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandboxd_client::Client;
use sandboxd_protocol::sandboxes::{CreateSandbox, DestroySandbox, Destroyed, ListSandboxes, StopSandbox};
use sandboxd_protocol::{Method, Seconds};

use crate::context::Context;
use crate::spec::{self, SpecArgs};
use crate::{output, pull};

#[derive(clap::Args)]
pub struct Create {
    /// A name to use in place of the id
    #[arg(long)]
    name: Option<String>,
    /// End it once nothing has run in it for this long, such as 30m
    #[arg(long, value_name = "DURATION", value_parser = spec::duration)]
    idle_timeout: Option<Duration>,
    #[command(flatten)]
    spec: SpecArgs,
}

#[derive(clap::Args)]
pub struct Ls {
    /// Print only ids
    #[arg(short, long)]
    quiet: bool,
}

#[derive(clap::Args)]
pub struct Stop {
    /// Ids or names
    #[arg(required = true, value_name = "SANDBOX")]
    sandboxes: Vec<String>,
}

#[derive(clap::Args)]
pub struct Rm {
    /// Ids or names
    #[arg(required = true, value_name = "SANDBOX")]
    sandboxes: Vec<String>,
    /// Also throw away changes that were never applied
    #[arg(long)]
    discard: bool,
}

impl Create {
    pub fn run(self, context: &Context) -> Result<u8> {
        ensure!(!self.spec.place.has_directory(), "`-w` is for a command; give it to `sbx exec`");
        ensure!(self.spec.place.as_user.is_none(), "`--as` is for a command; give it to `sbx exec`");
        let (name, idle_timeout_secs) = (self.name, self.idle_timeout.map(Seconds));
        let request = CreateSandbox { name, idle_timeout_secs, ..CreateSandbox::from_spec(self.spec.to_spec()?) };
        let created = pull::call(&mut context.daemon.connect()?, &request)?;
        created.warnings.iter().for_each(|warning| output::note(format!("warning: {warning}")));
        if context.json { output::json(&created) } else { output::line(created.sandbox_id) }.map(|()| 0)
    }
}

impl Ls {
    pub fn run(self, context: &Context) -> Result<u8> {
        let listed = context.daemon.connect()?.call(&ListSandboxes {})?;
        if context.json {
            output::json(&listed)?;
        } else if self.quiet {
            listed.sandboxes.iter().try_for_each(|sandbox| output::line(&sandbox.sandbox_id))?;
        } else {
            let rows = listed.sandboxes.into_iter().map(|sandbox| {
                let (name, state) = (sandbox.name.unwrap_or_else(|| "-".to_owned()), output::name(&sandbox.state));
                let changes = if sandbox.unapplied_changes { "unapplied" } else { "-" }.to_owned();
                let ports = if sandbox.ports.is_empty() { "-".to_owned() } else { sandbox.ports.join(",") };
                let commands = sandbox.processes.to_string();
                let problem = sandbox.problem.map_or_else(String::new, |problem| format!(" ({problem})"));
                let workspace = (sandbox.workspace + &problem).trim_start().to_owned();
                let profile = if sandbox.profile.is_empty() { "-".to_owned() } else { sandbox.profile };
                [sandbox.sandbox_id, name, state, commands, changes, ports, profile, workspace]
            });
            output::table(["ID", "NAME", "STATE", "COMMANDS", "CHANGES", "PORTS", "PROFILE", "WORKSPACE"], rows)?;
        }
        Ok(0)
    }
}

impl Stop {
    pub fn run(self, context: &Context) -> Result<u8> {
        call_each(context, self.sandboxes.into_iter().map(|sandbox_id| StopSandbox { sandbox_id }))
    }
}

impl Rm {
    pub fn run(self, context: &Context) -> Result<u8> {
        let discard = self.discard;
        call_each(context, self.sandboxes.into_iter().map(|sandbox_id| DestroySandbox { sandbox_id, discard }))
    }
}

/// A failure is reported, and does not stop the rest.
fn call_each(context: &Context, requests: impl Iterator<Item = impl Method<Output = Destroyed>>) -> Result<u8> {
    let mut client = context.daemon.connect()?;
    let mut code = 0;
    for request in requests {
        match client.call(&request) {
            Ok(ended) if context.json => output::json(&ended)?,
            Ok(ended) => ended.warnings.iter().for_each(|warning| output::note(format!("warning: {warning}"))),
            Err(error) => code = output::fail(&error.into()),
        }
    }
    Ok(code)
}

/// The id of a sandbox that may be given by name. Anything else may be the id of one that has ended.
pub fn resolve_id(client: &mut Client, given: Option<String>) -> Result<Option<String>> {
    let Some(given) = given else { return Ok(None) };
    let listed = client.call(&ListSandboxes {})?.sandboxes;
    let named = listed.into_iter().find(|sandbox| sandbox.name.as_ref() == Some(&given));
    Ok(Some(named.map_or(given, |sandbox| sandbox.sandbox_id)))
}
