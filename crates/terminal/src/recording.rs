//! Spells a terminal's output as asciicast v2. Input is never recorded, and a password that is printed back is masked.

use std::time::{Instant, SystemTime};

use rustix::termios::{SpecialCodeIndex, Termios};
use sandboxd_protocol::text::{is_continuation, whole_characters};
use serde_json::{Value, json};

use crate::limits::SECRET_BYTES;
use crate::redact::Redactor;
use crate::size::Size;

/// The events that have yet to be written.
pub struct Recording {
    started: Instant,
    lines: String,
    incomplete: Vec<u8>,
    /// Lines typed at a password prompt. They are masked only here, as not all that is typed without echo is secret.
    passwords: Redactor,
    /// The one that is being typed.
    password: Vec<u8>,
}

impl Recording {
    pub fn new(size: Size) -> Self {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let header = json!({ "version": 2, "width": size.cols(), "height": size.rows(), "timestamp": timestamp });
        Self {
            started: Instant::now(),
            lines: format!("{header}\n"),
            incomplete: Vec::new(),
            passwords: Redactor::default(),
            password: Vec::new(),
        }
    }

    /// Takes input at a password prompt, and edits it as the kernel will.
    pub fn typed_unseen(&mut self, input: &[u8], modes: &Termios) {
        for &byte in input {
            let is = |code| byte == modes.special_codes[code];
            if matches!(byte, b'\n' | b'\r') {
                self.passwords.add_unseen(&std::mem::take(&mut self.password));
            } else if is(SpecialCodeIndex::VERASE) {
                while self.password.pop().is_some_and(is_continuation) {}
            } else if is(SpecialCodeIndex::VKILL) || is(SpecialCodeIndex::VINTR) {
                self.password.clear();
            } else if self.password.len() < SECRET_BYTES {
                self.password.push(byte);
            }
        }
    }

    pub fn output(&mut self, bytes: &[u8]) {
        let shown = self.passwords.filter(bytes);
        self.text(&shown);
    }

    pub fn finish(&mut self) {
        let held = self.passwords.release();
        self.text(&held);
    }

    fn text(&mut self, bytes: &[u8]) {
        let mut bytes = [&self.incomplete, bytes].concat();
        self.incomplete = bytes.split_off(whole_characters(&bytes));
        if !bytes.is_empty() {
            self.event("o", &String::from_utf8_lossy(&bytes));
        }
    }

    pub fn resize(&mut self, size: Size) {
        self.event("r", &format!("{}x{}", size.cols(), size.rows()));
    }

    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.lines)
    }

    fn event(&mut self, code: &str, data: &str) {
        let time = self.started.elapsed().as_micros() as f64 / 1e6;
        self.lines += &format!("{}\n", json!([time, code, data]));
    }
}

/// The event that stands in for `left_out`, the lines for which a recording has no room.
pub fn limit_mark(left_out: &str) -> String {
    let first: Value = left_out.lines().next().and_then(|line| line.parse().ok()).unwrap_or_default();
    format!("{}\n", json!([first[0], "m", "the recording reached its size limit"]))
}
