//! One run of a sandbox: launching it from a spec, and what is known about it from then on.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use sandbox_core::plan::{Failure, Handle, Identity, Launched, Privilege, SHARED_SOURCE};
use sandboxd_init::messages::Role;
use sandboxd_ipc::AsyncChannel;
use sandboxd_policy::{CallerEnv, GrantedFile, GuardCheck, Mapping, Policy, View};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::sandboxes::Enforced;
use sandboxd_protocol::spec::{Need, NetworkMode};
use sandboxd_protocol::{Error, Result, text};

use super::Sandbox;
use super::counters::{Counters, Counts};
use super::init::{Init, Reaper};
use super::network::Network;
use super::worktrees::{Placeholders, Target};
use crate::launchers::{Answered, FIRST_REAPER, Intent};
use crate::{Worker, limits, lookers, patience};

pub struct Instance {
    pub init: Init,
    pub view: Arc<View>,
    /// What commands start with.
    pub env: BTreeMap<String, String>,
    pub caller_env: CallerEnv,
    pub enforced: Enforced,
    /// The layers that are weaker than usual.
    pub warnings: Vec<String>,
    /// What the sandbox sees, read-only, at [`sandbox_core::plan::SHARED_DIR`].
    pub shared_dir: Arc<OwnedFd>,
    pub network: Network,
    pub counters: Counters,
    /// The daemon's, for messages.
    pub state_dir: PathBuf,
    watch: Mutex<GuardCheck>,
    /// Those that have not been reported as replaced.
    granted: Mutex<Vec<GrantedFile>>,
    /// [`Handle::Root`].
    root: Arc<OwnedFd>,
    placeholders: Placeholders,
    news: Mutex<Vec<String>>,
}

impl Instance {
    /// `policy` is what the sandbox's spec gives if root's grants can be mapped. `layers` holds a copy's changes.
    pub async fn launch(
        worker: &Arc<Worker>,
        sandbox: &Sandbox,
        policy: Policy,
        layers: Option<OwnedFd>,
    ) -> Result<Self> {
        let start = async |policy| {
            let late = |_| Error::busy("the sandbox did not start in time; a granted filesystem may be hung");
            let start = Self::start(worker, sandbox, policy, layers.as_ref());
            tokio::time::timeout(limits::START_DEADLINE, start).await.map_err(late)?
        };
        let need = policy.profile.get(|file| file.layers.id_mapping);
        let cause = match start(policy).await {
            Err(Failure::Unmappable(cause)) => cause,
            other => return other.map_err(into_error),
        };
        if need != Some(Need::Optional) {
            return Err(Error::unsupported(format!(
                "root's files cannot be ID-mapped here ({cause}), and this profile lets no command run as uid 0; \
                run as a user who can write to the workspace, with `--user UID`"
            )));
        }
        let policy = super::blueprint::decide_again(worker, sandbox, Mapping::Impossible).await?;
        let mut instance = start(policy).await.map_err(into_error)?;
        instance.warnings.push(format!(
            "commands run as uid 0 without capabilities, as root's files cannot be ID-mapped here ({cause}); \
            `--user UID` runs them as another user"
        ));
        Ok(instance)
    }

    async fn start(
        worker: &Arc<Worker>,
        sandbox: &Sandbox,
        policy: Policy,
        layers: Option<&OwnedFd>,
    ) -> Result<Self, Failure> {
        let rules = (super::network::rules(&policy)?, policy.network_rules.learn == Some(true));
        let Policy { view, plan, mut sources, fingerprint, env, caller_env, guards: watch, granted, .. } = policy;
        let step = "launch the sandbox";
        sources.extend(layers.map(OwnedFd::try_clone).transpose().step(step)?);
        let (identity, mode, copy_on_write) = (plan.identity, plan.network, plan.has_copy());
        let Answered { launch, channel, answer: (answer, fds), reaper } =
            worker.launchers.launch(Intent { plan, fingerprint }, sources).await?;
        let Launched { uid, landlock, limits, tmp, handles } = answer?;
        if fds.len() != handles.len() {
            return Err(Error::io(step, rustix::io::Errno::MFILE).into());
        }
        let mut handles: Vec<(Handle, OwnedFd)> = handles.into_iter().zip(fds).collect();
        let mut take = |wanted| handles.extract_if(.., |(handle, _)| *handle == wanted).next().map(|(_, fd)| fd);

        let optional =
            [("network", mode != NetworkMode::Host), ("user", worker.settings.privilege == Privilege::Rootless)];
        let namespaces = ["mount", "pid", "ipc", "uts", "cgroup"].map(|name| (name, true)).into_iter().chain(optional);
        // A launcher answers only once these three are on and have been read back.
        let (seccomp, no_new_privs, capabilities_dropped) = (true, true, true);
        let enforced = Enforced {
            namespaces: namespaces.filter(|(_, is_used)| *is_used).map(|(name, _)| name.to_owned()).collect(),
            seccomp,
            no_new_privs,
            capabilities_dropped,
            landlock,
            uid,
            id_mapping: identity == Identity::Reserved,
            network: mode,
            copy_on_write,
            memory: limits.memory,
            cpus: limits.cpus,
            pids: limits.pids,
            tmp,
        };
        let init = Init::new(launch, channel.into_next().step(step)?);
        if let Some(channel) = reaper {
            init.keep_idle(Reaper {
                key: FIRST_REAPER,
                role: Role::Reaper,
                channel: AsyncChannel::new(channel).step(step)?,
            });
        }
        let network = Network::start(worker, &sandbox.id, rules, &init, &mut take, &caller_env).await?;
        let root = take(Handle::Root).ok_or(rustix::io::Errno::BADF).step(step)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self {
            init,
            network,
            view: Arc::new(view),
            env,
            caller_env,
            enforced,
            warnings: Vec::new(),
            shared_dir: Arc::new(rustix::fs::openat(&root, SHARED_SOURCE, flags, Mode::empty()).step(step)?),
            watch: Mutex::new(watch),
            counters: Counters::new(take),
            state_dir: worker.settings.state_dir.clone(),
            granted: Mutex::new(granted),
            root: Arc::new(root),
            placeholders: Placeholders::new(&worker.inotify),
            news: Mutex::default(),
        })
    }

    /// Does what a running sandbox needs done in the background. Never returns.
    pub(super) async fn maintain(&self) {
        let target = Target { view: &self.view, init: &self.init, root: &self.root, warn: &|news| self.warn(news) };
        self.placeholders.maintain(target).await;
    }

    /// Catches up with the host before a command or a file call. It fails if the workspace is no longer at its path.
    pub async fn catch_up(&self) -> Result<()> {
        let in_doubt: Vec<_> = self.granted.lock().iter().filter(|file| !file.is_surely_in_place()).cloned().collect();
        if !in_doubt.is_empty() {
            let look =
                lookers::GRANTS.run(move || Vec::from_iter(in_doubt.into_iter().filter(GrantedFile::is_replaced)));
            let replaced = patience::within(limits::LOOK_DEADLINE, look).await.transpose()?.unwrap_or_default();
            if replaced.iter().any(|file| file.path == self.view.workspace) {
                return Err(Error::conflict(format!(
                    "the workspace {} was moved, removed or replaced on the host, and this sandbox still has the old \
                    directory; put that back, or create another sandbox",
                    self.view.workspace.display()
                )));
            }
            for file in self.granted.lock().extract_if(.., |file| replaced.contains(file)) {
                self.warn(format!(
                    "{} was moved, removed or replaced on the host, and this sandbox still has the old one; \
                    create another sandbox",
                    file.path.display()
                ));
            }
        }
        tokio::select! {
            biased;
            () = self.placeholders.current() => {}
            () = self.init.died() => {}
        }
        Ok(())
    }

    fn warn(&self, warning: String) {
        let mut news = self.news.lock();
        if news.len() < limits::DENIALS && !news.contains(&warning) {
            news.push(warning);
        }
    }

    /// The warnings that have come up in the background, and that nobody has been given yet.
    pub fn take_news(&self) -> Vec<String> {
        std::mem::take(&mut self.news.lock())
    }

    /// Which guards have stopped guarding since the last check.
    pub fn check_guards(&self) -> Vec<String> {
        let warnings = [self.watch.lock().check(), self.take_news()].concat();
        warnings.iter().for_each(|warning| tracing::warn!("{}", text::escape(warning)));
        warnings
    }

    pub fn counts(&self) -> Counts {
        self.counters.read(self.network.refusals())
    }
}

fn into_error(failure: Failure) -> Error {
    let (Failure::Unmappable(error) | Failure::Other(error)) = failure;
    error
}
