//! `sbx cp`: reads its arguments, and chooses the direction.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail, ensure};

use super::remote::{Link, Remote};
use super::transfer::Transfer;
use super::{copy_in, copy_out};
use crate::context::Context;
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "One side is SANDBOX:PATH, where PATH is absolute or from the workspace. Write a local name \
    with a colon as ./a:b.\nIf DESTINATION is a directory, the copy goes into it. DIR/. copies what is in DIR.")]
pub struct Cp {
    /// A file or directory: PATH or SANDBOX:PATH
    source: OsString,
    /// SANDBOX:PATH or PATH
    destination: OsString,
    /// If SOURCE itself is a symbolic link, copy what it leads to
    #[arg(short = 'L', long)]
    follow: bool,
}

impl Cp {
    pub fn run(self, context: &Context) -> Result<()> {
        let (source, destination) = (self.source.as_bytes(), self.destination.as_bytes());
        ensure!(!source.is_empty() && !destination.is_empty(), "a path is empty; the current directory is `.`");
        let link = if self.follow { Link::Follow } else { Link::Keep };
        let start = |sandbox| Remote::open(context, sandbox).map(Transfer::new);
        let totals = match (in_sandbox(source), in_sandbox(destination)) {
            (None, Some((sandbox, destination))) => copy_in::copy(start(sandbox)?, source, link, destination)?,
            (Some((sandbox, source)), None) => copy_out::copy(start(sandbox)?, source, link, destination)?,
            (None, None) => bail!("neither path is in a sandbox; write one as SANDBOX:PATH"),
            _ => bail!("both paths are in a sandbox; copy out and then in, or write a local name as ./NAME"),
        };
        if context.json { output::json(&totals) } else { Ok(()) }
    }
}

fn in_sandbox(argument: &[u8]) -> Option<(String, &[u8])> {
    let colon = argument.iter().position(|byte| *byte == b':')?;
    let sandbox = str::from_utf8(&argument[..colon]).ok().filter(|name| !name.is_empty() && !name.contains('/'))?;
    let path = &argument[colon + 1..];
    Some((sandbox.to_owned(), if path.is_empty() { b"." } else { path }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_before_any_slash_names_a_sandbox() {
        assert_eq!(in_sandbox(b"box:a:b"), Some(("box".into(), &b"a:b"[..])));
        assert_eq!(in_sandbox(b"box:"), Some(("box".into(), &b"."[..])));
        for local in ["./a:b", "/a:b", ":a", "a"] {
            assert_eq!(in_sandbox(local.as_bytes()), None, "{local}");
        }
    }
}
