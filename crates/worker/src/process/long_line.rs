//! Gets a command line to its shell when it is too long to be the argument of `-c`.
//!
//! The line waits in a sealed file in memory, so no command can change what the gate has judged. The shell gets a short
//! line in its place, which needs only POSIX built-ins: it loads the file, closes it, and evaluates the text. So `$0`,
//! `$#`, line numbers, standard input and the open descriptors are those of `sh -c`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use rustix::fs::{MemfdFlags, SealFlags};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use crate::limits::ARGUMENT_BYTES;

/// The descriptors that every shell can close. dash reads only one digit.
const NUMBERS: RangeInclusive<u16> = 3..=9;
/// The text is loaded in pieces, because bash's time for a word is quadratic in its quotes under a UTF-8 locale.
const PIECE_BYTES: usize = 2 << 10;

/// What to give `-c` so that it runs `line`. If that needs a file, it is added to the command's `descriptors`.
pub fn fit(line: &str, descriptors: &mut BTreeMap<u16, OwnedFd>) -> Result<String> {
    if line.len() < ARGUMENT_BYTES {
        return Ok(line.to_owned());
    }
    let number = { NUMBERS }.find(|number| !descriptors.contains_key(number)).ok_or_else(|| {
        Error::limit(format!(
            "a command line of {} KiB or more needs a free descriptor below 10; relay one fewer of those",
            ARGUMENT_BYTES >> 10
        ))
    })?;
    let pieces = Vec::from_iter(pieces(line));
    descriptors.insert(number, as_parameters(&pieces).step("store the command line")?);
    let parameters = String::from_iter((1..=pieces.len()).map(|position| format!("${{{position}}}")));
    // bash reads `BASH_ENV` first, which may close that descriptor or put another there.
    let load = format!("[ -f /proc/self/fd/{number} ] && . /proc/self/fd/{number}");
    let check = format!(
        r#": "${{{}?a long command line needs descriptor {number}, so leave it alone in BASH_ENV}}""#,
        pieces.len()
    );
    Ok(format!(r#"{load}; {check}; exec {number}<&-; eval "set --;{parameters}""#))
}

fn pieces(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let piece;
        (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

/// A script that makes `pieces` the shell's positional parameters.
fn as_parameters(pieces: &[&str]) -> io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create("command", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let mut script = BufWriter::new(File::from(file));
    script.write_all(b"set --")?;
    pieces.iter().try_for_each(|piece| write!(script, " '{}'", piece.replace('\'', r"'\''")))?;
    let file = script.into_inner()?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file.into())
}
