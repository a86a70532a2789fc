//! The `ssh://[USER@]HOST[:PORT]` that names another machine.

use std::num::NonZeroU16;

/// No part of it can be taken for an option, or mean anything to the shell that runs a `ProxyCommand`.
#[derive(Debug, PartialEq)]
pub struct Host {
    user: Option<String>,
    pub name: String,
    port: Option<NonZeroU16>,
}

impl Host {
    pub fn parse(url: &str) -> Result<Self, &'static str> {
        let rest = url.strip_prefix("ssh://").ok_or("it does not start with ssh://")?;
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        if rest.contains('/') {
            return Err("it has a path (`--socket` names a socket on that machine)");
        }
        let (user, host_and_port) =
            rest.rsplit_once('@').map_or((None, rest), |(user, host_and_port)| (Some(user), host_and_port));
        let (name, port, punctuation) = match host_and_port.strip_prefix('[').and_then(|inside| inside.split_once(']'))
        {
            Some((address, port)) => (address, port, "._-:%"),
            None => {
                let (name, port) = host_and_port.split_at(host_and_port.find(':').unwrap_or(host_and_port.len()));
                (name, port, "._-+")
            }
        };
        if name.starts_with('-') || user.is_some_and(|user| user.starts_with('-')) {
            return Err("a host or user cannot start with `-`");
        }
        if !is_plain(name, punctuation) || user.is_some_and(|user| !is_plain(user, "._-+@")) {
            return Err("the host or user is empty, or has a character that no name has");
        }
        let number = || port.strip_prefix(':')?.parse().ok();
        let port = (!port.is_empty()).then(|| number().ok_or("the port is not from 1 to 65535")).transpose()?;
        Ok(Self { user: user.map(str::to_owned), name: name.to_owned(), port })
    }

    /// The last arguments of `ssh` before the command. What the URL leaves out comes from the user's configuration.
    pub fn arguments(&self) -> Vec<String> {
        let user = self.user.iter().flat_map(|user| ["-l".to_owned(), user.clone()]);
        let port = self.port.iter().flat_map(|port| ["-p".to_owned(), port.to_string()]);
        user.chain(port).chain(["--".to_owned(), self.name.clone()]).collect()
    }
}

fn is_plain(name: &str, punctuation: &str) -> bool {
    !name.is_empty() && name.chars().all(|character| character.is_alphanumeric() || punctuation.contains(character))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_becomes_arguments() {
        for (url, arguments) in [
            ("ssh://build", "-- build"),
            ("ssh://build.test/", "-- build.test"),
            ("ssh://dev@build:2222", "-l dev -p 2222 -- build"),
            ("ssh://dev@corp.test@build", "-l dev@corp.test -- build"),
            ("ssh://[::1]:22", "-p 22 -- ::1"),
        ] {
            assert_eq!(Host::parse(url).unwrap().arguments().join(" "), arguments);
        }
    }

    #[test]
    fn what_is_not_a_plain_name_is_refused() {
        let places = ["", "-v", "-l@h", "u@-h", "[-v]", "@h", "u@", "h:", "h:0", "h:65536", "h:x", "::1", "[::1]22"];
        for host_and_port in places.into_iter().chain(["a b", "a;b", "$(a)", "`a`@h", "u:secret@h", "h/path", "h\n"]) {
            assert!(Host::parse(&format!("ssh://{host_and_port}")).is_err(), "{host_and_port}");
        }
        assert!(Host::parse("build").is_err() && Host::parse("tcp://build").is_err());
    }
}
