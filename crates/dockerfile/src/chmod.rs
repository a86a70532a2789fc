//! The value of `--chmod`: an octal mode, or changes such as `u=rwX,go-w`.

use std::str::FromStr;

use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

const ALL: u32 = 0o7777;
const EXECUTE: u32 = 0o111;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Chmod(Vec<Change>);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Change {
    /// The bits that it is about.
    who: u32,
    operator: char,
    bits: u32,
    /// `X`: also execution, for a directory or for what anyone may execute.
    is_searchable: bool,
}

impl Chmod {
    pub fn apply(&self, mode: u32, is_directory: bool) -> u32 {
        self.0.iter().fold(mode, |mode, &Change { who, operator, bits, is_searchable }| {
            let gains_execution = is_searchable && (is_directory || mode & EXECUTE != 0);
            let bits = (bits | if gains_execution { EXECUTE } else { 0 }) & who;
            match operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !who | bits,
            }
        })
    }
}

impl FromStr for Chmod {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let changes = match octal(text) {
            Some(bits) => Some(vec![vec![Change { who: ALL, operator: '=', bits, is_searchable: false }]]),
            None => text.split(',').map(clause).collect(),
        };
        let malformed = || Error::invalid(format!("`{text}` is not a mode; write it like 755 or u=rwX,go=rX"));
        changes.map(|changes| Self(changes.concat())).ok_or_else(malformed)
    }
}

pub fn octal(text: &str) -> Option<u32> {
    u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= ALL && !text.starts_with('+'))
}

fn clause(text: &str) -> Option<Vec<Change>> {
    let (mut who, mut changes) = (0, Vec::<Change>::new());
    for letter in text.chars() {
        match (letter, changes.last_mut()) {
            ('+' | '-' | '=', _) => {
                changes.push(Change {
                    who: if who == 0 { ALL } else { who },
                    operator: letter,
                    bits: 0,
                    is_searchable: false,
                });
            }
            (_, None) => who |= [0o4700, 0o2070, 0o1007, ALL]["ugoa".find(letter)?],
            ('X', Some(change)) => change.is_searchable = true,
            (_, Some(change)) => change.bits |= [0o444, 0o222, EXECUTE, 0o6000, 0o1000]["rwxst".find(letter)?],
        }
    }
    (!changes.is_empty()).then_some(changes)
}
