//! The method `pull_image`.

use sandboxd_protocol::Result;
use sandboxd_protocol::images::{ImageInfo, PullImage};

use crate::sandbox::Scope;

pub async fn pull_image(scope: &Scope, request: PullImage) -> Result<ImageInfo> {
    scope.sandboxes.puller.pull(request).await
}
