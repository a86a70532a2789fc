//! Holds a sandbox to `limits.disk` where no filesystem does: by measuring what it stores.
//!
//! A sandbox that grows beyond its limit has its commands killed. While it stays beyond, commands can write to no file,
//! and so can still make room.

use std::path::Path;
use std::sync::atomic::Ordering;

use sandboxd_policy::STATE;
use sandboxd_protocol::values::Size;
use tokio::time::Instant;

use super::entry::Sandbox;
use crate::instance::Instance;
use crate::{blocking, images, limits};

/// Never returns.
pub async fn maintain(sandbox: &Sandbox, instance: &Instance) {
    while instance.disk.is_some() {
        let started = Instant::now();
        check(sandbox, instance).await;
        tokio::time::sleep(limits::DISK_INTERVAL.max(started.elapsed() * limits::DISK_REST_FACTOR)).await;
    }
    std::future::pending().await
}

/// Measures now, if the sandbox is metered.
pub async fn check(sandbox: &Sandbox, instance: &Instance) {
    let Some(meter) = &instance.disk else { return };
    let mut last = meter.last.lock().await;
    let state = Path::new(STATE);
    let copy = sandbox.overlay.as_ref().map(|overlay| sandboxd_storage::copy_path(state, &overlay.metadata().id));
    let home = meter.named_home.as_ref().map(|name| sandboxd_storage::homes::path(state, name));
    let mut used = 0u64;
    for path in copy.into_iter().chain(home).chain(sandbox.system().map(|system| system.dir.stored.path.clone())) {
        // A helper also gets into what a command has closed. Root's worker does so itself, where its helper may not.
        let size = match images::measure_tree(&instance.supervisor, &path).await {
            Ok(size) => size,
            Err(_) => blocking::run(move || Ok(sandboxd_storage::size_of(&path))).await.unwrap_or(0),
        };
        used = used.saturating_add(size);
    }
    let is_over = used > meter.limit;
    meter.is_over.store(is_over, Ordering::Relaxed);
    if is_over && last.is_none_or(|last| used > last) {
        instance.warnings.add(format!(
            "the sandbox stores more than its limit of {}; its commands are killed when it grows, and can write to no \
            file until some are removed; `--disk` raises that",
            Size::Bytes(meter.limit)
        ));
        if last.is_some() {
            instance.init.end_all().await;
        }
    }
    *last = Some(used);
}
