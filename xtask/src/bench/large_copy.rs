//! A copy with many changes: a command beside them, and their diff and apply.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{in_blocks, time, timed};
use super::setting::{self, Setting};
use super::wire::{PATIENCE_SECS, Wire};
use crate::shell::Run;

/// The most that a file may cost among ten times as many. Quadratic growth would give 10.
const LINEAR: Target = Target::AtMost(1.5);

const EDIT: &str = "find source -type f -exec sed -i s/t/tt/ {} +";

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let many = setting.size(100_000, 1000);
    let (large, small) = (Files::new(setting, many)?, Files::new(setting, many / 10)?);
    let mut added = large.changed_by("cp -a source new")?;
    let mut rows = commands(&large, &mut added)?;
    rows.push(diff((&large, &added.1), &small)?);
    rows.extend(apply(&large, &small)?);
    Ok(rows)
}

/// A workspace with `count` files in `source`.
struct Files<'a> {
    setting: &'a Setting,
    workspace: Box<Path>,
    count: usize,
}

impl<'a> Files<'a> {
    fn new(setting: &'a Setting, count: usize) -> Result<Self> {
        let workspace = setting.scratch().join(format!("copied-{count}"));
        setting::fill(&workspace.join("source"), count)?;
        Ok(Self { setting, workspace: workspace.into(), count })
    }

    /// A new copy-on-write sandbox that has run `script`.
    fn changed_by(&self, script: &str) -> Result<(Wire, String)> {
        let mut wire = self.setting.connect()?;
        let id = wire.create(json!({ "workspace": *self.workspace, "filesystem": { "copy_on_write": true } }))?;
        wire.run(json!({ "command": script, "sandbox_id": id, "timeout_secs": PATIENCE_SECS }))?;
        self.settle().map(|()| (wire, id))
    }

    /// Waits until the daemon has deleted what an apply left, and until all is written out.
    fn settle(&self) -> Result<()> {
        let user = rustix::process::geteuid().as_raw();
        let (stored, start) = (self.setting.daemon.state().join(format!("users/{user}/changes")), Instant::now());
        while fs::read_dir(&stored)?.flatten().any(|entry| entry.file_name().as_encoded_bytes().starts_with(b".")) {
            ensure!(start.elapsed().as_secs() < PATIENCE_SECS, "the daemon has not tidied {}", stored.display());
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(rustix::fs::syncfs(File::open(&self.workspace)?)?)
    }

    fn microseconds_each(&self, milliseconds: f64) -> f64 {
        milliseconds * 1000.0 / self.count as f64
    }
}

fn commands(files: &Files, added: &mut (Wire, String)) -> Result<Vec<Row>> {
    let sandboxes = [added, &mut files.changed_by(EDIT)?, &mut files.changed_by("true")?];
    let [mut added, mut edited, mut none] = sandboxes.map(|(wire, id)| || time(|| wire.run_true(id)));
    let [added, edited, none] = in_blocks(files.setting.bursts(), [&mut added, &mut edited, &mut none])?;
    let row = |(kind, ours)| {
        let row = Row::new(format!("`run_command` beside {} {kind} files", files.count), "ms", ours);
        row.beside("no changes", none.clone()).target(Target::AtMost(1.2))
    };
    Ok([("new", added), ("edited", edited)].map(row).into())
}

fn diff((large, id): (&Files, &str), small: &Files) -> Result<Row> {
    let (_, small_id) = small.changed_by("cp -a source new")?;
    let [ours, theirs] = in_blocks(large.setting.few(6), [&mut diff_of(large, id)?, &mut diff_of(small, &small_id)?])?;
    let row = Row::new(format!("`sbx diff --all` of {} new files, for each", large.count), "µs", ours);
    Ok(row.beside(format!("{} files", small.count), theirs).target(LINEAR))
}

fn diff_of(files: &Files, id: &str) -> Result<impl FnMut() -> Result<f64>> {
    let mut sbx = files.setting.sbx(&["diff", "--all", id])?;
    let shown = sbx.read()?.lines().filter(|line| *line == "+text").count();
    ensure!(shown == files.count, "the diff has {shown} of {} files", files.count);
    let mut sbx = timed(sbx);
    Ok(move || sbx().map(|elapsed| files.microseconds_each(elapsed)))
}

/// Each sample writes a directory of its own, and none is removed meanwhile, which would slow the next.
fn apply(large: &Files, small: &Files) -> Result<[Row; 3]> {
    let add = |sample| format!("cp -a source applied-{sample}");
    let [added, copies] = in_blocks(large.setting.few(2), [&mut apply_of(large, add), &mut copy_of(large)])?;
    let [fewer, edited, fewer_copies] = in_blocks(
        small.setting.few(4),
        [&mut apply_of(small, add), &mut apply_of(small, |_| EDIT.into()), &mut copy_of(small)],
    )?;
    let row = |files: &Files, kind, ours| {
        Row::new(format!("`sbx apply` of {} {kind} files, for each", files.count), "µs", ours)
    };
    let beside_copies = |row: Row, copies| row.beside("`cp -a` and `sync`", copies).target(Target::AtMost(3.0));
    Ok([
        row(large, "new", added.clone()).beside(format!("{} files", small.count), fewer).target(LINEAR),
        beside_copies(row(large, "new", added), copies),
        beside_copies(row(small, "edited", edited), fewer_copies),
    ])
}

fn apply_of(files: &Files, script: fn(usize) -> String) -> impl FnMut() -> Result<f64> {
    let mut sample = 0;
    move || {
        sample += 1;
        let (mut wire, id) = files.changed_by(&script(sample))?;
        let (mut sbx, mut said) = (files.setting.sbx(&["apply", &id])?, String::new());
        let elapsed = time(|| sbx.read().map(|read| said = read))?;
        ensure!(said.trim() == format!("applied {} changes", files.count), "`sbx apply` said: {said}");
        wire.destroy(&id).and_then(|()| files.settle()).map(|()| files.microseconds_each(elapsed))
    }
}

fn copy_of(files: &Files) -> impl FnMut() -> Result<f64> {
    let mut sample = 0;
    move || {
        sample += 1;
        let (script, mut shell) = (format!("cp -a source copied-{sample}; sync -f ."), Command::new("sh"));
        time(|| shell.args(["-ec", &script]).current_dir(&files.workspace).run()).map(|it| files.microseconds_each(it))
    }
}
