//! The one task that reads a terminal, from its start to its end.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::limits::DRAIN_BYTES;
use crate::patience::Patience;
use crate::pty::Pty;
use crate::recording::Recording;
use crate::recording_file::RecordingFile;
use crate::state::{Shared, State};
use crate::{drain, threads};

/// How much is read before other tasks get their turn.
const TURN_BYTES: usize = 32 << 10;
/// How long a turn may take when the output is costly to render.
const TURN_TIME: Duration = Duration::from_millis(1);
/// How long output may end in the start of a secret before we ask whether the program is stalled.
const BRIEF_SILENCE: Duration = Duration::from_millis(5);

enum Turn {
    /// There may be more to read.
    Full,
    Empty,
    /// Reading is no use until the state changes.
    Paused,
    Finished,
}

pub async fn run(shared: Arc<Shared>, pty: Arc<Pty>, mut file: Option<RecordingFile>) {
    let mut budget = DRAIN_BYTES;
    let (mut silence, mut draining) = (None, JoinSet::new());
    loop {
        let (turn, changed) = {
            let mut state = shared.lock();
            let before = (state.transcript.raw.end(), state.active_at);
            let turn = take_turn(&mut state, &pty, &mut budget);
            if silence.is_none() || state.active_at != before.1 {
                silence = state.redactor.patience().map(|limit| Box::pin(outlast(&shared, limit)));
            }
            if state.shell.as_mut().is_some_and(|shell| std::mem::take(&mut shell.awaits_drain)) {
                draining.abort_all();
                while draining.try_join_next().is_some() {}
                draining.spawn(drain::run(shared.clone()));
            }
            (turn, state.transcript.raw.end() > before.0)
        };
        if changed {
            shared.changed.notify_waiters();
        }
        file = record(&shared, file).await;
        let is_holding = silence.is_some();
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
                () = async { if let Some(silence) = &mut silence { silence.await } }, if is_holding => {
                    silence = None;
                    if !pty.output_queued() {
                        shared.update(release);
                    }
                }
            },
        }
    }
    drop((pty, draining));
    shared.update(|state| {
        release(state);
        state.transcript.finish();
        state.recording.iter_mut().for_each(Recording::finish);
        state.pty = None;
    });
    if let Some(file) = record(&shared, file).await {
        on_disk(&shared, || file.finish()).await;
    }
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
            Err(Errno::AGAIN) => return Turn::Empty,
            _ => return Turn::Paused,
        }
    }
    if ending {
        *budget = budget.saturating_sub(total as u64);
    }
    if *budget == 0 { Turn::Finished } else { Turn::Full }
}

/// Waits until the program has had `limit` of its own time.
async fn outlast(shared: &Shared, limit: Duration) {
    sleep(BRIEF_SILENCE).await;
    let mut patience = Patience::new(limit);
    while let Some(look_at) = patience.next_look(shared.probe().await) {
        sleep_until(look_at).await;
    }
}

fn release(state: &mut State) {
    let held = state.redactor.release();
    state.ingest(&held);
}

async fn record(shared: &Shared, file: Option<RecordingFile>) -> Option<RecordingFile> {
    let file = file?;
    let lines = shared.lock().recording.as_mut().map(Recording::take)?;
    if lines.is_empty() { Some(file) } else { on_disk(shared, move || file.append(&lines)).await }
}

/// Works on the recording's file in another thread, as a disk may be slow. A failure ends the recording.
async fn on_disk<T: Send + 'static>(
    shared: &Shared,
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Option<T> {
    let result = threads::run(work).await;
    let end = |warning: String| {
        let mut state = shared.lock();
        state.recording = None;
        state.warning = Some(warning);
    };
    result.unwrap_or_else(|| Err("the recording is cut short by an internal error".to_owned())).map_err(end).ok()
}

impl State {
    /// Declares the end of the output, once the exit code is known or never will be.
    fn end(&mut self) -> bool {
        self.eof = self.exit_code.is_some() || self.abandoned;
        if let Some(shell) = self.shell.as_mut().filter(|_| self.eof) {
            shell.end();
        }
        self.eof
    }
}
