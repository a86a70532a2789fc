//! What a sandbox is made from: a profile, a workspace, and overrides in the profile's own keys.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::keys::keys;
use crate::values::Size;

/// Declares a struct with its own keys followed by the sections of a profile.
///
/// Serde's `flatten` would do the same, but cannot refuse unknown keys.
macro_rules! with_sections {
    ($(#[$meta:meta])* pub struct $name:ident { $($own:tt)* }) => {
        $crate::keys::keys! {
            $(#[$meta])*
            pub struct $name {
                $($own)*
                /// What is visible, and what is writable.
                pub filesystem: $crate::spec::Filesystem,
                /// What the sandbox can reach.
                pub network: $crate::spec::Network,
                /// Keys that commands can use and cannot read, by the names of their variables.
                pub secrets: std::collections::BTreeMap<String, $crate::secrets::Secret>,
                /// What commands may do to the system around them.
                pub system: $crate::spec::System,
                /// The variables that commands start with.
                pub env: $crate::spec::Env,
                /// Limits on the sandbox as a whole.
                pub limits: $crate::spec::Limits,
                /// Which layers a machine may lack.
                pub layers: $crate::spec::Layers,
                /// Which calls need a person's consent.
                pub approval: $crate::approval_section::Approval,
            }
        }
    };
}

/// Declares a struct with its own keys followed by those of a [`Spec`].
macro_rules! with_spec {
    ($(#[$meta:meta])* pub struct $name:ident { $($own:tt)* }) => {
        $crate::spec::with_sections! {
            $(#[$meta])*
            pub struct $name {
                $($own)*
                /// A profile's name, or an absolute path to a TOML file. Default: `default`.
                pub profile: Option<String>,
                /// With no `profile`, take the first of: `SBX_PROFILE` in `caller_env`, the workspace's trusted
                /// `sbx.toml`, the caller's own `default.toml`, and `default`.
                pub find_profile: bool,
                /// An absolute host directory. Default: a private empty one at `/workspace`.
                pub workspace: Option<String>,
                /// Start with the files of this snapshot, by id or name. It gives the defaults of `system`, `user`
                /// and `filesystem.workspace_at`, and if it holds a workspace, of `workspace` and
                /// `filesystem.copy_on_write`. It gives no other rule.
                pub from_snapshot: Option<String>,
                /// With `from_snapshot`: `workspace` counts only if the snapshot holds no workspace.
                pub workspace_is_fallback: bool,
                /// Whether to pull a `system.image` that is not stored, with no login. Default: true.
                pub pull: Option<bool>,
                /// For root alone: run as this uid, with no ID mapping.
                pub user: Option<u32>,
                /// The commands' umask, as a number. Default: 18, which is octal 022.
                pub umask: Option<u32>,
                /// The client's environment, which `env.inherit`, `~` and `$NAME` are looked up in.
                /// Default: the daemon's, if it runs as the caller.
                pub caller_env: Option<std::collections::BTreeMap<String, String>>,
                /// The values of secrets, by name, in place of their sources. They are never stored or shown.
                pub secret_values: std::collections::BTreeMap<String, $crate::secrets::SecretValue>,
            }
        }
    };
}
pub(crate) use with_sections;
pub(crate) use with_spec;

with_spec! {
    /// A profile, a workspace and overrides.
    pub struct Spec {}
}

impl Spec {
    /// The overrides, as one more profile in the chain.
    pub fn overrides(&self) -> ProfileFile {
        let Self { filesystem, network, secrets, system, env, limits, layers, approval, .. } = self.clone();
        ProfileFile { extends: None, filesystem, network, secrets, system, env, limits, layers, approval }
    }
}

with_sections! {
    /// One profile file.
    pub struct ProfileFile {
        /// The profile that this one adds to: a name, or a path from this file. Default: `default`.
        pub extends: Option<String>,
    }
}

keys! {
    /// A path is absolute, starts with `~` or `$NAME`, or is relative to the workspace.
    pub struct Filesystem {
        /// Shown read-only. Each must exist.
        pub read: Vec<String>,
        /// Shown writable. Each must exist.
        pub write: Vec<String>,
        /// As `read`, but a path that is missing is left out.
        pub read_if_present: Vec<String>,
        /// As `write`, but a path that is missing is left out.
        pub write_if_present: Vec<String>,
        /// Host paths that are shown at other paths.
        pub mounts: Vec<Mount>,
        /// Where the workspace is shown. Default: at its host path.
        pub workspace_at: Option<String>,
        /// Character devices that commands can use, or directories of them, such as `/dev/kvm` or `/dev/dri`.
        pub devices: Vec<String>,
        /// Read-only inside a writable grant, where they exist.
        pub protect: Vec<String>,
        /// Unreadable whatever is granted, where they exist.
        pub hide: Vec<String>,
        /// The operating system's directories: read-only where they exist, and never ID-mapped.
        pub system: Vec<String>,
        /// Shown read-only where they exist, unless `home` is `empty`.
        pub toolchains: Vec<String>,
        /// As `toolchains`, but writable: what is written is kept for this workspace, and the host's stay as they are.
        pub caches: Vec<String>,
        /// As `caches`, but the host's content is not shown.
        pub private_caches: Vec<String>,
        /// Further programs whose settings are copied in without their secrets, such as `claude`.
        pub settings: Vec<String>,
        /// What the private home directory starts with.
        pub home: Option<Home>,
        /// A home directory that lasts, shared by the sandboxes that name it: letters, digits, `-`, `_` and `.`.
        pub named_home: Option<String>,
        /// What commands may do to the workspace.
        pub workspace_access: Option<WorkspaceAccess>,
        /// Commands change a copy of the workspace, and the host's changes only by `apply_changes`.
        pub copy_on_write: Option<bool>,
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// The host's file or directory. It must exist.
    pub from: String,
    /// An absolute path in the sandbox.
    pub to: String,
    /// Default: `write`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access: Option<WorkspaceAccess>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Home {
    /// The toolchains, the programs in `PATH`, the caches, and tools' settings without their secrets.
    Toolchains,
    /// Nothing.
    Empty,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WorkspaceAccess {
    Read,
    Write,
}

keys! {
    pub struct Network {
        /// Default: `allowlist` if there is an `allow`, a secret, `learn` or `ask`, else `none`.
        pub mode: Option<NetworkMode>,
        /// Hosts that can be reached: `example.com`, `*.example.org`, `db.test:5432`. Ports 80 and 443 unless named.
        pub allow: Vec<String>,
        /// Hosts that cannot, whatever `allow` says.
        pub deny: Vec<String>,
        /// Names pinned to an address on the host's side.
        pub hosts: BTreeMap<String, String>,
        /// Ports to open on the host's 127.0.0.1, each as `HOSTPORT:PORT`.
        pub publish: Vec<String>,
        /// For a trusted command: allow every public host, and note which were used.
        pub learn: Option<bool>,
        /// Hold a connection to an unlisted public host, and ask a person.
        pub ask: Option<bool>,
        /// How long a connection is held for an answer. Default: 120. At most 300.
        pub ask_timeout_secs: Option<u32>,
        /// Let commands list the keys in the caller's SSH agent, and sign with them.
        pub ssh_agent: Option<bool>,
    }
}

keys! {
    pub struct System {
        /// The root filesystem: a stored image's name or id. Commands change a private copy of it. Default: the host's
        /// system directories.
        pub image: Option<String>,
        /// Commands are root inside, and the system is a private, writable copy.
        pub root: Option<bool>,
        /// Commands may make namespaces and mounts of their own, as bubblewrap and Chromium do.
        pub nested: Option<bool>,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NetworkMode {
    /// The sandbox's own loopback only.
    None,
    /// Also TCP to the hosts in `allow`.
    Allowlist,
    /// The host's network, its loopback included.
    Host,
}

keys! {
    pub struct Env {
        /// Names to copy from the caller's environment. A final `*` matches any ending.
        pub inherit: Vec<String>,
        /// Variables to set. They win over inherited ones.
        pub set: BTreeMap<String, String>,
        /// Directories added to `PATH`, where they exist, for a client that sends no environment.
        pub path: Vec<String>,
    }
}

keys! {
    pub struct Limits {
        /// Memory, swap and the private directories together.
        pub memory: Option<Size>,
        /// CPU time, in cores.
        pub cpus: Option<f64>,
        /// Processes and threads.
        pub pids: Option<u32>,
        /// Room in `/tmp`, the home directory and the other private directories, together.
        /// Default: half of `memory`.
        pub tmp: Option<Size>,
        /// Room on disk for the caches that are kept for this workspace. With 0, nothing is kept.
        pub caches: Option<Size>,
        /// Room for all that the sandbox stores in the state directory.
        pub disk: Option<Size>,
    }
}

keys! {
    pub struct Layers {
        /// Landlock, the second wall around files. `system.nested` gives that wall up even if this is `required`.
        pub landlock: Option<Need>,
        /// The built-in profiles' limits. A limit that you set yourself is always required.
        pub cgroup: Option<Need>,
        /// For root's sandboxes: a reserved uid. Where optional and impossible, uid 0 without capabilities.
        pub id_mapping: Option<Need>,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Need {
    /// Without it, nothing starts.
    Required,
    /// Without it, the sandbox starts and `enforced` leaves it out.
    Optional,
}
