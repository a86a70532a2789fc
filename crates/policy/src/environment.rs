//! The caller's environment, and which variables a sandbox's commands get.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandboxd_protocol::spec::{Home, Spec};
use sandboxd_protocol::{Error, Result, text};

use crate::context::{Account, Context, UNLISTED};
use crate::host_files;
use crate::paths;
use crate::profile::Profile;
use crate::view::SystemKind;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Of the variables that a built-in profile inherits, those that mean the same in an image.
pub(crate) const PORTABLE: [&str; 5] = ["TZ", "TERM", "COLORTERM", "NO_COLOR", "CI"];

/// The caller's variables and home directory, which a profile's paths are read against.
#[derive(Debug, Clone)]
pub struct CallerEnv {
    pub variables: BTreeMap<String, String>,
    /// The home directory, with links resolved. It may not exist on the host.
    pub home: PathBuf,
    /// Whether the client sent the variables.
    from_client: bool,
}

impl CallerEnv {
    pub fn new(spec: &Spec, context: &Context) -> Self {
        let variables = variables(spec, context);
        let homes = variables.get("HOME").map(PathBuf::from).into_iter().chain(context.account.home.clone());
        let usable = |home: &PathBuf| {
            !sandbox_core::plan::is_reserved(home)
                && home != Path::new("/run")
                && !host_files::metadata(home).is_ok_and(|found| found.is_file())
        };
        let home = homes.filter(|home| home.is_absolute()).map(|home| paths::resolve_existing_part(&home)).find(usable);
        let home = home.unwrap_or_else(|| Path::new("/home").join(UNLISTED));
        Self { variables, home, from_client: spec.caller_env.is_some() }
    }

    pub(crate) fn with_variables(&self, variables: BTreeMap<String, String>) -> Self {
        Self { variables, home: self.home.clone(), from_client: self.from_client }
    }

    pub fn config_dir(&self) -> PathBuf {
        self.dir("XDG_CONFIG_HOME").unwrap_or_else(|| self.home.join(".config"))
    }

    /// The value of a variable, if it is an absolute path.
    pub fn dir(&self, variable: &str) -> Option<PathBuf> {
        self.variables.get(variable).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    /// A profile's path with `~` or `$NAME` replaced, or `None` if the variable holds no path.
    pub fn expand(&self, written: &str, workspace: &Path) -> Option<PathBuf> {
        let (first, rest) = written.split_once('/').unwrap_or((written, ""));
        let start = match first.strip_prefix('$').map(|name| name.trim_matches(['{', '}'])) {
            Some("HOME") => self.home.clone(),
            Some(variable) => self.dir(variable)?,
            None if first == "~" => self.home.clone(),
            None => return Some(workspace.join(written).components().collect()),
        };
        Some(start.join(rest.trim_start_matches('/')).components().collect())
    }
}

pub(crate) fn variables(spec: &Spec, context: &Context) -> BTreeMap<String, String> {
    spec.caller_env.as_ref().unwrap_or(&context.default_env).clone()
}

/// Refuses a variable that `execve` could not pass on as it is.
pub fn check_variable(name: &str, value: &str) -> Result<()> {
    let name_shown = text::shorten(name, 64);
    if name.is_empty() || name.contains(['=', '\0']) {
        Err(Error::invalid(format!("`{name_shown}` cannot name a variable; a name is not empty and has no `=` or NUL")))
    } else if value.contains('\0') {
        Err(Error::invalid(format!("the variable {name_shown} holds a NUL character, which no program can receive")))
    } else {
        Ok(())
    }
}

/// `settings` are the variables that hold the user's settings, and `system` has those of the sandbox's own system. A
/// profile's `inherit` and `set` win over both.
pub fn for_commands(
    profile: &Profile,
    caller: &CallerEnv,
    account: &Account,
    settings: &BTreeMap<String, String>,
    system: Option<(SystemKind, Vec<(String, String)>)>,
) -> Result<BTreeMap<String, String>> {
    let shell = if host_files::exists(Path::new("/bin/bash")) { "/bin/bash" } else { "/bin/sh" };
    let home = caller.home.to_string_lossy();
    let basics = [("HOME", &*home), ("USER", &account.name), ("LOGNAME", &account.name), ("SHELL", shell)];
    let (kind, of_system) = system.unzip();
    // In an image they come from its own `/etc/passwd`, as each command starts.
    let is_image = kind == Some(SystemKind::Image);
    let has_named_home = profile.get(|file| file.filesystem.named_home.clone()).is_some();
    let basics = basics
        .into_iter()
        .filter(|(name, _)| !is_image || (*name == "HOME" && has_named_home))
        .chain([("PATH", SYSTEM_PATH), ("LANG", "C.UTF-8")]);
    let mut env: BTreeMap<String, String> = basics.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    let of_system = of_system.into_iter().flatten();
    env.extend(of_system.filter(|(name, _)| name != "HOME" || !has_named_home).chain(settings.clone()));

    let built_in = profile.built_in.env.inherit.iter().filter(|name| !is_image || PORTABLE.contains(&name.as_str()));
    for pattern in built_in.chain(&profile.own.env.inherit) {
        check_variable(pattern, "").map_err(|error| profile.blame(pattern, error))?;
        let prefix = pattern.strip_suffix('*');
        let candidates = caller.variables.range(prefix.unwrap_or(pattern).to_owned()..);
        let matches =
            candidates.take_while(|(name, _)| prefix.map_or(*name == pattern, |prefix| name.starts_with(prefix)));
        env.extend(matches.map(|(name, value)| (name.clone(), value.clone())));
    }
    if !caller.from_client && !is_image && profile.get(|file| file.filesystem.home) != Some(Home::Empty) {
        let path = env.entry("PATH".to_owned()).or_default();
        let dirs = profile.list(|file| &file.env.path).filter_map(|dir| caller.expand(dir, Path::new("/")));
        let missing =
            dirs.filter(|dir| !std::env::split_paths(path).any(|known| known == *dir) && host_files::is_dir(dir));
        *path = missing.map(|dir| format!("{}:", dir.display())).chain([path.clone()]).collect();
    }
    if kind == Some(SystemKind::HostCopy) {
        // An ordinary user's has no `sbin`, where dpkg and `useradd` look for their programs.
        let path = env.entry("PATH".to_owned()).or_default();
        let missing = Vec::from_iter(SYSTEM_PATH.split(':').filter(|dir| path.split(':').all(|known| known != *dir)));
        *path = [path.as_str()].into_iter().chain(missing).collect::<Vec<_>>().join(":");
    }
    env.extend(profile.built_in.env.set.clone().into_iter().chain(profile.own.env.set.clone()));
    env.iter().try_for_each(|(name, value)| check_variable(name, value).map_err(|error| profile.blame(name, error)))?;
    Ok(env)
}
