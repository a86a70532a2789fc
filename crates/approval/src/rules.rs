//! The store of remembered answers: `rules.jsonl`, one rule a line, each with its format's version.
//!
//! Several workers may share it. A change is made under a lock and replaces the file whole; readers notice by its
//! metadata. A torn line is dropped alone, and a line of a later version is kept as it is.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use sandboxd_audit::timestamp;
use sandboxd_protocol::approval::Rule;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::limits::MAX_RULES;

const VERSION: u32 = 1;
/// How long a change waits for another worker's: these attempts, this far apart.
const LOCK_ATTEMPTS: (u32, Duration) = (1000, Duration::from_millis(10));

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prefix {
    pub words: Vec<String>,
    /// No further argument may follow.
    pub exact: bool,
    /// For an exact prefix, the directory in which it applies, relative to the workspace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub directory: String,
    /// Its one word is a `HOST:PORT` that may be connected to, and no command.
    #[serde(default, rename = "host", skip_serializing_if = "std::ops::Not::not")]
    pub is_host: bool,
}

impl Prefix {
    pub fn host(target: &str) -> Self {
        Self { words: vec![target.to_owned()], exact: true, directory: String::new(), is_host: true }
    }

    pub fn shown(&self) -> String {
        let command = self.words.iter().map(|word| text::quote(word)).collect::<Vec<_>>().join(" ");
        match self.directory.as_str() {
            _ if self.is_host => text::escape(format!("connect to {}", self.words.concat())),
            "" => text::escape(command),
            directory => text::escape(format!("cd {} && {command}", text::quote(directory))),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    version: u32,
    rule_id: String,
    workspace: String,
    #[serde(flatten)]
    prefix: Prefix,
    created_at: String,
}

impl Stored {
    fn rule(&self) -> Rule {
        let Self { rule_id, workspace, created_at, prefix, .. } = self.clone();
        Rule { rule_id, workspace, prefix: prefix.shown(), exact: prefix.exact, created_at }
    }
}

#[derive(Default)]
struct Contents {
    rules: Vec<Stored>,
    /// Whole lines that this version does not understand.
    unknown_lines: Vec<String>,
}

/// Inode, size and time of change.
type FileVersion = (u64, u64, i64, i64);

pub struct RuleStore {
    path: PathBuf,
    cache: Mutex<Option<(FileVersion, Arc<Contents>)>>,
}

impl RuleStore {
    pub fn new(directory: &Path) -> Self {
        Self { path: directory.join("rules.jsonl"), cache: Mutex::default() }
    }

    pub fn prefixes(&self, workspace: &str) -> Result<Vec<Prefix>> {
        let contents = self.current()?;
        Ok(contents.rules.iter().filter(|rule| rule.workspace == workspace).map(|rule| rule.prefix.clone()).collect())
    }

    pub fn list(&self, workspace: Option<&str>) -> Result<Vec<Rule>> {
        let wanted = |rule: &&Stored| workspace.is_none_or(|workspace| rule.workspace == workspace);
        Ok(self.current()?.rules.iter().filter(wanted).map(Stored::rule).collect())
    }

    pub async fn add(&self, workspace: String, prefixes: Vec<Prefix>) -> Result<Vec<Rule>> {
        self.change(move |rules| {
            let add = |prefix: Prefix| {
                if let Some(known) = rules.iter().find(|rule| rule.workspace == workspace && rule.prefix == prefix) {
                    return Ok(known.rule());
                }
                if rules.len() >= MAX_RULES {
                    return Err(Error::limit(format!("{MAX_RULES} answers are remembered already; remove some first")));
                }
                let rule_id = format!("{:012x}", uuid::Uuid::new_v4().as_u128() >> 80);
                let (workspace, created_at) = (workspace.clone(), timestamp(SystemTime::now()));
                let stored = Stored { version: VERSION, rule_id, workspace, prefix, created_at };
                rules.push(stored.clone());
                Ok(stored.rule())
            };
            prefixes.into_iter().map(add).collect()
        })
        .await
    }

    pub async fn remove(&self, rule_id: String) -> Result<Rule> {
        self.change(move |rules| match rules.iter().position(|rule| rule.rule_id == rule_id) {
            Some(index) => Ok(rules.remove(index).rule()),
            None => {
                let rule_id = text::escape(&*text::shorten(&rule_id, 64));
                Err(Error::not_found(format!("no rule `{rule_id}`; `sbx rules` lists them")))
            }
        })
        .await
    }

    fn current(&self) -> Result<Arc<Contents>> {
        let step = || format!("read {}", self.path.display());
        let file_version = match fs::metadata(&self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Arc::default()),
            metadata => {
                metadata.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())).step_with(step)?
            }
        };
        let mut cache = self.cache.lock();
        if let Some((_, contents)) = cache.as_ref().filter(|(cached, _)| *cached == file_version) {
            return Ok(Arc::clone(contents));
        }
        let contents = Arc::new(read(&self.path).step_with(step)?);
        *cache = Some((file_version, Arc::clone(&contents)));
        Ok(contents)
    }

    async fn change<T: Send + 'static>(
        &self,
        edit: impl FnOnce(&mut Vec<Stored>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.path.clone();
        let changed = tokio::task::spawn_blocking(move || {
            let step = || format!("update {}", path.display());
            let _held = take_lock(&path).step_with(step)?;
            let mut contents = read(&path).step_with(step)?;
            let outcome = edit(&mut contents.rules)?;
            replace(&path, &contents).step_with(step)?;
            Ok(outcome)
        })
        .await;
        *self.cache.lock() = None;
        changed.map_err(|cause| Error::io("finish file work", io::Error::other(cause)))?
    }
}

fn read(path: &Path) -> io::Result<Contents> {
    let bytes = fs::read(path).or_else(|cause| match cause.kind() {
        io::ErrorKind::NotFound => Ok(Vec::new()),
        _ => Err(cause),
    })?;
    let mut contents = Contents::default();
    for line in String::from_utf8_lossy(&bytes).lines() {
        match serde_json::from_str::<Stored>(line) {
            Ok(rule) if rule.version == VERSION && !rule.prefix.words.is_empty() => contents.rules.push(rule),
            _ if serde_json::from_str::<serde::de::IgnoredAny>(line).is_ok() => {
                contents.unknown_lines.push(line.into())
            }
            _ => {}
        }
    }
    Ok(contents)
}

fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn take_lock(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(0o700).create(parent))?;
    let file = create(&path.with_extension("lock"))?;
    for _ in 0..LOCK_ATTEMPTS.0 {
        match file.try_lock() {
            Err(fs::TryLockError::WouldBlock) => std::thread::sleep(LOCK_ATTEMPTS.1),
            taken => return taken.map(|()| file).map_err(Into::into),
        }
    }
    Err(io::Error::other("another worker holds its lock; try again"))
}

fn replace(path: &Path, contents: &Contents) -> io::Result<()> {
    let mut lines = contents.rules.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    lines.extend(contents.unknown_lines.iter().cloned());
    let draft = path.with_extension("new");
    let mut file = create(&draft)?;
    file.write_all(lines.iter().flat_map(|line| [line, "\n"]).collect::<String>().as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)
}
