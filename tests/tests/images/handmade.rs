//! Tars and OCI layouts that are put together by hand, with what no tool would write.

use std::io::Write;
use std::path::{Path, PathBuf};

use sandboxd_tests::World;
use serde_json::{Value, json};
use tar::{EntryType, Header};

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// It has no end marker until [`Self::end`].
#[derive(Default, Clone)]
pub struct Tar(pub Vec<u8>);

impl Tar {
    pub fn new() -> Self {
        Self::default()
    }

    /// With a shell, so that a sandbox can start from it.
    pub fn with_busybox() -> Self {
        let busybox = std::fs::read("/bin/busybox").unwrap();
        Self::new().dir("bin").entry(EntryType::Regular, "bin/busybox", &busybox, |header| header.set_mode(0o755))
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref(), |_| {})
    }

    pub fn dir(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, b"", |header| header.set_mode(0o755))
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.pax("linkpath", target).entry(EntryType::Symlink, path, b"", |_| {})
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.pax("linkpath", target).entry(EntryType::Link, path, b"", |_| {})
    }

    /// A record for the next entry.
    pub fn pax(self, key: &str, value: impl AsRef<[u8]>) -> Self {
        let rest = [b" ", key.as_bytes(), b"=", value.as_ref(), b"\n"].concat();
        let length = (rest.len()..).find(|length| length.to_string().len() + rest.len() == *length).unwrap();
        self.entry(EntryType::XHeader, "pax", &[length.to_string().as_bytes(), &rest].concat(), |_| {})
    }

    pub fn entry(mut self, kind: EntryType, path: &str, content: &[u8], adjust: impl FnOnce(&mut Header)) -> Self {
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(1_000_000);
        adjust(&mut header);
        header.set_cksum();
        self.0.extend_from_slice(header.as_bytes());
        self.0.extend_from_slice(content);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn end(mut self) -> Vec<u8> {
        self.0.extend([0; 1024]);
        self.0
    }
}

pub struct Layout<'a> {
    world: &'a World,
    pub path: PathBuf,
}

impl<'a> Layout<'a> {
    pub fn new(world: &'a World, name: &str) -> Self {
        let marker = world.write(Path::new(name).join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#);
        Self { world, path: marker.parent().unwrap().to_owned() }
    }

    /// A whole layout of one image, with plain layers.
    pub fn of(world: &'a World, name: &str, layers: &[Vec<u8>]) -> PathBuf {
        let layout = Self::new(world, name);
        let blobs = Vec::from_iter(layers.iter().map(|layer| layout.layer(layer)));
        layout.finish(&[layout.manifest(&config(layers), &blobs)])
    }

    /// Each of these returns a descriptor.
    pub fn layer(&self, content: &[u8]) -> Value {
        self.blob("layer.v1.tar", content)
    }

    pub fn manifest(&self, config: &Value, layers: &[Value]) -> Value {
        let config = self.blob("config.v1+json", config.to_string().as_bytes());
        let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
        self.blob("manifest.v1+json", manifest.to_string().as_bytes())
    }

    pub fn index(&self, entries: &[Value]) -> Value {
        self.blob("index.v1+json", json!({ "schemaVersion": 2, "manifests": entries }).to_string().as_bytes())
    }

    pub fn finish(&self, entries: &[Value]) -> PathBuf {
        let index = json!({ "schemaVersion": 2, "manifests": entries });
        self.world.write(self.path.join("index.json"), index.to_string());
        self.path.clone()
    }

    pub fn blob_path(&self, descriptor: &Value) -> PathBuf {
        self.path.join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    fn blob(&self, kind: &str, content: &[u8]) -> Value {
        let kind = format!("application/vnd.oci.image.{kind}");
        let descriptor = json!({ "mediaType": kind, "digest": digest(content), "size": content.len() });
        self.world.write(self.blob_path(&descriptor), content);
        descriptor
    }
}

pub fn config(tars: &[Vec<u8>]) -> Value {
    let diff_ids = Vec::from_iter(tars.iter().map(|tar| digest(tar)));
    json!({ "architecture": ARCHITECTURE, "os": "linux", "rootfs": { "type": "layers", "diff_ids": diff_ids } })
}

pub fn digest(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest.as_ref().iter().fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}"))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
