//! `sbx why` and `sbx profile`: what a sandbox would allow, without running anything.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use sandboxd_client::Client;
use sandboxd_protocol::project::{ChosenProfile, WhichProfile};
use sandboxd_protocol::sandboxes::{Access, Explain, ListProfiles, ProfileInfo, ShowProfile};
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::text;
use serde_json::json;

use crate::context::Context;
use crate::output;
use crate::spec::{self, SpecArgs};

#[derive(clap::Args)]
pub struct Why {
    /// A path, or a host with an optional port. Write ./NAME for a file that does not exist yet
    #[arg(value_name = "PATH|HOST")]
    target: String,
    /// Ask about this lasting sandbox
    #[arg(long)]
    sandbox: Option<String>,
    #[command(flatten)]
    spec: SpecArgs,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Profile {
    /// List the built-in profiles and your own, and mark the one in use
    List(List),
    /// Print a profile with all that it extends merged in
    Show(Chosen),
    /// Check a profile and the paths that it names
    Check(Chosen),
}

#[derive(clap::Args)]
pub struct List {
    /// The workspace to ask about [default: the git work tree around here, else the current directory]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Chosen {
    /// [default: the one in use]
    #[arg(value_name = "NAME|FILE", conflicts_with = "profile")]
    name: Option<String>,
    #[command(flatten)]
    spec: SpecArgs,
}

impl Why {
    pub fn run(self, context: &Context) -> Result<u8> {
        ensure!(
            self.sandbox.is_none() || self.spec == SpecArgs::default(),
            "give `--sandbox` or flags for a new one, not both"
        );
        let path = Path::new(&self.target);
        let is_path = self.target.starts_with(['.', '~'])
            || (self.target.contains('/') && !self.target.contains("://"))
            || path.exists();
        let target = if is_path { spec::absolute(path)? } else { self.target };
        let sandbox = self.sandbox.is_none().then(|| self.spec.to_spec()).transpose()?;
        let mut client = context.daemon.connect()?;
        if let Some(spec) = &sandbox {
            chosen_profile(&mut client, spec)?;
        }
        let why = client.call(&Explain { target, sandbox_id: self.sandbox, sandbox })?;
        if context.json {
            return output::json(&why).map(|()| 0);
        }
        let verdict = match why.access {
            Access::None if is_path => "hidden",
            Access::None => "denied",
            Access::Read => "read-only",
            Access::Write => "writable",
            Access::Private => "private",
            Access::Connect => "allowed",
        };
        output::line(format!("{}: {verdict}", why.target))?;
        [why.rule].into_iter().chain(why.hint).try_for_each(|reason| output::line(format!("  {reason}"))).map(|()| 0)
    }
}

impl Profile {
    pub fn run(self, context: &Context) -> Result<u8> {
        let chosen = match &self {
            Self::List(list) => return list.run(context).map(|()| 0),
            Self::Show(chosen) | Self::Check(chosen) => chosen,
        };
        let mut flags = chosen.spec.clone();
        flags.profile = chosen.name.clone().or(flags.profile);
        let (sandbox, mut client) = (flags.to_spec()?, context.daemon.connect()?);
        let found = chosen_profile(&mut client, &sandbox)?;
        let shown = client.call(&ShowProfile { sandbox })?;
        match self {
            _ if context.json => output::json(&shown),
            Self::Show(_) => toml::to_string_pretty(&shown.profile)?.lines().try_for_each(output::line),
            _ => output::line(format!("{} is valid", flags.profile.as_deref().map_or(found.name.into(), text::quote))),
        }
        .map(|()| 0)
    }
}

impl List {
    fn run(&self, context: &Context) -> Result<()> {
        let mut flags = SpecArgs::default();
        flags.workspace.clone_from(&self.workspace);
        let mut client = context.daemon.connect()?;
        let listed = client.call(&ListProfiles { caller_env: Some(spec::own_environment()) })?.profiles;
        // The list is what helps when the profile in use is misspelt or broken.
        let found = flags.to_spec().and_then(|spec| chosen_profile(&mut client, &spec));
        let in_use =
            found.inspect_err(|error| output::note(format!("warning: {error:#}"))).ok().map(|found| found.name);
        if context.json {
            return output::json(&json!({ "profiles": listed, "in_use": in_use }));
        }
        let is_in_use =
            |profile: &ProfileInfo| in_use.iter().any(|name| [&profile.name, &profile.source].contains(&name));
        let unlisted = in_use.clone().filter(|_| !listed.iter().any(is_in_use));
        let rows = listed.iter().map(|profile| {
            [profile.name.clone(), profile.source.clone(), if is_in_use(profile) { "yes" } else { "" }.to_owned()]
        });
        let rows = rows.chain(unlisted.map(|source| ["-".to_owned(), source, "yes".to_owned()]));
        output::table(["NAME", "SOURCE", "IN USE"], rows)
    }
}

/// The profile that a spec gets. This prints the warnings that a start with it would.
fn chosen_profile(client: &mut Client, spec: &Spec) -> Result<ChosenProfile> {
    let chosen = client.call(&WhichProfile { sandbox: spec.clone() })?;
    output::warn(&chosen.warnings);
    Ok(chosen)
}
