//! Raw output by offset, and people who attach. Neither moves the unread position.

use rustix::termios::SpecialCodeIndex;
use sandboxd_protocol::processes::{Output, ReadProcessOutput, Stream};
use sandboxd_protocol::{Encoding, Error, Result};
use tokio::time::Instant;

use crate::limits::{CHUNK_BYTES, END_OF_FILE_KEYS};
use crate::messages::{AttachOptions, Chunk, Request};
use crate::need::{Question, Woken};
use crate::raw_output::{self, check_offset};
use crate::state::{Attached, PROBE_TIME, State};
use crate::terminal::{Terminal, deadline};
use crate::transcript::View;

/// A person at a terminal. When the last one who can type is dropped, the terminal is handed back.
pub struct Attachment {
    terminal: Terminal,
    id: u64,
    read_only: bool,
}

impl Terminal {
    /// `read_process_output`.
    pub async fn read_output(&self, params: ReadProcessOutput) -> Result<Output> {
        let end = |state: &State| match params.encoding {
            Encoding::Utf8 => state.transcript.end(View::Raw),
            Encoding::Base64 => state.transcript.raw.end(),
        };
        let is_stdout = params.stream == Stream::Stdout;
        if is_stdout {
            check_offset(&self.lock().transcript.raw, params.offset)?;
        }
        if let Some(wait) = params.wait_ms {
            self.within(Instant::now() + wait.0, |state| state.eof || (is_stdout && end(state) > params.offset)).await;
        }
        let state = self.lock();
        raw_output::read(&state.transcript.raw, end(&state), state.eof, &params)
    }

    /// Attaches a person. To lose nothing from the first byte on, call it straight after [`Terminal::start`], before
    /// the runtime can run another task.
    pub fn attach(&self, options: AttachOptions) -> Result<Attachment> {
        let AttachOptions { offset, read_only, lossless, answers_queries } = options;
        if read_only && lossless {
            return Err(Error::invalid("a watcher may not slow the program down; attach without read_only"));
        }
        let mut state = self.open()?;
        check_offset(&state.transcript.raw, offset.unwrap_or(0))?;
        let id = state.attached.last_key_value().map_or(0, |(id, _)| id + 1);
        let lossless_at = lossless.then(|| offset.unwrap_or(state.transcript.raw.end()));
        let answers_queries = answers_queries && !read_only;
        state.attached.insert(id, Attached { answers_queries, lossless_at, read_only, offset });
        state.handed_back &= read_only;
        Ok(Attachment { terminal: self.clone(), id, read_only })
    }
}

impl Attachment {
    /// Waits for the next output. `None` once the program has ended, and all its output has been given.
    pub async fn next(&self) -> Option<Chunk> {
        self.terminal.until(|state| self.take(state)).await
    }

    /// Types the person's bytes, of which nothing is remembered, however long the program takes over them.
    pub async fn write_all(&self, mut bytes: &[u8]) -> Result<()> {
        self.check_writable()?;
        self.terminal.note_typing(bytes);
        while !bytes.is_empty() {
            bytes = &bytes[self.terminal.deliver(bytes).await?..];
        }
        Ok(())
    }

    /// Ends the input. A terminal has only a key for that, which is lost if the program changes modes before reading
    /// it, and which ends only one read. So it is typed whenever the program waits, until the program ends.
    pub async fn end_input(&self) -> Result<()> {
        self.check_writable()?;
        let mut left = END_OF_FILE_KEYS;
        while left > 0 {
            match self.terminal.ask_until(Question::Takes, deadline(None), |state| state.eof).await {
                Woken::Done => break,
                Woken::Timeout { .. } => {}
                Woken::WantsInput { .. } => {
                    let key = self.terminal.pty()?.modes()?.special_codes[SpecialCodeIndex::VEOF];
                    self.terminal.deliver(&[key]).await?;
                    left -= 1;
                }
            }
        }
        Ok(())
    }

    /// Whether `input` asks to stop the terminal's own program, which only the person's shell could continue.
    pub async fn asks_to_suspend(&self, input: &[u8]) -> bool {
        self.terminal.pty().is_ok_and(|pty| pty.has_stop_for_leader(input))
            && self.terminal.shared().ask(Request::StopsByDefault, PROBE_TIME).await == Some(true)
    }

    fn check_writable(&self) -> Result<()> {
        if self.read_only {
            Err(Error::denied("this attachment only watches; attach without read_only"))
        } else {
            Ok(())
        }
    }

    /// `None` while there is nothing to say.
    fn take(&self, state: &mut State) -> Option<Option<Chunk>> {
        let (raw, lagging) = (&state.transcript.raw, state.reader_lags());
        let person = state.attached.get_mut(&self.id)?;
        let (bytes, next_offset, dropped_bytes) = match person.offset {
            Some(offset) if offset == raw.end() => return state.eof.then_some(None),
            Some(offset) if offset >= raw.tail_start() => {
                let end = raw.end().min(offset + CHUNK_BYTES as u64);
                (raw.copy(offset..end), end, 0)
            }
            offset => {
                let redraw = [&state.screen.redraw(), state.transcript.incomplete()].concat();
                (redraw, raw.end(), offset.map_or(0, |offset| raw.end() - offset))
            }
        };
        person.offset = Some(next_offset);
        person.lossless_at = person.lossless_at.and(person.offset);
        if lagging {
            self.terminal.shared().pump.notify_one();
        }
        Some(Some(Chunk { bytes: bytes.into(), next_offset, dropped_bytes }))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.terminal.shared().update(|state| {
            state.attached.remove(&self.id);
            if !self.read_only && state.attached.values().all(|person| person.read_only) {
                state.handed_back = true;
            }
        });
    }
}
