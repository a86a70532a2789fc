//! Images: root filesystems that the caller has stored, for `system.image`.

mod reference;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::reference::{DEFAULT_REGISTRY, Reference};
use crate::Seconds;
use crate::keys::keys;
use crate::method::methods;
use crate::secrets::SecretValue;

methods! {
    "pull_image": PullImage => ImageInfo, for Unrestricted("add an image");
    "import_image": ImportImage => ImageInfo, for Unrestricted("add an image");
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
    pub caller_env: Option<std::collections::BTreeMap<String, String>>,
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
