//! A file method as it crosses into the sandbox, and its result as it comes back. Nothing here does I/O.

use sandboxd_protocol::files::{self as wire, FileContent, FileInfo, FileWritten, Listing, Mode};
use sandboxd_protocol::processes::refuse_other_host;
use sandboxd_protocol::{Empty, Encoding, Error, Result};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The kernel's `PATH_MAX`, less the closing NUL.
const MAX_PATH_BYTES: usize = 4095;

/// Made from a method's parameters by `try_from`, which checks them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub path: ByteBuf,
    pub action: Action,
    /// As in [`crate::messages::Spawn`]. The worker fills it in.
    pub user: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Read { offset: u64, max_bytes: usize, encoding: Encoding },
    Write(Write),
    List { after: ByteBuf, max_entries: usize },
    Stat { follow: bool },
    MakeDir { mode: Option<Mode> },
    Remove { recursive: bool },
    Move { to: ByteBuf, overwrite: bool },
    MakeLink { target: ByteBuf },
    SetMode { mode: Mode },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Write {
    pub content: ByteBuf,
    pub mode: Option<Mode>,
    pub append: bool,
    pub backup: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Content { bytes: ByteBuf, encoding: Encoding, size: u64, truncated: bool, next_offset: u64, version: String },
    Written { written: u64, backup: Option<ByteBuf> },
    Listing { entries: Vec<Info>, truncated: bool },
    Info(Info),
    Done,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Info {
    pub name: ByteBuf,
    /// The type and permission bits.
    pub mode: u32,
    pub size: u64,
    pub modified_ms: i64,
    pub target: Option<ByteBuf>,
}

/// A reply as the method's JSON result. Unlike the types above, it is not for a binary channel.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Output {
    Content(FileContent),
    Written(FileWritten),
    Listing(Listing),
    Info(FileInfo),
    Done(Empty),
}

impl Request {
    /// Whether it changes anything, and so may need approval.
    pub fn writes(&self) -> bool {
        !matches!(self.action, Action::Read { .. } | Action::List { .. } | Action::Stat { .. })
    }

    fn new(path: String, encoding: Option<Encoding>, action: Action) -> Result<Self> {
        Ok(Self { path: decode_path("path", path, encoding)?, action, user: None })
    }
}

impl TryFrom<wire::ReadFile> for Request {
    type Error = Error;

    fn try_from(params: wire::ReadFile) -> Result<Self> {
        refuse_other_host(params.run_on_host, params.target_host.as_deref())?;
        let action = Action::Read {
            offset: params.offset.unwrap_or(0),
            max_bytes: params.max_bytes.unwrap_or(wire::DEFAULT_READ_BYTES),
            encoding: params.encoding.unwrap_or_default(),
        };
        Self::new(params.path, params.path_encoding, action)
    }
}

impl TryFrom<wire::WriteFile> for Request {
    type Error = Error;

    fn try_from(params: wire::WriteFile) -> Result<Self> {
        refuse_other_host(params.run_on_host, params.target_host.as_deref())?;
        let write = Write {
            content: params.encoding.unwrap_or_default().decode("content", params.content)?.into(),
            mode: params.mode.map(refuse_set_id).transpose()?,
            append: params.append == Some(true),
            backup: params.backup == Some(true),
        };
        Self::new(params.path, params.path_encoding, Action::Write(write))
    }
}

impl TryFrom<wire::ListDir> for Request {
    type Error = Error;

    fn try_from(params: wire::ListDir) -> Result<Self> {
        let after = Encoding::Base64.decode("cursor", params.cursor.unwrap_or_default())?.into();
        match params.max_entries.unwrap_or(wire::DEFAULT_LIST_ENTRIES) {
            0 => Err(Error::invalid("max_entries must be at least 1")),
            max_entries => Self::new(params.path, params.path_encoding, Action::List { after, max_entries }),
        }
    }
}

impl TryFrom<wire::StatPath> for Request {
    type Error = Error;

    fn try_from(params: wire::StatPath) -> Result<Self> {
        Self::new(params.path, params.path_encoding, Action::Stat { follow: params.follow == Some(true) })
    }
}

impl TryFrom<wire::MakeDir> for Request {
    type Error = Error;

    fn try_from(params: wire::MakeDir) -> Result<Self> {
        Self::new(params.path, params.path_encoding, Action::MakeDir { mode: params.mode })
    }
}

impl TryFrom<wire::RemovePath> for Request {
    type Error = Error;

    fn try_from(params: wire::RemovePath) -> Result<Self> {
        Self::new(params.path, params.path_encoding, Action::Remove { recursive: params.recursive == Some(true) })
    }
}

impl TryFrom<wire::MovePath> for Request {
    type Error = Error;

    fn try_from(params: wire::MovePath) -> Result<Self> {
        let to = decode_path("to", params.to, params.path_encoding)?;
        Self::new(params.path, params.path_encoding, Action::Move { to, overwrite: params.overwrite == Some(true) })
    }
}

impl TryFrom<wire::MakeLink> for Request {
    type Error = Error;

    fn try_from(params: wire::MakeLink) -> Result<Self> {
        let target = decode_path("target", params.target, params.path_encoding)?;
        Self::new(params.path, params.path_encoding, Action::MakeLink { target })
    }
}

impl TryFrom<wire::SetMode> for Request {
    type Error = Error;

    fn try_from(params: wire::SetMode) -> Result<Self> {
        Self::new(params.path, params.path_encoding, Action::SetMode { mode: params.mode })
    }
}

impl From<Reply> for Output {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Content { bytes, encoding, size, truncated, next_offset, version } => {
                Self::Content(FileContent { content: encoding.encode(&bytes), size, truncated, next_offset, version })
            }
            Reply::Written { written, backup } => {
                Self::Written(FileWritten { written, backup: backup.map(|name| Encoding::Utf8.encode(&name)) })
            }
            Reply::Listing { entries, truncated } => {
                let next = entries.last().filter(|_| truncated).map(|last| Encoding::Base64.encode(&last.name));
                Self::Listing(Listing { entries: entries.into_iter().map(FileInfo::from).collect(), truncated, next })
            }
            Reply::Info(info) => Self::Info(info.into()),
            Reply::Done => Self::Done(Empty {}),
        }
    }
}

impl From<Info> for FileInfo {
    fn from(info: Info) -> Self {
        let (name, name_base64) = wire::name_to_wire(&info.name);
        let (target, target_base64) = info.target.map(|target| wire::name_to_wire(&target)).unzip();
        Self {
            name,
            name_base64,
            file_type: wire::FileType::from_mode(info.mode),
            size: info.size,
            mode: Mode::from_bits(info.mode),
            modified_ms: info.modified_ms,
            target,
            target_base64: target_base64.flatten(),
        }
    }
}

fn decode_path(key: &str, path: String, encoding: Option<Encoding>) -> Result<ByteBuf> {
    let path = encoding.unwrap_or_default().decode(key, path)?;
    if path.is_empty() {
        Err(Error::invalid(format!("{key} is empty; the workspace itself is `.`")))
    } else if path.contains(&0) {
        Err(Error::invalid(format!("{key} has a NUL byte, which no file name can")))
    } else if path.len() > MAX_PATH_BYTES {
        Err(Error::invalid(format!("{key} is longer than {MAX_PATH_BYTES} bytes")))
    } else {
        Ok(path.into())
    }
}

/// For the mode of anything but a directory.
pub(super) fn refuse_set_id(mode: Mode) -> Result<Mode> {
    match mode.bits() & !0o1777 {
        0 => Ok(mode),
        _ => {
            let plain = Mode::from_bits(mode.bits() & 0o1777);
            Err(Error::invalid(format!(
                "mode {mode} has a set-id bit, which a sandbox can give only to a directory; use {plain}"
            )))
        }
    }
}
