//! The errors that any reader of a blob can end in. The worker says which blob "it" is.

use std::io;

use sandboxd_protocol::Error;

pub fn damaged(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("it is damaged: {why}; get a new copy"))
}

pub fn cut_short() -> Error {
    damaged("it ends too soon")
}

/// Explains an error of any reader here.
pub fn unreadable(cause: io::Error) -> Error {
    match cause.downcast::<Error>() {
        Ok(error) => error,
        Err(cause) if cause.raw_os_error().is_some() => Error::io("read it", cause),
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => cut_short(),
        Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => {
            Error::limit("decompressing it takes too much memory; compress it with a smaller dictionary")
        }
        Err(cause) => damaged(cause),
    }
}
