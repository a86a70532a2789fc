//! What a busy sandbox costs outside its limits: the delay of another sandbox's calls, and our processes' memory.

use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::Samples;
use super::setting::Setting;
use super::wire::{PATIENCE_SECS, Wire};
use super::{command, memory, terminal};
use crate::daemon::Daemon;
use crate::processes;

const SCREEN_INTERVAL: Duration = Duration::from_millis(100);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);

const COMMANDS: usize = 8;
const WORKER: &str = "sandboxd-worker";

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let (clears, mebibytes) = setting.size((3000, 100), (100, 16));
    let delay = format!("Slowest call of another sandbox while a 500×1000 terminal clears {clears} times");
    let peak = format!("Our peak memory while {COMMANDS} commands print {mebibytes} MiB each in a 64 MiB sandbox");
    Ok(vec![
        Row::new(delay, "ms", Samples::one(slowest_call(setting, clears)?)).target(Target::Under(200.0)),
        Row::new(peak, "MiB", Samples::one(peak_memory(setting, mebibytes)?)).target(Target::Under(128.0)),
    ])
}

fn slowest_call(setting: &Setting, clears: usize) -> Result<f64> {
    let (mut run_true, mut echo_hi) = (command::run_true(setting)?, terminal::echo_hi(setting)?);
    let (mut busy, mut viewer) = (setting.lasting(json!({}))?, setting.connect()?);
    let session = busy.call("open_shell", json!({ "rows": 500, "cols": 1000 }))?["session_id"].take();
    let mut read_screen = || viewer.call("shell_screen", json!({ "session_id": session }));
    read_screen()?;
    let line = format!(r"for _ in $(seq {clears}); do printf '\e[2J'; done");
    let params = json!({ "session_id": session, "command": line, "timeout_secs": PATIENCE_SECS });

    thread::scope(|scope| {
        let clearing = scope.spawn(|| busy.call("shell_exec", params));
        let viewing = scope.spawn(move || {
            while !clearing.is_finished() {
                read_screen()?;
                thread::sleep(SCREEN_INTERVAL);
            }
            let done = join(clearing)?;
            ensure!(done["exit_code"] == 0, "clearing the screen gave {done}");
            // The emulator may lag behind the output, and must catch up to answer this.
            read_screen()
        });
        let mut slowest = 0.0_f64;
        loop {
            slowest = slowest.max(run_true()?).max(echo_hi()?);
            if viewing.is_finished() {
                return join(viewing).map(|_| slowest);
            }
        }
    })
}

/// The largest sampled PSS of all our processes, or the worker's high-water mark if the samples missed that.
fn peak_memory(setting: &Setting, mebibytes: usize) -> Result<f64> {
    // A new daemon, so that the high-water mark is this work's alone.
    let daemon = setting.second_daemon()?;
    let mut owner = Wire::connect(&daemon)?;
    let id = owner.create(setting.spec(json!({ "limits": { "memory": "64M" } })))?;
    let params = json!({
        "command": format!(r"head -c {mebibytes}M /dev/zero | tr '\0' x"),
        "sandbox_id": id,
        "max_output_bytes": 64 << 20,
        "timeout_secs": PATIENCE_SECS,
    });
    let print = || {
        ensure!(Wire::connect(&daemon)?.run(params.clone())?.starts_with('x'), "a command's output was lost");
        Ok(())
    };

    let mut peak = 0.0_f64;
    thread::scope(|scope| {
        let commands: Vec<_> = (0..COMMANDS).map(|_| scope.spawn(print)).collect();
        while !commands.iter().all(ScopedJoinHandle::is_finished) {
            peak = peak.max(own_pss(&daemon)?);
            thread::sleep(SAMPLE_INTERVAL);
        }
        commands.into_iter().try_for_each(join)
    })?;
    let worker = processes::descendants(daemon.pid())?.into_iter().find(|process| process.name == WORKER);
    Ok(peak.max(memory::high_water_mark(worker.context("the daemon has no worker")?.pid)?))
}

/// Of the supervisor, the worker and every `sbx-*` process, but not of the commands.
fn own_pss(daemon: &Daemon) -> Result<f64> {
    let beneath = processes::descendants(daemon.pid())?.into_iter();
    let ours = beneath.filter(|process| process.name.starts_with("sandboxd") || process.name.starts_with("sbx-"));
    memory::pss(ours.map(|process| process.pid).chain([daemon.pid()]))
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
