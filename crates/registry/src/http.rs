//! HTTP/1.1 for a pull: connections, redirects and bodies, each with a time limit.
//!
//! A URL's query may be signed, so no message shows more of a URL than its server.

use std::collections::HashSet;
use std::error::Error as _;
use std::io;
use std::sync::Arc;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::io::Errno;
use sandboxd_egress::outbound::{self, Host, Trust};
use sandboxd_egress::{Target, Upstreams};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use url::{Origin, Position, Url};

use crate::failure::{Failure, shown};
use crate::limits;
use crate::messages::{FromRegistry, WorkerLink};
use crate::settings::PLAIN_HTTP_VARIABLE;

const USER_AGENT: &str = concat!("sandboxd/", env!("CARGO_PKG_VERSION"));

type Connection = SendRequest<Full<Bytes>>;

pub struct Client {
    worker: Arc<WorkerLink>,
    upstreams: Upstreams,
    trust: Trust,
    plain_hosts: Vec<String>,
    kept: Mutex<Vec<(Origin, Connection)>>,
    /// The servers that have answered. Any other that cannot be reached is likely to stay so, and is not tried again.
    reached: Mutex<HashSet<Origin>>,
}

pub struct Response {
    /// Where the redirects ended.
    pub url: Url,
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Incoming,
}

impl Client {
    pub fn new(worker: Arc<WorkerLink>, upstreams: Upstreams, plain_hosts: Vec<String>) -> Self {
        let (trust, kept, reached) = Default::default();
        Self { worker, upstreams, trust, plain_hosts, kept, reached }
    }

    /// Follows redirects. `Authorization` is dropped for good at the first one to another scheme, host or port.
    pub async fn get(&self, mut url: Url, mut headers: HeaderMap) -> Result<Response, Failure> {
        for _ in 0..=limits::REDIRECTS {
            let response = self.send(Method::GET, &url, headers.clone(), Bytes::new()).await?;
            let (301..=303 | 307 | 308, Some(location)) = (response.status.as_u16(), response.header(header::LOCATION))
            else {
                return Ok(response);
            };
            let next = self.follow(&url, location)?;
            if next.origin() != url.origin() {
                headers.remove(header::AUTHORIZATION);
            }
            url = next;
        }
        Err(Error::limit(format!("{} redirects more than {} times", server(&url), limits::REDIRECTS)).into())
    }

    /// Follows no redirect, since the form holds a login.
    pub async fn post_form(&self, url: &Url, form: String) -> Result<Response, Failure> {
        let content_type = HeaderValue::from_static("application/x-www-form-urlencoded");
        self.send(Method::POST, url, HeaderMap::from_iter([(header::CONTENT_TYPE, content_type)]), form.into()).await
    }

    /// The URL that the server at `from` has named as `location`, if a pull may go there.
    pub fn follow(&self, from: &Url, location: &str) -> Result<Url, Error> {
        let url = from.join(location).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| Error::invalid(format!("{} points to a malformed URL", server(from))))?;
        let is_allowed = url.scheme() == "https"
            || url.origin() == from.origin()
            || (is_loopback(from) && is_loopback(&url))
            || self.plain_hosts.iter().any(|host| *host == url[Position::BeforeHost..Position::AfterPort]);
        if !is_allowed {
            let (from, to) = (server(from), server(&url));
            return Err(Error::denied(format!("{from} points to {to} over plain HTTP"))
                .advise(format!("to accept that, add {to} to {PLAIN_HTTP_VARIABLE}")));
        }
        Ok(url)
    }

    /// Whether the server at this `https` URL answers in TLS, with whatever certificate.
    pub async fn speaks_tls(&self, url: &Url) -> bool {
        let probe = async {
            let target = target(url).ok()?;
            Some(self.start_tls(&target, self.dial(&target).await.ok()?).await.ok()?.map(drop))
        };
        let handshake = timeout(limits::CONNECT_TIME, probe).await.ok().flatten();
        handshake.is_some_and(|handshake| handshake.err().is_none_or(|cause| outbound::is_bad_certificate(&cause)))
    }

    async fn send(&self, method: Method, url: &Url, headers: HeaderMap, body: Bytes) -> Result<Response, Failure> {
        let mut request = Request::builder()
            .method(method)
            .uri(&url[Position::BeforePath..Position::AfterQuery])
            .header(header::HOST, &url[Position::BeforeHost..Position::AfterPort])
            .header(header::USER_AGENT, USER_AGENT)
            .header(header::ACCEPT_ENCODING, "identity")
            .body(Full::new(body))
            .map_err(|_| Error::invalid(format!("a URL at {} is malformed", server(url))))?;
        request.headers_mut().extend(headers);
        let mut connection = match self.take_kept(&url.origin()) {
            Some(connection) => connection,
            None => self.connect(url).await?,
        };
        let (head, body) = in_time(url, connection.send_request(request)).await?.into_parts();
        self.reached.lock().insert(url.origin());
        let mut kept = self.kept.lock();
        if kept.len() < limits::KEPT_CONNECTIONS {
            kept.push((url.origin(), connection));
        }
        Ok(Response { url: url.clone(), status: head.status, headers: head.headers, body })
    }

    /// A connection is ready once the body of its last answer has been read.
    fn take_kept(&self, origin: &Origin) -> Option<Connection> {
        let mut kept = self.kept.lock();
        kept.retain(|(_, connection)| !connection.is_closed());
        let index = kept.iter().position(|(to, connection)| to == origin && connection.is_ready())?;
        Some(kept.swap_remove(index).1)
    }

    async fn connect(&self, url: &Url) -> Result<Connection, Failure> {
        let target = target(url)?;
        let connect = async {
            let stream = self.dial(&target).await?;
            if url.scheme() == "http" {
                return start_http(stream).await;
            }
            let stream = self.start_tls(&target, stream).await?.map_err(|cause| {
                let advice = match outbound::is_bad_certificate(&cause) {
                    true => outbound::OWN_AUTHORITY.to_owned(),
                    false => format!("if it speaks plain HTTP, add {} to {PLAIN_HTTP_VARIABLE}", server(url)),
                };
                Error::io(format!("start TLS with {target}"), cause).advise(advice)
            });
            start_http(stream?).await
        };
        let late = |_| Err(unreachable(Error::io(format!("connect to {target}"), Errno::TIMEDOUT)));
        timeout(limits::CONNECT_TIME, Box::pin(connect)).await.unwrap_or_else(late).map_err(|error| {
            if self.reached.lock().contains(&url.origin()) { Failure::Transient(error, None) } else { error.into() }
        })
    }

    async fn dial(&self, target: &Target) -> Result<TcpStream, Error> {
        let resolve = |host: Host| async move {
            let found = self.worker.call(|reply| FromRegistry::Resolve(host.to_string(), reply)).await;
            let mut addresses = found.step("ask the worker")??;
            // A name under `localhost` may get a login without TLS, and DNS could lead it elsewhere.
            addresses.retain(|address| address.is_loopback() || !host.is_loopback());
            Ok(addresses)
        };
        let stream = outbound::connect(&self.upstreams, target, resolve).await;
        stream.map_err(|error| if error.kind == ErrorKind::Io { unreachable(error) } else { error })
    }

    /// The outer error is this machine's, and the inner one the handshake's.
    async fn start_tls(
        &self,
        target: &Target,
        stream: TcpStream,
    ) -> Result<io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>>, Error> {
        let connector = self.trust.connector_from(self.worker.call(FromRegistry::Certificates)).await?;
        Ok(outbound::start_tls(connector, &target.host, &[outbound::HTTP_1], stream).await)
    }
}

impl Response {
    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The next piece of the body, or `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let frame = in_time(&self.url, async { self.body.frame().await.transpose() }).await?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// The whole body. `what` names it, should it be over `limit`.
    pub async fn read(&mut self, what: &str, limit: u64) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        while let Some(piece) = self.next().await? {
            if (body.len() + piece.len()) as u64 > limit {
                let server = server(&self.url);
                return Err(Error::limit(format!("{what} from {server} is larger than {limit} bytes")).into());
            }
            body.extend_from_slice(&piece);
        }
        Ok(body)
    }
}

/// `HOST[:PORT]`, for a message.
pub fn server(url: &Url) -> String {
    shown(&url[Position::BeforeHost..Position::AfterPort])
}

pub fn is_loopback(url: &Url) -> bool {
    target(url).is_ok_and(|target| target.host.is_loopback())
}

fn target(url: &Url) -> Result<Target, Error> {
    let host = Host::parse(url.host_str().unwrap_or_default());
    let host = host.map_err(|why| Error::invalid(format!("`{}` is not a host: {why}", server(url))))?;
    Ok(Target { host, port: url.port_or_known_default().unwrap_or_default() })
}

fn unreachable(error: Error) -> Error {
    let message = format!("the registry cannot be reached: {}", error.message);
    Error { message, ..error }.advise("check the image's name and the network, and behind a proxy set HTTPS_PROXY")
}

async fn start_http(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Connection, Error> {
    let handshake = http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await;
    let (connection, driver) = handshake.map_err(io::Error::other).step("start HTTP")?;
    // Its failure also fails the request or the body, which is where it is reported.
    tokio::spawn(driver);
    Ok(connection)
}

/// A connection that breaks or stalls is worth another try.
async fn in_time<T>(url: &Url, read: impl Future<Output = hyper::Result<T>>) -> Result<T, Failure> {
    let cause = match timeout(limits::STALL_TIME, read).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(cause)) => cause.source().map_or_else(|| cause.to_string(), ToString::to_string),
        Err(_) => format!("nothing came for {} s", limits::STALL_TIME.as_secs()),
    };
    Err(cut_short(url, &cause))
}

pub fn cut_short(url: &Url, cause: &str) -> Failure {
    let step = format!("the download from {} was cut short", server(url));
    Failure::Transient(Error::io(step, io::Error::other(cause)), None)
}
