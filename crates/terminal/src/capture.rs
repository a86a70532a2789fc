//! The output of one command as it would be left on an endless screen, bounded by keeping its head and tail.

use sandboxd_output::{HeadTail, Token};
use sandboxd_protocol::text::{gap_mark, is_continuation, whole_characters};

use crate::limits::EXEC_OUTPUT_BYTES;

pub struct Capture {
    text: HeadTail,
    /// The cursor is back at the start of the last line, so more text replaces that line.
    returned: bool,
}

impl Default for Capture {
    fn default() -> Self {
        Self { text: HeadTail::new(EXEC_OUTPUT_BYTES), returned: false }
    }
}

impl Capture {
    pub fn push(&mut self, token: Token) {
        match token.simplified() {
            Token::Text(text) => {
                for (index, piece) in text.split(|&byte| byte == b'\r').enumerate() {
                    self.returned |= index > 0;
                    if let Some(&first) = piece.first() {
                        if std::mem::take(&mut self.returned) && first != b'\n' {
                            while self.text.last() != Some(b'\n') && self.text.pop().is_some() {}
                        }
                        self.text.push(piece);
                    }
                }
            }
            Token::Control(0x08) if self.text.last() != Some(b'\n') => {
                while self.text.pop().is_some_and(is_continuation) {}
            }
            _ => {}
        }
    }

    /// The text, and how many bytes are missing from its middle.
    pub fn finish(self) -> (String, u64) {
        let ((_, head), (_, tail)) =
            (self.text.read(0, usize::MAX), self.text.read(self.text.tail_start(), usize::MAX));
        if self.text.dropped() == 0 {
            return (String::from_utf8_lossy(&head).into_owned(), 0);
        }
        let head = &head[..whole_characters(&head)];
        let tail = &tail[tail.iter().take_while(|byte| is_continuation(**byte)).count()..];
        let dropped = self.text.end() - (head.len() + tail.len()) as u64;
        (String::from_utf8_lossy(&[head, gap_mark(dropped).as_bytes(), tail].concat()).into_owned(), dropped)
    }
}
