//! Finding a profile's file by its name, reading it with all that it extends, and merging them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sandbox_core::text_file::parse_toml;
use sandboxd_protocol::approval::Approval;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::sandboxes::ProfileInfo;
use sandboxd_protocol::secrets::Secret;
use sandboxd_protocol::spec::{Network, ProfileFile};
use sandboxd_protocol::{Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::host_files;
use crate::{limits, paths};

/// A profile's files, each of which extends the next, and the built-in profile that the last one extends.
#[derive(Debug, Clone)]
pub struct Chain {
    pub built_in_name: &'static str,
    /// The files, merged.
    pub own: ProfileFile,
    pub files: Vec<File>,
}

/// A profile's file, with the text that was parsed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub path: PathBuf,
    pub text: String,
}

pub const DEFAULT: &str = "default";

/// In the caller's configuration directory.
pub const USER_DIR: &str = "sandboxd/profiles";
const SYSTEM_DIR: &str = "/etc/sandboxd/profiles";

/// The built-in profiles that come last on the search path, so that a file of the same name wins.
const AGENTS: [(&str, &str); 4] = [
    ("claude", include_str!("../../../../profiles/claude.toml")),
    ("codex", include_str!("../../../../profiles/codex.toml")),
    ("gemini", include_str!("../../../../profiles/gemini.toml")),
    ("opencode", include_str!("../../../../profiles/opencode.toml")),
];

/// Before a built-in profile's name, it skips the search path.
const BUILT_IN_PREFIX: &str = "built-in:";

pub static BUILT_IN: LazyLock<BTreeMap<&str, ProfileFile>> = LazyLock::new(|| {
    let default = parse_built_in(include_str!("../../../../profiles/default.toml"));
    let general = [
        ("read-only", include_str!("../../../../profiles/read-only.toml")),
        ("strict", include_str!("../../../../profiles/strict.toml")),
    ];
    let others =
        general.into_iter().chain(AGENTS).map(|(name, text)| (name, merge(default.clone(), parse_built_in(text))));
    others.chain([(DEFAULT, default.clone())]).collect()
});

impl File {
    pub fn read(path: PathBuf) -> Result<Self> {
        let text = host_files::read_text(&path).step_with(|| format!("read the profile {}", path.display()))?;
        Ok(Self { path, text })
    }
}

impl Chain {
    /// `name` is a profile's name or an absolute path.
    pub fn named(name: &str, config_dir: &Path, workspace: Option<&Path>) -> Result<Self> {
        if name.contains('/') && !name.starts_with('/') {
            return Err(Error::invalid(format!("the profile path {name} is not absolute")));
        }
        Self::follow(name, |next, files| read_next(next, files, config_dir, workspace))
    }

    /// The chain that starts with a file that has been read already.
    pub fn starting_with(first: File, config_dir: &Path, workspace: Option<&Path>) -> Result<Self> {
        let (name, mut first) = (first.path.display().to_string(), Some(first));
        Self::follow(&name, |next, files| {
            first.take().map_or_else(|| read_next(next, files, config_dir, workspace), |first| Ok(Some(first)))
        })
    }

    /// The chain that had these files. None of them is read again.
    pub fn from_files(files: Vec<File>) -> Result<Self> {
        let name = files.first().map(|first| first.path.display().to_string()).unwrap_or_default();
        let mut files = files.into_iter();
        Self::follow(&name, |_, _| Ok(files.next()))
    }

    /// The files' choice for a key, or else the built-in one.
    pub fn get<T>(&self, key: impl Fn(&ProfileFile) -> Option<T>) -> Option<T> {
        key(&self.own).or_else(|| key(&BUILT_IN[self.built_in_name]))
    }

    /// The files merged over the agent's profile that they extend, if any, without `default`.
    pub fn with_agent(&self) -> ProfileFile {
        let agent = AGENTS.iter().find(|(name, _)| *name == self.built_in_name);
        merge(agent.map(|(_, text)| parse_built_in(text)).unwrap_or_default(), self.own.clone())
    }

    /// Follows `extends` to a built-in profile. `read` gets each other name, and the files before it, and gives
    /// `None` if no file has that name.
    fn follow(name: &str, mut read: impl FnMut(&str, &[File]) -> Result<Option<File>>) -> Result<Self> {
        let (mut next, mut own, mut files) = (name.to_owned(), ProfileFile::default(), Vec::new());
        loop {
            let bare = next.strip_prefix(BUILT_IN_PREFIX).unwrap_or(&next);
            let built_in = BUILT_IN.get_key_value(bare).map(|(name, _)| *name);
            let is_searched = built_in.is_none() || is_agent(&next);
            let file = is_searched.then(|| read(&next, &files)).transpose();
            let Some(file) = file.map_err(|error| blame(&files, &next, error))?.flatten() else {
                let built_in_name = built_in.ok_or_else(|| Error::invalid("a file of the profile is missing"))?;
                return Ok(Self { built_in_name, own, files });
            };
            let parsed: ProfileFile = parse_toml(&file.path, &file.text)?;
            next = parsed.extends.clone().unwrap_or_else(|| DEFAULT.to_owned());
            own = merge(parsed, own);
            files.push(file);
        }
    }
}

fn parse_built_in(text: &str) -> ProfileFile {
    toml::from_str(text).expect("built-in profiles are tested")
}

pub fn is_agent(name: &str) -> bool {
    AGENTS.iter().any(|(agent, _)| *agent == name)
}

/// A name that means this built-in profile whatever files there are.
pub fn unshadowed(built_in_name: &str) -> String {
    [if is_agent(built_in_name) { BUILT_IN_PREFIX } else { "" }, built_in_name].concat()
}

fn read_next(next: &str, files: &[File], config_dir: &Path, workspace: Option<&Path>) -> Result<Option<File>> {
    let path = match files.last().and_then(|file| file.path.parent()) {
        _ if !next.contains('/') => match find(next, files, config_dir, workspace)? {
            Some(path) => path,
            None => return Ok(None),
        },
        Some(dir) => dir.join(next),
        None => PathBuf::from(next),
    };
    if files.len() == limits::PROFILE_DEPTH || files.iter().any(|seen| seen.path == path) {
        return Err(Error::invalid(format!("`extends` goes round in a circle at {next}")));
    }
    File::read(path).map(Some)
}

/// The general built-in profiles, the caller's, the machine's, and the agents'. An earlier name shadows a later one.
pub fn list(config_dir: &Path) -> Vec<ProfileInfo> {
    let info = |name: &str, source: String| ProfileInfo { name: name.to_owned(), source };
    let built_in = |name: &str| info(name, "built-in".to_owned());
    let mut profiles = Vec::from_iter(BUILT_IN.keys().copied().filter(|name| !is_agent(name)).map(built_in));
    for dir in search_path(config_dir) {
        let mut paths: Vec<_> = host_files::entries(&dir).map(|entry| entry.path()).collect();
        paths.sort();
        for path in paths {
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".toml"));
            if let Some(name) = name.filter(|name| profiles.iter().all(|known| known.name != *name)) {
                profiles.push(info(name, path.display().to_string()));
            }
        }
    }
    for (name, _) in AGENTS {
        if profiles.iter().all(|known| known.name != name) {
            profiles.push(built_in(name));
        }
    }
    profiles
}

/// Whether a command could have changed the file at `path`, or a link on the way to it.
pub fn is_in_workspace(path: &Path, workspace: Option<&Path>) -> bool {
    let inside = |path: &Path| workspace.is_some_and(|top| path.starts_with(top));
    paths::walk(path).is_ok_and(|(real, links)| inside(&real) || links.iter().any(|link| inside(&link.at)))
}

fn search_path(config_dir: &Path) -> [PathBuf; 2] {
    [config_dir.join(USER_DIR), SYSTEM_DIR.into()]
}

/// `None` for an agent's name that no file has. The files of the chain do not count for that, so the user's
/// `claude.toml` can extend `claude`.
fn find(name: &str, chain: &[File], config_dir: &Path, workspace: Option<&Path>) -> Result<Option<PathBuf>> {
    let dirs = search_path(config_dir);
    let counts =
        |path: &PathBuf| host_files::exists(path) && !(is_agent(name) && chain.iter().any(|file| file.path == *path));
    let Some(path) = dirs.iter().map(|dir| dir.join(format!("{name}.toml"))).find(counts) else {
        if is_agent(name) {
            return Ok(None);
        }
        let known = list(config_dir);
        let advice = match text::nearest(name, known.iter().map(|profile| profile.name.as_str())) {
            _ if name.ends_with(".toml") => format!("for a file, give a path such as ./{name}"),
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("`sbx profile list` shows the profiles; yours go in {}", dirs[0].display()),
        };
        return Err(Error::not_found(format!("no profile is named `{}`; {advice}", text::shorten(name, 64))));
    };
    if is_in_workspace(&path, workspace) {
        return Err(Error::denied(format!(
            "the profile `{name}` is inside the workspace, where a command could have changed it; \
            to use it all the same, give its path, {}",
            path.display()
        )));
    }
    Ok(Some(path))
}

/// Adds the file and line at which `written`, a key or a string, stands.
pub fn blame(files: &[File], written: &str, error: Error) -> Error {
    let quoted = [format!("\"{written}\""), format!("'{written}'")];
    let holds = |line: &str| {
        let key = line.split('=').next().and_then(|key| key.trim().trim_end_matches(']').rsplit('.').next());
        !line.trim_start().starts_with('#') && (key == Some(written) || quoted.iter().any(|form| line.contains(form)))
    };
    match files.iter().find_map(|File { path, text }| Some((path, text.lines().position(holds)? + 1))) {
        Some((path, line)) => Error { message: format!("{}:{line}: {}", path.display(), error.message), ..error },
        None => error,
    }
}

/// Lists add up, and `over`'s single values win. The patterns name every key, so that a new one cannot be dropped.
pub fn merge(mut base: ProfileFile, over: ProfileFile) -> ProfileFile {
    use sandboxd_protocol::spec::{Env, Filesystem, Layers, Limits, System};
    macro_rules! section {
        ($section:ident: $type:ident { add: [$($list:ident),*], replace: [$($value:ident),*] }) => {
            let $type { $($list,)* $($value,)* } = $section;
            $(base.$section.$list.extend($list);)*
            $(base.$section.$value = $value.or(base.$section.$value);)*
        };
    }
    let ProfileFile { extends: _, filesystem, network, secrets, system, env, limits, layers, approval } = over;
    section!(system: System { add: [], replace: [image, root, nested] });
    section!(filesystem: Filesystem {
        add: [
            read, write, read_if_present, write_if_present, mounts, devices, protect, hide, system, toolchains, caches,
            private_caches, settings
        ],
        replace: [home, named_home, workspace_at, workspace_access, copy_on_write]
    });
    section!(network: Network { add: [allow, deny, hosts, publish], replace: [mode, learn, ask, ask_timeout_secs, ssh_agent] });
    for (name, secret) in secrets {
        let merged = match base.secrets.remove(&name) {
            Some(earlier) if !secret.names_a_source() => add_to_secret(earlier, secret),
            // A value never goes to a host that was named for another source.
            earlier => {
                base.filesystem.hide.extend(earlier.and_then(|earlier| earlier.from_file));
                secret
            }
        };
        base.secrets.insert(name, merged);
    }
    section!(env: Env { add: [inherit, set, path], replace: [] });
    section!(limits: Limits { add: [], replace: [memory, cpus, pids, tmp, caches, disk] });
    section!(layers: Layers { add: [], replace: [landlock, cgroup, id_mapping] });
    section!(approval: Approval { add: [allow, deny], replace: [mode] });
    ProfileFile { extends: None, ..base }
}

fn add_to_secret(mut secret: Secret, more: Secret) -> Secret {
    let lists =
        [(&mut secret.hosts, more.hosts), (&mut secret.headers, more.headers), (&mut secret.requests, more.requests)];
    for (list, mut entries) in lists {
        entries.retain(|entry| !list.contains(entry));
        list.extend(entries);
    }
    Secret { optional: secret.optional && more.optional, ..secret }
}
