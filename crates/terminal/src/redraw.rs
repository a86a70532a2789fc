//! Spells a screen as escape sequences, for the terminal of a person who attaches.

use alacritty_terminal::grid::Dimensions;
use alacritty_terminal::index::Line;
use alacritty_terminal::term::cell::{Cell, Flags};
use alacritty_terminal::term::{Term, TermMode};
use alacritty_terminal::vte::ansi::Color;

const PRIVATE_MODES: [(TermMode, u16); 9] = [
    (TermMode::APP_CURSOR, 1),
    (TermMode::LINE_WRAP, 7),
    (TermMode::SHOW_CURSOR, 25),
    (TermMode::MOUSE_REPORT_CLICK, 1000),
    (TermMode::MOUSE_DRAG, 1002),
    (TermMode::MOUSE_MOTION, 1003),
    (TermMode::FOCUS_IN_OUT, 1004),
    (TermMode::SGR_MOUSE, 1006),
    (TermMode::BRACKETED_PASTE, 2004),
];

const ATTRIBUTES: [(Flags, u8); 7] = [
    (Flags::BOLD, 1),
    (Flags::DIM, 2),
    (Flags::ITALIC, 3),
    (Flags::ALL_UNDERLINES, 4),
    (Flags::INVERSE, 7),
    (Flags::HIDDEN, 8),
    (Flags::STRIKEOUT, 9),
];

/// `region` is the sequence that sets the scrolling region, if there is one.
pub fn redraw<T>(term: &Term<T>, region: &str) -> String {
    let (grid, mode) = (term.grid(), *term.mode());
    let mut out = String::from(if mode.contains(TermMode::ALT_SCREEN) { "\x1b[?1049h" } else { "" });
    out += "\x1b[r\x1b[0m\x1b[H\x1b[2J";
    let mut current = style(&Cell::default());
    for row in 0..term.screen_lines() {
        let cells = &grid[Line(row as i32)][..];
        let Some(last) = cells.iter().rposition(|cell| *cell != Cell::default()) else { continue };
        out += &format!("\x1b[{};1H", row + 1);
        for cell in cells[..=last].iter().filter(|cell| !cell.flags.contains(Flags::WIDE_CHAR_SPACER)) {
            let wanted = style(cell);
            if wanted != current {
                out += &wanted;
                current = wanted;
            }
            out.extend(characters(cell));
        }
    }
    out += region;
    out += &style(&grid.cursor.template);
    out += &format!("\x1b[{};{}H", grid.cursor.point.line.0 + 1, grid.cursor.point.column.0 + 1);
    // Turning one mouse mode off turns them all off, so those that are on come last.
    for (on, letter) in [(false, 'l'), (true, 'h')] {
        for (_, number) in PRIVATE_MODES.iter().filter(|(flag, _)| mode.contains(*flag) == on) {
            out += &format!("\x1b[?{number}{letter}");
        }
    }
    out += if mode.contains(TermMode::INSERT) { "\x1b[4h" } else { "\x1b[4l" };
    out + if mode.contains(TermMode::APP_KEYPAD) { "\x1b=" } else { "\x1b>" }
}

/// What cells show.
pub fn text(cells: &[Cell]) -> String {
    let spacers = Flags::WIDE_CHAR_SPACER | Flags::LEADING_WIDE_CHAR_SPACER;
    cells.iter().filter(|cell| !cell.flags.intersects(spacers)).flat_map(characters).collect()
}

fn characters(cell: &Cell) -> impl Iterator<Item = char> {
    let base = if cell.c.is_control() { ' ' } else { cell.c };
    std::iter::once(base).chain(cell.zerowidth().unwrap_or_default().iter().copied())
}

fn style(cell: &Cell) -> String {
    let set = ATTRIBUTES.iter().filter(|(flags, _)| cell.flags.intersects(*flags));
    let attributes: String = set.map(|(_, code)| format!(";{code}")).collect();
    format!("\x1b[0{attributes}{}{}m", color(cell.fg, 30), color(cell.bg, 40))
}

fn color(color: Color, base: usize) -> String {
    match color {
        Color::Named(name) => match name as usize {
            index @ 0..8 => format!(";{}", base + index),
            index @ 8..16 => format!(";{}", base + 52 + index),
            _ => String::new(),
        },
        Color::Indexed(index) => format!(";{};5;{index}", base + 8),
        Color::Spec(rgb) => format!(";{};2;{};{};{}", base + 8, rgb.r, rgb.g, rgb.b),
    }
}
