//! `cargo xtask cross`: type-checks both programs for AArch64, which also compiles the seccomp filters for it.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::Run;
use crate::{conda, packages, workspace};

const TARGET: &str = "aarch64-unknown-linux-gnu";
/// The newest for which conda-forge has that standard library. It may be older than the one that we name.
const RELEASE: &str = "1.94";

pub fn run() -> Result<()> {
    packages::install(&[packages::BUILD, packages::CROSS])?;
    let mut cargo = workspace::cargo();
    cargo.args(["check", "--locked", "--package=sandboxd", "--package=sbx", "--target", TARGET]);
    cargo.arg("--target-dir").arg(workspace::target_dir()?.join("cross"));
    let library = Command::new("rustc").args(["--print=target-libdir", "--target", TARGET]).read()?;
    if !Path::new(&library).exists() {
        let toolchain =
            conda::environment("cross", &[&format!("rust={RELEASE}"), &format!("rust-std-{TARGET}={RELEASE}")])?;
        let toolchain =
            toolchain.with_context(|| format!("run `rustup target add {TARGET}`, or install micromamba"))?;
        cargo.env("RUSTC", toolchain.join("rustc")).arg("--ignore-rust-version");
    }
    cargo.run()
}
