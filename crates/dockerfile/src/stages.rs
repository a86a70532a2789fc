//! Plans each stage on its base, and keeps those that the target needs.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use parse_dockerfile::Instruction;
use sandboxd_protocol::images::{ImageConfig, Reference};
use sandboxd_protocol::{Error, ErrorKind, Result, text};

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
    let (target, room) = (find_target(file, options.target.as_deref())?, Cell::new(limits::EXPANDED_BYTES));
    let mut globals =
        Variables { values: predefined(options), fixed: BTreeSet::new(), escape: file.escape, room: &room };
    let mut declared = BTreeSet::from_iter(globals.values.keys().cloned());
    for line in &file.globals {
        declared.extend(with_instruction(line, |instruction| match instruction {
            Some(Instruction::Arg(it)) => globals.declare(&it.arguments.value, &options.build_args, &BTreeMap::new()),
            _ => Ok(Vec::new()),
        })?);
    }
    let mut planner = Planner { file, options, images, globals, planned: Vec::new() };
    for number in 0..=target {
        planner.planned.push(planner.stage(number));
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
        let (written, mut variables) = (&self.file.stages[number], self.globals.clone());
        let base = with_instruction(&written.from, |instruction| self.base(number, instruction))?;
        let (mut config, is_tentative) = match &base {
            Tree::Stage(earlier) => {
                let earlier = self.planned[*earlier].as_ref().map_err(Error::clone)?;
                variables = earlier.state.variables.clone();
                (earlier.state.config.clone(), earlier.is_tentative)
            }
            _ => {
                let found =
                    if let Tree::Image(name) = &base { self.images.get(name) } else { Some(&ImageConfig::default()) };
                let pairs = found.iter().flat_map(|config| &config.env).filter_map(|entry| entry.split_once('='));
                variables.values = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
                (found.cloned().unwrap_or_default(), found.is_none())
            }
        };
        let copied = config.texts().map(|text| text.len() + size_of::<String>()).sum();
        variables.charge(copied).and(variables.charge_copy()).map_err(|error| at(&written.from.place, error))?;
        let triggers = triggers(&written.from, std::mem::take(&mut config.on_build))?;

        let find = |name: &str| self.source(number, name);
        let around = Surroundings { build_args: &self.options.build_args, globals: &self.globals.values, find: &find };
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

    fn base(&self, number: usize, instruction: Option<&Instruction<'_>>) -> Result<Tree> {
        let Some(Instruction::From(from)) = instruction else { return Ok(Tree::Scratch) };
        let mut flags = Flags::new(&from.options, &self.globals)?;
        flags.value(&["platform"])?.iter().try_for_each(|it| check_platform(it, self.options.architecture))?;
        flags.finish()?;
        let name = self.globals.expand(&from.image.value)?;
        if name.is_empty() {
            let written = &from.image.value;
            return Err(Error::invalid(format!("`{written}` is empty; declare it with an ARG before the first FROM")));
        }
        self.file
            .stage_named(&name)
            .filter(|found| *found < number)
            .map_or_else(|| image(&name), |it| Ok(Tree::Stage(it)))
    }

    /// What a `--from` in the stage `number` means.
    fn source(&self, number: usize, name: &str) -> Result<Tree> {
        match self.file.stage_named(name).or(name.parse().ok()) {
            Some(earlier) if earlier < number => Ok(Tree::Stage(earlier)),
            Some(_) => Err(Error::invalid(format!("`{name}` is not an earlier stage; put it before this one"))),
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
