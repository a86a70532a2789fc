//! What a full git configuration in the home directory adds to a start in a repository.

use std::path::Path;

use anyhow::{Result, ensure};

use super::project::{WORK_EMAIL, configure_git};
use super::report::{Row, Target};
use super::sampling::{in_blocks, timed};
use super::setting::Setting;
use super::start;
use crate::shell::Run;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let (full, empty) = (setting.home("full")?, setting.home("empty")?);
    configure_git(&full)?;
    setting.command("git")?.env("HOME", &empty).args(["init", "--quiet", "--initial-branch=main"]).run()?;
    let sbx = |home: &Path, words: &[&str]| {
        let mut command = setting.sbx(&[&["run", "--"], words].concat())?;
        command.env("HOME", home);
        anyhow::Ok(command)
    };
    let email = sbx(&full, &["git", "config", "user.email"])?.read()?;
    ensure!(email == WORK_EMAIL, "the configuration is not in effect inside: the author is {email}");

    let (mut with, mut without) = (timed(sbx(&full, &["/bin/true"])?), timed(sbx(&empty, &["/bin/true"])?));
    let [with, without] = in_blocks(setting.bursts(), [&mut with, &mut without])?;
    let row = Row::new(format!("{}, with a full git configuration", start::BACK_TO_BACK), "ms", with);
    Ok(vec![row.beside("none", without).target(Target::AtMost(1.1))])
}
