//! The method `build_image`.

use std::sync::Arc;
use std::time::Duration;

use sandboxd_approval::Gate;
use sandboxd_protocol::images::{BuildImage, ImageInfo};
use sandboxd_protocol::{Error, Result};

use crate::build::{Prepared, Runner, build};
use crate::events::Notify;
use crate::images::{BuildLayers, ImageStore, advise_on_room};
use crate::process::Registry;
use crate::sandbox::Scope;

pub async fn build_image(
    scope: &Scope,
    registry: &Arc<Registry>,
    gate: &Arc<Gate>,
    image_store: &ImageStore,
    notify: Notify<'_>,
    request: BuildImage,
) -> Result<ImageInfo> {
    let (name, limit) = (request.name.clone(), request.timeout_secs.map_or(Duration::MAX, |limit| limit.0));
    let runner = Runner { scope, registry, gate, name: &name, notify: request.progress.then_some(notify) };
    let layers = BuildLayers::new(image_store).await.map_err(advise_on_room)?;
    let work = async { build(&Prepared::new(&scope.sandboxes, &layers, request).await?, &layers, &runner).await };
    let built = tokio::time::timeout(limit, Box::pin(work)).await;
    layers.finish().await;
    let late = |_| Error::limit("the build did not end in time; raise `--timeout` or `timeout_secs`");
    built.map_err(late)?.map_err(advise_on_room)
}
