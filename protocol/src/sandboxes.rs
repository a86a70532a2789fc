//! Making, choosing, listing and explaining sandboxes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Seconds;
use crate::keys::keys;
use crate::method::{Callers, methods};
use crate::spec::{NetworkMode, ProfileFile, Spec, with_spec};

methods! {
    "create_sandbox": CreateSandbox => CreatedSandbox, for Unrestricted("create another");
    "use_sandbox": UseSandbox => CreatedSandbox, for All;
    "list_sandboxes": ListSandboxes => Sandboxes, for All;
    "stop_sandbox": StopSandbox => Destroyed, for Unrestricted("stop it");
    "destroy_sandbox": DestroySandbox => Destroyed, for Unrestricted("destroy it");
    "explain": Explain => Explanation, for All, or |call| Callers::unless_given(&call.sandbox);
    "list_profiles": ListProfiles => Profiles, for Unrestricted("list profiles");
    "show_profile": ShowProfile => ShownProfile, for Unrestricted("give a spec");
}

with_spec! {
    /// Makes a sandbox that lasts until it is destroyed.
    pub struct CreateSandbox {
        /// A name to use in place of the id: letters, digits, `-`, `_` and `.`.
        pub name: Option<String>,
        /// End the sandbox with this connection.
        pub ephemeral: bool,
        /// End the sandbox once nothing has run in it for this long.
        pub idle_timeout_secs: Option<Seconds>,
    }
}

/// Moves a spec's keys from one struct to another.
macro_rules! move_spec {
    ($from:expr => $to:ident { $($rest:tt)* }) => {
        move_spec!($from => $to [profile find_profile workspace from_snapshot workspace_is_fallback pull user umask caller_env secret_values filesystem network secrets system env limits layers approval] $($rest)*)
    };
    ($from:expr => $to:ident [$($key:ident)*] $($rest:tt)*) => {
        $to { $($key: $from.$key,)* $($rest)* }
    };
}

impl CreateSandbox {
    pub fn from_spec(spec: Spec) -> Self {
        move_spec!(spec => Self { name: None, ephemeral: false, idle_timeout_secs: None })
    }

    pub fn into_spec(self) -> Spec {
        move_spec!(self => Spec {})
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CreatedSandbox {
    pub sandbox_id: String,
    /// The workspace's path inside the sandbox.
    pub workspace: String,
    pub enforced: Enforced,
    /// Its published ports, each as `HOSTPORT:PORT`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<String>,
    /// What a person should know, such as a layer that this machine lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// What holds in a sandbox. A layer or limit that does not hold is left out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Enforced {
    pub namespaces: Vec<String>,
    pub seccomp: bool,
    pub no_new_privs: bool,
    pub capabilities_dropped: bool,
    /// The Landlock ABI in use. With `nested` it has no file rules, so before ABI 6 it restricts nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub landlock: Option<u32>,
    /// The host uid of the commands. It is 0 only where root's files cannot be ID-mapped.
    pub uid: u32,
    /// Present when root's grants are ID-mapped to `uid`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub id_mapping: bool,
    pub network: NetworkMode,
    /// Present when the workspace is a copy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub copy_on_write: bool,
    /// In bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpus: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pids: Option<u32>,
    /// Room in the private directories, in bytes.
    pub tmp: u64,
    /// The names of the secrets that its proxy puts into requests.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// Present when a connection to an unlisted host waits for a person's answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ask: bool,
    /// Present when commands can sign with the keys in the caller's SSH agent.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ssh_agent: bool,
    /// Present when commands may make namespaces and mounts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nested: bool,
    /// The id of the image that is its root filesystem.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Present when it has a root user, who is `uid` on the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<RootInside>,
    /// Room on disk, in bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<u64>,
    /// What `nested` or a root user gives up of the usual confinement.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub given_up: Vec<String>,
}

/// Which users a sandbox has beside its root.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RootInside {
    /// Those from 1 to 65535.
    Range,
    /// None. A change of user or owner succeeds, and does nothing.
    Emulated,
}

/// Sets this connection's default sandbox.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UseSandbox {
    /// An id or a name.
    pub sandbox_id: String,
    /// For good: the connection sees this sandbox alone and cannot give a spec, so that a model's
    /// arguments can be forwarded unread.
    #[serde(default)]
    pub restrict: bool,
    /// With `restrict`: let the connection take, list, restore and remove a few temporary snapshots of this sandbox,
    /// which end with it. It sees no others.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub snapshots: bool,
}

keys! {
    /// Lists the caller's sandboxes, oldest first.
    pub struct ListSandboxes {}
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Sandboxes {
    pub sandboxes: Vec<SandboxInfo>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SandboxInfo {
    pub sandbox_id: String,
    pub name: Option<String>,
    pub state: SandboxState,
    pub workspace: String,
    pub profile: String,
    /// How many commands are running.
    pub processes: usize,
    /// In RFC 3339 form.
    pub created_at: String,
    /// Null while it is stopped.
    pub enforced: Option<Enforced>,
    /// Whether it holds copy-on-write changes that are not applied, as of the end of its last command.
    #[serde(default)]
    pub unapplied_changes: bool,
    /// Its published ports, each as `HOSTPORT:PORT`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<String>,
    /// Why a stored sandbox cannot start. If nothing of it can be read, `workspace` and `profile` are empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    /// It takes commands.
    Running,
    /// It has files and no processes, and starts again when it is given a command.
    Stopped,
}

/// Ends a sandbox's processes and keeps its files. The next command starts it.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StopSandbox {
    /// An id or a name.
    pub sandbox_id: String,
}

/// Ends a sandbox. Returns when all its processes are gone.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DestroySandbox {
    /// An id or a name.
    pub sandbox_id: String,
    /// Also when it holds changes that were never applied.
    #[serde(default)]
    pub discard: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Destroyed {
    /// What a person should know, such as a new `.git/commondir`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Says what a sandbox may do with a path or a host, by which rule, and which flag changes it.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Explain {
    /// A path if it starts with `/`, `.` or `~`, else a host with an optional `:PORT`.
    pub target: String,
    /// Ask about this sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// Ask about the sandbox that this spec would make.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Spec>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    pub target: String,
    pub access: Access,
    /// The rule that decides.
    pub rule: String,
    /// How to allow more, if anything does.
    pub hint: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// Not visible, or not reachable.
    None,
    Read,
    Write,
    /// The sandbox has its own, which ends with it.
    Private,
    /// The host can be reached.
    Connect,
}

keys! {
    /// Lists the built-in profiles and the caller's own.
    pub struct ListProfiles {
        /// As in a spec.
        pub caller_env: Option<std::collections::BTreeMap<String, String>>,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Profiles {
    pub profiles: Vec<ProfileInfo>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ProfileInfo {
    pub name: String,
    /// Its file, or `built-in`.
    pub source: String,
}

keys! {
    /// Checks a spec, its paths included, and returns its profile with everything merged in.
    pub struct ShowProfile {
        /// Default: the default profile.
        pub sandbox: Spec,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ShownProfile {
    pub profile: ProfileFile,
}
