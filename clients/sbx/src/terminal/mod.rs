//! `sbx shell`, `attach` and `shells`, and the terminal that `sbx run` and `exec` can take.

mod detach_key;
mod session;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use sandboxd_client::{Client, Error};
use sandboxd_protocol::connection::{Attach, Attached};
use sandboxd_protocol::processes::{Outcome, Ran, Status};
use sandboxd_protocol::sandboxes::UseSandbox;
use sandboxd_protocol::stream::Up;
use sandboxd_protocol::terminals::{ListShells, OpenShell, Opened, ShellInfo, ShellResize};
use sandboxd_protocol::{ErrorKind, Seconds, text};

use self::detach_key::DetachKey;
use self::session::Ending;
pub use self::session::Role;
use crate::approval::held::Questions;
use crate::context::Context;
use crate::inherit::{Inherited, resources};
use crate::relay::Sink;
use crate::spec::{self, SpecArgs};
use crate::{approval, console, output, run_result};

const DETACH_KEY_VARIABLE: &str = "SBX_DETACH_KEY";

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Open a shell in a fresh sandbox, or in a lasting one
    Shell(Box<Shell>),
    /// Step into a terminal, such as an agent's; Ctrl-] hands it back
    Attach(AttachArgs),
    /// List terminals
    Shells(Shells),
}

#[derive(clap::Args)]
pub struct Shell {
    /// A lasting sandbox's id or name [default: a fresh one that ends with the shell]
    sandbox: Option<String>,
    /// The shell [default: bash, else sh]
    #[arg(long, value_name = "PROGRAM")]
    shell: Option<String>,
    /// Leave it running in the background, and print its session
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    terminal: TerminalArgs,
    #[command(flatten)]
    spec: SpecArgs,
}

#[derive(clap::Args)]
pub struct AttachArgs {
    /// A session or a pid from `sbx shells`
    session: String,
    /// Only watch; Ctrl-C leaves too
    #[arg(long)]
    read_only: bool,
    #[command(flatten)]
    key: KeyArgs,
}

#[derive(clap::Args)]
pub struct Shells {
    /// Only those in this sandbox
    sandbox: Option<String>,
}

// The flags of all that opens a terminal.
#[derive(Default, PartialEq, clap::Args)]
pub struct TerminalArgs {
    /// Record the terminal's output in this file, as asciicast v2
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    #[command(flatten)]
    key: KeyArgs,
}

#[derive(Default, PartialEq, clap::Args)]
struct KeyArgs {
    /// Leaves the terminal running: such as ctrl-a, ctrl-p,ctrl-q or none [default: SBX_DETACH_KEY, else ctrl-]; for
    /// run and exec, else none]
    #[arg(long, alias = "detach-keys", value_name = "KEY")]
    detach_key: Option<DetachKey>,
}

impl KeyArgs {
    fn chosen(self) -> Result<Option<DetachKey>> {
        let named = std::env::var(DETACH_KEY_VARIABLE).ok().filter(|key| !key.is_empty());
        let parse = |key: String| key.parse().map_err(|advice| anyhow!("{DETACH_KEY_VARIABLE}: {advice}"));
        self.detach_key.map(Ok).or_else(|| named.map(parse)).transpose()
    }
}

impl Command {
    pub fn run(self, context: &Context) -> Result<u8> {
        match self {
            Self::Shell(command) => command.run(context),
            Self::Attach(command) => command.run(context),
            Self::Shells(command) => command.run(context),
        }
    }
}

/// Lends the person's terminal to a session until they detach or its program ends. Returns 0, or the program's code.
pub fn attach(context: &Context, session_id: &str) -> Result<u8> {
    attach_as(context, session_id, Role::Guest, KeyArgs::default().chosen()?.unwrap_or_else(DetachKey::usual))
}

/// The daemon refuses a terminal to a program that is missing or cannot run. To a person that is a result, as it is
/// on pipes, with the exit code that a shell would give. No process was made, so its pid is 0.
pub fn failed_to_start(context: &Context, sandbox_id: Option<String>, error: anyhow::Error) -> Result<u8> {
    let (code, errno) = match error.downcast_ref() {
        Some(Error::Refused(cause)) if cause.errno.is_some() => match cause.kind {
            ErrorKind::NotFound => (127, cause.errno.clone()),
            ErrorKind::Denied => (126, cause.errno.clone()),
            _ => return Err(error),
        },
        _ => return Err(error),
    };
    if !context.json {
        output::note(error.to_string());
        return Ok(code);
    }
    let outcome = Outcome { status: Status::Exited, exit_code: Some(code.into()), errno, ..Outcome::default() };
    let stderr = format!("sbx: {}\n", text::escape(error.to_string()));
    output::json(&Ran { sandbox_id: sandbox_id.unwrap_or_default(), outcome, stderr, ..Ran::default() }).map(|()| code)
}

/// Whether a command should get a terminal unasked. A terminal has one output, so both streams must lead to it.
pub fn is_expected() -> bool {
    console::is_interactive() && io::stderr().is_terminal() && !console::is_in_background()
}

impl Shell {
    fn run(self, context: &Context) -> Result<u8> {
        let place = &self.spec.place;
        let ((caller_dir, cwd), as_user) = (place.directories()?, place.as_user.clone());
        let request = OpenShell { shell: self.shell, cwd, caller_dir, as_user, ..OpenShell::default() };
        let (client, request) = match self.sandbox {
            Some(sandbox_id) => {
                let mut only_place = SpecArgs::default();
                only_place.place = place.clone();
                ensure!(
                    self.spec == only_place,
                    "a sandbox's rules are set when it is made; leave out the sandbox's name, or all flags but -w, -e and --as"
                );
                let mut client = context.daemon.connect()?;
                let sandbox = client.call(&UseSandbox { sandbox_id, ..UseSandbox::default() })?;
                (client, OpenShell { env: place.variables(), sandbox_id: Some(sandbox.sandbox_id), ..request })
            }
            None => {
                let spec = self.spec.to_spec()?;
                // A terminal's own defaults would win over the sandbox's variables.
                let env = spec.env.set.clone();
                (context.daemon.connect()?, OpenShell { env, sandbox: Some(spec), ..request })
            }
        };
        let sandbox_id = request.sandbox_id.clone();
        let opened = if self.detach {
            self.terminal.open_detached(context, client, request, None)
        } else {
            self.terminal.open(context, client, request, None, Role::Shell, Inherited::default())
        };
        opened.or_else(|error| failed_to_start(context, sandbox_id, error))
    }
}

impl TerminalArgs {
    /// Opens a terminal for the person, and stays until its program ends or they detach.
    pub fn open(
        self,
        context: &Context,
        mut client: Client,
        request: OpenShell,
        limit: Option<Seconds>,
        role: Role,
        mut inherited: Inherited,
    ) -> Result<u8> {
        let mut request = OpenShell { pagers: true, no_hooks: role == Role::Command, ..self.complete(request)? };
        let is_shown = !context.json && io::stdout().is_terminal();
        if let Some(name) = std::env::var("TERM").ok().filter(|_| is_shown) {
            request.env.entry("TERM".to_owned()).or_insert(name);
        }
        let on_terminal = !context.json && console::is_interactive();
        // A command gets every key, as it would outside.
        let key = self.key.chosen()?.or_else(|| (role == Role::Shell).then(DetachKey::usual)).unwrap_or_default();
        inherited.complaints.is_merged = true;
        let (job_control, descriptors) = (inherited.job_control, inherited.descriptors.list());
        let attach = Attach {
            shell: Some(Box::new(request)),
            timeout_secs: limit,
            on_terminal,
            job_control,
            descriptors,
            ..Attach::default()
        };
        let attached = start(&mut client, attach)?;
        let mut sink = if context.json { Sink::buffers() } else { Sink::Streams };
        match session::drive(client, (role, key), Questions::of(context, &attached)?, &mut sink, &mut inherited)? {
            Ending::Exited(outcome, code) => {
                inherited.complaints.explain(&outcome);
                run_result::report(context, attached, *outcome, sink).map(|()| code)
            }
            Ending::Detached => {
                let code = say_detached(&attached);
                // With `--json` the result is that it is still running.
                run_result::report(context, attached, Outcome::default(), sink).map(|()| code)
            }
        }
    }

    /// Opens a terminal for whoever drives it or attaches later, and prints its session.
    pub fn open_detached(
        self,
        context: &Context,
        mut client: Client,
        request: OpenShell,
        limit: Option<Seconds>,
    ) -> Result<u8> {
        let request = self.complete(request)?;
        let opened = if limit.is_none() {
            approval::call(&mut client, request, |request, id| request.approval_id = Some(id))?
        } else {
            // Only `attach` takes a time limit.
            let shell = request.shell.clone().unwrap_or_default();
            let attach = Attach { shell: Some(Box::new(request)), timeout_secs: limit, ..Attach::default() };
            let Attached { pid, sandbox_id, session_id, .. } = start(&mut client, attach)?;
            let (mut reader, mut writer) = client.into_frames()?;
            // It fails if the program has ended already.
            let _ = writer.send(Up::Detach);
            while reader.receive().is_ok() {}
            Opened { session_id: session_id.unwrap_or_default(), pid, shell, sandbox_id, warnings: Vec::new() }
        };
        output::warn(&opened.warnings);
        if context.json { output::json(&opened) } else { output::line(opened.session_id) }.map(|()| 0)
    }

    fn complete(&self, request: OpenShell) -> Result<OpenShell> {
        let (rows, cols) = console::size().unzip();
        let record = self.record.as_deref().map(spec::absolute).transpose()?;
        Ok(OpenShell { rows, cols, record, resources: resources::own(), ..request })
    }
}

fn start(client: &mut Client, attach: Attach) -> Result<Attached> {
    let set_id = |attach: &mut Attach, id: String| {
        attach.shell.iter_mut().for_each(|shell| shell.approval_id = Some(id.clone()))
    };
    let attached = approval::call(client, attach, set_id)?;
    output::warn(&attached.warnings);
    Ok(attached)
}

fn say_detached(attached: &Attached) -> u8 {
    output::note(format!("detached; `sbx attach {}` goes back", attached.session_id.as_deref().unwrap_or_default()));
    0
}

impl AttachArgs {
    fn run(self, context: &Context) -> Result<u8> {
        ensure!(!context.json, "`sbx attach` has no result to print; `sbx call shell_screen` gives the screen as JSON");
        let role = if self.read_only { Role::Watcher } else { Role::Guest };
        attach_as(context, &self.session, role, self.key.chosen()?.unwrap_or_else(DetachKey::usual))
    }
}

fn attach_as(context: &Context, session: &str, role: Role, key: DetachKey) -> Result<u8> {
    let mut client = context.daemon.connect()?;
    let mut shells = client.call(&ListShells::default())?.shells.into_iter();
    let found = shells.find(|shell| shell.session_id == session || shell.pid.to_string() == session);
    let session_id =
        found.ok_or_else(|| anyhow!("there is no terminal `{session}`; `sbx shells` lists them"))?.session_id;
    let size = console::size();
    // Before the screen is drawn, so that it fits.
    if let Some((rows, cols)) = size.filter(|_| role == Role::Guest) {
        match client.call(&ShellResize { session_id: session_id.clone(), rows, cols }) {
            // The last screen of a program that has ended can still be seen.
            Err(error) if error.kind() != Some(ErrorKind::Conflict) => return Err(error.into()),
            _ => {}
        }
    }
    let (read_only, on_terminal) = (role == Role::Watcher, console::is_interactive());
    let attached =
        client.call(&Attach { session_id: Some(session_id), read_only, on_terminal, ..Attach::default() })?;
    if let Some((rows, _)) = size.filter(|_| on_terminal) {
        // The redraw would wipe what is on the screen, so that goes into the scrollback.
        output::print("\n".repeat(rows.into()))?;
    }
    let questions = Questions::of(context, &attached)?;
    match session::drive(client, (role, key), questions, &mut Sink::Streams, &mut Inherited::default())? {
        Ending::Exited(outcome, code) => {
            output::explain(&outcome);
            Ok(code)
        }
        Ending::Detached => Ok(say_detached(&attached)),
    }
}

impl Shells {
    fn run(self, context: &Context) -> Result<u8> {
        let listed = context.daemon.connect()?.call(&ListShells { sandbox_id: self.sandbox })?;
        if context.json {
            return output::json(&listed).map(|()| 0);
        }
        let row = |shell: ShellInfo| {
            let state = match shell.exit_code {
                Some(code) => format!("{} ({code})", output::name(&shell.state)),
                None if shell.needs_user => "needs you".to_owned(),
                None => output::name(&shell.state),
            };
            [shell.session_id, shell.pid.to_string(), shell.sandbox_id, state, shell.attached.to_string(), shell.shell]
        };
        let header = ["SESSION", "PID", "SANDBOX", "STATE", "ATTACHED", "PROGRAM"];
        output::table(header, listed.shells.into_iter().map(row)).map(|()| 0)
    }
}
