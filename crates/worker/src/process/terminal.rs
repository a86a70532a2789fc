//! A terminal as the worker has it: a handle on one in its sandbox's helper, and what is left of it once it has ended.
//!
//! The worker passes calls and raw bytes on, and parses no output. For a call that needs more than the raw bytes of an
//! ended terminal, it starts a helper, which ends with that call.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandboxd_ipc::ReplyTo;
use sandboxd_output::HeadTail;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::processes::{Output, ReadProcessOutput};
use sandboxd_protocol::terminals::{Closed, ShellClose};
use sandboxd_protocol::{Error, Pid, Result, text, values};
use sandboxd_terminal::limits::{ATTACHMENTS, CHUNK_BYTES};
use sandboxd_terminal::messages::{
    AttachOptions, AttachmentCall, AttachmentId, Chunk, Control, Finished, OWNER, Saved, TerminalMethod, ToHelper,
};
use sandboxd_terminal::{Size, bytes_for_screen, raw_output};
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use tokio::sync::{RwLock, Semaphore};

use crate::budget::Reservation;
use crate::events::Events;
use crate::instance::{Job, Listener, TerminalHelper, helper_died};
use crate::supervisor::Supervisor;
use crate::{blocking, limits};

/// One permit for each helper that serves an ended terminal.
static RESTORED: Semaphore = Semaphore::const_new(limits::RESTORED_TERMINALS);

pub struct Terminal {
    pid: Pid,
    listener: Arc<Listener>,
    supervisor: Arc<Supervisor>,
    /// Each call holds this for reading, so that the terminal leaves its helper only between calls.
    place: RwLock<Place>,
    known: Arc<Mutex<Known>>,
    /// Held during a call on an ended terminal, which replaces [`Known::saved`].
    restoring: tokio::sync::Mutex<()>,
}

enum Place {
    Live(InHelper),
    /// With the last of its raw output.
    Ended(HeadTail),
    /// Its helper has died.
    Lost,
}

/// Dropping it hangs the terminal up.
struct InHelper(Arc<TerminalHelper>, Pid);

/// What the worker knows without asking, so that no list waits for a helper.
struct Known {
    summary: Summary,
    /// How many of those attached can type.
    typists: usize,
    last_attachment: AttachmentId,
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

/// A person at a terminal. When the last one who can type is dropped, the terminal is handed back.
pub struct Attachment {
    terminal: Arc<Terminal>,
    helper: Weak<TerminalHelper>,
    id: AttachmentId,
    read_only: bool,
    /// `None` until the first redraw.
    offset: Mutex<Option<u64>>,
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
    ) -> Arc<Self> {
        let summary = Summary { size, exit_code: None, attached: 0, needs_user: false, closed: false };
        let known = Known { summary, typists: 0, last_attachment: OWNER, screen, saved: None, output_bytes: 0 };
        let known = Arc::new(Mutex::new(known));
        let shared = known.clone();
        let on_needs_user = Box::new(move |label, prompt: String| {
            shared.lock().summary.needs_user = true;
            let prompt = text::shorten(&prompt, limits::PROMPT_CHARACTERS).into_owned();
            events.publish(|| Event::NeedsUser {
                sandbox_id: sandbox_id.clone(),
                session_id: session_id(pid),
                label,
                prompt,
            });
        });
        let listener = Arc::new(Listener { job, on_needs_user });
        helper.listen(pid, listener.clone());
        let place = RwLock::new(Place::Live(InHelper(helper, pid)));
        Arc::new(Self { pid, listener, supervisor, place, known, restoring: Default::default() })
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

    pub async fn read_output(&self, params: ReadProcessOutput) -> Result<Output> {
        match &*self.place.read().await {
            Place::Live(InHelper(helper, pid)) => {
                Ok(helper.call(|reply| ToHelper::Method(*pid, params.into_call(reply))).await??.0)
            }
            Place::Ended(raw) => raw_output::read(raw, raw.end(), true, &params),
            Place::Lost => Err(helper_died()),
        }
    }

    /// Where the shell was at its last prompt. This waits for its first.
    pub async fn directory(&self) -> Option<String> {
        self.ask(|reply| ToHelper::Control(self.pid, Control::Directory(reply))).await.ok()?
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
                if let Ok(closed) = helper.call(|reply| ToHelper::Method(*pid, close.into_call(reply))).await {
                    return Ok(closed?.0);
                }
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

    pub async fn attach(self: &Arc<Self>, options: AttachOptions) -> Result<Attachment> {
        let place = self.place.read().await;
        self.check_open()?;
        if self.summary().attached >= ATTACHMENTS {
            return Err(Error::limit(format!("{ATTACHMENTS} people are attached to this terminal; detach one")));
        }
        let id = {
            let known = &mut *self.known.lock();
            known.last_attachment += 1;
            known.last_attachment
        };
        match &*place {
            Place::Live(InHelper(helper, pid)) => {
                let attachment = self.count_in(id, options, Arc::downgrade(helper));
                helper.call(|reply| ToHelper::Control(*pid, Control::Attach(id, options, reply))).await??;
                Ok(attachment)
            }
            Place::Ended(raw) => {
                raw_output::check_offset(raw, options.offset.unwrap_or(0))?;
                Ok(self.count_in(id, options, Weak::new()))
            }
            Place::Lost => Err(helper_died()),
        }
    }

    /// The worker's half of an attachment that `helper` has, or is about to be sent.
    pub(super) fn count_in(
        self: &Arc<Self>,
        id: AttachmentId,
        options: AttachOptions,
        helper: Weak<TerminalHelper>,
    ) -> Attachment {
        let known = &mut *self.known.lock();
        known.summary.attached += 1;
        known.typists += usize::from(!options.read_only);
        Attachment {
            terminal: self.clone(),
            helper,
            id,
            read_only: options.read_only,
            offset: Mutex::new(options.offset),
        }
    }

    /// Notes that the program has ended, and returns once its output is in the transcript and the recording.
    pub(super) async fn finish(&self, exit_code: i32, last_bytes: usize) -> Result<Finished> {
        {
            // Its screen is about to be packed, and a caller who hears of its end may want the room at once.
            let known = &mut *self.known.lock();
            known.summary.exit_code = Some(exit_code);
            known.screen.resize(0);
        }
        let Place::Live(InHelper(helper, pid)) = &*self.place.read().await else { return Err(helper_died()) };
        helper.call(|reply| ToHelper::Control(*pid, Control::Finish { exit_code, last_bytes, reply })).await
    }

    /// Takes a terminal that has finished out of its helper, which ends if this was its last.
    pub(super) async fn leave_helper(&self) {
        let mut place = self.place.write().await;
        let Place::Live(InHelper(helper, pid)) = &*place else { return };
        let saved = helper.call(|reply| ToHelper::Save(*pid, reply)).await.ok();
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
            Place::Lost => Err(helper_died()),
        }
    }

    /// Gives an ended terminal to a new helper for one call, and takes it back. If this is cancelled, nothing changes.
    async fn ask_restored<T: DeserializeOwned>(
        &self,
        raw: &HeadTail,
        message: impl FnOnce(ReplyTo<T>) -> ToHelper,
    ) -> Result<T> {
        let (_turn, _permit) = (self.restoring.lock().await, RESTORED.acquire().await);
        let state = self.known.lock().saved.clone().ok_or_else(sandboxd_terminal::closed)?;
        let saved = Saved { output: raw.copy(0..raw.end()).into(), output_end: raw.end(), state };
        let helper = TerminalHelper::start(&self.supervisor, None).await?;
        helper.listen(self.pid, self.listener.clone());
        helper.call(|reply| ToHelper::Restore(self.pid, saved, reply)).await??;
        let answer = helper.call(message).await?;
        let Saved { state, .. } = helper.call(|reply| ToHelper::Save(self.pid, reply)).await?;
        helper.end().await;
        if let Some(saved) = &mut self.known.lock().saved {
            *saved = state;
        }
        Ok(answer)
    }

    /// Returns the size that it had.
    fn set_size(&self, size: Size) -> Result<Size> {
        let known = &mut *self.known.lock();
        if known.summary.exit_code.is_none() {
            reserve_screen(&mut known.screen, size)?;
        }
        Ok(std::mem::replace(&mut known.summary.size, size))
    }

    fn check_open(&self) -> Result<()> {
        if self.summary().closed { Err(sandboxd_terminal::closed()) } else { Ok(()) }
    }
}

impl Attachment {
    /// Waits for the next output. `None` once the program has ended, and all its output has been given.
    pub async fn next(&self) -> Result<Option<Chunk>> {
        let (terminal, offset) = (&self.terminal, *self.offset.lock());
        let chunk = match (&*terminal.place.read().await, offset) {
            (Place::Live(InHelper(helper, pid)), _) => {
                helper.call(|reply| ToHelper::Attachment(*pid, self.id, AttachmentCall::Next(reply))).await?
            }
            (Place::Ended(raw), Some(offset)) if offset >= raw.tail_start() => {
                let (_, bytes) = raw.read(offset, CHUNK_BYTES);
                let next_offset = offset + bytes.len() as u64;
                (next_offset > offset).then(|| Chunk { bytes: bytes.into(), next_offset, dropped_bytes: 0 })
            }
            (Place::Ended(raw), _) => {
                // A terminal that has been closed has no screen left to draw.
                let redraw =
                    terminal.ask_restored(raw, |reply| ToHelper::Control(terminal.pid, Control::Redraw(reply)));
                let dropped_bytes = offset.map_or(0, |offset| raw.end() - offset);
                Some(Chunk { bytes: redraw.await.unwrap_or_default(), next_offset: raw.end(), dropped_bytes })
            }
            (Place::Lost, _) => return Err(helper_died()),
        };
        Ok(chunk.inspect(|chunk| *self.offset.lock() = Some(chunk.next_offset)))
    }

    /// Types the person's bytes, however long the program takes over them.
    pub async fn write_all(&self, bytes: &[u8]) -> Result<()> {
        self.ask(|reply| AttachmentCall::Type(bytes.to_vec().into(), reply)).await?
    }

    pub async fn end_input(&self) -> Result<()> {
        self.ask(AttachmentCall::EndInput).await?
    }

    /// Whether `input` asks to stop the terminal's own program, which only the person's shell could continue.
    pub async fn asks_to_suspend(&self, input: &[u8]) -> bool {
        self.ask(|reply| AttachmentCall::AsksToSuspend(input.to_vec().into(), reply)).await == Ok(true)
    }

    async fn ask<T: DeserializeOwned>(&self, call: impl FnOnce(ReplyTo<T>) -> AttachmentCall) -> Result<T> {
        let Place::Live(InHelper(helper, pid)) = &*self.terminal.place.read().await else {
            return Err(Error::conflict("the terminal's program has ended"));
        };
        helper.call(|reply| ToHelper::Attachment(*pid, self.id, call(reply))).await
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some(helper) = self.helper.upgrade() {
            helper.notify(ToHelper::Attachment(self.terminal.pid, self.id, AttachmentCall::Detach));
        }
        let known = &mut *self.terminal.known.lock();
        known.summary.attached -= 1;
        known.typists -= usize::from(!self.read_only);
        known.summary.needs_user &= self.read_only || known.typists > 0;
    }
}

impl Drop for InHelper {
    fn drop(&mut self) {
        self.0.forget(self.1);
    }
}
