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
use crate::{blocking, limits};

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
    let (copy, home) = (sandbox.overlay.as_ref().map(|it| it.metadata().id.clone()), meter.named_home.clone());
    let others =
        blocking::run(move || Ok(sandboxd_storage::size_of(Path::new(STATE), copy.as_deref(), home.as_deref())));
    let system = async { sandbox.system()?.dir.measure().await.ok() };
    let (Ok(others), system) = tokio::join!(others, system) else { return };
    let used = others.saturating_add(system.unwrap_or(0));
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
