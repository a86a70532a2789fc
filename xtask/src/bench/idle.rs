//! What idle terminals, a waiting expect and ready sandboxes cost: in CPU time, and in the delay of another terminal.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::activity::{cpu_time, wait_for_rest};
use super::project;
use super::report::{Row, Target};
use super::sampling::{Samples, in_blocks, time};
use super::setting::Setting;
use super::wire::{PATIENCE_SECS, Wire};
use crate::processes;
use crate::shell::Run;

/// As many as the daemon keeps a ready sandbox for.
const WORKSPACES: usize = 8;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let (count, span) = setting.size((200, Duration::from_secs(10)), (5, Duration::from_secs(1)));
    let mut busy = setting.connect()?;
    let id = busy.create(setting.spec(json!({})))?;
    let sessions = (0..count).map(|_| busy.open_shell(&id)).collect::<Result<Vec<_>>>()?;
    let mut waiter = setting.connect()?;
    let waiting = json!({ "session_id": sessions[0], "pattern": "at last", "timeout_secs": PATIENCE_SECS });
    waiter.send("shell_expect", waiting)?;
    for workspace in project::copies(setting, "recent", WORKSPACES)? {
        setting.sbx(&["run", "--", "/bin/true"])?.current_dir(workspace).run()?;
    }

    wait_for_rest(&setting.daemon)?;
    let before = cpu_time(&setting.daemon)?;
    std::thread::sleep(span);
    let percent = cpu_time(&setting.daemon)?.saturating_sub(before).div_duration_f64(span) * 100.0;
    // A spare launcher has no reaper yet, and one of the sandboxes is that of the terminals.
    let reapers = processes::descendants(setting.daemon.pid())?.into_iter().filter(|it| it.name == "sbx-keeper");
    let ready = reapers.map(|reaper| reaper.parent).collect::<HashSet<_>>().len().saturating_sub(1);

    let other = setting.second_daemon()?;
    let mut quiet = Wire::connect(&other)?;
    let id = quiet.create(setting.spec(json!({})))?;
    let only = quiet.open_shell(&id)?;
    let [ours, alone] = in_blocks(
        setting.bursts(),
        [&mut || time(|| busy.echo_hi(&sessions[1])), &mut || time(|| quiet.echo_hi(&only))],
    )?;

    busy.call("shell_write", json!({ "session_id": sessions[0], "input": "echo at' 'last\n" }))?;
    ensure!(waiter.answer()?["matched"] == true, "the expect did not wait through the measurement");
    Ok(vec![
        Row::new(
            format!("CPU of {count} idle terminals, a waiting expect and {ready} ready sandboxes"),
            "%",
            Samples::one(percent),
        )
        .target(Target::Under(0.1)),
        Row::new("`shell_exec` while another terminal's expect waits", "ms", ours)
            .beside("a lone terminal", alone)
            .target(Target::AtMost(1.1)),
    ])
}
