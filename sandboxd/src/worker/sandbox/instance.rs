//! One run of a sandbox: launching it from a spec, and what is known about it from then on.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use sandbox_core::init::messages::Role;
use sandbox_core::launcher::Privilege;
use sandbox_core::plan::{Failure, Handle, Identity, Launched};
use sandbox_core::policy::{Mapping, Policy, Surroundings, View, Watch};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::sandboxes::Enforced;
use sandboxd_protocol::spec::{Need, NetworkMode};
use sandboxd_protocol::{Error, Result, text};

use super::Sandbox;
use super::init::{Init, Keeper};
use super::network::Network;
use crate::bounds;
use crate::worker::Worker;
use crate::worker::channel::AsyncChannel;
use crate::worker::launchers::{Answered, FIRST_KEEPER, Intent};

pub struct Instance {
    pub init: Init,
    pub view: View,
    /// What commands start with.
    pub env: BTreeMap<String, String>,
    pub surroundings: Surroundings,
    pub enforced: Enforced,
    /// The layers that are weaker than usual.
    pub warnings: Vec<String>,
    /// What the sandbox sees, read-only, at [`sandbox_core::plan::SHARED_DIR`].
    pub shared_dir: Arc<OwnedFd>,
    pub network: Network,
    watch: Mutex<Watch>,
    memory_events: Option<File>,
    pids_events: Option<File>,
}

/// How often the sandbox's limits have struck.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub killed_for_memory: u64,
    pub refused_forks: u64,
    pub refused_connections: u64,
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
            tokio::time::timeout(bounds::START_DEADLINE, start).await.map_err(late)?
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
        // The first time, this reads every system directory, which on a cold disk can outlast the deadline.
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
        let rules = (super::network::rules(&policy)?, policy.profile.own.network.learn == Some(true));
        let Policy { view, plan, mut sources, footing, env, surroundings, watch, .. } = policy;
        let step = "launch the sandbox";
        sources.extend(layers.map(OwnedFd::try_clone).transpose().step(step)?);
        let (identity, mode, copy_on_write) = (plan.identity, plan.network, plan.has_copy());
        let Answered { launch, channel, answer: (answer, fds), keeper } =
            worker.launchers.launch(Intent { plan, footing }, sources).await?;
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
        if let Some(channel) = keeper {
            init.keep_idle(Keeper {
                key: FIRST_KEEPER,
                role: Role::Keeper,
                channel: AsyncChannel::new(channel).step(step)?,
            });
        }
        let network = Network::start(worker, &sandbox.id, rules, &init, &mut take, &surroundings).await?;
        Ok(Self {
            init,
            network,
            view,
            env,
            surroundings,
            enforced,
            warnings: Vec::new(),
            shared_dir: Arc::new(take(Handle::SharedDir).ok_or(rustix::io::Errno::BADF).step(step)?),
            watch: Mutex::new(watch),
            memory_events: take(Handle::MemoryEvents).map(File::from),
            pids_events: take(Handle::PidsEvents).map(File::from),
        })
    }

    /// Which guards have stopped guarding since the last check.
    pub fn check_guards(&self) -> Vec<String> {
        let warnings = self.watch.lock().check();
        warnings.iter().for_each(|warning| tracing::warn!("{}", text::escape(warning)));
        warnings
    }

    pub fn counts(&self) -> Counts {
        let count = |file: &Option<File>, key: &str| {
            let mut text = [0; 256];
            let length = file.as_ref()?.read_at(&mut text, 0).ok()?;
            str::from_utf8(&text[..length]).ok()?.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
        };
        Counts {
            killed_for_memory: count(&self.memory_events, "oom_kill ").unwrap_or(0),
            refused_forks: count(&self.pids_events, "max ").unwrap_or(0),
            refused_connections: self.network.refusals(),
        }
    }
}

fn into_error(failure: Failure) -> Error {
    let (Failure::Unmappable(error) | Failure::Other(error)) = failure;
    error
}
