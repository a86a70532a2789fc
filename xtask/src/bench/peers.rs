//! bubblewrap, runc and sandlock, each with grants like the default profile's: the system read-only, the workspace writable.
//!
//! All do less work than we do. None gets the user's toolchains or settings. bubblewrap and runc have no seccomp filter
//! or Landlock, and sandlock has no namespaces or cgroups.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::setting::Setting;
use crate::shell::{self, Run};
use crate::workspace;

pub const BWRAP: &str = "`bwrap --unshare-all`";
pub const SANDLOCK_VERSION: &str = "0.9.0";

const SYSTEM: [&str; 7] = ["/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib64"];

pub fn bwrap(setting: &Setting, program: &[&str]) -> Result<Command> {
    bwrap_in(setting, &setting.workspace, program)
}

pub fn bwrap_in(setting: &Setting, workspace: &Path, program: &[&str]) -> Result<Command> {
    let mut command = setting.command("bwrap")?;
    command.args(["--unshare-all", "--die-with-parent", "--new-session"]);
    for dir in system() {
        match fs::read_link(dir) {
            Ok(target) => command.arg("--symlink").arg(target).arg(dir),
            Err(_) => command.args(["--ro-bind", dir, dir]),
        };
    }
    command.args(["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind"]).args([workspace; 2]);
    command.arg("--").args(program).current_dir(workspace);
    Ok(command)
}

pub fn runc(setting: &Setting, program: &[&str]) -> Result<Command> {
    let bundle = setting.scratch().join("bundle");
    fs::create_dir_all(bundle.join("rootfs"))?;
    let rootless = (!shell::is_root()).then_some("--rootless");
    runc_program(setting)?.arg("spec").args(rootless).current_dir(&bundle).run()?;

    let mut config: Value = serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?;
    config["process"]["args"] = json!(program);
    config["process"]["terminal"] = json!(false);
    let bind = |dir: Value, access| json!({ "source": dir, "destination": dir, "options": ["rbind", access] });
    let mounts = config["mounts"].as_array_mut().context("runc's spec has no mounts")?;
    for dir in system() {
        match fs::read_link(dir) {
            Ok(target) => std::os::unix::fs::symlink(target, bundle.join(format!("rootfs{dir}")))?,
            Err(_) => mounts.push(bind(json!(dir), "ro")),
        }
    }
    mounts.push(json!({ "source": "tmpfs", "destination": "/tmp", "type": "tmpfs" }));
    mounts.push(bind(json!(setting.workspace), "rw"));
    fs::write(bundle.join("config.json"), config.to_string())?;
    runc_in(setting, &bundle)
}

pub fn runc_in(setting: &Setting, bundle: &Path) -> Result<Command> {
    let mut command = runc_program(setting)?;
    command.arg("--root").arg(setting.scratch().join("runc")).current_dir(bundle);
    command.args(["run", &format!("sbx-bench-{}", std::process::id())]);
    Ok(command)
}

fn runc_program(setting: &Setting) -> Result<Command> {
    setting.command(shell::find("runc").unwrap_or("/usr/sbin/runc".into()))
}

/// The first call builds its makers' crate, without the features that a plain start does not use.
pub fn sandlock(setting: &Setting, program: &[&str]) -> Result<Command> {
    // A quick run's figures mean nothing, so it takes the build that is quicker to make.
    let (name, profile) = setting.size(("sandlock", "--profile=release"), ("sandlock-debug", "--profile=dev"));
    let root = workspace::target_dir()?.join("tools").join(name);
    let mut install = workspace::cargo();
    install.args(["install", "--quiet", "--locked", "--no-default-features", profile, "--root"]).arg(&root);
    install.arg(format!("sandlock-cli@{SANDLOCK_VERSION}")).run()?;

    let mut command = setting.command(root.join("bin/sandlock"))?;
    command.arg("run").args(system().flat_map(|dir| ["-r", dir])).arg("-w").arg(&setting.workspace);
    command.arg("--").args(program);
    Ok(command)
}

fn system() -> impl Iterator<Item = &'static str> {
    SYSTEM.into_iter().filter(|dir| Path::new(dir).exists())
}
