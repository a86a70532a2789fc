//! A conversation, saved as it grows so that it can be resumed.
//!
//! Each is a file of JSON lines in the user's state directory: a header with the format's version, then one entry a
//! line. Lines are only appended, so a crash can tear the last one and no other.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::api::Api;

/// Version 2 adds the Responses API. Other conversations are still saved as version 1, which every release opens.
const FORMAT_VERSION: u64 = 2;

#[derive(Serialize, Deserialize)]
struct Header {
    version: u64,
    /// The wire format of the saved messages.
    api: Api,
    workspace: Option<String>,
    system: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Entry {
    User {
        text: String,
    },
    /// The message as the server sent it, or for Responses the list of its items, and the ids of its calls.
    Assistant {
        message: Value,
        calls: Vec<String>,
    },
    Result {
        id: String,
        content: String,
        is_error: bool,
    },
}

/// The directory of a user's conversations.
pub struct Store(PathBuf);

pub struct History {
    id: String,
    path: PathBuf,
    /// Made with the first entry, and locked so that two runs cannot write one conversation.
    file: Option<File>,
    header: Header,
    entries: Vec<Entry>,
}

impl Store {
    pub fn open() -> Result<Self> {
        let uid = rustix::process::geteuid().as_raw();
        let directory = sandboxd_protocol::places::user_state_dir(uid).join("conversations");
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        let advice = "XDG_STATE_HOME names another place";
        made.with_context(|| format!("make {} for the history ({advice})", directory.display()))?;
        // Without a home directory it is under /tmp, where another user could have made it first.
        for part in directory.ancestors() {
            let owner = part.symlink_metadata()?.uid();
            ensure!(
                owner == uid || owner == 0 || !part.starts_with("/tmp"),
                "{} belongs to another user; {advice}",
                part.display()
            );
        }
        Ok(Self(directory))
    }

    pub fn directory(&self) -> &Path {
        &self.0
    }

    pub fn begin(&self, api: Api, workspace: Option<String>, system: String) -> History {
        let id = format!("{:012x}", RandomState::new().hash_one(std::process::id()) >> 16);
        let version = if api == Api::Responses { FORMAT_VERSION } else { 1 };
        let header = Header { version, api, workspace, system };
        History { path: self.path(&id), id, file: None, header, entries: Vec::new() }
    }

    /// The id of the conversation in this workspace that was written to last.
    pub fn latest(&self, workspace: Option<&str>) -> Result<String> {
        let describe = |file: io::Result<fs::DirEntry>| {
            let file = file.ok()?;
            let header = BufReader::new(File::open(file.path()).ok()?).lines().next()?.ok()?;
            (serde_json::from_str::<Value>(&header).ok()?["workspace"].as_str() == workspace).then_some(())?;
            Some((
                file.metadata().ok()?.modified().ok()?,
                file.file_name().to_str()?.strip_suffix(".jsonl")?.to_owned(),
            ))
        };
        let latest = fs::read_dir(&self.0)?.filter_map(describe).max();
        Ok(latest.context("this workspace has no saved conversation; start one without `--continue`")?.1)
    }

    /// `accept` gets the conversation's API, and can refuse it while the file is still untouched.
    pub fn resume(&self, id: &str, accept: impl FnOnce(Api) -> Result<()>) -> Result<History> {
        let path = self.path(id);
        let is_id = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(is_id && path.exists(), "there is no conversation `{id}`; the saved ones are in {}", self.0.display());
        let shown = path.display();
        let mut file = File::options().read(true).append(true).open(&path).with_context(|| format!("open {shown}"))?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            bail!("the conversation {id} is going on in another `sbx agent`; end that first");
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).with_context(|| format!("read {shown}"))?;
        let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let mut lines = bytes[..whole].split_inclusive(|byte| *byte == b'\n');
        let damaged = |line: usize| format!("line {line} of {shown} is damaged; mend it, or start a new conversation");
        let header: Value = serde_json::from_slice(lines.next().unwrap_or_default()).with_context(|| damaged(1))?;
        if let Some(later) = header["version"].as_u64().filter(|version| *version > FORMAT_VERSION) {
            bail!("{shown} has format version {later}, which is from a later release; resume it with that one");
        }
        let header: Header = serde_json::from_value(header).with_context(|| damaged(1))?;
        accept(header.api)?;
        let entries =
            lines.zip(2..).map(|(line, number)| serde_json::from_slice(line).with_context(|| damaged(number)));
        let entries = entries.collect::<Result<_>>()?;
        file.set_len(whole as u64).with_context(|| format!("write {shown}"))?;
        let mut history = History { id: id.to_owned(), path, file: Some(file), header, entries };
        history.answer_open_calls("no result: the agent ended first, and the call may or may not have run")?;
        Ok(history)
    }

    fn path(&self, id: &str) -> PathBuf {
        self.0.join(format!("{id}.jsonl"))
    }
}

impl History {
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn system(&self) -> &str {
        &self.header.system
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        self.save(&entry).with_context(|| format!("save the conversation in {}", self.path.display()))?;
        self.entries.push(entry);
        Ok(())
    }

    /// Gives this error as the result of each unanswered call of the last reply. Servers refuse a conversation in which
    /// a call has no result.
    pub fn answer_open_calls(&mut self, error: &str) -> Result<()> {
        let answered = self.entries.iter().rev().take_while(|entry| matches!(entry, Entry::Result { .. })).count();
        let Some(Entry::Assistant { calls, .. }) = self.entries.iter().rev().nth(answered) else { return Ok(()) };
        let open: Vec<String> = calls.iter().skip(answered).cloned().collect();
        open.into_iter().try_for_each(|id| self.push(Entry::Result { id, content: error.to_owned(), is_error: true }))
    }

    fn save(&mut self, entry: &Entry) -> Result<()> {
        let mut lines = serde_json::to_string(entry)? + "\n";
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                lines = format!("{}\n{lines}", serde_json::to_string(&self.header)?);
                let file = File::options().append(true).create_new(true).mode(0o600).open(&self.path)?;
                // A filesystem without locks can still hold a history.
                let _ = file.try_lock();
                none.insert(file)
            }
        };
        Ok(file.write_all(lines.as_bytes())?)
    }
}
