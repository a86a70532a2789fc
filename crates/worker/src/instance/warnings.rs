//! Warnings about a running sandbox that come up in the background, and wait for the next result to carry them.

use parking_lot::Mutex;

use crate::limits;

#[derive(Default)]
pub struct Warnings(Mutex<Vec<String>>);

impl Warnings {
    pub fn add(&self, warning: String) {
        let mut waiting = self.0.lock();
        if waiting.len() < limits::DENIALS && !waiting.contains(&warning) {
            waiting.push(warning);
        }
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }
}
