//! What a profile and a spec mean for a build: the rules of its commands, and the host paths that it must not copy.

use std::collections::BTreeSet;

use sandboxd_protocol::spec::{Filesystem, Home, Spec, System};
use sandboxd_protocol::{Error, Result};

use crate::build_files::BuildFiles;
use crate::context::Context;
use crate::environment::{CallerEnv, PORTABLE};
use crate::policy::{Mapping, Policy};
use crate::profile::Profile;
use crate::resolve;
use crate::secrets::SecretValues;

pub struct BuildRules {
    /// For each command's sandbox, but for the image. It shows no host path, and passes on no variable of the caller's.
    pub spec: Spec,
    pub files: BuildFiles,
    pub secrets: SecretValues,
    pub warnings: Vec<String>,
}

impl BuildRules {
    /// Fails as a start would if a secret has no value, or the SSH agent cannot be reached. This blocks.
    pub fn new(spec: Spec, context: &Context) -> Result<Self> {
        refuse_other_keys(&spec)?;
        let workspace = spec.workspace.as_deref().map(resolve::open_workspace).transpose()?;
        let config_dir = CallerEnv::new(&spec, context).config_dir();
        let profile = Profile::load(&spec, &config_dir, workspace.as_ref().map(|found| &*found.path))?;

        // The profile's own image may be the one that is to be built. Its grants stay, since they decide from where a
        // secret may come.
        let mut usual = Spec { system: System::default(), ..profile.pin(spec) };
        (usual.filesystem.home, usual.filesystem.named_home) = (Some(Home::Empty), None);
        let policy = Policy::new(&usual, BTreeSet::new(), context, Mapping::Try)?;
        policy.secrets.require(None)?;
        policy.ssh_agent.clone().transpose()?;

        let mut variables = policy.caller_env.variables.clone();
        variables.retain(|name, _| !PORTABLE.contains(&name.as_str()));
        // A link on the way to the home would be made in the sandbox too.
        variables.insert("HOME".to_owned(), policy.caller_env.home.to_string_lossy().into_owned());
        let spec = Spec {
            // An agent's built-in profile shows that agent's files.
            profile: usual.profile.filter(|_| !profile.is_for_an_agent()),
            network: policy.network_rules.clone(),
            secrets: policy.secrets.declared.clone(),
            secret_values: policy.secrets.values.0.clone(),
            approval: profile.approval(),
            limits: usual.limits,
            layers: usual.layers,
            caller_env: Some(variables),
            ..Spec::default()
        };
        let files = BuildFiles(policy.view.clone());
        Ok(Self { spec, files, secrets: policy.secrets.values.clone(), warnings: profile.warnings })
    }
}

fn refuse_other_keys(spec: &Spec) -> Result<()> {
    let only_hiding = Filesystem { hide: spec.filesystem.hide.clone(), ..Filesystem::default() };
    let keys = [
        (spec.filesystem != only_hiding, "`filesystem` but for `hide`", "COPY"),
        (spec.system != System::default(), "`system`", "FROM"),
        (spec.from_snapshot.is_some(), "`from_snapshot`", "FROM"),
        (spec.env != Default::default(), "`env`", "ENV or ARG"),
        (spec.user.is_some(), "`user`", "USER"),
    ];
    keys.into_iter().find(|(is_given, ..)| *is_given).map_or(Ok(()), |(_, key, instruction)| {
        Err(Error::invalid(format!("a build's `sandbox` takes no {key}; use {instruction} in the Dockerfile")))
    })
}
