//! Finds, in the clean text, the echo of lines that were sent, so that patterns can pass over it.
//!
//! The kernel repeats a line at once. A line editor repeats it after its prompt, perhaps wrapped or redrawn many
//! times. A line typed before an editor starts to read is repeated by both.

use std::collections::VecDeque;
use std::ops::Range;

use memchr::memmem;
use serde::{Deserialize, Serialize};

use crate::limits::{KNOWN_ECHOES, PENDING_ECHOES};
use crate::transcript::Transcript;

/// How many comparisons of a line sent with a line of output may fail before the search is given up.
const PATIENCE: usize = 50_000;
/// How much of a line of output is looked at, and how long a line sent may be.
const LINE_BYTES: usize = 64 << 10;
/// How much of a line must be repeated unbroken, to tell where its echo starts.
const HEAD_BYTES: usize = 4;
/// How many lines are looked for again if their echo is drawn over.
const REDRAWN_LINES: usize = 32;
/// IPython's prompt for a further row, which blanks may follow.
const INDENTED_PROMPT: &[u8] = b" ...:";
const PROMPT_ENDS: [&[u8]; 8] = [b"$ ", b"# ", b"> ", b"% ", b") ", b"]: ", b"... ", "\u{276f} ".as_bytes()];

/// Who is going to repeat a line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Echoer {
    Kernel,
    Editor,
    /// Nobody was reading, so an editor may yet repeat what the kernel has.
    KernelThenEditor,
    /// Echo was off and nobody was reading. The kernel repeats the line too, if echo is on by the time it gets to it.
    EditorOrBoth,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Echoes {
    /// A line that has not been ended yet.
    typing: Option<Sent>,
    pending: VecDeque<Sent>,
    known: VecDeque<Echo>,
    /// The last lines that were found, each with the end of its echo.
    found: VecDeque<(Sent, u64)>,
    /// The last line of output so far.
    line: Vec<u8>,
    /// For each unbroken piece of that line, its index there and its offset.
    pieces: Vec<(usize, u64)>,
    /// The clean text has been taken up to here.
    taken: u64,
    failures: usize,
    /// The screen's width.
    columns: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Echo {
    /// Where it is, without a line end.
    pub text: Range<u64>,
    /// Whether a line end comes right after it.
    pub ends_line: bool,
}

#[derive(Serialize, Deserialize)]
struct Sent {
    text: Vec<u8>,
    /// Whether `text` is all that was typed: nothing was erased, cut off or left out.
    is_verbatim: bool,
    from: u64,
    echoer: Echoer,
}

impl Echoes {
    /// Notes input that was sent when the clean text ended at `offset`.
    pub fn sent(&mut self, input: &[u8], mut echoer: Echoer, offset: u64) {
        self.failures = 0;
        for &byte in input {
            let line =
                self.typing.get_or_insert_with(|| Sent { text: Vec::new(), is_verbatim: true, from: offset, echoer });
            match byte {
                b'\n' | b'\r' => {
                    if let Some(line) = self.typing.take().filter(|line| !line.text.is_empty()) {
                        if self.pending.len() >= PENDING_ECHOES {
                            self.pending.pop_front();
                        }
                        self.pending.push_back(Sent { echoer, ..line });
                    }
                    // That line may start an editor, which would read the next.
                    if echoer == Echoer::Kernel {
                        echoer = Echoer::KernelThenEditor;
                    }
                }
                0x08 | 0x7f => {
                    line.text.pop();
                    line.is_verbatim = false;
                }
                b'\t' => line.is_verbatim = false,
                ..0x20 => self.typing = None,
                _ if line.text.len() < LINE_BYTES / 8 => line.text.push(byte),
                _ => line.is_verbatim = false,
            }
        }
    }

    /// Takes the text that was just added to the transcript.
    pub fn follow(&mut self, transcript: &Transcript, added: &[u8]) {
        let end = transcript.clean.end();
        self.columns = transcript.columns.into();
        if let Some(part) = transcript.retracted.after(self.taken).filter(|part| part.start < self.taken) {
            self.go_back(transcript.line_start(part.start));
        }
        for piece in transcript.retracted.left_of(self.taken.max(transcript.clean.tail_start())..end) {
            self.taken = piece.start;
            match added.len().checked_sub((end - piece.start) as usize) {
                Some(start) => self.output(&added[start..][..(piece.end - piece.start) as usize]),
                None => self.output(&transcript.clean.copy(piece)),
            }
        }
        self.taken = end;
    }

    /// Forgets the output from the line that starts at `offset` on. The kernel repeats nothing twice, so its echoes stay
    /// where they were, and what a program draws over them is output.
    fn go_back(&mut self, offset: u64) {
        let kernels = self.found.iter().rfind(|(sent, _)| sent.echoer == Echoer::Kernel);
        let redrawn_from = kernels.map_or(offset, |(_, end)| offset.max(end + 1));
        while self.known.pop_back_if(|echo| echo.text.end >= redrawn_from).is_some() {}
        while let Some((sent, end)) = self.found.pop_back_if(|(_, end)| *end >= redrawn_from) {
            // What was left of it for the next row is part of it again.
            self.pending.pop_front_if(|left| left.from == end && sent.text.ends_with(&left.text));
            self.pending.push_front(sent);
        }
        self.skip(0);
        self.taken = offset;
    }

    fn output(&mut self, mut text: &[u8]) {
        while !self.pending.is_empty()
            && let Some(end) = memchr::memchr(b'\n', text)
        {
            self.extend_line(&text[..end]);
            self.judge_line();
            self.skip(1);
            text = &text[end + 1..];
        }
        if let Some(end) = memchr::memrchr(b'\n', text) {
            self.skip(end + 1);
            text = &text[end + 1..];
        }
        self.extend_line(text);
    }

    /// The echoes that end after `offset`.
    pub fn after(&self, offset: u64) -> impl Iterator<Item = &Echo> {
        self.known.range(self.known.partition_point(|echo| echo.text.end <= offset)..)
    }

    /// Where text starts that may turn out to be an echo once its line is complete.
    pub fn undecided(&self) -> Option<u64> {
        let starts = self.pending.iter().filter_map(|sent| {
            let tail = self.line.len().saturating_sub(HEAD_BYTES)..self.line.len();
            let begun = |start: &usize| sent.text.starts_with(&self.line[*start..]) && self.may_start(sent, *start);
            // So long a line is not mistaken for other output, and its echo may be wrapped or redrawn.
            let long = sent.text.len() > 2 * HEAD_BYTES;
            self.start_of(sent).filter(|start| long || begun(start)).or_else(|| tail.into_iter().find(begun))
        });
        starts.min().map(|start| self.offset(start))
    }

    fn judge_line(&mut self) {
        let found = self.pending.iter().enumerate().find_map(|(index, sent)| {
            let start = self.start_of(sent)?;
            let mut rest = self.line[start..].iter();
            let is_whole = sent.text.iter().all(|byte| rest.any(|other| other == byte));
            // An editor that wraps a line itself goes on with it after a prompt in the next row.
            let fills_row = sent.echoer != Echoer::Kernel && self.line.len() + 1 >= self.columns.max(2 * HEAD_BYTES);
            let left = sent.text.strip_prefix(&self.line[start..]).filter(|_| fills_row);
            Some((index, start, if is_whole { Vec::new() } else { left?.trim_ascii_start().to_vec() }))
        });
        let Some((index, start, left)) = found else {
            self.failures += self.pending.len() * (1 + self.line.len() / 256);
            if self.failures > PATIENCE {
                self.pending.clear();
            }
            return;
        };
        let length = self.end_of(&self.pending[index], start);
        let end = self.offset(length);
        if self.known.len() == KNOWN_ECHOES {
            self.known.pop_front();
        }
        self.known.push_back(Echo { text: self.offset(start)..end, ends_line: length == self.line.len() });
        let may_be_kernels = match self.pending[index].echoer {
            Echoer::KernelThenEditor => true,
            Echoer::EditorOrBoth => !self.follows_prompt(start),
            Echoer::Kernel | Echoer::Editor => false,
        };
        match &mut self.pending[index] {
            sent if may_be_kernels && left.is_empty() => (sent.echoer, sent.from) = (Echoer::Editor, end),
            // Echoes come in order, so those of earlier lines will not come any more.
            _ => {
                self.found.extend(self.pending.drain(..=index).next_back().map(|sent| (sent, end)));
                self.found.drain(..self.found.len().saturating_sub(REDRAWN_LINES));
                if !left.is_empty() {
                    self.pending.push_front(Sent { text: left, is_verbatim: true, from: end, echoer: Echoer::Editor });
                }
            }
        }
    }

    fn start_of(&self, sent: &Sent) -> Option<usize> {
        let head = &sent.text[..sent.text.len().min(HEAD_BYTES)];
        memmem::find_iter(&self.line, head).find(|&start| self.may_start(sent, start))
    }

    /// An editor's echo takes the rest of the line. The kernel adds nothing to what was typed, and holds back the line
    /// end while its input queue is full, so what follows is the program's.
    fn end_of(&self, sent: &Sent, start: usize) -> usize {
        let is_kernels = matches!(sent.echoer, Echoer::Kernel | Echoer::KernelThenEditor);
        let rest = self.line[start..].strip_prefix(&sent.text[..]).filter(|_| is_kernels && sent.is_verbatim);
        // An editor may have turned the echo off just in time, and be redrawing. In raw mode the kernel shows a line
        // end as `^M` or `^J`, and the next line after it.
        let is_echo = |rest: &[u8]| memmem::find(rest, &sent.text).is_some() || matches!(rest, [b'^', b'M' | b'J', ..]);
        let output = rest.filter(|rest| !is_echo(rest));
        self.line.len() - output.map_or(0, <[u8]>::len)
    }

    fn may_start(&self, sent: &Sent, start: usize) -> bool {
        if self.offset(start) < sent.from {
            return false;
        }
        let at_once = match self.line[..start].strip_suffix(b"\r").unwrap_or(&self.line[..start]).len() {
            0 => self.offset(0) <= sent.from,
            before => self.offset(before - 1) < sent.from,
        };
        matches!(sent.echoer, Echoer::Kernel | Echoer::KernelThenEditor) || at_once || self.follows_prompt(start)
    }

    fn follows_prompt(&self, start: usize) -> bool {
        let before = &self.line[..start];
        PROMPT_ENDS.iter().any(|end| before.ends_with(end)) || before.trim_ascii_end().ends_with(INDENTED_PROMPT)
    }

    fn extend_line(&mut self, text: &[u8]) {
        if self.line.len() + text.len() > LINE_BYTES {
            self.skip(0);
        }
        if self.pieces.is_empty() || self.offset(self.line.len()) != self.taken {
            self.pieces.push((self.line.len(), self.taken));
        }
        self.line.extend_from_slice(text);
        self.taken += text.len() as u64;
    }

    /// Moves past the line so far and `more` bytes.
    fn skip(&mut self, more: usize) {
        self.taken += more as u64;
        self.line.clear();
        self.pieces.clear();
    }

    /// Where a byte of the line is in the clean text.
    fn offset(&self, index: usize) -> u64 {
        let before = &self.pieces[..self.pieces.partition_point(|(start, _)| *start <= index)];
        before.last().map_or(self.taken, |(start, offset)| offset + (index - start) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(input: &str, echoer: Echoer, output: &str, left: &str) {
        check_after("$ ", input, echoer, output, left);
    }

    /// Sends input after `prompt`, and checks what is left of the output without its echoes.
    #[track_caller]
    fn check_after(prompt: &str, input: &str, echoer: Echoer, output: &str, left: &str) {
        let (mut echoes, start) = (Echoes::default(), prompt.len() as u64);
        echoes.output(prompt.as_bytes());
        echoes.sent(input.as_bytes(), echoer, start);
        output.bytes().for_each(|byte| echoes.output(&[byte]));
        let kept = (start..).zip(output.chars()).filter(|(at, _)| !echoes.after(0).any(|echo| echo.text.contains(at)));
        assert_eq!(kept.map(|(_, character)| character).collect::<String>(), left);
    }

    #[test]
    fn a_second_line_may_reach_an_editor_that_the_first_starts() {
        check("python3\n6 * 7\n", Echoer::Kernel, "python3\n6 * 7\n>>> 6 * 7\n42\n", "\n\n>>> \n42\n");
    }

    #[test]
    fn a_line_typed_at_a_busy_editor_is_repeated_once_or_twice() {
        check_after("", "6 * 7\n", Echoer::EditorOrBoth, "6 * 7\n>>> 6 * 7\n42\n", "\n>>> \n42\n");
        check("word\n", Echoer::EditorOrBoth, "\n$ word\n> word\n", "\n$ \n> word\n");
    }

    #[test]
    fn output_on_the_line_of_the_kernels_echo_is_no_echo() {
        check("1234567\n", Echoer::Kernel, "1234567poked\n\n", "poked\n\n");
        check("1234567\n", Echoer::KernelThenEditor, "1234567poked\n\n$ 1234567\n", "poked\n\n$ \n");
        check("words\x7f\n", Echoer::Kernel, "words \n", "\n");
        check("word\n", Echoer::KernelThenEditor, "word\r$ word\n", "\n");
        check("first\rsecond\r", Echoer::Kernel, "first^Msecond^M\n", "\n");
        check("word\t\n", Echoer::Kernel, "word\t\n", "\n");
    }

    #[test]
    fn what_a_program_prints_of_its_input_is_no_echo() {
        check("cat\nping\n", Echoer::Editor, "cat\nping\n", "\nping\n");
        check("word\n", Echoer::Editor, "\ngot word\n", "\ngot word\n");
    }
}
