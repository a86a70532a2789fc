//! Starts, stops and removes a worker's sandboxes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandbox_core::plan::Failure;
use sandboxd_approval::Gate;
use sandboxd_egress::Port;
use sandboxd_policy::{Context, Mapping, Policy};
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::spec::Need;
use sandboxd_protocol::{Error, Result};
use sandboxd_snapshots::Content;

use super::entry::{InUse, Sandbox, User};
use super::lineage::{Lineage, Phase};
use super::overlay::Overlays;
use super::state::State;
use super::system::Systems;
use super::table::Table;
use super::{disk_meter, prepared, restoring};
use crate::events::Events;
use crate::images::Puller;
use crate::instance::{Instance, Launcher, Renewal, Start};
use crate::snapshots;
use crate::supervisor::Supervisor;

/// How long a sandbox that had ended runs on, after it was started again for a command.
const REVIVED_IDLE: Duration = Duration::from_secs(600);

pub struct Sandboxes {
    pub table: Table,
    pub overlays: Arc<Overlays>,
    pub systems: Systems,
    pub context: Arc<Context>,
    pub launcher: Launcher,
    pub puller: Puller,
    pub supervisor: Arc<Supervisor>,
    gate: Arc<Gate>,
    events: Events,
    /// Held from loading stored sandboxes until they are in the table.
    pub(super) reloading: tokio::sync::Mutex<()>,
}

/// Ends its sandbox when dropped.
pub struct Lease {
    pub sandbox: Arc<Sandbox>,
    sandboxes: Option<Arc<Sandboxes>>,
    pub(super) renewal: Renewal,
}

/// How long a new sandbox is meant to last.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// As long as its lease.
    Lease,
    /// Its lease will be released. If it has a system of its own, it outlasts the daemon.
    Lasting,
}

/// What is left of a sandbox that has ended.
#[derive(Default)]
pub struct Ended {
    pub warnings: Vec<String>,
    pub is_kept: bool,
}

impl Sandboxes {
    pub fn new(
        context: Arc<Context>,
        launcher: Launcher,
        puller: Puller,
        (overlays, systems): (Overlays, Systems),
        gate: Arc<Gate>,
        events: Events,
    ) -> Arc<Self> {
        let (overlays, (table, reloading)) = (Arc::new(overlays), Default::default());
        let supervisor = launcher.supervisor().clone();
        Arc::new(Self { table, overlays, systems, context, launcher, puller, supervisor, gate, events, reloading })
    }

    /// Readies a sandbox for a command or a call. It is started first if it does not run.
    pub async fn enter(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<InUse> {
        let user = User::new(sandbox);
        let is_saving = matches!(sandbox.lineage.lock().phase, Phase::Saving);
        let instance = match sandbox.running().filter(|_| !is_saving) {
            Some(instance) => instance,
            None => {
                let _transition = sandbox.transition.lock().await;
                self.restart(sandbox).await?
            }
        };
        sandbox.is_paused.store(false, Ordering::Relaxed);
        sandbox.lineage.lock().is_as_last = false;
        instance.catch_up().await?;
        if let Some(system) = sandbox.system() {
            system.check_packages().await.into_iter().for_each(|warning| instance.warnings.add(warning));
        }
        Ok(InUse { instance, user })
    }

    /// Ends a sandbox's processes and keeps its files. Returns the last warnings.
    pub async fn stop(&self, sandbox: &Sandbox) -> Vec<String> {
        let _transition = sandbox.transition.lock().await;
        match sandbox.running() {
            // Its private directories are in memory, and would end with its init.
            Some(instance) if sandbox.system().is_none() => {
                instance.init.end_all().await;
                sandbox.is_paused.store(true, Ordering::Relaxed);
                instance.check_for_warnings().await
            }
            _ => {
                sandbox.lineage.lock().is_as_last = false;
                stop(sandbox).await
            }
        }
    }

    /// Ends a sandbox, and returns when all of it is gone. Unless `discard` is set, unapplied changes are a conflict.
    pub async fn destroy(self: &Arc<Self>, sandbox: &Arc<Sandbox>, discard: bool) -> Result<Vec<String>> {
        let refusal = || {
            let name = sandbox.record.label();
            Error::conflict(format!(
                "the sandbox {name} has unapplied changes; take them with `sbx apply {name}`, or drop them with `sbx rm --discard {name}`"
            ))
        };
        match &sandbox.overlay {
            Some(_) if discard => {
                self.mark_ended(sandbox);
                let _transition = sandbox.transition.lock().await;
                let mut warnings = stop(sandbox).await;
                warnings.extend(remove_system(sandbox).await);
                self.remove_stored(sandbox, warnings.clone()).await.map(|()| warnings)
            }
            Some(_) if sandbox.has_changes_to_keep().await => Err(refusal()),
            _ => {
                let instance = sandbox.running();
                let ended = self.end(sandbox).await;
                if let Some(instance) = instance {
                    instance.init.process.gone().await;
                }
                if ended.is_kept { Err(refusal()) } else { Ok(ended.warnings) }
            }
        }
    }

    /// Runs `change` with the sandbox's overlay unmounted, and then starts the sandbox again unless it has ended.
    pub async fn while_stopped<T>(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        change: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let _transition = sandbox.transition.lock().await;
        if *sandbox.users.borrow() > 0 {
            let name = sandbox.record.label();
            return Err(Error::busy(format!("commands are running in {name}; wait for them, or see `sbx ps {name}`")));
        }
        stop(sandbox).await;
        restoring::finish(sandbox).await?;
        sandbox.lineage.lock().is_as_last = false;
        let result = change.await;
        self.sweep_after(sandbox);
        let has_changes = match &sandbox.overlay {
            Some(overlay) => overlay.check().await,
            None => false,
        };
        // If either fails, the change itself is done, and the next use of the sandbox says what is wrong.
        if !sandbox.has_ended() {
            let _ = self.restart(sandbox).await;
        } else if !has_changes {
            let _ = self.remove_stored(sandbox, Vec::new()).await;
        }
        result
    }

    /// Kills all that runs in a sandbox, and removes it unless it has unapplied changes.
    ///
    /// A sandbox with no overlay is out of the table when this returns.
    /// The rest is done by a task, which the result waits for.
    fn end(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> impl Future<Output = Ended> + use<> {
        self.mark_ended(sandbox);
        sandbox.secrets.lock().0.clear();
        let removed = sandbox.overlay.is_none().then(|| self.remove(sandbox)).flatten();
        let (sandboxes, sandbox) = (self.clone(), sandbox.clone());
        let task = tokio::spawn(async move {
            if sandbox.overlay.is_none() {
                let Some(was) = removed else { return Ended::default() };
                // Whoever hears of the end can count on the ports being free.
                if let Some(instance) = was.instance().filter(|instance| !instance.network.ports().is_empty()) {
                    instance.init.process.gone().await;
                }
                let mut warnings = match was.instance() {
                    Some(instance) => {
                        instance.init.process.end().await;
                        instance.release().await
                    }
                    None => Vec::new(),
                };
                // A start that is under way makes the system first.
                let _transition = sandbox.transition.lock().await;
                warnings.extend(remove_system(&sandbox).await);
                sandboxes.announce_end(&sandbox, warnings.clone());
                return Ended { warnings, is_kept: false };
            }
            let _transition = sandbox.transition.lock().await;
            let mut warnings = stop(&sandbox).await;
            warnings.extend(remove_system(&sandbox).await);
            // Changes that are half restored are kept, for the next use to finish.
            let is_whole = restoring::finish(&sandbox).await.is_ok();
            let is_kept = !sandbox.is_removed() && (!is_whole || sandbox.has_changes_to_keep().await);
            sandbox.lineage.lock().is_as_last = false;
            if !is_kept {
                // What cannot be removed now holds no changes, and the next worker tries again.
                let _ = sandboxes.remove_stored(&sandbox, warnings.clone()).await;
            }
            Ended { warnings, is_kept }
        });
        async { task.await.unwrap_or_default() }
    }

    fn mark_ended(&self, sandbox: &Sandbox) {
        sandbox.state.lock().end();
        if sandbox.temporary_snapshots.close() {
            // A copy that is kept for review would hold on to the last one.
            sandbox.lineage.lock().last = None;
            snapshots::sweep_soon(&self.supervisor);
        }
    }

    /// Takes it out of the table, and kills what runs in it. Returns its last state, unless it had been removed.
    fn remove(&self, sandbox: &Sandbox) -> Option<State<Arc<Instance>>> {
        let was = Some(sandbox.state.lock().remove()).filter(|was| !matches!(was, State::Removed))?;
        was.instance().into_iter().for_each(|instance| instance.stop());
        self.table.remove(sandbox);
        self.gate.forget_sandbox(&sandbox.record.id);
        Some(was)
    }

    /// As `remove`, with its files. The caller holds `transition`.
    async fn remove_stored(&self, sandbox: &Sandbox, warnings: Vec<String>) -> Result<()> {
        let (Some(_), Some(overlay)) = (self.remove(sandbox), &sandbox.overlay) else { return Ok(()) };
        self.announce_end(sandbox, warnings);
        let removed = overlay.remove().await;
        self.sweep_after(sandbox);
        removed
    }

    /// For a sandbox that may have let go of saved layers.
    fn sweep_after(&self, sandbox: &Sandbox) {
        if sandbox.overlay.is_some()
            || sandbox.record.spec.system != Default::default()
            || sandbox.lineage.lock().last.is_some()
        {
            snapshots::sweep_soon(&self.supervisor);
        }
    }

    fn announce_end(&self, sandbox: &Sandbox, warnings: Vec<String>) {
        self.sweep_after(sandbox);
        *sandbox.lineage.lock() = Lineage::default();
        self.events.publish(|| Event::SandboxEnded { sandbox_id: sandbox.record.id.clone(), warnings });
    }

    /// The caller holds `transition`.
    pub(super) async fn restart(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<Arc<Instance>> {
        if let Some(instance) = sandbox.running() {
            return Ok(instance);
        }
        if (sandbox.overlay.is_none() && !sandbox.is_stopped() && sandbox.system().is_none()) || sandbox.is_removed() {
            return Err(sandbox.has_ended_error());
        }
        let policy = self.policy_to_restart(sandbox).await?;
        restoring::finish(sandbox).await?;
        self.start(sandbox, policy.into()).await
    }

    pub(super) async fn policy_to_restart(&self, sandbox: &Sandbox) -> Result<Policy> {
        sandbox.check_rules()?;
        let policy = prepared::resolve_again(&self.context, sandbox, Mapping::Try).await?;
        policy.secrets.require(Some(&sandbox.record.id)).map(|()| policy)
    }

    /// The caller holds `transition`.
    pub(super) async fn start(self: &Arc<Self>, sandbox: &Arc<Sandbox>, start: Start) -> Result<Arc<Instance>> {
        let policy = &start.policy;
        *sandbox.secrets.lock() = policy.secrets.values.clone();
        let to_restore = sandbox.state.lock().ports_to_restore();
        let (mut ports, mut lost) = (Vec::new(), Vec::new());
        for port in to_restore.as_ref().unwrap_or(&policy.network_rules.publish) {
            match self.launcher.bind_port(|| Port::parse_and_bind(port)).await {
                // A port that was taken meanwhile must not keep the sandbox stopped.
                Err(error) if to_restore.is_some() => lost.push(error),
                bound => ports.push(bound?),
            }
        }
        let left_out = policy.left_out.clone();
        let due = sandbox.lineage.lock().due.clone();
        let saved = due.as_ref().map(|due| &due.held().record.content);
        let instance = Arc::new(self.launch(sandbox, start, saved).await?);
        if let Some(private) = saved.and_then(|saved| saved.private.as_ref())
            && let Err(error) = instance.load_private_files(private).await
        {
            shut_down(&instance).await;
            return Err(error);
        }
        sandbox.lineage.lock().due = None;
        left_out.into_iter().for_each(|warning| instance.warnings.add(warning));
        for error in lost {
            instance.warnings.add(format!("a published port was lost while the sandbox was stopped: {error}"));
        }
        for port in ports {
            instance.network.publish(port).await?;
        }
        if !sandbox.state.lock().started(instance.clone()) {
            instance.stop();
            return Err(Error::not_found("the sandbox was destroyed as it started"));
        }
        tokio::spawn(self.clone().watch_over(sandbox.clone(), instance.clone()));
        Ok(instance)
    }

    /// `start` is what the sandbox's spec gives if root's grants can be ID-mapped. A new system starts as that of `saved`.
    async fn launch(&self, sandbox: &Sandbox, mut start: Start, saved: Option<&Content>) -> Result<Instance> {
        let (layers, base) = match &sandbox.overlay {
            Some(overlay) => overlay.layers().await.map(|(layers, base)| (Some(layers), base))?,
            None => (None, Vec::new()),
        };
        let stack = |policy: &mut Policy| {
            if !base.is_empty() {
                Arc::make_mut(&mut policy.plan).saved.copy.clone_from(&base);
            }
        };
        stack(&mut start.policy);
        if let Some(chosen) = start.policy.system.clone().filter(|_| sandbox.system().is_none()) {
            let saved = saved.and_then(|saved| saved.system.as_ref());
            *sandbox.system.lock() = Some(self.systems.create(&chosen, start.take_system_dir(), saved).await?);
        }
        let system = sandbox.system();
        system.iter().try_for_each(|system| system.adapt(&mut start.policy))?;
        let stored = (layers.as_ref(), system.as_ref().map(|system| &*system.dir));
        let (rule_scope, need) = (sandbox.record.rule_scope(), start.policy.profile.get(|file| file.layers.id_mapping));
        let names = (sandbox.record.id.as_str(), rule_scope.as_str());
        let cause = match self.launcher.launch(names, start, stored).await {
            Ok(instance) => return Ok(instance),
            Err(Failure::Other(error)) => return Err(error),
            Err(Failure::Unmappable(cause)) => cause,
        };
        if need != Some(Need::Optional) {
            return Err(Error::unsupported(format!(
                "root's files cannot be ID-mapped here ({cause}), and this profile lets no command run as uid 0; \
                run as a user who can write to the workspace, with `--user UID`"
            )));
        }
        let mut policy = prepared::resolve_again(&self.context, sandbox, Mapping::Impossible).await?;
        stack(&mut policy);
        let launched = self.launcher.launch(names, policy.into(), stored).await;
        let mut instance = launched.map_err(|(Failure::Unmappable(error) | Failure::Other(error))| error)?;
        instance.launch_warnings.push(format!(
            "commands run as uid 0 without capabilities, as root's files cannot be ID-mapped here ({cause}); \
            `--user UID` runs them as another user"
        ));
        Ok(instance)
    }

    /// Ends a sandbox whose init has died, or that has been idle for too long.
    async fn watch_over(self: Arc<Self>, sandbox: Arc<Sandbox>, instance: Arc<Instance>) {
        let has_died = tokio::select! {
            () = instance.init.died() => true,
            () = idle(&sandbox) => false,
            _ = async { tokio::join!(instance.maintain(), disk_meter::maintain(&sandbox, &instance)) } => false,
        };
        let is_current = || sandbox.running().is_some_and(|current| Arc::ptr_eq(&current, &instance));
        // That is also how the daemon stops, and a stored system outlasts it.
        if has_died && sandbox.system().is_some_and(|system| system.is_lasting()) {
            let transition = sandbox.transition.lock().await;
            if is_current() {
                stop(&sandbox).await;
            }
            drop((transition, instance));
            self.expire_while_stopped(sandbox).await;
        } else if is_current() {
            self.end(&sandbox).await;
        }
    }

    /// Ends a stopped sandbox at its idle timeout. Once it runs again, [`Self::watch_over`] does that.
    pub(super) async fn expire_while_stopped(self: Arc<Self>, sandbox: Arc<Sandbox>) {
        let mut users = sandbox.users.subscribe();
        while let Some(timeout) = sandbox.record.idle_timeout.filter(|_| sandbox.is_stopped()) {
            if tokio::time::timeout(timeout, users.changed()).await.is_err() && *users.borrow() == 0 {
                self.end(&sandbox).await;
            }
        }
    }
}

/// Returns when nothing has used the sandbox for its idle timeout.
async fn idle(sandbox: &Sandbox) {
    let timeout = sandbox.record.idle_timeout.or(sandbox.has_ended().then_some(REVIVED_IDLE));
    let Some(timeout) = timeout else { return std::future::pending().await };
    let mut users = sandbox.users.subscribe();
    while users.wait_for(|count| *count == 0).await.is_ok()
        && tokio::time::timeout(timeout, users.changed()).await.is_ok()
    {}
}

/// Deletes the system of a sandbox that has ended and stopped. Returns a warning if a stored one could not be.
async fn remove_system(sandbox: &Sandbox) -> Option<String> {
    // Any other is deleted in the background as it is dropped.
    let system = sandbox.system.lock().take().filter(|system| system.is_lasting())?;
    system.dir.remove().await.err().map(|error| format!("{error}; `sbx prune` tries again"))
}

/// Returns the last warnings, when nothing is left that uses its overlay or its ports. The caller holds `transition`.
pub(super) async fn stop(sandbox: &Sandbox) -> Vec<String> {
    let Some(instance) = sandbox.state.lock().stop(|instance| instance.network.ports()) else { return Vec::new() };
    shut_down(&instance).await
}

async fn shut_down(instance: &Instance) -> Vec<String> {
    instance.stop();
    instance.init.process.gone().await;
    instance.release().await
}

impl Lease {
    pub(super) fn new(sandboxes: &Arc<Sandboxes>, sandbox: &Arc<Sandbox>, renewal: Renewal) -> Self {
        Self { sandbox: sandbox.clone(), sandboxes: Some(sandboxes.clone()), renewal }
    }

    /// Lets the sandbox last.
    pub fn release(mut self) {
        self.sandbox.lineage.lock().borrowed.iter_mut().for_each(|borrowed| borrowed.is_passing = false);
        self.sandboxes = None;
    }

    pub async fn end(mut self) -> Ended {
        match self.sandboxes.take() {
            Some(sandboxes) => sandboxes.end(&self.sandbox).await,
            None => Ended::default(),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(sandboxes) = self.sandboxes.take() {
            drop(sandboxes.end(&self.sandbox));
        }
    }
}
