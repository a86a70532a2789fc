//! The one error type of the protocol: a kind to branch on and a sentence for a person.

use std::collections::BTreeMap;
use std::fmt::Display;

use nix::errno::Errno;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. The message names the cause and the way out.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The name of the system's error, such as `ENOENT`.
    pub errno: Option<String>,
    /// With `approval_required`, the id to repeat the call with.
    pub approval_id: Option<String>,
    /// With `secret_required`, the values to provide.
    pub secrets: Option<Box<WantedSecrets>>,
    /// With `not_found`, the name of an image that is not stored and could be pulled.
    pub image: Option<Box<str>>,
}

/// What a client branches on: `data.kind` of a JSON-RPC error.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The request is malformed, or a parameter is unknown or out of range.
    InvalidParams,
    /// No such method, sandbox, process or profile.
    NotFound,
    /// A named limit was reached.
    LimitExceeded,
    /// This kernel, machine or version cannot do it.
    Unsupported,
    /// A system call failed; `data.errno` names its error.
    Io,
    /// A rule or a restriction forbids it.
    Denied,
    /// A person must answer `data.approval_id` first.
    ApprovalRequired,
    /// The request clashes with what exists.
    Conflict,
    /// Something else is using the object; try again.
    Busy,
    /// `cancel` ended the request.
    Cancelled,
    /// The client must provide the values that `data.secrets` lists, and repeat the call.
    SecretRequired,
    /// A command of a build has failed.
    StepFailed,
}

/// What a call that failed with `secret_required` lacks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WantedSecrets {
    /// For a stored sandbox, which takes them by `provide_secrets`. Else they go in the spec's `secret_values`.
    pub sandbox_id: Option<String>,
    pub sources: BTreeMap<String, Source>,
    /// The `PATH` to run commands with: the caller's, without the directories that the sandbox can write.
    pub path: String,
}

/// Where a client finds a value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    FromEnv(String),
    FromCommand(Vec<String>),
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), errno: None, approval_id: None, secrets: None, image: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidParams, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    /// The image `name` is not stored. Whoever may pull it does so, and tries again.
    pub fn image_missing(name: &str) -> Self {
        let advice = format!("get it with `sbx image pull {}`", text::quote(name));
        Self { image: Some(name.into()), ..Self::not_found(format!("the image {name} is not stored")).advise(advice) }
    }

    pub fn limit(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::LimitExceeded, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Denied, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub fn busy(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Busy, message)
    }

    /// A failed system call, as `step object: cause`.
    pub fn io(step: impl Display, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        let (errno, text) = match cause.raw_os_error().map(Errno::from_raw) {
            Some(errno) => (errno, errno.desc().to_lowercase()),
            None => (Errno::EIO, cause.to_string()),
        };
        Self { errno: Some(format!("{errno:?}")), ..Self::new(ErrorKind::Io, format!("{step}: {text}")) }
    }

    /// Adds the way out to the message.
    #[must_use]
    pub fn advise(mut self, advice: impl Display) -> Self {
        self.message = format!("{}; {advice}", self.message);
        self
    }

    /// Whether this is the system's error of that name, such as `"ENOENT"`.
    pub fn is_errno(&self, name: &str) -> bool {
        self.errno.as_deref() == Some(name)
    }
}

/// Names the step that a system call belonged to.
pub trait Context<T> {
    fn step(self, step: &str) -> Result<T>;
    fn step_with(self, step: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Context<T> for Result<T, E> {
    fn step(self, step: &str) -> Result<T> {
        self.map_err(|cause| Error::io(step, cause))
    }

    fn step_with(self, step: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| Error::io(step(), cause))
    }
}
