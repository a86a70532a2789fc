//! Which profile a spec gets, and trust in a workspace's `sbx.toml`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::keys::keys;
use crate::method::methods;
use crate::spec::{ProfileFile, Spec};

methods! {
    "which_profile": WhichProfile => ChosenProfile, for Unrestricted("give a spec");
    "show_project": ShowProject => Project, for Unrestricted("read a project's profile");
    "trust_project": TrustProject => Project, for Unrestricted("change what is trusted");
    "init_project": InitProject => Project, for Unrestricted("change what is trusted");
    "revoke_trust": RevokeTrust => Revoked, for Unrestricted("change what is trusted");
}

/// A project's profile, at the top of its workspace.
pub const PROJECT_FILE: &str = "sbx.toml";

/// Names the profile of a spec that has `find_profile` and no `profile`.
pub const PROFILE_VARIABLE: &str = "SBX_PROFILE";

keys! {
    /// Says which profile a spec gets. Unlike `show_profile`, it does not check the paths in it.
    pub struct WhichProfile {
        /// Default: the default profile.
        pub sandbox: Spec,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ChosenProfile {
    /// Its name or its file, as in `list_sandboxes`.
    pub name: String,
    /// With everything merged in.
    pub profile: ProfileFile,
    /// Whether it stands in for a trusted `sbx.toml` that no longer applies, and so grants nothing.
    pub restrictions_only: bool,
    /// About a file that was passed over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Reads a workspace's `sbx.toml` and the files that it extends, for a person to review.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShowProject {
    /// An absolute host directory.
    pub workspace: String,
    /// As in a spec. It says where the caller's own profiles are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller_env: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Project {
    /// With links resolved.
    pub workspace: String,
    /// Its `sbx.toml`, and then each file that this extends.
    pub files: Vec<String>,
    /// Those files, merged. `extends` is the built-in profile that they add to.
    pub profile: ProfileFile,
    /// Stands for exactly this content in this workspace.
    pub digest: String,
    /// Whether that is what the caller has trusted.
    pub trusted: bool,
}

/// Trusts the content that `show_project` gave. It fails with `conflict` if that has changed since.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TrustProject {
    /// An absolute host directory.
    pub workspace: String,
    /// From `show_project`.
    pub digest: String,
    /// As in `show_project`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller_env: Option<BTreeMap<String, String>>,
}

/// Writes a commented `sbx.toml` that grants nothing, and trusts it. It fails with `conflict` if there is one.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InitProject {
    /// An absolute host directory.
    pub workspace: String,
    /// For the file's mode, as a number. Default: 18, which is octal 022.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub umask: Option<u32>,
    /// As in a spec. The file offers the package registries that the caller's settings name, in a comment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller_env: Option<BTreeMap<String, String>>,
}

/// Forgets what was trusted for a workspace, its restrictions included.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeTrust {
    /// An absolute host directory, which need not exist any more.
    pub workspace: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Revoked {
    /// With links resolved.
    pub workspace: String,
    /// Whether there was anything to forget.
    pub revoked: bool,
}
