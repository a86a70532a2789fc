//! Fresh sandboxes a second from eight clients at once, teardown included. Each contender runs for 30 s in all.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::peers::{self, BWRAP};
use super::report::{Row, Target};
use super::sampling::interleave;
use super::setting::Setting;
use super::wire::PATIENCE_SECS;
use crate::processes;
use crate::shell::Run;

const CLIENTS: usize = 8;
const ROUNDS: usize = 6;
const TURN: Duration = Duration::from_secs(5);

/// The worker, and the launcher that it keeps ready.
const RESTING_PROCESSES: usize = 2;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let sbx = || setting.sbx(&["run", "--", "/bin/true"]).map(|mut command| move || command.run());
    let bwrap = || peers::bwrap(setting, &["/bin/true"]).map(|mut command| move || command.run());
    let calls = || {
        let mut wire = setting.connect()?;
        Ok(move || {
            let id = wire.create(setting.spec(json!({})))?;
            wire.run_true(&id)?;
            wire.destroy(&id)
        })
    };
    let [sbx, calls, bwrap] = interleave(
        setting.turns(ROUNDS),
        [&mut || rate(setting, sbx), &mut || rate(setting, calls), &mut || rate(setting, bwrap)],
    )?;
    let row = |(how, ours)| {
        let row = Row::new(format!("Fresh sandboxes, {CLIENTS} clients, {how}"), "/s", ours);
        row.beside(BWRAP, bwrap.clone()).target(Target::AtLeast(1.5))
    };
    Ok([("`sbx run`", sbx), ("create, run, destroy", calls)].map(row).into())
}

/// `client` returns what makes one sandbox.
fn rate<F: FnMut() -> Result<()>>(setting: &Setting, client: impl Fn() -> Result<F> + Sync) -> Result<f64> {
    let (start, turn) = (Instant::now(), setting.size(TURN, TURN / 10));
    let work = || {
        let (mut once, mut count) = (client()?, 0);
        while start.elapsed() < turn {
            once()?;
            count += 1;
        }
        Ok(count)
    };
    let count: Result<u32> = std::thread::scope(|scope| {
        let clients = [(); CLIENTS].map(|()| scope.spawn(work));
        clients.into_iter().map(|client| client.join().expect("a client does not panic")).sum()
    });
    let count = count?;
    // `sbx run` returns before its sandbox is gone.
    while processes::descendants(setting.daemon.pid())?.len() > RESTING_PROCESSES {
        ensure!(start.elapsed().as_secs() < PATIENCE_SECS, "some sandboxes never went away");
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(f64::from(count) / start.elapsed().as_secs_f64())
}
