//! A sandbox's secrets as its proxy has them: where each may go, and putting it there. No I/O.

pub mod authority;
mod requests;
pub(crate) mod scrub;

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use memchr::memmem;
use sandboxd_protocol::secrets::{self as wire, PLACEHOLDER_PREFIX, SecretValue};
use sandboxd_protocol::{Error, Result};

use self::requests::RequestRule;
use self::scrub::Patterns;
use crate::entry::Entry;
use crate::host::{Target, shown};

/// The headers that services take keys in.
const KEY_HEADERS: [&str; 12] = [
    "authorization",
    "api-key",
    "apikey",
    "job-token",
    "ocp-apim-subscription-key",
    "private-token",
    "x-access-token",
    "x-api-key",
    "x-api-token",
    "x-auth-token",
    "x-goog-api-key",
    "x-vault-token",
];

/// With these, some servers take a request for another method or path than it has.
const OVERRIDES: [&str; 6] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-uri",
    "x-original-url",
    "x-rewrite-url",
];

/// Headers that say where a request goes or where it ends.
const ROUTING_HEADERS: [HeaderName; 5] =
    [header::HOST, header::CONNECTION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::UPGRADE];

#[derive(Default)]
pub struct Secrets {
    all: Vec<Secret>,
    /// What is scrubbed from answers.
    pub(crate) patterns: Arc<Patterns>,
}

struct Secret {
    name: String,
    placeholder: String,
    value: SecretValue,
    usage: Usage,
}

/// What a secret may be used for.
struct Usage {
    /// Each with the least that it must be reached by.
    hosts: Vec<(Entry, Transport)>,
    headers: Vec<HeaderName>,
    requests: Vec<RequestRule>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Transport {
    Plain,
    Tls,
}

/// Refuses a secret whose hosts, headers or requests are malformed.
pub fn check(name: &str, secret: &wire::Secret) -> Result<()> {
    Usage::parse(name, secret).map(drop)
}

impl Secrets {
    pub(crate) fn new(secrets: BTreeMap<String, (wire::Secret, SecretValue)>) -> Result<Self> {
        let patterns = Arc::new(Patterns::new(secrets.values().map(|(_, value)| value.0.as_str())));
        let secret = |(name, (secret, value)): (String, _)| {
            Ok(Secret { usage: Usage::parse(&name, &secret)?, placeholder: wire::placeholder(&name), name, value })
        };
        Ok(Self { all: secrets.into_iter().map(secret).collect::<Result<_>>()?, patterns })
    }

    pub(crate) fn cover(&self, target: &Target) -> bool {
        self.of(target).next().is_some()
    }

    /// Holds a request to `target` against `requests`, and returns the path to send. An error is the hint of a refusal.
    ///
    /// The limit also holds without the key, since an allowed request may have given the client a cookie.
    pub(crate) fn admit(&self, target: &Target, method: &str, path: &str) -> Result<String, String> {
        // The server gets the path that was judged, in case it would not have normalised it.
        let path = if self.limit(target) { requests::normalise(path) } else { path.to_owned() };
        self.of(target).map(|secret| secret.check(method, &path)).reduce(Result::or).transpose()?;
        Ok(path)
    }

    fn of(&self, target: &Target) -> impl Iterator<Item = &Secret> {
        self.all.iter().filter(|secret| secret.usage.reaches(target, Transport::Tls))
    }

    fn limit(&self, target: &Target) -> bool {
        self.of(target).any(|secret| !secret.usage.requests.is_empty())
    }

    /// Puts the values into a request that is known to go to `target`, and returns the path and query to send.
    ///
    /// An error is the hint of a refusal. `note` gets one for each placeholder that stays as it is.
    pub(crate) fn fill(
        &self,
        (target, transport): (&Target, Transport),
        request: &mut Parts,
        mut note: impl FnMut(String),
    ) -> Result<String, String> {
        let mut path = self.admit(target, request.method.as_str(), request.uri.path())?;
        if self.limit(target) {
            OVERRIDES.iter().for_each(|name| _ = request.headers.remove(*name));
        }
        let candidates = if may_have_placeholder(request) { self.all.as_slice() } else { &[] };
        for secret in candidates {
            match secret.fill((target, transport), &mut request.headers) {
                Ok(true) => secret.check(request.method.as_str(), &path)?,
                Ok(false) => {}
                Err(hint) => note(hint),
            }
            if request.uri.to_string().contains(&secret.placeholder) {
                note(format!("{} is put only in headers, so the URL had its placeholder; use a header", secret.name));
            }
        }
        path.extend(request.uri.query().map(|query| format!("?{query}")));
        Ok(path)
    }
}

impl Secret {
    fn check(&self, method: &str, path: &str) -> Result<(), String> {
        let rules = &self.usage.requests;
        if rules.is_empty() || requests::allow(rules, method, path) {
            return Ok(());
        }
        let (name, method, path) = (&self.name, shown(method), shown(path));
        Err(format!("secrets.{name}.requests does not have `{method} {path}`; add it to that list in the profile"))
    }

    /// Returns whether the value was put in. The error says why a placeholder was left, and then none was replaced.
    fn fill(&self, (target, transport): (&Target, Transport), headers: &mut HeaderMap) -> Result<bool, String> {
        let Self { name, usage, .. } = self;
        let found = headers.iter_mut().filter_map(|(header, value)| Some((header, self.put_in(value)?, value)));
        let (named, others): (Vec<_>, Vec<_>) = found.partition(|(header, ..)| usage.headers.contains(header));
        match (named.is_empty(), others.first()) {
            (true, None) => Ok(false),
            _ if !usage.reaches(target, Transport::Tls) => Err(format!(
                "{name} is not for this host, which got its placeholder; `--secret {name}@{target}` adds it"
            )),
            _ if !usage.reaches(target, transport) => Err(format!(
                "{name} is not sent without TLS, so the server got its placeholder; use https, or accept that with \
                `--secret {name}@http://{target}`"
            )),
            (true, Some((header, ..))) => Err(format!(
                "{name} is not put in the header {}, which had its placeholder; list that in secrets.{name}.headers",
                shown(header.as_str())
            )),
            (false, _) => {
                named.into_iter().for_each(|(_, filled, value)| *value = filled);
                Ok(true)
            }
        }
    }

    /// A header with the value in place of its first placeholder, if it has one.
    fn put_in(&self, header: &HeaderValue) -> Option<HeaderValue> {
        let replace = |text: &[u8]| {
            let (before, rest) = text.split_at(memmem::find(text, self.placeholder.as_bytes())?);
            Some([before, self.value.0.as_bytes(), &rest[self.placeholder.len()..]].concat())
        };
        let in_basic = || Some(format!("Basic {}", BASE64_STANDARD.encode(replace(&decode_basic(header)?)?)).into());
        let mut filled = HeaderValue::from_bytes(&replace(header.as_bytes()).or_else(in_basic)?).ok()?;
        // HTTP/2 then keeps it out of its table, where the size of a later guess would show whether that was right.
        filled.set_sensitive(true);
        Some(filled)
    }
}

impl Usage {
    fn parse(name: &str, secret: &wire::Secret) -> Result<Self> {
        let malformed = |key: &str, word: &str, why: &str| {
            Error::invalid(format!("secrets.{name}.{key} entry `{}` is malformed: {why}", shown(word)))
        };
        let host = |word: &String| {
            let entry = Entry::parse_allowed(word).map_err(|why| malformed("hosts", word, why))?;
            let (scheme, rest) = word.trim().split_once("://").unwrap_or(("https", word));
            match scheme {
                _ if rest.trim_end_matches('/').contains('/') => {
                    Err(malformed("hosts", word, "it has a path; name the host, and limit paths with `requests`"))
                }
                "https" => Ok((entry, Transport::Tls)),
                "http" => Ok((entry, Transport::Plain)),
                _ => Err(malformed("hosts", word, "a secret goes only into HTTP requests")),
            }
        };
        let header = |word: &String| match HeaderName::try_from(word) {
            Ok(header) if !ROUTING_HEADERS.contains(&header) => Ok(header),
            Ok(_) => Err(malformed("headers", word, "that header cannot carry a key")),
            Err(_) => Err(malformed("headers", word, "write a header's name alone, such as x-api-key")),
        };
        let request = |word: &String| RequestRule::parse(word).map_err(|why| malformed("requests", word, why));
        Ok(Self {
            hosts: secret.hosts.iter().map(host).collect::<Result<_>>()?,
            headers: match secret.headers.as_slice() {
                [] => KEY_HEADERS.map(HeaderName::from_static).into(),
                named => named.iter().map(header).collect::<Result<_>>()?,
            },
            requests: secret.requests.iter().map(request).collect::<Result<_>>()?,
        })
    }

    fn reaches(&self, target: &Target, transport: Transport) -> bool {
        self.hosts.iter().any(|(entry, least)| transport >= *least && entry.allows(target))
    }
}

/// Spares most requests without a key the search for each secret.
fn may_have_placeholder(request: &Parts) -> bool {
    let has = |text: &[u8]| memmem::find(text, PLACEHOLDER_PREFIX.as_bytes()).is_some();
    request.headers.values().any(|value| has(value.as_bytes()) || decode_basic(value).is_some())
        || request.uri.path_and_query().is_some_and(|path| has(path.as_str().as_bytes()))
}

fn decode_basic(header: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = header.as_bytes().split_at_checked("basic ".len())?;
    scheme.eq_ignore_ascii_case(b"basic ").then(|| BASE64_STANDARD.decode(encoded.trim_ascii()).ok())?
}
