//! Runs the command of one `RUN` in a sandbox of its own, and takes that sandbox's changes as a layer.

use std::path::Path;
use std::sync::Arc;

use sandbox_core::plan::{SHARED_DIR, SSH_AGENT};
use sandboxd_approval::Gate;
use sandboxd_dockerfile::plan::{Placement, Run, Selection, Source};
use sandboxd_images::messages::{Manner, Scaffolding};
use sandboxd_images::store::Layer;
use sandboxd_init::read_only::SCRATCH_DIR;
use sandboxd_output::HeadTail;
use sandboxd_protocol::approval::Mode;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::images::{BuildStep, ImageConfig};
use sandboxd_protocol::processes::Outcome;
use sandboxd_protocol::spec::{Network, NetworkMode, Spec};
use sandboxd_protocol::stream::Down;
use sandboxd_protocol::{Error, ErrorKind, Result, text};
use tokio::sync::mpsc;

use crate::events::Notify;
use crate::images::BuildLayers;
use crate::limits;
use crate::process::{self, Command, Registry};
use crate::sandbox::Scope;

pub struct Runner<'a> {
    pub scope: &'a Scope,
    pub registry: &'a Arc<Registry>,
    pub gate: &'a Arc<Gate>,
    /// The `name` of the call.
    pub name: &'a str,
    /// If the call asks for progress.
    pub notify: Option<Notify<'a>>,
}

pub(super) struct Ran {
    /// It still has its [`scaffolding`].
    pub layer: Layer,
    pub was_denied: bool,
    pub warnings: Vec<String>,
}

/// What any sandbox may have in its changes that is not the command's: generated files, and mount points.
pub(super) fn scaffolding() -> Scaffolding {
    let path = |path: &str| path.trim_start_matches('/').into();
    let trees = sandboxd_policy::system::GENERATED_IN_A_BUILD.map(path).into();
    Scaffolding { trees, directories: ["/dev", "/proc", "/sys", "/run", "/run/lock"].map(path).into() }
}

impl Runner<'_> {
    pub(super) async fn tell(&self, event: Event) {
        if let Some(notify) = self.notify {
            notify(event).await;
        }
    }

    /// Dropping the future ends the sandbox.
    pub(super) async fn run(
        &self,
        layers: &BuildLayers,
        spec: &Spec,
        below: &[Layer],
        run: &Run,
        step: BuildStep,
    ) -> Result<Ran> {
        let env = run.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let (user, working_dir, stack) = (run.user.clone(), Some(run.cwd.clone()), below.to_vec());
        let config = ImageConfig { env, user, working_dir, ..ImageConfig::default() };
        let mut spec = if run.is_offline { offline(spec) } else { spec.clone() };
        spec.system.image = Some(layers.with(move |store| store.draft(stack, config)).await?);
        let asks = spec.network.ask == Some(true) || spec.approval.mode.is_some_and(|mode| mode != Mode::Off);

        let sandboxes = &self.scope.sandboxes;
        let (lease, system) = sandboxes.create_for_a_step(spec).await?;
        let (id, in_use) = (lease.sandbox.record.id.clone(), sandboxes.enter(&lease.sandbox).await?);
        self.tell(Event::BuildStep(BuildStep { sandbox_id: Some(id.clone()), asks, ..step })).await;
        let (outcome, last_output) = self.see_through(run, &id).await?;
        self.tell(Event::BuildCommandExited { name: self.name.to_owned(), outcome: outcome.clone() }).await;
        // Above its limit on disk, a command's writes fail, and it may not have noticed.
        if outcome.exit_code != Some(0) || in_use.instance.is_over_disk_limit() {
            return Err(self.failure(&outcome, &last_output));
        }

        // A sandbox's `/run` is in memory, and packages make their directories there.
        let (from_run, mut warnings) = (layers.new_file()?, in_use.instance.launch_warnings.clone());
        in_use.instance.init.end_all().await;
        layers.select_in(in_use.instance.run_dir()?, own_files_in_run(), &from_run).await?;
        drop(in_use);
        lease.end().await;
        if !system.stored.base()?.is_empty() {
            return Err(Error::conflict("a snapshot or a restore has taken the step's changes; build again"));
        }
        let mut layer = layers.adopt(system.stored.path.clone()).await?;
        let placement = Placement { destination: "/run".to_owned(), is_directory: true, ..Placement::default() };
        layers.place((below, &mut layer), &from_run, placement, Manner::Merge).await?;
        warnings.extend(outcome.warnings.into_iter().filter(|_| self.notify.is_none()));
        Ok(Ran { layer, was_denied: !outcome.denials.is_empty(), warnings })
    }

    /// Returns how it ended, and the end of its output.
    async fn see_through(&self, run: &Run, sandbox_id: &str) -> Result<(Outcome, Vec<u8>)> {
        let (tap, mut output) = mpsc::channel(1);
        let start = async |approval_id| {
            let command = Command {
                text: run.argv[0].clone(),
                args: Some(run.argv[1..].iter().map(|word| word.clone().into()).collect()),
                script: run.script.clone(),
                cwd: Some(run.cwd.clone()),
                env: run.proxies.clone(),
                merge_stderr: true,
                output_bytes: limits::DEFAULT_OUTPUT_BYTES,
                tap: Some(tap.clone()),
                approval_id,
                sandbox_id: Some(sandbox_id.to_owned()),
                ..Command::default()
            };
            command.check()?;
            process::run_command(self.scope, self.registry, self.gate, command).await
        };
        // The client cannot repeat one step, so the build waits for the answer.
        let started = match start(None).await {
            Err(Error { approval_id: Some(id), .. }) => start(Some(id)).await,
            started => started,
        }?;
        drop(tap);
        let (mut last, mut unsent) = (HeadTail::tail_only(limits::FAILED_STEP_OUTPUT_BYTES), Vec::new());
        while let Some(Down::Output(_, bytes)) = output.recv().await {
            last.push(&bytes);
            unsent.extend(bytes);
            let rest = unsent.split_off(text::whole_characters(&unsent));
            self.tell_output(&std::mem::replace(&mut unsent, rest)).await;
        }
        self.tell_output(&unsent).await;
        Ok((started.process.wait().await, last.copy(last.tail_start()..last.end())))
    }

    async fn tell_output(&self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.tell(Event::BuildOutput { name: self.name.to_owned(), text: String::from_utf8_lossy(bytes).into() })
                .await;
        }
    }

    /// A client with no progress has seen neither the output nor the hints.
    fn failure(&self, outcome: &Outcome, last_output: &[u8]) -> Error {
        let message = match (outcome.signal, outcome.exit_code.unwrap_or_default()) {
            (Some(signal), _) => format!("the command was killed by signal {signal}"),
            (None, 0) => "the command wrote more than its limit on disk".to_owned(),
            (None, code) => format!("the command exited with {code}"),
        };
        let hints = outcome.denials.iter().map(|denial| format!("denied {}: {}", denial.target, denial.hint));
        let output = Some(last_output.trim_ascii()).filter(|output| !output.is_empty());
        let output = output.map(|output| format!("its output ends with `{}`", String::from_utf8_lossy(output)));
        let unseen = hints.chain(outcome.warnings.clone()).chain(output).filter(|_| self.notify.is_none());
        unseen.fold(Error::new(ErrorKind::StepFailed, message), Error::advise)
    }
}

fn offline(spec: &Spec) -> Spec {
    let network = Network { mode: Some(NetworkMode::None), ..Network::default() };
    Spec { network, secrets: Default::default(), secret_values: Default::default(), ..spec.clone() }
}

/// All of `/run` but what the daemon has put there.
fn own_files_in_run() -> Selection {
    let names =
        [SHARED_DIR, SSH_AGENT, SCRATCH_DIR].into_iter().filter_map(|path| Path::new(path).file_name()?.to_str());
    Selection { exclude: names.map(str::to_owned).collect(), ..Selection::of(Source::Path(String::new())) }
}
