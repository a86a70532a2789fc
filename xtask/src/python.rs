//! Virtual environments, and the tools that check the Python client.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::Run;
use crate::{packages, workspace};

/// Pinned, so that a new release of one cannot fail a commit that passed.
const TOOLS: [&str; 4] = ["griffelib==2.3.0", "pytest==9.2.0", "ruff==0.17.8", "uv==0.13.15"];

pub fn client_dir() -> PathBuf {
    workspace::root().join("clients/python")
}

/// Makes one in `dir` with Debian's Python, and returns where its programs are.
pub fn virtualenv(dir: &Path) -> Result<PathBuf> {
    packages::install(&[packages::PYTHON])?;
    Command::new("/usr/bin/python3").args(["-m", "venv", "--clear"]).arg(dir).run()?;
    Ok(dir.join("bin"))
}

/// The programs of a lasting environment that has the tools, and the client as it is in the checkout.
pub fn tools() -> Result<PathBuf> {
    lasting("python", &format!("{TOOLS:?}"), |programs| {
        let mut pip = Command::new(programs.join("pip"));
        pip.args(["install", "--quiet", "--no-compile"]).args(TOOLS).arg("--editable").arg(client_dir()).run()
    })
}

/// As [`tools`], with the frameworks that the adapters are for, and mypy.
pub fn frameworks() -> Result<PathBuf> {
    let (uv, pins) = (tools()?.join("uv"), client_dir().join("conformance/requirements.txt"));
    lasting("frameworks", &fs::read_to_string(&pins)?, |programs| {
        let mut install = Command::new(uv);
        install.args(["pip", "install", "--quiet", "--no-deps", "--python"]).arg(programs.join("python"));
        install.arg("--requirements").arg(&pins).arg("--editable").arg(client_dir()).run()?;
        // Compiling everything would take longer than the suites, and compiling nothing would cost each Ray actor.
        let used = "import pytest, ray._private.workers.default_worker, ray.cluster_utils, sandboxd.ray";
        Command::new(programs.join("python")).args(["-c", used]).run()
    })
}

/// An environment that is made again only when `pins` or the client's metadata change.
fn lasting(name: &str, pins: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let dir = workspace::target_dir()?.join("tools").join(name);
    let wanted = format!("{pins} {dir:?}\n{}", fs::read_to_string(client_dir().join("pyproject.toml"))?);
    if fs::read_to_string(dir.join("made-from")).ok().as_ref() != Some(&wanted) {
        install(&virtualenv(&dir)?)?;
        fs::write(dir.join("made-from"), wanted)?;
    }
    Ok(dir.join("bin"))
}
