//! What a build is to do. An [`Action`] is serialized for its cache key, and leaves out what is no part of that.

use std::collections::BTreeMap;

use sandboxd_protocol::images::ImageConfig;
use serde::{Deserialize, Serialize};

use crate::chmod::Chmod;
use crate::patterns;

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Those that the target needs, by their numbers in the file. The target is the last.
    pub stages: BTreeMap<usize, Stage>,
    /// The images that they name, each with the place that first does.
    pub images: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Stage {
    pub base: Tree,
    pub steps: Vec<Step>,
    /// After its last instruction.
    pub config: ImageConfig,
}

/// Files that a stage starts with, or that a step reads.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Tree {
    #[default]
    Scratch,
    Context,
    Stage(usize),
    Image(String),
}

/// An instruction that makes a layer.
#[derive(Debug, Clone)]
pub struct Step {
    /// Such as `Dockerfile:7`.
    pub place: String,
    /// As it is written, without its here-documents.
    pub text: String,
    pub action: Action,
}

#[derive(Debug, Clone, Serialize)]
pub enum Action {
    Run(Run),
    /// Also `ADD`, and `WORKDIR`, which copies an empty directory.
    Copy(Input, Placement),
}

#[derive(Debug, Clone, Serialize)]
pub struct Run {
    /// It is not empty.
    pub argv: Vec<String>,
    /// The content of an executable file at `argv[0]`, which is there for this step alone.
    pub script: Option<String>,
    pub env: BTreeMap<String, String>,
    /// The predefined arguments such as `HTTP_PROXY`.
    #[serde(skip)]
    pub proxies: BTreeMap<String, String>,
    pub user: Option<String>,
    pub cwd: String,
    /// One comes before those beneath it.
    pub mounts: Vec<Mount>,
    /// `--network=none`.
    pub is_offline: bool,
}

/// Files that are at `target` while a command runs, and are left out of its layer.
#[derive(Debug, Clone, Serialize)]
pub struct Mount {
    pub target: String,
    pub input: Input,
    /// Names what an earlier command left at `target`, which takes the place of `input`.
    pub cache: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Input {
    #[serde(skip)]
    pub tree: Tree,
    pub selection: Selection,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub sources: Vec<Source>,
    /// Patterns as in a `.dockerignore`, from each source.
    pub exclude: Vec<String>,
    /// Whether a source that is a tar file stands for its content.
    pub unpacks: bool,
    /// Whether a source that is a directory keeps its own mode and owner, as in a mount.
    pub keeps_top: bool,
}

/// A path has no `.`, no `..` and no slash at either end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// It may have wildcards.
    Path(String),
    /// What `pattern` matches beneath the directory `from`, with the directories between them.
    WithParents {
        from: String,
        pattern: String,
    },
    File {
        name: String,
        content: String,
    },
    EmptyDirectory {
        owner: (u32, u32),
        mode: u32,
    },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Placement {
    /// An absolute path with no `.` or `..`.
    pub destination: String,
    /// Whether it was written as one, with a final slash.
    pub is_directory: bool,
    /// `USER[:GROUP]`, each a name or a number.
    pub chown: Option<String>,
    pub chmod: Option<Chmod>,
}

impl Action {
    pub fn inputs(&self) -> Vec<&Input> {
        match self {
            Self::Run(run) => run.mounts.iter().map(|mount| &mount.input).collect(),
            Self::Copy(input, _) => vec![input],
        }
    }
}

impl Mount {
    /// What a command has left at the target, without those of `all` that are mounted beneath it.
    pub fn content(&self, all: &[Self]) -> Selection {
        let beneath = all.iter().filter_map(|other| other.target.strip_prefix(&self.target)?.strip_prefix('/'));
        Selection {
            exclude: beneath.map(patterns::literal).collect(),
            ..Selection::of(Source::Path(self.target[1..].to_owned()))
        }
    }
}

impl Selection {
    pub fn of(source: Source) -> Self {
        Self { sources: vec![source], ..Self::default() }
    }

    /// Whether it takes anything from a tree.
    pub fn reads_files(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, Source::Path(_) | Source::WithParents { .. }))
    }

    /// One that belongs to root, and that anyone may enter.
    pub fn empty_directory() -> Self {
        Self::of(Source::EmptyDirectory { owner: (0, 0), mode: 0o755 })
    }
}
