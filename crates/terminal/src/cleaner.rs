//! Turns a terminal's output into the text that a person sees. It does no I/O.
//!
//! Most output only adds text. A line editor also moves the cursor back and draws again, so the last lines are kept,
//! and its moves are followed there. What it draws unchanged yields nothing. What it changes is retracted, and given
//! again from the first change on. A line that is simply begun again, as a progress bar's is, is a new version of it.
//!
//! The result depends only on the output, and not on how that is cut into tokens.

use sandboxd_output::Token;
use sandboxd_protocol::text::is_continuation;
use serde::{Deserialize, Serialize};

use crate::rows::Rows;

/// How far back a move is followed: a menu, or a long command line.
const REACH_BYTES: usize = 3 << 10;
/// How large that text may grow while it is edited.
const EDITED_BYTES: usize = 4 << 10;
/// The sequences that switch screens, without their last letter.
const ALTERNATE_SCREEN: [&[u8]; 3] = [b"\x1b[?47", b"\x1b[?1047", b"\x1b[?1049"];

/// Clean text, in which each `\r` ends text that has been drawn over.
#[derive(Default)]
pub struct Cleaned {
    pub text: Vec<u8>,
    /// The index of a `\r`, and how many bytes before it are retracted, not counting those retracted earlier. After any
    /// other `\r` comes a new version of its line.
    pub retractions: Vec<(usize, usize)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Cleaner {
    pub columns: u16,
    /// The end of the text that has been given and not retracted, as far as the cursor can go back.
    given: Vec<u8>,
    /// The same lines as they are on the screen, while they or the cursor differ from `given` and its end.
    rows: Option<Rows>,
    /// The last text that was given ends no line.
    mid_line: bool,
    /// The cursor has returned to the first column, and nothing else has happened since.
    returned: bool,
    /// The cursor has been moved within these lines, as only an editor does.
    is_edited: bool,
    /// The cursor's column is unknown until the next line.
    is_lost: bool,
    /// A program draws on the alternate screen, where the order of its text means little.
    is_full_screen: bool,
}

impl Cleaned {
    pub fn clear(&mut self) {
        self.text.clear();
        self.retractions.clear();
    }
}

impl Cleaner {
    pub fn new(columns: u16) -> Self {
        let (given, rows, [mid_line, returned, is_edited, is_lost, is_full_screen]) = Default::default();
        Self { columns, given, rows, mid_line, returned, is_edited, is_lost, is_full_screen }
    }

    pub fn push(&mut self, token: Token, out: &mut Cleaned) {
        match token.simplified() {
            Token::Text(text) => self.text(text, out),
            Token::Control(0x08) => self.edit(out, Rows::backspace),
            // A vertical tab and a form feed move down, and add no text.
            Token::Control(0x0b | 0x0c) => self.start_afresh(out),
            Token::Sequence(sequence) => self.sequence(sequence, out),
            Token::Control(_) | Token::Command(_) => {}
        }
    }

    /// Retracts what has been erased. Otherwise that waits, since an editor may draw the same again.
    pub fn finish(&mut self, out: &mut Cleaned) {
        if let Some(rows) = self.rows.take() {
            self.give_exactly(rows.text(), out);
        }
    }

    /// Gives the text behind the last change, which otherwise waits for the cursor's next move.
    pub fn flush(&mut self, out: &mut Cleaned) {
        if let Some(rows) = self.rows.take() {
            self.give_rest(&rows, out);
            self.keep(rows, out);
        }
    }

    /// A copy without the text that is out of reach.
    pub fn trimmed(&mut self) -> Self {
        self.forget_beyond(REACH_BYTES + 1);
        self.clone()
    }

    fn text(&mut self, mut text: &[u8], out: &mut Cleaned) {
        while let Some(&first) = text.first() {
            if self.returned && !matches!(first, b'\r' | b'\n') {
                self.write_after_return(out);
            }
            let taken = if self.rows.is_some() { self.draw(text, out) } else { self.append(text, out) };
            text = &text[taken..];
        }
    }

    /// Adds text at the end, up to where a line is written over. Returns how much it took.
    fn append(&mut self, text: &[u8], out: &mut Cleaned) -> usize {
        let (before, mut start) = (out.text.len(), 0);
        for end in memchr::memchr_iter(b'\r', text).chain([text.len()]) {
            if let piece @ [first, ..] = &text[start..end] {
                if self.returned && *first != b'\n' {
                    break;
                }
                out.text.extend_from_slice(piece);
                self.returned = false;
            }
            self.returned |= end < text.len();
            start = end + 1;
        }
        if let added @ [.., last] = &out.text[before..] {
            self.mid_line = *last != b'\n';
            if (self.is_edited || self.is_lost) && added.contains(&b'\n') {
                (self.is_edited, self.is_lost) = (false, false);
            }
            self.given.extend_from_slice(&added[added.len().saturating_sub(REACH_BYTES + 1)..]);
            self.forget_beyond(4 * REACH_BYTES);
        }
        start.min(text.len())
    }

    /// Draws the first character of `text`, and returns its length.
    fn draw(&mut self, text: &[u8], out: &mut Cleaned) -> usize {
        let Some(mut rows) = self.rows.take() else { return 0 };
        let length = 1 + text[1..].iter().take_while(|byte| is_continuation(**byte)).count();
        self.returned = text[0] == b'\r';
        match text[0] {
            b'\r' => rows.go_to_column(0),
            // The last version of a line stays, even if it was erased.
            b'\n' if !self.is_edited => return 0,
            b'\n' if rows.is_on_last_row() && self.given.strip_prefix(rows.text()) == Some(b"\n") => {
                self.is_edited = false;
                return length;
            }
            b'\n' if rows.is_on_last_row() => {
                self.give_exactly(rows.text(), out);
                return 0;
            }
            b'\n' => {
                rows.go_to_column(0);
                rows.down(1);
            }
            _ => {
                let end = rows.write(&text[..length]);
                if !self.given.starts_with(&rows.text()[..end]) {
                    self.give_exactly(&rows.text()[..end], out);
                }
            }
        }
        self.keep(rows, out);
        length
    }

    /// Decides what it means that text comes after a carriage return.
    fn write_after_return(&mut self, out: &mut Cleaned) {
        let is_plain = self.rows.is_none() && (!self.mid_line || !(self.is_edited || self.given.ends_with(b" ")));
        if !is_plain && let Some(rows) = self.take_rows(out) {
            self.rows = Some(rows);
        }
        self.returned = false;
        if self.is_edited && self.rows.is_some() {
            return;
        }
        self.rows = None;
        if std::mem::take(&mut self.mid_line) {
            out.text.push(b'\r');
            self.given.clear();
        }
        self.is_lost = false;
    }

    fn sequence(&mut self, sequence: &[u8], out: &mut Cleaned) {
        let (parameters, action) = match sequence {
            [_, b'[', .., b'm'] => return,
            [switch @ .., action @ (b'h' | b'l')] if ALTERNATE_SCREEN.contains(&switch) => {
                self.is_full_screen = *action == b'h';
                return self.start_afresh(out);
            }
            [_, b'[', parameters @ .., action] => (parameters, *action),
            [_, b'M'] => (&[][..], b'A'),
            [_, b'D' | b'E'] => return self.start_afresh(out),
            [_, b'8' | b'c'] => (&[][..], b'u'),
            _ => return,
        };
        let number = str::from_utf8(parameters).ok().and_then(|text| match text {
            "" => Some(0),
            _ => text.parse::<u16>().ok().map(usize::from),
        });
        let count = number.unwrap_or(0).max(1);
        match (action, number) {
            (b'H' | b'f' | b'd', _) | (b'u', Some(_)) | (b'J', Some(1..)) => {
                let stays_or_is_first = matches!(parameters, [] | [.., b';', b'1']) || number.is_some();
                let is_first_column = matches!(action, b'H' | b'f') && stays_or_is_first;
                let is_known = is_first_column || (action == b'J' && self.given.is_empty() && !self.is_lost);
                self.start_afresh(out);
                self.is_lost = !is_known;
            }
            (b'A' | b'F', Some(_)) => self.up(count, action == b'F', out),
            (b'B', Some(_)) => self.edit(out, |rows| rows.down(count)),
            (b'E', Some(_)) => self.edit(out, |rows| {
                rows.go_to_column(0);
                rows.down(count);
            }),
            (b'C', Some(_)) => self.edit(out, |rows| rows.go_to_column(rows.column() + count)),
            (b'D', Some(_)) => self.edit(out, |rows| rows.go_to_column(rows.column().saturating_sub(count))),
            (b'G', Some(_)) => self.edit(out, |rows| rows.go_to_column(count - 1)),
            (b'X', Some(_)) => self.edit(out, |rows| rows.blank(count)),
            (b'P', Some(_)) => self.shift(out, |rows| rows.delete(count)),
            (b'@', Some(_)) => self.shift(out, |rows| rows.insert(count)),
            // Programs that colour their output erase the rest of each line, where there is nothing.
            (b'K' | b'J', Some(0)) if self.rows.is_none() && !(self.returned && self.mid_line) => {}
            (b'K', Some(0)) => self.erase(out, Rows::erase_right),
            (b'K', Some(2)) => self.erase(out, Rows::erase_row),
            (b'J', Some(0)) => self.erase(out, Rows::erase_below),
            // Whole rows move, and the cursor is no longer among the same ones.
            (b'L' | b'M' | b'S' | b'T', Some(_)) => self.start_afresh(out),
            _ => self.flush(out),
        }
    }

    fn up(&mut self, count: usize, to_first_column: bool, out: &mut Cleaned) {
        let Some(mut rows) = self.take_rows(out) else { return };
        if to_first_column {
            rows.go_to_column(0);
        }
        let (is_within_reach, column) = (rows.up(count), rows.column());
        (self.is_edited, self.returned) = (true, false);
        self.give_rest(&rows, out);
        if is_within_reach {
            // The rows that an editor has reserved below its prompt go at once.
            let rest = self.given.strip_prefix(rows.text()).unwrap_or_default();
            if rest.len() > 1 && rest.trim_ascii().is_empty() && rest.contains(&b'\n') {
                self.give_exactly(rows.text(), out);
            }
            self.keep(rows, out);
        } else {
            self.start_afresh(out);
            // What comes next is no new version of the line that the cursor has left.
            if column == 0 && std::mem::take(&mut self.mid_line) {
                out.text.push(b'\n');
            }
            (self.returned, self.is_lost) = (column == 0, column != 0);
        }
    }

    /// Follows something that only an editor does.
    fn edit(&mut self, out: &mut Cleaned, action: impl FnOnce(&mut Rows)) {
        let Some(mut rows) = self.take_rows(out) else { return };
        (self.is_edited, self.returned) = (true, false);
        action(&mut rows);
        self.give_rest(&rows, out);
        self.keep(rows, out);
    }

    /// The same for a change that no text may follow.
    fn shift(&mut self, out: &mut Cleaned, action: impl FnOnce(&mut Rows)) {
        self.edit(out, action);
        if let Some(rows) = self.rows.take() {
            self.give_exactly(rows.text(), out);
            self.keep(rows, out);
        }
    }

    fn erase(&mut self, out: &mut Cleaned, action: impl FnOnce(&mut Rows)) {
        let Some(mut rows) = self.take_rows(out) else { return };
        action(&mut rows);
        // The lines below are likely to be drawn next. Giving them for each line would crowd older text out.
        let through_line = &rows.text()[..rows.line_end()];
        if through_line.starts_with(&self.given) {
            self.give_exactly(through_line, out);
        }
        self.keep(rows, out);
    }

    /// The lines within reach, with the cursor. `None` if its place among them is unknown.
    fn take_rows(&mut self, out: &mut Cleaned) -> Option<Rows> {
        if self.rows.is_some() || self.is_lost || self.is_full_screen {
            return self.rows.take();
        }
        if let Some(excess @ 1..) = self.given.len().checked_sub(REACH_BYTES) {
            let line_end = memchr::memchr(b'\n', &self.given[excess - 1..])?;
            self.given.drain(..excess + line_end);
        }
        let mut rows = Rows::new(self.given.clone(), self.columns.into());
        if self.returned {
            if rows.remove_padding() {
                self.give_exactly(rows.text(), out);
                self.is_edited = true;
            }
            self.is_edited |= rows.has_forced_wrap();
            rows.go_to_column(0);
        }
        Some(rows)
    }

    fn keep(&mut self, rows: Rows, out: &mut Cleaned) {
        if rows.text().len() > EDITED_BYTES {
            self.give_exactly(rows.text(), out);
        } else if !(rows.is_at_end() && rows.text() == self.given) {
            self.rows = Some(rows);
        }
    }

    /// What comes next is somewhere else on the screen.
    fn start_afresh(&mut self, out: &mut Cleaned) {
        if let Some(rows) = self.rows.take() {
            self.give_rest(&rows, out);
        }
        self.given.clear();
        self.is_edited = false;
    }

    /// Gives the text behind the last change.
    fn give_rest(&mut self, rows: &Rows, out: &mut Cleaned) {
        if rows.text().starts_with(&self.given) {
            self.give_exactly(rows.text(), out);
        }
    }

    /// Makes the given text equal to `text`.
    fn give_exactly(&mut self, text: &[u8], out: &mut Cleaned) {
        let mut same = match text.starts_with(&self.given) {
            true => self.given.len(),
            false => self.given.iter().zip(text).take_while(|(old, new)| old == new).count(),
        };
        while text.get(same).is_some_and(|byte| is_continuation(*byte)) {
            same -= 1;
        }
        if same == self.given.len() && same == text.len() {
            return;
        }
        if same < self.given.len() {
            out.retractions.push((out.text.len(), self.given.len() - same));
            out.text.push(b'\r');
            self.given.truncate(same);
        }
        out.text.extend_from_slice(&text[same..]);
        self.given.extend_from_slice(&text[same..]);
        self.mid_line = text.last().is_some_and(|byte| *byte != b'\n');
    }

    /// One byte more than the reach is kept, which tells whether a line starts there.
    fn forget_beyond(&mut self, most: usize) {
        if self.rows.is_none() && self.given.len() > most {
            self.given.drain(..self.given.len() - REACH_BYTES - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::capture::Capture;
    use crate::transcript::{Transcript, View};

    const COLUMNS: u16 = 20;

    /// In `output`, `^` stands for `ESC [`, `<` for a backspace and `_` for zsh's padding.
    fn bytes(output: &str) -> Vec<u8> {
        output.replace('^', "\x1b[").replace('<', "\x08").replace('_', &" ".repeat(19)).into_bytes()
    }

    /// The clean text and what `shell_exec` would return, which must be the same however the output is cut.
    #[track_caller]
    fn clean(output: &str) -> (String, String) {
        let [whole, cut] = [usize::MAX, 1].map(|size| {
            let (mut transcript, mut capture) = (Transcript::new(COLUMNS), Capture::new(COLUMNS));
            bytes(output).chunks(size).for_each(|piece| _ = transcript.push(piece, |token, _| capture.push(token)));
            let end = transcript.clean.end();
            assert_eq!(transcript.convert(View::Raw, transcript.raw.end(), View::Clean), end);
            (String::from_utf8(transcript.read(View::Clean, 0..end).0).unwrap(), capture.finish().0, end)
        });
        assert_eq!(whole, cut);
        (whole.0, whole.1)
    }

    #[test]
    fn what_an_editor_draws_is_what_a_person_sees() {
        for (output, seen) in [
            // zsh
            ("$ s<sleep 0\r\r\n^7m%^m_\r \r\r^J$ ^K", "$ sleep 0\n$ "),
            ("hi%_\r \r\r^J$ ^K", "hi%\n$ "),
            ("$ e<ecxo< << <ho\r\r\n", "$ echo\n"),
            ("$ echo 0123456789abc \r^Kd\rde\r\r\n", "$ echo 0123456789abcde\n"),
            // fish
            ("⏎_\r⏎ \r^K> ^K\r^2Csl\r^4Ceep 0\r^4C<<slow^K\r^6C\r\n", "> slow\n"),
            ("> \r^2Cecho 0123456789abcde^A\r\r\n^2C^Aecho 0123456789abcde^A\r\r\n^2C\r\n", "> echo 0123456789abcde\n"),
            // readline
            ("$ echo ac<bc<\r\n", "$ echo abc\n"),
            ("$ echo 界界x<<<^2P\r\n", "$ echo 界x\n"),
            ("$ cho<<<^1@e\r\n", "$ echo\n"),
            // prompt_toolkit
            ("In: ^4DIn: \r\r\n\r\r\n\r\r\n <^3A^4C", "In: "),
            ("In: \r\n\r\n <^2A^4C6*7^7D^JIn: 6*7^7D\r\r\n^J42\r\n", "In: 6*7\n42\n"),
            // Node
            ("^1G^0J> ^3G6*7\r\n42^6G^1A^1B^2K^1A\r\r\n42\r\n^1G^0J> ^3G", "> 6*7\n42\n> "),
            // A menu, and a manual page
            ("?\r\n* a\r\n- b\r\n^99D^2A^J- a\r\n* b\r\n", "?\n- a\n* b\n"),
            ("N<NA<A\r\n", "NA\n"),
        ] {
            assert_eq!(clean(output), (seen.to_owned(), seen.to_owned()), "{output:?}");
        }
    }

    #[test]
    fn a_line_that_is_begun_again_keeps_its_versions() {
        assert_eq!(clean("100%\r^K20% \r3%\r\n"), ("100%\n20% \n3%\n".to_owned(), "3%\n".to_owned()));
        assert_eq!(clean("a\r\n50%\r^K"), ("a\n50%".to_owned(), "a\n".to_owned()));
    }

    #[test]
    fn nothing_is_retracted_where_the_cursor_cannot_be_followed() {
        let long = "x".repeat(5000);
        for (output, text) in [
            ("^?1049hab<c", "abc"),
            ("^5;9Hab<c", "abc"),
            ("a\r\n^5Ab", "a\nb"),
            (&format!("{long}<y"), &format!("{long}y")),
        ] {
            assert_eq!(clean(output).0, text);
        }
    }

    #[test]
    fn a_reader_who_was_given_the_old_text_gets_the_line_again() {
        for (before, after, next) in [
            ("$ s", "<sleep", "leep"),
            ("$ ", "x<y", "y"),
            ("$ ax", "<y", "\n$ ay"),
            ("> a\r\n", "^A^2Cb\r\n", "> b\n"),
        ] {
            let mut transcript = Transcript::new(COLUMNS);
            transcript.push(&bytes(before), |_, _| {});
            let read = transcript.clean.end();
            transcript.push(&bytes(after), |_, _| {});
            assert_eq!(transcript.read(View::Clean, read..transcript.clean.end()), (next.into(), 0), "{after:?}");
        }
    }
}
