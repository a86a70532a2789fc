//! A terminal as the worker has it: a handle on one in its sandbox's helper, and what is left of it once it has ended.
//!
//! The worker passes calls and raw bytes on, and parses no output. For a call that needs more than the raw bytes of an
//! ended terminal, it starts a helper, which ends with that call.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandbox_core::control::HelperKind;
use sandboxd_ipc::{CallId, ReplyTo};
use sandboxd_output::HeadTail;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::processes::{Output, ReadProcessOutput};
use sandboxd_protocol::terminals::{Closed, ShellClose};
use sandboxd_protocol::{Error, Pid, Result, text, values};
use sandboxd_terminal::limits::{SAVED_BYTES, TRANSCRIPT_BYTES};
use sandboxd_terminal::messages::{AttachmentId, Control, Finished, OWNER, Saved, TerminalMethod, ToHelper};
use sandboxd_terminal::{Size, bytes_for_screen, raw_output};
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use tokio::sync::{RwLock, Semaphore};

use super::terminal_denials::TerminalDenials;
use crate::budget::Reservation;
use crate::events::Events;
use crate::helper::helper_died;
use crate::instance::{Job, Listener, TerminalHelper};
use crate::supervisor::Supervisor;
use crate::{blocking, deadline, limits};

/// One permit for each helper that serves an ended terminal.
static RESTORED: Semaphore = Semaphore::const_new(limits::RESTORED_TERMINALS);

/// The most that an unread position takes in [`Saved::state`].
const POSITION_BYTES: usize = 16;

pub struct Terminal {
    pub(super) pid: Pid,
    pub denials: Arc<TerminalDenials>,
    listener: Arc<Listener>,
    supervisor: Arc<Supervisor>,
    /// Each call holds this for reading, so that the terminal leaves its helper only between calls.
    pub(super) place: RwLock<Place>,
    pub(super) known: Arc<Mutex<Known>>,
    /// Held during a call on an ended terminal, which replaces [`Known::saved`].
    restoring: tokio::sync::Mutex<()>,
}

pub(super) enum Place {
    Live(InHelper),
    /// With the last of its raw output.
    Ended(HeadTail),
    /// Its helper has died.
    Lost,
}

/// Dropping it hangs the terminal up.
pub(super) struct InHelper(pub Arc<TerminalHelper>, pub Pid);

/// What the worker knows without asking, so that no list waits for a helper.
pub(super) struct Known {
    pub summary: Summary,
    /// How many of those attached can type.
    pub typists: usize,
    pub last_attachment: AttachmentId,
    /// Its screen's part of the sandbox's budget.
    screen: Reservation,
    /// [`Saved::state`], from its end until it is closed.
    saved: Option<ByteBuf>,
    /// What is kept of its raw output, once it has ended.
    output_bytes: usize,
}

/// What `list_shells` shows of a terminal.
#[derive(Debug, Clone, Copy)]
pub struct Summary {
    pub size: Size,
    pub exit_code: Option<i32>,
    pub attached: usize,
    pub needs_user: bool,
    pub closed: bool,
}

/// A result that has not reached the client. If this is dropped, the output in it becomes unread again.
pub struct Undelivered {
    helper: Weak<TerminalHelper>,
    call: Option<CallId>,
}

pub fn session_id(pid: Pid) -> String {
    format!("t{pid}")
}

/// Makes `screen` large enough for a terminal of this size.
pub(super) fn reserve_screen(screen: &mut Reservation, size: Size) -> Result<()> {
    if screen.resize(bytes_for_screen(size)) {
        return Ok(());
    }
    let budget = values::Size::Bytes(screen.total() as u64);
    Err(Error::limit(format!(
        "a screen of {} rows and {} cols does not fit in the {budget} that this sandbox's screens share; \
        use a smaller one, close a terminal, or raise `--memory`",
        size.rows(),
        size.cols()
    )))
}

impl Terminal {
    /// For one that `helper` is about to be sent.
    pub(super) fn new(
        (pid, sandbox_id): (Pid, String),
        (size, screen): (Size, Reservation),
        job: Job,
        helper: Arc<TerminalHelper>,
        supervisor: Arc<Supervisor>,
        events: Events,
        denials: Arc<TerminalDenials>,
    ) -> Arc<Self> {
        let summary = Summary { size, exit_code: None, attached: 0, needs_user: false, closed: false };
        let known = Known { summary, typists: 0, last_attachment: OWNER, screen, saved: None, output_bytes: 0 };
        let known = Arc::new(Mutex::new(known));
        let shared = known.clone();
        let on_needs_user = Box::new(move |label: Option<String>, prompt: String| {
            shared.lock().summary.needs_user = true;
            let bounded = |words: String| text::shorten(&words, limits::HELPER_TEXT_CHARACTERS).into_owned();
            let (label, prompt) = (label.map(bounded), bounded(prompt));
            events.publish(|| Event::NeedsUser {
                sandbox_id: sandbox_id.clone(),
                session_id: session_id(pid),
                label,
                prompt,
            });
        });
        let counted = denials.clone();
        let on_command = Box::new(move |step| counted.begin(step));
        let listener = Arc::new(Listener { job, on_needs_user, on_command });
        helper.listen(pid, listener.clone());
        let place = RwLock::new(Place::Live(InHelper(helper, pid)));
        Arc::new(Self { pid, denials, listener, supervisor, place, known, restoring: Default::default() })
    }

    pub fn summary(&self) -> Summary {
        self.known.lock().summary
    }

    /// What the worker holds of it.
    pub fn bytes_held(&self) -> usize {
        let known = self.known.lock();
        known.output_bytes + known.saved.as_ref().map_or(0, |saved| saved.len())
    }

    /// Has a helper serve one of the protocol's methods. Approval is the caller's business.
    pub async fn call<M: TerminalMethod>(&self, params: M) -> Result<M::Output> {
        Ok(self.ask(|reply| ToHelper::Method(self.pid, params.into_call(reply))).await??.0)
    }

    /// As [`Self::call`], for a caller that has more to wait for before the result reaches the client.
    pub async fn call_provisionally<M: TerminalMethod>(&self, params: M) -> Result<(M::Output, Undelivered)> {
        let mut undelivered = Undelivered { helper: self.live_helper().await, call: None };
        let mut call = None;
        let message = |reply: ReplyTo<_>| {
            call = Some(reply.id());
            ToHelper::Method(self.pid, params.into_call(reply))
        };
        let output = self.ask(message).await??.0;
        undelivered.call = call;
        Ok((output, undelivered))
    }

    pub async fn read_output(&self, params: ReadProcessOutput) -> Result<Output> {
        match &*self.place.read().await {
            Place::Live(InHelper(helper, pid)) => {
                Ok(helper.call(|reply| ToHelper::Method(*pid, params.into_call(reply))).await??.0)
            }
            Place::Ended(raw) => raw_output::read(raw, raw.end(), true, &params),
            Place::Lost => Err(helper_died(HelperKind::Terminal)),
        }
    }

    /// Where the shell was at its last prompt. This waits for its first.
    pub async fn directory(&self) -> Option<String> {
        self.ask(|reply| ToHelper::Control(self.pid, Control::Directory(reply))).await.ok()?
    }

    /// Looks for new denials of the latest command, which may still be running.
    pub async fn examine_latest(&self) {
        if self.summary().exit_code.is_some() {
            deadline::within(limits::HELPER_DEADLINE, self.denials.completed()).await;
        } else if !self.denials.is_examined() {
            let ended = self.ask(|reply| ToHelper::Control(self.pid, Control::EndedCommand(reply))).await;
            self.denials.examine(None, ended.ok().flatten()).await;
        }
    }

    pub async fn resize(&self, size: Size) -> Result<()> {
        let before = self.set_size(size)?;
        let resized = self.ask(|reply| ToHelper::Control(self.pid, Control::Resize(size, reply))).await.flatten();
        resized.inspect_err(|_| drop(self.set_size(before)))
    }

    /// `shell_close`. It runs to its end even if the future is dropped.
    pub async fn close(self: &Arc<Self>) -> Result<Closed> {
        self.check_open()?;
        self.mark_closed();
        let terminal = self.clone();
        blocking::uncancelled(async move {
            if let Place::Live(InHelper(helper, pid)) = &*terminal.place.read().await {
                let close = ShellClose { session_id: String::new() };
                // The helper gives the program its chance to act on a hang-up. That it is gone does not rest on that.
                drop(in_time(helper, helper.call(|reply| ToHelper::Method(*pid, close.into_call(reply)))).await);
            }
            terminal.listener.job.kill_all().await;
            Ok(Closed { exit_code: terminal.summary().exit_code })
        })
        .await
    }

    /// For a terminal whose program has ended, this closes it, and lets what that left behind live on.
    pub fn mark_closed(&self) {
        let known = &mut *self.known.lock();
        (known.summary.closed, known.saved) = (true, None);
    }

    /// Notes that the program has ended, and returns once its output is in the transcript and the recording.
    pub(super) async fn finish(&self, exit_code: i32, last_bytes: usize) -> Result<Finished> {
        {
            // Its screen is about to be packed, and a caller who hears of its end may want the room at once.
            let known = &mut *self.known.lock();
            known.summary.exit_code = Some(exit_code);
            known.screen.resize(0);
        }
        let Place::Live(InHelper(helper, pid)) = &*self.place.read().await else {
            return Err(helper_died(HelperKind::Terminal));
        };
        in_time(helper, helper.call(|reply| ToHelper::Control(*pid, Control::Finish { exit_code, last_bytes, reply })))
            .await
    }

    /// Takes a terminal that has finished out of its helper, which ends if this was its last.
    pub(super) async fn leave_helper(&self) {
        let Some(helper) = self.live_helper().await.upgrade() else { return };
        let lock = in_time(&helper, async { Ok(self.place.write().await) }).await;
        // Killing the helper has ended the calls that held the lock.
        let mut place = if let Ok(place) = lock { place } else { self.place.write().await };
        let saved = in_time(&helper, helper.call(|reply| ToHelper::Save(self.pid, reply))).await.ok();
        let saved = saved.filter(|saved| saved.output.len() <= TRANSCRIPT_BYTES && saved.state.len() <= SAVED_BYTES);
        let known = &mut *self.known.lock();
        *place = saved.map_or(Place::Lost, |Saved { output, output_end, state }| {
            (known.output_bytes, known.saved) = (output.len(), Some(state).filter(|_| !known.summary.closed));
            HeadTail::from_tail(output.into_vec(), output_end).map_or(Place::Lost, Place::Ended)
        });
    }

    async fn ask<T: DeserializeOwned>(&self, message: impl FnOnce(ReplyTo<T>) -> ToHelper) -> Result<T> {
        let place = self.place.read().await;
        self.check_open()?;
        match &*place {
            Place::Live(InHelper(helper, _)) => helper.call(message).await,
            Place::Ended(raw) => self.ask_restored(raw, message).await,
            Place::Lost => Err(helper_died(HelperKind::Terminal)),
        }
    }

    /// Gives an ended terminal to a new helper for one call, and takes it back. If this is cancelled, nothing changes.
    pub(super) async fn ask_restored<T: DeserializeOwned>(
        &self,
        raw: &HeadTail,
        message: impl FnOnce(ReplyTo<T>) -> ToHelper,
    ) -> Result<T> {
        let (_turn, _permit) = (self.restoring.lock().await, RESTORED.acquire().await);
        let state = self.known.lock().saved.clone().ok_or_else(sandboxd_terminal::closed)?;
        let saved = Saved { output: raw.copy(0..raw.end()).into(), output_end: raw.end(), state };
        let helper = TerminalHelper::start(&self.supervisor, None).await?;
        helper.listen(self.pid, self.listener.clone());
        let exchange = async {
            helper.call(|reply| ToHelper::Restore(self.pid, saved, reply)).await??;
            Ok((helper.call(message).await?, helper.call(|reply| ToHelper::Save(self.pid, reply)).await?))
        };
        let (answer, Saved { state, .. }) = in_time(&helper, exchange).await?;
        helper.end().await;
        // Only the unread position can have changed, and the registry has counted the old size.
        if let Some(saved) =
            self.known.lock().saved.as_mut().filter(|saved| state.len() <= saved.len() + POSITION_BYTES)
        {
            *saved = state;
        }
        Ok(answer)
    }

    async fn live_helper(&self) -> Weak<TerminalHelper> {
        if let Place::Live(InHelper(helper, _)) = &*self.place.read().await {
            Arc::downgrade(helper)
        } else {
            Weak::new()
        }
    }

    /// Returns the size that it had.
    fn set_size(&self, size: Size) -> Result<Size> {
        let known = &mut *self.known.lock();
        if known.summary.exit_code.is_none() {
            reserve_screen(&mut known.screen, size)?;
        }
        Ok(std::mem::replace(&mut known.summary.size, size))
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if self.summary().closed { Err(sandboxd_terminal::closed()) } else { Ok(()) }
    }
}

impl Undelivered {
    pub fn delivered(mut self) {
        self.call = None;
    }
}

impl Drop for Undelivered {
    fn drop(&mut self) {
        if let Some((helper, call)) = self.helper.upgrade().zip(self.call) {
            helper.link.notify(ToHelper::TakeBack(call));
        }
    }
}

/// Kills a helper that does not get `work` done, so that it cannot hold back a terminal's end.
async fn in_time<T>(helper: &TerminalHelper, work: impl Future<Output = Result<T>>) -> Result<T> {
    deadline::within(limits::HELPER_DEADLINE, work).await.unwrap_or_else(|| {
        helper.kill();
        Err(helper_died(HelperKind::Terminal))
    })
}

impl Drop for InHelper {
    fn drop(&mut self) {
        self.0.forget(self.1);
    }
}
