//! The registry: every running process and the most recent ended ones, under numbers that are never reused.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Pid, Result, text};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::record::Process;
use super::terminal::Terminal;
use crate::events::Events;
use crate::sandbox::Scope;
use crate::{blocking, limits};

/// In the user's state directory: a format version and the first number that no worker has taken.
const COUNTER_FILE: &str = "next-pid";
const COUNTER_VERSION: &str = "1";

/// Numbers are taken from the counter in blocks, so that few commands wait for the disk.
const BLOCK: Pid = 1000;

pub struct Registry {
    pub(super) events: Events,
    /// The numbers that this worker has taken and not used.
    free: tokio::sync::Mutex<Range<Pid>>,
    state: Mutex<State>,
    /// One permit for each command that may be starting or running.
    room: Arc<Semaphore>,
}

/// A number for a command, and its place under the cap, from before it starts until this is dropped.
pub struct Slot {
    pub pid: Pid,
    _permit: OwnedSemaphorePermit,
}

#[derive(Default)]
struct State {
    processes: BTreeMap<Pid, Arc<Process>>,
    by_sandbox: BTreeSet<(String, Pid)>,
    /// Oldest first, each with the size of its output.
    ended: VecDeque<(Pid, usize)>,
    ended_bytes: usize,
}

impl Registry {
    pub fn new(events: Events) -> Arc<Self> {
        let room = Arc::new(Semaphore::new(limits::RUNNING_PROCESSES));
        Arc::new(Self { events, free: Default::default(), state: Mutex::default(), room })
    }

    pub(super) async fn reserve(&self) -> Result<Slot> {
        let permit = self.room.clone().try_acquire_owned().map_err(|_| {
            let most = limits::RUNNING_PROCESSES;
            Error::limit(format!("{most} commands are running or starting, which is the limit; end some"))
        })?;
        let mut free = self.free.lock().await;
        if free.is_empty() {
            *free =
                blocking::run(|| take_block().step_with(|| format!("update {COUNTER_FILE} in the state directory")))
                    .await?;
        }
        free.start += 1;
        Ok(Slot { pid: free.start - 1, _permit: permit })
    }

    pub fn insert(&self, process: Arc<Process>) {
        let mut state = self.state.lock();
        state.by_sandbox.insert((process.sandbox_id.clone(), process.pid));
        state.processes.insert(process.pid, process);
    }

    /// A process that the connection may see.
    pub fn find(&self, scope: &Scope, pid: Pid) -> Result<Arc<Process>> {
        let process = self.get(pid).filter(|process| scope.can_see(&process.sandbox_id));
        process.ok_or_else(|| Error::not_found(format!("no process has the pid {pid}; `sbx ps -a` lists them")))
    }

    /// The same, by the id of its terminal.
    pub fn find_terminal(&self, scope: &Scope, session_id: &str) -> Result<(Arc<Process>, Arc<Terminal>)> {
        let process = session_id.strip_prefix('t').and_then(|pid| self.find(scope, pid.parse().ok()?).ok());
        process.and_then(|process| Some((process.clone(), process.terminal()?.clone()))).ok_or_else(|| {
            Error::not_found(format!(
                "no terminal has the id `{}`; `list_shells` lists them",
                text::shorten(session_id, 64)
            ))
        })
    }

    fn get(&self, pid: Pid) -> Option<Arc<Process>> {
        self.state.lock().processes.get(&pid).cloned()
    }

    /// Those of one sandbox or of all, oldest first.
    pub fn list(&self, sandbox_id: Option<&str>) -> Vec<Arc<Process>> {
        let state = self.state.lock();
        let Some(id) = sandbox_id else { return state.processes.values().cloned().collect() };
        let own = state.by_sandbox.range((id.to_owned(), 0)..=(id.to_owned(), Pid::MAX));
        own.filter_map(|(_, pid)| state.processes.get(pid).cloned()).collect()
    }

    /// Notes that a process has ended, and forgets the oldest ones that there is no room for.
    pub fn ended(&self, process: &Process) {
        let (bytes, state) = (process.bytes_held(), &mut *self.state.lock());
        state.ended.push_back((process.pid, bytes));
        state.ended_bytes += bytes;
        state.make_room();
    }

    /// Notes that more is kept of a process, which may have ended, as when its children add to its output.
    pub fn grew(&self, pid: Pid) {
        let Some(bytes) = self.get(pid).map(|process| process.bytes_held()) else { return };
        let state = &mut *self.state.lock();
        if let Some((_, charged)) = state.ended.iter_mut().rfind(|(ended, _)| *ended == pid) {
            state.ended_bytes = state.ended_bytes - std::mem::replace(charged, bytes) + bytes;
            state.make_room();
        }
    }
}

impl State {
    fn make_room(&mut self) {
        while self.ended.len() > 1
            && (self.ended.len() > limits::ENDED_PROCESSES || self.ended_bytes > limits::ENDED_OUTPUT_BYTES)
            && let Some((pid, bytes)) = self.ended.pop_front()
        {
            if let Some(process) = self.processes.remove(&pid) {
                self.by_sandbox.remove(&(process.sandbox_id.clone(), pid));
            }
            self.ended_bytes -= bytes;
        }
    }
}

fn take_block() -> io::Result<Range<Pid>> {
    let mut file = File::options().read(true).write(true).create(true).truncate(false).open(COUNTER_FILE)?;
    // A user has several workers when their groups differ.
    file.lock()?;
    let mut text = String::new();
    file.read_to_string(&mut text)?;
    let first = match text.trim().split_once(' ') {
        None if text.is_empty() => Some(1),
        Some((COUNTER_VERSION, number)) => number.parse::<Pid>().ok().filter(|first| *first < 1 << 53),
        _ => None,
    };
    let first = first
        .ok_or_else(|| io::Error::other("it is damaged or from a newer sandboxd; remove it to count from 1 again"))?;
    // At a fixed width it is overwritten in place, which works on a full disk too.
    file.write_all_at(format!("{COUNTER_VERSION} {:020}\n", first + BLOCK).as_bytes(), 0)?;
    file.sync_data()?;
    Ok(first..first + BLOCK)
}
