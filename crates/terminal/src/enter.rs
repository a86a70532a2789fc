//! Turns the line ends of a text into the Enter key. It does no I/O.
//!
//! A keyboard sends CR, which the kernel turns into LF, or not, by the modes in force when it arrives and not by those
//! in force when it is read. So a CR that is typed ahead in raw mode ends no line for a program that reads lines.

use memchr::memmem;
use rustix::termios::{InputModes, LocalModes};

const PASTE_START: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";

/// How Enter is typed under a terminal's modes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Enter {
    /// The program gets LF from a keyboard too, or would get no line end at all.
    LineFeed,
    /// The program takes every key as it comes.
    Return,
    /// The modes of a line editor, which takes either, and leaves lines that are typed ahead to the command it starts.
    ReturnIfAwaited,
}

/// A part of a text, up to and with one Enter.
pub struct Line<'a> {
    pub text: &'a [u8],
    /// `\n`, `\r\n`, or nothing for the last.
    pub end: &'a [u8],
}

impl Enter {
    pub fn under(input: InputModes, local: LocalModes) -> Self {
        if input.contains(InputModes::IGNCR) {
            Self::LineFeed
        } else if input.contains(InputModes::INLCR) {
            Self::Return
        } else if input.contains(InputModes::ICRNL) || local.contains(LocalModes::ICANON) {
            Self::LineFeed
        } else if local.contains(LocalModes::ISIG) {
            Self::ReturnIfAwaited
        } else {
            Self::Return
        }
    }
}

/// Cuts a text at each Enter. A line end inside a bracketed paste is content, and no key.
pub fn lines(mut rest: &[u8]) -> impl Iterator<Item = Line<'_>> {
    std::iter::from_fn(move || {
        let length = line_length(rest);
        let line = rest.split_off(..length.unwrap_or(rest.len())).filter(|line| !line.is_empty())?;
        let end = length.map_or(0, |_| if line.ends_with(b"\r\n") { 2 } else { 1 });
        let (text, end) = line.split_at(line.len() - end);
        Some(Line { text, end })
    })
}

/// The keys for a text: its first Enter is `first`, and the others are `later`.
pub fn keys(text: &[u8], first: u8, later: u8) -> Vec<u8> {
    let mut keys = Vec::with_capacity(text.len());
    for (index, line) in lines(text).enumerate() {
        keys.extend(line.text);
        keys.extend(line.end.first().map(|_| if index == 0 { first } else { later }));
    }
    keys
}

/// How many bytes of a text the first `count` of its [`keys`] stand for.
pub fn bytes_typed(text: &[u8], mut count: usize) -> usize {
    let typed = |line: Line| {
        let keys = count.min(line.text.len() + 1);
        count -= keys;
        if keys > line.text.len() { line.text.len() + line.end.len() } else { keys }
    };
    lines(text).map(typed).sum()
}

/// The length of a text through its first Enter.
fn line_length(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr::memchr2(b'\n', PASTE_START[0], &text[at..])?;
        match &text[at..] {
            [b'\n', ..] => return Some(at + 1),
            rest if rest.starts_with(PASTE_START) => at += memmem::find(rest, PASTE_END)?,
            _ => at += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_end_is_one_key() {
        for (text, wanted) in [
            ("", ""),
            ("a", "a"),
            ("a\nb\r\n\nc", "a1b22c"),
            ("a\r\r\n\rb", "a\r1\rb"),
            ("\x1b[A\n", "\x1b[A1"),
            ("\x1b[200~a\r\nb\n\x1b[201~\n", "\x1b[200~a\r\nb\n\x1b[201~1"),
            ("\n\x1b[200~a\n", "1\x1b[200~a\n"),
        ] {
            assert_eq!(keys(text.as_bytes(), b'1', b'2'), wanted.as_bytes(), "{text:?}");
            assert_eq!(bytes_typed(text.as_bytes(), wanted.len()), text.len(), "{text:?}");
        }
    }

    #[test]
    fn a_short_write_is_counted_in_the_callers_bytes() {
        assert_eq!([0, 1, 2, 3, 4, 5].map(|count| bytes_typed(b"a\r\nb\nc", count)), [0, 1, 3, 4, 5, 6]);
    }
}
