//! What every task of the proxy needs, and the lifetime of those tasks.

use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_protocol::Result;
use sandboxd_protocol::processes::Denial;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use crate::certificates::Certificates;
use crate::limits::{MAX_CONNECTIONS, MAX_LISTENERS};
use crate::messages::{Settings, WorkerLink};
use crate::quota::{Quota, Slot};
use crate::refusal::denial;
use crate::report::Reporter;
use crate::rules::Rules;
use crate::secrets::Secrets;
use crate::tls::Trust;
use crate::upstream::Upstreams;

pub struct Shared {
    pub worker: Arc<WorkerLink>,
    rules: Mutex<Arc<Rules>>,
    pub upstreams: Upstreams,
    pub secrets: Secrets,
    /// There are some if there are secrets.
    pub certificates: Option<Certificates>,
    pub trust: Trust,
    pub reporter: Reporter,
    pub listeners: Quota,
    connections: Quota,
    /// Each task has a receiver.
    is_stopping: watch::Sender<bool>,
}

impl Shared {
    /// `descriptor_share` is from [`crate::limits::descriptor_share`].
    pub fn new(worker: Arc<WorkerLink>, settings: Settings, descriptor_share: usize) -> Result<Self> {
        let Settings { rules, upstreams, secrets, authority, .. } = settings;
        let (secrets, certificates) = (Secrets::new(secrets.0)?, authority.map(Certificates::new));
        let (rules, trust) = (Mutex::new(Arc::new(rules)), Trust::default());
        let [listeners, connections] =
            [MAX_LISTENERS, MAX_CONNECTIONS].map(|most| Quota::new(most.min(descriptor_share)));
        let (reporter, is_stopping) = (Reporter::new(worker.clone()), watch::Sender::new(false));
        Ok(Self {
            worker,
            rules,
            upstreams,
            secrets,
            certificates,
            trust,
            reporter,
            listeners,
            connections,
            is_stopping,
        })
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.lock().clone()
    }

    pub fn set_rules(&self, rules: Rules) {
        *self.rules.lock() = Arc::new(rules);
    }

    /// Runs a task until it ends, or until [`Self::end_tasks`].
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        let bounded = self.until_stopped(task);
        tokio::spawn(async { _ = bounded.await }).abort_handle()
    }

    /// `None` if [`Self::end_tasks`] comes first.
    pub fn until_stopped<F: Future>(&self, work: F) -> impl Future<Output = Option<F::Output>> + use<F> {
        let mut is_stopping = self.is_stopping.subscribe();
        async move {
            tokio::select! {
                biased;
                _ = is_stopping.wait_for(|is_stopping| *is_stopping) => None,
                done = work => Some(done),
            }
        }
    }

    /// Returns once every task has been dropped.
    pub async fn end_tasks(&self) {
        self.is_stopping.send_replace(true);
        self.is_stopping.closed().await;
    }

    /// Room for one more connection, to or from `target`.
    pub fn admit(&self, target: impl std::fmt::Display) -> Result<Slot, Denial> {
        let full = |most| {
            denial(target, format!("the sandbox has {most} connections open, which is the limit; close some first"))
        };
        self.connections.take().map_err(full)
    }
}
