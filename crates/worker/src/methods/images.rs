//! The Images methods, but for pulling.

use std::collections::BTreeSet;
use std::path::Path;

use sandboxd_images::store;
use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_protocol::images::{Images, ListImages, RemoveImage};

use crate::blocking;
use crate::images::ImageStore;

pub async fn list_images(ListImages { name }: ListImages) -> Result<Images> {
    let stored = blocking::run(move || store::list(Path::new(STATE), name.as_deref())).await?;
    Ok(Images { images: stored.into_iter().flat_map(|image| image.described).collect() })
}

pub async fn remove_image(images: &ImageStore, RemoveImage { name }: RemoveImage) -> Result<Images> {
    let images = images.clone();
    blocking::uncancelled(async move {
        let removed = blocking::run(move || store::remove(Path::new(STATE), &name, |_| Ok(BTreeSet::new()))).await?;
        images.sweep().await;
        Ok(Images { images: removed })
    })
    .await
}
