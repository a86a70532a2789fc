//! Downloads one blob from one source, resuming where it was cut, and checks its size and its digest.

use std::io;

use hyper::StatusCode;
use hyper::header::{self, HeaderMap, HeaderValue};
use sandboxd_images::messages::Descriptor;
use sandboxd_images::{Digest, Hasher};
use sandboxd_protocol::Error;

use crate::failure::Failure;
use crate::http::{self, Client};
use crate::limits;
use crate::retry::Backoff;
use crate::source::Source;

/// What has come so far.
#[derive(Default)]
struct Received {
    bytes: u64,
    hash: Hasher,
}

/// `write` gets each piece with its offset. The offsets start again at 0 if a server cannot resume.
pub async fn download(
    client: &Client,
    source: &Source,
    blob: &Descriptor,
    mut write: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> Result<(), Failure> {
    let (mut received, mut backoff, mut furthest) = (Received::default(), Backoff::default(), 0);
    while let Err(failure) = resume(client, source, blob, &mut received, &mut write).await {
        if received.bytes >= furthest + limits::PROGRESS_BYTES {
            (backoff, furthest) = (Backoff::default(), received.bytes);
        }
        backoff.wait(failure).await?;
    }
    check_digest(source, blob.digest, received.hash.finish())
}

pub fn check_digest(source: &Source, expected: Digest, found: Digest) -> Result<(), Failure> {
    if found == expected { Ok(()) } else { Err(damaged(source, expected, &format!("its digest is {found}"))) }
}

async fn resume(
    client: &Client,
    source: &Source,
    blob: &Descriptor,
    received: &mut Received,
    write: &mut impl FnMut(&[u8], u64) -> io::Result<()>,
) -> Result<(), Failure> {
    // A connection can break after the last byte, and then there is no range left to ask for.
    if received.bytes == blob.size {
        return Ok(());
    }
    let range = HeaderValue::try_from(format!("bytes={}-", received.bytes)).ok().filter(|_| received.bytes > 0);
    let headers = HeaderMap::from_iter(range.map(|range| (header::RANGE, range)));
    let mut response = source.get(client, ("blobs", &blob.digest.to_string()), headers).await?;
    let start = format!("bytes {}-", received.bytes);
    if response.status != StatusCode::PARTIAL_CONTENT {
        *received = Received::default();
    } else if !response.header(header::CONTENT_RANGE).is_some_and(|range| range.starts_with(&start)) {
        *received = Received::default();
        return Err(http::cut_short(&response.url, "it sent another range than it was asked for"));
    }
    while let Some(piece) = response.next().await? {
        if piece.len() as u64 > blob.size - received.bytes {
            return Err(damaged(source, blob.digest, &format!("it has more than its {} bytes", blob.size)));
        }
        write(&piece, received.bytes).map_err(|cause| Failure::Local(Error::io("store a download", cause)))?;
        received.hash.update(&piece);
        received.bytes += piece.len() as u64;
    }
    if received.bytes < blob.size {
        return Err(http::cut_short(&response.url, &format!("{} of {} bytes came", received.bytes, blob.size)));
    }
    Ok(())
}

fn damaged(source: &Source, digest: Digest, why: &str) -> Failure {
    let message = format!("{digest} from {} is damaged: {why}", source.location.server);
    Error::invalid(message).advise("try again, or have the image pushed again").into()
}
