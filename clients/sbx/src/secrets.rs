//! `--secret`, and the line that suggests it in place of `-e`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use sandboxd_protocol::secrets::{Secret, SecretValue};

use crate::daemon::remote;
use crate::output;

/// The last words of variables that usually hold a key for an HTTP service.
const KEY_WORDS: [&str; 6] = ["APIKEY", "AUTH", "KEY", "PAT", "SECRET", "TOKEN"];

/// Each flag is `NAME@HOST`. A name that is given again gets another host.
pub fn from_flags(flags: &[String]) -> Result<BTreeMap<String, Secret>> {
    let mut secrets = BTreeMap::<String, Secret>::new();
    for flag in flags {
        // The flag is not repeated, since people write the value here.
        let Some((name, host)) = flag.split_once('@').filter(|(name, _)| !name.contains('=')) else {
            bail!("--secret takes the name of a variable and a host, and no value, as in API_KEY@api.example.com");
        };
        secrets.entry(name.to_owned()).or_default().hosts.push(host.to_owned());
    }
    Ok(secrets)
}

/// With `--host`, the environment that is sent is that machine's. As with `-e`, a flag means this machine's variable.
pub fn own_values(secrets: &BTreeMap<String, Secret>) -> BTreeMap<String, SecretValue> {
    let names = secrets.keys().filter(|_| remote().is_some());
    names.filter_map(|name| Some((name.clone(), SecretValue(std::env::var(name).ok()?)))).collect()
}

pub fn suggest_for(variables: &BTreeMap<String, String>) {
    for (name, _) in variables.iter().filter(|(name, value)| looks_like_a_key(name) && !value.is_empty()) {
        output::note(format!(
            "commands can read {name}; with `--secret {name}@HOST` in place of -e, they can use it and not read it"
        ));
    }
}

fn looks_like_a_key(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    !name.contains("PUBLIC") && name.rsplit('_').next().is_some_and(|last| KEY_WORDS.contains(&last))
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_are_told_by_their_last_word() {
        for name in ["OPENAI_API_KEY", "GH_TOKEN", "npm_token", "TOKEN", "GITLAB_PAT", "CLIENT_SECRET"] {
            assert!(super::looks_like_a_key(name), "{name}");
        }
        for name in ["PATH", "MONKEY", "KEYMAP", "MAX_TOKENS", "SSH_PUBLIC_KEY", "TOKEN_FILE"] {
            assert!(!super::looks_like_a_key(name), "{name}");
        }
    }
}
