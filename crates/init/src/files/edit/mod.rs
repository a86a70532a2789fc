//! `edit_file`: locks a file, replaces text in it, and stores the result unless the file has changed meanwhile.

mod context;
mod mismatch;
mod replace;
mod store;

use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::Errno;
use sandboxd_protocol::Error;
use sandboxd_protocol::files::FileEdited;

use self::replace::Refusal;
use self::store::{Original, Stored};
use super::excerpt::refuse_utf16;
use super::messages::{Edit, Endings};
use super::operations::require_writable;
use crate::limits;
use crate::resolve::{Failure, Last, Parents, Result, resolve};

const RETRY_PAUSE: Duration = Duration::from_millis(2);

/// After its first line, an error may show some of the file.
pub fn edit(path: &[u8], edit: &Edit) -> Result<FileEdited> {
    let deadline = Instant::now() + limits::EDIT_WAIT;
    while Instant::now() < deadline {
        let place = resolve(path, Last::Follow, Parents::Require)?;
        // Opening it to write would copy it up in an overlay, and wake its watchers, even if nothing matches.
        let file = place.open_file(OFlags::RDONLY)?;
        require_writable(&place)?;
        // Where a filesystem has no locks, the check for changes stands alone.
        if fs::flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            std::thread::sleep(RETRY_PAUSE);
            continue;
        }
        let original = Original { place: &place, stat: file.metadata()?, content: read_whole(&file)?, file: &file };
        if edit.endings == Endings::OfFile {
            refuse_utf16(&original.content)?;
        }
        match replace::replace(&original.content, edit) {
            // The edit that held the lock before may have put another file in its place.
            Err(_) if !original.is_current()? => {}
            Err(Refusal::NoMatch) => return Err(Failure::refusal(mismatch::none(&original.content, &edit.old))),
            Err(Refusal::Several { count, lines }) => {
                return Err(Failure::refusal(mismatch::several(&original.content, count, &lines)));
            }
            Err(Refusal::TooLarge) => return Err(too_large()),
            Err(Refusal::NoChange) => {
                let error = Error::invalid("`new` differs only in line endings or a byte order mark, which are kept");
                return Err(Failure::refusal(error.advise("to change those, use `write_file`")));
            }
            Ok(edited) => {
                if original.replace_with(&edited.content)? == Stored::Done {
                    let context = context::around(&edited);
                    return Ok(FileEdited { replaced: edited.count, context });
                }
            }
        }
    }
    Err(Failure::refusal(Error::busy("another process has locked it or keeps changing it; try again when it is done")))
}

fn read_whole(file: &File) -> Result<Vec<u8>> {
    let size = file.metadata()?.len();
    if size > limits::EDITED_FILE_BYTES as u64 {
        return Err(too_large());
    }
    let mut content = Vec::with_capacity(size as usize);
    file.take(limits::EDITED_FILE_BYTES as u64 + 1).read_to_end(&mut content)?;
    if content.len() > limits::EDITED_FILE_BYTES { Err(too_large()) } else { Ok(content) }
}

fn too_large() -> Failure {
    let limit = limits::EDITED_FILE_BYTES >> 20;
    Failure::new(Errno::FBIG, format!("a file can have {limit} MiB before and after an edit, so use a command"))
}
