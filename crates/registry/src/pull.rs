//! One pull: gets each manifest and blob from the first source that has it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hyper::header::{self, HeaderMap, HeaderValue};
use sandboxd_images::Digest;
use sandboxd_images::limits::JSON_BYTES;
use sandboxd_images::messages::Descriptor;
use sandboxd_protocol::{Error, Result};
use serde_bytes::ByteBuf;

use crate::blob;
use crate::failure::Failure;
use crate::http::{self, Client};
use crate::messages::{Document, WorkerLink};
use crate::retry::Backoff;
use crate::settings::Settings;
use crate::source::Source;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub struct Pull {
    client: Client,
    /// The mirrors, and last the registry.
    sources: Vec<Source>,
    /// How many mirrors have failed to give a manifest. They are not asked again.
    passed_over: AtomicUsize,
}

impl Pull {
    pub fn new(worker: Arc<WorkerLink>, Settings { locations, plain_hosts, upstreams }: Settings) -> Self {
        let sources = locations.into_iter().map(Source::new).collect();
        Self { client: Client::new(worker, upstreams, plain_hosts), sources, passed_over: AtomicUsize::new(0) }
    }

    /// `word` is a tag or a digest.
    pub async fn manifest(&self, word: &str) -> Result<Document> {
        let mut warnings = Vec::new();
        for source in self.remaining() {
            match self.manifest_from(source, word).await.map_err(Failure::into_error) {
                Ok(json) => return Ok(Document { json: json.into(), warnings }),
                Err(error) if source.location.mirror_of.is_none() => {
                    return Err(warnings.into_iter().fold(error, Error::advise));
                }
                Err(error) => {
                    // Its advice would mislead, since the pull goes on.
                    let why = error.message.split("; ").next().unwrap_or_default();
                    warnings.push(format!("the mirror {} was passed over: {why}", source.location.server));
                    self.passed_over.fetch_add(1, Ordering::Relaxed);
                }
            }
        }
        Err(Error::not_found("there is no registry to ask"))
    }

    pub async fn config(&self, blob: &Descriptor) -> Result<ByteBuf> {
        let mut config = Vec::new();
        let write = |piece: &[u8], offset| {
            config.truncate(offset as usize);
            config.extend_from_slice(piece);
            Ok(())
        };
        self.download(blob, write).await?;
        Ok(config.into())
    }

    pub async fn layer(&self, blob: &Descriptor, file: &File) -> Result<()> {
        self.download(blob, |piece, offset| file.write_all_at(piece, offset)).await
    }

    fn remaining(&self) -> &[Source] {
        self.sources.get(self.passed_over.load(Ordering::Relaxed)..).unwrap_or_default()
    }

    async fn download(&self, blob: &Descriptor, mut write: impl FnMut(&[u8], u64) -> io::Result<()>) -> Result<()> {
        let mut result = Err(Error::not_found("there is no registry to ask").into());
        for source in self.remaining() {
            result = blob::download(&self.client, source, blob, &mut write).await;
            if let Ok(()) | Err(Failure::Local(_)) = result {
                break;
            }
        }
        result.map_err(Failure::into_error)
    }

    async fn manifest_from(&self, source: &Source, word: &str) -> Result<Vec<u8>, Failure> {
        let get = async || {
            let headers = HeaderMap::from_iter([(header::ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
            let mut response = source.get(&self.client, ("manifests", word), headers).await?;
            let json = response.read("the manifest", JSON_BYTES).await?;
            if !json.trim_ascii_start().starts_with(b"{") {
                let message = format!("{} sent no manifest, and may be no registry", http::server(&response.url));
                return Err(Error::invalid(message).advise("check the image's name").into());
            }
            Ok(json)
        };
        let mut backoff = Backoff::default();
        let json = loop {
            match get().await {
                Ok(json) => break json,
                Err(failure) => backoff.wait(failure).await?,
            }
        };
        if let Ok(digest) = word.parse() {
            blob::check_digest(source, digest, Digest::of(&json))?;
        }
        Ok(json)
    }
}
