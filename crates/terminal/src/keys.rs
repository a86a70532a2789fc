//! Names of keys, and the bytes that xterm sends for them.

use sandboxd_protocol::{Error, Result, text};

use crate::limits;

const SHIFT: u8 = 1;
const ALT: u8 = 2;
const CONTROL: u8 = 4;

const MODIFIERS: [(&str, u8); 10] = [
    ("C-", CONTROL),
    ("Ctrl-", CONTROL),
    ("Ctrl+", CONTROL),
    ("^", CONTROL),
    ("M-", ALT),
    ("Alt-", ALT),
    ("Alt+", ALT),
    ("S-", SHIFT),
    ("Shift-", SHIFT),
    ("Shift+", SHIFT),
];

#[rustfmt::skip]
const NAMES: [(&str, Base); 29] = [
    ("Enter", Base::Character('\r')), ("Return", Base::Character('\r')), ("Tab", Base::Character('\t')),
    ("Escape", Base::Character('\x1b')), ("Esc", Base::Character('\x1b')), ("Space", Base::Character(' ')),
    ("Backspace", Base::Character('\x7f')),
    ("Up", Base::Cursor('A')), ("Down", Base::Cursor('B')), ("Right", Base::Cursor('C')), ("Left", Base::Cursor('D')),
    ("Home", Base::Cursor('H')), ("End", Base::Cursor('F')),
    ("Insert", Base::Numbered(2)), ("Delete", Base::Numbered(3)),
    ("PageUp", Base::Numbered(5)), ("PageDown", Base::Numbered(6)),
    ("F1", Base::Function('P')), ("F2", Base::Function('Q')), ("F3", Base::Function('R')), ("F4", Base::Function('S')),
    ("F5", Base::Numbered(15)), ("F6", Base::Numbered(17)), ("F7", Base::Numbered(18)), ("F8", Base::Numbered(19)),
    ("F9", Base::Numbered(20)), ("F10", Base::Numbered(21)), ("F11", Base::Numbered(23)), ("F12", Base::Numbered(24)),
];

#[derive(Clone, Copy)]
enum Base {
    Character(char),
    Cursor(char),
    Function(char),
    Numbered(u8),
}

/// A key's bytes, which may depend on the cursor mode.
pub struct Key {
    pub normal: String,
    pub application: String,
}

pub fn parse(names: &[String]) -> Result<Vec<Key>> {
    if names.is_empty() {
        return Err(Error::invalid("keys is empty; name at least one, such as Enter"));
    }
    if names.len() > limits::KEYS {
        return Err(Error::limit(format!("more than {} keys; send text with shell_write", limits::KEYS)));
    }
    names.iter().map(|name| key(name).ok_or_else(|| unknown(name))).collect()
}

fn key(mut name: &str) -> Option<Key> {
    let mut held = 0;
    while let Some((prefix, modifier)) = MODIFIERS.iter().find(|(prefix, _)| {
        name.split_at_checked(prefix.len())
            .is_some_and(|(head, rest)| head.eq_ignore_ascii_case(prefix) && !rest.is_empty())
    }) {
        held |= modifier;
        name = &name[prefix.len()..];
    }
    let named = NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, base)| *base);
    let normal = match named.or_else(|| name.parse().ok().map(Base::Character))? {
        Base::Character('\t') if held == SHIFT => "\x1b[Z".to_owned(),
        Base::Character(character) => modified(character, held)?,
        Base::Cursor(letter) if held == 0 => {
            return Some(Key { normal: format!("\x1b[{letter}"), application: format!("\x1bO{letter}") });
        }
        Base::Function(letter) if held == 0 => format!("\x1bO{letter}"),
        Base::Cursor(letter) | Base::Function(letter) => format!("\x1b[1;{}{letter}", held + 1),
        Base::Numbered(number) if held == 0 => format!("\x1b[{number}~"),
        Base::Numbered(number) => format!("\x1b[{number};{}~", held + 1),
    };
    Some(Key { application: normal.clone(), normal })
}

fn modified(mut character: char, held: u8) -> Option<String> {
    if held & SHIFT != 0 {
        character = character.is_ascii_alphabetic().then(|| character.to_ascii_uppercase())?;
    }
    if held & CONTROL != 0 {
        character = match character {
            '@'..='_' | 'a'..='z' | ' ' => char::from(character as u8 & 0x1f),
            '/' => '\x1f',
            '?' => '\x7f',
            '\x7f' => '\x08',
            _ => return None,
        };
    }
    Some(if held & ALT != 0 { format!("\x1b{character}") } else { character.to_string() })
}

fn unknown(name: &str) -> Error {
    let error = Error::invalid(format!("unknown key `{}`", text::escape(&*text::shorten(name, 32))));
    match text::nearest(name, NAMES.map(|(known, _)| known)) {
        Some(known) => error.advise(format!("did you mean `{known}`? For text use shell_write")),
        None => error.advise("use one character or a name such as Enter, Up or C-c; for text use shell_write"),
    }
}
