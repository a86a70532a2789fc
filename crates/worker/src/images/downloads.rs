//! The layers of one pull, which download a few at a time while those below them are unpacked.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandboxd_images::limits::IMAGE_BYTES;
use sandboxd_images::messages::{Descriptor, Extent};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use tokio::sync::{Semaphore, SetOnce};
use tokio::task::JoinSet;

use super::add::Blob;
use super::registry_helper::RegistryHelper;
use super::staging::Staging;
use crate::limits;

/// Dropping this cancels them.
pub struct Downloads {
    /// Each layer's, until it is taken. Layers with one digest share one, and its file goes with the last of them.
    waiting: Mutex<Vec<Option<Arc<Download>>>>,
    /// Each blob's, with its size.
    all: Vec<(Weak<Download>, u64)>,
    /// That of the first download to fail.
    failure: Arc<SetOnce<Error>>,
    _tasks: JoinSet<()>,
}

struct Download {
    blob: Descriptor,
    file: File,
    done: SetOnce<()>,
}

impl Downloads {
    /// They start in the order of `layers`.
    pub fn start(helper: &Arc<RegistryHelper>, staging: &Staging, layers: &[Descriptor]) -> Result<Self> {
        if layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size)) > IMAGE_BYTES {
            return Err(Error::limit(format!("its layers are larger than the limit of {} GiB", IMAGE_BYTES >> 30)));
        }
        let (turns, failure) = (Arc::new(Semaphore::new(limits::DOWNLOADS)), Arc::new(SetOnce::new()));
        let (mut by_blob, mut tasks) = (HashMap::new(), JoinSet::new());
        for &blob in layers {
            if by_blob.contains_key(&(blob.digest, blob.size)) {
                continue;
            }
            let download = Arc::new(Download { blob, file: staging.new_file()?, done: SetOnce::new() });
            by_blob.insert((blob.digest, blob.size), download.clone());
            let (helper, turns, failure) = (helper.clone(), turns.clone(), failure.clone());
            tasks.spawn(async move {
                let _turn = turns.acquire().await;
                match helper.download(blob, &download.file).await {
                    Ok(()) => _ = download.done.set(()),
                    Err(error) => _ = failure.set(error),
                }
            });
        }
        Ok(Self {
            waiting: Mutex::new(layers.iter().map(|blob| by_blob.get(&(blob.digest, blob.size)).cloned()).collect()),
            all: by_blob.values().map(|download| (Arc::downgrade(download), download.blob.size)).collect(),
            failure,
            _tasks: tasks,
        })
    }

    /// Waits for the layer with this index. It fails as soon as any download has.
    pub async fn take(&self, index: usize) -> Result<Blob> {
        let download = self.waiting.lock().get_mut(index).and_then(Option::take);
        let download = download.ok_or_else(|| Error::not_found("no such layer is being downloaded"))?;
        tokio::select! {
            biased;
            error = self.failure.wait() => return Err(error.clone()),
            _ = download.done.wait() => {}
        }
        let file = download.file.try_clone().step("pass on a layer")?.into();
        Ok(Blob { file, extent: Some(Extent { offset: 0, length: download.blob.size }), digest: None })
    }

    /// The bytes that have come, and those of all blobs.
    pub fn bytes(&self) -> (u64, u64) {
        let received = self.all.iter().map(|(download, size)| match download.upgrade() {
            Some(download) if !download.done.initialized() => {
                download.file.metadata().map_or(0, |it| it.len().min(*size))
            }
            _ => *size,
        });
        (received.sum(), self.all.iter().map(|(_, size)| size).sum())
    }
}
