//! Copy-on-write in a large workspace beside a small one: starting, and the diff of one changed file. `large_copy` has the
//! rest of the group.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::large_copy;
use super::report::{Row, Target};
use super::sampling::{in_blocks, time, timed};
use super::setting::{self, Setting};
use crate::shell::Run;

const FEW: usize = 100;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let many = setting.size(100_000, 1000);
    let (large, small) = (spec(setting, many)?, spec(setting, FEW)?);
    let starts = in_blocks(setting.bursts(), [&mut start(setting, &large)?, &mut start(setting, &small)?])?;
    let diffs = in_blocks(setting.bursts(), [&mut diff(setting, &large)?, &mut diff(setting, &small)?])?;
    let row = |(work, [large, small]): (&str, [_; 2])| {
        let row = Row::new(format!("{work}, {many} files"), "ms", large);
        row.beside(format!("{FEW} files"), small).target(Target::AtMost(1.5))
    };
    let rows = [("Start with copy-on-write and change a file", starts), ("`sbx diff` of one file", diffs)].map(row);
    Ok(rows.into_iter().chain(large_copy::run(setting)?).collect())
}

fn spec(setting: &Setting, files: usize) -> Result<Value> {
    let workspace: PathBuf = setting.scratch().join(format!("files-{files}"));
    setting::fill(&workspace, files)?;
    Ok(json!({ "workspace": workspace, "filesystem": { "copy_on_write": true } }))
}

fn change(sandbox_id: &str) -> Value {
    json!({ "command": "echo changed >>0/0", "sandbox_id": sandbox_id })
}

fn start(setting: &Setting, spec: &Value) -> Result<impl FnMut() -> Result<f64>> {
    let mut wire = setting.connect()?;
    Ok(move || {
        let mut id = String::new();
        let elapsed = time(|| {
            id = wire.create(spec.clone())?;
            wire.run(change(&id))
        })?;
        wire.destroy(&id).map(|()| elapsed)
    })
}

fn diff(setting: &Setting, spec: &Value) -> Result<impl FnMut() -> Result<f64>> {
    let mut wire = setting.connect()?;
    let id = wire.create(spec.clone())?;
    wire.run(change(&id))?;
    let mut sbx = setting.sbx(&["diff", &id])?;
    let patch = sbx.read()?;
    ensure!(patch.lines().any(|line| line == "+changed"), "the diff lacks the change: {patch}");
    Ok(timed(sbx))
}
