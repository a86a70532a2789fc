//! Puts the user's terminal in raw mode for a sandboxed program. However `sbx` ends, the terminal is restored.

mod modes;

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Once;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::termios::{self, OptionalActions, Termios};
use sandboxd_protocol::terminals::{MOST_COLS, MOST_ROWS};
use sandboxd_protocol::text;

use self::modes::Modes;
use crate::output;

/// How long restoring waits for output that is stuck.
const STUCK_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

// These are global because a panic hook needs them.
/// The settings from before raw mode, while it lasts.
static SAVED: Mutex<Option<Termios>> = Mutex::new(None);
/// The modes that the program has changed. `None` unless a [`Console`] exists and standard output is a terminal.
static MODES: Mutex<Option<Modes>> = Mutex::new(None);

/// Restores the terminal when it is dropped.
pub struct Console(());

/// Rows and columns, if there is a terminal and it knows them.
pub fn size() -> Option<(u16, u16)> {
    let sizes = [io::stdout().as_fd(), io::stdin().as_fd(), io::stderr().as_fd()].map(termios::tcgetwinsize);
    let size = sizes.into_iter().flatten().find(|size| size.ws_row > 0 && size.ws_col > 0)?;
    Some((size.ws_row.min(MOST_ROWS), size.ws_col.min(MOST_COLS)))
}

/// Whether a real terminal shows the output and answers its queries.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// A job in the background is stopped if it changes the terminal's settings.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

/// Whether the next line of a message needs a line of its own.
pub fn is_mid_line() -> bool {
    MODES.lock().as_ref().is_some_and(Modes::is_mid_line)
}

/// Shows a program's output.
pub fn show(bytes: &[u8]) -> io::Result<()> {
    let mut modes = MODES.lock();
    modes.iter_mut().for_each(|modes| modes.follow(bytes));
    output::write_all(io::stdout().as_fd(), bytes)
}

/// Restores the terminal while `pause` runs, and shows no output meanwhile.
pub fn while_restored<T>(pause: impl FnOnce() -> T) -> Result<T> {
    let mut modes = MODES.try_lock_for(STUCK_OUTPUT_TIMEOUT);
    let mut modes = modes.as_deref_mut().and_then(Option::as_mut);
    modes.iter_mut().for_each(|modes| write(&modes.undo()));
    leave_raw_mode();
    let result = pause();
    enter_raw_mode()?;
    modes.iter().for_each(|modes| write(&modes.redo()));
    Ok(result)
}

/// Whether a sandboxed program has the terminal.
pub fn is_taken() -> bool {
    SAVED.lock().is_some()
}

/// If a program fills the screen, rings the bell and writes over its top line, until the program draws that again.
pub fn announce_over_full_screen(line: &str) -> bool {
    let modes = MODES.lock();
    let is_full_screen = modes.as_ref().is_some_and(Modes::is_full_screen);
    if is_full_screen {
        let line = text::escape(line);
        write(&format!("\x18\x07\x1b7\x1b[H\x1b[0;7m{line}\x1b[0m\x1b[K\x1b8"));
    }
    is_full_screen
}

/// Restores the terminal for good. Any thread may call it, and more than once.
pub fn restore() {
    if let Some(mut modes) = MODES.try_lock_for(STUCK_OUTPUT_TIMEOUT).and_then(|mut modes| modes.take()) {
        write(&modes.undo());
    }
    leave_raw_mode();
}

impl Console {
    pub fn take() -> Result<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                let was_raw = SAVED.lock().is_some();
                restore();
                report(panic);
                // The thread that died may be the only one that reads the keyboard.
                if was_raw {
                    std::process::exit(output::OWN_FAILURE.into());
                }
            }));
        });
        enter_raw_mode()?;
        *MODES.lock() = io::stdout().is_terminal().then(Modes::default);
        Ok(Self(()))
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        restore();
    }
}

fn enter_raw_mode() -> Result<()> {
    let Ok(mut settings) = termios::tcgetattr(io::stdin()) else { return Ok(()) };
    // In the background this stops us, until the shell's line editor has let go of the settings.
    if is_in_background() && termios::tcdrain(io::stdin()).is_ok() {
        settings = termios::tcgetattr(io::stdin()).context("read the terminal's settings")?;
    }
    SAVED.lock().get_or_insert_with(|| settings.clone());
    settings.make_raw();
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &settings).context("put the terminal in raw mode")
}

// Neither can fail unless the terminal is gone.
fn leave_raw_mode() {
    if let Some(saved) = SAVED.lock().take() {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &saved);
    }
}

fn write(sequences: &str) {
    let _ = output::write_all(io::stdout().as_fd(), sequences.as_bytes());
}

#[cfg(test)]
mod tests {
    use rustix::pty::{self, OpenptFlags};

    use super::*;

    const IS_CHILD: &str = "SBX_TEST_PANICS";

    /// It runs itself again, on a terminal, to do the panicking.
    #[test]
    fn a_panic_in_any_thread_restores_the_terminal() {
        if std::env::var_os(IS_CHILD).is_some() {
            let _console = Console::take().unwrap();
            show(b"\x1b[?1049h").unwrap();
            let _ = std::thread::spawn(|| panic!("on purpose")).join();
            std::process::exit(0);
        }
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        let before = termios::tcgetattr(&master).unwrap().local_modes;
        let ended = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["--nocapture", "a_panic_in_any_thread"])
            .env(IS_CHILD, "1")
            .stdin(slave())
            .stdout(slave())
            .output()
            .unwrap();
        assert_eq!(ended.status.code(), Some(output::OWN_FAILURE.into()));
        assert_eq!(termios::tcgetattr(&master).unwrap().local_modes, before);
        let mut shown = Vec::new();
        // The end of a terminal's output is an error.
        io::Read::read_to_end(&mut std::fs::File::from(master), &mut shown).unwrap_err();
        assert!(shown.ends_with(b"\x1b[?1049h\x1b[?1049l"));
    }
}
