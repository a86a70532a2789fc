//! Images: root filesystems that the caller has stored, for `system.image`.

mod config;
mod reference;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::config::{Healthcheck, ImageConfig};
pub use self::reference::{DEFAULT_REGISTRY, Reference};
use crate::Seconds;
use crate::keys::keys;
use crate::method::methods;
use crate::secrets::SecretValue;
use crate::spec::Spec;

methods! {
    "pull_image": PullImage => ImageInfo, for Unrestricted("add an image");
    "import_image": ImportImage => ImageInfo, for Unrestricted("add an image");
    "build_image": BuildImage => ImageInfo, for Unrestricted("add an image");
    "list_images": ListImages => Images, for Unrestricted("list images");
    "remove_image": RemoveImage => Images, for Unrestricted("remove an image");
}

/// Fetches an image from a registry. Progress comes as `image_progress` notifications, after `subscribe`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PullImage {
    /// Such as `debian:12`, `registry.example/team/app:1` or `app@sha256:…`.
    pub name: String,
    /// A login for the image's registry. It is never stored or shown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials: Option<Credentials>,
    /// As in a spec. The proxy and the trusted certificates are looked up in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller_env: Option<BTreeMap<String, String>>,
    /// Give up after this long. Default: never, while data arrives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<Seconds>,
}

keys! {
    /// A user name and a password, or else an identity token.
    pub struct Credentials {
        pub username: Option<String>,
        pub password: Option<SecretValue>,
        pub identity_token: Option<SecretValue>,
    }
}

/// Stores an OCI layout or archive, a `docker save` archive, a tar file of a root filesystem, or a directory.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportImage {
    /// An absolute host path.
    pub path: String,
    /// The name to store it under.
    pub name: String,
    /// Give up after this long. Default: never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<Seconds>,
}

/// Builds an image from a Dockerfile. If it fails, an image that has the name stays as it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildImage {
    /// The directory that `COPY` reads, as an absolute host path.
    pub context: String,
    /// The name to store it under.
    pub name: String,
    /// A host path, absolute or from `context`. Default: `Dockerfile`, or else `Containerfile`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dockerfile: Option<String>,
    /// The content of a Dockerfile, in place of a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dockerfile_text: Option<String>,
    /// The values of `ARG`s.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub build_args: BTreeMap<String, String>,
    /// The name of the stage to build. Default: the last stage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// Fail unless this machine's is this one, such as `linux/amd64`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<String>,
    /// Do every step again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_cache: bool,
    /// Send `build_step`, `build_output` and `build_command_exited` on this connection, before the answer. They need no
    /// `subscribe`, and none is dropped: a slow reader slows the build.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub progress: bool,
    /// The network, secrets, limits, layers and approval of each `RUN`. Its `pull` is about the images that the file
    /// names, and its `workspace` only helps to find the profile and that one's paths. Of `filesystem` only `hide`
    /// applies, to the context. It can have no `user`, `system` or `env`, and those of its profile do not apply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Spec>,
    /// Give up after this long. Default: never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<Seconds>,
}

/// An instruction that makes a layer.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BuildStep {
    /// The `name` of the call.
    pub name: String,
    /// From 1 to `total`.
    pub number: u64,
    pub total: u64,
    /// Its file and line, such as `Dockerfile:7`.
    pub place: String,
    /// As it is written. It is the file's text, so escape it.
    pub instruction: String,
    /// Whether an earlier build's layer is used.
    pub cached: bool,
    /// The sandbox of a `RUN` that is not cached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// Whether that sandbox may ask a person, about its command or a host. The build then waits for the answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub asks: bool,
}

keys! {
    /// Lists the caller's images.
    pub struct ListImages {
        /// Only the one with this name or id.
        pub name: Option<String>,
    }
}

/// Removes an image, and the layers that no other has. It fails with `busy` while a sandbox has it. Returns what it
/// removed.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveImage {
    /// A name or an id.
    pub name: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Images {
    pub images: Vec<ImageInfo>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ImageInfo {
    /// The digest of its configuration, as `sha256:…`.
    pub image_id: String,
    /// Empty if its name has gone to another image.
    pub name: String,
    /// The bytes that its layers take on disk, shared ones included.
    pub size: u64,
    /// When it was stored, in RFC 3339 form.
    pub stored_at: String,
    #[serde(default)]
    pub config: ImageConfig,
    /// What a person should know, such as owners that could not be kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// How far a pull has come. The counts leave out layers that were stored already.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ImageProgress {
    /// The image's name in full, such as `docker.io/library/debian:12`.
    pub name: String,
    pub downloaded_bytes: u64,
    pub total_bytes: u64,
    pub unpacked_layers: u64,
    pub total_layers: u64,
}
