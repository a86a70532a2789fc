//! The Images methods, but for pulling.

use std::path::Path;
use std::time::Duration;

use sandbox_core::control::Settings;
use sandboxd_images::store;
use sandboxd_policy::STATE;
use sandboxd_protocol::images::{ImageInfo, Images, ImportImage, ListImages, Reference, RemoveImage};
use sandboxd_protocol::{Error, Result, text};

use crate::blocking;
use crate::images::{ImageStore, Staging, import};

pub async fn import_image(image_store: &ImageStore, settings: &Settings, request: ImportImage) -> Result<ImageInfo> {
    let ImportImage { path, name, timeout_secs } = request;
    let (name, shown) = (name.parse::<Reference>()?, text::escape(&*text::shorten(&path, 200)));
    if !Path::new(&path).is_absolute() {
        return Err(Error::invalid(format!("`{shown}` is not an absolute path")));
    }
    if name.digest().is_some() {
        return Err(Error::invalid("a name with a digest vouches for what a registry has; import it under a tag"));
    }
    let staging = Staging::new(image_store).await?;
    let limit = timeout_secs.map_or(Duration::MAX, |limit| limit.0);
    let imported = tokio::time::timeout(limit, import(&staging, settings, path, name)).await;
    staging.finish().await;
    let imported = imported.unwrap_or_else(|_| Err(Error::limit("it did not end in time; raise `timeout_secs`")));
    imported.map_err(|error| Error { message: format!("import {shown}: {error}"), ..error })
}

pub async fn list_images(ListImages { name }: ListImages) -> Result<Images> {
    let stored = blocking::run(move || store::list(Path::new(STATE), name.as_deref())).await?;
    Ok(Images { images: stored.into_iter().flat_map(|image| image.described).collect() })
}

pub async fn remove_image(image_store: &ImageStore, RemoveImage { name }: RemoveImage) -> Result<Images> {
    let image_store = image_store.clone();
    Ok(Images { images: blocking::uncancelled(async move { image_store.remove(name).await }).await? })
}
