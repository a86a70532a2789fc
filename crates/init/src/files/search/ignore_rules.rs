//! The ignore files that hold in a directory, with ripgrep's order of precedence.
//!
//! They are opened as `read_file` opens a file. One that cannot be used is named as a problem, and hides nothing.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::OFlags;

use super::skipped::{describe, problem};
use crate::files::excerpt::without_bom;
use crate::files::messages::Homes;
use crate::limits;
use crate::resolve::{self, Last, Parents, resolve};

/// An earlier one wins over a later one, and among those of one kind the deepest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Rgignore,
    Ignore,
    Gitignore,
    /// A repository's `info/exclude`.
    Exclude,
    /// The user's `core.excludesFile`.
    Global,
}

const IN_DIRECTORIES: [(&[u8], Kind); 3] =
    [(b".rgignore", Kind::Rgignore), (b".ignore", Kind::Ignore), (b".gitignore", Kind::Gitignore)];

/// The default ignores nothing, and reads no files.
#[derive(Clone, Default)]
pub struct Rules {
    /// In the order in which they are asked.
    files: Vec<IgnoreFile>,
    is_on: bool,
    global: Option<Arc<Gitignore>>,
}

#[derive(Clone)]
struct IgnoreFile {
    kind: Kind,
    /// The length of the path of the directory that its patterns are from.
    base: usize,
    patterns: Arc<Gitignore>,
}

/// Each `directory` is an absolute path without links, with a closing slash.
impl Rules {
    /// What the user's settings and the directories above `directory` say.
    pub fn above(directory: &[u8], homes: &Homes, problems: &mut Vec<String>) -> Self {
        let global = global_path(homes).and_then(|path| load(&path, problems));
        let mut rules = Self { files: Vec::new(), is_on: true, global };
        for slash in memchr::memchr_iter(b'/', &directory[..directory.len() - 1]) {
            let parent = &directory[..=slash];
            let has = |name: &[u8]| {
                resolve(&[parent, name].concat(), Last::Keep, Parents::Require).is_ok_and(|it| it.found.is_some())
            };
            rules.enter(parent, has, problems);
        }
        rules
    }

    /// Adds the files of a directory. `has` says whether a name is in it.
    pub fn enter(&mut self, directory: &[u8], has: impl Fn(&[u8]) -> bool, problems: &mut Vec<String>) {
        if !self.is_on {
            return;
        }
        let mut found = Vec::new();
        if has(b".git") {
            // The rules of one repository do not hold in another inside it.
            self.files.retain(|file| file.kind < Kind::Gitignore);
            found.push((Kind::Global, self.global.clone()));
            found.push((Kind::Exclude, load(&[&common_dir(directory), &b"/info/exclude"[..]].concat(), problems)));
        }
        for (name, kind) in IN_DIRECTORIES.into_iter().filter(|(name, _)| has(name)) {
            found.push((kind, load(&[directory, name].concat(), problems)));
        }
        for (kind, patterns) in found.into_iter().filter_map(|(kind, patterns)| Some((kind, patterns?))) {
            let place = self.files.partition_point(|file| file.kind < kind);
            self.files.insert(place, IgnoreFile { kind, base: directory.len(), patterns });
        }
    }

    pub fn ignore(&self, directory: &[u8], name: &[u8], is_dir: bool) -> bool {
        if self.files.is_empty() {
            return false;
        }
        let path = [directory, name].concat();
        let mut verdicts =
            self.files.iter().map(|file| file.patterns.matched(OsStr::from_bytes(&path[file.base..]), is_dir));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }
}

fn load(path: &[u8], problems: &mut Vec<String>) -> Option<Arc<Gitignore>> {
    let build = |content: Vec<u8>| {
        let mut builder = GitignoreBuilder::new(".");
        for line in String::from_utf8_lossy(without_bom(&content)).lines() {
            // As in git, a line that is no pattern matches nothing.
            let _ = builder.add_line(None, line);
        }
        builder.build().map_err(|_| io::Error::other("its patterns are too complex"))
    };
    match read(path)
        .map_err(|failure| failure.advice.map_or(failure.cause, |_| io::Error::other("it is no regular file")))
        .and_then(build)
    {
        Ok(patterns) => (!patterns.is_empty()).then(|| patterns.into()),
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => None,
        Err(cause) => {
            problems.push(problem(path, &format!("{}, so its rules are not applied", describe(cause))));
            None
        }
    }
}

fn read(path: &[u8]) -> resolve::Result<Vec<u8>> {
    let file = resolve(path, Last::Follow, Parents::Require)?.open_file(OFlags::RDONLY)?;
    let mut content = Vec::new();
    if file.take(limits::IGNORE_FILE_BYTES + 1).read_to_end(&mut content)? as u64 > limits::IGNORE_FILE_BYTES {
        return Err(rustix::io::Errno::FBIG.into());
    }
    Ok(content)
}

/// Where the repository in `directory` keeps what its worktrees share.
fn common_dir(directory: &[u8]) -> Vec<u8> {
    let follow = |base: &[u8], name: &[u8], prefix: &[u8]| {
        let content = read(&[base, b"/", name].concat()).ok()?;
        let target = content.strip_prefix(prefix)?.trim_ascii();
        Some(if target.starts_with(b"/") { target.to_vec() } else { [base, b"/", target].concat() })
    };
    let git_dir = follow(directory, b".git", b"gitdir:").unwrap_or_else(|| [directory, b".git"].concat());
    follow(&git_dir, b"commondir", b"").unwrap_or(git_dir)
}

fn global_path(Homes { home, config_home }: &Homes) -> Option<Vec<u8>> {
    let home = home.as_ref()?;
    let config_home = config_home.clone().unwrap_or_else(|| format!("{home}/.config"));
    let named = [format!("{home}/.gitconfig"), format!("{config_home}/git/config")].into_iter().find_map(|path| {
        let content = String::from_utf8(read(path.as_bytes()).ok()?).ok()?;
        Some(content.parse::<gix_config::File>().ok()?.string("core.excludesFile")?.to_vec())
    });
    let path = named.unwrap_or_else(|| format!("{config_home}/git/ignore").into());
    Some(path.strip_prefix(b"~/").map_or(path.clone(), |rest| [home.as_bytes(), b"/", rest].concat()))
}
