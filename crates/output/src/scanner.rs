//! Cuts a program's output into text, control characters and whole escape sequences, however it arrives.
//!
//! Text passes in bulk and nothing here grows, which is why the screen's own parser is not used for this.

use sandboxd_protocol::text::whole_characters;

use crate::limits::{CONTROL_STRING_BYTES, SEQUENCE_BYTES};

const ESC: u8 = 0x1b;
const REPLACEMENT: &[u8] = "\u{fffd}".as_bytes();

#[derive(Clone, Copy)]
pub enum Token<'a> {
    /// Valid UTF-8, with no control characters but tab, line feed and carriage return.
    Text(&'a [u8]),
    Control(u8),
    /// An escape or control sequence, from its `ESC` on.
    Sequence(&'a [u8]),
    /// The content of an operating system command.
    Command(&'a [u8]),
}

#[derive(Default)]
pub struct Scanner {
    mode: Mode,
    /// An incomplete character or sequence.
    pending: Vec<u8>,
    /// The sequence's length, counting what did not fit in `pending`.
    length: usize,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Mode {
    #[default]
    Text,
    Escape,
    Parameters,
    ControlString,
}

impl Scanner {
    /// Whether a new scanner would go on in the same way.
    pub fn at_rest(&self) -> bool {
        self.mode == Mode::Text && self.pending.is_empty()
    }

    /// Whether an escape sequence or a control string has begun and not ended.
    pub fn is_in_sequence(&self) -> bool {
        self.mode != Mode::Text
    }

    /// The start of a character or sequence that is not complete yet.
    pub fn pending(&self) -> &[u8] {
        &self.pending
    }

    pub fn feed(&mut self, mut bytes: &[u8], emit: &mut impl FnMut(Token)) {
        while let Some(&byte) = bytes.first() {
            let taken = match self.mode {
                Mode::Text if !self.pending.is_empty() => self.finish_character(byte, emit),
                Mode::Text if !is_control(byte) => self.text(bytes, emit),
                _ => self.step(byte, emit),
            };
            bytes = &bytes[taken..];
        }
    }

    /// Ends the stream.
    pub fn finish(&mut self, emit: &mut impl FnMut(Token)) {
        if self.mode == Mode::Text && !self.pending.is_empty() {
            emit(Token::Text(REPLACEMENT));
        }
        self.reset();
    }

    fn text(&mut self, bytes: &[u8], emit: &mut impl FnMut(Token)) -> usize {
        // Without an early exit inside a block, the compiler tests a whole block at once.
        let is_plain = |block: &&[u8; 32]| !block.iter().fold(false, |found, &byte| found | is_control(byte));
        let plain = bytes.as_chunks().0.iter().take_while(is_plain).count() * 32;
        let length = plain + bytes[plain..].iter().take_while(|&&byte| !is_control(byte)).count();
        let whole = if length == bytes.len() { whole_characters(bytes) } else { length };
        match str::from_utf8(&bytes[..whole]) {
            Ok("") => {}
            Ok(text) => emit(Token::Text(text.as_bytes())),
            Err(_) => emit(Token::Text(String::from_utf8_lossy(&bytes[..whole]).as_bytes())),
        }
        self.pending.extend_from_slice(&bytes[whole..length]);
        length
    }

    fn finish_character(&mut self, byte: u8, emit: &mut impl FnMut(Token)) -> usize {
        self.pending.push(byte);
        let (text, taken) = match str::from_utf8(&self.pending) {
            Ok(_) => (self.pending.as_slice(), 1),
            Err(error) if error.error_len().is_none() => return 1,
            Err(_) => (REPLACEMENT, 0),
        };
        emit(Token::Text(text));
        self.pending.clear();
        taken
    }

    /// Takes a control character or a byte of a sequence. Returns 0 if the byte ended the sequence without being in it.
    fn step(&mut self, byte: u8, emit: &mut impl FnMut(Token)) -> usize {
        match (self.mode, byte) {
            (Mode::ControlString, 0x07 | ESC) => {
                if let [ESC, b']', content @ ..] = self.pending.as_slice()
                    && self.length <= SEQUENCE_BYTES
                {
                    emit(Token::Command(content));
                }
                self.reset();
                return usize::from(byte != ESC);
            }
            (_, ESC) => {
                self.reset();
                self.keep(byte, Mode::Escape);
            }
            (_, 0x18 | 0x1a) => self.reset(),
            (Mode::Text, _) => emit(Token::Control(byte)),
            (Mode::ControlString, _) if self.length < CONTROL_STRING_BYTES => self.keep(byte, self.mode),
            (Mode::ControlString, _) | (_, 0x80..) => {
                self.reset();
                return 0;
            }
            (_, b'\t' | b'\n' | b'\r') => emit(Token::Text(&[byte])),
            (_, ..0x20 | 0x7f) => emit(Token::Control(byte)),
            (Mode::Escape, b'[') if self.length == 1 => self.keep(byte, Mode::Parameters),
            (Mode::Escape, b']' | b'P' | b'X' | b'^' | b'_') if self.length == 1 => {
                self.keep(byte, Mode::ControlString);
            }
            (Mode::Escape, ..0x30) | (Mode::Parameters, ..0x40) => self.keep(byte, self.mode),
            _ => {
                self.keep(byte, self.mode);
                if self.length <= SEQUENCE_BYTES {
                    emit(Token::Sequence(&self.pending));
                }
                self.reset();
            }
        }
        1
    }

    fn keep(&mut self, byte: u8, mode: Mode) {
        self.mode = mode;
        self.length = self.length.saturating_add(1);
        if self.length <= SEQUENCE_BYTES {
            self.pending.push(byte);
        }
    }

    fn reset(&mut self) {
        self.mode = Mode::Text;
        self.pending.clear();
        self.length = 0;
    }
}

fn is_control(byte: u8) -> bool {
    ((byte < 0x20) & (byte != b'\t') & (byte != b'\n') & (byte != b'\r')) | (byte == 0x7f)
}

impl Token<'_> {
    /// Spells a move to the first column as the carriage return that it amounts to.
    pub fn simplified(self) -> Self {
        match self {
            Token::Sequence(b"\x1b[G" | b"\x1b[0G" | b"\x1b[1G") => Token::Text(b"\r"),
            token => token,
        }
    }
}
