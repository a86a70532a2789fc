//! A home and repositories like a developer's, so that a start has as much to look at as it has in real use.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::setting::{self, Setting};
use crate::shell::Run;

const CACHES: [&str; 3] = [".cache/pip/http-v2", ".cargo/registry/cache", ".npm/_cacache/content-v2"];
const PROFILE: &str = "[filesystem]\nhide = [\".env\"]\n\n[env.set]\nPROJECT = \"bench\"\n";
const REPOSITORY: &str = r#"
git init --quiet --initial-branch=main
git remote add origin https://code.test/ada/project.git
echo TOKEN=dummy >.env
for dir in .github/workflows docs src/api src/model src/util tests; do
    mkdir -p $dir
    for name in one two three; do echo text >$dir/$name; done
    git add $dir
    git commit --quiet --message="Add $dir"
done
git update-ref refs/remotes/origin/main HEAD
git branch --quiet --set-upstream-to=origin/main
"#;

const ALIASES: usize = 40;
pub const WORK_EMAIL: &str = "ada@work.test";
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

/// Gives the setting's commands a home with settings, caches and programs, and makes its workspace a repository.
pub fn furnish(mut setting: Setting) -> Result<Setting> {
    let home = setting.home("home")?;
    configure_git(&home)?;
    CACHES.iter().try_for_each(|cache| setting::fill(&home.join(cache), 20))?;
    let programs = home.join(".local/bin");
    write_program(&programs.join("deploy"), "exec make deploy")?;
    write_program(&home.join(".local/share/linter/bin/lint"), "exec make lint")?;
    symlink("../share/linter/bin/lint", programs.join("lint"))?;

    let inherited = setting.variables.remove("PATH").unwrap_or_default();
    let path = std::env::join_paths([programs].into_iter().chain(std::env::split_paths(&inherited)))?;
    setting.variables.retain(|name, _| *name == "LANG");
    setting.variables.extend([("HOME", home.into()), ("PATH", path)]);
    setting.command("sh")?.args(["-ec", REPOSITORY]).run()?;
    Ok(setting)
}

/// As [`furnish`], with a trusted `sbx.toml`.
pub fn furnish_and_trust(setting: Setting) -> Result<Setting> {
    let setting = furnish(setting)?;
    trust(&setting, &setting.workspace)?;
    let seen =
        setting.sbx(&["run", "--", "sh", "-c", "echo $PROJECT $(git config user.email) $(command -v lint)"])?.read()?;
    let lint = setting.scratch().join("home/.local/bin/lint");
    ensure!(seen == format!("bench {WORK_EMAIL} {}", lint.display()), "a sandbox lacks some of the settings: {seen}");
    Ok(setting)
}

/// Makes `count` copies of a furnished workspace. Each has a trusted `sbx.toml`, and has never had a sandbox.
pub fn copies(setting: &Setting, name: &str, count: usize) -> Result<Vec<PathBuf>> {
    let copy = |index| {
        let copy = setting.scratch().join(format!("{name}-{index}"));
        setting.command("cp")?.arg("--archive").args([&setting.workspace, &copy]).run()?;
        trust(setting, &copy).map(|()| copy)
    };
    let copies = (0..count).map(copy).collect();
    // Otherwise the kernel would write them out during the measurement.
    rustix::fs::syncfs(fs::File::open(setting.scratch())?)?;
    copies
}

fn trust(setting: &Setting, workspace: &Path) -> Result<()> {
    fs::write(workspace.join("sbx.toml"), PROFILE)?;
    let said = setting.sbx(&["trust", "--yes"])?.current_dir(workspace).output()?;
    ensure!(said.status.success(), "trust sbx.toml: {}", String::from_utf8_lossy(&said.stderr));
    Ok(())
}

/// Includes, conditional includes, aliases, filters, hooks, and ignore and attributes files.
pub fn configure_git(home: &Path) -> Result<()> {
    let aliases: String = (1..=ALIASES).map(|count| format!("    last{count} = log --oneline -{count}\n")).collect();
    for (name, content) in [
        (".gitconfig", CONFIG),
        (".gitconfig.aliases", &format!("[alias]\n{aliases}")),
        (".gitconfig.hobby", "[user]\n    email = ada@hobby.test\n"),
        (".gitconfig.work", &format!("[user]\n    email = {WORK_EMAIL}\n")),
        (".gitignore", ".env\n*.swp\n.DS_Store\n"),
        (".gitattributes", "*.psd filter=lfs -text\n*.txt filter=tabs\n"),
    ] {
        fs::write(home.join(name), content)?;
    }
    write_program(&home.join(".githooks/pre-commit"), "exec git diff --cached --check")
}

fn write_program(path: &Path, line: &str) -> Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    fs::write(path, format!("#!/bin/sh\n{line}\n"))?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}
