//! Follows the instructions of one stage: some change its configuration, and the others become steps.

use std::collections::{BTreeMap, BTreeSet};

use parse_dockerfile::{
    Command, HealthcheckArguments, Instruction, JsonOrStringArray, RunInstruction, UnescapedString,
};
use sandboxd_protocol::images::ImageConfig;
use sandboxd_protocol::{Error, Result, Signal};

use crate::budget::Budget;
use crate::copy::{self, Arguments};
use crate::flags::Flags;
use crate::lines::Line;
use crate::plan::{Action, Input, Placement, Run, Selection, Step, Tree};
use crate::run::{self, Text};
use crate::syntax::{self, PREAMBLE};
use crate::variables::Variables;
use crate::{healthcheck, paths};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Commands get these arguments, in either case, with no `ARG`.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

/// What the instructions of a stage can refer to.
pub struct Surroundings<'a> {
    pub build_args: &'a BTreeMap<String, String>,
    /// From [`proxies`].
    pub proxies: &'a BTreeMap<String, String>,
    pub globals: &'a BTreeMap<String, String>,
    /// Looks up the value of a `--from`, as it is written.
    pub find: &'a dyn Fn(&str) -> Result<Tree>,
}

pub struct State<'a> {
    pub config: ImageConfig,
    pub variables: Variables<'a>,
    pub steps: Vec<Step>,
    /// The names in its `ARG`s.
    pub declared: BTreeSet<String>,
    /// Where each variable is in the `env` of `config`.
    positions: BTreeMap<String, usize>,
    /// An `ENTRYPOINT` drops only the command of the base.
    has_own_command: bool,
}

pub fn is_proxy(name: &str) -> bool {
    PROXIES.iter().any(|proxy| name.eq_ignore_ascii_case(proxy))
}

/// The variables that commands get for those of `build_args` that name a proxy.
pub fn proxies(build_args: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let given = build_args.iter().filter(|(name, _)| is_proxy(name));
    given.flat_map(|(name, value)| [name.to_lowercase(), name.to_uppercase()].map(|it| (it, value.clone()))).collect()
}

impl<'a> State<'a> {
    /// `variables` have those of `config`.
    pub fn new(config: ImageConfig, variables: Variables<'a>) -> Self {
        let name = |entry: &str| entry.split('=').next().unwrap_or_default().to_owned();
        let positions = config.env.iter().enumerate().map(|(position, entry)| (name(entry), position)).collect();
        let (steps, declared) = (Vec::new(), BTreeSet::new());
        let mut state = Self { config, variables, steps, declared, positions, has_own_command: false };
        if !state.variables.values.contains_key("PATH") {
            state.set_variable("PATH".to_owned(), DEFAULT_PATH.to_owned());
        }
        state
    }

    pub fn follow(&mut self, line: &Line, around: &Surroundings<'_>) -> Result<()> {
        let action = syntax::with_instruction(line, |instruction| match instruction {
            Some(instruction) => self.action(line, instruction, around),
            None => {
                self.set_entrypoint(Vec::new());
                Ok(None)
            }
        })?;
        self.steps.extend(action.map(|action| Step { place: line.place.clone(), text: line.text.clone(), action }));
        Ok(())
    }

    fn action(
        &mut self,
        line: &Line,
        instruction: &Instruction<'_>,
        around: &Surroundings<'_>,
    ) -> Result<Option<Action>> {
        let (mut flags, sources, destination) = match instruction {
            Instruction::Run(run) => return self.run(line, run, around).map(|run| Some(Action::Run(run))),
            Instruction::Workdir(it) => return self.enter(&it.arguments.value),
            Instruction::Add(it) => (Flags::new(&it.options, &self.variables)?, &it.src, &it.dest.value),
            Instruction::Copy(it) => (Flags::new(&it.options, &self.variables)?, &it.src, &it.dest.value),
            _ => return self.configure(line, instruction, around).map(|()| None),
        };
        let mut arguments = Arguments { line, sources, destination, unpacks: false, keeps_parents: false };
        let mut tree = Tree::Context;
        if matches!(instruction, Instruction::Add(_)) {
            arguments.unpacks = flags.switch(&["unpack"])?.unwrap_or(true);
        } else {
            arguments.keeps_parents = flags.switch(&["parents"])?.unwrap_or(false);
            tree = flags.value(&["from"])?.map_or(Ok(tree), |name| (around.find)(&name))?;
        }
        let (selection, placement) = copy::parse(arguments, flags, &self.variables, self.cwd()?)?;
        Ok(Some(Action::Copy(Input { tree, selection }, placement)))
    }

    fn configure(&mut self, line: &Line, instruction: &Instruction<'_>, around: &Surroundings<'_>) -> Result<()> {
        match instruction {
            Instruction::Arg(it) => {
                self.declared.extend(self.variables.declare(&it.arguments.value, around.build_args, around.globals)?);
            }
            Instruction::Env(it) => {
                for (name, value) in self.variables.pairs(&it.arguments.value)? {
                    if name.contains('=') {
                        return Err(Error::invalid(format!("`{name}` cannot name a variable, since it has a `=`")));
                    }
                    self.variables.fixed.insert(name.clone());
                    self.set_variable(name, value);
                }
            }
            Instruction::Label(it) => self.config.labels.extend(self.variables.pairs(&it.arguments.value)?),
            Instruction::Maintainer(it) => self.config.author = Some(it.name.value.to_string()),
            Instruction::User(it) => {
                self.config.user = Some(self.variables.expand(&it.arguments.value)?).filter(|user| !user.is_empty());
            }
            Instruction::Shell(it) => self.config.shell = texts(&it.arguments),
            Instruction::Cmd(it) => (self.config.cmd, self.has_own_command) = (self.argv(line, &it.arguments)?, true),
            Instruction::Entrypoint(it) => self.set_entrypoint(self.argv(line, &it.arguments)?),
            Instruction::Expose(it) => {
                for words in self.expand_all(&it.arguments)? {
                    let (exposed, budget) = (&mut self.config.exposed_ports, self.variables.budget);
                    words.split_whitespace().try_for_each(|word| expose(word, exposed, budget))?;
                }
            }
            Instruction::Volume(it) => {
                let volumes = match &it.arguments {
                    JsonOrStringArray::Json(array) => self.expand_all(&array.value)?,
                    JsonOrStringArray::String(words) => self.expand_all(words)?,
                };
                if volumes.iter().any(String::is_empty) {
                    return Err(Error::invalid("a volume's path is empty"));
                }
                self.config.volumes.extend(volumes);
            }
            Instruction::Stopsignal(it) => {
                let signal = self.variables.expand(&it.arguments.value)?;
                if !signal.to_uppercase().trim_start_matches("SIG").starts_with("RTM") {
                    signal.parse::<Signal>()?;
                }
                self.config.stop_signal = Some(signal);
            }
            Instruction::Healthcheck(it) => {
                let test = match &it.arguments {
                    HealthcheckArguments::Cmd { arguments: Command::Exec(array), .. } => {
                        [vec!["CMD".to_owned()], texts(&array.value)].concat()
                    }
                    HealthcheckArguments::Cmd { arguments: Command::Shell(text), .. } => {
                        vec!["CMD-SHELL".to_owned(), text.value.to_owned()]
                    }
                    _ => vec!["NONE".to_owned()],
                };
                self.config.healthcheck = Some(healthcheck::parse(test, Flags::new(&it.options, &self.variables)?)?);
            }
            Instruction::Onbuild(it)
                if !matches!(*it.instruction, Instruction::From(_) | Instruction::Maintainer(_)) =>
            {
                let start = line.text.len() - line.text[it.onbuild.span.end - PREAMBLE.len()..].trim_start().len();
                self.config.on_build.push(run::with_heredocs(line, start));
            }
            _ => return Err(Error::unsupported("this instruction cannot be an ONBUILD trigger")),
        }
        Ok(())
    }

    fn run(&self, line: &Line, run: &RunInstruction<'_>, around: &Surroundings<'_>) -> Result<Run> {
        let mut flags = Flags::new(&run.options, &self.variables)?;
        let mounts = flags.all(&["mount"])?;
        let mount = |list: &String| run::mount(list, &self.variables, self.cwd()?, around.find);
        let mut mounts = mounts.iter().map(mount).collect::<Result<Vec<_>>>()?;
        mounts.sort_by(|one, other| one.target.cmp(&other.target));
        let is_offline = run::is_offline(&mut flags)?;
        flags.finish()?;
        let (argv, script) = match &run.arguments {
            Command::Shell(text) => match run::text(line, text.span.start - PREAMBLE.len()) {
                Text::ForShell(text) => (self.in_shell(text)?, None),
                Text::Script(script) => (vec![run::SCRIPT.to_owned()], Some(script)),
            },
            other => (self.argv(line, other)?, None),
        };
        self.variables.budget.charge_texts(around.proxies.iter().flat_map(|(name, value)| [name, value]))?;
        let (env, user, cwd) = (self.variables.copy_values()?, self.user()?, self.cwd()?.to_owned());
        Ok(Run { argv, script, env, proxies: around.proxies.clone(), user, cwd, mounts, is_offline })
    }

    fn enter(&mut self, written: &str) -> Result<Option<Action>> {
        let destination = paths::absolute(self.cwd()?, &self.variables.expand(written)?);
        self.config.working_dir = Some(destination.clone());
        let is_root = destination == "/";
        let placement = Placement { destination, is_directory: true, chown: self.user()?, chmod: None };
        let input = Input { tree: Tree::Scratch, selection: Selection::empty_directory() };
        Ok((!is_root).then_some(Action::Copy(input, placement)))
    }

    /// It is charged for the copy that the caller makes.
    fn cwd(&self) -> Result<&str> {
        let cwd = self.config.working_dir.as_deref().unwrap_or("/");
        self.variables.budget.charge_texts([cwd]).map(|()| cwd)
    }

    fn user(&self) -> Result<Option<String>> {
        self.variables.budget.charge_texts(&self.config.user).map(|()| self.config.user.clone())
    }

    fn argv(&self, line: &Line, command: &Command<'_>) -> Result<Vec<String>> {
        match command {
            Command::Exec(array) => Ok(texts(&array.value)),
            Command::Shell(text) => self.in_shell(line.text[text.span.start - PREAMBLE.len()..].to_owned()),
            _ => self.in_shell(line.text.clone()),
        }
    }

    fn in_shell(&self, text: String) -> Result<Vec<String>> {
        self.variables.budget.charge_texts(&self.config.shell)?;
        Ok(match &self.config.shell[..] {
            [] => vec!["/bin/sh".to_owned(), "-c".to_owned(), text],
            shell => [shell, &[text]].concat(),
        })
    }

    fn expand_all(&self, words: &[UnescapedString<'_>]) -> Result<Vec<String>> {
        words.iter().map(|word| self.variables.expand(&word.value)).collect()
    }

    fn set_entrypoint(&mut self, argv: Vec<String>) {
        self.config.entrypoint = argv;
        if !self.has_own_command {
            self.config.cmd.clear();
        }
    }

    fn set_variable(&mut self, name: String, value: String) {
        let entry = format!("{name}={value}");
        let position = *self.positions.entry(name.clone()).or_insert(self.config.env.len());
        match self.config.env.get_mut(position) {
            Some(known) => *known = entry,
            None => self.config.env.push(entry),
        }
        self.variables.values.insert(name, value);
    }
}

fn texts(words: &[UnescapedString<'_>]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

/// `word` is `[HOST:]FIRST[-LAST][/PROTOCOL]`.
fn expose(word: &str, exposed: &mut BTreeSet<String>, budget: &Budget) -> Result<()> {
    let lower = word.rsplit(':').next().unwrap_or_default().to_lowercase();
    let (ports, protocol) = lower.split_once('/').unwrap_or((&lower, "tcp"));
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    match (first.parse::<u16>(), last.parse::<u16>(), protocol) {
        (Ok(first), Ok(last), "tcp" | "udp" | "sctp") if first <= last => {
            budget.charge_texts((first..=last).map(|_| "65535/sctp"))?;
            exposed.extend((first..=last).map(|port| format!("{port}/{protocol}")));
            Ok(())
        }
        _ => Err(Error::invalid(format!("`{word}` is not a port; write it like 80, 53/udp or 8000-8010"))),
    }
}
