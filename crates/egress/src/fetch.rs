//! `fetch_url`: a GET whose every connection, redirects included, is made as the sandbox's own would be.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::network::FetchUrl;
use sandboxd_protocol::processes::Denial;
use sandboxd_protocol::{Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use url::{Position, Url};

use crate::host::{Host, Target, shown};
use crate::messages::Response;
use crate::refusal::{Failure, denial};
use crate::report::Tally;
use crate::secrets::scrub::Patterns;
use crate::shared::Shared;
use crate::upstream::basic_authorization;
use crate::{dial, namespace, tls};

const DEFAULT_TIME: Duration = Duration::from_secs(30);
const DEFAULT_BYTES: usize = 64 * 1024;
/// The body is held in memory and sent in one message.
const MAX_BYTES: usize = 8 * 1024 * 1024;
/// Servers take no more.
const MAX_URL: usize = 16 * 1024;
const MAX_REDIRECTS: usize = 10;

enum Answer {
    Redirect(String),
    Final { status: u16, content_type: Option<String>, body: Vec<u8>, truncated: bool },
}

pub async fn fetch(shared: &Shared, request: FetchUrl) -> Result<Response> {
    let max_bytes = request.max_bytes.unwrap_or(DEFAULT_BYTES);
    if max_bytes > MAX_BYTES {
        return Err(Error::limit(format!("max_bytes is at most {MAX_BYTES}; download more with a command")));
    }
    let follow = async {
        let mut url = parse(None, request.url.trim())?;
        for _ in 0..=MAX_REDIRECTS {
            match get(shared, &url, max_bytes).await? {
                Answer::Redirect(location) => url = parse(Some(&url), &location)?,
                Answer::Final { status, content_type, body, truncated } => {
                    return Ok(Response { url: url.into(), status, content_type, body: body.into(), truncated });
                }
            }
        }
        Err(Error::limit(format!("the server redirected more than {MAX_REDIRECTS} times; check the URL")))
    };
    let time = request.timeout_secs.map_or(DEFAULT_TIME, |seconds| seconds.0);
    tokio::time::timeout(time, Box::pin(follow)).await.unwrap_or_else(|_| {
        let step = format!("fetch within {} s", time.as_secs_f64());
        Err(Error::io(step, rustix::io::Errno::TIMEDOUT).advise("raise timeout_secs"))
    })
}

/// `base` is the URL that redirected to `word`.
fn parse(base: Option<&Url>, word: &str) -> Result<Url> {
    let why = match Url::options().base_url(base).parse(word) {
        Ok(url) if url.as_str().len() > MAX_URL => "it is too long".into(),
        Ok(url) if matches!(url.scheme(), "http" | "https") => return Ok(url),
        Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => "it must start with http:// or https://".into(),
        Err(cause) => cause.to_string(),
    };
    let what = if base.is_some() { "the redirect to" } else { "the URL" };
    Err(Error::invalid(format!("{what} `{}` cannot be fetched: {why}", shown(word))))
}

async fn get(shared: &Shared, url: &Url, max_bytes: usize) -> Result<Answer> {
    let word = url.host_str().unwrap_or_default();
    let host = Host::parse(word).map_err(|why| Error::invalid(format!("`{}` is not a host: {why}", shown(word))))?;
    let target = Target { host, port: url.port_or_known_default().unwrap_or_default() };
    let path =
        shared.secrets.admit(&target, "GET", url.path()).map_err(|hint| denied(shared, denial(&target, hint)))?;
    let url = &mut url.clone();
    url.set_path(&path);
    let _slot = shared.admit(&target).map_err(|refusal| Error::limit(refusal.hint))?;
    let (stream, tally) = if target.host.is_loopback() && !shared.rules().is_unrestricted() {
        (connect_inside(shared, &target).await?, None)
    } else {
        match dial::dial(shared, &target).await {
            Ok(stream) => (stream, Some(Tally::start(&shared.reporter, &target))),
            Err(Failure::Refused(refusal)) => return Err(denied(shared, refusal)),
            Err(Failure::Failed(error)) => return Err(error),
        }
    };
    let secrets = shared.secrets.cover(&target).then_some(&*shared.secrets.patterns);
    let answer = if url.scheme() == "https" {
        let stream = tls::connect(shared.trust.connector(&shared.worker).await?, &target.host, &[], stream).await;
        let stream = stream.step_with(|| format!("start TLS with {target}"));
        exchange(stream.map_err(|error| error.advise(tls::OWN_AUTHORITY))?, url, max_bytes, secrets).await
    } else {
        exchange(stream, url, max_bytes, secrets).await
    };
    if let Some(tally) = tally {
        tally.sent.store(url[Position::BeforePath..Position::AfterQuery].len() as u64, Ordering::Relaxed);
        if let Ok(Answer::Final { body, .. }) = &answer {
            tally.received.store(body.len() as u64, Ordering::Relaxed);
        }
    }
    answer.step_with(|| format!("fetch from {target}"))
}

async fn connect_inside(shared: &Shared, target: &Target) -> Result<TcpStream> {
    let stream = match target.host {
        Host::Name(_) => namespace::connect_to_localhost(&shared.worker, target.port).await,
        Host::Address(address) => namespace::connect(&shared.worker, SocketAddr::new(address, target.port)).await,
    };
    stream.step_with(|| format!("connect to {target} in the sandbox")).map_err(|error| {
        if !error.is_errno("ECONNREFUSED") {
            return error;
        }
        // With nothing there, it may be the host's loopback that was meant, and that is what the rules keep out.
        let advice = format!("start the server there, or reach the host's with --allow 127.0.0.1:{}", target.port);
        Error { kind: ErrorKind::Denied, ..error }.advise(advice)
    })
}

fn denied(shared: &Shared, refusal: Denial) -> Error {
    let error = Error::denied(format!("{} is refused: {}", refusal.target, refusal.hint));
    shared.reporter.deny(refusal);
    error
}

/// `secrets` are masked in the answer, which is from a host that has one.
async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    url: &Url,
    max_bytes: usize,
    secrets: Option<&Patterns>,
) -> io::Result<Answer> {
    let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
        .header(header::HOST, &url[Position::BeforeHost..Position::AfterPort])
        .header(header::USER_AGENT, concat!("sandboxd/", env!("CARGO_PKG_VERSION")))
        .header(header::ACCEPT, "*/*")
        .header(header::ACCEPT_ENCODING, "identity")
        .header(header::CONNECTION, "close");
    if let Some(credentials) = basic_authorization(url) {
        request = request.header(header::AUTHORIZATION, credentials);
    }
    let request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        client.title_case_headers(true).handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    let read = async {
        let (head, mut incoming) = sender.send_request(request).await.map_err(io::Error::other)?.into_parts();
        let masked = |bytes: Vec<u8>| secrets.and_then(|secrets| secrets.masked(&bytes)).unwrap_or(bytes);
        let text = |name| {
            head.headers.get(name).map(|value| String::from_utf8_lossy(&masked(value.as_bytes().into())).into_owned())
        };
        if secrets.is_some() && text(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err(io::Error::other("its answer is compressed, and may hold a secret; get it with a command"));
        }
        let status = head.status.as_u16();
        if let (301..=303 | 307 | 308, Some(location)) = (status, text(header::LOCATION)) {
            return Ok(Answer::Redirect(location));
        }
        let mut body = Vec::new();
        // A secret may lie across the cut.
        while body.len() <= max_bytes + secrets.map_or(0, Patterns::longest)
            && let Some(frame) = incoming.frame().await
        {
            body.extend_from_slice(&frame.map_err(io::Error::other)?.into_data().unwrap_or_default());
        }
        let (truncated, mut body) = (body.len() > max_bytes, masked(body));
        body.truncate(max_bytes);
        Ok(Answer::Final { status, content_type: text(header::CONTENT_TYPE), body, truncated })
    };
    // The connection has to be polled for the answer to come, and may end well before it has all been read.
    tokio::select! {
        biased;
        answer = read => answer,
        Err(cause) = connection => Err(io::Error::other(cause)),
    }
}
