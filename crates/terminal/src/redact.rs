//! Masks secrets in the output before anything else sees it, for when the terminal or the program repeats them.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::time::Duration;

use memchr::memmem;
use sandboxd_output::Scanner;

use crate::limits::SECRETS;
use crate::shell::{self, MARK};

/// A secret shorter than this would be found all over the output, so it is masked only as the very next output.
const DISTINCT_BYTES: usize = 4;

#[derive(Default)]
pub struct Redactor {
    secrets: VecDeque<Vec<u8>>,
    /// Output that may be the start of a secret.
    held: Vec<u8>,
    echo_due: bool,
    /// While this is set, all text is masked until the end of the line, and escape sequences are left whole.
    blanking: Option<(Scanner, LineEnd)>,
}

/// What shows that a shell's editor has finished repeating a line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LineEnd {
    LineFeed,
    /// The mark of the line's start, or of the next prompt. An editor may print line feeds as it draws.
    Mark,
}

impl Redactor {
    /// For input that is about to be echoed.
    pub fn add_echoed(&mut self, input: &[u8]) {
        self.echo_due |= self.add(input, 1);
    }

    /// For input that the terminal does not show, but the program may print.
    pub fn add_unseen(&mut self, input: &[u8]) {
        self.add(input, DISTINCT_BYTES);
    }

    /// For a line that a shell's editor is about to repeat, which may wrap it, scroll it or draw it again.
    pub fn blank_line(&mut self, end: LineEnd) {
        self.blanking = Some((Scanner::default(), end));
    }

    fn blank(&mut self, bytes: &mut [u8]) {
        for byte in bytes {
            let Some((scanner, end)) = &mut self.blanking else { return };
            let (was_in_sequence, mut has_ended) =
                (scanner.is_in_sequence(), *end == LineEnd::LineFeed && *byte == b'\n');
            scanner.feed(&[*byte], &mut |token| has_ended |= shell::follows_line(token));
            // A byte beyond ASCII breaks a sequence off, and is text.
            if *byte >= b'!' && !scanner.is_in_sequence() && !(was_in_sequence && byte.is_ascii()) {
                *byte = b'*';
            }
            self.blanking.take_if(|_| has_ended);
        }
    }

    fn add(&mut self, input: &[u8], shortest: usize) -> bool {
        let mut added = false;
        for line in input.split(|byte| matches!(byte, b'\n' | b'\r')).filter(|line| line.len() >= shortest) {
            self.secrets.retain(|secret| secret != line);
            if self.secrets.len() == SECRETS {
                self.secrets.pop_front();
            }
            self.secrets.push_back(line.to_vec());
            added = true;
        }
        added
    }

    /// The output that can be shown now.
    pub fn filter<'a>(&mut self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        if self.secrets.is_empty() && self.blanking.is_none() {
            return bytes.into();
        }
        let original = [&self.held, bytes].concat();
        let fresh = self.held.len();
        let mut shown = original.clone();
        let mut hold_from = original.len();
        let mut masked = Vec::new();
        self.secrets.retain(|secret| {
            let distinct = secret.len() >= DISTINCT_BYTES;
            let found = memmem::find_iter(&original, secret).take_while(|&start| distinct || start == 0);
            masked.extend(found.map(|start| start..start + secret.len()));
            let partial = (original.len().saturating_sub(secret.len() - 1)..original.len())
                .find(|&start| (distinct || start == 0) && secret.starts_with(&original[start..]));
            hold_from = hold_from.min(partial.unwrap_or(hold_from));
            distinct || partial.is_some()
        });
        self.blank(&mut shown[fresh..]);
        for range in masked.into_iter().filter(|range| !is_in_mark(&original, range.start)) {
            shown[range].fill(b'*');
            self.echo_due = false;
        }
        self.held = shown.split_off(hold_from);
        shown.into()
    }

    /// How long a silence shows that the held output is not the start of a secret. `None` if nothing is held.
    pub fn patience(&self) -> Option<Duration> {
        (!self.held.is_empty()).then(|| Duration::from_millis(if self.echo_due { 1000 } else { 50 }))
    }

    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }
}

/// Whether a byte is in one of a shell's marks, before any directory. A PIN can turn up there by chance.
fn is_in_mark(output: &[u8], index: usize) -> bool {
    let near = index.saturating_sub(64);
    let start = output[near..=index].iter().rposition(|byte| matches!(byte, 0x1b | 0x07 | b'/'));
    start
        .and_then(|start| output[near + start..].strip_prefix(b"\x1b]"))
        .is_some_and(|rest| rest.starts_with(MARK.as_bytes()))
}
