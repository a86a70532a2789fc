//! The worker's side of a terminal helper: calling it, and doing for it what only a command's reaper can.

use std::collections::HashMap;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sandbox_core::control::{ChildId, HelperKind};
use sandboxd_ipc::{Incoming, Json, Link};
use sandboxd_protocol::{Result, Signal};
use sandboxd_terminal::messages::{FromHelper, Request, TerminalId, ToHelper};

use super::job::Job;
use crate::helper::Helper;
use crate::supervisor::Supervisor;

/// How soon to ask again, when a reaper has not answered.
const RETRY: Duration = Duration::from_millis(10);

/// Each of its terminals holds it. When the last lets go, the process is killed.
pub struct TerminalHelper {
    helper: Helper<ToHelper, FromHelper>,
    listeners: Mutex<HashMap<TerminalId, Arc<Listener>>>,
}

/// What serves the helper's requests about one terminal.
pub struct Listener {
    pub job: Job,
    /// Gets the label of a case tagged `needs_user`, and the text that it matched.
    pub on_needs_user: Box<dyn Fn(Option<String>, String) + Send + Sync>,
    /// Hears that a command begins, with its index if it is a step of a batch.
    pub on_command: Box<dyn Fn(Option<usize>) + Send + Sync>,
}

impl TerminalHelper {
    /// With no sandbox, it is good only for a terminal that has ended.
    pub async fn start(supervisor: &Supervisor, sandbox: Option<(ChildId, BorrowedFd<'_>)>) -> Result<Arc<Self>> {
        let (sandbox, shared_dir) = sandbox.unzip();
        let helper = Helper::start(supervisor, HelperKind::Terminal, sandbox, shared_dir).await?;
        let helper = Arc::new(Self { helper, listeners: Mutex::default() });
        tokio::spawn(serve(helper.link.clone(), Arc::downgrade(&helper)));
        Ok(helper)
    }

    pub fn listen(&self, id: TerminalId, listener: Arc<Listener>) {
        self.listeners.lock().insert(id, listener);
    }

    /// Has the helper hang a terminal up, if it still has it.
    pub fn forget(&self, id: TerminalId) {
        self.listeners.lock().remove(&id);
        self.link.notify(ToHelper::Discard(id));
    }
}

impl Deref for TerminalHelper {
    type Target = Helper<ToHelper, FromHelper>;

    fn deref(&self) -> &Self::Target {
        &self.helper
    }
}

/// Each request is a task, so a slow probe does not hold up a signal.
async fn serve(link: Arc<Link<ToHelper, FromHelper>>, helper: Weak<TerminalHelper>) {
    while let Some(incoming) = link.receive().await {
        let Incoming::Message((id, request), _) = incoming else { continue };
        let Some(listener) = helper.upgrade().and_then(|helper| helper.listeners.lock().get(&id).cloned()) else {
            continue;
        };
        let job = listener.job.clone();
        match request {
            Request::Signal(Json(signal), reply) => link.serve(reply, signal_foreground(job, signal)),
            Request::Probe(reply) => link.serve(reply, async move { job.probe_input().await }),
            Request::ProbeNeed(reply) => link.serve(reply, async move { job.probe_need().await }),
            Request::ProbeLeader(reply) => link.serve(reply, async move { job.probe_leader().await }),
            Request::StopsByDefault(reply) => link.serve(reply, async move { job.stops_by_default().await }),
            Request::KillTree(reply) => link.serve(reply, async move { job.kill_all().await }),
            Request::LineTyped => (listener.on_command)(None),
            Request::StepBegins(index, reply) => {
                (listener.on_command)(Some(index));
                link.reply(reply, ());
            }
            Request::NeedsUser { label, prompt } => (listener.on_needs_user)(label, prompt),
        }
    }
    // One that has broken a rule may still be running.
    helper.upgrade().iter().for_each(|helper| helper.kill());
}

/// Returns once the signal has been sent, which a reaper shows by answering a later request.
async fn signal_foreground(job: Job, signal: Signal) {
    job.signal_foreground(signal).await;
    let answered = async {
        while job.probe_input().await.is_none() {
            tokio::time::sleep(RETRY).await;
        }
    };
    tokio::select! {
        () = answered => {}
        _ = job.wait() => {}
    }
}
