//! The output of one command as it would be left on an endless screen, bounded by keeping its head and tail.

use sandboxd_protocol::text::{gap_mark, is_continuation};

use crate::limits::EXEC_OUTPUT_BYTES;
use crate::scanner::Token;

const HALF: usize = EXEC_OUTPUT_BYTES / 2;

#[derive(Default)]
pub struct Capture {
    /// The head, once output has been dropped after it.
    head: Vec<u8>,
    text: Vec<u8>,
    dropped: u64,
    returned: bool,
}

impl Capture {
    pub fn push(&mut self, token: Token) {
        match token.simplified() {
            Token::Text(text) => {
                for (index, piece) in text.split(|&byte| byte == b'\r').enumerate() {
                    self.returned |= index > 0;
                    if let Some(&first) = piece.first() {
                        if std::mem::take(&mut self.returned) && first != b'\n' {
                            self.text.truncate(memchr::memrchr(b'\n', &self.text).map_or(0, |end| end + 1));
                        }
                        self.text.extend_from_slice(piece);
                    }
                }
                if self.text.len() > 2 * EXEC_OUTPUT_BYTES {
                    self.shrink();
                }
            }
            Token::Control(0x08) if self.text.last() != Some(&b'\n') => {
                while self.text.pop().is_some_and(is_continuation) {}
            }
            _ => {}
        }
    }

    /// The text, and how many bytes are missing from its middle.
    pub fn finish(mut self) -> (String, u64) {
        if self.head.len() + self.text.len() > EXEC_OUTPUT_BYTES {
            self.shrink();
        }
        let gap = if self.dropped > 0 { gap_mark(self.dropped) } else { String::new() };
        (String::from_utf8_lossy(&[&self.head, gap.as_bytes(), &self.text].concat()).into_owned(), self.dropped)
    }

    fn shrink(&mut self) {
        if self.head.is_empty() {
            self.head = self.text.drain(..self.boundary(HALF)).collect();
        }
        let excess = self.boundary(self.text.len().saturating_sub(HALF));
        self.text.drain(..excess);
        self.dropped += excess as u64;
    }

    fn boundary(&self, index: usize) -> usize {
        index + self.text[index..].iter().take_while(|&&byte| is_continuation(byte)).count()
    }
}
