//! The one task that reads a terminal, from its start to its end.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tokio::time::{Instant, sleep_until};

use crate::limits::DRAIN_BYTES;
use crate::pty::Pty;
use crate::recording::{self, Recording};
use crate::state::{Shared, State};

/// How much is read before other tasks get their turn.
const TURN_BYTES: usize = 32 << 10;
/// How long a turn may take when the output is costly to render.
const TURN_TIME: Duration = Duration::from_millis(1);

enum Turn {
    /// There may be more to read.
    Full,
    Empty,
    /// Reading is no use until the state changes.
    Paused,
    Finished,
}

pub async fn run(shared: Arc<Shared>, pty: Arc<Pty>, mut file: Option<File>) {
    let mut budget = DRAIN_BYTES;
    loop {
        let (turn, changed, release_at) = {
            let mut state = shared.lock();
            let before = state.transcript.raw.end();
            let turn = take_turn(&mut state, &pty, &mut budget);
            let release_at = state.redactor.patience().map(|patience| state.active_at + patience);
            (turn, state.transcript.raw.end() > before, release_at)
        };
        if changed {
            shared.changed.notify_waiters();
        }
        file = record(&shared, file).await;
        match turn {
            Turn::Full => tokio::task::yield_now().await,
            Turn::Paused => shared.pump.notified().await,
            Turn::Finished => break,
            Turn::Empty => tokio::select! {
                ready = pty.master.readable() => match ready {
                    Ok(mut ready) => ready.clear_ready(),
                    Err(_) => break,
                },
                () = shared.pump.notified() => {}
                () = async { sleep_until(release_at.unwrap_or_else(Instant::now)).await }, if release_at.is_some() => {}
            },
        }
    }
    drop(pty);
    shared.update(|state| {
        release(state);
        state.transcript.finish();
        state.recording.iter_mut().for_each(Recording::finish);
        state.pty = None;
    });
    record(&shared, file).await;
    while !shared.lock().end() {
        shared.pump.notified().await;
    }
    shared.changed.notify_waiters();
}

fn take_turn(state: &mut State, pty: &Pty, budget: &mut u64) -> Turn {
    if state.reader_lags() && !state.closed {
        return Turn::Paused;
    }
    let ending = state.closed || state.exit_code.is_some();
    let (started, mut total) = (Instant::now(), 0);
    let mut buffer = [0; 4096];
    while total < TURN_BYTES && (total == 0 || started.elapsed() < TURN_TIME) {
        match rustix::io::read(&pty.master, &mut buffer) {
            Ok(count @ 1..) => {
                let shown = state.redactor.filter(&buffer[..count]);
                state.ingest(&shown);
                total += count;
            }
            Err(Errno::INTR) => {}
            _ if ending => return Turn::Finished,
            Err(Errno::AGAIN) => {
                if state.redactor.patience().is_some_and(|patience| state.active_at.elapsed() >= patience) {
                    release(state);
                }
                return Turn::Empty;
            }
            _ => return Turn::Paused,
        }
    }
    if ending {
        *budget = budget.saturating_sub(total as u64);
    }
    if *budget == 0 { Turn::Finished } else { Turn::Full }
}

fn release(state: &mut State) {
    let held = state.redactor.release();
    state.ingest(&held);
}

async fn record(shared: &Shared, file: Option<File>) -> Option<File> {
    let file = file?;
    let lines = shared.lock().recording.as_mut().map(Recording::take)?;
    if lines.is_empty() {
        return Some(file);
    }
    let file = recording::append(file, lines).await;
    if file.is_none() {
        shared.lock().recording = None;
    }
    file
}

impl State {
    /// Declares the end of the output, once the exit code is known or never will be.
    fn end(&mut self) -> bool {
        self.eof = self.exit_code.is_some() || self.abandoned;
        if let Some(shell) = self.shell.as_mut().filter(|_| self.eof) {
            shell.hooks = None;
            shell.command.iter_mut().for_each(|command| command.script = None);
        }
        self.eof
    }
}
