//! An image's name, by the grammar of Docker's references: `[REGISTRY[:PORT]/]REPOSITORY[:TAG][@sha256:HEX]`.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::{Error, Result, text};

/// The registry of a name that has none.
pub const DEFAULT_REGISTRY: &str = "docker.io";

/// Where the default registry keeps the repositories whose names have one part.
const OFFICIAL: &str = "library/";
const DEFAULT_TAG: &str = "latest";
/// Of the registry and the repository together.
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

/// An image's name with its defaults filled in, so two spellings of one name are equal. `Display` writes it in full, as
/// in `docker.io/library/debian:latest`. As in Docker, a tag beside a digest is dropped.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reference {
    registry: String,
    repository: String,
    version: Version,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Version {
    Tag(String),
    Digest(String),
}

impl Reference {
    /// `HOST` or `HOST:PORT`, in lowercase.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// Such as `library/debian`.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The digest of its manifest, as `sha256:…`, if it is named by one.
    pub fn digest(&self) -> Option<&str> {
        match &self.version {
            Version::Tag(_) => None,
            Version::Digest(digest) => Some(digest),
        }
    }

    pub fn tag_or_digest(&self) -> &str {
        let (Version::Tag(word) | Version::Digest(word)) = &self.version;
        word
    }

    /// As people write it, such as `debian:12`. It parses to the same reference.
    pub fn short(&self) -> String {
        let official = self.repository.strip_prefix(OFFICIAL).filter(|name| !name.contains('/'));
        let short = format!("{}{}", official.unwrap_or(&self.repository), self.version);
        if short.parse().as_ref() == Ok(self) { short } else { self.to_string() }
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        parse(word).map_err(|why| {
            Error::invalid(format!("`{}` is not an image's name: {why}", text::escape(&*text::shorten(word, 100))))
                .advise("write it as in `debian:12` or `registry.example:5000/team/app:1`")
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}{}", self.registry, self.repository, self.version)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => write!(formatter, ":{tag}"),
            Self::Digest(digest) => write!(formatter, "@{digest}"),
        }
    }
}

fn parse(word: &str) -> Result<Reference, &'static str> {
    let require = |holds: bool, why| if holds { Ok(()) } else { Err(why) };
    require(!word.contains("://"), "it is a URL")?;
    require(!is_sha256(word.strip_prefix("sha256:").unwrap_or(word)), "it is an id")?;
    let (rest, digest) = word.split_once('@').map_or((word, None), |(rest, digest)| (rest, Some(digest)));
    let names_a_host =
        |first: &str| first == "localhost" || first.contains(['.', ':']) || first != first.to_ascii_lowercase();
    let (registry, rest) =
        rest.split_once('/').filter(|(first, _)| names_a_host(first)).unwrap_or((DEFAULT_REGISTRY, rest));
    let (repository, tag) = rest.split_once(':').unwrap_or((rest, DEFAULT_TAG));

    require(is_registry(registry), "its registry is not a host with an optional port")?;
    require(!repository.is_empty(), "the repository is missing")?;
    require(repository == repository.to_ascii_lowercase(), "a repository is in lowercase")?;
    require(
        repository.split('/').all(is_path_component),
        "each part of a repository has letters and digits, joined by `.`, `_`, `__` or dashes",
    )?;
    require(is_tag(tag), "a tag has 1 to 128 letters, digits, `_`, `.` and `-`, and starts with neither `.` nor `-`")?;
    require(
        digest.is_none_or(|digest| digest.strip_prefix("sha256:").is_some_and(is_sha256)),
        "a digest is `sha256:` and 64 hexadecimal digits in lowercase",
    )?;

    let registry = registry.to_ascii_lowercase();
    let registry = if registry == "index.docker.io" { DEFAULT_REGISTRY.to_owned() } else { registry };
    let prefix = if registry == DEFAULT_REGISTRY && !repository.contains('/') { OFFICIAL } else { "" };
    let repository = format!("{prefix}{repository}");
    require(registry.len() + 1 + repository.len() <= MAX_NAME, "it is longer than 255 characters")?;
    let version = digest.map_or_else(|| Version::Tag(tag.to_owned()), |digest| Version::Digest(digest.to_owned()));
    Ok(Reference { registry, repository, version })
}

fn is_registry(word: &str) -> bool {
    let (host, port) = word.rsplit_once(':').filter(|_| !word.ends_with(']')).unwrap_or((word, "443"));
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && !port.starts_with('+') && port.parse::<u16>().is_ok_and(|port| port != 0)
}

fn is_path_component(word: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    word.starts_with(is_plain) && word.ends_with(is_plain) && word.split(is_plain).all(is_separator)
}

fn is_tag(word: &str) -> bool {
    (1..=MAX_TAG).contains(&word.len())
        && !word.starts_with(['.', '-'])
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn is_sha256(hex: &str) -> bool {
    hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_digest(word: &str) -> String {
        word.replace("HEX", &"ab".repeat(32))
    }

    #[test]
    fn names_get_dockers_defaults() {
        for (word, full, short) in [
            ("debian", "docker.io/library/debian:latest", "debian:latest"),
            ("index.docker.io/debian:12", "docker.io/library/debian:12", "debian:12"),
            ("team/a__b--c.d:V_1.x", "docker.io/team/a__b--c.d:V_1.x", "team/a__b--c.d:V_1.x"),
            ("library/a/b", "docker.io/library/a/b:latest", "library/a/b:latest"),
            ("docker.io/a.b/c:1", "docker.io/a.b/c:1", "docker.io/a.b/c:1"),
            ("localhost:5000", "docker.io/library/localhost:5000", "localhost:5000"),
            ("localhost/app", "localhost/app:latest", "localhost/app:latest"),
            ("Reg.Example:5000/a/b:1", "reg.example:5000/a/b:1", "reg.example:5000/a/b:1"),
            ("[::1]:5000/app:1", "[::1]:5000/app:1", "[::1]:5000/app:1"),
            ("[::1]/app:1", "[::1]/app:1", "[::1]/app:1"),
            ("app:1@sha256:HEX", "docker.io/library/app@sha256:HEX", "app@sha256:HEX"),
        ] {
            let reference: Reference = with_digest(word).parse().unwrap();
            assert_eq!((reference.to_string(), reference.short()), (with_digest(full), with_digest(short)));
            assert_eq!(with_digest(full).parse(), Ok(reference));
        }
    }

    #[test]
    fn a_bad_name_says_what_is_wrong() {
        for (word, why) in [
            ("", "missing"),
            ("Debian", "lowercase"),
            ("https://reg.example/app", "URL"),
            ("HEX", "an id"),
            ("sha256:HEX", "an id"),
            ("a/../b", "each part"),
            ("a//b", "each part"),
            ("a___b", "each part"),
            ("a b", "each part"),
            ("app:", "a tag"),
            ("app:-1", "a tag"),
            ("app:1?x", "a tag"),
            ("app@sha256:ab", "a digest"),
            ("app@md5:HEX", "a digest"),
            ("./app", "its registry"),
            ("reg.example:0/app", "its registry"),
            ("reg_x.example/app", "its registry"),
            ("a/HEXHEXHEXHEX", "longer"),
        ] {
            let error = with_digest(word).parse::<Reference>().unwrap_err();
            assert!(error.message.contains(why), "{word}: {error}");
        }
    }
}
