//! Relays a WebSocket (RFC 6455), and scrubs the server's messages, also across their fragments.

use std::io;
use std::sync::Arc;

use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::secrets::scrub::{Patterns, Scrubber};

/// In the first byte of a frame. The reserved bits mean an extension, such as compression, and none was offered.
const FINAL: u8 = 0x80;
const RESERVED: u8 = 0x70;
const CONTROL: u8 = 0x08;
const CONTINUATION: u8 = 0;
const MAX_CONTROL: u64 = 125;

/// Ends with the server's direction. A client that has gone ends that, as the server is told.
pub async fn relay(client: Upgraded, server: Upgraded, patterns: &Arc<Patterns>) {
    let (mut from_client, to_client) = tokio::io::split(TokioIo::new(client));
    let (from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    let upload = async {
        if tokio::io::copy(&mut from_client, &mut to_server).await.is_ok() && to_server.shutdown().await.is_ok() {
            tokio::time::sleep(crate::relay::LAST_WORDS_TIME).await;
        }
    };
    tokio::select! {
        () = upload => {}
        _ = download(BufReader::new(from_server), to_client, patterns) => {}
    }
}

async fn download(
    mut server: impl AsyncBufRead + Unpin,
    mut client: impl AsyncWrite + Unpin,
    patterns: &Arc<Patterns>,
) -> io::Result<()> {
    let mut messages = Scrubber::new(patterns.clone());
    while !server.fill_buf().await?.is_empty() {
        let (mut kind, mut left) = read_header(&mut server).await?;
        let mut own = (kind & CONTROL != 0).then(|| Scrubber::new(patterns.clone()));
        let (scrubber, is_final) = (own.as_mut().unwrap_or(&mut messages), kind & FINAL != 0);
        // A last frame goes on as one, with what was held back before it. The length of any other is not known until
        // its end has been seen, so each piece of it becomes a fragment.
        let mut output = if is_final { header(kind, left + scrubber.held() as u64) } else { Vec::new() };
        loop {
            let piece = if left > 0 { server.fill_buf().await? } else { &[] };
            let length = piece.len().min(usize::try_from(left).unwrap_or(usize::MAX));
            if length == 0 && left > 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            scrubber.push(&piece[..length], &mut output);
            server.consume(length);
            left -= length as u64;
            if !is_final {
                output.splice(..0, header(std::mem::replace(&mut kind, CONTINUATION), output.len() as u64));
            } else if left == 0 {
                scrubber.flush(&mut output);
            }
            client.write_all(&std::mem::take(&mut output)).await?;
            client.flush().await?;
            if left == 0 {
                break;
            }
        }
    }
    client.shutdown().await
}

/// The first byte, and the length.
async fn read_header(server: &mut (impl AsyncBufRead + Unpin)) -> io::Result<(u8, u64)> {
    let (kind, short) = (server.read_u8().await?, server.read_u8().await?);
    let length = match short {
        0..126 => short.into(),
        126 => server.read_u16().await?.into(),
        127 => server.read_u64().await?,
        // A server does not mask its frames.
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    let most = if kind & CONTROL == 0 { 1 << 62 } else { MAX_CONTROL };
    let is_valid = kind & RESERVED == 0 && length <= most && (kind & CONTROL == 0 || kind & FINAL != 0);
    if is_valid { Ok((kind, length)) } else { Err(io::ErrorKind::InvalidData.into()) }
}

fn header(kind: u8, length: u64) -> Vec<u8> {
    match length {
        0..126 => vec![kind, length as u8],
        126..0x1_0000 => [&[kind, 126][..], &(length as u16).to_be_bytes()].concat(),
        _ => [&[kind, 127][..], &length.to_be_bytes()].concat(),
    }
}
