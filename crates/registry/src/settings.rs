//! Where an image is looked for, from its name and the caller's variables. Nothing here does I/O.
//!
//! A mirror's URL may hold a password, so no message repeats it.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use sandboxd_egress::Upstreams;
use sandboxd_protocol::images::{Credentials, DEFAULT_REGISTRY, Reference};
use sandboxd_protocol::secrets::SecretValue;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};
use url::{Position, Url};

use crate::limits;

/// A list of `[REGISTRY=]MIRROR`.
pub const MIRRORS_VARIABLE: &str = "SBX_REGISTRY_MIRRORS";
/// A list of the `HOST[:PORT]` that speak plain HTTP.
pub const PLAIN_HTTP_VARIABLE: &str = "SBX_HTTP_REGISTRIES";

/// The server behind the default registry's name.
const DEFAULT_SERVER: &str = "registry-1.docker.io";

#[derive(Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The mirrors, and last the registry.
    pub(crate) locations: Vec<Location>,
    pub(crate) plain_hosts: Vec<String>,
    pub(crate) upstreams: Upstreams,
}

/// A repository at a registry or a mirror.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Location {
    /// `HOST[:PORT]`
    pub server: String,
    pub repository: String,
    pub is_plain: bool,
    /// At a mirror, the registry that it stands in for.
    pub mirror_of: Option<String>,
    pub login: Option<Login>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Login {
    Password { username: String, password: SecretValue },
    IdentityToken(SecretValue),
}

impl Settings {
    /// `credentials` go to the image's own registry alone.
    pub fn new(name: &Reference, credentials: Option<Credentials>, env: &BTreeMap<String, String>) -> Result<Self> {
        let list = |variable| {
            let entries = env.get(variable).into_iter().flat_map(|list| list.split([',', ' ', '\n']));
            entries.filter(|entry| !entry.is_empty())
        };
        let plain_hosts = Vec::from_iter(list(PLAIN_HTTP_VARIABLE).map(str::to_ascii_lowercase));
        let mut locations = Vec::new();
        for entry in list(MIRRORS_VARIABLE) {
            let named = entry.split_once('=').filter(|(registry, _)| !registry.contains(['/', '@']));
            let (registry, mirror) = named.unwrap_or((DEFAULT_REGISTRY, entry));
            if registry.eq_ignore_ascii_case(name.registry()) {
                locations.push(Location::of_mirror(mirror, name).ok_or_else(|| {
                    Error::invalid(format!("a mirror of {} in {MIRRORS_VARIABLE} is malformed", name.registry()))
                        .advise("write it as in `docker.io=https://mirror.example`")
                })?);
            }
        }
        if locations.len() > limits::MIRRORS {
            let message = format!("a registry has at most {} mirrors; shorten {MIRRORS_VARIABLE}", limits::MIRRORS);
            return Err(Error::limit(message));
        }
        locations.push(Location {
            server: if name.registry() == DEFAULT_REGISTRY { DEFAULT_SERVER } else { name.registry() }.to_owned(),
            repository: name.repository().to_owned(),
            is_plain: false,
            mirror_of: None,
            login: credentials.map(Login::new).transpose()?.flatten(),
        });
        locations.iter_mut().for_each(|location| location.is_plain |= plain_hosts.contains(&location.server));
        Ok(Self { locations, plain_hosts, upstreams: Upstreams::new(env) })
    }
}

impl Location {
    /// A path in `mirror` is the namespace under which it keeps the registry's repositories.
    fn of_mirror(mirror: &str, name: &Reference) -> Option<Self> {
        let url = if mirror.contains("://") { Url::parse(mirror) } else { Url::parse(&format!("https://{mirror}")) };
        let url = url.ok().filter(|url| matches!(url.scheme(), "http" | "https") && url.query().is_none())?;
        let decode = |word| percent_decode_str(word).decode_utf8_lossy().into_owned();
        let with_password =
            |password| Login::Password { username: decode(url.username()), password: SecretValue(decode(password)) };
        let repository = format!("{}/{}", url.path().trim_end_matches('/'), name.repository());
        Some(Self {
            server: url[Position::BeforeHost..Position::AfterPort].to_owned(),
            repository: repository.trim_start_matches('/').to_owned(),
            is_plain: url.scheme() == "http",
            mirror_of: Some(name.registry().to_owned()),
            login: url.password().map(with_password),
        })
    }
}

impl Login {
    fn new(Credentials { username, password, identity_token }: Credentials) -> Result<Option<Self>> {
        match (username, password, identity_token) {
            (_, _, Some(token)) => Ok(Some(Self::IdentityToken(token))),
            (Some(username), Some(password), None) if !username.contains(':') => {
                Ok(Some(Self::Password { username, password }))
            }
            (None, None, None) => Ok(None),
            _ => Err(Error::invalid(
                "`credentials` take a `username` with no `:` and a `password`, or an `identity_token`",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn locations(name: &str, env: &[(&str, &str)]) -> Result<Vec<String>> {
        let env = env.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let password = Some(SecretValue("secret".into()));
        let credentials = Credentials { username: Some("ada".into()), password, identity_token: None };
        let describe = |Location { server, repository, is_plain, login, .. }| {
            let user = if let Some(Login::Password { username, .. }) = login { username + "@" } else { String::new() };
            format!("{}://{user}{server}/{repository}", if is_plain { "http" } else { "https" })
        };
        Ok(Settings::new(&name.parse()?, Some(credentials), &env)?.locations.into_iter().map(describe).collect())
    }

    #[test]
    fn a_bare_name_is_looked_for_at_docker_hub() {
        assert_eq!(locations("debian", &[]).unwrap(), ["https://ada@registry-1.docker.io/library/debian"]);
    }

    #[test]
    fn mirrors_come_first_and_have_only_their_own_logins() {
        let mirrors = "a.example, reg.example=http://b.example:81/hub/,docker.io=https://bob:x=y@c.example";
        let env = [(MIRRORS_VARIABLE, mirrors), (PLAIN_HTTP_VARIABLE, "Reg.example")];
        assert_eq!(
            locations("team/app", &env).unwrap(),
            [
                "https://a.example/team/app",
                "https://bob@c.example/team/app",
                "https://ada@registry-1.docker.io/team/app"
            ]
        );
        assert_eq!(
            locations("reg.example/app", &env).unwrap(),
            ["http://b.example:81/hub/app", "http://ada@reg.example/app"]
        );
    }

    #[test]
    fn a_malformed_mirror_is_refused_and_not_repeated() {
        let error = locations("debian", &[(MIRRORS_VARIABLE, "ftp://bob:hunter2@a.example")]).unwrap_err();
        assert!(error.message.contains("malformed") && !error.message.contains("hunter2"), "{error}");
    }
}
