//! `sbx run` and `sbx exec`: a command in a sandbox, behaving as the command itself would.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use sandboxd_client::Client;
use sandboxd_protocol::connection::Attach;
use sandboxd_protocol::processes::RunCommand;
use sandboxd_protocol::terminals::OpenShell;
use sandboxd_protocol::{Encoding, Seconds};

use crate::approval::held::Questions;
use crate::context::Context;
use crate::daemon::remote;
use crate::inherit::missing::Complaints;
use crate::inherit::{Inherited, make, resources};
use crate::relay::{self, Sink};
use crate::spec::{self, PlaceArgs, SpecArgs};
use crate::terminal::{self, Role, TerminalArgs};
use crate::{approval, output, run_result};

#[derive(PartialEq, clap::Args)]
pub struct Run {
    #[command(flatten)]
    command: CommandArgs,
    #[command(flatten)]
    spec: SpecArgs,
}

#[derive(PartialEq, clap::Args)]
pub struct Exec {
    /// An id or a name
    sandbox: String,
    #[command(flatten)]
    command: CommandArgs,
    #[command(flatten)]
    place: PlaceArgs,
}

#[derive(Default, PartialEq, clap::Args)]
struct CommandArgs {
    /// Leave it running in the background, and print its pid, or with -t its session
    #[arg(short, long)]
    detach: bool,
    /// Give it a terminal, which has one output [default: if input, output and errors are all a terminal]
    #[arg(short, long, overrides_with = "no_tty")]
    tty: bool,
    /// Give it pipes, even on a terminal
    #[arg(short = 'T', long, conflicts_with = "record")]
    no_tty: bool,
    #[command(flatten)]
    terminal: TerminalArgs,
    /// Kill it after this long, such as 30s, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = spec::duration)]
    timeout: Option<Duration>,
    /// Relay this descriptor of yours too, as a pipe, such as 3 for `3>FILE`. `<(…)` and `>(…)` need no flag
    #[arg(long, value_name = "N", conflicts_with = "detach", value_parser = clap::value_parser!(u16).range(3..))]
    fd: Vec<u16>,
    /// A label to find it by in `sbx ps`
    #[arg(long, value_name = "LABEL")]
    agent: Option<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD", value_hint = clap::ValueHint::CommandWithArguments)]
    words: Vec<OsString>,
}

impl Run {
    /// With no flag.
    pub fn plain(words: &[OsString]) -> Self {
        Self { command: CommandArgs { words: words.to_vec(), ..CommandArgs::default() }, spec: SpecArgs::default() }
    }

    pub fn run(self, context: &Context) -> Result<u8> {
        // This machine's daemon takes the connection in meanwhile. A wrong flag must not cost a login to another.
        let client = remote().is_none().then(|| context.daemon.connect());
        let spec = self.spec.to_spec()?;
        let ((caller_dir, cwd), as_user) = (self.spec.place.directories()?, self.spec.place.as_user);
        let request = RunCommand { cwd, caller_dir, as_user, sandbox: Some(spec), ..RunCommand::default() };
        self.command.run(context, client.unwrap_or_else(|| context.daemon.connect())?, request)
    }
}

impl Exec {
    /// With no flag.
    pub fn plain(sandbox: &str, words: &[OsString]) -> Self {
        Self { sandbox: sandbox.to_owned(), command: Run::plain(words).command, place: PlaceArgs::default() }
    }

    pub fn run(self, context: &Context) -> Result<u8> {
        let ((caller_dir, cwd), env) = (self.place.directories()?, Some(self.place.variables()));
        let (as_user, sandbox_id) = (self.place.as_user, Some(self.sandbox));
        let request = RunCommand { cwd, caller_dir, as_user, env, sandbox_id, ..RunCommand::default() };
        self.command.run(context, context.daemon.connect()?, request)
    }
}

impl CommandArgs {
    fn asks_for_terminal(&self) -> bool {
        self.tty || self.terminal.record.is_some()
    }

    fn wants_terminal(&self, context: &Context) -> bool {
        let is_text = self.words.iter().all(|word| word.to_str().is_some());
        self.asks_for_terminal()
            || (is_text && !self.no_tty && !self.detach && !context.json && terminal::is_expected())
    }

    fn run(self, context: &Context, client: Client, mut request: RunCommand) -> Result<u8> {
        let (is_asked, wants_terminal) = (self.asks_for_terminal(), self.wants_terminal(context));
        let env = request.sandbox.as_mut().map(|spec| &mut spec.env.set).or(request.env.as_mut());
        env.into_iter().for_each(|env| make::pass_flags(env, &self.words));
        let (program, args) = self.words.split_first().ok_or_else(|| anyhow!("name a command after `--`"))?;
        let encoding = if args.iter().all(|arg| arg.to_str().is_some()) { Encoding::Utf8 } else { Encoding::Base64 };
        let request = RunCommand {
            command: program
                .to_str()
                .ok_or_else(|| anyhow!("the program's name is not UTF-8; run it through `env`"))?
                .to_owned(),
            args: Some(args.iter().map(|arg| encoding.encode(arg.as_bytes())).collect()),
            args_encoding: Some(encoding),
            agent: self.agent,
            ..request
        };
        let limit = self.timeout.map(Seconds);
        let is_text = encoding == Encoding::Utf8;
        ensure!(is_text || !is_asked, "on a terminal, arguments must be UTF-8; run it with -T");
        let inherited = if self.detach {
            Inherited { complaints: Complaints::after_checking(&self.words), ..Inherited::default() }
        } else {
            Inherited::for_command(&self.words, &self.fd)?
        };
        if wants_terminal {
            let RunCommand { command, args, cwd, caller_dir, as_user, env, agent, sandbox, sandbox_id, .. } = request;
            // A terminal's own defaults would win over the sandbox's variables.
            let env = env.or_else(|| Some(sandbox.as_ref()?.env.set.clone())).unwrap_or_default();
            let (shell, args) = (Some(command), args.unwrap_or_default());
            let request = OpenShell {
                shell,
                args,
                cwd,
                caller_dir,
                as_user,
                env,
                agent,
                sandbox,
                sandbox_id: sandbox_id.clone(),
                ..OpenShell::default()
            };
            let opened = if self.detach {
                self.terminal.open_detached(context, client, request, limit)
            } else {
                self.terminal.open(context, client, request, limit, Role::Command, inherited)
            };
            opened.or_else(|error| terminal::failed_to_start(context, sandbox_id, error))
        } else if self.detach {
            detach(
                context,
                client,
                &RunCommand { wait: Some(false), kill_after_secs: limit, resources: resources::own(), ..request },
            )
        } else {
            foreground(
                context,
                client,
                RunCommand { timeout_secs: limit, resources: resources::own(), ..request },
                inherited,
            )
        }
    }
}

fn detach(context: &Context, mut client: Client, request: &RunCommand) -> Result<u8> {
    let ran = approval::call(&mut client, request.clone(), |request, id| request.approval_id = Some(id))?;
    if context.json { output::json(&ran) } else { output::line(ran.pid.to_string()) }?;
    output::explain(&ran.outcome);
    if ran.outcome.errno.is_none() {
        return Ok(0);
    }
    output::note(format!("{} did not start; `sbx logs {}` says why", request.command, ran.pid));
    Ok(output::exit_code(&ran.outcome))
}

fn foreground(context: &Context, mut client: Client, request: RunCommand, mut inherited: Inherited) -> Result<u8> {
    // Through one pipe, the two streams keep the order in which they were written.
    let file = |fd| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    let merge_stderr = Some(!context.json && file(io::stdout().as_fd()) == file(io::stderr().as_fd()));
    inherited.complaints.is_merged = merge_stderr == Some(true);
    let (job_control, descriptors) = (inherited.job_control, inherited.descriptors.list());
    let attach = Attach {
        run: Some(Box::new(RunCommand { merge_stderr, ..request })),
        job_control,
        descriptors,
        ..Attach::default()
    };
    let set_id =
        |attach: &mut Attach, id: String| attach.run.iter_mut().for_each(|run| run.approval_id = Some(id.clone()));
    let attached = approval::call(&mut client, attach, set_id)?;
    output::warn(&attached.warnings);

    let mut sink = if context.json { Sink::buffers() } else { Sink::Streams };
    let questions = Questions::of(context, &attached)?;
    let (outcome, code) = relay::drive(client, &attached, questions, &mut sink, &mut inherited)?;
    inherited.complaints.explain(&outcome);
    run_result::report(context, attached, outcome, sink).map(|()| code)
}
