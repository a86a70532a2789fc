//! Parses the JSON of images: configurations, manifests, indexes, and the list that `docker save` writes.
//!
//! Unknown keys are ignored, and an optional one may be null, as the image specification asks.

use std::collections::BTreeMap;

use sandboxd_protocol::images::Reference;
use sandboxd_protocol::{Error, Result, text};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::settings::{self, Fields};
use crate::Digest;
use crate::messages::{self, Config, Descriptor, Manifest, SavedImage};

/// The annotations that name an image in a layout: containerd's has a whole name, and OCI's a name or only a tag.
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

#[derive(Deserialize)]
struct RawConfig {
    architecture: String,
    os: String,
    author: Option<Box<RawValue>>,
    config: Option<Fields>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    r#type: String,
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Deserialize)]
struct Platform {
    architecture: String,
    os: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawManifest {
    schema_version: u32,
    manifests: Option<Vec<RawDescriptor>>,
    config: Option<RawDescriptor>,
    layers: Option<Vec<RawDescriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawDescriptor {
    media_type: Option<String>,
    digest: String,
    size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RawSaved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

pub fn config(json: &[u8]) -> Result<Config> {
    let RawConfig { architecture, os, author, config, rootfs } = parse("configuration", json)?;
    let platform = Platform { architecture, os, variant: None };
    if !platform.is_ours() {
        return Err(other_platform([&platform]));
    }
    if rootfs.r#type != "layers" {
        return Err(Error::unsupported(format!("the image's root filesystem is of type `{}`", rootfs.r#type)));
    }
    let (settings, dropped) = settings::read(config.unwrap_or_default(), author)?;
    let config = Config { diff_ids: rootfs.diff_ids.unwrap_or_default(), settings, dropped };
    config.check().map(|()| config)
}

pub fn manifest(json: &[u8], name: Option<&str>) -> Result<Manifest> {
    match parse("manifest", json)? {
        RawManifest { schema_version: version, .. } if version != 2 => Err(Error::unsupported(format!(
            "the image's manifest has schema version {version}; convert it to version 2 with `skopeo copy`"
        ))),
        RawManifest { manifests: Some(entries), config: None, .. } => choose_entry(&entries, name).map(Manifest::Index),
        RawManifest { manifests: None, config: Some(config), layers, .. } => {
            let layers = layers.unwrap_or_default();
            messages::check_layer_count(layers.len())?;
            let is_config = |kind: &str| kind.contains(".image.");
            let is_layer = |kind: &str| kind.contains(".tar") && !kind.ends_with("+encrypted");
            let config = config.require(is_config)?;
            Ok(Manifest::Image { config, layers: layers.iter().map(|it| it.require(is_layer)).collect::<Result<_>>()? })
        }
        _ => Err(Error::invalid("the image's manifest must have either `manifests` or `config`")),
    }
}

/// A root filesystem can have a file of that name too.
pub fn is_saved_manifest(json: &[u8]) -> bool {
    serde_json::from_slice::<Vec<RawSaved>>(json).is_ok()
}

pub fn saved_image(json: &[u8], name: &str) -> Result<SavedImage> {
    let images: Vec<RawSaved> = parse("manifest.json", json)?;
    let names = |image: &RawSaved| image.repo_tags.clone().unwrap_or_default();
    let images = with_name(images.iter().collect(), name, names, |one, other| one.config == other.config)?;
    let image = images.first().ok_or_else(no_image)?;
    let layers = image.layers.clone().unwrap_or_default();
    messages::check_layer_count(layers.len())?;
    Ok(SavedImage { config: image.config.clone(), layers })
}

fn choose_entry(entries: &[RawDescriptor], name: Option<&str>) -> Result<Descriptor> {
    let names = |entry: &RawDescriptor| {
        Vec::from_iter(NAME_ANNOTATIONS.iter().filter_map(|key| entry.annotations.as_ref()?.get(*key).cloned()))
    };
    // Attestations have the platform `unknown/unknown`.
    let images = entries.iter().filter(|entry| entry.platform.as_ref().is_none_or(|it| it.os != "unknown"));
    let is_same = |one: &RawDescriptor, other: &RawDescriptor| one.digest == other.digest || names(one) == names(other);
    let images = match name {
        Some(name) => with_name(images.collect(), name, names, is_same)?,
        None => images.collect(),
    };
    let ours = images.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    // The baseline variant runs on every processor, and an entry with no platform only may.
    match ours.min_by_key(|entry| entry.platform.as_ref().map_or(2, |it| u8::from(!it.is_baseline()))) {
        Some(entry) => entry.require(|_| true),
        None if images.is_empty() => Err(no_image()),
        None => Err(other_platform(images.iter().filter_map(|entry| entry.platform.as_ref()))),
    }
}

/// If the entries are of several images, keeps those with the name `wanted`, or else with its tag.
fn with_name<'a, T>(
    mut entries: Vec<&'a T>,
    wanted: &str,
    names: impl Fn(&T) -> Vec<String>,
    is_same_image: impl Fn(&T, &T) -> bool,
) -> Result<Vec<&'a T>> {
    if entries.windows(2).all(|pair| is_same_image(pair[0], pair[1])) {
        return Ok(entries);
    }
    let (wanted, all): (Reference, _) = (wanted.parse()?, Vec::from_iter(entries.iter().flat_map(|it| names(it))));
    let by_name = all.iter().find(|name| name.parse().as_ref() == Ok(&wanted));
    let Some(chosen) = by_name.or_else(|| all.iter().find(|name| *name == wanted.tag_or_digest())) else {
        let all = all.join(", ");
        return Err(Error::invalid(format!(
            "it holds several images ({}); import it under the name or with the tag of the one that you want",
            text::shorten(&all, 400)
        )));
    };
    entries.retain(|entry| names(entry).contains(chosen));
    Ok(entries)
}

impl RawDescriptor {
    fn require(&self, is_supported: impl Fn(&str) -> bool) -> Result<Descriptor> {
        match self.media_type.as_deref() {
            Some(kind) if !is_supported(kind) => {
                Err(Error::unsupported(format!("this is no image that can be run: it has a part of type `{kind}`")))
            }
            _ => Ok(Descriptor { digest: self.digest.parse()?, size: self.size }),
        }
    }
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && [messages::ARCHITECTURE, std::env::consts::ARCH].contains(&&*self.architecture)
    }

    fn is_baseline(&self) -> bool {
        matches!(self.variant.as_deref(), None | Some("" | "v1" | "v8"))
    }
}

fn other_platform<'a>(platforms: impl IntoIterator<Item = &'a Platform>) -> Error {
    let theirs = Vec::from_iter(platforms.into_iter().map(|it| format!("{}/{}", it.os, it.architecture))).join(", ");
    let (theirs, ours) = (text::shorten(&theirs, 400), messages::ARCHITECTURE);
    Error::unsupported(format!("the image is for {theirs}, and this machine is linux/{ours}; use one built for that"))
}

fn no_image() -> Error {
    Error::not_found("its list of images is empty")
}

fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|cause| Error::invalid(format!("the image's {what} is malformed: {cause}")))
}
