//! Plans each stage on its base, and keeps those that the target needs.

use std::collections::{BTreeMap, BTreeSet};

use parse_dockerfile::Instruction;
use sandboxd_protocol::images::{ImageConfig, Reference};
use sandboxd_protocol::{Error, ErrorKind, Result, text};

use crate::budget::Budget;
use crate::flags::Flags;
use crate::limits;
use crate::lines::{self, Line, at};
use crate::plan::{Plan, Stage, Tree};
use crate::stage::{self, State, Surroundings};
use crate::syntax::{Dockerfile, with_instruction};
use crate::variables::Variables;

pub struct Options {
    pub build_args: BTreeMap<String, String>,
    /// The name of the stage to build, if not the last.
    pub target: Option<String>,
    /// This machine's, as images name it.
    pub architecture: &'static str,
}

struct Planner<'a> {
    file: &'a Dockerfile,
    options: &'a Options,
    images: &'a BTreeMap<String, ImageConfig>,
    globals: Variables<'a>,
    proxies: BTreeMap<String, String>,
    /// An error counts only if the target needs that stage.
    planned: Vec<Result<Planned<'a>>>,
}

struct Planned<'a> {
    base: Tree,
    state: State<'a>,
    /// Whether it stands on an image whose configuration is not known.
    is_tentative: bool,
}

/// The plan holds only if `images` has all of [`Plan::images`]. Else it says which to get, and an error is one that no
/// configuration of theirs would mend.
pub fn plan(file: &Dockerfile, options: &Options, images: &BTreeMap<String, ImageConfig>) -> Result<Plan> {
    plan_within(file, options, images, &Budget::new(limits::PLAN_BYTES))
}

pub(crate) fn plan_within(
    file: &Dockerfile,
    options: &Options,
    images: &BTreeMap<String, ImageConfig>,
    budget: &Budget,
) -> Result<Plan> {
    let target = find_target(file, options.target.as_deref())?;
    let mut globals = Variables::new(predefined(options), file.escape, budget);
    let mut declared = BTreeSet::from_iter(globals.values.keys().cloned());
    for line in &file.globals {
        declared.extend(with_instruction(line, |instruction| match instruction {
            Some(Instruction::Arg(it)) => globals.declare(&it.arguments.value, &options.build_args, &BTreeMap::new()),
            _ => Ok(Vec::new()),
        })?);
    }
    let proxies = stage::proxies(&options.build_args);
    let mut planner = Planner { file, options, images, globals, proxies, planned: Vec::new() };
    for number in 0..=target {
        let planned = planner.stage(number);
        let kept = size_of_val(&planned) + planned.as_ref().map_or_else(|error| error.message.len(), |_| 0);
        // Unlike any other error, this one counts in a stage that the target does not need.
        if let Err(spent) = budget.charge(kept) {
            let own = planned.err().filter(|error| error.kind == spent.kind);
            return Err(own.unwrap_or_else(|| at(&file.stages[number].from.place, spent)));
        }
        planner.planned.push(planned);
    }

    let (mut plan, mut needed) = (Plan::default(), BTreeSet::from([target]));
    for (number, planned) in planner.planned.into_iter().enumerate().rev() {
        declared.extend(planned.iter().flat_map(|planned| planned.state.declared.iter().cloned()));
        if !needed.contains(&number) {
            continue;
        }
        let Planned { base, state: State { config, steps, .. }, .. } = planned?;
        let inputs = steps.iter().flat_map(|step| step.action.inputs().into_iter().map(|it| (&it.tree, &step.place)));
        for (tree, place) in inputs.rev().chain([(&base, &file.stages[number].from.place)]) {
            match tree {
                Tree::Stage(earlier) => _ = needed.insert(*earlier),
                Tree::Image(name) => _ = plan.images.insert(name.clone(), place.clone()),
                Tree::Scratch | Tree::Context => {}
            }
            if plan.images.len() > limits::IMAGES {
                let most = limits::IMAGES;
                return Err(at(place, Error::limit(format!("the build needs more than the limit of {most} images"))));
            }
        }
        plan.stages.insert(number, Stage { base, steps, config });
    }
    let unused = options.build_args.keys().filter(|name| !declared.contains(*name) && !stage::is_proxy(name));
    plan.warnings.extend(unused.map(|name| format!("the build argument {name} is not used; declare it with ARG")));
    Ok(plan)
}

fn find_target(file: &Dockerfile, name: Option<&str>) -> Result<usize> {
    let Some(name) = name else { return Ok(file.stages.len() - 1) };
    file.stage_named(name).ok_or_else(|| {
        let names = Vec::from_iter(file.stages.iter().filter_map(|stage| stage.name.as_deref())).join(", ");
        let advice = if names.is_empty() { "name one with `FROM … AS`" } else { &format!("there are {names}") };
        Error::not_found(format!("no stage is named `{}`", text::shorten(name, 64))).advise(text::shorten(advice, 400))
    })
}

fn predefined(Options { build_args, target, architecture }: &Options) -> BTreeMap<String, String> {
    let platform = format!("linux/{architecture}");
    let parts = [("PLATFORM", &*platform), ("OS", "linux"), ("ARCH", architecture), ("VARIANT", "")];
    let both = parts.into_iter().flat_map(|(part, value)| ["BUILD", "TARGET"].map(|it| (format!("{it}{part}"), value)));
    let all = both.chain([("TARGETSTAGE".to_owned(), target.as_deref().unwrap_or("default"))]);
    all.map(|(name, value)| (name.clone(), build_args.get(&name).map_or(value, String::as_str).to_owned())).collect()
}

/// Fails unless it names this machine's, as `linux/amd64` or `amd64` may.
pub fn check_platform(platform: &str, architecture: &str) -> Result<()> {
    let lower = platform.to_lowercase();
    let named = lower.trim_start_matches("linux/").trim_end_matches("/v1").trim_end_matches("/v8");
    if [architecture, std::env::consts::ARCH, "linux"].contains(&named) {
        return Ok(());
    }
    let platform = text::shorten(platform, 64);
    Err(Error::unsupported(format!(
        "the platform {platform} is not this machine's, linux/{architecture}; build it there"
    )))
}

impl<'a> Planner<'a> {
    fn stage(&self, number: usize) -> Result<Planned<'a>> {
        let (written, scratch) = (&self.file.stages[number], ImageConfig::default());
        let base = with_instruction(&written.from, |instruction| self.base(number, instruction))?;
        let (config, earlier, is_tentative) = match &base {
            Tree::Stage(earlier) => {
                let Planned { state, is_tentative, .. } = self.planned[*earlier].as_ref().map_err(Error::clone)?;
                (&state.config, Some(&state.variables), *is_tentative)
            }
            Tree::Image(name) => (self.images.get(name).unwrap_or(&scratch), None, !self.images.contains_key(name)),
            Tree::Scratch | Tree::Context => (&scratch, None, false),
        };
        let (mut config, variables) = self.inherit(config, earlier).map_err(|error| at(&written.from.place, error))?;
        let triggers = triggers(&written.from, std::mem::take(&mut config.on_build))?;

        let find = |name: &str| self.source(number, name);
        let (build_args, globals) = (&self.options.build_args, &self.globals.values);
        let around = Surroundings { build_args, proxies: &self.proxies, globals, find: &find };
        let mut state = State::new(config, variables);
        for line in triggers.iter().chain(&written.lines) {
            let has_variable =
                line.heredocs.iter().map(|it| &it.content).chain([&line.text]).any(|it| it.contains('$'));
            match state.follow(line, &around) {
                Err(error) if is_tentative && has_variable && error.kind == ErrorKind::InvalidParams => {}
                followed => followed?,
            }
        }
        Ok(Planned { base, state, is_tentative })
    }

    /// Copies what a stage starts with. `earlier` are the variables of its base, if that is a stage.
    fn inherit(&self, config: &ImageConfig, earlier: Option<&Variables<'a>>) -> Result<(ImageConfig, Variables<'a>)> {
        let Variables { escape, budget, .. } = self.globals;
        budget.charge_texts(config.texts().chain(&config.env))?;
        let pairs = config.env.iter().filter_map(|entry| entry.split_once('='));
        let pairs = pairs.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let variables =
            earlier.map_or_else(|| Ok(Variables::new(pairs.collect(), escape, budget)), Variables::inherit)?;
        Ok((config.clone(), variables))
    }

    /// The name of a stage or an image. The latter reaches a registry, so it must not hold a variable of another image.
    fn expand_name(&self, written: &str) -> Result<String> {
        let name = self.globals.expand(written)?;
        if name.is_empty() {
            return Err(Error::invalid(format!("`{written}` is empty; declare it with an ARG before the first FROM")));
        }
        Ok(name)
    }

    fn base(&self, number: usize, instruction: Option<&Instruction<'_>>) -> Result<Tree> {
        let Some(Instruction::From(from)) = instruction else { return Ok(Tree::Scratch) };
        let mut flags = Flags::new(&from.options, &self.globals)?;
        flags.value(&["platform"])?.iter().try_for_each(|it| check_platform(it, self.options.architecture))?;
        flags.finish()?;
        let name = self.expand_name(&from.image.value)?;
        self.file
            .stage_named(&name)
            .filter(|found| *found < number)
            .map_or_else(|| image(&name), |it| Ok(Tree::Stage(it)))
    }

    /// What a `--from` in the stage `number` means.
    fn source(&self, number: usize, written: &str) -> Result<Tree> {
        let name = &self.expand_name(written)?;
        match self.file.stage_named(name).or(name.parse().ok()) {
            Some(earlier) if earlier < number => Ok(Tree::Stage(earlier)),
            Some(_) => Err(Error::invalid(format!("`{name}` is not an earlier stage; put it before this one"))),
            None if written.contains('$') => {
                image(name).map_err(|error| error.advise("`from` sees only an ARG before the first FROM"))
            }
            None => image(name),
        }
    }
}

fn image(name: &str) -> Result<Tree> {
    match name {
        "scratch" => Ok(Tree::Scratch),
        _ if name.starts_with("sha256:") => Ok(Tree::Image(name.to_owned())),
        _ => name.parse::<Reference>().map(|_| Tree::Image(name.to_owned())),
    }
}

/// The `ONBUILD` instructions of the base that `from` names.
fn triggers(from: &Line, texts: Vec<String>) -> Result<Vec<Line>> {
    let place = format!("{} (ONBUILD of its base)", from.place);
    if texts.len() > limits::TRIGGERS {
        return Err(at(&place, Error::limit(format!("there are more than the limit of {}", limits::TRIGGERS))));
    }
    let lines = texts.iter().map(|text| lines::split(&place, &lines::decode(&place, text.as_bytes())?, '\\'));
    let lines = lines.collect::<Result<Vec<_>>>()?.into_iter().flatten();
    Ok(lines.map(|line| Line { place: place.clone(), ..line }).collect())
}
