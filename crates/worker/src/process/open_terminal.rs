//! Starts a program on a terminal, hands that terminal to the sandbox's helper, and sees the program through.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_approval::{Action, Gate};
use sandboxd_init::files;
use sandboxd_init::messages::Streams as Wiring;
use sandboxd_protocol::terminals::OpenShell;
use sandboxd_protocol::{Error, ErrorKind, Result, text};
use sandboxd_terminal::Installed;
use sandboxd_terminal::messages::{AttachOptions, Finished, OWNER, Open, ToHelper};

use super::attachment::Attachment;
use super::command::{Command, Inherited};
use super::finish::{Run, Traffic};
use super::hints;
use super::record::Streams;
use super::registry::Registry;
use super::start::{self, Admitted, Spawned, Started};
use super::terminal::{Terminal, reserve_screen};
use super::terminal_denials::{Origin, TerminalDenials};
use crate::instance::{Instance, TerminalHelper};
use crate::sandbox::Scope;
use crate::{blocking, limits};

/// A connection that opens a terminal for itself, and is to lose none of its output.
pub struct Owner {
    pub time_limit: Option<Duration>,
    pub answers_queries: bool,
    pub inherited: Inherited,
}

pub async fn open_terminal(
    scope: &Scope,
    registry: &Arc<Registry>,
    gate: &Arc<Gate>,
    mut request: OpenShell,
    owner: Option<Owner>,
) -> Result<(Started, Option<Attachment>)> {
    let default_shell = blocking::run(|| Ok(if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }));
    let spec = request.sandbox.take();
    let (mut default_shell, key, unplanned) = (default_shell.await?, uuid::Uuid::new_v4(), request.clone());
    // It is planned again once the sandbox is known.
    let launch = sandboxd_terminal::plan(&request, default_shell, &Default::default(), key)?;
    let bytes = |args: Vec<String>| Some(args.into_iter().map(String::into_bytes).collect());
    // The gate and the registry see what was asked for, without the shell's hooks.
    let asked = &mut Command {
        text: launch.program,
        args: bytes(request.args),
        cwd: request.cwd,
        caller_dir: request.caller_dir,
        as_user: request.as_user,
        env: request.env,
        agent: request.agent,
        time_limit: owner.as_ref().and_then(|owner| owner.time_limit),
        approval_id: request.approval_id,
        sandbox_id: request.sandbox_id,
        spec,
        resources: request.resources.unwrap_or_default(),
        ..Command::default()
    };
    asked.check()?;
    let is_one_command = owner.is_some() && request.no_hooks;
    let admitted = start::admit(scope, registry, gate, asked, |command| {
        let (program, args) = (&command.text, command.args.as_deref().unwrap_or_default());
        if is_one_command { Action::ProgramOnTerminal { program, args } } else { Action::OpenShell { program, args } }
    });
    let mut admitted = admitted.await?;
    if unplanned.shell.is_none() && admitted.instance().enforced.image.is_some() {
        default_shell = shell_of_image(admitted.instance()).await;
    }
    let launch = sandboxd_terminal::plan(&unplanned, default_shell, &admitted.instance().env, key)?;
    asked.text.clone_from(&launch.program);
    let (answers_queries, inherited) = owner.map(|owner| (owner.answers_queries, owner.inherited)).unzip();

    let (instance, pid, size) = (admitted.instance(), admitted.slot.pid, launch.size);
    let begin = async {
        let mut screen = instance.screen_budget.reserve();
        reserve_screen(&mut screen, size)?;
        let helper = instance.terminal_helper().await?;
        let (recording, file) = match request.record {
            Some(path) => Some(open_recording(instance.clone(), path).await?),
            None => None,
        }
        .unzip();
        let startup = launch.integration.map(|files| files.install(instance.shared_dir.clone())).transpose()?;
        let mut command = Command {
            text: launch.program,
            args: bytes(launch.args),
            cwd: asked.cwd.clone(),
            as_user: asked.as_user.clone(),
            env: launch.env,
            resources: asked.resources.clone(),
            inherited: inherited.unwrap_or_default(),
            ..Command::default()
        };
        command.mask(&admitted.sandbox.secrets.lock());
        let wiring = Wiring::Terminal { rows: size.rows(), cols: size.cols() };
        let Spawned { job, terminal: mut fds, failure, warnings } =
            admitted.spawn(&mut command, wiring, Vec::new()).await?;
        match failure {
            Some(failure) if failure.is_errno("ENOENT") => return Err(Error { kind: ErrorKind::NotFound, ..failure }),
            Some(failure) => return Err(Error { kind: ErrorKind::Denied, ..failure }),
            None if fds.len() != 2 => {
                return Err(Error::limit("the terminal was lost as it started; the daemon may be out of descriptors"));
            }
            None => fds.extend(file),
        }
        let names = (pid, admitted.sandbox.record.id.clone());
        let (supervisor, events) = (instance.supervisor.clone(), registry.events.clone());
        let denials = TerminalDenials::new(origin(&admitted, asked), admitted.counts);
        let terminal = Terminal::new(names, (size, screen), job.handle(), helper.clone(), supervisor, events, denials);
        let owner = answers_queries.map(|answers_queries| AttachOptions {
            offset: Some(0),
            read_only: false,
            lossless: true,
            answers_queries,
        });
        let attachment = owner.map(|options| terminal.count_in(OWNER, options, Arc::downgrade(&helper)));
        let open = Open { size, hooks: startup.as_ref().map(Installed::hooks), recording, owner };
        helper.call_with(fds, |reply| ToHelper::Open(pid, open, reply)).await??;
        Ok((job, terminal, attachment, helper, startup, warnings))
    };
    let (job, terminal, attachment, helper, startup, warnings) = begin.await.map_err(|error| admitted.failed(error))?;
    admitted.warnings.extend(warnings);
    let (started, run) = Run::register(admitted, asked, job, Streams::Terminal(terminal.clone()));
    // Its client takes the denials from the outcome.
    if is_one_command {
        terminal.denials.complete();
    }
    tokio::spawn(see_through(run, terminal, helper, startup));
    Ok((started, attachment))
}

fn origin(admitted: &Admitted, command: &Command) -> Origin {
    let ((program, args), record) = (command.shown(), &admitted.sandbox.record);
    Origin {
        instance: Arc::downgrade(admitted.instance()),
        events: admitted.registry.events.clone(),
        sandbox_id: record.id.clone(),
        pid: admitted.slot.pid,
        lasting: admitted.lease.is_none().then(|| record.label().to_owned()),
        program: Vec::from_iter([&program].into_iter().chain(&args).map(|word| text::quote(word))).join(" "),
        cwd: command.directory(admitted.instance()),
    }
}

async fn shell_of_image(instance: &Instance) -> &'static str {
    let stat =
        files::Request { path: b"/bin/bash".to_vec().into(), action: files::Action::Stat { follow: true }, user: None };
    if instance.perform(&stat).await.is_ok() { "/bin/bash" } else { "/bin/sh" }
}

/// `path` is the host's: absolute, or from the workspace. Returns it in full, and the file.
async fn open_recording(instance: Arc<Instance>, path: String) -> Result<(String, OwnedFd)> {
    blocking::run(move || {
        let view = &instance.view();
        let path = instance
            .caller_env
            .expand(&path, &view.workspace)
            .filter(|_| view.is_from_host(&view.workspace) || path.starts_with(['/', '~']));
        let path = path.ok_or_else(|| {
            Error::invalid("`record` must be an absolute path on the host, as the workspace is private")
        })?;
        Ok((path.to_string_lossy().into_owned(), sandboxd_policy::open_for_output(view, &path)?.into()))
    })
    .await
}

async fn see_through(run: Run, terminal: Arc<Terminal>, helper: Arc<TerminalHelper>, startup: Option<Installed>) {
    let (process, registry) = (run.process.clone(), run.registry().clone());
    let kill_if_helper_dies = async {
        helper.died().await;
        process.job.kill_all().await;
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = run.wait(None) => outcome,
        never = kill_if_helper_dies => never,
    };
    drop((helper, startup));
    let finished = terminal.finish(outcome.exit_code.unwrap_or_default(), hints::EXAMINED_BYTES).await;
    let Finished { output_bytes, last_output, warning, last_command } =
        finished.unwrap_or_else(|error| Finished { warning: Some(error.message), ..Finished::default() });
    if let Some(warning) = warning.map(|warning| text::shorten(&warning, limits::HELPER_TEXT_CHARACTERS).into_owned()) {
        tracing::warn!("{}", text::escape(&warning));
        process.warn(warning);
    }
    terminal.denials.examine(None, last_command).await;
    terminal.denials.complete();
    let complaints = hints::examined(&last_output).to_vec();
    let traffic = Traffic { input_bytes: None, output_bytes, error_bytes: None, complaints };
    // The end of a fresh sandbox waits for its helper, so neither of these may wait for the other.
    tokio::join!(run.report(outcome, traffic), terminal.leave_helper());
    registry.grew(process.pid);
}
