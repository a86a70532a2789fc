//! A person who is attached to a terminal: their place in its output, and what they type.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandbox_core::control::HelperKind;
use sandboxd_ipc::ReplyTo;
use sandboxd_protocol::{Error, Result};
use sandboxd_terminal::limits::{ATTACHMENTS, CHUNK_BYTES};
use sandboxd_terminal::messages::{AttachOptions, AttachmentCall, AttachmentId, Chunk, Control, ToHelper};
use sandboxd_terminal::raw_output;
use serde::de::DeserializeOwned;

use super::terminal::{InHelper, Place, Terminal};
use crate::helper::helper_died;
use crate::instance::TerminalHelper;

/// When the last one who can type is dropped, the terminal is handed back.
pub struct Attachment {
    terminal: Arc<Terminal>,
    helper: Weak<TerminalHelper>,
    id: AttachmentId,
    read_only: bool,
    /// Not if it only watches, or was refused.
    hands_back: bool,
    /// `None` until the first redraw.
    offset: Mutex<Option<u64>>,
}

impl Terminal {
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
                let mut attachment = self.count_in(id, options, Arc::downgrade(helper));
                let attached = helper.call(|reply| ToHelper::Control(*pid, Control::Attach(id, options, reply))).await;
                attachment.hands_back &= attached == Ok(Ok(()));
                attached?.map(|()| attachment)
            }
            Place::Ended(raw) => {
                raw_output::check_offset(raw, options.offset.unwrap_or(0))?;
                Ok(self.count_in(id, options, Weak::new()))
            }
            Place::Lost => Err(helper_died(HelperKind::Terminal)),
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
            hands_back: !options.read_only,
            offset: Mutex::new(options.offset),
        }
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
            (Place::Lost, _) => return Err(helper_died(HelperKind::Terminal)),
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
            helper.link.notify(ToHelper::Attachment(self.terminal.pid, self.id, AttachmentCall::Detach));
        }
        let known = &mut *self.terminal.known.lock();
        known.summary.attached -= 1;
        known.typists -= usize::from(!self.read_only);
        known.summary.needs_user &= !self.hands_back || known.typists > 0;
    }
}
