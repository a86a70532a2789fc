//! Reads files and gathers the result within its bounds. It alone decides which named paths are shown.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use crate::caller::{Caller, Source};
use crate::filter::{self, Filter, Named};
use crate::limits::{FILE_BYTES, SHOWN_PATHS, TOTAL_BYTES};
use crate::secrets;

/// What a sandbox gets.
#[derive(Debug, Default)]
pub struct Settings {
    /// One for each file that was read, and one for each that could not be used.
    pub files: Vec<FilteredFile>,
    /// Files and directories of the host's that the settings name, such as git's hooks, to show read-only.
    pub shown: Vec<PathBuf>,
    /// The caller's variables that hold settings, without their secrets.
    pub variables: BTreeMap<String, String>,
    /// The hosts of the package registries that trusted settings name, each as `HOST[:PORT]`.
    pub registries: BTreeSet<String>,
    /// One for each file that could not be used.
    pub warnings: Vec<String>,
    /// Whether git signs commits in the workspace's repository on the host, and has no key to do so inside.
    pub signs_commits: bool,
}

/// The copy of one file.
#[derive(Debug, Clone)]
pub struct FilteredFile {
    /// Where the host has it.
    pub source: PathBuf,
    /// Where its tool looks for it inside.
    pub at: PathBuf,
    /// `None` if nothing of it gets in.
    pub content: Option<String>,
    /// The names of the settings that were taken out. They hold no part of a secret.
    pub left_out: Vec<String>,
}

pub struct Collector<'a> {
    pub caller: &'a Caller<'a>,
    pub settings: Settings,
    bytes_read: usize,
    bytes_kept: usize,
    paths_tried: Vec<PathBuf>,
}

/// A file that was read.
pub struct Origin {
    pub source: PathBuf,
    pub at: PathBuf,
    pub is_trusted: bool,
}

impl<'a> Collector<'a> {
    pub fn new(caller: &'a Caller<'a>) -> Self {
        Self { caller, settings: Settings::default(), bytes_read: 0, bytes_kept: 0, paths_tried: Vec::new() }
    }

    /// A file, `None` if there is none, or why it cannot be used.
    pub fn read(&mut self, path: &Path) -> Result<Option<Source>, String> {
        // The usual way to tell a tool to read no settings.
        if path == Path::new("/dev/null") {
            return Ok(None);
        }
        match (self.caller.read)(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
            Err(error) => Err(error.to_string()),
            Ok(Source { text, .. }) if text.len() > FILE_BYTES => Err(format!("larger than {} KiB", FILE_BYTES >> 10)),
            Ok(Source { text, .. }) if text.contains('\0') => Err("not a text file".to_owned()),
            Ok(Source { text, .. }) if self.bytes_read + text.len() > TOTAL_BYTES => Err(too_much()),
            Ok(source) => {
                self.bytes_read += source.text.len();
                Ok(Some(source))
            }
        }
    }

    /// Adds the copy of a file, and shows what it names if it is trusted.
    pub fn add(&mut self, Origin { source, at, is_trusted }: Origin, content: String, mut filter: Filter<'_>) {
        // Two variables can name one directory.
        if self.settings.files.iter().any(|file| file.at == at) {
            return;
        }
        if !self.has_room_for(content.len()) {
            return self.refuse(source, at, &too_much());
        }
        if is_trusted {
            self.show_named(&mut filter);
            self.settings.registries.extend(filter.registries.drain(..));
        } else if filter.named.iter().any(|named| self.resolve(named).is_some()) {
            self.warn_of_distrust(&source);
        }
        if let Some(name) = filter.lost_url.take().filter(|_| !(self.caller.is_shown)(&source)) {
            self.warn(format!(
                "{}: {name} is left out, as its URL may hold a secret, so the tool uses its default; grant the file \
                with --ro to hand it over, or --hide it",
                printable(&source)
            ));
        }
        if let Some(name) = filter.lost_restriction.take().filter(|_| !(self.caller.is_shown)(&source)) {
            self.warn(format!(
                "{}: {name} is left out, so it does not restrict the tool in here; restrict the sandbox with a profile, \
                or grant the file with --ro",
                printable(&source)
            ));
        }
        let content = Some(content).filter(|content| !content.is_empty());
        self.settings.files.push(FilteredFile { source, at, content, left_out: filter.left_out });
    }

    /// Records that nothing of a file gets in. `reason` must quote nothing from it.
    pub fn refuse(&mut self, source: PathBuf, at: PathBuf, reason: &str) {
        self.replace(source, at, reason, None);
    }

    /// As [`Self::refuse`], with `content` in the file's place.
    pub fn replace(&mut self, source: PathBuf, at: PathBuf, reason: &str, content: Option<String>) {
        if !self.settings.files.iter().any(|file| file.source == source && file.content.is_none()) {
            self.warn(format!("{}: {reason}; its settings are left out", printable(&source)));
        }
        let left_out = vec![format!("the whole file ({reason})")];
        self.settings.files.push(FilteredFile { source, at, content, left_out });
    }

    pub fn warn_of_distrust(&mut self, source: &Path) {
        self.warn(format!(
            "{}: a command could have written it, so the files that it names are left out; grant one with --ro, or \
             move the settings out of what the sandbox can write",
            printable(source)
        ));
    }

    /// Sets all of a tool's variables, or none.
    pub fn set_variables(&mut self, variables: Vec<(String, String)>) {
        if self.has_room_for(variables.iter().map(|(name, value)| name.len() + value.len()).sum()) {
            self.settings.variables.extend(variables);
        } else {
            self.warn(format!("{}; some variables are left out", too_much()));
        }
    }

    /// Shows the paths that trusted settings name.
    pub fn show_named(&mut self, filter: &mut Filter<'_>) {
        for named in std::mem::take(&mut filter.named) {
            let Some(path) = self.resolve(&named).filter(|path| !self.paths_tried.contains(path)) else { continue };
            if self.paths_tried.len() == SHOWN_PATHS {
                return self.warn(format!("the settings name more than {SHOWN_PATHS} paths; grant the rest with --ro"));
            }
            self.paths_tried.push(path.clone());
            if (self.caller.is_shown)(&path) {
                continue;
            }
            match (named, (self.caller.read)(&path)) {
                (_, Err(error)) if error.kind() == ErrorKind::NotFound => {}
                (Named::Path(_), Ok(file)) if secrets::file_has_secret(&file.text) => {
                    self.warn(secret_file_warning(&path))
                }
                // A directory cannot be read, nor can a large file.
                (Named::Path(_), _) => self.settings.shown.push(path),
                (Named::Program { .. }, Ok(file)) if is_clean_script(&file) => self.settings.shown.push(path),
                (Named::Program { label, .. }, _) => filter.leave_out(format!("{label} (the program that it runs)")),
            }
        }
    }

    pub fn finish(mut self) -> Settings {
        for path in std::mem::take(&mut self.settings.shown) {
            // A file that has a copy is given as that copy.
            if let Some(file) = self.settings.files.iter().find(|file| file.source == path || file.at == path) {
                let copy = (file.at != path).then(|| FilteredFile { at: path, ..file.clone() });
                self.settings.files.extend(copy);
                continue;
            }
            let mut originals = self.settings.files.iter().map(|file| &file.source);
            let has_dots = path.components().any(|part| part == Component::ParentDir);
            if has_dots || self.caller.home.starts_with(&path) || originals.any(|it| it.starts_with(&path)) {
                let path = printable(&path);
                self.warn(format!("{path}: a setting names it, but it may hold secrets; grant it with --ro if not"));
            } else {
                self.settings.shown.push(path);
            }
        }
        self.settings.shown.sort();
        self.settings
    }

    /// The absolute path that a setting names. A relative one is the workspace's, and the system's programs are there.
    fn resolve(&self, named: &Named) -> Option<PathBuf> {
        let (Named::Path(text) | Named::Program { path: text, .. }) = named;
        let home = self.caller.home;
        let in_home = ["~/", "$HOME/", "${HOME}/"].iter().find_map(|prefix| text.strip_prefix(prefix));
        let path = in_home.map_or_else(|| PathBuf::from(text), |rest| home.join(rest.trim_start_matches('/')));
        let is_wanted = matches!(named, Named::Path(_)) || path.starts_with(home);
        (is_wanted && path.is_absolute() && !path.starts_with("/dev")).then(|| path.components().collect())
    }

    fn has_room_for(&mut self, bytes: usize) -> bool {
        let fits = self.bytes_kept + bytes <= TOTAL_BYTES;
        self.bytes_kept += if fits { bytes } else { 0 };
        fits
    }

    fn warn(&mut self, warning: String) {
        if !self.settings.warnings.contains(&warning) {
            self.settings.warnings.push(warning);
        }
    }
}

/// The warning about a file that a setting names, and that is not shown.
pub fn secret_file_warning(path: &Path) -> String {
    format!("{}: left out, since it holds a private key, a token or a password; --ro hands it over", printable(path))
}

/// A path for a terminal.
pub fn printable(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_control, "\u{fffd}")
}

fn is_clean_script(Source { text, is_trusted }: &Source) -> bool {
    *is_trusted && text.len() <= FILE_BYTES && text.starts_with("#!") && text.lines().all(filter::is_clean)
}

fn too_much() -> String {
    format!("the settings of all tools come to more than {} MiB", TOTAL_BYTES >> 20)
}
