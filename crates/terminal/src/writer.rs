//! Writes bytes to a terminal: unmixed with others, in bounded time, and without the kernel cutting a long line.

use rustix::io::Errno;
use rustix::termios::{SpecialCodeIndex, Termios};
use sandboxd_protocol::{Error, Result};
use tokio::sync::MutexGuard;
use tokio::time::{Instant, sleep_until, timeout};

use crate::echo::Echoer;
use crate::limits::{STALL_TIME, WRITE_STALL, WRITE_TIME};
use crate::messages::InputWait;
use crate::patience::Patience;
use crate::pty::{self, Pty};
use crate::terminal::Terminal;

/// In canonical mode the kernel silently drops what a line has beyond 4095 bytes.
const LINE_BYTES: usize = 4000;

/// One call's turn at the keyboard.
pub(crate) struct Writer<'a> {
    terminal: &'a Terminal,
    /// The length of the line that is being typed.
    line: MutexGuard<'a, usize>,
    in_all: Patience,
}

impl Terminal {
    /// `None` if other writes take too long.
    pub(crate) async fn writer(&self) -> Option<Writer<'_>> {
        let line = timeout(WRITE_TIME + STALL_TIME, self.shared().writer.lock()).await.ok()?;
        Some(Writer { terminal: self, line, in_all: Patience::new(WRITE_TIME) })
    }

    /// Writes as much as the program takes in time, and remembers none of it.
    pub(crate) async fn deliver(&self, bytes: &[u8]) -> Result<usize> {
        let Some(mut writer) = self.writer().await else { return Ok(0) };
        writer.write(bytes, None).await
    }
}

impl Writer<'_> {
    /// Writes as much as the program takes in time. `echoer` is who repeats it if the terminal's echo is on; with
    /// `None`, nothing of the input is remembered.
    pub async fn write(&mut self, bytes: &[u8], echoer: Option<Echoer>) -> Result<usize> {
        let (terminal, pty) = (self.terminal, self.terminal.pty()?);
        let (mut written, mut without_progress) = (0, None);
        while written < bytes.len() && terminal.pty().is_ok() {
            let count = self.write_piece(&pty, &bytes[written..], echoer)?;
            if count > 0 {
                (written, without_progress) = (written + count, None);
                if written < bytes.len() {
                    tokio::task::yield_now().await;
                }
                continue;
            }
            // A program that keeps up is not worth a probe.
            let job = if without_progress.is_some() { terminal.shared().probe().await } else { InputWait::NotReading };
            let look_at = without_progress.get_or_insert_with(|| Patience::new(WRITE_STALL)).next_look(job);
            let Some(look_at) = self.in_all.next_look(job).and(look_at) else { break };
            tokio::select! {
                Ok(mut ready) = pty.master.writable(), if *self.line < LINE_BYTES => ready.clear_ready(),
                () = sleep_until(look_at) => {}
            }
        }
        Ok(written)
    }

    /// Writes without waiting, at most to where the line would be too long.
    fn write_piece(&mut self, pty: &Pty, bytes: &[u8], echoer: Option<Echoer>) -> Result<usize> {
        let (modes, line) = (pty.modes()?, &mut *self.line);
        if *line >= LINE_BYTES && !break_line(pty, &modes)? {
            return Ok(0);
        }
        *line %= LINE_BYTES;
        let mut length = *line;
        let fitting = bytes.iter().take(LINE_BYTES).take_while(|&&byte| {
            let fits = length < LINE_BYTES;
            length = line_after(length, byte, &modes);
            fits
        });
        let piece = &bytes[..fitting.count()];
        let mut state = self.terminal.lock();
        let piece = &piece[..write(pty, piece)?];
        if piece.is_empty() {
            return Ok(0);
        }
        *line = piece.iter().fold(*line, |length, &byte| line_after(length, byte, &modes));
        // Now, while the line is known not to be empty: on an empty one the same character means end of file.
        if *line >= LINE_BYTES && break_line(pty, &modes)? {
            *line = 0;
        }
        state.active_at = Instant::now();
        state.shell.iter_mut().for_each(|shell| shell.sent(piece));
        if pty::is_canonical(&modes) && !pty::echoes(&modes) {
            state.recording.iter_mut().for_each(|recording| recording.typed_unseen(piece, &modes));
        }
        if let Some(echoer) = echoer.and_then(|echoer| actual_echoer(pty, &modes, echoer)) {
            let offset = state.transcript.clean.end();
            state.echoes.sent(piece, echoer, offset);
        }
        Ok(piece.len())
    }
}

/// Makes room for more of a long line, and tells whether there is room.
///
/// In canonical mode the end-of-file character hands over the line so far and adds nothing to it. Otherwise the program
/// has to catch up first, as it may be about to switch to that mode.
fn break_line(pty: &Pty, modes: &Termios) -> Result<bool> {
    match modes.special_codes[SpecialCodeIndex::VEOF] {
        _ if !pty::is_canonical(modes) => Ok(!pty.input_queued()),
        0 => Ok(false),
        eof => Ok(write(pty, &[eof])? == 1),
    }
}

fn line_after(length: usize, byte: u8, modes: &Termios) -> usize {
    let is = |code| byte != 0 && pty::is_canonical(modes) && byte == modes.special_codes[code];
    let clearing = [SpecialCodeIndex::VEOF, SpecialCodeIndex::VKILL, SpecialCodeIndex::VINTR, SpecialCodeIndex::VQUIT];
    if ends_line(&byte) || clearing.into_iter().any(is) {
        0
    } else if is(SpecialCodeIndex::VERASE) || is(SpecialCodeIndex::VWERASE) {
        length.saturating_sub(1)
    } else {
        length + 1
    }
}

pub(crate) fn ends_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

fn write(pty: &Pty, bytes: &[u8]) -> Result<usize> {
    match rustix::io::retry_on_intr(|| rustix::io::write(&pty.master, bytes)) {
        Err(Errno::AGAIN) => Ok(0),
        result => result.map_err(|cause| Error::io("write to the terminal", cause)),
    }
}

/// Who repeats what was just written. `modes` are from before the write, and `echoer` is who does if echo is on.
fn actual_echoer(pty: &Pty, modes: &Termios, echoer: Echoer) -> Option<Echoer> {
    // No call both reads the modes and writes. Looking at the queue has the kernel take the input in.
    let came_on = || pty.input_queued() && pty.modes().is_ok_and(|modes| pty::echoes(&modes));
    match echoer {
        _ if pty::echoes(modes) => Some(echoer),
        _ if pty::is_canonical(modes) => None,
        Echoer::KernelThenEditor if came_on() => Some(echoer),
        Echoer::KernelThenEditor => Some(Echoer::EditorOrBoth),
        _ => Some(Echoer::Editor),
    }
}
