//! The progress bar of a pull: one line on standard error, which is erased at the end.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use sandboxd_protocol::images::ImageProgress;

use crate::{console, output};

const CELLS: u128 = 24;
const ERASE_REST: &str = "\x1b[K";

pub struct Bar {
    is_shown: bool,
}

impl Bar {
    pub fn on_terminal() -> Option<Self> {
        let can_erase = std::env::var_os("TERM").is_some_and(|term| term != "dumb");
        (io::stderr().is_terminal() && can_erase && !console::is_in_background()).then(|| Self { is_shown: false })
    }

    pub fn show(&mut self, progress: &ImageProgress) {
        // A line that wraps could not be erased.
        let room = console::size().map_or(usize::MAX, |(_, columns)| usize::from(columns).saturating_sub(1));
        self.is_shown = true;
        draw(&String::from_iter(render(progress).chars().take(room)));
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if self.is_shown {
            draw("");
        }
    }
}

fn draw(line: &str) {
    // There is nowhere to report that this failed.
    let _ = output::write_all(io::stderr().as_fd(), format!("\r{line}{ERASE_REST}").as_bytes());
}

fn render(
    &ImageProgress { downloaded_bytes, total_bytes, unpacked_layers, total_layers, .. }: &ImageProgress,
) -> String {
    let filled = (u128::from(downloaded_bytes) * CELLS).checked_div(total_bytes.into()).unwrap_or(CELLS).min(CELLS);
    format!(
        "[{:<cells$}] {} of {}, {unpacked_layers} of {total_layers} layers unpacked",
        "=".repeat(filled as usize),
        output::bytes(downloaded_bytes),
        output::bytes(total_bytes),
        cells = CELLS as usize,
    )
}
