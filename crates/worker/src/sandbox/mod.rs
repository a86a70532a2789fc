//! A sandbox's life in the worker: running, ended, or stopped and kept for its unapplied changes.

mod blueprint;
mod copy;
mod counters;
mod init;
mod instance;
mod job;
mod network;
mod stored;
mod table;
mod worktrees;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use sandboxd_egress::Port;
use sandboxd_policy::{Mapping, Policy};
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::sandboxes::CreatedSandbox;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result};
use tokio::sync::watch;

pub use self::blueprint::Blueprint;
pub use self::copy::{Copies, Copy};
pub use self::counters::Counts;
pub use self::instance::Instance;
pub use self::job::{Job, UnlistedJob};
pub use self::network::rules as network_rules;
pub use self::stored::restore;
pub use self::table::Sandboxes;
use super::Worker;

/// The length of a sandbox's id, in hexadecimal digits.
pub const ID_DIGITS: usize = 12;

/// How long a sandbox that had ended runs on, after it was started again for a command.
const REVIVED_IDLE: Duration = Duration::from_secs(600);

pub struct Sandbox {
    pub id: String,
    pub name: Option<String>,
    pub created_at: SystemTime,
    /// As the sandbox sees it.
    pub workspace: String,
    pub profile: String,
    pub approval: sandboxd_approval::Policy,
    /// The changes of a copy-on-write workspace.
    pub copy: Option<Arc<Copy>>,
    /// Why its stored rules cannot be read. It then never starts.
    pub problem: Option<String>,
    spec: Arc<Spec>,
    idle_timeout: Option<Duration>,
    life: Life,
}

#[derive(Default)]
struct Life {
    /// Its namespaces and processes, while it runs.
    instance: Mutex<Option<Arc<Instance>>>,
    /// Held while a copy is being mounted, unmounted or changed.
    transition: tokio::sync::Mutex<()>,
    /// How many commands and calls are using it.
    users: watch::Sender<usize>,
    /// What was published when it was last stopped, if it is to start again at once.
    ports: Mutex<Option<Vec<String>>>,
    /// Once set, only unapplied changes keep it.
    has_ended: AtomicBool,
}

/// Ends its sandbox when dropped.
pub struct Lease {
    pub sandbox: Arc<Sandbox>,
    worker: Option<Arc<Worker>>,
}

/// A running sandbox, which does not count as idle and is not restarted while this exists.
pub struct InUse {
    pub instance: Arc<Instance>,
    user: User,
}

struct User(Arc<Sandbox>);

/// What is left of a sandbox that has ended.
#[derive(Default)]
pub struct Ended {
    pub warnings: Vec<String>,
    pub is_kept: bool,
}

impl Sandbox {
    /// Starts it again first, if it is stopped.
    pub async fn enter(self: &Arc<Self>, worker: &Arc<Worker>) -> Result<InUse> {
        self.life.users.send_modify(|count| *count += 1);
        let user = User(self.clone());
        let instance = match self.running() {
            Some(instance) => instance,
            None => {
                let _transition = self.life.transition.lock().await;
                self.restart(worker).await?
            }
        };
        instance.catch_up().await?;
        Ok(InUse { instance, user })
    }

    pub fn running(&self) -> Option<Arc<Instance>> {
        self.life.instance.lock().clone()
    }

    pub fn has_ended(&self) -> bool {
        self.life.has_ended.load(Ordering::Relaxed)
    }

    pub fn describe(&self, instance: &Instance) -> CreatedSandbox {
        CreatedSandbox {
            sandbox_id: self.id.clone(),
            workspace: self.workspace.clone(),
            enforced: instance.enforced.clone(),
            ports: instance.network.ports(),
            warnings: instance.warnings.clone(),
        }
    }

    /// The uid that root chose for its commands.
    pub fn user(&self) -> Option<u32> {
        self.spec.user
    }

    /// What remembered answers belong to. Private workspaces all have one path, and are not one workspace.
    pub fn rule_scope(&self) -> String {
        if self.spec.workspace.is_some() { self.workspace.clone() } else { format!("sandbox:{}", self.id) }
    }

    /// Kills everything in it, and forgets it unless it has unapplied changes.
    ///
    /// Only for a copy does this wait for the processes to be gone.
    pub async fn end(&self, worker: &Worker) -> Ended {
        self.life.has_ended.store(true, Ordering::Relaxed);
        let Some(copy) = &self.copy else { return self.end_plain(worker) };
        let _transition = self.life.transition.lock().await;
        let warnings = self.unmount().await;
        let is_kept = worker.sandboxes.holds(self) && copy.check().await;
        if !is_kept {
            // What cannot be removed now holds no changes, and the next worker tries again.
            let _ = self.remove(worker, warnings.clone()).await;
        }
        Ended { warnings, is_kept }
    }

    /// As `end`, and returns when all is gone. Unless `discard` is set, unapplied changes are a conflict.
    pub async fn destroy(self: &Arc<Self>, worker: &Worker, discard: bool) -> Result<Vec<String>> {
        let refusal = || {
            let name = self.label();
            Error::conflict(format!(
                "the sandbox {name} has unapplied changes; take them with `sbx apply {name}`, or drop them with `sbx rm --discard {name}`"
            ))
        };
        match &self.copy {
            Some(_) if discard => {
                self.life.has_ended.store(true, Ordering::Relaxed);
                let _transition = self.life.transition.lock().await;
                let warnings = self.unmount().await;
                self.remove(worker, warnings.clone()).await.map(|()| warnings)
            }
            Some(copy) if copy.check().await => Err(refusal()),
            _ => {
                let instance = self.running();
                let ended = self.end(worker).await;
                if let Some(instance) = instance {
                    instance.init.launch.end().await;
                }
                if ended.is_kept { Err(refusal()) } else { Ok(ended.warnings) }
            }
        }
    }

    /// Runs `change` on a copy whose overlay is unmounted, and then starts the sandbox again if it should run.
    pub async fn while_unmounted<T>(
        self: &Arc<Self>,
        worker: &Arc<Worker>,
        change: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let _transition = self.life.transition.lock().await;
        if *self.life.users.borrow() > 0 {
            return Err(Error::busy(format!(
                "commands are running in {0}; wait for them, or see `sbx ps {0}`",
                self.label()
            )));
        }
        *self.life.ports.lock() = self.running().filter(|_| !self.has_ended()).map(|instance| instance.network.ports());
        self.unmount().await;
        let result = change.await;
        let has_changes = match &self.copy {
            Some(copy) => copy.check().await,
            None => false,
        };
        // If either fails, the change itself is done, and the next use of the sandbox says what is wrong.
        if !self.has_ended() {
            let _ = self.restart(worker).await;
        } else if !has_changes {
            let _ = self.remove(worker, Vec::new()).await;
        }
        result
    }

    fn end_plain(&self, worker: &Worker) -> Ended {
        self.life.has_ended.store(true, Ordering::Relaxed);
        let warnings = self.stop().map(|instance| instance.check_guards()).unwrap_or_default();
        self.forget(worker, warnings.clone());
        Ended { warnings, is_kept: false }
    }

    fn stop(&self) -> Option<Arc<Instance>> {
        let instance = self.life.instance.lock().take()?;
        instance.init.launch.kill();
        instance.network.unpublish_all();
        let ending = instance.clone();
        tokio::spawn(async move {
            ending.init.launch.end().await;
            ending.network.drain().await;
        });
        Some(instance)
    }

    async fn unmount(&self) -> Vec<String> {
        let Some(instance) = self.stop() else { return Vec::new() };
        instance.init.launch.end().await;
        instance.check_guards()
    }

    async fn remove(&self, worker: &Worker, warnings: Vec<String>) -> Result<()> {
        let was_known = self.forget(worker, warnings);
        match &self.copy {
            Some(copy) if was_known => copy.remove().await,
            _ => Ok(()),
        }
    }

    fn forget(&self, worker: &Worker, warnings: Vec<String>) -> bool {
        let was_known = worker.sandboxes.holds(self);
        if was_known {
            worker.sandboxes.remove(self);
            worker.gate.forget_sandbox(&self.id);
            worker.publish(|| Event::SandboxEnded { sandbox_id: self.id.clone(), warnings });
        }
        was_known
    }

    /// The caller holds `transition`.
    async fn restart(self: &Arc<Self>, worker: &Arc<Worker>) -> Result<Arc<Instance>> {
        if let Some(instance) = self.running() {
            return Ok(instance);
        }
        if self.copy.is_none() || !worker.sandboxes.holds(self) {
            return Err(self.has_ended_error());
        }
        if let Some(problem) = &self.problem {
            return Err(Error::unsupported(format!(
                "the sandbox {0} cannot start: {problem}; `sbx diff {0}`, `sbx apply {0}` and `sbx discard {0}` still work",
                self.label()
            )));
        }
        self.start(worker, blueprint::decide_again(worker, self, Mapping::Try).await?).await
    }

    async fn start(self: &Arc<Self>, worker: &Arc<Worker>, policy: Policy) -> Result<Arc<Instance>> {
        let written = self.life.ports.lock().take().unwrap_or_else(|| policy.network_rules.publish.clone());
        let ports = written.iter().map(|port| Port::parse_and_bind(port)).collect::<Result<Vec<_>>>()?;
        let layers = match &self.copy {
            Some(copy) => Some(copy.layers().await?),
            None => None,
        };
        let instance = Arc::new(Instance::launch(worker, self, policy, layers).await?);
        ports.into_iter().try_for_each(|port| instance.network.engine.publish(port).map(drop))?;
        *self.life.instance.lock() = Some(instance.clone());
        tokio::spawn(oversee(worker.clone(), self.clone(), instance.clone()));
        Ok(instance)
    }

    fn has_ended_error(&self) -> Error {
        Error::not_found(format!("the sandbox {} has ended; create another", self.label()))
    }

    fn label(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.id)
    }
}

/// Ends a sandbox whose init has died, or that has been idle for too long.
async fn oversee(worker: Arc<Worker>, sandbox: Arc<Sandbox>, instance: Arc<Instance>) {
    let idle = async {
        let timeout = sandbox.idle_timeout.or(sandbox.has_ended().then_some(REVIVED_IDLE));
        let Some(timeout) = timeout else { return std::future::pending().await };
        let mut users = sandbox.life.users.subscribe();
        while users.wait_for(|count| *count == 0).await.is_ok()
            && tokio::time::timeout(timeout, users.changed()).await.is_ok()
        {}
    };
    tokio::select! {
        () = instance.init.died() => {}
        () = idle => {}
        () = instance.maintain() => {}
    }
    if sandbox.running().is_some_and(|current| Arc::ptr_eq(&current, &instance)) {
        sandbox.end(&worker).await;
    }
}

impl InUse {
    /// A call that fails because its sandbox is ending says that, and not what became of a process or a channel.
    pub fn blame_end(&self, error: Error) -> Error {
        if self.instance.init.is_ending() { self.user.0.has_ended_error() } else { error }
    }
}

impl Lease {
    /// Lets the sandbox last.
    pub fn release(mut self) {
        self.worker = None;
    }

    pub async fn end(mut self) -> Ended {
        match self.worker.take() {
            Some(worker) => self.sandbox.end(&worker).await,
            None => Ended::default(),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (Some(worker), sandbox) = (self.worker.take(), self.sandbox.clone()) else { return };
        if sandbox.copy.is_some() {
            tokio::spawn(async move { sandbox.end(&worker).await });
        } else {
            sandbox.end_plain(&worker);
        }
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.0.life.users.send_modify(|count| *count -= 1);
    }
}
