//! Building the programs, after installing the Debian packages that the build needs.

use std::path::PathBuf;

use anyhow::Result;

use crate::packages;
use crate::shell::Run;
use crate::workspace::{cargo, target_dir};

/// Builds `sandboxd` and `sbx` for release, and returns their directory.
pub fn release() -> Result<PathBuf> {
    programs("release")
}

/// As `release`, with link-time optimization, for packages.
pub fn lto() -> Result<PathBuf> {
    programs("lto")
}

/// Builds the programs, tests and examples, and returns the programs' directory.
///
/// With all targets at once, dependencies have the features that `cargo test` gives them, and are built once.
pub fn debug() -> Result<PathBuf> {
    packages::install(&[packages::BUILD])?;
    cargo().args(["build", "--workspace", "--all-targets"]).run()?;
    Ok(target_dir()?.join("debug"))
}

fn programs(profile: &str) -> Result<PathBuf> {
    packages::install(&[packages::BUILD])?;
    cargo().args(["build", "--profile", profile, "--package=sandboxd", "--package=sbx"]).run()?;
    Ok(target_dir()?.join(profile))
}
