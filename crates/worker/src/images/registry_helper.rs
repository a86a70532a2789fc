//! The worker's side of a registry helper: starting it, looking things up for it, and checking what it fetches.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use sandbox_core::control::HelperKind;
use sandboxd_egress::limits::MAX_LOOKUPS;
use sandboxd_egress::lookups;
use sandboxd_images::Digest;
use sandboxd_images::limits::MESSAGE_CHARACTERS;
use sandboxd_images::messages::Descriptor;
use sandboxd_ipc::{Incoming, Link};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind, Result, text};
use sandboxd_registry::limits::MIRRORS;
use sandboxd_registry::messages::{Document, FromRegistry, ToRegistry};
use sandboxd_registry::settings::Settings;
use tokio::sync::Semaphore;

use super::add::advise_on_room;
use super::staging::check_json_size;
use super::store_helper;
use crate::helper::Helper;
use crate::supervisor::Supervisor;
use crate::{blocking, limits};

/// It serves one pull. Dropping this ends the process.
pub struct RegistryHelper(Helper<ToRegistry, FromRegistry>);

impl RegistryHelper {
    /// `caller_env` is read for `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub async fn start(
        supervisor: &Supervisor,
        settings: Settings,
        caller_env: BTreeMap<String, String>,
    ) -> Result<Self> {
        let helper = Helper::start(supervisor, HelperKind::Registry, None, None).await?;
        tokio::spawn(serve(helper.link.clone(), caller_env.into()));
        helper.link.notify(ToRegistry::Start(settings.into()));
        Ok(Self(helper))
    }

    /// The manifest or index with a tag or a digest. What there is to say about mirrors is added to `warnings`.
    pub async fn manifest(&self, word: &str, warnings: &mut Vec<String>) -> Result<Vec<u8>> {
        let answer = self.0.call(|reply| ToRegistry::Manifest(word.to_owned(), reply)).await?;
        let Document { json, warnings: new } = answer.map_err(distrust)?;
        warnings.extend(new.iter().take(MIRRORS).map(|it| text::escape(&*text::shorten(it, MESSAGE_CHARACTERS))));
        match word.parse() {
            Ok(digest) => checked(json.into_vec(), digest).await,
            Err(_) => Ok(json.into_vec()),
        }
    }

    pub async fn config(&self, blob: Descriptor) -> Result<Vec<u8>> {
        check_json_size(blob.size)?;
        let json = self.0.call(|reply| ToRegistry::Config(blob, reply)).await?.map_err(distrust)?;
        checked(json.into_vec(), blob.digest).await
    }

    /// The content is not checked here. Unpacking checks it against the configuration.
    pub async fn download(&self, blob: Descriptor, file: &File) -> Result<()> {
        let fds = vec![file.try_clone().step("pass on the file for a layer")?.into()];
        let answer = self.0.call_with(fds, |reply| ToRegistry::Download(blob, reply)).await?;
        answer.map_err(distrust).map_err(advise_on_room)
    }

    /// Returns when the process is gone.
    pub async fn end(&self) {
        self.0.end().await;
    }
}

async fn serve(link: Arc<Link<ToRegistry, FromRegistry>>, caller_env: Arc<BTreeMap<String, String>>) {
    let threads = Arc::new(Semaphore::new(MAX_LOOKUPS));
    while let Some(incoming) = link.receive().await {
        let (Incoming::Message(message, _), threads, caller_env) = (incoming, threads.clone(), caller_env.clone())
        else {
            continue;
        };
        match message {
            FromRegistry::Resolve(host, reply) => {
                // No host is this long, so it is refused all the same.
                let host = text::shorten(&host, limits::HOST_CHARACTERS).into_owned();
                let resolve = move || Ok(lookups::resolve(&host).step_with(|| format!("resolve {host}"))?.addresses);
                link.serve(reply, look_up(threads, resolve));
            }
            FromRegistry::Certificates(reply) => {
                link.serve(reply, look_up(threads, move || Ok(lookups::trusted_certificates(&caller_env))));
            }
        }
    }
}

/// Runs `work` on one of the pull's share of the threads for lookups.
async fn look_up<T: Send + 'static>(
    threads: Arc<Semaphore>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let permit = threads.acquire_owned().await;
    blocking::LOOKUPS.run(move || (work(), drop(permit)).0).await?
}

async fn checked(json: Vec<u8>, expected: Digest) -> Result<Vec<u8>> {
    let (found, json) = blocking::if_large(json.len(), || (Digest::of(&json), json)).await?;
    if found == expected { Ok(json) } else { Err(Error::invalid(format!("{expected} came with the digest {found}"))) }
}

/// As for a store helper, but a registry may also refuse.
fn distrust(error: Error) -> Error {
    let is_refusal = error.kind == ErrorKind::Denied;
    let error = store_helper::distrust(error);
    if is_refusal { Error { kind: ErrorKind::Denied, ..error } } else { error }
}
