//! What idle terminals and a waiting expect cost: in CPU time, and in the delay of another terminal.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{Samples, interleave, time};
use super::setting::Setting;
use super::wire::{PATIENCE_SECS, Wire};
use crate::processes;

/// Longer than anything that the daemon does after a start.
const SETTLE: Duration = Duration::from_secs(2);

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let (count, span) = setting.size((200, Duration::from_secs(10)), (5, Duration::from_secs(1)));
    let mut busy = setting.connect()?;
    let id = busy.create(setting.spec(json!({})))?;
    let sessions = (0..count).map(|_| busy.open_shell(&id)).collect::<Result<Vec<_>>>()?;
    let mut waiter = setting.connect()?;
    let waiting = json!({ "session_id": sessions[0], "pattern": "at last", "timeout_secs": PATIENCE_SECS });
    waiter.send("shell_expect", waiting)?;

    std::thread::sleep(SETTLE);
    let before = cpu_time(setting.daemon.pid())?;
    std::thread::sleep(span);
    let percent = cpu_time(setting.daemon.pid())?.saturating_sub(before).div_duration_f64(span) * 100.0;

    let other = setting.second_daemon()?;
    let mut quiet = Wire::connect(&other)?;
    let id = quiet.create(setting.spec(json!({})))?;
    let only = quiet.open_shell(&id)?;
    let [ours, alone] = interleave(
        setting.bursts(),
        [&mut || time(|| busy.echo_hi(&sessions[1])), &mut || time(|| quiet.echo_hi(&only))],
    )?;

    busy.call("shell_write", json!({ "session_id": sessions[0], "input": "echo at' 'last\n" }))?;
    ensure!(waiter.answer()?["matched"] == true, "the expect did not wait through the measurement");
    Ok(vec![
        Row::new(format!("CPU of {count} idle terminals and a waiting expect"), "%", Samples::one(percent))
            .target(Target::Under(0.1)),
        Row::new("`shell_exec` while another terminal's expect waits", "ms", ours)
            .beside("a lone terminal", alone)
            .target(Target::AtMost(1.1)),
    ])
}

/// Of every thread of the daemon and of all that runs beneath it.
fn cpu_time(daemon: u32) -> Result<Duration> {
    let mut nanoseconds = 0;
    for pid in processes::descendants(daemon)?.iter().map(|process| process.pid).chain([daemon]) {
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            let stat = fs::read_to_string(thread?.path().join("schedstat")).context("read a thread's schedstat")?;
            nanoseconds += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
    }
    ensure!(nanoseconds > 0, "this kernel keeps no scheduler statistics");
    Ok(Duration::from_nanos(nanoseconds))
}
