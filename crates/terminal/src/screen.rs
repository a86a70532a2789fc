//! The rendered screen, and the answers to a program's queries.
//!
//! Rendering costs more than everything else, and most output scrolls away unseen. So output waits in a backlog until
//! somebody looks, and what would only scroll past is dropped from it. The emulator gets whole sequences only, and no
//! titles, links or clipboard content, which it would store.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;

use alacritty_terminal::event::{Event, EventListener};
use alacritty_terminal::grid::Dimensions;
use alacritty_terminal::index::{Column, Line};
use alacritty_terminal::term::cell::Cell;
use alacritty_terminal::term::{Config, Term, TermMode};
use alacritty_terminal::vte::ansi::{Processor, Timeout};
use memchr::memmem;
use sandboxd_output::Token;
use sandboxd_output::limits::SEQUENCE_BYTES;
use sandboxd_protocol::terminals::{self, Cursor};

use crate::limits::{COLS, COMBINING_MARKS, SAVED_SCREEN_BYTES};
use crate::size::Size;
use crate::{highlights, redraw};

const BACKLOG_BYTES: usize = 128 << 10;
/// How many cells the backlog's sequences may touch, so that rendering it never takes long.
const BACKLOG_CELLS: usize = 2 << 20;
/// How many changes of style are kept from text that is dropped.
const KEPT_STYLES: usize = 16;

/// About the memory that a screen takes once it is rendered, with its main and its alternate grid.
pub fn bytes_for_screen(size: Size) -> usize {
    2 * size.screen_lines() * size.columns() * size_of::<Cell>()
}

/// What a program has asked of the screen.
pub struct Modes {
    pub alternate: bool,
    pub bracketed_paste: bool,
    pub hidden_cursor: bool,
}

pub struct Screen {
    size: Size,
    emulator: Option<Box<Emulator>>,
    backlog: Vec<u8>,
    /// From here on the backlog only prints, styles and scrolls.
    plain_from: usize,
    cells_touched: usize,
    /// The sequence that set the scrolling region, which the emulator does not give back.
    region: Vec<u8>,
    answers: Vec<u8>,
    /// What it was restored from. It is saved as that again, since a redraw can be far larger.
    saved: Option<Vec<u8>>,
}

impl Screen {
    pub fn new(size: Size) -> Self {
        let (backlog, region, answers) = Default::default();
        Self { size, emulator: None, backlog, plain_from: 0, cells_touched: 0, region, answers, saved: None }
    }

    pub fn size(&self) -> Size {
        self.size
    }

    /// What [`Self::restore`] takes. A screen that nobody has looked at is not rendered for this.
    pub fn save(&mut self) -> Vec<u8> {
        if let Some(saved) = self.saved.take() {
            return saved;
        }
        let drawn = if self.emulator.is_some() { self.redraw() } else { self.backlog.clone() };
        if drawn.len() <= SAVED_SCREEN_BYTES {
            return drawn;
        }
        let terminals::Screen { lines, cursor, alternate, .. } = self.snapshot();
        let mut text = lines.join("\r\n");
        text.truncate(text.floor_char_boundary(SAVED_SCREEN_BYTES));
        let switch = if alternate { "\x1b[?1049h" } else { "" };
        format!("{switch}{text}\x1b[{};{}H", cursor.row + 1, cursor.col + 1).into_bytes()
    }

    pub fn restore(size: Size, saved: Vec<u8>) -> Self {
        Self { backlog: saved.clone(), saved: Some(saved), ..Self::new(size) }
    }

    pub fn push(&mut self, token: Token) {
        match token {
            Token::Text(bytes) | Token::Sequence(bytes @ [_, b'[', .., b'm' | b'K']) => {
                self.backlog.extend_from_slice(bytes);
            }
            Token::Control(byte @ (0x08 | 0x0b | 0x0c | 0x0e | 0x0f)) => self.push_other(&[byte]),
            Token::Sequence(sequence) => self.push_sequence(sequence),
            Token::Command(b"10;?") => self.answers.extend_from_slice(b"\x1b]10;rgb:ffff/ffff/ffff\x1b\\"),
            Token::Command(b"11;?") => self.answers.extend_from_slice(b"\x1b]11;rgb:0000/0000/0000\x1b\\"),
            Token::Control(_) | Token::Command(_) => {}
        }
        if self.backlog.len() > BACKLOG_BYTES {
            self.drop_scrolled_lines();
            self.drop_scrolled_cells();
            if self.backlog.len() > BACKLOG_BYTES / 2 {
                self.render();
            }
        }
    }

    /// What a terminal would have typed in answer to the queries so far.
    pub fn take_answers(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.answers)
    }

    pub fn resize(&mut self, size: Size) {
        self.render();
        self.size = size;
        self.region.clear();
        self.guarded(|emulator| emulator.term.resize(size));
    }

    pub fn application_cursor(&mut self) -> bool {
        self.render().mode().contains(TermMode::APP_CURSOR)
    }

    pub fn modes(&mut self) -> Modes {
        let mode = self.render().mode();
        Modes {
            alternate: mode.contains(TermMode::ALT_SCREEN),
            bracketed_paste: mode.contains(TermMode::BRACKETED_PASTE),
            hidden_cursor: !mode.contains(TermMode::SHOW_CURSOR),
        }
    }

    pub fn snapshot(&mut self) -> terminals::Screen {
        let term = self.render();
        let rows: Vec<_> = (0..term.screen_lines()).map(|row| &term.grid()[Line(row as i32)][..]).collect();
        let point = term.grid().cursor.point;
        let cursor = Cursor { row: point.line.0.max(0) as usize, col: point.column.0 };
        let (highlights, omitted) = highlights::find(&rows, cursor.row);
        terminals::Screen {
            lines: rows.iter().map(|cells| redraw::text(cells).trim_end_matches(' ').to_owned()).collect(),
            cursor,
            alternate: term.mode().contains(TermMode::ALT_SCREEN),
            highlights,
            omitted_highlights: (omitted > 0).then_some(omitted),
        }
    }

    /// Escape sequences that bring another terminal to this one's state.
    pub fn redraw(&mut self) -> Vec<u8> {
        let region = String::from_utf8_lossy(&self.region).into_owned();
        redraw::redraw(self.render(), &region).into_bytes()
    }

    fn push_sequence(&mut self, sequence: &[u8]) {
        match sequence {
            // This is an answer that came back as echo. Answering it in turn would never end.
            [_, b'[', parameters @ .., b'c'] if parameters.contains(&b';') => return,
            // No program repeats a character, or moves by tabs, for more than a row.
            [_, b'[', count @ .., b'b' | b'I' | b'Z'] if !count.is_empty() => {
                let count = str::from_utf8(count).ok().and_then(|count| count.parse::<u16>().ok());
                if count.is_none_or(|count| count > COLS) {
                    return;
                }
            }
            [_, b'[', b'0'..=b'9' | b';', .., b'r'] => self.region = sequence.to_vec(),
            b"\x1b[r" | b"\x1bc" => self.region.clear(),
            // Combining marks can be trimmed only on the screen that is showing.
            [_, b'[', b'?', ..] if memmem::find(sequence, b"1049").is_some() => _ = self.render(),
            _ => {}
        }
        self.push_other(sequence);
        self.cells_touched += (self.size.screen_lines() * self.size.columns()).max(COLS.into());
        let is_query = matches!(sequence, b"\x1bZ" | [_, b'[', .., b'n' | b'c' | b't'] | [.., b'$', b'p']);
        if is_query || self.cells_touched > BACKLOG_CELLS {
            self.render();
        }
    }

    fn push_other(&mut self, bytes: &[u8]) {
        self.backlog.extend_from_slice(bytes);
        self.plain_from = self.backlog.len();
    }

    /// Keeps a screenful of lines to reach the bottom with, and a screenful to show.
    fn drop_scrolled_lines(&mut self) {
        let (plain, rows) = (&self.backlog[self.plain_from..], self.size.screen_lines());
        let first = memmem::find_iter(plain, b"\r\n").nth(rows);
        let last = memmem::rfind_iter(plain, b"\r\n").nth(rows);
        let Some((first, last)) = first.zip(last).filter(|(first, last)| first < last) else { return };
        let dropped = &plain[first..last];
        let styles = memchr::memrchr_iter(0x1b, dropped).filter_map(|start| {
            let end = start + memchr::memchr2(b'm', b'K', &dropped[start..])?;
            (dropped[end] == b'm').then(|| &dropped[start..=end])
        });
        let mut styles: Vec<_> = styles.take(KEPT_STYLES).collect();
        styles.reverse();
        let styles = styles.concat();
        self.backlog.splice(self.plain_from + first..self.plain_from + last, styles);
    }

    /// The same for one endless line, whose rows are known only if it is all ASCII.
    fn drop_scrolled_cells(&mut self) {
        let run = self.backlog[self.plain_from..].iter().rev().take_while(|byte| matches!(byte, 0x20..0x7f)).count();
        let columns = self.size.columns();
        let excess = run.saturating_sub(2 * (self.size.screen_lines() + 1) * columns + SEQUENCE_BYTES);
        let end = self.backlog.len().saturating_sub((self.size.screen_lines() + 1) * columns);
        self.backlog.drain(end - excess / columns * columns..end);
    }

    fn render(&mut self) -> &Term<Listener> {
        let backlog = std::mem::take(&mut self.backlog);
        (self.plain_from, self.cells_touched) = (0, 0);
        self.guarded(|emulator| emulator.advance(&backlog));
        let emulator = self.emulator.get_or_insert_with(|| Emulator::new(self.size));
        self.answers.extend(emulator.answers.try_iter().flat_map(String::into_bytes));
        &emulator.term
    }

    /// The emulator is fed hostile bytes. Should it panic, the screen goes blank and the terminal lives.
    fn guarded(&mut self, action: impl FnOnce(&mut Emulator)) {
        let mut emulator = self.emulator.take().unwrap_or_else(|| Emulator::new(self.size));
        self.emulator = catch_unwind(AssertUnwindSafe(|| action(&mut emulator))).ok().map(|()| emulator);
    }
}

struct Emulator {
    term: Term<Listener>,
    parser: Processor<Unbuffered>,
    answers: mpsc::Receiver<String>,
}

impl Emulator {
    fn new(size: Size) -> Box<Self> {
        let (sender, answers) = mpsc::channel();
        let term = Term::new(Config { scrolling_history: 0, ..Config::default() }, &size, Listener(sender));
        Box::new(Self { term, parser: Processor::new(), answers })
    }

    fn advance(&mut self, bytes: &[u8]) {
        self.parser.advance(&mut self.term, bytes);
        // Only text beyond ASCII, or a repeat of the last character, can add a combining mark.
        if bytes.is_ascii() && !bytes.contains(&b'b') {
            return;
        }
        let columns = self.term.columns();
        for index in 0..self.term.screen_lines() * columns {
            let cell = &mut self.term.grid_mut()[Line((index / columns) as i32)][Column(index % columns)];
            if let Some(marks) = cell.zerowidth().filter(|marks| marks.len() > COMBINING_MARKS) {
                let kept = marks[..COMBINING_MARKS].to_vec();
                cell.extra = None;
                kept.into_iter().for_each(|mark| cell.push_zerowidth(mark));
            }
        }
    }
}

struct Listener(mpsc::Sender<String>);

impl EventListener for Listener {
    fn send_event(&self, event: Event) {
        if let Event::PtyWrite(answer) = event {
            let _ = self.0.send(answer);
        }
    }
}

/// Turns off the buffering of synchronized updates, which is there to stop flicker.
#[derive(Default)]
struct Unbuffered;

impl Timeout for Unbuffered {
    fn set_timeout(&mut self, _: Duration) {}

    fn clear_timeout(&mut self) {}

    fn pending_timeout(&self) -> bool {
        false
    }
}

impl Dimensions for Size {
    fn total_lines(&self) -> usize {
        self.screen_lines()
    }

    fn screen_lines(&self) -> usize {
        self.rows().into()
    }

    /// The emulator needs room for one wide character.
    fn columns(&self) -> usize {
        self.cols().max(2).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_screen_that_is_too_colourful_to_keep_keeps_its_text() {
        let size = Size::new(300, COLS).unwrap();
        let mut screen = Screen::new(size);
        for cell in 0..300 * usize::from(COLS) {
            screen.push(Token::Sequence([b"\x1b[38;2;100;100;100m", b"\x1b[38;2;200;200;200m"][cell % 2]));
            screen.push(Token::Text(b"x"));
        }
        let saved = screen.save();
        let mut restored = Screen::restore(size, saved.clone());
        assert!(
            saved.len() < SAVED_SCREEN_BYTES
                && restored.snapshot().lines == screen.snapshot().lines
                && restored.save() == saved
        );
    }
}
