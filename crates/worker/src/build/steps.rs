//! Turns each step of a plan into a layer, or finds that in the cache, and publishes the last stage.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;

use sandboxd_dockerfile::at;
use sandboxd_dockerfile::plan::{Action, Input, Mount, Placement, Run, Selection, Source, Step, Tree};
use sandboxd_images::Digest;
use sandboxd_images::limits::IMAGE_BYTES;
use sandboxd_images::messages::{Manner, Scaffolding};
use sandboxd_images::store::Layer;
use sandboxd_protocol::Result;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::error::{Context, ErrorKind};
use sandboxd_protocol::images::{BuildStep, ImageInfo};
use serde::Serialize;

use super::command::{self, Runner};
use super::prepare::Prepared;
use crate::blocking;
use crate::images::BuildLayers;

/// Part of each step's key. Raise it when the same step would give another layer.
const CACHE_VERSION: u32 = 2;

struct Builder<'a> {
    prepared: &'a Prepared,
    layers: &'a BuildLayers,
    runner: &'a Runner<'a>,
    /// The layers of the stages that are done.
    stages: BTreeMap<usize, Vec<Layer>>,
    /// The cache mounts that this build has stored. Under `no_cache` it reads no others.
    stored_caches: BTreeSet<String>,
    warnings: Vec<String>,
}

pub async fn build(prepared: &Prepared, layers: &BuildLayers, runner: &Runner<'_>) -> Result<ImageInfo> {
    let Prepared { plan, name, warnings, .. } = prepared;
    let mut builder = Builder {
        prepared,
        layers,
        runner,
        stages: BTreeMap::new(),
        stored_caches: BTreeSet::new(),
        warnings: warnings.clone(),
    };
    let total = plan.stages.values().map(|stage| stage.steps.len() as u64).sum();
    let (mut number, mut last) = (0, Default::default());
    for (index, stage) in &plan.stages {
        let mut stack = builder.layers_of(&stage.base).to_vec();
        for Step { place, text, action } in &stage.steps {
            number += 1;
            let (name, instruction) = (runner.name.to_owned(), text.clone());
            let step = BuildStep { name, number, total, place: place.clone(), instruction, ..BuildStep::default() };
            stack.push(builder.layer(&stack, action, step).await.map_err(|error| at(place, error))?);
        }
        builder.stages.insert(*index, stack.clone());
        last = (stack, stage.config.clone());
    }
    let mut image = layers.publish(name.clone(), last.0, last.1).await?;
    for warning in builder.warnings {
        if !image.warnings.contains(&warning) {
            image.warnings.push(warning);
        }
    }
    Ok(image)
}

impl Builder<'_> {
    fn layers_of(&self, tree: &Tree) -> &[Layer] {
        match tree {
            Tree::Stage(number) => &self.stages[number],
            Tree::Image(name) => &self.prepared.images[name].layers,
            Tree::Scratch | Tree::Context => &[],
        }
    }

    /// The key covers the very bytes that the step then gets, however the context changes meanwhile.
    async fn layer(&mut self, below: &[Layer], action: &Action, step: BuildStep) -> Result<Layer> {
        let (mut tars, mut digests, mut room) = (Vec::new(), Vec::new(), IMAGE_BYTES);
        for input in action.inputs() {
            let (tar, digest) = self.select(input, room).await?;
            room = room.saturating_sub(tar.metadata().step("collect the files")?.len());
            tars.push(tar);
            digests.push(digest);
        }
        let reach = if let Action::Run(run) = action { Some(self.reach(run)) } else { None };
        let key = (CACHE_VERSION, below.last().map(|layer| &layer.key), action, digests, reach);
        let key = Digest::of(serde_json::to_vec(&key).step("name the step")?);
        if !self.prepared.no_cache
            && let Some(layer) = self.layers.with(move |store| store.find_step(key)).await?
        {
            self.runner.tell(Event::BuildStep(BuildStep { cached: true, ..step })).await;
            return Ok(layer);
        }
        let (layer, is_repeatable) = match action {
            Action::Run(run) => self.run(below, run, tars, step).await?,
            Action::Copy(input, placement) => {
                self.runner.tell(Event::BuildStep(step)).await;
                let manner = if input.selection.unpacks { Manner::Unpack } else { Manner::Merge };
                let mut top = self.layers.new_layer().await?;
                self.layers.place((below, &mut top), &tars[0], placement.clone(), manner).await?;
                (self.layers.seal(below, top, Scaffolding::default()).await?, true)
            }
        };
        if is_repeatable {
            let layer = layer.clone();
            self.layers.with(move |store| store.keep_step(key, layer)).await?;
        }
        Ok(layer)
    }

    /// The part of a command's key for what it can use beside its inputs: cache mounts, secrets and the SSH agent. With any
    /// of those, its layer is for this context alone.
    fn reach(&self, run: &Run) -> impl Serialize + use<> {
        let Prepared { spec, context, .. } = self.prepared;
        let caches = Vec::from_iter(run.mounts.iter().filter_map(|mount| self.cache_id(mount)));
        // An optional secret may have no value.
        let secrets = spec.secrets.iter().filter(|(name, _)| !run.is_offline && spec.secret_values.contains_key(*name));
        let secrets = Vec::from_iter(secrets.map(|(name, secret)| (name.clone(), secret.hosts.clone())));
        let has_agent = !run.is_offline && spec.network.ssh_agent == Some(true);
        let context = (has_agent || !secrets.is_empty()).then(|| context.path.clone().into_os_string());
        (caches, secrets, has_agent, context)
    }

    /// The tar takes at most `room` bytes.
    async fn select(&self, Input { tree, selection }: &Input, room: u64) -> Result<(File, Digest)> {
        let (tar, selection) = (self.layers.new_file()?, selection.clone());
        if matches!(tree, Tree::Stage(_) | Tree::Image(_)) || (*tree == Tree::Scratch && selection.reads_files()) {
            return self.layers.select(self.layers_of(tree), selection, (&tar, room)).await.map(|digest| (tar, digest));
        }
        let (context, waiter) = (self.prepared.context.clone(), Arc::new(()));
        let waited_for = Arc::downgrade(&waiter);
        blocking::run(move || context.select(&selection, (&tar, room), waited_for).map(|digest| (tar, digest))).await
    }

    /// Also says whether the layer may be cached: not if the sandbox refused the command something, which a later
    /// build may allow.
    async fn run(&mut self, below: &[Layer], run: &Run, tars: Vec<File>, step: BuildStep) -> Result<(Layer, bool)> {
        let (mut stack, mut scaffolding) = (below.to_vec(), command::scaffolding());
        stack.extend(self.mount(below, run, tars, &mut scaffolding).await?);
        let mut ran = self.runner.run(self.layers, &self.prepared.spec, &stack, run, step).await?;
        self.warnings.append(&mut ran.warnings);
        stack.push(ran.layer.clone());
        for mount in &run.mounts {
            self.keep_cache(&stack, mount, &run.mounts).await?;
        }
        Ok((self.layers.seal(below, ran.layer, scaffolding).await?, !ran.was_denied))
    }

    /// A layer with a command's mounts and its script, if it has any. `tars` are the inputs of the mounts.
    async fn mount(
        &self,
        below: &[Layer],
        run: &Run,
        tars: Vec<File>,
        scaffolding: &mut Scaffolding,
    ) -> Result<Option<Layer>> {
        let mut placed = Vec::new();
        for (mount, tar) in run.mounts.iter().zip(tars) {
            let kept =
                match self.cache_id(mount).filter(|id| !self.prepared.no_cache || self.stored_caches.contains(id)) {
                    Some(id) => self.layers.with(move |store| store.open_mount(&id)).await?,
                    None => None,
                };
            placed.push((kept.unwrap_or(tar), Placement { destination: mount.target.clone(), ..Placement::default() }));
        }
        if let Some(content) = run.script.clone() {
            let selection = Selection::of(Source::File { name: "script".to_owned(), content });
            let (destination, chmod) = (run.argv[0].clone(), Some("755".parse()?));
            let tar = self.select(&Input { tree: Tree::Scratch, selection }, IMAGE_BYTES).await?.0;
            placed.push((tar, Placement { destination, chmod, ..Placement::default() }));
        }
        if placed.is_empty() {
            return Ok(None);
        }
        let mut layer = self.layers.new_layer().await?;
        for (tar, placement) in placed {
            let made = self.layers.place((below, &mut layer), &tar, placement, Manner::Replace).await?;
            scaffolding.trees.extend(made.trees);
            scaffolding.directories.extend(made.directories);
        }
        Ok(Some(layer))
    }

    /// Stores what a command has left in a cache mount.
    async fn keep_cache(&mut self, stack: &[Layer], mount: &Mount, all: &[Mount]) -> Result<()> {
        let Some(id) = self.cache_id(mount) else { return Ok(()) };
        let (tar, path) = self.layers.with(|store| store.new_mount()).await?;
        match self.layers.select(stack, mount.content(all), (&tar, IMAGE_BYTES)).await {
            // The command has removed the directory.
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
            Ok(_) => {
                self.stored_caches.insert(id.clone());
                self.layers.with(move |store| store.keep_mount(&id, &path)).await
            }
        }
    }

    /// Each context has caches of its own, so that one project's Dockerfile cannot put files into another's build.
    fn cache_id(&self, mount: &Mount) -> Option<String> {
        mount.cache.as_ref().map(|id| format!("{:?} {id}", self.prepared.context.path))
    }
}
