//! Launches a sandbox from its policy, and holds what is known about it while it runs.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use sandbox_core::control::Settings;
use sandbox_core::plan::{Failure, Handle, Privilege, SHARED_SOURCE};
use sandboxd_approval::Gate;
use sandboxd_egress::Port;
use sandboxd_init::messages::Role;
use sandboxd_ipc::AsyncChannel;
use sandboxd_policy::{CallerEnv, Policy, StrayFiles, View};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::sandboxes::Enforced;
use sandboxd_protocol::{Error, Result, text};

use super::counters::{Counters, Counts};
use super::current_paths::CurrentPaths;
use super::enforced::enforced;
use super::handles::{Handles, Mounts};
use super::init::{Init, Reaper};
use super::inotify::Inotify;
use super::launchers::{Answered, FIRST_REAPER, Intent, Launchers};
use super::network::{self, Network};
use super::network_log::NetworkLog;
use super::path_checks::PathChecks;
use super::proxy::Backend;
use super::repository::{self, Repository};
use super::signing::Signing;
use super::stored::Stored;
use super::terminal_helper::TerminalHelper;
use super::warnings::Warnings;
use super::worktrees::{Placeholders, Target};
use crate::budget::Budget;
use crate::events::Events;
use crate::supervisor::Supervisor;
use crate::{blocking, deadline, limits};

const STEP: &str = "launch the sandbox";

/// Makes instances, and holds what they all share.
pub struct Launcher {
    supervisor: Arc<Supervisor>,
    launchers: Arc<Launchers>,
    inotify: Arc<Inotify>,
    gate: Arc<Gate>,
    events: Events,
    privilege: Privilege,
    state_dir: PathBuf,
}

pub struct Instance {
    pub init: Arc<Init>,
    pub network: Arc<Network>,
    pub(super) paths: CurrentPaths,
    /// What commands start with.
    pub env: BTreeMap<String, String>,
    pub caller_env: CallerEnv,
    pub enforced: Enforced,
    /// Says which layers are weaker than usual, and which of the caller's files were passed over.
    pub launch_warnings: Vec<String>,
    /// What the sandbox sees, read-only, at [`sandbox_core::plan::SHARED_DIR`].
    pub shared_dir: Arc<OwnedFd>,
    pub counters: Counters,
    /// For what is kept of the output of commands on pipes.
    pub output_budget: Arc<Budget>,
    pub screen_budget: Arc<Budget>,
    pub supervisor: Arc<Supervisor>,
    /// The daemon's, for messages.
    pub state_dir: PathBuf,
    terminal_helper: tokio::sync::Mutex<Weak<TerminalHelper>>,
    pub(super) path_checks: PathChecks,
    /// [`Handle::Root`].
    pub(super) root: Arc<OwnedFd>,
    pub(super) placeholders: Placeholders,
    pub(super) handles: Handles,
    pub(super) stored: Stored,
    pub strays: Mutex<StrayFiles>,
    repository: Option<Repository>,
    signing: Signing,
    last_warnings: tokio::sync::OnceCell<Vec<String>>,
    pub warnings: Arc<Warnings>,
}

impl Launcher {
    pub fn new(settings: &Settings, supervisor: Arc<Supervisor>, gate: Arc<Gate>, events: Events) -> Self {
        let (launchers, privilege, state_dir) =
            (Launchers::new(supervisor.clone()), settings.privilege, settings.state_dir.clone());
        Self { supervisor, launchers, inotify: Arc::default(), gate, events, privilege, state_dir }
    }

    /// Has a launcher do all that does not depend on the plan, for a sandbox with its own network that is to come soon.
    pub fn prepare(&self) {
        self.launchers.order_ahead(None);
    }

    /// Binds a port on the host. One that is in use may be that of a sandbox which is just ending.
    pub async fn bind_port(&self, bind: impl Fn() -> Result<Port>) -> Result<Port> {
        if let Some(port) = Some(bind()).filter(|port| !port.as_ref().is_err_and(|error| error.is_errno("EADDRINUSE")))
        {
            return port;
        }
        deadline::within(limits::ANSWER_DEADLINE, self.supervisor.killed_are_gone()).await;
        bind()
    }

    /// `names` are the sandbox's id, and what its remembered answers belong to. `layers` holds a copy's changes.
    pub async fn launch(
        &self,
        names: (&str, &str),
        policy: Policy,
        layers: Option<&OwnedFd>,
    ) -> Result<Instance, Failure> {
        let late = |_| Error::busy("the sandbox did not start in time; a granted filesystem may be hung");
        tokio::time::timeout(limits::START_DEADLINE, self.start(names, policy, layers)).await.map_err(late)?
    }

    async fn start(
        &self,
        (sandbox_id, rule_scope): (&str, &str),
        mut policy: Policy,
        layers: Option<&OwnedFd>,
    ) -> Result<Instance, Failure> {
        let rules = (policy.network_rules.clone(), network::rules(&policy)?);
        let log = NetworkLog::new(sandbox_id.to_owned(), self.gate.clone(), self.events.clone());
        let backend = Backend::new(log, &mut policy, rule_scope)?;
        let authority = backend.authority.as_ref().map(|authority| authority.certificate.clone());
        let paths = CurrentPaths::new(&policy);
        let stored = Stored::open(&mut policy).await?;
        let signing = Signing::new(policy.commit_log, policy.view.workspace.clone(), layers).await;
        let Policy { view, plan, mut sources, fingerprint, env, caller_env, mut guards, granted, .. } = policy;
        sources.extend(layers.map(OwnedFd::try_clone).transpose().step(STEP)?);
        let intent = Arc::new(Intent { plan, fingerprint });
        let Answered { process, channel, answer: (answer, fds), reaper } =
            self.launchers.launch(&intent, sources).await?;
        let launched = answer?;
        if fds.len() != launched.handles.len() {
            return Err(Error::io(STEP, rustix::io::Errno::MFILE).into());
        }
        if let Some(home) = policy.named_home {
            guards.extend(blocking::run(move || Ok(home.guards())).await?);
        }
        let secrets = policy.secrets.values.0.into_keys().collect();
        let enforced = Enforced { secrets, ..enforced(&intent.plan, &launched, self.privilege) };
        let mut handles: Vec<(Handle, OwnedFd)> = launched.handles.into_iter().zip(fds).collect();
        let mut take = |wanted| handles.extract_if(.., |(handle, _)| *handle == wanted).next().map(|(_, fd)| fd);

        let init = Init::new(process, AsyncChannel::new(channel.into_socket().into()).step(STEP)?);
        if let Some(channel) = reaper {
            init.keep_idle(Reaper {
                key: FIRST_REAPER,
                role: Role::Reaper,
                channel: AsyncChannel::new(channel).step(STEP)?,
            });
        }
        let (supervisor, warnings) = (self.supervisor.clone(), Arc::<Warnings>::default());
        let network = Network::start(rules, supervisor.clone(), init.clone(), backend, warnings.clone()).await?;
        let root = take(Handle::Root).ok_or(rustix::io::Errno::BADF).step(STEP)?;
        let scratch = take(Handle::Scratch).ok_or(rustix::io::Errno::BADF).step(STEP)?;
        let namespace = take(Handle::MountNamespace);
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let shared_dir = Arc::new(rustix::fs::openat(&root, SHARED_SOURCE, flags, Mode::empty()).step(STEP)?);
        if let Some((store, authority)) = policy.trust_store.zip(authority) {
            store.install(&authority, shared_dir.as_fd()).step("install the sandbox's certificate authority")?;
        }
        Ok(Instance {
            init,
            network,
            path_checks: PathChecks::new(view.workspace.clone(), granted, guards),
            paths,
            env,
            caller_env,
            output_budget: Budget::new(enforced.memory, limits::OUTPUT_SHARE, limits::SANDBOX_OUTPUT_BYTES),
            screen_budget: Budget::new(enforced.memory, limits::SCREEN_SHARE, limits::SANDBOX_SCREEN_BYTES),
            enforced,
            launch_warnings: policy.warnings,
            shared_dir,
            counters: Counters::new(take),
            supervisor,
            state_dir: self.state_dir.clone(),
            terminal_helper: Default::default(),
            root: Arc::new(root),
            placeholders: Placeholders::new(&self.inotify),
            handles: Handles::new(Mounts { scratch, namespace }),
            stored,
            strays: Mutex::new(policy.strays),
            repository: policy.repository.map(|watch| Repository::new(watch, &self.inotify)),
            signing,
            last_warnings: Default::default(),
            warnings,
        })
    }
}

impl Instance {
    /// What it sees of the host's files now.
    pub fn view(&self) -> Arc<View> {
        self.paths.view()
    }

    /// Does what a running sandbox needs done in the background. Never returns.
    pub async fn maintain(&self) {
        let target = Target {
            paths: &self.paths,
            init: &self.init,
            root: &self.root,
            warnings: &self.warnings,
            strays: &self.strays,
        };
        let repository = self.with_repository(Repository::maintain);
        tokio::join!(self.placeholders.maintain(target), self.network.maintain(), repository);
    }

    /// Kills its commands. Its helpers end once they have delivered what those last wrote.
    pub fn stop(&self) {
        self.init.process.kill();
        let (init, network) = (self.init.clone(), self.network.clone());
        tokio::spawn(async move {
            init.process.end().await;
            network.shut_down().await;
        });
    }

    /// Catches up with the host before a command or a file call. It fails if the workspace is no longer at its path.
    pub async fn catch_up(&self) -> Result<()> {
        self.path_checks.check_grants(&self.warnings).await?;
        tokio::select! {
            biased;
            () = self.placeholders.current() => {}
            () = self.init.died() => {}
        }
        self.with_repository(Repository::catch_up).await;
        Ok(())
    }

    /// The helper that holds its terminals, or a new one if it has none.
    pub async fn terminal_helper(&self) -> Result<Arc<TerminalHelper>> {
        let mut known = self.terminal_helper.lock().await;
        if let Some(helper) = known.upgrade().filter(|helper| !helper.has_died()) {
            return Ok(helper);
        }
        let helper =
            TerminalHelper::start(&self.supervisor, Some((self.init.process.id, self.shared_dir.as_fd()))).await?;
        *known = Arc::downgrade(&helper);
        Ok(helper)
    }

    /// The warnings that have come up in the background, and that nobody has been given yet.
    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take()
    }

    /// As [`Self::take_warnings`], after a check of the guarded paths, the repository and the files that will be lost.
    pub async fn check_for_warnings(&self) -> Vec<String> {
        let mut warnings = self.path_checks.check_guards().await;
        warnings.extend(self.with_repository(Repository::check).await);
        warnings.extend(self.take_warnings());
        warnings.iter().for_each(|warning| tracing::warn!("{}", text::escape(warning)));
        warnings.extend(self.signing.check().await);
        warnings.extend(self.handles.get().and_then(|it| self.strays.lock().check(it.scratch.as_fd())));
        warnings
    }

    /// The last warnings of a sandbox that is ending, once what lasts of it has been stored. Its command's result and
    /// its own end both ask for them, in either order.
    pub async fn close(&self) -> Vec<String> {
        let close = async || {
            let mut warnings = self.check_for_warnings().await;
            warnings.extend(self.stored.close(&self.init, &self.handles).await.err().map(|error| error.message));
            // A rootless sandbox's mount namespace keeps its overlay mounted, and an apply needs that to be gone.
            if let Some(released) = self.handles.release().filter(|_| self.enforced.copy_on_write) {
                let _ = released.await;
            }
            warnings
        };
        self.last_warnings.get_or_init(close).await.clone()
    }

    async fn with_repository<'a, F: Future<Output: Default>>(
        &'a self,
        work: impl FnOnce(&'a Repository, repository::Target<'a>) -> F,
    ) -> F::Output {
        let Self { paths, init, supervisor, handles, warnings, repository: Some(repository), .. } = self else {
            return Default::default();
        };
        work(repository, repository::Target { paths, init, supervisor, handles, warnings }).await
    }

    pub async fn counts(&self) -> Counts {
        self.network.flush_denials().await;
        self.counters.read(self.network.log().refusals())
    }
}
