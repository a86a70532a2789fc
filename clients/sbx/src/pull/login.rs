//! Finds the user's login for a registry where Docker and podman keep it: in their files, or with a credential helper.
//!
//! No message repeats what is in those files, or what a helper prints.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_protocol::images::{Credentials, DEFAULT_REGISTRY, Reference};
use sandboxd_protocol::secrets::SecretValue;
use serde::Deserialize;

use super::writable::SafePath;
use crate::{output, workspace};

/// What Docker stores the default registry's login under.
const DEFAULT_SERVER: &str = "https://index.docker.io/v1/";
/// What a helper prints when it has no login.
const NOT_FOUND: &str = "credentials not found";
/// A helper's user name for an identity token.
const TOKEN_USER: &str = "<token>";
const ANSWER_BYTES: u64 = 1 << 20;

/// Docker's `config.json`, or podman's `auth.json`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Entry>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    /// `USER:PASSWORD` in base64.
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

/// A login that cannot be read is a warning, since the image may need none. `safe_path` is called only for a helper.
pub fn find(name: &Reference, safe_path: impl FnOnce() -> Result<SafePath>) -> Option<Credentials> {
    let (mut safe_path, mut found_path) = (Some(safe_path), None);
    let mut look_in = |file: &Path| {
        let config = read(file)?;
        if let Some(helper) = config.helper(name.registry()) {
            found_path = safe_path.take().map(|find| find()).transpose()?.or(found_path.take());
            let path = found_path.as_ref().context("its helper cannot be looked for")?;
            if let Some(login) = ask_helper(helper, name.registry(), path)? {
                return Ok(Some(login));
            }
        }
        config.entry(name).map_or(Ok(None), Entry::login)
    };
    files().into_iter().find_map(|file| {
        look_in(&file).unwrap_or_else(|error| {
            output::note(format!("warning: no login is taken from {}: {error:#}", file.display()));
            None
        })
    })
}

/// In the order in which they are searched.
fn files() -> Vec<PathBuf> {
    let named = |variable| std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let in_home = |dir| Some(workspace::own_home()?.join(dir));
    let files = [
        named("REGISTRY_AUTH_FILE"),
        named("DOCKER_CONFIG").or_else(|| in_home(".docker")).map(|dir| dir.join("config.json")),
        named("XDG_RUNTIME_DIR").map(|dir| dir.join("containers/auth.json")),
        named("XDG_CONFIG_HOME").or_else(|| in_home(".config")).map(|dir| dir.join("containers/auth.json")),
    ];
    files.into_iter().flatten().collect()
}

fn read(file: &Path) -> Result<Config> {
    match std::fs::read(file) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Config::default()),
        Ok(text) if text.trim_ascii().is_empty() => Ok(Config::default()),
        text => serde_json::from_slice(&text?).map_err(|cause| anyhow!("it is malformed at line {}", cause.line())),
    }
}

impl Config {
    fn helper(&self, registry: &str) -> Option<&str> {
        let own = self.cred_helpers.iter().find(|(key, _)| scope(key) == registry).map(|(_, helper)| helper);
        Some(own.unwrap_or(&self.creds_store).as_str()).filter(|helper| !helper.is_empty())
    }

    /// That of the repository, or else of the nearest namespace above it, or else of the registry.
    fn entry(&self, name: &Reference) -> Option<&Entry> {
        let full = format!("{}/{}/", name.registry(), name.repository());
        let covering = self.auths.iter().filter(|(key, _)| full.starts_with(&format!("{}/", scope(key))));
        covering.max_by_key(|(key, _)| scope(key).len()).map(|(_, entry)| entry)
    }
}

/// The registry or namespace that a key stands for. Docker's keys may be URLs, whose paths mean nothing.
fn scope(key: &str) -> String {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest.split('/').next().unwrap_or(rest));
    match key.trim_end_matches('/') {
        "index.docker.io" | "registry-1.docker.io" => DEFAULT_REGISTRY.to_owned(),
        key => key.to_ascii_lowercase(),
    }
}

impl Entry {
    fn login(&self) -> Result<Option<Credentials>> {
        if !self.identitytoken.is_empty() {
            return Ok(login(TOKEN_USER, &self.identitytoken));
        }
        if self.auth.is_empty() {
            return Ok(login(&self.username, &self.password));
        }
        let pair = BASE64_STANDARD.decode(&self.auth).ok().and_then(|pair| String::from_utf8(pair).ok());
        let pair = pair.as_ref().and_then(|pair| pair.split_once(':'));
        let (username, password) = pair.context("its `auth` is not USER:PASSWORD in base64")?;
        Ok(login(username, password))
    }
}

fn login(username: &str, secret: &str) -> Option<Credentials> {
    let secret = Some(SecretValue(Some(secret).filter(|secret| !secret.is_empty())?.to_owned()));
    Some(match username {
        TOKEN_USER => Credentials { identity_token: secret, ..Credentials::default() },
        _ => Credentials { username: Some(username.to_owned()), password: secret, identity_token: None },
    })
}

/// It runs in `/`, since tools read settings from the directory that they run in, and a sandbox may have written those.
fn ask_helper(helper: &str, registry: &str, path: &SafePath) -> Result<Option<Credentials>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }
    ensure!(!helper.contains('/'), "the name of its helper has a `/`");
    let name = format!("docker-credential-{helper}");
    let program = path.dirs.iter().map(|dir| dir.join(&name)).find(|program| path.is_out_of_reach(program));
    let program = program.with_context(|| format!("{name} is not in PATH, outside what a sandbox can write"))?;
    let mut command = Command::new(program);
    command.arg("get").current_dir("/").env("PATH", std::env::join_paths(&path.dirs)?);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().with_context(|| format!("run {name}"))?;
    let server = if registry == DEFAULT_REGISTRY { DEFAULT_SERVER } else { registry };
    // A helper that has only one login need not read this.
    let _ = child.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
    let answer = child.stdout.take().and_then(|output| io::read_to_string(output.take(ANSWER_BYTES)).ok());
    let (status, answer) = (child.wait()?, answer.unwrap_or_default());
    if answer.trim_start().starts_with(NOT_FOUND) {
        return Ok(None);
    }
    ensure!(status.success(), "{name} failed ({status}); try `echo {server} | {name} get`");
    let Answer { username, secret } = serde_json::from_str(&answer).map_err(|_| anyhow!("{name} printed no login"))?;
    Ok(login(&username, &secret))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_entry_is_taken() {
        let keys = [DEFAULT_SERVER, "reg.example", "reg.example/team", "http://old.example:5000/v2/"];
        let entry = |key: &str| (key.to_owned(), Entry { username: key.to_owned(), ..Entry::default() });
        let config = Config { auths: keys.map(entry).into(), ..Config::default() };
        for (name, key) in [
            ("debian", Some(DEFAULT_SERVER)),
            ("reg.example/team/app", Some("reg.example/team")),
            ("reg.example/teammate/app", Some("reg.example")),
            ("old.example:5000/app", Some("http://old.example:5000/v2/")),
            ("old.example/app", None),
            ("reg.example.evil.example/app", None),
        ] {
            assert_eq!(config.entry(&name.parse().unwrap()).map(|entry| entry.username.as_str()), key, "{name}");
        }
    }
}
