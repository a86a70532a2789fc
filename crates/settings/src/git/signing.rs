//! Git's settings for signing. The copy of the configuration lacks them, unless the sandbox's SSH agent can sign.

use std::collections::BTreeMap;

use super::syntax::{self, Section};
use crate::collector::Collector;
use crate::{filter, ssh};

const FORMAT: &str = "gpg.format";
const KEY: &str = "user.signingkey";
const KEY_COMMAND: &str = "gpg.ssh.defaultkeycommand";
const COMMITS: &str = "commit.gpgsign";
const SWITCHES: [&str; 3] = [COMMITS, "tag.gpgsign", "tag.forcesignannotated"];

/// The last value of each, in the files and includes that apply to the workspace.
#[derive(Default)]
pub struct Signing(BTreeMap<&'static str, String>);

impl Signing {
    pub fn note(&mut self, name: &[&str], value: &str) {
        let name = name.join(".");
        let known = [FORMAT, KEY, KEY_COMMAND].into_iter().chain(SWITCHES).find(|it| name.eq_ignore_ascii_case(it));
        self.0.extend(known.map(|name| (name, value.to_owned())));
    }

    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub fn signs_commits(&self) -> bool {
        self.is_on(COMMITS)
    }

    /// The text to put at the end of the configuration, if git can sign through the agent as it does outside.
    pub fn through_agent(&self, collector: &mut Collector<'_>) -> Option<String> {
        let home = collector.caller.home;
        self.0.get(FORMAT).filter(|format| *format == "ssh" && collector.caller.has_ssh_agent)?;
        let key = match self.0.get(KEY) {
            Some(written) => {
                let in_file = || Some(ssh::public_key(collector, &ssh::expand(written, home, home))?.1);
                (KEY, format!("key::{}", ssh::key_in(written.trim_start_matches("key::")).or_else(in_file)?))
            }
            None => (KEY_COMMAND, self.0.get(KEY_COMMAND).filter(|command| filter::is_clean(command))?.clone()),
        };
        // A password manager's own signer is not in the sandbox, and its agent serves as well.
        let fixed = [(FORMAT, "ssh"), ("gpg.ssh.program", "ssh-keygen")];
        let switches = SWITCHES.into_iter().filter(|name| self.is_on(name)).map(|name| (name, "true"));
        let sections =
            fixed.into_iter().chain(switches).chain([(key.0, key.1.as_str())]).filter_map(|(name, value)| {
                let (header, key) = name.rsplit_once('.')?;
                Some(Section { entries: vec![(key.to_owned(), Some(value.to_owned()))], ..Section::new(header) })
            });
        Some(syntax::write(&Vec::from_iter(sections)))
    }

    fn is_on(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| {
            ["true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
                || value.parse().is_ok_and(|n: i64| n != 0)
        })
    }
}
