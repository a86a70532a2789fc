//! A file's lines as results and errors show them. Nothing here does I/O.

use rustix::io::Errno;
use sandboxd_protocol::text;

use crate::limits::SHOWN_LINE_BYTES;
use crate::resolve::{Failure, Result};

/// The byte order mark of UTF-8.
pub const BOM: &[u8] = "\u{feff}".as_bytes();

pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix(BOM).unwrap_or(text)
}

/// Each line with its ending.
pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    text.split_inclusive(|byte| *byte == b'\n')
}

pub fn without_ending(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r\n").or_else(|| line.strip_suffix(b"\n")).unwrap_or(line)
}

/// A line without its ending. Of a long one, the part around the byte at `focus`, with `…` at each cut.
pub fn show(line: &[u8], focus: usize) -> String {
    let line = without_ending(line);
    let boundary = |at: usize| at + line[at..].iter().take(3).take_while(|byte| text::is_continuation(**byte)).count();
    let start = focus.saturating_sub(SHOWN_LINE_BYTES / 4).min(line.len().saturating_sub(SHOWN_LINE_BYTES));
    let end = boundary(line.len().min(start + SHOWN_LINE_BYTES));
    let (before, start) = if start > 0 { ("…", boundary(start)) } else { ("", 0) };
    format!("{before}{}{}", String::from_utf8_lossy(&line[start..end]), if end < line.len() { "…" } else { "" })
}

/// Cutting UTF-16 at a byte `\n`, or putting UTF-8 into it, gives nonsense.
pub fn refuse_utf16(start: &[u8]) -> Result<()> {
    match start {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            Err(Failure::new(Errno::ILSEQ, "it is UTF-16 and not UTF-8, so convert it with `iconv -f UTF-16 -t UTF-8`"))
        }
        _ => Ok(()),
    }
}
