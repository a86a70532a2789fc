//! A thousand idle sandboxes, each with a terminal: what they take of our memory, and how they slow a call.

use std::collections::HashSet;
use std::io::Read;

use anyhow::{Result, ensure};
use serde_json::json;

use super::memory;
use super::peers::{self, BWRAP};
use super::report::{Row, Target};
use super::sampling::{Samples, in_blocks, time};
use super::setting::Setting;
use super::wire::Wire;
use crate::daemon::Daemon;
use crate::processes;

/// A connection to a daemon that has many sandboxes, and the last of them.
struct Crowd {
    wire: Wire,
    sandbox_id: String,
    session: String,
}

type Call<'a> = &'a dyn Fn(&mut Crowd) -> Result<()>;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let (many, few) = setting.size((1000, 10), (20, 2));
    let bwrap = bwrap_memory(setting, many)?;
    let mut large = crowd(setting, &setting.daemon, many)?;
    let ours = own_memory(&setting.daemon)? / many as f64;
    let memory = Row::new(format!("Our PSS per idle sandbox with a terminal, at {many}"), "MiB", Samples::one(ours));
    let mut rows = vec![memory.beside(format!("{BWRAP}, no terminal"), Samples::one(bwrap)).target(Target::Under(1.0))];

    let other = setting.second_daemon()?;
    let mut small = crowd(setting, &other, few)?;
    let calls: [(&str, Call<'_>); 4] = [
        ("`run_command`", &|crowd| crowd.wire.run_true(&crowd.sandbox_id)),
        ("`shell_exec`", &|crowd| crowd.wire.echo_hi(&crowd.session)),
        ("`list_processes` of one", &|crowd| {
            crowd.wire.call("list_processes", json!({ "sandbox_id": crowd.sandbox_id })).map(drop)
        }),
        ("Create and destroy", &|crowd| {
            let id = crowd.wire.create(setting.spec(json!({})))?;
            crowd.wire.destroy(&id)
        }),
    ];
    for (name, call) in calls {
        let [large, small] =
            in_blocks(setting.bursts(), [&mut || time(|| call(&mut large)), &mut || time(|| call(&mut small))])?;
        let row = Row::new(format!("{name}, with {many} sandboxes alive"), "ms", large);
        rows.push(row.beside(format!("with {few}"), small).target(Target::AtMost(1.2)));
    }
    Ok(rows)
}

fn crowd(setting: &Setting, daemon: &Daemon, count: usize) -> Result<Crowd> {
    let mut crowd = Crowd { wire: Wire::connect(daemon)?, sandbox_id: String::new(), session: String::new() };
    for _ in 0..count {
        crowd.sandbox_id = crowd.wire.create(setting.spec(json!({})))?;
        crowd.session = crowd.wire.open_shell(&crowd.sandbox_id)?;
    }
    Ok(crowd)
}

/// Of all beneath the daemon but the shells, which are the user's, and the ready sandboxes, which have no shell.
fn own_memory(daemon: &Daemon) -> Result<f64> {
    let beneath = processes::descendants(daemon.pid())?;
    // A parent is listed before its children.
    let mut above_a_shell = HashSet::new();
    for process in beneath.iter().rev() {
        if process.name == "bash" || above_a_shell.contains(&process.pid) {
            above_a_shell.insert(process.parent);
        }
    }
    let mut ready = HashSet::new();
    for process in &beneath {
        if (process.name == "sbx-init" && !above_a_shell.contains(&process.pid)) || ready.contains(&process.parent) {
            ready.insert(process.pid);
        }
    }
    let ours = beneath.iter().filter(|process| process.name != "bash" && !ready.contains(&process.pid));
    memory::pss(ours.map(|process| process.pid).chain([daemon.pid()]))
}

fn bwrap_memory(setting: &Setting, count: usize) -> Result<f64> {
    // They all read one pipe, and so all end when it closes.
    let (input, lifeline) = std::io::pipe()?;
    let start = |_| {
        let (mut ready, output) = std::io::pipe()?;
        let words = ["sh", "-c", "echo; exec cat"];
        let child = peers::bwrap(setting, &words)?.stdin(input.try_clone()?).stdout(output).spawn()?;
        ensure!(ready.read(&mut [0])? == 1, "bubblewrap did not start");
        Ok(child)
    };
    let children = (0..count).map(start).collect::<Result<Vec<_>>>()?;
    let beneath = processes::descendants(std::process::id())?.into_iter().filter(|process| process.name == "bwrap");
    let total = memory::pss(beneath.map(|process| process.pid))?;
    drop(lifeline);
    for mut child in children {
        child.wait()?;
    }
    Ok(total / count as f64)
}
