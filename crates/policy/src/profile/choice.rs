//! Which profile a spec gets: the one that it names, or with `find_profile` the first of `SBX_PROFILE`, the workspace's
//! trusted `sbx.toml`, the caller's own `default.toml`, and the built-in default.

use std::path::Path;

use sandboxd_protocol::project::{PROFILE_VARIABLE, PROJECT_FILE};
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result, text};

use super::chain::{self, Chain, DEFAULT, File};
use super::trust::Store;
use super::{project, restrictions};
use crate::host_files;

pub struct Choice {
    pub name: String,
    pub chain: Chain,
    pub restrictions_only: bool,
    pub warnings: Vec<String>,
}

/// What a workspace's `sbx.toml` counts for.
enum Standing<'a> {
    /// There is none, and none was trusted.
    Absent,
    Trusted(Chain),
    /// It counts for nothing, for this reason.
    Ignored(String),
    /// This was trusted for the directory `top`, and does not apply. A command may have brought that about.
    Lapsed {
        trusted: Chain,
        top: &'a Path,
        warning: String,
    },
}

pub fn choose(spec: &Spec, config_dir: &Path, workspace: Option<&Path>) -> Result<Choice> {
    let named = |name: &str| Ok(Choice::new(name.to_owned(), Chain::named(name, config_dir, workspace)?));
    if spec.profile.is_some() || !spec.find_profile {
        return named(spec.profile.as_deref().unwrap_or(DEFAULT));
    }
    if let Some(name) = variable(spec, PROFILE_VARIABLE).filter(|name| !name.is_empty()) {
        return named(&name)
            .map_err(|error: Error| Error { message: format!("{PROFILE_VARIABLE}: {}", error.message), ..error });
    }
    let Some(workspace) = workspace else { return fallback(config_dir, None) };
    let name = |top: &Path| top.join(PROJECT_FILE).display().to_string();
    match standing(workspace, config_dir)? {
        Standing::Absent => fallback(config_dir, Some(workspace)),
        Standing::Trusted(chain) => Ok(Choice::new(name(workspace), chain)),
        Standing::Ignored(warning) => {
            let mut choice = fallback(config_dir, Some(workspace))?;
            choice.warnings.push(warning);
            Ok(choice)
        }
        Standing::Lapsed { trusted, top, warning } => {
            let Choice { chain, mut warnings, .. } = fallback(config_dir, Some(workspace))?;
            warnings.push(warning);
            let chain =
                restrictions::of_both([(trusted, top), (chain, workspace)], workspace, |name| variable(spec, name));
            Ok(Choice { name: format!("restrictions of {}", name(top)), chain, restrictions_only: true, warnings })
        }
    }
}

impl Choice {
    fn new(name: String, chain: Chain) -> Self {
        Self { name, chain, restrictions_only: false, warnings: Vec::new() }
    }
}

/// The caller's own `default.toml`, else the built-in default.
fn fallback(config_dir: &Path, workspace: Option<&Path>) -> Result<Choice> {
    let built_in = || Chain::named(DEFAULT, config_dir, workspace).map(|chain| Choice::new(DEFAULT.to_owned(), chain));
    let path = config_dir.join(chain::USER_DIR).join("default.toml");
    if host_files::symlink_metadata(&path).is_err() {
        return built_in();
    }
    let name = path.display().to_string();
    if chain::is_in_workspace(&path, workspace) {
        let warning = format!(
            "{name} is not used: it is inside the workspace, where a command could have changed it; \
            `--profile {}` uses it all the same",
            text::quote(&name)
        );
        return Ok(Choice { warnings: vec![warning], ..built_in()? });
    }
    Ok(Choice::new(name, Chain::starting_with(File::read(path)?, config_dir, workspace)?))
}

fn standing<'a>(workspace: &'a Path, config_dir: &Path) -> Result<Standing<'a>> {
    let (store, path) = (Store::in_state_directory(), workspace.join(PROJECT_FILE));
    let is_there = host_files::symlink_metadata(&path).is_ok();
    let trust = |top: &Path| format!("sbx trust --workspace {}", text::quote(&top.to_string_lossy()));
    // A command can make a directory the workspace of the next start, by putting a `.git` in it. So what is trusted
    // for a directory above counts too.
    let nearest = workspace.ancestors().find_map(|top| Some((top, store.get(top).transpose()?)));
    let (top, trusted) = match nearest {
        Some((top, Ok(trusted))) => (top, trusted),
        Some((top, Err(error))) => {
            // What was trusted may have had restrictions.
            let trust = trust(top);
            return Err(error.advise(format!("`{trust}` trusts the file again, and `{trust} --revoke` forgets it")));
        }
        None if is_there => {
            let (path, trust) = (path.display(), trust(workspace));
            return Ok(Standing::Ignored(format!(
                "{path} is not trusted, so it is not used; `{trust}` shows it and asks"
            )));
        }
        None => return Ok(Standing::Absent),
    };
    if top == workspace && project::is_unchanged(&trusted, workspace, config_dir) {
        return Ok(Standing::Trusted(trusted));
    }
    let (path, trust) = (path.display(), trust(workspace));
    let above = top.join(PROJECT_FILE);
    let or_other = if trusted.files.len() > 1 { ", or a file that it extends," } else { "" };
    let (what, advice) = match (top == workspace, is_there) {
        (true, true) => {
            (format!("{path}{or_other} has changed since you trusted it"), format!("`{trust}` shows it and asks"))
        }
        (true, false) => (format!("{path}, which you trusted, is gone"), format!("put it back, or `{trust} --revoke`")),
        (false, true) => (
            format!("{path} is not trusted, and {} is for a workspace around this one", above.display()),
            format!("`{trust}` shows the first and asks"),
        ),
        (false, false) => (
            format!("{} is for a workspace around this one", above.display()),
            format!(
                "use it with `--workspace {}`, or give this one its own (`sbx init`, `sbx trust`)",
                text::quote(&top.to_string_lossy())
            ),
        ),
    };
    Ok(Standing::Lapsed { trusted, top, warning: format!("{what}, so only its trusted restrictions apply; {advice}") })
}

/// A variable of the caller's. As elsewhere, the daemon's own stand in for a client that sends none.
fn variable(spec: &Spec, name: &str) -> Option<String> {
    spec.caller_env.as_ref().map_or_else(|| std::env::var(name).ok(), |variables| variables.get(name).cloned())
}
