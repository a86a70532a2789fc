//! Small images, as the documents and blobs that a registry would serve.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::handmade::{self, ARCHITECTURE, Tar, digest};

#[derive(Clone)]
pub struct Image {
    pub manifest: Vec<u8>,
    /// By digest, with the configuration.
    pub blobs: BTreeMap<String, Vec<u8>>,
    pub id: String,
    pub layers: Vec<String>,
}

impl Image {
    /// Each word makes a layer with one file of 100 kB.
    pub fn of(words: &[&str]) -> Self {
        let layer = |word: &&str| Tar::new().file(word, word.repeat(100_000 / word.len())).end();
        Self::new(words.iter().map(layer).collect(), ARCHITECTURE)
    }

    /// It has `/bin/busybox`, and `/hello` with that word in it.
    pub fn runnable() -> Self {
        Self::new(vec![Tar::with_busybox().file("hello", "hello\n").end()], ARCHITECTURE)
    }

    pub fn new(tars: Vec<Vec<u8>>, architecture: &str) -> Self {
        let (layers, mut config) = (Vec::from_iter(tars.iter().map(|tar| digest(tar))), handmade::config(&tars));
        config["architecture"] = json!(architecture);
        let config = config.to_string().into_bytes();
        let manifest = json!({
            "schemaVersion": 2,
            "config": descriptor("config.v1+json", &config),
            "layers": Vec::from_iter(tars.iter().map(|tar| descriptor("layer.v1.tar", tar))),
        });
        let id = digest(&config);
        let blobs = tars.into_iter().chain([config]).map(|blob| (digest(&blob), blob)).collect();
        Self { manifest: manifest.to_string().into(), blobs, id, layers }
    }
}

pub fn descriptor(kind: &str, blob: &[u8]) -> Value {
    json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(blob), "size": blob.len() })
}
