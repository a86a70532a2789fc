//! Adding one image: keeping the stored layers that it builds on, and publishing it with its new ones.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use sandbox_core::system::InsideIds;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::images::{ImageInfo, Reference};

use super::index::{Entry, Index};
use super::layer::{DESCRIPTION, Layer};
use super::locks::{Lock, Locks};
use super::record::{self, Record};
use super::{LAYERS, RECORDS, Staging, files};
use crate::Digest;
use crate::messages::Config;

const STEP: &str = "add the image to the store";

#[derive(Debug)]
pub struct Addition {
    store: PathBuf,
    ids: InsideIds,
    locks: Locks,
    /// The bottom one first, each with its directory from the store's.
    layers: Vec<(Layer, String)>,
}

pub struct NewImage {
    pub id: Digest,
    pub config: Config,
    pub name: Reference,
    /// Identifies the root tarball that it is made from.
    pub source: Option<String>,
}

impl Addition {
    pub fn new(staging: &Staging, ids: InsideIds) -> Result<Self> {
        let locks = Locks::open(&staging.store).step(STEP)?;
        Ok(Self { store: staging.store.clone(), ids, locks, layers: Vec::new() })
    }

    /// False while another is adding the image with this id or source.
    pub fn try_claim(&self, id_or_source: &str) -> Result<bool> {
        self.locks.try_own(Lock::Addition(id_or_source)).step(STEP)
    }

    /// Takes as many of these layers as are stored, from the bottom up. They stay for as long as this exists.
    pub fn reuse(&mut self, keys: &[String]) -> Result<()> {
        let _store = Locks::of_store(&self.store).step(STEP)?;
        for key in keys {
            let path = format!("{LAYERS}/{key}");
            let Some(layer) = stored_layer(&self.store.join(&path)).step(STEP)? else { break };
            self.locks.try_share(Lock::Layer(key)).step(STEP)?;
            self.layers.push((layer, path));
        }
        Ok(())
    }

    /// If an image was made from this source, takes its layers and returns its id.
    pub fn reuse_source(&mut self, source: &str) -> Result<Option<Digest>> {
        let index = Index::load(&self.store)?;
        let Some(entry) = index.images.iter().find(|entry| entry.source.as_deref() == Some(source)) else {
            return Ok(None);
        };
        let Some(record) = self.usable_record(entry).step(STEP)? else { return Ok(None) };
        self.reuse(&Vec::from_iter(record.layers.into_iter().map(|layer| layer.key)))?;
        Ok((!self.layers.is_empty()).then_some(entry.id))
    }

    /// Its layers so far, the bottom one first, each with its directory from [`IMAGES`](super::IMAGES).
    pub fn layers(&self) -> &[(Layer, String)] {
        &self.layers
    }

    /// Puts a layer on top. `path` is from [`Staging::new_layer`].
    pub fn push(&mut self, layer: Layer, path: String) {
        self.layers.push((layer, path));
    }

    /// Writes the new layers to disk.
    pub fn sync(self) -> Result<Self> {
        self.sync_new_layers().step(STEP).map(|()| self)
    }

    /// It comes after [`Self::sync`], and the layers' staging directory must outlast it. If it fails, what it has done is
    /// garbage.
    pub fn publish(self, _: &Staging, NewImage { id, config, name, source }: NewImage) -> Result<ImageInfo> {
        let _store = Locks::of_store(&self.store).step(STEP)?;
        let mut index = Index::load_existing(&self.store)?;
        let publish = || {
            self.move_new_layers()?;
            let name = name.to_string();
            index.forget_name(&name);
            let place = index.images.iter().position(|entry| entry.id == id).unwrap_or_else(|| {
                index.images.push(Entry { id, names: Vec::new(), record: files::new_name(), source: None });
                index.images.len() - 1
            });
            let entry = &mut index.images[place];
            let record = match self.usable_record(entry)? {
                Some(record) if record.is_config_whole => record,
                _ => {
                    entry.record = files::new_name();
                    self.write_record(&entry.record, config)?
                }
            };
            entry.source = source.or(entry.source.take());
            let described = record::describe(entry, Some(&record), Some(&name));
            entry.names.push(name);
            index.save(&self.store).map(|()| described)
        };
        publish().step(STEP)
    }

    fn usable_record(&self, entry: &Entry) -> io::Result<Option<Record>> {
        let record = files::if_present(Record::load(&self.store, &entry.record))?.flatten();
        Ok(record.filter(|record| record.ids == (&self.ids).into()))
    }

    fn new_layers(&self) -> impl Iterator<Item = (&Layer, PathBuf)> {
        let new = self.layers.iter().filter(|(_, path)| !path.starts_with(LAYERS));
        new.map(|(layer, path)| (layer, self.store.join(path)))
    }

    fn sync_new_layers(&self) -> io::Result<()> {
        self.new_layers().try_for_each(|(layer, path)| files::write_json(&path.join(DESCRIPTION), layer).map(drop))?;
        if self.new_layers().next().is_some() {
            // One call for the filesystem is far quicker than one for each file.
            rustix::fs::syncfs(File::open(&self.store)?)?;
        }
        Ok(())
    }

    fn move_new_layers(&self) -> io::Result<()> {
        let layers = self.store.join(LAYERS);
        for (layer, path) in self.new_layers() {
            // Another image may have brought the same layer meanwhile.
            if !fs::exists(layers.join(&layer.key))? {
                fs::rename(path, layers.join(&layer.key))?;
            }
        }
        files::sync_directory(&layers)
    }

    fn write_record(&self, name: &str, config: Config) -> io::Result<Record> {
        let layers = self.layers.iter().map(|(layer, _)| layer.clone()).collect();
        let (is_config_whole, dropped) = (config.dropped.is_empty(), config.dropped);
        let record = Record { is_config_whole, dropped, ..Record::new(&self.ids, config.settings, layers) };
        files::write_json(&Record::path(&self.store, name), &record)?.sync_all()?;
        files::sync_directory(&self.store.join(RECORDS)).map(|()| record)
    }
}

fn stored_layer(dir: &Path) -> io::Result<Option<Layer>> {
    Ok(files::if_present(fs::read(dir.join(DESCRIPTION)))?.and_then(|json| serde_json::from_slice(&json).ok()))
}
