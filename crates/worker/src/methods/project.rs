//! The Project methods.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandboxd_policy::profile::{Profile, project};
use sandboxd_policy::{CallerEnv, Context};
use sandboxd_protocol::project::{
    ChosenProfile, InitProject, Project, RevokeTrust, Revoked, ShowProject, TrustProject, WhichProfile,
};
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result};

use crate::sandbox::Scope;
use crate::{blocking, deadline, limits};

pub async fn which_profile(scope: &Scope, request: WhichProfile) -> Result<ChosenProfile> {
    let (spec, context) = (request.sandbox, scope.sandboxes.context.clone());
    in_time(move || {
        let workspace = spec.workspace.as_deref().map(project::find_workspace).transpose()?;
        let found = Profile::load(&spec, &CallerEnv::new(&spec, &context).config_dir(), workspace.as_deref())?;
        let (profile, Profile { name, restrictions_only, warnings, .. }) = (found.merged(), found);
        Ok(ChosenProfile { name, profile, restrictions_only, warnings })
    })
    .await
}

pub async fn show_project(scope: &Scope, request: ShowProject) -> Result<Project> {
    let context = scope.sandboxes.context.clone();
    in_time(move || project::show(&request.workspace, &config_dir(request.caller_env, &context))).await
}

pub async fn trust_project(scope: &Scope, request: TrustProject) -> Result<Project> {
    let (TrustProject { workspace, digest, caller_env }, context) = (request, scope.sandboxes.context.clone());
    blocking::run(move || project::accept(&workspace, &config_dir(caller_env, &context), &digest)).await
}

pub async fn init_project(scope: &Scope, request: InitProject) -> Result<Project> {
    let umask = request.umask.unwrap_or(0o022);
    if umask > 0o777 {
        return Err(Error::invalid(format!("a umask of {umask} is too large; octal 022 is 18")));
    }
    let (spec, context) = (Spec { caller_env: request.caller_env, ..Spec::default() }, scope.sandboxes.context.clone());
    blocking::run(move || {
        let caller = CallerEnv::new(&spec, &context);
        project::init(&request.workspace, umask, &caller.home, &caller.variables)
    })
    .await
}

pub async fn revoke_trust(request: RevokeTrust) -> Result<Revoked> {
    blocking::run(move || project::revoke(&request.workspace)).await
}

fn config_dir(caller_env: Option<BTreeMap<String, String>>, context: &Context) -> PathBuf {
    CallerEnv::new(&Spec { caller_env, ..Spec::default() }, context).config_dir()
}

/// For work that only reads, and so can be given up.
async fn in_time<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let late = || Error::busy("the profile did not open in time; its filesystem may be hung");
    deadline::within(limits::START_DEADLINE, blocking::run(work)).await.ok_or_else(late)?
}
