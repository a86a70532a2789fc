//! Snapshots and forks of an idle sandbox beside a plain start, and the disk that forks take.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::images;
use super::report::{Row, Target};
use super::sampling::{Samples, in_blocks, time};
use super::setting::Setting;
use super::start::sbx_run;
use crate::shell::{self, Run};

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    let mut kinds = vec![("--cow", ".")];
    // Only root can make the image, and only its daemon can copy the host's system.
    if shell::is_root() {
        setting.sbx(&["image", "import"])?.arg(images::layout(setting)?).arg("bench").read()?;
        kinds.extend([("--image=bench", "/opt"), ("--root", "/opt")]);
    }
    for (flag, place) in kinds {
        for files in [100, setting.size(100_000, 1000)] {
            rows.extend(times(setting, flag, place, files)?);
        }
    }
    // So that the state directory holds only what is measured.
    setting.sbx(&["prune"])?.read()?;
    if shell::is_root() {
        setting.sbx(&["image", "rm", "bench"])?.read()?;
    }
    rows.push(room(setting)?);
    Ok(rows)
}

/// Each sample follows a change, so that there is something to save, and then a pause, as a plain start's does.
fn times(setting: &Setting, flag: &str, place: &str, files: usize) -> Result<Vec<Row>> {
    let id = setting.sbx(&["create", flag])?.read()?;
    let exec = |script: &str| setting.sbx(&["exec", id.trim(), "--", "sh", "-ec", script])?.run();
    let fill = format!(
        "cd {place}; seq {} | xargs mkdir; for dir in [0-9]*; do seq -f $dir/%g 100; done | xargs touch",
        files / 100
    );
    exec(&fill)?;
    let pace = setting.few(8);
    let after_a_change = |command: Command| {
        exec(&format!("date +%N >{place}/changed"))?;
        std::thread::sleep(setting.pause());
        let mut output = String::new();
        time(|| quietly(command).map(|read| output = read)).map(|elapsed| (elapsed, output))
    };
    let mut snapshot = || Ok(after_a_change(setting.sbx(&["snapshot", id.trim()])?)?.0);
    let mut fork = || {
        let (elapsed, fork) = after_a_change(setting.sbx(&["fork", id.trim()])?)?;
        setting.sbx(&["rm", "--discard", fork.trim()])?.run().map(|()| elapsed)
    };
    // This one saves all the files.
    let first = Samples::one(snapshot()?);
    let [snapshot, fork] = in_blocks(pace, [&mut snapshot, &mut fork])?;
    let mut forks = Vec::new();
    let mut further = || time(|| quietly(setting.sbx(&["fork", id.trim()])?).map(|fork| forks.push(fork)));
    let [further, in_a_row] = in_blocks(setting.few(40).warmed(), [&mut further, &mut sbx_run(setting)?])?;
    forks.iter().try_for_each(|fork| setting.sbx(&["rm", "--discard", fork.trim()])?.run())?;
    let [plain] = in_blocks(setting.paused(8), [&mut sbx_run(setting)?])?;
    setting.sbx(&["rm", "--discard", id.trim()])?.run()?;
    let row = |(work, ours, theirs): (&str, Samples, &Samples)| {
        let row = Row::new(format!("{work}, `{}`, {files} files", flag.trim_end_matches("=bench")), "ms", ours);
        row.beside("a plain start", theirs.clone()).target(Target::AtMost(2.0))
    };
    let rows = [
        ("The first `sbx snapshot`", first, &plain),
        ("`sbx snapshot`", snapshot, &plain),
        ("`sbx fork` after a change", fork, &plain),
        ("`sbx fork`, back to back", further, &in_a_row),
    ];
    Ok(rows.map(row).into())
}

fn room(setting: &Setting) -> Result<Row> {
    let (forks, mebibytes) = setting.size((100, 1024), (3, 64));
    let id = setting.sbx(&["create", "--cow"])?.read()?;
    let fill = format!("head -c {mebibytes}M /dev/urandom | split -b 1M -a 4");
    setting.sbx(&["exec", id.trim(), "--", "sh", "-ec", &fill])?.run()?;
    let stored = || {
        let total = Command::new("du").arg("-sk").arg(setting.daemon.state()).read()?;
        anyhow::Ok(Samples::one(total.split_whitespace().next().context("`du` gave no size")?.parse::<f64>()? / 1024.0))
    };
    let before = stored()?;
    for _ in 0..forks {
        let fork = setting.sbx(&["fork", id.trim()])?.read()?;
        setting.sbx(&["exec", fork.trim(), "--", "test", "-s", "xaaaa"])?.run()?;
    }
    let row = Row::new(format!("The state directory with {forks} forks of {mebibytes} MiB"), "MiB", stored()?);
    Ok(row.beside("before them", before).target(Target::AtMost(1.01)))
}

/// Its output. What it says of things that it leaves out is shown only if it fails.
fn quietly(mut command: Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
