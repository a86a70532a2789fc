//! The key, or sequence of keys, with which a person leaves a terminal running.

use std::fmt;
use std::str::FromStr;

/// Its bytes. Empty means that no key detaches.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DetachKey(Vec<u8>);

/// Finds the key in what a person types, however the input is split into reads.
pub struct Finder {
    key: DetachKey,
    /// How many keys of the sequence have been seen.
    seen: usize,
    /// Those keys, as they were typed.
    held: Vec<u8>,
}

impl DetachKey {
    /// Ctrl-], as in telnet and virsh.
    pub fn usual() -> Self {
        Self(vec![0x1d])
    }

    pub fn is_none(&self) -> bool {
        self.0.is_empty()
    }

    pub fn finder(self) -> Finder {
        Finder { key: self, seen: 0, held: Vec::new() }
    }
}

impl FromStr for DetachKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "none" {
            return Ok(Self::default());
        }
        let byte = |name: &str| {
            let lower = name.to_ascii_lowercase();
            let control = ["ctrl-", "ctrl+", "c-", "^"].iter().find_map(|prefix| lower.strip_prefix(prefix));
            match (control.map(str::as_bytes), name.as_bytes()) {
                // Not Ctrl-[, which is how every arrow key starts.
                (Some(&[key @ (b'a'..=b'z' | b'@' | b'\\'..=b'_')]), _) => Some(key & 0x1f),
                (_, &[key]) if key.is_ascii_graphic() => Some(key),
                _ => None,
            }
        };
        let bytes: Option<Vec<u8>> = text.split(',').map(byte).collect();
        bytes.map(Self).ok_or("write it like ctrl-], or ctrl-p,ctrl-q for a sequence, or none")
    }
}

impl fmt::Display for DetachKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |&byte: &u8| match byte {
            ..0x20 => format!("Ctrl-{}", char::from(byte | 0x40)),
            _ => char::from(byte).to_string(),
        };
        formatter.write_str(&self.0.iter().map(name).collect::<Vec<_>>().join(" "))
    }
}

impl Finder {
    /// Returns what is for the program, and whether the key came after it.
    pub fn feed(&mut self, mut typed: &[u8]) -> (Vec<u8>, bool) {
        if self.key.is_none() {
            return (typed.to_vec(), false);
        }
        let mut passed = Vec::new();
        while !typed.is_empty() {
            let length = match spelling(self.key.0[self.seen], typed) {
                Some(length) => length,
                None if self.seen > 0 => {
                    passed.append(&mut self.held);
                    self.seen = 0;
                    continue;
                }
                None => {
                    passed.push(typed[0]);
                    typed = &typed[1..];
                    continue;
                }
            };
            self.held.extend(&typed[..length]);
            typed = &typed[length..];
            self.seen += 1;
            if self.seen == self.key.0.len() {
                (self.seen, self.held) = (0, Vec::new());
                return (passed, true);
            }
        }
        (passed, false)
    }
}

/// The length of `key` at the start of `typed`. Editors ask xterm and kitty to spell control keys as sequences.
fn spelling(key: u8, typed: &[u8]) -> Option<usize> {
    match typed[0] {
        first if first == key => Some(1),
        0x1b if key < 0x20 => {
            let code = (key | 0x40).to_ascii_lowercase();
            let sequences = [format!("\x1b[27;5;{code}~"), format!("\x1b[{code};5u")];
            sequences.iter().find(|sequence| typed.starts_with(sequence.as_bytes())).map(String::len)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(key: &str, chunks: &[&str], passed: &str, found: bool) {
        let mut finder = key.parse::<DetachKey>().unwrap().finder();
        let fed: Vec<_> = chunks.iter().map(|chunk| finder.feed(chunk.as_bytes())).collect();
        let bytes: Vec<u8> = fed.iter().flat_map(|(bytes, _)| bytes.clone()).collect();
        assert_eq!((String::from_utf8(bytes).unwrap().as_str(), fed.last().unwrap().1), (passed, found));
    }

    #[test]
    fn finds_the_key_and_passes_on_all_else() {
        check("ctrl-]", &["ls\x1dpwd"], "ls", true);
        check("C-]", &["\x1b[A"], "\x1b[A", false);
        check("^]", &["a\x1b[27;5;93~"], "a", true);
        check("Ctrl-A", &["\x1b[97;5u"], "", true);
        check("ctrl-p,ctrl-q", &["\x10", "\x11"], "", true);
        check("ctrl-p,ctrl-q", &["\x10", "x\x11"], "\x10x\x11", false);
        check("ctrl-a,d", &["\x01\x01d"], "\x01", true);
        check("none", &["\x1d"], "\x1d", false);
    }

    #[test]
    fn refuses_what_is_no_key() {
        for text in ["", "ctrl-", "ctrl-[", "ctrl-1", "escape", "a,,b", "é"] {
            assert!(text.parse::<DetachKey>().is_err(), "{text}");
        }
    }
}
