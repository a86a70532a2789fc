//! A sandbox's profile. Nothing is read from the workspace unless the caller names that file, or has trusted it.
//!
//! `choice` decides which profile applies, and `chain` reads it with all that it extends. [`project`] is about a
//! workspace's `sbx.toml`: `trust` stores what was accepted, and `restrictions` is what is left once it has changed.

mod chain;
mod choice;
pub mod project;
mod restrictions;
mod trust;

use std::collections::BTreeMap;
use std::path::Path;

use sandboxd_protocol::approval::Approval;
use sandboxd_protocol::secrets::Secret;
use sandboxd_protocol::spec::{Network, NetworkMode, ProfileFile, Spec};
use sandboxd_protocol::{Error, Result};

pub use self::chain::list;
use self::chain::{BUILT_IN, Chain, File, blame, merge};
use self::choice::Choice;

/// A chain of profiles and a spec's overrides, merged.
#[derive(Debug, Clone)]
pub struct Profile {
    pub name: String,
    /// About a file that was passed over.
    pub warnings: Vec<String>,
    /// Whether it stands in for a trusted `sbx.toml` that no longer applies, and so grants nothing.
    pub restrictions_only: bool,
    /// The built-in profile at the end of the chain. Its limits and covers are defaults.
    pub(crate) built_in: &'static ProfileFile,
    built_in_name: &'static str,
    /// What the caller added.
    pub(crate) own: ProfileFile,
    /// Each file of the chain with its text, to point at a line.
    files: Vec<File>,
}

impl Profile {
    /// `config_dir` is the caller's, and `workspace` is free of links.
    pub fn load(spec: &Spec, config_dir: &Path, workspace: Option<&Path>) -> Result<Self> {
        let Choice { name, chain, restrictions_only, warnings } = choice::choose(spec, config_dir, workspace)?;
        let Chain { built_in_name, own, files } = chain;
        let (built_in, own) = (&BUILT_IN[built_in_name], merge(own, spec.overrides()));
        Ok(Self { name, warnings, restrictions_only, built_in, built_in_name, own, files })
    }

    /// The whole chain merged, as if it were one file that extends nothing.
    pub fn merged(&self) -> ProfileFile {
        merge(self.built_in.clone(), self.own.clone())
    }

    /// The approval rules of the built-in profile and the caller together.
    pub fn approval(&self) -> Approval {
        let section = |file: &ProfileFile| ProfileFile { approval: file.approval.clone(), ..ProfileFile::default() };
        merge(section(self.built_in), section(&self.own)).approval
    }

    /// The network rules of both together, with `mode` settled: an `allow`, a secret, `learn` or `ask` means `allowlist`.
    ///
    /// Rules that the caller's choice of mode would not enforce are refused. That choice lifts a built-in `allow`.
    pub fn network(&self) -> Result<Network> {
        let section = |file: &ProfileFile| ProfileFile { network: file.network.clone(), ..ProfileFile::default() };
        let (mut base, mode) = (section(self.built_in), self.own.network.mode);
        if mode.is_some_and(|mode| mode != NetworkMode::Allowlist) {
            (base.network.allow, base.network.learn) = (Vec::new(), None);
        }
        let mut network = merge(base, section(&self.own)).network;
        let secrets = self.secrets();
        network.allow.extend(secrets.values().flat_map(|secret| secret.hosts.iter().cloned()));
        let is_asking = network.ask == Some(true);
        let wants_list = !network.allow.is_empty() || network.learn == Some(true) || is_asking;
        let has_rules = wants_list || !network.deny.is_empty() || !network.hosts.is_empty();
        let mode = mode.or(wants_list.then_some(NetworkMode::Allowlist)).or(network.mode).unwrap_or(NetworkMode::None);
        let problem = match mode {
            NetworkMode::None | NetworkMode::Host if is_asking || !secrets.is_empty() => {
                "`ask` and secrets need the sandbox's proxy, which network.mode `none` and `host` do without"
            }
            NetworkMode::None if wants_list => "network.mode is `none`, so `allow` and `learn` would do nothing",
            NetworkMode::Host if has_rules => {
                "network.mode is `host`, so `allow`, `deny`, `hosts` and `learn` would not hold"
            }
            NetworkMode::Host if !network.publish.is_empty() => {
                "network.mode is `host`, where every port is the host's without `publish`"
            }
            _ => return Ok(Network { mode: Some(mode), ..network }),
        };
        Err(self.blame("mode", Error::invalid(format!("{problem}; remove one of them, or use the mode `allowlist`"))))
    }

    /// The caller's choice of a mode without a proxy lifts the built-in ones, as it lifts a built-in `allow`.
    pub fn secrets(&self) -> BTreeMap<String, Secret> {
        let has_proxy = self.own.network.mode.is_none_or(|mode| mode == NetworkMode::Allowlist);
        let section = |file: &ProfileFile| ProfileFile { secrets: file.secrets.clone(), ..ProfileFile::default() };
        merge(if has_proxy { section(self.built_in) } else { ProfileFile::default() }, section(&self.own)).secrets
    }

    pub fn has_ssh_agent(&self) -> bool {
        self.get(|file| file.network.ssh_agent) == Some(true)
    }

    /// `spec`, which this profile was loaded for, with the profile files' rules copied into it. It gives the same rules
    /// even if those files change.
    pub fn pin(&self, spec: Spec) -> Spec {
        let ProfileFile { extends: _, filesystem, network, secrets, system, env, limits, layers, approval } =
            self.own.clone();
        Spec {
            profile: Some(chain::unshadowed(self.built_in_name)),
            find_profile: false,
            filesystem,
            network,
            secrets,
            system,
            env,
            limits,
            layers,
            approval,
            ..spec
        }
    }

    /// Whether it is, or extends, the built-in profile of a coding agent.
    pub(crate) fn is_for_an_agent(&self) -> bool {
        chain::is_agent(self.built_in_name)
    }

    /// The files of the chain.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| file.path.as_path())
    }

    /// The caller's choice for a key, or else the built-in one.
    pub fn get<T>(&self, key: impl Fn(&ProfileFile) -> Option<T>) -> Option<T> {
        key(&self.own).or_else(|| key(self.built_in))
    }

    /// The built-in entries of a list and then the caller's.
    pub fn list(&self, key: fn(&ProfileFile) -> &Vec<String>) -> impl Iterator<Item = &str> {
        key(self.built_in).iter().chain(key(&self.own)).map(String::as_str)
    }

    /// Adds the file and line at which `written`, a key or a string, stands, if it came from a file.
    pub fn blame(&self, written: &str, error: Error) -> Error {
        // The line may be one of the trusted text, which the file no longer has.
        let why = self.warnings.iter().filter(|_| self.restrictions_only);
        why.fold(blame(&self.files, written, error), Error::advise)
    }
}

#[cfg(test)]
mod tests {
    use crate::host_files::read_text;
    use sandboxd_protocol::spec::{Home, WorkspaceAccess};
    use sandboxd_protocol::values::Size;

    use super::*;

    fn load(files: &[(&str, &[u8])]) -> Result<Profile> {
        let config = tempfile::tempdir().unwrap();
        let dir = config.path().join("sandboxd/profiles");
        std::fs::create_dir_all(&dir).unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(dir.join(format!("{name}.toml")), text).unwrap());
        Profile::load(&Spec { profile: Some("a".into()), ..Spec::default() }, config.path(), None)
    }

    #[test]
    fn lists_add_up_and_values_replace() {
        let a = b"extends = './b.toml'\nfilesystem.read = ['/a']\nlimits.memory = '1G'";
        let b = b"extends = 'strict'\nfilesystem.read = ['/b']\nlimits = { memory = '3G', pids = 9 }";
        let merged = load(&[("a", a), ("b", b)]).unwrap().merged();
        assert_eq!(merged.filesystem.read, ["/b", "/a"]);
        assert_eq!((merged.limits.memory, merged.limits.pids), (Some(Size::Bytes(1 << 30)), Some(9)));
        assert_eq!(merged.filesystem.home, Some(Home::Empty));
        assert_eq!(merged.filesystem.workspace_access, Some(WorkspaceAccess::Write));
        assert!(merged.filesystem.hide.contains(&"~/.ssh".to_owned()));
    }

    #[test]
    fn approval_and_network_keys_of_a_built_in_profile_apply() {
        let built_in = "approval = { mode = 'auto', deny = ['git push'] }\nnetwork.allow = ['a.test']";
        let built_in = Box::leak(Box::new(merge(BUILT_IN["default"].clone(), toml::from_str(built_in).unwrap())));
        let with = |own: &str| Profile { built_in, ..load(&[("a", own.as_bytes())]).unwrap() };

        let approval = with("approval.deny = ['rm']").approval();
        assert_eq!(approval, toml::from_str("mode = 'auto'\ndeny = ['git push', 'rm']").unwrap());
        let cases = [
            ("", "mode = 'allowlist'\nallow = ['a.test']"),
            ("network.allow = ['b.test']", "mode = 'allowlist'\nallow = ['a.test', 'b.test']"),
            ("network.mode = 'none'", "mode = 'none'"),
            ("network.mode = 'host'", "mode = 'host'"),
        ];
        for (own, expected) in cases {
            assert_eq!(with(own).network().unwrap(), toml::from_str(expected).unwrap(), "{own}");
        }
    }

    #[test]
    fn files_are_read_as_editors_save_them() {
        let text = "\u{feff}[filesystem]\r\nhide = [\"é\"]\r\n";
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin_comment = b"# caf\xe9\r[filesystem]\rhide = [\"\xc3\xa9\"]";
        for bytes in [text.as_bytes(), &wide, latin_comment] {
            assert_eq!(load(&[("a", bytes)]).unwrap().own.filesystem.hide, ["é"]);
        }
    }

    #[test]
    fn only_a_regular_file_is_ever_opened() {
        // Opening a socket fails with ENXIO, so another error shows that it was not tried.
        let dir = tempfile::tempdir().unwrap();
        let _socket = std::os::unix::net::UnixListener::bind(dir.path().join("socket")).unwrap();
        assert!(read_text(&dir.path().join("socket")).unwrap_err().to_string().contains("not a regular file"));
        assert_eq!(read_text(Path::new("/proc/self/status")).unwrap(), "");
    }

    #[test]
    fn errors_name_the_file_and_line() {
        let cases: [(&[u8], &str); 6] = [
            (b"\n[limits]\nmemroy = '1G'", "a.toml:3: unknown key `memroy`; did you mean `memory`?"),
            (b"[limits]\nmemory = 'lots'", "a.toml:2: `lots` is not a size"),
            (b"\nextends = 'strikt'", "a.toml:2: no profile is named `strikt`; did you mean `strict`?"),
            (b"extends = 'a'", "a.toml:1: `extends` goes round in a circle"),
            (b"\n\nfilesystem.hide = ['caf\xe9']", "a.toml:3: this line is not UTF-8"),
            (b"\n[limits", "a.toml:2: "),
        ];
        for (text, expected) in cases {
            let message = load(&[("a", text)]).unwrap_err().message;
            assert!(message.contains(expected), "{message}");
        }
    }
}
