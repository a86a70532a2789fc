//! For a sandbox with an SSH agent: copies what `ssh` needs to find a server, to know it, and to choose a key.

use std::path::{Path, PathBuf};

use crate::collector::{Collector, Origin};
use crate::filter::{self, Filter};
use crate::table::TABLE;

/// The rest run programs, name files and sockets that are not there, or send variables.
const KEPT: &str = "host hostname user port hostkeyalias identityfile proxyjump stricthostkeychecking checkhostip \
    addressfamily batchmode compression connecttimeout serveraliveinterval serveralivecountmax loglevel ciphers macs \
    kexalgorithms hostkeyalgorithms pubkeyacceptedalgorithms pubkeyacceptedkeytypes preferredauthentications";

const USUAL_KEYS: [&str; 5] = ["id_ed25519", "id_ed25519_sk", "id_ecdsa", "id_ecdsa_sk", "id_rsa"];
const KEY_TYPES: [&str; 3] = ["ssh-", "ecdsa-", "sk-"];
/// As many as ssh takes.
const MAX_KEYS: usize = 100;
const MAX_INCLUDES: usize = 16;

/// What has been read of the configuration.
struct Config {
    text: String,
    keys: Vec<PathBuf>,
    includes: usize,
    filter: Filter<'static>,
}

pub fn copy(collector: &mut Collector<'_>) {
    let dir = collector.caller.home.join(".ssh");
    let keys = USUAL_KEYS.map(|name| dir.join(name)).into();
    let mut config = Config { text: String::new(), keys, includes: 0, filter: Filter::new(&TABLE.git) };
    if config.read(collector, &dir.join("config")) {
        add(collector, dir.join("config"), config.text, config.filter);
    }
    if let Some(text) = read(collector, &dir.join("known_hosts")) {
        let lines = text.lines().filter(|line| line.split_whitespace().skip(1).take(2).any(is_key_type));
        let content = lines.flat_map(|line| [line, "\n"]).collect();
        add(collector, dir.join("known_hosts"), content, Filter::new(&TABLE.git));
    }
    // With a key's public half at hand, ssh offers that one of the agent's keys first.
    for key in config.keys.iter().take(MAX_KEYS) {
        if let Some((path, line)) = public_key(collector, key) {
            add(collector, path, line + "\n", Filter::new(&TABLE.git));
        }
    }
}

/// The file and the text of the public half of a key, which `path` names by either half. Its comment is left out.
pub fn public_key(collector: &mut Collector<'_>, path: &Path) -> Option<(PathBuf, String)> {
    let is_public = path.extension().is_some_and(|extension| extension == "pub");
    let path = if is_public { path.to_owned() } else { path.with_added_extension("pub") };
    let key = key_in(&collector.read(&path).ok()??.text)?;
    Some((path, key))
}

/// The type and the encoded key that a line starts with.
pub fn key_in(line: &str) -> Option<String> {
    let mut words = line.split_whitespace();
    let (kind, key) = (words.next().filter(|kind| is_key_type(kind))?, words.next()?);
    key.starts_with("AAAA").then(|| format!("{kind} {key}"))
}

/// A path as ssh and git take it. A relative one is from `dir`.
pub fn expand(written: &str, home: &Path, dir: &Path) -> PathBuf {
    let written = written.trim_matches('"');
    ["~/", "%d/"]
        .iter()
        .find_map(|start| written.strip_prefix(start))
        .map_or_else(|| dir.join(written), |it| home.join(it))
}

impl Config {
    /// Adds a file, with those that it includes by name in their places. False if there is none.
    fn read(&mut self, collector: &mut Collector<'_>, path: &Path) -> bool {
        let Some(text) = read(collector, path) else { return false };
        let (home, mut section) = (collector.caller.home, self.section());
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (keyword, value) = line.split_once([' ', '\t', '=']).unwrap_or((line, ""));
            let (keyword, value) = (keyword.to_ascii_lowercase(), value.trim_start_matches([' ', '\t', '=']));
            let value = value.split(" #").next().unwrap_or(value).trim_end();
            let is_clean = value.split_whitespace().all(filter::is_clean);
            match keyword.as_str() {
                "include" if !value.contains(['*', '?']) && self.includes < MAX_INCLUDES => {
                    for written in value.split_whitespace().take(MAX_INCLUDES) {
                        self.includes += 1;
                        self.read(collector, &expand(written, home, &home.join(".ssh")));
                        // ssh goes back to the section that it was in.
                        self.text.push_str(&section);
                    }
                }
                "host" | "match" => {
                    let can_hold =
                        is_clean && !value.to_ascii_lowercase().split_whitespace().any(|it| it.ends_with("exec"));
                    section = if can_hold { format!("{keyword} {value}\n") } else { "host !*\n".to_owned() };
                    self.text.push_str(&section);
                }
                _ if is_clean && KEPT.split_whitespace().any(|kept| kept == keyword) => {
                    self.keys.extend((keyword == "identityfile").then(|| expand(value, home, home)));
                    self.text.push_str(&format!("{keyword} {value}\n"));
                }
                _ => self.filter.leave_out(filter::label(&[&keyword])),
            }
        }
        true
    }

    /// The line that began the section which `text` ends in.
    fn section(&self) -> String {
        let begins = |line: &&str| line.starts_with("host ") || line.starts_with("match ");
        format!("{}\n", self.text.lines().rfind(begins).unwrap_or("host *"))
    }
}

fn is_key_type(word: &str) -> bool {
    KEY_TYPES.iter().any(|start| word.starts_with(start))
}

fn read(collector: &mut Collector<'_>, path: &Path) -> Option<String> {
    let read = collector.read(path).map_err(|reason| collector.refuse(path.to_owned(), path.to_owned(), &reason));
    Some(read.ok()??.text)
}

fn add(collector: &mut Collector<'_>, path: PathBuf, content: String, filter: Filter<'_>) {
    collector.add(Origin { source: path.clone(), at: path, is_trusted: false }, content, filter);
}
