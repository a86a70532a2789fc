//! Reads the text files that people edit. It is here because the supervisor reads its configuration with it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use sandboxd_protocol::{Error, Result, text};

use crate::{limits, sys};

/// Reads a small regular file as editors save text: UTF-8 or UTF-16, with or without a BOM, any line ends.
pub fn read_text(path: &Path) -> io::Result<String> {
    // The path may be a planted link. Some devices act on being opened, and the kernel's files on being read.
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let metadata = place.metadata()?;
    if !metadata.is_file() || metadata.len() > limits::SETTINGS_FILE_BYTES {
        return Err(io::Error::other("it is not a regular file of at most 1 MiB"));
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize + 1);
    if metadata.len() > 0 {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(sys::fd_path(place.as_fd()))?;
        file.take(limits::SETTINGS_FILE_BYTES).read_to_end(&mut bytes)?;
    }
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Parses what [`read_text`] read. An error starts with the file and line.
pub fn parse_toml<T: serde::de::DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    let at = |offset: usize, cause: &str| {
        let line = text.as_bytes()[..offset.min(text.len())].iter().filter(|byte| **byte == b'\n').count() + 1;
        Error::invalid(format!("{}:{line}: {cause}", path.display()))
    };
    // In a comment a bad byte does no harm. In a path it would make a rule miss its file.
    let damaged =
        |(offset, _): &(usize, &str)| !text[..*offset].rsplit('\n').next().is_some_and(|line| line.contains('#'));
    if let Some((offset, _)) = text.match_indices('\u{fffd}').find(damaged) {
        return Err(at(offset, "this line is not UTF-8; save the file as UTF-8"));
    }
    toml::from_str(text)
        .map_err(|error| at(error.span().map_or(0, |span| span.start), &text::suggest_known(error.message())))
}
