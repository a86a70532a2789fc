//! `sbx why` and `sbx profile`: what a sandbox would allow, without running anything.

use std::path::Path;

use anyhow::{Result, ensure};
use sandboxd_protocol::sandboxes::{Access, Explain, ListProfiles, ShowProfile};
use sandboxd_protocol::text;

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
    /// List the built-in profiles and your own
    List,
    /// Print a profile with all that it extends merged in
    Show(Chosen),
    /// Check a profile and the paths that it names
    Check(Chosen),
}

#[derive(clap::Args)]
pub struct Chosen {
    /// [default: default]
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
        let why = context.daemon.connect()?.call(&Explain { target, sandbox_id: self.sandbox, sandbox })?;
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
        let mut client = context.daemon.connect()?;
        let (Self::Show(chosen) | Self::Check(chosen)) = &self else {
            let listed = client.call(&ListProfiles { caller_env: Some(spec::own_environment()) })?;
            let rows = listed.profiles.iter().map(|profile| [profile.name.clone(), profile.source.clone()]);
            return if context.json { output::json(&listed) } else { output::table(["NAME", "SOURCE"], rows) }
                .map(|()| 0);
        };
        let mut spec = chosen.spec.clone();
        spec.profile = chosen.name.clone().or(spec.profile);
        let shown = client.call(&ShowProfile { sandbox: spec.to_spec()? })?;
        match self {
            _ if context.json => output::json(&shown),
            Self::Show(_) => toml::to_string_pretty(&shown.profile)?.lines().try_for_each(output::line),
            _ => output::line(format!("{} is valid", text::quote(spec.profile.as_deref().unwrap_or("default")))),
        }
        .map(|()| 0)
    }
}
