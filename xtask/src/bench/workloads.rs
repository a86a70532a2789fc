//! Ordinary work under `sbx run`, its start included, beside the same work with no sandbox.

use std::fs;

use anyhow::Result;

use super::report::{Row, Target};
use super::sampling::{in_blocks, timed};
use super::setting::{self, Setting};
use crate::shell::Run;
use crate::workspace;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let (files, forks, package) = setting.size((100_000, 2000, "sandboxd-protocol"), (1000, 50, "strsim"));
    setting.command("git")?.args(["clone", "--quiet"]).arg(workspace::root()).arg("project").run()?;
    setting::fill(&setting.workspace.join("tree"), files)?;

    let find = ["find", "tree", "tree", "tree", "-size", "+1"];
    let script = format!("for ((i = 0; i < {forks}; i++)); do /bin/true; done");
    let build = ["cargo", "build", "--quiet", "--offline", "--manifest-path=project/Cargo.toml", "--package", package];
    let compare = |work: String, samples, words: &[&str]| {
        let mut bare = setting.command(words[0])?;
        bare.args(&words[1..]);
        let (mut ours, mut bare) = (timed(setting.sbx(&[&["run", "--"], words].concat())?), timed(bare));
        let [ours, bare] = in_blocks(
            setting.few(samples),
            [&mut || clean(setting).and_then(|()| ours()), &mut || clean(setting).and_then(|()| bare())],
        )?;
        Ok(Row::new(work, "ms", ours).beside("no sandbox", bare).target(Target::AtMost(1.03)))
    };
    [
        compare(format!("`find`, three times over {files} files"), 8, &find),
        compare(format!("A script that starts {forks} programs"), 8, &["bash", "-c", &script]),
        compare(format!("`cargo build` of {package}, from clean"), 2, &build),
    ]
    .into_iter()
    .collect()
}

fn clean(setting: &Setting) -> Result<()> {
    let built = setting.workspace.join("project/target");
    if built.exists() {
        fs::remove_dir_all(built)?;
    }
    Ok(())
}
