//! Puts the questions of `--ask`, and those of a build, to the person whose terminal a command is running on.

use std::collections::HashSet;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use parking_lot::{RwLock, RwLockReadGuard};
use rustix::event::{PollFd, PollFlags, Timespec};
use sandboxd_client::Client;
use sandboxd_protocol::approval::{Answer, CONNECT_METHOD, ListApprovals, PendingApproval};
use sandboxd_protocol::connection::{Attached, Subscribe};

use super::answers;
use super::prompt::{self, Reply, Terminal};
use crate::context::Context;
use crate::{console, output};

/// How long a question waits for output that is stuck, and how long a relay waits for a question before it looks at
/// its other work.
const TURN_WAIT: Duration = Duration::from_millis(500);

/// A question has the terminal to itself: the command neither gets the answer nor writes over the question.
static TERMINAL: RwLock<()> = RwLock::new(());

/// A connection of its own, on which to hear of a sandbox's questions. `None` if it has none.
pub struct Questions(Option<(Client, ListApprovals, Topics)>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Topics {
    /// Whoever makes any other call asks about that.
    Connections,
    All,
}

/// Stops asking when it is dropped, and leaves the terminal as it was.
pub struct Asking {
    socket: UnixStream,
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Questions {
    pub fn of(context: &Context, attached: &Attached) -> Result<Self> {
        let query = ListApprovals { sandbox_id: Some(attached.sandbox_id.clone()) };
        Ok(Self(
            attached
                .asks
                .then(|| context.daemon.connect())
                .transpose()?
                .map(|client| (client, query, Topics::Connections)),
        ))
    }

    /// For the sandbox of a build's step, whose command waits for its approval too.
    pub fn of_a_step(context: &Context, sandbox_id: String) -> Result<Self> {
        Ok(Self(Some((context.daemon.connect()?, ListApprovals { sandbox_id: Some(sandbox_id) }, Topics::All))))
    }

    /// The caller has blocked the signals that it handles, and has set the terminal up.
    pub fn start(self) -> Result<Option<Asking>> {
        let Some((mut client, query, topics)) = self.0 else { return Ok(None) };
        let (socket, is_over) = (client.stream().try_clone()?, Arc::<AtomicBool>::default());
        let has_ended = is_over.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            if let Err(error) = ask_each(&mut client, &query, topics)
                && !has_ended.load(Ordering::SeqCst)
            {
                cannot_ask(&error);
            }
        })?;
        Ok(Some(Asking { socket, is_over, thread: Some(thread) }))
    }
}

impl Drop for Asking {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::SeqCst);
        // An open question then fails at its next check.
        let _ = self.socket.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

pub fn cannot_ask(error: &anyhow::Error) {
    output::note(format!("cannot ask here: {error:#}; `sbx approvals --wait` can"));
}

/// Keeps questions off the terminal while the command's output is written.
pub fn turn_to_write() -> RwLockReadGuard<'static, ()> {
    TERMINAL.read()
}

/// For a terminal on standard input: `None` if a question has it, or has taken what was typed.
pub fn turn_to_read() -> Option<RwLockReadGuard<'static, ()>> {
    let (turn, stdin) = (TERMINAL.try_read_for(TURN_WAIT)?, io::stdin());
    let ready = rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&Timespec::default()));
    (ready != Ok(0)).then_some(turn)
}

fn ask_each(client: &mut Client, query: &ListApprovals, topics: Topics) -> Result<()> {
    client.call(&Subscribe { sandbox_id: query.sandbox_id.clone() })?;
    let mut seen = HashSet::new();
    loop {
        let approval = answers::next(client, query, &mut seen)?;
        if topics == Topics::All || approval.method == CONNECT_METHOD {
            ask(client, &approval)?;
        }
    }
}

fn ask(client: &mut Client, approval: &PendingApproval) -> Result<()> {
    let PendingApproval { approval_id: id, command: target, .. } = approval;
    let verb = if approval.method == CONNECT_METHOD { "connect to" } else { "run" };
    let elsewhere = format!("`sbx approve {id}` in another terminal lets the sandbox {verb} {target}");
    if console::announce_over_full_screen(&format!("sbx: {elsewhere}")) {
        return Ok(());
    }
    let (turn, is_relayed) = (TERMINAL.try_write_for(TURN_WAIT), console::is_taken());
    let mut converse = || {
        let Some(terminal) = Terminal::open().filter(|_| turn.is_some()) else {
            output::note(format!("waiting: {elsewhere}"));
            return Ok(());
        };
        if !is_relayed {
            terminal.reset_style()?;
        }
        match terminal.ask(approval, || Ok(answers::find(client, id)?.is_some()))? {
            Reply::Answer(answer) => answers::give(client, id, answer).map(drop),
            Reply::Closed => Ok(()),
            // The signal would end `sbx shell` itself.
            Reply::Interrupted if is_relayed => answers::give(client, id, Answer::Deny).map(drop),
            Reply::Interrupted => prompt::interrupt().and(answers::give(client, id, Answer::Deny).map(drop)),
        }
    };
    if !is_relayed {
        return converse();
    }
    let is_mid_line = console::is_mid_line();
    console::while_restored(|| output::print(if is_mid_line { "\n" } else { "" }).and_then(|()| converse()))?
}
