//! A few lines of text with a cursor in them, which moves and erases by the rows that they wrap into. It does no I/O.
//!
//! The screen's emulator cannot serve here: it holds cells and not text, and renders only when somebody looks.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use unicode_width::UnicodeWidthChar;

/// On a narrower screen, a blank that forces a wrap cannot be told from ordinary text.
const NARROWEST: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Rows {
    /// UTF-8. No blank line is kept below the cursor.
    text: Vec<u8>,
    width: usize,
    /// The index at which the cursor's line starts.
    line: usize,
    /// How many cells of that line come before the cursor. It may be past the line's end.
    cell: usize,
    /// Text has just been written. If that filled a row, the cursor is still in that row.
    has_written: bool,
}

impl Rows {
    /// With the cursor at the end.
    pub fn new(text: Vec<u8>, width: usize) -> Self {
        let mut rows =
            Self { line: line_start(&text, text.len()), text, width: width.max(1), cell: 0, has_written: true };
        rows.cell = rows.line_cells();
        rows
    }

    pub fn text(&self) -> &[u8] {
        &self.text
    }

    pub fn column(&self) -> usize {
        self.place() % self.width
    }

    /// Whether it is as [`Self::new`] would make it.
    pub fn is_at_end(&self) -> bool {
        let is_in_new_row = !self.has_written && self.cell > 0 && self.cell.is_multiple_of(self.width);
        self.line_end() == self.text.len() && !is_in_new_row && self.cell == self.line_cells()
    }

    pub fn is_on_last_row(&self) -> bool {
        self.line_end() == self.text.len() && self.is_on_last_row_of_line()
    }

    /// Whether the line ends in a row with one blank, which is how an editor gets the cursor into the next row.
    pub fn has_forced_wrap(&self) -> bool {
        self.width >= NARROWEST && self.cell > self.width && self.cell % self.width == 1 && self.text.ends_with(b" ")
    }

    /// zsh and fish print a mark and a row of blanks before a prompt, which wraps only after an unfinished line. This
    /// removes those blanks, and tells whether there were any.
    pub fn remove_padding(&mut self) -> bool {
        let blanks = self.text.iter().rev().take_while(|byte| **byte == b' ').count();
        if self.width < NARROWEST || blanks + 2 < self.width {
            return false;
        }
        if self.cell > self.width {
            self.text.truncate(self.text.len() - blanks);
            self.text.push(b'\n');
            self.line = self.text.len();
        } else {
            self.text.truncate(self.line);
        }
        self.cell = 0;
        true
    }

    pub fn go_to_column(&mut self, column: usize) {
        (self.cell, self.has_written) = (self.row().start + column.min(self.width - 1), false);
    }

    /// An editor erases a character by putting a blank over it and backing up.
    pub fn backspace(&mut self) {
        let has_blanked = self.has_written && self.cell == self.line_cells();
        self.go_to_column(self.column().saturating_sub(1));
        let rest = self.index(self.cell)..self.line_end();
        if has_blanked && self.text[rest.clone()].iter().all(|byte| *byte == b' ') {
            self.text.drain(rest);
        }
    }

    /// Tells whether there were that many rows above.
    pub fn up(&mut self, count: usize) -> bool {
        let column = self.column();
        self.go_to_column(column);
        for _ in 0..count {
            if self.cell >= self.width {
                self.cell -= self.width;
            } else if self.line > 0 {
                self.line = line_start(&self.text, self.line - 1);
                self.cell = self.line_cells().saturating_sub(1) / self.width * self.width + column;
            } else {
                return false;
            }
        }
        let last_text = self.text.trim_ascii_end().len().max(self.line);
        self.text.truncate(line_end(&self.text, last_text));
        true
    }

    pub fn down(&mut self, count: usize) {
        let column = self.column();
        self.go_to_column(column);
        for _ in 0..count.min(crate::limits::ROWS.into()) {
            if !self.is_on_last_row_of_line() {
                self.cell += self.width;
                continue;
            }
            (self.line, self.cell) = (self.line_end() + 1, column);
            if self.line > self.text.len() {
                self.text.push(b'\n');
            }
        }
    }

    /// Puts one character at the cursor, and returns the index after it.
    pub fn write(&mut self, character: &[u8]) -> usize {
        let end = String::from_utf8_lossy(character).chars().fold(self.cell, |cell, it| self.after(cell, it));
        let (cells, missing) = (self.cell..end, self.cell.saturating_sub(self.line_cells()));
        (self.cell, self.has_written) = (end, true);
        let mut old = self.indices(cells.clone());
        if character == b"\t" && !old.is_empty() {
            return old.end;
        }
        if !cells.is_empty() && self.text[old.clone()].starts_with(character) {
            // It keeps its combining marks, which may come again.
            old.end = old.start + character.len();
        } else if cells.is_empty() && self.text[..old.start].ends_with(character) {
            return old.start;
        }
        let start = old.start;
        self.text.splice(old, blanks(missing).chain(character.iter().copied()));
        start + missing + character.len()
    }

    pub fn erase_right(&mut self) {
        self.blank_cells(self.cell..self.row().end);
    }

    pub fn erase_row(&mut self) {
        self.blank_cells(self.row());
    }

    pub fn erase_below(&mut self) {
        self.text.truncate(self.index(self.cell));
    }

    pub fn blank(&mut self, count: usize) {
        self.blank_cells(self.cell..self.row().end.min(self.cell + count));
    }

    /// Removes characters, and moves the rest of the row left.
    pub fn delete(&mut self, count: usize) {
        let (cell, end) = (self.place(), self.row().end);
        let count = count.min(end - cell);
        if !self.is_on_last_row_of_line() {
            self.text.splice(self.indices(end..end), blanks(count));
        }
        self.text.drain(self.indices(cell..cell + count));
    }

    /// Moves the rest of the row right, and what leaves it is lost.
    pub fn insert(&mut self, count: usize) {
        let (cell, end) = (self.place(), self.row().end);
        let count = count.min(end - cell);
        if cell < self.line_cells() {
            self.text.drain(self.indices(end - count..end));
            self.text.splice(self.indices(cell..cell), blanks(count));
        }
    }

    fn blank_cells(&mut self, cells: Range<usize>) {
        let count = if cells.end >= self.line_cells() { 0 } else { cells.len() };
        self.text.splice(self.indices(cells), blanks(count));
    }

    /// The cell that the cursor is shown in.
    fn place(&self) -> usize {
        self.cell - usize::from(self.has_written && self.cell > 0 && self.cell.is_multiple_of(self.width))
    }

    /// The cells of the cursor's row.
    fn row(&self) -> Range<usize> {
        let start = self.place() / self.width * self.width;
        start..start + self.width
    }

    fn is_on_last_row_of_line(&self) -> bool {
        self.row().end >= self.line_cells()
    }

    /// The index at which the cursor's line ends.
    pub fn line_end(&self) -> usize {
        line_end(&self.text, self.line)
    }

    fn line_text(&self) -> &str {
        str::from_utf8(&self.text[self.line..self.line_end()]).unwrap_or_default()
    }

    fn line_cells(&self) -> usize {
        match self.line_text() {
            line if is_one_cell_each(line) => line.len(),
            line => line.chars().fold(0, |cell, character| self.after(cell, character)),
        }
    }

    fn indices(&self, cells: Range<usize>) -> Range<usize> {
        self.index(cells.start)..self.index(cells.end)
    }

    /// The index of the character in this cell of the cursor's line, or of the line's end.
    fn index(&self, cell: usize) -> usize {
        let (line, mut end) = (self.line_text(), 0);
        if is_one_cell_each(line) {
            return self.line + cell.min(line.len());
        }
        let found = line.char_indices().find(|(_, character)| {
            end = self.after(end, *character);
            end > cell
        });
        self.line + found.map_or(line.len(), |(index, _)| index)
    }

    /// The cell after a character that is written at `cell`. A wide one is not split between rows.
    fn after(&self, cell: usize, character: char) -> usize {
        let (column, width) = (cell % self.width, character.width().unwrap_or(0));
        match character {
            '\t' => cell + (8 - column % 8).min(self.width - column),
            _ => cell + width + usize::from(width == 2 && column + 1 == self.width),
        }
    }
}

fn is_one_cell_each(line: &str) -> bool {
    line.is_ascii() && !line.contains('\t')
}

fn blanks(count: usize) -> impl Iterator<Item = u8> {
    std::iter::repeat_n(b' ', count)
}

fn line_start(text: &[u8], index: usize) -> usize {
    memchr::memrchr(b'\n', &text[..index]).map_or(0, |end| end + 1)
}

fn line_end(text: &[u8], index: usize) -> usize {
    memchr::memchr(b'\n', &text[index..]).map_or(text.len(), |length| index + length)
}
