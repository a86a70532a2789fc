//! Finds the values of a sandbox's secrets, and keeps them out of its variables. No message here shows a value.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use sandbox_core::plan::MountKind;
use sandboxd_protocol::secrets::{Secret, SecretValue, Source, WantedSecrets, placeholder};
use sandboxd_protocol::{Error, ErrorKind, Result, text};

use crate::environment::CallerEnv;
use crate::git::ConfigCopy;
use crate::host_files::{self, read_text};
use crate::inputs;
use crate::profile::Profile;
use crate::view::{Cover, CoverKind, View};
use crate::{limits, paths};

/// Values by the names of their secrets.
#[derive(Debug, Clone, Default)]
pub struct SecretValues(pub BTreeMap<String, SecretValue>);

/// A policy can be shown and explained without the values, so it is [`Self::require`] that fails for a missing one.
#[derive(Debug, Clone, Default)]
pub struct Secrets {
    /// All that the profile has, also the optional ones that have no value.
    pub declared: BTreeMap<String, Secret>,
    pub values: SecretValues,
    pub(crate) wanted: BTreeMap<String, Source>,
    /// For the commands among those.
    pub(crate) path: String,
    pub(crate) problem: Option<Error>,
}

impl Secrets {
    /// `given` are the spec's `secret_values`.
    pub(crate) fn find(
        profile: &Profile,
        given: &BTreeMap<String, SecretValue>,
        caller: &CallerEnv,
        view: &View,
    ) -> Result<Self> {
        let mut secrets = Self { declared: profile.secrets(), ..Self::default() };
        if secrets.declared.len() > limits::SECRETS {
            return Err(Error::limit(format!("a sandbox has at most {} secrets", limits::SECRETS)));
        }
        if let Some(name) = given.keys().find(|name| !secrets.declared.contains_key(*name)) {
            let name = text::shorten(name, 64);
            return Err(Error::invalid(format!("`secret_values` has `{name}`, and `secrets` does not; add it there")));
        }
        let safe_dirs = LazyCell::new(|| safe_dirs(caller, view));
        for (name, secret) in &secrets.declared {
            check(name, secret).map_err(|error| profile.blame(name, error))?;
            let found = match (given.get(name), &secret.from_file, secret.variable(name)) {
                (Some(value), ..) => Ok(value.0.clone()),
                (None, Some(file), _) => read_file(name, secret, file, caller, view),
                (None, None, Some(variable)) if secret.optional || caller.variables.contains_key(variable) => {
                    Ok(caller.variables.get(variable).cloned().unwrap_or_default())
                }
                (None, None, Some(variable)) => {
                    secrets.wanted.insert(name.clone(), Source::FromEnv(variable.to_owned()));
                    continue;
                }
                (None, None, None) => {
                    inputs::give_up();
                    let command = checked_command(name, locate(&secret.from_command, &safe_dirs, caller, view), view)?;
                    secrets.wanted.insert(name.clone(), Source::FromCommand(command));
                    secrets.path = safe_dirs.join(":");
                    continue;
                }
            };
            match found.and_then(|value| SecretValues::checked(name, secret, &value)) {
                Ok(value) => secrets.values.0.extend(value.map(|value| (name.clone(), value))),
                Err(error) => _ = secrets.problem.get_or_insert(error),
            }
        }
        Ok(secrets)
    }

    /// Fails unless each has its value. `stored` is the id of a sandbox that is being started again.
    pub fn require(&self, stored: Option<&str>) -> Result<()> {
        self.problem.clone().map_or(Ok(()), Err)?;
        let unset = self.wanted.iter().find(|(_, source)| matches!(source, Source::FromEnv(_)));
        let Some((name, source)) = unset.or(self.wanted.first_key_value()) else { return Ok(()) };
        let message = match (source, stored) {
            (Source::FromEnv(variable), None) => {
                return Err(Error::invalid(format!("the secret {name} has no value: export the variable {variable}")));
            }
            (Source::FromEnv(variable), Some(_)) => {
                format!("the value of the secret {name} is not stored with the sandbox; export the variable {variable}")
            }
            (Source::FromCommand(_), _) => format!(
                "the secret {name} comes from a command, which only a client on this machine runs; or give its value in {}",
                if stored.is_some() { "`provide_secrets`" } else { "`secret_values`" }
            ),
        };
        let wanted =
            WantedSecrets { sandbox_id: stored.map(Into::into), sources: self.wanted.clone(), path: self.path.clone() };
        Err(Error { secrets: Some(wanted.into()), ..Error::new(ErrorKind::SecretRequired, message) })
    }

    /// Gives each secret's variable its placeholder, also in any other that has its value.
    pub(crate) fn put_placeholders(&self, env: &mut BTreeMap<String, String>, profile: &Profile) -> Result<()> {
        // These are stored with a copy, so they cannot just be changed here.
        for (variable, value) in &profile.own.env.set {
            let own = self.declared.get_key_value(variable).map(|(name, _)| name.as_str());
            if let Some(name) = own.or_else(|| self.values.found_in(value.as_bytes())) {
                let way_out = format!("leave it out, or give it the placeholder `{}`", placeholder(name));
                let message = match own {
                    Some(_) => format!("{name} is a secret, so -e and env.set cannot set it; export it instead"),
                    None => format!("-e or env.set would hand the secret {name} over in {variable}; {way_out}"),
                };
                return Err(profile.blame(variable, Error::invalid(message)));
            }
        }
        env.values_mut().for_each(|value| _ = self.values.mask_text(value));
        // One that is too short to search for is still in the variable that it came from.
        for (name, secret) in self.declared.iter().filter(|(name, _)| self.values.0.contains_key(*name)) {
            secret
                .variable(name)
                .and_then(|it| env.get_mut(it))
                .into_iter()
                .for_each(|value| *value = placeholder(name));
        }
        env.extend(self.values.0.keys().map(|name| (name.clone(), placeholder(name))));
        Ok(())
    }

    /// Takes the values out of the caller's variables, which are kept for as long as the sandbox and may be stored.
    pub fn remove_from(&self, variables: &mut BTreeMap<String, String>) {
        self.declared.iter().filter_map(|(name, secret)| secret.variable(name)).for_each(|it| _ = variables.remove(it));
        variables.retain(|_, value| self.values.found_in(value.as_bytes()).is_none());
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let short = self.values.0.iter().filter(|(_, value)| value.0.len() < limits::DISTINCT_SECRET_BYTES);
        short.map(|(name, _)| {
            format!("the secret {name} is so short that other text in its hosts' answers may be masked as well")
        })
    }
}

impl SecretValues {
    /// `None` for an optional one that is empty. Servers ignore the spaces around a header's value.
    pub fn checked(name: &str, secret: &Secret, value: &str) -> Result<Option<SecretValue>> {
        let value = value.trim_matches([' ', '\t']);
        let fault = match value {
            "" if secret.optional => return Ok(None),
            "" => "is empty",
            _ if value.contains(['\n', '\r']) => "holds a line break, which no header can carry",
            _ if value.contains(char::is_control) => "holds a control character, which no header can carry",
            _ if value.len() > limits::SECRET_BYTES => "is longer than a header can be",
            _ => return Ok(Some(SecretValue(value.to_owned()))),
        };
        let origin = match (&secret.from_file, secret.from_command.first()) {
            (Some(file), _) => format!("the file {file}"),
            (None, Some(program)) => format!("what {program} prints"),
            (None, None) => format!("the variable {}", secret.variable(name).unwrap_or(name)),
        };
        Err(Error::invalid(format!("the secret {name} {fault}; check {origin}")))
    }

    /// Puts placeholders in place of values. Returns the name of one that it replaced.
    pub fn mask(&self, bytes: &mut Vec<u8>) -> Option<&str> {
        let first = self.found_in(bytes)?;
        for (name, value) in self.distinct() {
            let (mut masked, mut from) = (Vec::new(), 0);
            for at in memchr::memmem::find_iter(bytes, value) {
                masked.extend([&bytes[from..at], placeholder(name).as_bytes()].concat());
                from = at + value.len();
            }
            bytes.splice(..from, masked);
        }
        Some(first)
    }

    /// As [`Self::mask`].
    pub fn mask_text(&self, text: &mut String) -> Option<&str> {
        let first = self.found_in(text.as_bytes())?;
        self.distinct().for_each(|(name, value)| *text = text.replace(value, &placeholder(name)));
        Some(first)
    }

    /// Masks the values in the copies of settings, and hides each of the `shown` files that has one, with a warning.
    pub(crate) fn keep_out_of_settings(
        &self,
        copies: &mut [(PathBuf, MountKind)],
        repository: &[ConfigCopy],
        shown: Vec<PathBuf>,
        view: &mut View,
    ) -> Vec<String> {
        let mut warnings = Vec::new();
        for (path, kind) in copies {
            match kind {
                // A change to that copy would be written back to the host's file.
                MountKind::Seed(content) if repository.iter().any(|copy| copy.target.as_path() == path) => {
                    warnings.extend(self.found_in(content).map(|name| {
                        format!(
                            "commands can read the secret {name} in the repository's .git/config; take it out there"
                        )
                    }));
                }
                MountKind::Seed(content) | MountKind::Replace(content) => _ = self.mask(content),
                _ => {}
            }
        }
        for file in shown.into_iter().filter(|_| !self.0.is_empty()) {
            if let Some(name) = read_text(&file).ok().and_then(|text| self.found_in(text.as_bytes())) {
                warnings.push(format!(
                    "{}: left out, since it holds the secret {name}; write ${name} there",
                    file.display()
                ));
                view.secret_paths.push(file.clone());
                view.covers.push(Cover { path: file, kind: CoverKind::Hide });
            }
        }
        warnings
    }

    /// The name of one that `bytes` holds.
    pub fn found_in(&self, bytes: &[u8]) -> Option<&str> {
        self.distinct().find(|(_, value)| memchr::memmem::find(bytes, value.as_bytes()).is_some()).map(|(name, _)| name)
    }

    fn distinct(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.0.iter().map(|(name, value)| (name.as_str(), value.0.as_str()));
        all.filter(|(_, value)| value.len() >= limits::DISTINCT_SECRET_BYTES)
    }
}

fn check(name: &str, secret: &Secret) -> Result<()> {
    let sources = [secret.from_env.is_some(), secret.from_file.is_some(), !secret.from_command.is_empty()];
    // Neither is shown, since people write the value there.
    let is_name = |word: &str| {
        word.starts_with(|first: char| !first.is_ascii_digit())
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let fault = if !is_name(name) || !secret.from_env.as_deref().is_none_or(is_name) {
        return Err(Error::invalid(
            "a secret and its `from_env` take the name of a variable, and not its value: letters, digits and `_`",
        ));
    } else if secret.hosts.is_empty() {
        "has no `hosts`; name those that may get it"
    } else if sources.into_iter().filter(|is_set| *is_set).count() > 1 {
        "has more than one of `from_env`, `from_file` and `from_command`; keep one"
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!("the secret {name} {fault}")))
}

/// The directories of the caller's `PATH` that no command can change.
pub(crate) fn safe_dirs<'a>(caller: &'a CallerEnv, view: &View) -> Vec<&'a str> {
    let dirs = caller.variables.get("PATH").into_iter().flat_map(|path| path.split(':'));
    dirs.filter(|dir| is_out_of_reach(Path::new(dir), view)).collect()
}

/// `command` with its program's path. A program that is not found is left for the client to report.
pub(crate) fn locate(command: &[String], dirs: &[&str], caller: &CallerEnv, view: &View) -> Vec<String> {
    let mut command = command.to_vec();
    if let Some(program) = command.first_mut() {
        let found = match program.contains('/') {
            true => caller.expand(program, &view.workspace),
            false => dirs
                .iter()
                .map(|dir| Path::new(dir).join(&program))
                .find(|path| host_files::symlink_metadata(path).is_ok()),
        };
        found.into_iter().for_each(|path| *program = path.to_string_lossy().into_owned());
    }
    command
}

/// The paths that a command's words may name: each by itself or after a `=`, and from `/`, where the command runs.
pub(crate) fn paths_in(command: &[String]) -> impl Iterator<Item = PathBuf> {
    let words = command.iter().flat_map(|word| [Some(word.as_str()), word.split_once('=').map(|(_, value)| value)]);
    words.flatten().filter(|word| word.contains('/')).map(|word| Path::new("/").join(word))
}

/// The client runs this on the host.
fn checked_command(name: &str, command: Vec<String>, view: &View) -> Result<Vec<String>> {
    let in_reach = paths_in(&command).find(|path| !is_out_of_reach(path, view));
    match in_reach.as_deref().map(Path::display) {
        Some(path) => Err(Error::denied(format!(
            "the command for the secret {name} uses {path}, which the sandbox could change; \
            move that out of the workspace and the writable paths"
        ))),
        None => Ok(command),
    }
}

/// Whether no command can change what is at a path, which the client is to run on the host.
fn is_out_of_reach(path: &Path, view: &View) -> bool {
    path.is_absolute()
        && paths::walk(path).is_ok_and(|(real, links)| {
            paths::untrusted_link(view, &links).is_none()
                && !real.starts_with(&view.workspace)
                && !view.can_write(&real)
        })
}

fn read_file(name: &str, secret: &Secret, file: &str, caller: &CallerEnv, view: &View) -> Result<String> {
    // A policy that is kept holds no value, and is applied without reading a file.
    inputs::give_up();
    let read = || {
        let path = caller.expand(file, &view.workspace).ok_or(io::ErrorKind::NotFound)?;
        paths::open_trusted(view, &path)?.read_text()
    };
    match read() {
        Ok(text) => Ok(text.trim().to_owned()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound && secret.optional => Ok(String::new()),
        Err(cause) => Err(Error::io(format!("read the secret {name} from {file}"), cause)),
    }
}
