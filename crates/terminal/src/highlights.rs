//! Finds the text on a screen that stands out, such as the selected item of a menu. It does no I/O.
//!
//! Plain text is that in the terminal's own colours, unless a program has painted the screen: then it is the text that
//! is usual there. Of the rest only so much is returned, and a selection is known by being rare and having a background.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use alacritty_terminal::term::cell::{Cell, Flags};
use alacritty_terminal::vte::ansi::Color;
use sandboxd_protocol::terminals::Highlight;

use crate::limits::HIGHLIGHTS;
use crate::redraw;

/// On a painted screen, the commonest of the styles with this many rows is that of a dialog, and not a selection.
const DIALOG_ROWS: usize = 3;
const COLORS: [&str; 8] = ["black", "red", "green", "yellow", "blue", "magenta", "cyan", "white"];
const ATTRIBUTES: [(Flags, &str); 6] = [
    (Flags::INVERSE, "reverse"),
    (Flags::BOLD, "bold"),
    (Flags::DIM, "dim"),
    (Flags::ITALIC, "italic"),
    (Flags::ALL_UNDERLINES, "underline"),
    (Flags::STRIKEOUT, "strikethrough"),
];
const EMPHASIS: Flags = Flags::INVERSE.union(Flags::BOLD).union(Flags::ALL_UNDERLINES);

/// The highlights in reading order, and how many more there are.
pub fn find(rows: &[&[Cell]], cursor_row: usize) -> (Vec<Highlight>, usize) {
    let runs: Vec<Run> = rows.iter().enumerate().flat_map(|(row, cells)| runs(row, cells)).collect();
    let plain = plain_styles(rows, &runs);
    let is_bar = |run: &Run| plain.iter().all(|style| style.background() != run.style.background());

    let mut found: Vec<Run> = Vec::new();
    for run in runs.into_iter().filter(|run| !plain.contains(&run.style)) {
        let Some(run) = run.without_frame(rows) else { continue };
        // A bar is one run, whatever the colours of the text on it.
        match found.last_mut() {
            Some(last) if is_bar(&run) && last.shares_background(&run, rows) => last.join(run),
            _ => found.push(run),
        }
    }

    let look = |run: &Run| if is_bar(run) { Look::Bar(run.style.background()) } else { Look::Text(run.style) };
    let spread = usage(found.iter(), look);
    found.sort_by_cached_key(|run| {
        let weight = match look(run) {
            Look::Bar(_) => 1,
            Look::Text(style) if style.flags.intersects(EMPHASIS) => 4,
            Look::Text(_) => 16,
        };
        (spread[&look(run)].runs * weight, run.row.abs_diff(cursor_row))
    });
    let omitted = found.len().saturating_sub(HIGHLIGHTS);
    found.truncate(HIGHLIGHTS);
    found.sort_by_key(|run| (run.row, run.columns.start));
    let describe = |Run { row, columns, style, .. }: Run| Highlight {
        row,
        col: columns.start,
        text: redraw::text(&rows[row][columns]),
        style: style.describe(),
    };
    (found.into_iter().map(describe).collect(), omitted)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Ink {
    #[default]
    Default,
    /// One of the 16 that have names.
    Named(u8),
    Rgb([u8; 3]),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Style {
    foreground: Ink,
    background: Ink,
    flags: Flags,
}

/// The colour behind a cell's text, and whether that is its foreground, reversed.
type Background = (bool, Ink);

#[derive(PartialEq, Eq, Hash)]
enum Look {
    Bar(Background),
    Text(Style),
}

/// Text of one style in one row, without blanks at its ends.
struct Run {
    row: usize,
    columns: Range<usize>,
    style: Style,
    /// How many cells the longest stretch in `style` takes.
    width: usize,
}

#[derive(Default)]
struct Usage {
    runs: usize,
    rows: usize,
    cells: usize,
    last_row: Option<usize>,
}

fn runs(row: usize, cells: &[Cell]) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (column, cell) in cells.iter().enumerate().filter(|(_, cell)| !is_blank(cell)) {
        let (style, end) = (Style::of(cell), column + 1 + usize::from(cell.flags.contains(Flags::WIDE_CHAR)));
        let end = end.min(cells.len());
        // A program may skip the blank between two words, since its foreground does not show.
        let continues = |gap: &[Cell]| match gap {
            [blank] => Style::of(blank).background() == style.background(),
            _ => gap.iter().all(|blank| Style::of(blank) == style),
        };
        match runs.last_mut() {
            Some(run) if run.style == style && continues(&cells[run.columns.end.min(column)..column]) => {
                (run.columns.end, run.width) = (end, end - run.columns.start);
            }
            _ => runs.push(Run { row, columns: column..end, style, width: end - column }),
        }
    }
    runs
}

fn is_blank(cell: &Cell) -> bool {
    cell.c.is_whitespace() || cell.c.is_control()
}

fn plain_styles(rows: &[&[Cell]], runs: &[Run]) -> Vec<Style> {
    let mut areas: HashMap<Background, usize> = HashMap::new();
    for cells in rows.iter().flat_map(|row| row.chunk_by(|a, b| (a.fg, a.bg, a.flags) == (b.fg, b.bg, b.flags))) {
        *areas.entry(Style::of(&cells[0]).background()).or_default() += cells.len();
    }
    let default = Style::of(&Cell::default());
    let largest = areas.into_iter().max_by_key(|(background, area)| (*area, Reverse(*background)));
    let Some((paint, _)) = largest.filter(|(background, _)| *background != default.background()) else {
        return vec![default];
    };
    let usage = usage(runs.iter(), |run| run.style);
    // Going through the runs, and not the map, settles ties in the same way each time.
    let styles = || runs.iter().rev().map(|run| run.style);
    let on_paint = styles()
        .filter(|style| style.background() == paint)
        .max_by_key(|style| (usage[style].rows, !style.flags.intersects(EMPHASIS), usage[style].cells));
    let of_dialog = styles().filter(|style| usage[style].rows >= DIALOG_ROWS).max_by_key(|style| usage[style].cells);
    on_paint.into_iter().chain(of_dialog).collect()
}

fn usage<'a, K: Eq + std::hash::Hash>(
    runs: impl Iterator<Item = &'a Run>,
    key: impl Fn(&Run) -> K,
) -> HashMap<K, Usage> {
    let mut all: HashMap<K, Usage> = HashMap::new();
    for run in runs {
        let usage = all.entry(key(run)).or_default();
        usage.runs += 1;
        usage.rows += usize::from(usage.last_row.replace(run.row) != Some(run.row));
        usage.cells += run.width;
    }
    all
}

impl Run {
    /// Without the lines and blocks that frames and scroll bars are made of. `None` if it has nothing else.
    fn without_frame(self, rows: &[&[Cell]]) -> Option<Self> {
        let is_text = |cell: &Cell| !is_blank(cell) && !matches!(cell.c, '\u{2500}'..='\u{259f}');
        let (start, cells) = (self.columns.start, &rows[self.row][self.columns.clone()]);
        let columns = start + cells.iter().position(is_text)?..start + cells.iter().rposition(is_text)? + 1;
        Some(Self { columns, ..self })
    }

    /// Whether one background reaches from this run through the `next`.
    fn shares_background(&self, next: &Self, rows: &[&[Cell]]) -> bool {
        let has_it = |cell| Style::of(cell).background() == self.style.background();
        self.row == next.row && rows[self.row][self.columns.end..=next.columns.start].iter().all(has_it)
    }

    fn join(&mut self, next: Self) {
        self.columns.end = next.columns.end;
        if next.width > self.width {
            (self.style, self.width) = (next.style, next.width);
        }
    }
}

impl Style {
    fn of(cell: &Cell) -> Self {
        let shown = ATTRIBUTES.iter().fold(Flags::empty(), |all, (flags, _)| all | *flags);
        Self { foreground: Ink::of(cell.fg), background: Ink::of(cell.bg), flags: cell.flags & shown }
    }

    fn background(self) -> Background {
        if self.flags.contains(Flags::INVERSE) { (true, self.foreground) } else { (false, self.background) }
    }

    fn describe(self) -> String {
        let attributes = ATTRIBUTES.iter().filter(|(flags, _)| self.flags.intersects(*flags));
        let mut words: Vec<String> = attributes.map(|(_, name)| (*name).to_owned()).collect();
        words.extend(self.foreground.name());
        words.extend(self.background.name().map(|name| format!("on {name}")));
        if words.is_empty() { "default".to_owned() } else { words.join(" ") }
    }
}

impl Ink {
    fn of(color: Color) -> Self {
        match color {
            Color::Named(name) if (name as usize) < 16 => Self::Named(name as u8),
            Color::Named(_) => Self::Default,
            Color::Indexed(index @ ..16) => Self::Named(index),
            // xterm's cube of six levels, and then its greys.
            Color::Indexed(index @ ..232) => {
                Self::Rgb([36, 6, 1].map(|unit| [0, 95, 135, 175, 215, 255][usize::from((index - 16) / unit % 6)]))
            }
            Color::Indexed(index) => Self::Rgb([8 + 10 * (index - 232); 3]),
            Color::Spec(rgb) => Self::Rgb([rgb.r, rgb.g, rgb.b]),
        }
    }

    fn name(self) -> Option<String> {
        match self {
            Self::Default => None,
            Self::Named(index @ ..8) => Some(COLORS[usize::from(index)].to_owned()),
            Self::Named(index) => Some(format!("bright {}", COLORS[usize::from(index % 8)])),
            Self::Rgb([red, green, blue]) => Some(format!("#{red:02x}{green:02x}{blue:02x}")),
        }
    }
}
