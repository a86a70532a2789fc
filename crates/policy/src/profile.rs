//! Finding, reading and merging profiles. Nothing is read from the workspace unless the caller names that file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sandbox_core::text_file::{parse_toml, read_text};
use sandboxd_protocol::approval::Approval;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::sandboxes::ProfileInfo;
use sandboxd_protocol::spec::{Network, NetworkMode, ProfileFile, Spec};
use sandboxd_protocol::{Error, Result, text};

use crate::limits;

/// A chain of profiles and a spec's overrides, merged.
#[derive(Debug, Clone)]
pub struct Profile {
    pub name: String,
    /// About a file that was passed over.
    pub warnings: Vec<String>,
    /// The built-in profile at the end of the chain. Its limits and covers are defaults.
    pub(crate) built_in: &'static ProfileFile,
    built_in_name: &'static str,
    /// What the caller added.
    pub(crate) own: ProfileFile,
    /// Each file of the chain with its text, to point at a line.
    files: Vec<(PathBuf, String)>,
}

const SYSTEM_DIR: &str = "/etc/sandboxd/profiles";

static BUILT_IN: LazyLock<BTreeMap<&str, ProfileFile>> = LazyLock::new(|| {
    let parse = |text| toml::from_str::<ProfileFile>(text).expect("built-in profiles are tested");
    let default = parse(include_str!("../../../profiles/default.toml"));
    BTreeMap::from([
        ("read-only", merge(default.clone(), parse(include_str!("../../../profiles/read-only.toml")))),
        ("strict", merge(default.clone(), parse(include_str!("../../../profiles/strict.toml")))),
        ("default", default),
    ])
});

impl Profile {
    /// `config_dir` is the caller's, and `workspace` is free of links.
    pub fn load(spec: &Spec, config_dir: &Path, workspace: Option<&Path>) -> Result<Self> {
        let name = spec.profile.clone().unwrap_or_else(|| "default".to_owned());
        if name.contains('/') && !name.starts_with('/') {
            return Err(Error::invalid(format!("the profile path {name} is not absolute")));
        }
        let mut own = spec.overrides();
        let mut files: Vec<(PathBuf, String)> = Vec::new();
        let mut next = name.clone();
        loop {
            if let Some((&built_in_name, built_in)) = BUILT_IN.get_key_value(next.as_str()) {
                return Ok(Self { name, warnings: Vec::new(), built_in, built_in_name, own, files });
            }
            let blame = |error| blame(&files, &next, error);
            let path = match files.last().and_then(|(path, _)| path.parent()) {
                _ if !next.contains('/') => find(&next, config_dir, workspace).map_err(blame)?,
                Some(dir) => dir.join(&next),
                None => PathBuf::from(&next),
            };
            if files.len() == limits::PROFILE_DEPTH || files.iter().any(|(seen, _)| *seen == path) {
                return Err(blame(Error::invalid(format!("`extends` goes round in a circle at {next}"))));
            }
            let text = read_text(&path).step_with(|| format!("read the profile {}", path.display())).map_err(blame)?;
            let file: ProfileFile = parse_toml(&path, &text)?;
            next = file.extends.clone().unwrap_or_else(|| "default".to_owned());
            own = merge(file, own);
            files.push((path, text));
        }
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

    /// The network rules of both together, with `mode` settled: an `allow` or `learn` means `allowlist`.
    ///
    /// Rules that the caller's choice of mode would not enforce are refused. That choice lifts a built-in `allow`.
    pub fn network(&self) -> Result<Network> {
        let section = |file: &ProfileFile| ProfileFile { network: file.network.clone(), ..ProfileFile::default() };
        let (mut base, mode) = (section(self.built_in), self.own.network.mode);
        if mode.is_some_and(|mode| mode != NetworkMode::Allowlist) {
            (base.network.allow, base.network.learn) = (Vec::new(), None);
        }
        let network = merge(base, section(&self.own)).network;
        let wants_list = !network.allow.is_empty() || network.learn == Some(true);
        let has_rules = wants_list || !network.deny.is_empty() || !network.hosts.is_empty();
        let mode = mode.or(wants_list.then_some(NetworkMode::Allowlist)).or(network.mode).unwrap_or(NetworkMode::None);
        let problem = match mode {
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

    /// `spec`, which this profile was loaded for, with the profile files' rules copied into it. It gives the same rules
    /// even if those files change.
    pub fn pin(&self, spec: Spec) -> Spec {
        let ProfileFile { extends: _, filesystem, network, env, limits, layers, approval } = self.own.clone();
        Spec {
            profile: Some(self.built_in_name.to_owned()),
            filesystem,
            network,
            env,
            limits,
            layers,
            approval,
            ..spec
        }
    }

    /// The files of the chain.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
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
        blame(&self.files, written, error)
    }
}

/// The built-in profiles, then the caller's, then the machine's. An earlier name shadows a later one.
pub fn list(config_dir: &Path) -> Vec<ProfileInfo> {
    let info = |name: &str, source: String| ProfileInfo { name: name.to_owned(), source };
    let mut profiles: Vec<_> = BUILT_IN.keys().map(|name| info(name, "built-in".to_owned())).collect();
    for dir in search_path(config_dir) {
        let mut paths: Vec<_> = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        paths.sort();
        for path in paths {
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".toml"));
            if let Some(name) = name.filter(|name| profiles.iter().all(|known| known.name != *name)) {
                profiles.push(info(name, path.display().to_string()));
            }
        }
    }
    profiles
}

fn search_path(config_dir: &Path) -> [PathBuf; 2] {
    [config_dir.join("sandboxd/profiles"), SYSTEM_DIR.into()]
}

fn find(name: &str, config_dir: &Path, workspace: Option<&Path>) -> Result<PathBuf> {
    let dirs = search_path(config_dir);
    let Some(path) = dirs.iter().map(|dir| dir.join(format!("{name}.toml"))).find(|path| path.exists()) else {
        let known = list(config_dir);
        let advice = match text::nearest(name, known.iter().map(|profile| profile.name.as_str())) {
            _ if name.ends_with(".toml") => format!("for a file, give a path such as ./{name}"),
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("`sbx profile list` shows the profiles; yours go in {}", dirs[0].display()),
        };
        return Err(Error::not_found(format!("no profile is named `{}`; {advice}", text::shorten(name, 64))));
    };
    let inside = |path: &Path| workspace.zip(path.canonicalize().ok()).is_some_and(|(top, path)| path.starts_with(top));
    if path.ancestors().any(inside) {
        return Err(Error::denied(format!(
            "the profile `{name}` is inside the workspace, where a command could have changed it; \
            to use it all the same, give its path, {}",
            path.display()
        )));
    }
    Ok(path)
}

fn blame(files: &[(PathBuf, String)], written: &str, error: Error) -> Error {
    let quoted = [format!("\"{written}\""), format!("'{written}'")];
    let holds = |line: &str| {
        let key = line.split('=').next().and_then(|key| key.trim().rsplit('.').next());
        !line.trim_start().starts_with('#') && (key == Some(written) || quoted.iter().any(|form| line.contains(form)))
    };
    match files.iter().find_map(|(path, text)| Some((path, text.lines().position(holds)? + 1))) {
        Some((path, line)) => Error { message: format!("{}:{line}: {}", path.display(), error.message), ..error },
        None => error,
    }
}

/// Lists add up, and `over`'s single values win. The patterns name every key, so that a new one cannot be dropped.
fn merge(mut base: ProfileFile, over: ProfileFile) -> ProfileFile {
    use sandboxd_protocol::spec::{Env, Filesystem, Layers, Limits};
    macro_rules! section {
        ($section:ident: $type:ident { add: [$($list:ident),*], replace: [$($value:ident),*] }) => {
            let $type { $($list,)* $($value,)* } = $section;
            $(base.$section.$list.extend($list);)*
            $(base.$section.$value = $value.or(base.$section.$value);)*
        };
    }
    let ProfileFile { extends: _, filesystem, network, env, limits, layers, approval } = over;
    section!(filesystem: Filesystem {
        add: [
            read, write, read_if_present, write_if_present, devices, protect, hide, system, toolchains, caches,
            private_caches
        ],
        replace: [home, named_home, workspace_access, copy_on_write]
    });
    section!(network: Network { add: [allow, deny, hosts, publish], replace: [mode, learn] });
    section!(env: Env { add: [inherit, set, path], replace: [] });
    section!(limits: Limits { add: [], replace: [memory, cpus, pids, tmp, caches] });
    section!(layers: Layers { add: [], replace: [landlock, cgroup, id_mapping] });
    section!(approval: Approval { add: [allow, deny], replace: [mode] });
    ProfileFile { extends: None, ..base }
}

#[cfg(test)]
mod tests {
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
