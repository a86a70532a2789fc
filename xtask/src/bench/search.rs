//! `search_files` beside ripgrep, in a repository of source files.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{in_blocks, time, timed};
use super::setting::Setting;
use crate::shell::Run;

/// Each with its name in the table. Both match one line, so every file is read.
const PATTERNS: [(&str, &str); 2] = [("a word", "rare_symbol"), ("a regular expression", r"(?i)fn\s+\w+_symbol\(")];

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let count = setting.size(100_000, 1000);
    make_repository(setting, count)?;
    let mut wire = setting.lasting(json!({}))?;
    let mut row = |(name, pattern): (&str, &str)| {
        let mut rg = setting.command("rg")?;
        rg.args(["--line-number", pattern, "."]);
        ensure!(rg.read()?.lines().count() == 1, "rg does not find the one definition");
        let mut search = || {
            time(|| {
                let found = wire.call("search_files", json!({ "pattern": pattern }))?;
                let is_right =
                    found["matches"].as_array().is_some_and(|all| all.len() == 1) && found["truncated"] == false;
                ensure!(is_right, "search_files gave {found}");
                Ok(())
            })
        };
        let [ours, theirs] = in_blocks(setting.few(10).warmed(), [&mut search, &mut timed(rg)])?;
        let row = Row::new(format!("`search_files` for {name} in {count} files"), "ms", ours);
        Ok(row.beside("`rg`, no sandbox", theirs).target(Target::AtMost(1.5)))
    };
    PATTERNS.into_iter().map(&mut row).collect()
}

/// Twenty files of 1 to 5 KiB in each directory, and an ignore file at the top and in each package.
fn make_repository(setting: &Setting, count: usize) -> Result<()> {
    let top = &setting.workspace;
    setting.command("git")?.args(["init", "--quiet"]).run()?;
    fs::write(top.join(".gitignore"), "/target\n*.log\nnode_modules/\n*.py[co]\n**/generated/*.rs\n")?;
    for index in 0..count {
        let package = top.join(format!("package{}", index / 1000));
        let directory = package.join(format!("src/module{}", index / 20));
        if index % 20 == 0 {
            fs::create_dir_all(&directory)?;
            fs::write(package.join(".gitignore"), "/dist\n*.tmp\n")?;
        }
        let function = |number| {
            format!("pub fn step_{index}_{number}(state: &mut State) -> usize {{\n    state.advance({number})\n}}\n\n")
        };
        let mut source: String = (0..12 + index % 48).map(function).collect();
        source += if index == count - 1 { "fn rare_symbol() {}\n" } else { "" };
        fs::write(directory.join(format!("file{index}.rs")), source)?;
    }
    Ok(rustix::fs::syncfs(fs::File::open(top)?)?)
}
