//! Reads a terminal's raw output by offset. It parses nothing, so the worker uses it too, on a terminal that has ended.

use sandboxd_output::HeadTail;
use sandboxd_protocol::processes::{Output, ReadProcessOutput, Stream};
use sandboxd_protocol::text::whole_characters;
use sandboxd_protocol::{Encoding, Error, Result};

use crate::limits::TRANSCRIPT_BYTES;

/// The result of `read_process_output`, from what `raw` has before `end`. A terminal has one stream, so `stderr` is
/// empty. `is_complete` says that no more is to come.
pub fn read(raw: &HeadTail, end: u64, is_complete: bool, params: &ReadProcessOutput) -> Result<Output> {
    let end = match params.stream {
        Stream::Stderr => 0,
        Stream::Stdout => check_offset(raw, params.offset).map(|()| end)?,
    };
    let start = params.offset.max(raw.tail_start().min(end));
    let most = params.max_bytes.unwrap_or(TRANSCRIPT_BYTES) as u64;
    let mut bytes = raw.copy(start..end.min(start.saturating_add(most)));
    if params.encoding == Encoding::Utf8 && start + (bytes.len() as u64) < end && whole_characters(&bytes) > 0 {
        bytes.truncate(whole_characters(&bytes));
    }
    let next_offset = start + bytes.len() as u64;
    let (data, dropped_bytes) = (params.encoding.encode(&bytes), start - params.offset);
    Ok(Output { data, next_offset, dropped_bytes, eof: is_complete && next_offset >= end })
}

pub fn check_offset(raw: &HeadTail, offset: u64) -> Result<()> {
    match raw.end() {
        end if offset > end => {
            Err(Error::invalid(format!("offset {offset} is past the output's end; use at most {end}")))
        }
        _ => Ok(()),
    }
}
