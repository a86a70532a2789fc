//! Raw output by offset, and people who attach. Neither moves the unread position.

use rustix::termios::SpecialCodeIndex;
use sandboxd_protocol::processes::{Output, ReadProcessOutput, Stream};
use sandboxd_protocol::text::whole_characters;
use sandboxd_protocol::{Encoding, Error, Result};
use tokio::time::Instant;

use crate::limits::{ATTACHMENTS, END_OF_FILE_KEYS, TRANSCRIPT_BYTES};
use crate::pty::Size;
use crate::state::State;
use crate::terminal::{Terminal, deadline};
use crate::transcript::View;
use crate::wait::Woken;

const CHUNK_BYTES: u64 = 64 << 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct AttachOptions {
    /// Where to start in the raw output. Without it, start with a redraw of the screen.
    pub offset: Option<u64>,
    /// Only watch.
    pub read_only: bool,
    /// Slow the program down rather than lose output. A watcher cannot.
    pub lossless: bool,
    /// The far end is a real terminal, which answers the program's queries, so the engine must not.
    pub answers_queries: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Chunk {
    Output {
        bytes: Vec<u8>,
        /// Where to attach again to go on from here.
        next_offset: u64,
        /// Output that was skipped because the reader fell behind. `bytes` is then a redraw.
        dropped_bytes: u64,
    },
    /// The program has ended, and all its output has been given.
    Ended(Option<i32>),
}

/// What the terminal knows of one attachment.
pub(crate) struct Attached {
    pub answers_queries: bool,
    pub lossless_at: Option<u64>,
    read_only: bool,
    /// `None` until the first redraw.
    offset: Option<u64>,
}

/// A person at a terminal. When the last one who can type is dropped, the terminal is handed back.
pub struct Attachment {
    terminal: Terminal,
    id: u64,
    read_only: bool,
}

impl Terminal {
    /// `read_process_output`. A terminal has one stream, so `stderr` is empty.
    pub async fn read_output(&self, params: ReadProcessOutput) -> Result<Output> {
        let text = params.encoding == Encoding::Utf8;
        let end = |state: &State| match params.stream {
            Stream::Stderr => 0,
            Stream::Stdout if text => state.transcript.end(View::Raw),
            Stream::Stdout => state.transcript.raw.end(),
        };
        if params.stream == Stream::Stdout {
            check_offset(&self.lock(), params.offset)?;
        }
        if let Some(wait) = params.wait_ms {
            self.within(Instant::now() + wait.0, |state| state.eof || end(state) > params.offset).await;
        }
        let state = self.lock();
        let (end, oldest) = (end(&state), state.transcript.raw.tail_start());
        let start = params.offset.max(oldest.min(end));
        let most = params.max_bytes.unwrap_or(TRANSCRIPT_BYTES) as u64;
        let mut bytes = state.transcript.raw.copy(start..end.min(start.saturating_add(most)));
        if text && start + (bytes.len() as u64) < end && whole_characters(&bytes) > 0 {
            bytes.truncate(whole_characters(&bytes));
        }
        let next_offset = start + bytes.len() as u64;
        let (data, dropped_bytes) = (params.encoding.encode(&bytes), start - params.offset);
        Ok(Output { data, next_offset, dropped_bytes, eof: state.eof && next_offset >= end })
    }

    /// Attaches a person. To lose nothing from the first byte on, call it straight after [`Terminal::start`], before
    /// the runtime can run another task.
    pub fn attach(&self, options: AttachOptions) -> Result<Attachment> {
        let AttachOptions { offset, read_only, lossless, answers_queries } = options;
        if read_only && lossless {
            return Err(Error::invalid("a watcher may not slow the program down; attach without read_only"));
        }
        let mut state = self.open()?;
        check_offset(&state, offset.unwrap_or(0))?;
        if state.attached.len() >= ATTACHMENTS {
            return Err(Error::limit(format!("{ATTACHMENTS} people are attached to this terminal; detach one")));
        }
        let id = state.attached.last_key_value().map_or(0, |(id, _)| id + 1);
        let lossless_at = lossless.then(|| offset.unwrap_or(state.transcript.raw.end()));
        let answers_queries = answers_queries && !read_only;
        state.attached.insert(id, Attached { answers_queries, lossless_at, read_only, offset });
        state.handed_back &= read_only;
        Ok(Attachment { terminal: self.clone(), id, read_only })
    }
}

fn check_offset(state: &State, offset: u64) -> Result<()> {
    match state.transcript.raw.end() {
        end if offset > end => {
            Err(Error::invalid(format!("offset {offset} is past the output's end; use at most {end}")))
        }
        _ => Ok(()),
    }
}

impl Attachment {
    /// Waits for the next output. Dropping the future loses nothing.
    pub async fn next(&self) -> Chunk {
        self.terminal.until(|state| self.take(state)).await
    }

    /// Types the person's bytes, of which nothing is remembered. Returns how many the program took in time.
    pub async fn write(&self, bytes: &[u8]) -> Result<usize> {
        self.check_writable()?;
        self.terminal.deliver(bytes).await
    }

    /// Ends the input. A terminal has only a key for that, which is lost if the program changes modes before reading
    /// it, and which ends only one read. So it is typed whenever the program waits, until the program ends.
    pub async fn end_input(&self) -> Result<()> {
        self.check_writable()?;
        let mut left = END_OF_FILE_KEYS;
        while left > 0 {
            match self.terminal.input_wanted_or(deadline(None), |state| state.eof).await {
                Woken::Done => break,
                Woken::Timeout => {}
                Woken::WantsInput => {
                    let key = self.terminal.pty()?.modes()?.special_codes[SpecialCodeIndex::VEOF];
                    self.write(&[key]).await?;
                    left -= 1;
                }
            }
        }
        Ok(())
    }

    /// Whether `input` asks to stop the terminal's own program, which only the person's shell could continue.
    pub fn asks_to_suspend(&self, input: &[u8]) -> bool {
        self.terminal.pty().is_ok_and(|pty| pty.is_lost_stop(input))
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        self.check_writable()?;
        self.terminal.set_size(size)
    }

    fn check_writable(&self) -> Result<()> {
        if self.read_only {
            Err(Error::denied("this attachment only watches; attach without read_only"))
        } else {
            Ok(())
        }
    }

    fn take(&self, state: &mut State) -> Option<Chunk> {
        let (raw, lagging) = (&state.transcript.raw, state.reader_lags());
        let person = state.attached.get_mut(&self.id)?;
        let (bytes, next_offset, dropped_bytes) = match person.offset {
            Some(offset) if offset == raw.end() => return state.eof.then_some(Chunk::Ended(state.exit_code)),
            Some(offset) if offset >= raw.tail_start() => {
                let end = raw.end().min(offset + CHUNK_BYTES);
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
        Some(Chunk::Output { bytes, next_offset, dropped_bytes })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.terminal.shared().update(|state| {
            state.attached.remove(&self.id);
            if !self.read_only && state.attached.values().all(|person| person.read_only) {
                (state.handed_back, state.needs_user) = (true, false);
            }
        });
    }
}
