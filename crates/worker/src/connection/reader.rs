//! Reads bounded lines from a client, and notices when it has gone.

use std::os::fd::AsFd;

use tokio::io::{AsyncBufReadExt, BufReader, Interest};
use tokio::net::unix::OwnedReadHalf;

use crate::limits;

pub enum Line {
    Whole(Vec<u8>),
    TooLong,
    End,
}

/// Reads one line. One that is too long is read to its end and not kept.
pub async fn read_line(reader: &mut BufReader<OwnedReadHalf>) -> Line {
    let mut line = Some(Vec::new());
    loop {
        let available = reader.fill_buf().await.unwrap_or_default();
        let end = available.iter().position(|byte| *byte == b'\n');
        let part = &available[..end.map_or(available.len(), |end| end + 1)];
        line = line.filter(|line| line.len() + part.len() <= limits::REQUEST_BYTES);
        line.iter_mut().for_each(|line| line.extend_from_slice(part));
        let count = part.len();
        reader.consume(count);
        match line {
            Some(line) if line.is_empty() => return Line::End,
            Some(line) if end.is_some() || count == 0 => return Line::Whole(line),
            None if end.is_some() || count == 0 => return Line::TooLong,
            _ => {}
        }
    }
}

/// Returns when the client has closed the socket altogether, and not just its sending side.
pub async fn hang_up(socket: &OwnedReadHalf) {
    // A hang-up is reported whatever is asked for, and no client sends priority data.
    let copy = socket.as_ref().as_fd().try_clone_to_owned();
    match copy.and_then(|copy| sandboxd_ipc::watch(copy, Interest::PRIORITY)) {
        Ok(watched) => drop(watched.ready(Interest::PRIORITY).await),
        Err(_) => std::future::pending().await,
    }
}
