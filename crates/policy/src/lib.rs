//! From a profile and a spec to the plan of a sandbox. It runs in the worker, so every path is opened with the caller's
//! own rights, and it blocks on the host's filesystems.
//!
//! [`profile`] merges the files, `resolve` holds their paths against the host, [`View`] is what was decided, and
//! `layout` turns that into mounts. A [`Decision`] keeps the result for later sandboxes.

mod build;
mod build_files;
mod context;
mod decision;
mod environment;
mod explain;
mod generated;
pub mod git;
mod granted;
mod guard_check;
mod host_files;
pub mod host_mounts;
mod inputs;
mod layout;
pub mod limits;
mod mount_fingerprint;
mod paths;
mod placed;
mod policy;
mod private_dirs;
pub mod profile;
mod resolve;
mod root_only;
mod scratch;
mod secret_sources;
mod secrets;
mod settled;
mod ssh_agent;
mod stored;
pub mod system;
mod system_plan;
mod trust_store;
mod view;
pub mod widen;
pub mod worktrees;

pub use self::build::BuildRules;
pub use self::build_files::BuildFiles;
pub use self::context::{Account, Context};
pub use self::decision::Decision;
pub use self::environment::{CallerEnv, check_variable};
pub use self::explain::flag;
pub use self::granted::GrantedFile;
pub use self::guard_check::Guard;
pub use self::inputs::Interest;
pub use self::mount_fingerprint::MountFingerprint;
pub use self::paths::{locate, open_for_output};
pub use self::policy::{Mapping, Policy};
pub use self::private_dirs::{PrivateDir, private_dirs};
pub use self::scratch::StrayFiles;
pub use self::secrets::{SecretValues, Secrets};
pub use self::settled::NamedGrant;
pub use self::stored::{CacheWrites, NamedHome, STATE};
pub use self::trust_store::TrustStore;
pub use self::view::{Cover, CoverKind, Grant, GrantKind, Rule, SystemKind, View};
