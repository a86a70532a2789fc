//! One sandbox: its record, its state, and who is using it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use sandboxd_policy::{STATE, SecretValues};
use sandboxd_protocol::sandboxes::CreatedSandbox;
use sandboxd_protocol::secrets::SecretValue;
use sandboxd_protocol::{Error, Result, text};
use sandboxd_snapshots::store::Store;
use tokio::sync::watch;

use super::lineage::{Borrowed, Lineage, Phase};
use super::overlay::Overlay;
use super::record::Record;
use super::state::State;
use super::system::System;
use super::temporary::TemporarySnapshots;
use crate::instance::Instance;

pub struct Sandbox {
    pub record: Record,
    /// The changes of a copy-on-write workspace.
    pub overlay: Option<Arc<Overlay>>,
    /// Its own system, until it ends. A copy that is revived gets a new one.
    pub(super) system: Mutex<Option<Arc<System>>>,
    /// It was told to stop, and has only its init, which holds its private directories.
    pub(super) is_paused: AtomicBool,
    /// Those that it starts with. They are forgotten when it ends.
    pub secrets: Mutex<SecretValues>,
    pub(super) state: Mutex<State<Arc<Instance>>>,
    /// Held while it is being launched, or its overlay is being unmounted or changed.
    pub(super) transition: tokio::sync::Mutex<()>,
    pub(super) lineage: Mutex<Lineage>,
    pub temporary_snapshots: TemporarySnapshots,
    /// How many commands and calls are using it.
    pub(super) users: watch::Sender<usize>,
}

/// A running sandbox, which does not count as idle and is not restarted while this exists.
pub struct InUse {
    pub instance: Arc<Instance>,
    pub(super) user: User,
}

/// One of [`Sandbox::users`].
pub(super) struct User(Arc<Sandbox>);

impl Sandbox {
    pub(super) fn new(
        record: Record,
        overlay: Option<Arc<Overlay>>,
        system: Option<Arc<System>>,
        state: State<Arc<Instance>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            record,
            overlay,
            system: Mutex::new(system),
            is_paused: false.into(),
            secrets: Mutex::default(),
            state: Mutex::new(state),
            transition: Default::default(),
            lineage: Mutex::default(),
            temporary_snapshots: TemporarySnapshots::new(),
            users: Default::default(),
        })
    }

    pub fn running(&self) -> Option<Arc<Instance>> {
        self.state.lock().instance().cloned()
    }

    pub(super) fn system(&self) -> Option<Arc<System>> {
        self.system.lock().clone()
    }

    /// Whether it ends with one step of a build.
    pub fn is_for_a_build(&self) -> bool {
        self.system().is_some_and(|system| system.is_for_a_build())
    }

    /// Whether it lasts with no process, until the next command.
    pub fn is_stopped(&self) -> bool {
        let is_restarting = matches!(self.lineage.lock().phase, Phase::Restarting(_));
        let has_files = self.system().is_some() || self.lineage.lock().due.is_some();
        let is_unmounted = matches!(*self.state.lock(), State::Stopped { .. }) && has_files && !is_restarting;
        is_unmounted || self.is_paused.load(Ordering::Relaxed)
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().has_ended()
    }

    pub(super) fn is_removed(&self) -> bool {
        matches!(*self.state.lock(), State::Removed)
    }

    /// Takes all of `values`, or none.
    pub fn provide_secrets(&self, values: BTreeMap<String, SecretValue>) -> Result<()> {
        if self.running().is_some() {
            return Err(Error::conflict("this sandbox is running, and keeps the secrets that it started with"));
        }
        let mut provided = self.secrets.lock().clone();
        for (name, value) in values {
            let unknown = || Error::invalid(format!("this sandbox has no secret `{}`", text::shorten(&name, 64)));
            let secret = self.record.spec.secrets.get(&name).ok_or_else(unknown)?;
            SecretValues::checked(&name, secret, &value.0)?;
            provided.0.insert(name, value);
        }
        *self.secrets.lock() = provided;
        Ok(())
    }

    pub fn describe(&self, instance: &Instance) -> CreatedSandbox {
        CreatedSandbox {
            sandbox_id: self.record.id.clone(),
            workspace: self.record.shown_workspace().to_owned(),
            enforced: instance.enforced_now(),
            ports: instance.network.ports(),
            warnings: instance.launch_warnings.clone(),
        }
    }

    /// As [`Self::describe`], if to its user it is running.
    pub fn description(&self) -> Option<CreatedSandbox> {
        self.running().map(|instance| self.describe(&instance)).or_else(|| match &self.lineage.lock().phase {
            Phase::Restarting(description) => Some((**description).clone()),
            Phase::Usual | Phase::Saving => None,
        })
    }

    /// Fails if its stored rules cannot be read.
    pub(super) fn check_rules(&self) -> Result<()> {
        let Some(problem) = &self.record.problem else { return Ok(()) };
        let name = self.record.label();
        let review = format!("`sbx diff {name}`, `sbx apply {name}` and `sbx discard {name}` still work");
        let error = Error::unsupported(format!("the sandbox {name} cannot start: {problem}"));
        Err(self.overlay.as_ref().map(|_| review).into_iter().fold(error, Error::advise))
    }

    /// Whether ending it would lose changes to its copy. Those that it was made with are not lost while their snapshot
    /// has them, nor if it was made to pass.
    pub(super) async fn has_changes_to_keep(&self) -> bool {
        let Some(overlay) = &self.overlay else { return false };
        let spare = self.lineage.lock().borrowed.as_ref().and_then(|Borrowed { layers, snapshot, is_passing }| {
            let is_elsewhere = *is_passing || snapshot.as_ref().is_some_and(|name| Store::has(Path::new(STATE), name));
            is_elsewhere.then(|| layers.clone())
        });
        if let Some(spare) = spare
            && overlay.with(move |layer, _| Ok(layer.is_upper_empty()? && layer.base()? == spare)).await == Ok(true)
        {
            return false;
        }
        overlay.check().await
    }

    pub(super) fn has_ended_error(&self) -> Error {
        Error::not_found(format!("the sandbox {} has ended; create another", self.record.label()))
    }
}

impl InUse {
    /// A call that fails because its sandbox is ending says that, and not what became of a process or a channel.
    pub fn blame_end(&self, error: Error) -> Error {
        if self.instance.init.is_ending() { self.user.0.has_ended_error() } else { error }
    }
}

impl User {
    pub fn new(sandbox: &Arc<Sandbox>) -> Self {
        sandbox.users.send_modify(|count| *count += 1);
        Self(sandbox.clone())
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.0.users.send_modify(|count| *count -= 1);
    }
}
