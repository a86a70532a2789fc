//! `cargo xtask docs`: keeps the generated files in `docs/` equal to what the protocol's types say.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::Run;
use crate::workspace;

/// Each file, and the argument with which the generator prints it.
const FILES: [(&str, &str); 2] = [("docs/protocol-reference.md", "markdown"), ("docs/protocol.schema.json", "schema")];

#[derive(clap::Args)]
pub struct Options {
    /// Write nothing, and fail if a file is out of date
    #[arg(long)]
    pub check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    workspace::cargo().args(["build", "--quiet", "--workspace", "--example=reference"]).run()?;
    let generator = workspace::target_dir()?.join("debug/examples/reference");
    for (name, format) in FILES {
        let (path, text) = (workspace::root().join(name), Command::new(&generator).arg(format).read()? + "\n");
        if fs::read_to_string(&path).is_ok_and(|old| old == text) {
            continue;
        }
        ensure!(!options.check, "{name} is out of date; run `cargo xtask docs`");
        fs::write(&path, text).with_context(|| format!("write {name}"))?;
        println!("wrote {name}");
    }
    Ok(())
}
