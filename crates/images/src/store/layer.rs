//! What is stored about one layer, and what it is stored under.

use sandbox_core::system::InsideIds;
use serde::{Deserialize, Serialize};

use super::LAYERS;
use crate::Digest;
use crate::messages::Losses;

pub const DESCRIPTION: &str = "layer.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layer {
    pub key: String,
    /// On disk.
    pub bytes: u64,
    pub losses: Losses,
}

impl Layer {
    /// Its directory once it is stored, from [`IMAGES`](super::IMAGES).
    pub fn path(&self) -> String {
        format!("{LAYERS}/{}", self.key)
    }
}

/// The key of each layer. It covers the layers below, since a layer is unpacked over them, and the ids that own it.
pub fn layer_keys(diff_ids: &[Digest], ids: &InsideIds) -> Vec<String> {
    let ((uid, gid), (first_uid, first_gid)) = (ids.root, ids.range.unwrap_or_default());
    // In OCI's chain ids the bottom layer's is its diff id, so an image could pass off a higher layer as its bottom one.
    let mut below = Digest::of("");
    let key = |diff_id: &Digest| {
        below = Digest::of(format!("{below} {diff_id}"));
        format!("{}-{uid}.{gid}-{first_uid}.{first_gid}", below.hex())
    };
    diff_ids.iter().map(key).collect()
}

pub fn warnings(layers: &[Layer]) -> impl Iterator<Item = String> {
    let warning = |count: fn(&Losses) -> u32, before, after| {
        let count: u64 = layers.iter().map(|layer| u64::from(count(&layer.losses))).sum();
        (count > 0).then(|| format!("{before} {count} file{} {after}", if count == 1 { "" } else { "s" }))
    };
    let warnings = [
        warning(
            |lost| lost.capabilities,
            "the file capabilities of",
            "were dropped, since they could hold on the host",
        ),
        warning(|lost| lost.attributes, "extended attributes of", "were dropped; only plain `user.*` ones are kept"),
        warning(|lost| lost.high_owners, "the owner or group of", "is above 65535, and became 65534"),
        warning(
            |lost| lost.owners,
            "the owner or group of",
            "became root, since you have no range of ids; get one in /etc/subuid and /etc/subgid, install the uidmap \
            package, restart the daemon, and pull or import the image again",
        ),
    ];
    warnings.into_iter().flatten()
}
