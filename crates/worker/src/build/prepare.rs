//! All of a build that comes before its first step: its rules, its context, its images and its plan. Nothing runs here.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandboxd_dockerfile::plan::{Action, Tree};
use sandboxd_dockerfile::{Options, Plan, at, check_platform};
use sandboxd_images::limits::LAYERS;
use sandboxd_images::messages::{ARCHITECTURE, Config};
use sandboxd_images::store::Base;
use sandboxd_policy::BuildRules;
use sandboxd_protocol::images::{BuildImage, Reference};
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result, text};

use super::context::Context;
use crate::blocking;
use crate::images::BuildLayers;
use crate::sandbox::Sandboxes;

pub struct Prepared {
    pub(super) name: Reference,
    pub(super) context: Arc<Context>,
    pub(super) plan: Plan,
    /// By the names that the plan has for them.
    pub(super) images: BTreeMap<String, Base>,
    /// Of each command's sandbox, but for the image.
    pub(super) spec: Spec,
    pub(super) no_cache: bool,
    pub(super) warnings: Vec<String>,
}

impl Prepared {
    pub async fn new(sandboxes: &Sandboxes, layers: &BuildLayers, mut request: BuildImage) -> Result<Self> {
        let name: Reference = request.name.parse()?;
        if name.digest().is_some() {
            return Err(Error::invalid("a name with a digest vouches for what a registry has; build it under a tag"));
        }
        request.platform.iter().try_for_each(|platform| check_platform(platform, ARCHITECTURE))?;
        let (asked, caller) = (request.sandbox.take().unwrap_or_default(), sandboxes.context.clone());
        let (may_pull, caller_env, no_cache) = (asked.pull != Some(false), asked.caller_env.clone(), request.no_cache);
        let rules = blocking::open_paths(move || BuildRules::new(asked, &caller)).await?;
        check_arguments(&request, &rules)?;
        let BuildRules { spec, files, mut warnings, .. } = rules;
        let (build_args, target) = (std::mem::take(&mut request.build_args), request.target.take());
        let options = Arc::new(Options { build_args, target, architecture: ARCHITECTURE });
        let context = Arc::new(blocking::open_paths(move || Context::open(&request, &files)).await?);

        // An image's triggers can name further images.
        let mut images = BTreeMap::<String, Base>::new();
        let plan = loop {
            let configs = images.iter().map(|(name, image)| (name.clone(), image.config.clone())).collect();
            let (context, options) = (context.clone(), options.clone());
            let plan =
                blocking::run(move || sandboxd_dockerfile::plan(&context.dockerfile, &options, &configs)).await?;
            let wanted = Vec::from_iter(plan.images.iter().filter(|(name, _)| !images.contains_key(*name)));
            if wanted.is_empty() {
                break plan;
            }
            for (name, place) in wanted {
                let find = async || {
                    let wanted = name.clone();
                    layers.with(move |store| store.base(&wanted)).await?.ok_or_else(|| missing(name))
                };
                let found = match find().await {
                    Err(Error { image: Some(_), .. }) if may_pull => {
                        let pulled = Box::pin(sandboxes.puller.pull_missing(name, caller_env.clone())).await;
                        warnings.extend(pulled.map_err(|error| at(place, error))?);
                        find().await
                    }
                    found => found,
                };
                images.insert(name.clone(), found.map_err(|error| at(place, error))?);
            }
        };
        warnings.extend(images.iter().filter_map(|(name, image)| Some(format!("{name}: {}", image.warning.as_ref()?))));
        warnings.extend(context.warnings.iter().chain(&plan.warnings).cloned());
        let prepared = Self { name, context, plan, images, spec, no_cache, warnings };
        blocking::run(move || prepared.check().map(|()| prepared)).await
    }

    /// Refuses what would fail at a later step, as far as that is known. This blocks.
    fn check(&self) -> Result<()> {
        let mut heights = BTreeMap::new();
        for (number, stage) in &self.plan.stages {
            let mut height = match &stage.base {
                Tree::Stage(earlier) => heights[earlier],
                Tree::Image(name) => self.images[name].layers.len(),
                Tree::Scratch | Tree::Context => 0,
            };
            for step in &stage.steps {
                height += 1;
                // A command's mounts are one more layer, while it runs.
                if height + usize::from(matches!(step.action, Action::Run(_))) > LAYERS {
                    let error =
                        Error::limit(format!("the image would pass the limit of {LAYERS} layers; join some steps"));
                    return Err(at(&step.place, error));
                }
                for input in step.action.inputs().into_iter().filter(|input| input.tree == Tree::Context) {
                    self.context.check(&input.selection).map_err(|error| at(&step.place, error))?;
                }
            }
            heights.insert(*number, height);
            Config { settings: stage.config.clone(), ..Config::default() }.check()?;
        }
        Ok(())
    }
}

/// An argument can end up in the image's configuration, or in a file.
fn check_arguments(request: &BuildImage, rules: &BuildRules) -> Result<()> {
    for (name, value) in &request.build_args {
        sandboxd_policy::check_variable(name, value)?;
        if let Some(secret) = rules.secrets.found_in(value.as_bytes()) {
            return Err(Error::invalid(format!(
                "the build argument {} holds the secret {secret}; leave it out, since commands have ${secret}",
                text::shorten(name, 64)
            )));
        }
    }
    Ok(())
}

fn missing(name: &str) -> Error {
    match name.starts_with("sha256:") {
        true => Error::not_found(format!("there is no image {name}; `sbx image ls` lists them")),
        false => Error::image_missing(name),
    }
}
