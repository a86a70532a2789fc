//! One build's hold on the store: the layers that it stands on and makes, and its use of the [cache](super::build_cache).

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use sandbox_core::system::InsideIds;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::images::ImageConfig;

use super::build_cache::{self, Step};
use super::held::{self, DRAFT};
use super::layer::{DESCRIPTION, Layer, layer_keys};
use super::locks::{Lock, Locks};
use super::record::Record;
use super::{MOUNTS, STEPS, Staging, files};
use crate::Digest;
use crate::messages::Losses;

const STEP: &str = "store the step";

/// Every layer and draft that it has returned stays for as long as it exists.
#[derive(Debug)]
pub struct Build {
    store: PathBuf,
    staging: PathBuf,
    ids: InsideIds,
    locks: Locks,
    boot: String,
}

/// A stored image.
#[derive(Debug, Clone)]
pub struct Base {
    /// The bottom one first.
    pub layers: Vec<Layer>,
    pub config: ImageConfig,
    /// What `config` lacks, if it is not whole.
    pub warning: Option<String>,
}

impl Build {
    pub fn new(staging: &Staging, ids: InsideIds) -> Result<Self> {
        let store = staging.store.clone();
        let open = || {
            [STEPS, MOUNTS].iter().try_for_each(|part| fs::create_dir_all(store.join(part)))?;
            let (locks, boot) = (Locks::open(&store)?, build_cache::boot()?);
            io::Result::Ok(Self { staging: staging.path(), store, ids, locks, boot })
        };
        open().step("open the cache of builds")
    }

    /// `None` if there is no such image.
    pub fn base(&self, name_or_id: &str) -> Result<Option<Base>> {
        let _store = Locks::of_store(&self.store).step("open the store of images")?;
        let Some(opened) = held::open_record(&self.store, name_or_id, &self.ids)? else { return Ok(None) };
        let dropped = opened.record.dropped_warning();
        let Record { layers, config, is_config_whole, .. } = opened.record;
        let older = "it was stored without its CMD, ENTRYPOINT, labels and the like; pull or import it again";
        let warning = dropped.or_else(|| (!is_config_whole).then(|| older.to_owned()));
        layers.iter().try_for_each(|layer| self.hold(&layer.key)).step("open the store of images")?;
        Ok(Some(Base { layers, config, warning }))
    }

    pub fn find_step(&self, key: Digest) -> Result<Option<Layer>> {
        let find = || {
            let (_store, path) = (Locks::of_store(&self.store)?, self.step_path(key));
            let Some(layer) = build_cache::load(&self.store, &path, &self.boot) else { return Ok(None) };
            files::touch(&path);
            self.hold(&layer.key).map(|()| Some(layer))
        };
        find().step("read the cache of builds")
    }

    pub fn keep_step(&self, key: Digest, layer: Layer) -> Result<()> {
        let (_store, step) = (Locks::of_store(&self.store).step(STEP)?, Step { layer, boot: self.boot.clone() });
        let draft = self.staging.join(files::new_name());
        files::write_json(&draft, &step).and_then(|_| fs::rename(draft, self.step_path(key))).step(STEP)
    }

    /// Moves a directory with an overlay's upper one in it to the layers. It is garbage unless a step or an image gets it.
    pub fn adopt(&self, dir: &Path) -> Result<Layer> {
        let layer = Layer { key: files::new_name(), bytes: 0, losses: Losses::default() };
        self.hold(&layer.key).and_then(|()| fs::rename(dir, self.store.join(layer.path()))).step(STEP).map(|()| layer)
    }

    /// Makes an image that is not listed, for a sandbox, and returns its name.
    pub fn draft(&self, layers: Vec<Layer>, config: ImageConfig) -> Result<String> {
        let (name, record) = (files::new_name(), Record::new(&self.ids, config, layers));
        self.locks.try_share(Lock::Record(&name)).step(STEP)?;
        files::write_json(&Record::path(&self.store, &name), &record).step(STEP).map(|_| format!("{DRAFT}{name}"))
    }

    pub fn open_mount(&self, id: &str) -> Result<Option<File>> {
        files::touch(&self.mount_path(id));
        files::if_present(File::open(self.mount_path(id))).step("open a cache mount")
    }

    /// A file to write, and its path for [`Self::keep_mount`].
    pub fn new_mount(&self) -> Result<(File, PathBuf)> {
        let path = self.staging.join(files::new_name());
        File::create_new(&path).step("store a cache mount").map(|file| (file, path))
    }

    pub fn keep_mount(&self, id: &str, path: &Path) -> Result<()> {
        Locks::of_store(&self.store)
            .and_then(|_store| fs::rename(path, self.mount_path(id)))
            .step("store a cache mount")
    }

    /// Writes to disk those of these layers that are not there yet.
    pub fn sync(&self, layers: &[Layer]) -> Result<()> {
        let description = |layer: &Layer| self.store.join(layer.path()).join(DESCRIPTION);
        let new = Vec::from_iter(layers.iter().filter(|layer| !description(layer).exists()));
        let sync = || {
            new.first().map(|_| io::Result::Ok(rustix::fs::syncfs(File::open(&self.store)?)?)).transpose()?;
            new.iter().try_for_each(|layer| files::write_json(&description(layer), layer).map(drop))
        };
        sync().step("write the image to disk")
    }

    fn hold(&self, key: &str) -> io::Result<()> {
        self.locks.try_share(Lock::Layer(key)).map(drop)
    }

    /// Layers belong to the caller's ids, which can change.
    fn step_path(&self, key: Digest) -> PathBuf {
        self.store.join(STEPS).join(&layer_keys(&[key], &self.ids)[0])
    }

    fn mount_path(&self, id: &str) -> PathBuf {
        self.store.join(MOUNTS).join(format!("{}-{}", Digest::of(id).hex(), self.boot))
    }
}
