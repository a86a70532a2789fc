//! Follows what a program's output changes in a terminal, in order to undo that and nothing else.

use std::collections::BTreeMap;

use sandboxd_output::{Scanner, Token};

/// DEC private modes that are on by default: wrapping and the cursor.
const ON_BY_DEFAULT: [u16; 2] = [7, 25];
const ALTERNATE_SCREENS: [u16; 3] = [47, 1047, 1049];
/// Cursor keys, reverse video, origin, keypad, margins, the mouse, focus, bracketed paste, held output and reports.
const OFF_BY_DEFAULT: [u16; 19] =
    [1, 5, 6, 9, 66, 69, 1000, 1001, 1002, 1003, 1004, 1005, 1006, 1015, 1016, 2004, 2026, 2031, 2048];

#[derive(Default)]
pub struct Modes {
    scanner: Scanner,
    changes: Changes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Setting {
    /// Undone first, since the main and the alternate screen each have their own keyboard flags.
    KittyKeyboard,
    Private(u16),
    Region,
    Insert,
    Keypad,
    OtherKeys,
    CursorShape,
    Charset,
    Shift,
    Style,
}

#[derive(Default)]
struct Changes {
    /// Each setting that differs from its default, and the sequence that changed it.
    settings: BTreeMap<Setting, String>,
    is_mid_line: bool,
}

impl Modes {
    pub fn follow(&mut self, output: &[u8]) {
        self.scanner.feed(output, &mut |token| self.changes.follow(token));
    }

    /// The sequences that restore the terminal's defaults. It is empty after a program that restored them itself.
    pub fn undo(&mut self) -> String {
        let undo = |setting: &Setting| match *setting {
            Setting::KittyKeyboard => "\x1b[<99u".to_owned(),
            Setting::Private(mode) => format!("\x1b[?{mode}{}", if ON_BY_DEFAULT.contains(&mode) { 'h' } else { 'l' }),
            // Setting the region moves the cursor.
            Setting::Region => "\x1b7\x1b[r\x1b8".to_owned(),
            Setting::Insert => "\x1b[4l".to_owned(),
            Setting::Keypad => "\x1b>".to_owned(),
            Setting::OtherKeys => "\x1b[>4m".to_owned(),
            Setting::CursorShape => "\x1b[0 q".to_owned(),
            Setting::Charset => "\x1b(B".to_owned(),
            Setting::Shift => "\x0f".to_owned(),
            Setting::Style => "\x1b[0m".to_owned(),
        };
        // Output that stopped inside a sequence would swallow what comes next. CAN ends the sequence.
        let cancel = if std::mem::take(&mut self.scanner).is_in_sequence() { "\x18" } else { "" };
        cancel.to_owned() + &self.changes.settings.keys().map(undo).collect::<String>()
    }

    /// What brings the changes back after [`Self::undo`].
    pub fn redo(&self) -> String {
        self.changes.settings.values().rev().map(String::as_str).collect()
    }

    pub fn is_full_screen(&self) -> bool {
        ALTERNATE_SCREENS.iter().any(|mode| self.changes.settings.contains_key(&Setting::Private(*mode)))
    }

    /// Whether a message would start in the middle of a line.
    pub fn is_mid_line(&self) -> bool {
        self.changes.is_mid_line
    }
}

impl Changes {
    fn set(&mut self, setting: Setting, sequence: Option<String>) {
        match sequence {
            Some(sequence) => self.settings.insert(setting, sequence),
            None => self.settings.remove(&setting),
        };
    }

    fn follow(&mut self, token: Token) {
        match token {
            Token::Text(text) => {
                if let Some(last) = text.iter().rfind(|byte| !matches!(byte, b'\t' | b'\r')) {
                    self.is_mid_line = *last != b'\n';
                }
            }
            Token::Control(byte @ (0x0e | 0x0f)) => self.set(Setting::Shift, (byte == 0x0e).then(|| "\x0e".to_owned())),
            Token::Sequence([_, b'[', body @ .., action]) => self.control_sequence(body, char::from(*action)),
            Token::Sequence([_, intermediates @ .., byte]) => self.escape_sequence(intermediates, *byte),
            _ => {}
        }
    }

    fn escape_sequence(&mut self, intermediates: &[u8], byte: u8) {
        match (intermediates, byte) {
            ([], b'c') => self.settings.clear(),
            ([], b'=' | b'>') => self.set(Setting::Keypad, (byte == b'=').then(|| "\x1b=".to_owned())),
            (b"(", _) => self.set(Setting::Charset, (byte != b'B').then(|| format!("\x1b({}", char::from(byte)))),
            _ => {}
        }
    }

    /// `body` is what stands between `ESC [` and the final character, `action`.
    fn control_sequence(&mut self, body: &[u8], action: char) {
        let (marker, parameters) = match body {
            [marker @ b'<'..=b'?', parameters @ ..] | [parameters @ .., marker @ b' '] => (Some(*marker), parameters),
            _ => (None, body),
        };
        if !parameters.iter().all(|byte| matches!(byte, b'0'..=b'9' | b':' | b';')) {
            return;
        }
        let numbers = || parameters.split(|byte| *byte == b';').map(leading_number);
        let (first, second) = (numbers().next().unwrap_or(0), numbers().nth(1).unwrap_or(0));
        match (marker, action) {
            (Some(b'?'), 'h' | 'l') => {
                let known = [&ON_BY_DEFAULT[..], &OFF_BY_DEFAULT, &ALTERNATE_SCREENS];
                for mode in numbers().filter(|mode| known.iter().any(|modes| modes.contains(mode))) {
                    if ALTERNATE_SCREENS.contains(&mode) {
                        ALTERNATE_SCREENS.iter().for_each(|&screen| self.set(Setting::Private(screen), None));
                    }
                    let is_changed = (action == 'h') != ON_BY_DEFAULT.contains(&mode);
                    self.set(Setting::Private(mode), is_changed.then(|| format!("\x1b[?{mode}{action}")));
                }
            }
            (None, 'h' | 'l') if first == 4 => self.set(Setting::Insert, (action == 'h').then(|| "\x1b[4h".to_owned())),
            (None, 'm') => self.set(Setting::Style, numbers().any(|number| number != 0).then(String::new)),
            (None, 'r') => self
                .set(Setting::Region, (first > 1 || second > 0).then(|| format!("\x1b7\x1b[{first};{second}r\x1b8"))),
            (Some(b'>'), 'm') if first == 4 => {
                self.set(Setting::OtherKeys, (second > 0).then(|| format!("\x1b[>4;{second}m")))
            }
            (Some(b'>'), 'u') => self.set(Setting::KittyKeyboard, Some(format!("\x1b[>{first}u"))),
            (Some(b'<'), 'u') => self.set(Setting::KittyKeyboard, None),
            (Some(b' '), 'q') => self.set(Setting::CursorShape, (first > 0).then(|| format!("\x1b[{first} q"))),
            _ => {}
        }
    }
}

/// The value of a parameter, without the sub-parameters that follow a colon. An empty one is 0.
fn leading_number(parameter: &[u8]) -> u16 {
    let digits = parameter.iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0, |number, digit| number.saturating_mul(10).saturating_add(u16::from(digit - b'0')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(output: &str, undo: &str) {
        let mut modes = Modes::default();
        output.as_bytes().chunks(1).for_each(|byte| modes.follow(byte));
        assert_eq!(modes.undo(), undo);
    }

    #[test]
    fn undoes_only_what_was_left_changed() {
        check("plain \x1b[31mred\x1b[0m\r\n", "");
        check("\x1b[?1049h\x1b[?25l\x1b=\x1b>\x1b[?25h\x1b[?1049l", "");
        check("\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l");
        check("\x1b[?1002;1006;2004h", "\x1b[?1002l\x1b[?1006l\x1b[?2004l");
        check("\x1b[>1u\x1b[>4;2m\x1b[5 q\x1b(0\x1b[1m", "\x1b[<99u\x1b[>4m\x1b[0 q\x1b(B\x1b[0m");
        check("\x1b[2;10r", "\x1b7\x1b[r\x1b8");
        check("\x1b]0;half a title", "\x18");
        check("\x1b[?25l\x1bc", "");
    }

    #[test]
    fn odd_parameters_are_read_as_a_terminal_reads_them() {
        check("\x1b[38:5:1m", "\x1b[0m");
        check("\x1b[1m\x1b[m", "");
        check("\x1b[?66585h\x1b[?1049$h\x1b[1?m\x1b[?5 q", "");
    }

    #[test]
    fn only_text_and_line_feeds_decide_whether_a_line_is_open() {
        for (output, is_mid_line) in [("a", true), ("a\r", true), ("a\n\r\t", false), ("a\n\x1b]0;title\x07", false)] {
            let mut modes = Modes::default();
            modes.follow(output.as_bytes());
            assert_eq!(modes.is_mid_line(), is_mid_line, "{output:?}");
        }
    }
}
