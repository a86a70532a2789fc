//! Which changed paths git ignores. Where that is in doubt, a path is not ignored, so that the review shows it.
//!
//! A new file is held against the sandbox's rules. A change to a file of the host's is held against the host's
//! rules, so that the sandbox cannot take it out of the review by editing `.gitignore`. A tracked path is never
//! ignored, and outside a repository every file of the host's counts as tracked.

use std::io;
use std::time::Instant;

use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};

use super::locate::Locator;
use super::tracked::Tracked;
use crate::entry::{Entry, Trees};
use crate::limits::{IGNORE_TIME, MAX_IGNORE_BYTES, MAX_PATTERN_DOUBLE_STARS, MAX_PATTERN_STARS};
use crate::path::RelPath;
use crate::view::View;

/// Answers cheaply when asked in the entries' order.
pub struct Ignored<'a> {
    host: Side<'a>,
    sandbox: Side<'a>,
    tracked: Tracked<'a>,
    /// The directories from the top down to the last path.
    directories: Vec<(RelPath, Place)>,
}

/// What the indexes say of a directory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    NoRepository,
    /// The top of a work tree. The rules from above do not reach into it.
    Top,
    Inside,
    /// An index could not be read, so anything here may be tracked.
    Unknown,
}

impl<'a> Ignored<'a> {
    /// `workspace` is absolute, and `sandbox` has all the changes.
    pub fn new(workspace: &str, sandbox: View<'a>) -> Self {
        let deadline = Instant::now() + IGNORE_TIME;
        let side = |view| Side { view, levels: Vec::new(), budget: MAX_IGNORE_BYTES, deadline };
        let tracked = Tracked::new(sandbox, Locator::new(workspace), deadline);
        Self { host: side(View::HOST), sandbox: side(sandbox), tracked, directories: Vec::new() }
    }

    /// The highest ignored path at or above an entry.
    pub fn group(&mut self, entry: &Entry, trees: &mut Trees) -> Option<RelPath> {
        let place = self.descend(&entry.path.parent(), trees);
        if place == Place::Unknown
            || place == Place::NoRepository && entry.old.is_some()
            || self.tracked.contains(&entry.path)
        {
            return None;
        }
        let (side, is_dir) = match entry.old {
            Some(old) => (&mut self.host, old.is_dir()),
            None => (&mut self.sandbox, entry.is_dir()),
        };
        side.descend(&self.directories, &self.tracked, trees);
        side.group(&entry.path, is_dir)
    }

    fn descend(&mut self, to: &RelPath, trees: &mut Trees) -> Place {
        self.directories.retain(|(directory, _)| to.is_within(directory));
        for directory in [RelPath::default()].into_iter().chain(to.prefixes()).skip(self.directories.len()) {
            let above = self.directories.last().map(|(_, place)| *place);
            let place = match (self.tracked.add(trees, &directory), above) {
                (Err(_), _) | (_, Some(Place::Unknown)) => Place::Unknown,
                (Ok(true), Some(Place::Top | Place::Inside)) => Place::Top,
                (Ok(false), Some(Place::Top | Place::Inside)) => Place::Inside,
                (Ok(is_top), _) => self.first_repository(&directory, is_top, trees).unwrap_or(Place::Unknown),
            };
            self.directories.push((directory, place));
        }
        self.directories.last().map_or(Place::Unknown, |(_, place)| *place)
    }

    /// The place of a directory that no work tree of the workspace's lies above.
    fn first_repository(&mut self, directory: &RelPath, is_top: bool, trees: &mut Trees) -> io::Result<Place> {
        // What the sandbox makes must not change how the host's files are judged.
        let is_hosts = is_top && trees.host.node(&directory.join(b".git"))?.is_some();
        Ok(if is_hosts || directory.is_top() && self.tracked.add_enclosing(trees)? {
            Place::Top
        } else {
            Place::NoRepository
        })
    }
}

struct Side<'a> {
    view: View<'a>,
    /// The directories from the top down to the last path that was held against this side.
    levels: Vec<Level>,
    budget: u64,
    deadline: Instant,
}

struct Level {
    directory: RelPath,
    is_top: bool,
    rules: Rules,
}

enum Rules {
    /// The last that matches decides.
    Patterns(Vec<Pattern>),
    /// It is or lies in this ignored directory, so its own rules do not count.
    Ignored(RelPath),
    /// The ignore files could not be read, and a negated pattern in them might apply to any path.
    Unknown,
}

impl Side<'_> {
    fn descend(&mut self, directories: &[(RelPath, Place)], tracked: &Tracked, trees: &mut Trees) {
        let shared = self.levels.iter().zip(directories).take_while(|(level, (path, _))| level.directory == *path);
        self.levels.truncate(shared.count());
        for (directory, place) in &directories[self.levels.len()..] {
            // A submodule is tracked, whatever ignores it or the directory above it.
            let rules = match self.group(directory, true).filter(|_| !tracked.contains(directory)) {
                Some(group) => Rules::Ignored(group),
                None => self.load(directory, tracked, trees).map_or(Rules::Unknown, Rules::Patterns),
            };
            self.levels.push(Level { directory: directory.clone(), is_top: *place == Place::Top, rules });
        }
    }

    /// For a path in the deepest of the levels.
    fn group(&self, path: &RelPath, is_dir: bool) -> Option<RelPath> {
        if let Rules::Ignored(group) = &self.levels.last()?.rules {
            return Some(group.clone());
        }
        for level in self.levels.iter().rev() {
            let Rules::Patterns(patterns) = &level.rules else { return None };
            let inside = path.strip(&level.directory)?.bytes();
            let name_start = inside.iter().rposition(|byte| *byte == b'/').map(|slash| slash + 1);
            for pattern in patterns.iter().rev() {
                let (case, mode) = (Case::Sensitive, wildmatch::Mode::NO_MATCH_SLASH_LITERAL);
                if Instant::now() > self.deadline {
                    return None;
                } else if pattern.matches_repo_relative_path(inside[..].into(), name_start, Some(is_dir), case, mode) {
                    return (!pattern.is_negative()).then(|| path.clone());
                }
            }
            if level.is_top {
                break;
            }
        }
        None
    }

    fn load(&mut self, directory: &RelPath, tracked: &Tracked, trees: &mut Trees) -> Option<Vec<Pattern>> {
        // Only the host's `info/exclude` is read. The review sums up a change to that file as git's data, so the
        // sandbox could use its own to hide a file unnoticed.
        let exclude = tracked.exclude(trees, directory, &mut self.budget).ok()?;
        let own = self.view.read(trees, &directory.join(b".gitignore"), &mut self.budget).ok()?;
        exclude.iter().chain(&own).flat_map(|text| parse(text)).map(|it| is_safe_to_match(&it).then_some(it)).collect()
    }
}

fn parse(text: &[u8]) -> Vec<Pattern> {
    // Git skips the byte order mark of UTF-8 alone, and ends the last line. The library skips those of any encoding.
    let text = [b"\n", text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text), b"\n"].concat();
    gix_ignore::parse(&text, false).map(|(pattern, ..)| pattern).collect()
}

/// Whether matching this pattern is sure to be quick, and to agree with git, which ends a pattern at a NUL.
fn is_safe_to_match(Pattern { text, .. }: &Pattern) -> bool {
    let stars = || text.split(|byte| *byte != b'*').filter(|run| !run.is_empty());
    !text.contains(&0)
        && stars().count() <= MAX_PATTERN_STARS
        && stars().filter(|run| run.len() > 1).count() <= MAX_PATTERN_DOUBLE_STARS
}
