//! The terminal helper's process: it confines itself, and then passes each of the worker's messages to its terminal.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use sandbox_core::helper::Unconfined;
use sandboxd_ipc::{CallId, Incoming, Json, Link, Peer};
use sandboxd_protocol::{Error, Result};

use crate::attach::Attachment;
use crate::messages::{AttachmentCall, AttachmentId, Control, MethodCall, OWNER, Open, TerminalId, ToHelper};
use crate::pty::Pty;
use crate::recording_file::RecordingFile;
use crate::shell::Shell;
use crate::state::{State, WorkerLink};
use crate::terminal::Terminal;
use crate::{limits, saved};

/// Serves the worker until it closes the channel.
pub fn run(helper: Unconfined<'_>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (socket, shared_dir) = helper.confine()?;
    runtime.block_on(async {
        let (worker, shared_dir) = (Link::new(socket, Peer::Worker)?, shared_dir.map(Arc::new));
        let mut helper = Helper { worker, shared_dir, terminals: HashMap::new() };
        while let Some(incoming) = helper.worker.receive().await {
            match incoming {
                Incoming::Message(message, fds) => drop(helper.handle(message, fds)),
                Incoming::Unheard(call) => helper.take_back(call),
            }
        }
        Ok(())
    })
}

struct Helper {
    worker: Arc<WorkerLink>,
    /// What the sandbox sees, read-only, at `sandbox_core::plan::SHARED_DIR`.
    shared_dir: Option<Arc<OwnedFd>>,
    terminals: HashMap<TerminalId, Entry>,
}

struct Entry {
    terminal: Terminal,
    attachments: HashMap<AttachmentId, Arc<Attachment>>,
}

impl Helper {
    /// The worker names only terminals and attachments that exist, or whose opening it has just seen fail.
    fn handle(&mut self, message: ToHelper, fds: Vec<OwnedFd>) -> Option<()> {
        let worker = &self.worker.clone();
        match message {
            ToHelper::Open(id, open, reply) => worker.reply(reply, self.open(id, open, fds)),
            ToHelper::Restore(id, left, reply) => {
                let restored = saved::restore(left).map(|state| Terminal::new(id, state, worker.clone()));
                worker.reply(reply, restored.map(|terminal| self.insert(id, terminal, None)));
            }
            ToHelper::Save(id, reply) => {
                let left = saved::save(&mut self.terminals.remove(&id)?.terminal.lock());
                worker.reply(reply, left);
            }
            ToHelper::Discard(id) => drop(self.terminals.remove(&id)),
            ToHelper::TakeBack(call) => self.take_back(call),
            ToHelper::Method(id, call) => serve_method(worker, &self.terminals.get(&id)?.terminal, call),
            ToHelper::Control(id, control) => self.terminals.get_mut(&id)?.control(worker, control),
            ToHelper::Attachment(id, attachment, call) => {
                self.terminals.get_mut(&id)?.attached(worker, attachment, call)?
            }
        }
        Some(())
    }

    fn open(&mut self, id: TerminalId, open: Open, fds: Vec<OwnedFd>) -> Result<()> {
        let mut fds = fds.into_iter();
        let mut next =
            || fds.next().ok_or_else(|| Error::limit("the terminal helper is out of descriptors; close a terminal"));
        let pty = Arc::new(Pty::new(next()?, next()?)?);
        pty.resize(open.size)?;
        let recording = match open.recording {
            Some(path) => Some(RecordingFile::new(next()?, path, limits::RECORDING_BYTES)),
            None => None,
        };
        let shell = open.hooks.zip(self.shared_dir.clone()).map(|(hooks, directory)| Shell::new(hooks, directory));
        let state = State { shell, ..State::new(open.size) };
        let terminal = Terminal::new(id, state, self.worker.clone());
        terminal.start(pty, recording);
        // No other task has run yet, so the owner misses nothing.
        let owner = open.owner.map(|options| terminal.attach(options)).transpose()?;
        self.insert(id, terminal, owner);
        Ok(())
    }

    fn insert(&mut self, id: TerminalId, terminal: Terminal, owner: Option<Attachment>) {
        let attachments = owner.into_iter().map(|owner| (OWNER, Arc::new(owner))).collect();
        self.terminals.insert(id, Entry { terminal, attachments });
    }

    /// A call was cancelled while its answer was on the way, so the output in that answer has not been read.
    fn take_back(&self, call: CallId) {
        self.terminals.values().for_each(|entry| entry.terminal.take_back(call));
    }
}

fn serve_method(worker: &Arc<WorkerLink>, terminal: &Terminal, call: MethodCall) {
    macro_rules! serve {
        ($($variant:ident => $method:ident,)*) => {
            match call {
                $(MethodCall::$variant(Json(params), reply) => {
                    let (terminal, call) = (terminal.clone(), reply.id());
                    worker.serve(reply, async move {
                        let result = terminal.$method(params).await;
                        terminal.answered(call);
                        result.map(Json)
                    })
                })*
            }
        };
    }
    serve! {
        ReadProcessOutput => read_output,
        ShellBatch => batch,
        ShellClose => close,
        ShellExec => exec,
        ShellExpect => expect,
        ShellExpectCases => expect_cases,
        ShellKeys => keys,
        ShellRead => read,
        ShellScreen => screen,
        ShellSignal => signal,
        ShellWait => wait,
        ShellWrite => write,
    }
}

impl Entry {
    fn control(&mut self, worker: &Arc<WorkerLink>, control: Control) {
        let terminal = self.terminal.clone();
        match control {
            Control::Finish { exit_code, last_bytes, reply } => {
                worker.serve(reply, async move { terminal.finish(exit_code, last_bytes).await });
            }
            Control::Directory(reply) => worker.serve(reply, async move { terminal.directory().await }),
            Control::EndedCommand(reply) => {
                let ended = terminal.lock().ended_command();
                worker.reply(reply, ended);
            }
            Control::Redraw(reply) => {
                let redraw = terminal.lock().screen.redraw();
                worker.reply(reply, redraw.into());
            }
            Control::Resize(size, reply) => worker.reply(reply, terminal.resize(size)),
            Control::Attach(id, options, reply) => {
                let attached =
                    terminal.attach(options).map(|attachment| self.attachments.insert(id, attachment.into()));
                worker.reply(reply, attached.map(drop));
            }
        }
    }

    fn attached(&mut self, worker: &Arc<WorkerLink>, id: AttachmentId, call: AttachmentCall) -> Option<()> {
        let attachment = self.attachments.get(&id)?.clone();
        match call {
            AttachmentCall::Next(reply) => worker.serve(reply, async move { attachment.next().await }),
            AttachmentCall::Type(bytes, reply) => {
                worker.serve(reply, async move { attachment.write_all(&bytes).await })
            }
            AttachmentCall::EndInput(reply) => worker.serve(reply, async move { attachment.end_input().await }),
            AttachmentCall::AsksToSuspend(bytes, reply) => {
                worker.serve(reply, async move { attachment.asks_to_suspend(&bytes).await });
            }
            AttachmentCall::Detach => drop(self.attachments.remove(&id)),
        }
        Some(())
    }
}
