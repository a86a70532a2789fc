//! Pulls an image: a registry helper fetches its parts, store helpers parse and unpack them, and this joins the two.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandboxd_images::Digest;
use sandboxd_images::limits::NESTED_INDEXES;
use sandboxd_images::messages::{Descriptor, Manifest};
use sandboxd_policy::Context;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::images::{Credentials, ImageInfo, ImageProgress, PullImage, Reference};
use sandboxd_protocol::{Error, Result};
use sandboxd_registry::settings::Settings;
use tokio::sync::{OwnedMutexGuard, Semaphore};

use super::add::Pending;
use super::downloads::Downloads;
use super::registry_helper::RegistryHelper;
use super::staging::Staging;
use super::store::ImageStore;
use crate::events::Events;
use crate::limits;

pub struct Puller {
    store: ImageStore,
    context: Arc<Context>,
    events: Events,
    /// The names that are being pulled. Pulls of one name take turns, so that they do not use up `helpers`.
    names: Mutex<HashMap<Reference, Weak<tokio::sync::Mutex<Earlier>>>>,
    helpers: Semaphore,
}

/// What a pull leaves for the pulls of the same name that have waited for it.
#[derive(Default)]
struct Earlier {
    config: Option<(Digest, Vec<u8>)>,
    is_stored: bool,
}

type CallerEnv = BTreeMap<String, String>;

impl Puller {
    pub fn new(store: ImageStore, context: Arc<Context>, events: Events) -> Self {
        Self { store, context, events, names: Mutex::default(), helpers: Semaphore::new(limits::PULLS) }
    }

    pub async fn pull(
        &self,
        PullImage { name, credentials, caller_env, timeout_secs }: PullImage,
    ) -> Result<ImageInfo> {
        let name = name.parse()?;
        let pull = async { self.in_turn(&name, credentials, caller_env, &mut *self.turn(&name).await).await };
        let Some(limit) = timeout_secs else { return pull.await };
        tokio::time::timeout(limit.0, pull).await.unwrap_or_else(|_| {
            let step = format!("pull {} within {} s", name.short(), limit.0.as_secs_f64());
            Err(Error::io(step, rustix::io::Errno::TIMEDOUT).advise("raise timeout_secs"))
        })
    }

    /// For a sandbox that lacks its image, and returns warnings. Of many that start at once, only the first asks the
    /// registry.
    pub async fn pull_missing(&self, name: &str, caller_env: Option<CallerEnv>) -> Result<Vec<String>> {
        let name = name.parse()?;
        let mut earlier = self.turn(&name).await;
        if earlier.is_stored {
            return Ok(Vec::new());
        }
        Ok(self.in_turn(&name, None, caller_env, &mut earlier).await?.warnings)
    }

    async fn turn(&self, name: &Reference) -> OwnedMutexGuard<Earlier> {
        let shared = {
            let mut names = self.names.lock();
            names.retain(|_, shared| shared.strong_count() > 0);
            let shared = names.get(name).and_then(Weak::upgrade).unwrap_or_default();
            names.insert(name.clone(), Arc::downgrade(&shared));
            shared
        };
        shared.lock_owned().await
    }

    async fn in_turn(
        &self,
        name: &Reference,
        credentials: Option<Credentials>,
        caller_env: Option<CallerEnv>,
        earlier: &mut Earlier,
    ) -> Result<ImageInfo> {
        let caller_env = caller_env.unwrap_or_else(|| self.context.default_env.clone());
        let settings = Settings::new(name, credentials, &caller_env)?;
        let _permit = self.helpers.acquire().await;
        let staging = Staging::new(&self.store).await?;
        let helper = Arc::new(RegistryHelper::start(&self.store.supervisor, settings, caller_env).await?);
        let result = Box::pin(self.fetch_and_add(&helper, &staging, name, earlier)).await;
        helper.end().await;
        staging.finish().await;
        earlier.is_stored |= result.is_ok();
        result.map_err(|error| Error { message: format!("pull {}: {error}", name.short()), ..error })
    }

    async fn fetch_and_add(
        &self,
        helper: &Arc<RegistryHelper>,
        staging: &Staging,
        name: &Reference,
        earlier: &mut Earlier,
    ) -> Result<ImageInfo> {
        let mut warnings = Vec::new();
        let (config, layers) = find_manifest(helper, staging, name, &mut warnings).await?;
        let json = match earlier.config.take() {
            Some((digest, json)) if digest == config.digest => json,
            _ => helper.config(config).await?,
        };
        earlier.config = Some((config.digest, json.clone()));
        let pending = Pending::new(staging, json).await?;
        let missing = pending.missing_layers(layers.len())?;
        let (downloads, unpacked) = (Downloads::start(helper, staging, &layers[missing.clone()])?, AtomicU64::new(0));
        let count = || _ = unpacked.fetch_add(1, Ordering::Relaxed);
        let add = pending.add(name.clone(), |number| downloads.take(number - missing.start), count);
        let progress = || {
            let ((downloaded_bytes, total_bytes), total_layers) = (downloads.bytes(), missing.len() as u64);
            let unpacked_layers = unpacked.load(Ordering::Relaxed);
            ImageProgress { name: name.to_string(), downloaded_bytes, total_bytes, unpacked_layers, total_layers }
        };
        let mut image = self.reporting(add, progress).await?;
        image.warnings.extend(warnings);
        Ok(image)
    }

    /// Tells subscribers of `progress` as `work` begins, and then at intervals if it has changed.
    async fn reporting<T>(&self, work: impl Future<Output = T>, progress: impl Fn() -> ImageProgress) -> T {
        let (mut work, mut last) = (std::pin::pin!(work), None);
        loop {
            let now = progress();
            if last.as_ref() != Some(&now) {
                self.events.publish(|| Event::ImageProgress(now.clone()));
                last = Some(now);
            }
            if let Ok(result) = tokio::time::timeout(limits::PROGRESS_INTERVAL, &mut work).await {
                return result;
            }
        }
    }
}

/// Follows any indexes to the manifest for this machine, and returns its configuration and its layers.
async fn find_manifest(
    helper: &RegistryHelper,
    staging: &Staging,
    name: &Reference,
    warnings: &mut Vec<String>,
) -> Result<(Descriptor, Vec<Descriptor>)> {
    let (mut word, mut size) = (name.tag_or_digest().to_owned(), None);
    for _ in 0..=NESTED_INDEXES {
        let json = helper.manifest(&word, warnings).await?;
        if let Some(size) = size.filter(|size| *size != json.len() as u64) {
            return Err(Error::invalid(format!("{word} has {} bytes, and its index says {size}", json.len())));
        }
        match staging.read_manifest(json, None).await? {
            Manifest::Index(entry) => (word, size) = (entry.digest.to_string(), Some(entry.size)),
            Manifest::Image { config, layers } => return Ok((config, layers)),
        }
    }
    Err(Error::limit(format!("its indexes are nested more than {NESTED_INDEXES} deep")))
}
