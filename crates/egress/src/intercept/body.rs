//! The body of an answer on its way to the client: decompressed if need be, and scrubbed, piece by piece.

use std::io::{self, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use hyper::body::{Body as _, Bytes, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};

use super::envelopes::Envelopes;
use crate::secrets::scrub::{Patterns, Scrubber};

/// How much is decompressed at a time. It can grow a thousandfold.
const COMPRESSED_PIECE: usize = 1024;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub struct Body {
    source: Option<Source>,
    /// What is left to give once `source` has ended.
    last: Option<Frame<Bytes>>,
}

struct Source {
    incoming: Incoming,
    /// What has come and has not been worked on.
    unread: Bytes,
    decoder: Option<Decoder>,
    envelopes: Option<Envelopes>,
    scrubber: Scrubber,
    patterns: Arc<Patterns>,
    report: Report,
}

/// Hears why an answer could not be checked.
type Report = Box<dyn Fn(&io::Error) + Send>;

enum Decoder {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

impl Body {
    pub fn text(text: String) -> Self {
        Self { source: None, last: Some(Frame::data(text.into())) }
    }

    /// Changes `headers` to describe what the client gets. The error is a compression that cannot be read.
    pub fn scrubbed(
        headers: &mut HeaderMap,
        incoming: Incoming,
        patterns: &Arc<Patterns>,
        report: Report,
    ) -> Result<Self, Vec<u8>> {
        if incoming.is_end_stream() {
            return Ok(Self { source: None, last: None });
        }
        let codings = list(headers, &header::CONTENT_ENCODING).chain(list(headers, &header::TRANSFER_ENCODING));
        let is_none =
            |coding: &[u8]| ["", "identity", "chunked"].iter().any(|it| coding.eq_ignore_ascii_case(it.as_bytes()));
        let codings = Vec::from_iter(codings.filter(|coding| !is_none(coding))).join(&b", "[..]);
        let decoder = match codings.to_ascii_lowercase().as_slice() {
            b"" => None,
            b"gzip" | b"x-gzip" => Some(Decoder::Gzip(Box::new(MultiGzDecoder::new(Vec::new())))),
            b"deflate" => Some(Decoder::Deflate(Box::new(ZlibDecoder::new(Vec::new())))),
            _ => return Err(codings),
        };
        let envelopes = Envelopes::of(headers);
        if decoder.is_some() || envelopes.is_some() {
            headers.remove(header::CONTENT_ENCODING);
            headers.remove(header::CONTENT_LENGTH);
        }
        let (scrubber, patterns) = (Scrubber::new(patterns.clone()), patterns.clone());
        Ok(Self {
            source: Some(Source { incoming, unread: Bytes::new(), decoder, envelopes, scrubber, patterns, report }),
            last: None,
        })
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut output = Vec::new();
        while output.is_empty() {
            let Some(source) = &mut self.source else { return Poll::Ready(self.last.take().map(Ok)) };
            // Decompressing waits for nothing, and must not keep other connections from their turn.
            let turn = ready!(tokio::task::coop::poll_proceed(context));
            if !source.unread.is_empty() {
                source.work(&mut output).inspect_err(&source.report)?;
                turn.made_progress();
                // HTTP/2 can then mark the last piece as the end, which spares it a frame.
                if !(source.unread.is_empty() && source.incoming.is_end_stream()) {
                    continue;
                }
            }
            let frame = match source.incoming.is_end_stream() {
                true => None,
                false => ready!(Pin::new(&mut source.incoming).poll_frame(context)).transpose()?,
            };
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => source.unread = data,
                end => {
                    source.finish(&mut output).inspect_err(&source.report)?;
                    let mut trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    trailers.iter_mut().for_each(|trailers| scrub_headers(trailers, &source.patterns));
                    *self = Self { source: None, last: trailers.map(Frame::trailers) };
                }
            }
        }
        Poll::Ready(Some(Ok(Frame::data(output.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_none() && self.last.is_none()
    }
}

impl Source {
    fn work(&mut self, output: &mut Vec<u8>) -> io::Result<()> {
        let Some(decoder) = &mut self.decoder else {
            let mut unread = std::mem::take(&mut self.unread);
            let taken = self.scrub(&unread, output)?;
            self.unread = unread.split_off(taken);
            return Ok(());
        };
        let plain = decoder.decode(&self.unread.split_to(self.unread.len().min(COMPRESSED_PIECE)))?;
        self.scrub_all(&plain, output)
    }

    fn finish(&mut self, output: &mut Vec<u8>) -> io::Result<()> {
        let plain = self.decoder.take().map(Decoder::finish).transpose()?.unwrap_or_default();
        self.scrub_all(&plain, output)?;
        self.scrubber.flush(output);
        Ok(())
    }

    /// Returns how much it took, which is at most one envelope.
    fn scrub(&mut self, plain: &[u8], output: &mut Vec<u8>) -> io::Result<usize> {
        match &mut self.envelopes {
            Some(envelopes) => envelopes.push(plain, &mut self.scrubber, output),
            None => {
                self.scrubber.push(plain, output);
                Ok(plain.len())
            }
        }
    }

    fn scrub_all(&mut self, mut plain: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        while !plain.is_empty() {
            if output.len() > crate::limits::MAX_MESSAGE {
                return Err(io::Error::other("compressed messages are compressed again"));
            }
            plain = &plain[self.scrub(plain, output)?..];
        }
        Ok(())
    }
}

impl Decoder {
    fn decode(&mut self, piece: &[u8]) -> io::Result<Vec<u8>> {
        let feed = |decoder: &mut dyn Write| decoder.write_all(piece).and_then(|()| decoder.flush());
        Ok(std::mem::take(match self {
            Self::Gzip(decoder) => feed(decoder).map(|()| decoder.get_mut())?,
            Self::Deflate(decoder) => feed(decoder).map(|()| decoder.get_mut())?,
        }))
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip(decoder) => decoder.finish(),
            Self::Deflate(decoder) => decoder.finish(),
        }
    }
}

pub fn scrub_headers(headers: &mut HeaderMap, patterns: &Patterns) {
    for name in Vec::from_iter(headers.keys().filter(|name| patterns.are_in_any_case(name.as_ref())).cloned()) {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        if let Some(masked) = patterns.masked(value.as_bytes()) {
            *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static(""));
        }
    }
}

/// The items of a header that is a list.
pub fn list<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|list| list.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}
