//! `cargo xtask freeze`: records this version's interface and samples of its stored formats, for the tests to hold
//! every later version to. It never replaces a release that is frozen.

mod crates;
mod syntax;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run};
use crate::{python, test, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run() -> Result<()> {
    let home = workspace::root().join("tests/tests/released");
    let release = home.join(VERSION);
    ensure!(!release.exists(), "{VERSION} is frozen already; raise the version in Cargo.toml first");
    let source = crates::source(&documentation()?)?;
    fs::create_dir(&release).and_then(|()| fs::write(release.join("crates.rs"), source)).context("write crates.rs")?;
    let mut lister = Command::new(python::tools()?.join("python"));
    let names = lister.arg("-B").arg(python::client_dir().join("tests/public_names.py")).read()?;
    fs::write(release.join("python.txt"), names + "\n").context("write python.txt")?;
    let written = test::freeze(&release);
    // The tests write as root.
    shell::as_root("chown")?.arg("--recursive").arg("--reference").arg(&home).arg(&release).run()?;
    written.with_context(|| format!("remove {} before you try again", release.display()))?;

    let list = home.join("interface/crates.rs");
    let module = format!("\nmod v{} {{\n    include!(\"../{VERSION}/crates.rs\");\n}}\n", VERSION.replace('.', "_"));
    fs::write(&list, fs::read_to_string(&list)? + &module).context("add the release to interface/crates.rs")?;
    println!("wrote {}; run `cargo xtask test`, and commit it", release.display());
    Ok(())
}

/// Rustdoc's JSON of the public crates. The format is unstable, which is why only this task reads it.
fn documentation() -> Result<Vec<serde_json::Value>> {
    let target = workspace::target_dir()?.join("freeze");
    let mut cargo = workspace::cargo();
    cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json");
    cargo.args(["doc", "--no-deps", "--all-features", "--package=sandboxd-protocol", "--package=sandboxd-client"]);
    cargo.arg("--target-dir").arg(&target).run()?;
    let read = |name| Ok(serde_json::from_slice(&fs::read(target.join(format!("doc/{name}.json")))?)?);
    ["sandboxd_protocol", "sandboxd_client"].into_iter().map(read).collect()
}
