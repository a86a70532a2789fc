//! Fresh sandboxes a second from eight clients at once, teardown included. A sample is one block.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use super::activity::wait_for_rest;
use super::peers::{self, BWRAP};
use super::report::{Row, Target};
use super::sampling::{Pace, in_blocks};
use super::setting::Setting;
use crate::shell::Run;

const CLIENTS: usize = 8;
const BLOCKS: usize = 4;
const BLOCK: Duration = Duration::from_millis(2500);

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let sbx = || setting.sbx(&["run", "--", "/bin/true"]).map(|mut command| move || command.run());
    let bwrap = || peers::bwrap(setting, &["/bin/true"]).map(|mut command| move || command.run());
    let variables: BTreeMap<_, _> = setting.variables.iter().map(|(name, value)| (name, value.to_str())).collect();
    let spec = setting.spec(json!({ "find_profile": true, "caller_env": variables }));
    let calls = || {
        let (mut wire, spec) = (setting.connect()?, spec.clone());
        Ok(move || {
            let id = wire.create(spec.clone())?;
            wire.run_true(&id)?;
            wire.destroy(&id)
        })
    };
    let [sbx, calls, bwrap] = in_blocks(
        Pace::new(setting.size(BLOCKS, 1), 1),
        [&mut || rate(setting, sbx), &mut || rate(setting, calls), &mut || rate(setting, bwrap)],
    )?;
    let row = |how, ours| {
        let row = Row::new(format!("Fresh sandboxes, {CLIENTS} clients, {how}"), "/s", ours);
        row.beside(BWRAP, bwrap.clone()).target(Target::AtLeast(1.0))
    };
    Ok(vec![row("`sbx run`", sbx).goal(1.25), row("create, run, destroy", calls)])
}

/// `client` returns what makes one sandbox.
fn rate<F: FnMut() -> Result<()>>(setting: &Setting, client: impl Fn() -> Result<F> + Sync) -> Result<f64> {
    let (start, span) = (Instant::now(), setting.size(BLOCK, BLOCK / 5));
    let work = || {
        let (mut once, mut count) = (client()?, 0);
        while start.elapsed() < span {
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
    // `sbx run` returns before its sandbox is gone and the next one is ready.
    Ok(f64::from(count) / (wait_for_rest(&setting.daemon)? - start).as_secs_f64())
}
