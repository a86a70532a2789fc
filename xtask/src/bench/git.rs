//! What a full git configuration in the home directory adds to a start in a repository.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};

use super::report::{Row, Target};
use super::sampling::{interleave, timed};
use super::setting::Setting;
use super::start;
use crate::shell::Run;

const ALIASES: usize = 40;
const WORK_EMAIL: &str = "ada@work.test";
const CONFIG: &str = r#"
[user]
    name = Ada
    email = ada@home.test
[core]
    excludesFile = ~/.gitignore
    attributesFile = ~/.gitattributes
    hooksPath = ~/.githooks
[pull]
    rebase = true
[filter "lfs"]
    clean = git-lfs clean -- %f
    smudge = git-lfs smudge -- %f
    required = true
[filter "tabs"]
    clean = expand -t 4
    smudge = unexpand -t 4
[credential]
    helper = store
[url "https://code.test/"]
    insteadOf = code:
[include]
    path = ~/.gitconfig.aliases
[includeIf "gitdir:~/hobby/"]
    path = ~/.gitconfig.hobby
[includeIf "gitdir:workspace/"]
    path = ~/.gitconfig.work
"#;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let (full, empty) = (setting.home("full")?, setting.home("empty")?);
    configure(&full)?;
    setting.command("git")?.env("HOME", &empty).args(["init", "--quiet", "--initial-branch=main"]).run()?;
    let sbx = |home: &Path, words: &[&str]| {
        let mut command = setting.sbx(&[&["run", "--"], words].concat())?;
        command.env("HOME", home);
        anyhow::Ok(command)
    };
    let email = sbx(&full, &["git", "config", "user.email"])?.read()?;
    ensure!(email == WORK_EMAIL, "the configuration is not in effect inside: the author is {email}");

    let (mut with, mut without) = (timed(sbx(&full, &["/bin/true"])?), timed(sbx(&empty, &["/bin/true"])?));
    let row = |(work, pace)| {
        let [with, without] = interleave(pace, [&mut with, &mut without])?;
        let row = Row::new(format!("{work}, with a full git configuration"), "ms", with);
        Ok(row.beside("none", without).target(Target::AtMost(1.1)))
    };
    start::paces(setting).into_iter().map(row).collect()
}

fn configure(home: &Path) -> Result<()> {
    let aliases: String = (1..=ALIASES).map(|count| format!("    last{count} = log --oneline -{count}\n")).collect();
    fs::create_dir(home.join(".githooks"))?;
    for (name, content) in [
        (".gitconfig", CONFIG),
        (".gitconfig.aliases", &format!("[alias]\n{aliases}")),
        (".gitconfig.hobby", "[user]\n    email = ada@hobby.test\n"),
        (".gitconfig.work", &format!("[user]\n    email = {WORK_EMAIL}\n")),
        (".gitignore", ".env\n*.swp\n.DS_Store\n"),
        (".gitattributes", "*.psd filter=lfs -text\n*.txt filter=tabs\n"),
        (".githooks/pre-commit", "#!/bin/sh\nexec git diff --cached --check\n"),
    ] {
        fs::write(home.join(name), content)?;
    }
    Ok(fs::set_permissions(home.join(".githooks/pre-commit"), fs::Permissions::from_mode(0o755))?)
}
