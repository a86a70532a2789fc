//! One request: it is checked, gets its secrets, and is sent on. Its answer is scrubbed.

use std::error::Error;
use std::io;
use std::sync::Arc;

use hyper::body::{Body as _, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Version};

use super::body::{self, Body, BoxError};
use super::server::Server;
use super::websocket;
use crate::host::{self, Host, Target, shown};
use crate::quota::Slot;
use crate::refusal::denial;
use crate::secrets::Transport;
use crate::shared::Shared;

/// These are about one connection. `Expect` is answered here, and `Alt-Svc` would lead a client round the proxy.
const NOT_FORWARDED: [&str; 7] =
    ["alt-svc", "connection", "expect", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"];

const WITHOUT: &str = "a sandbox that has this host with --allow alone gets its bytes as they are";

/// What the requests of one client's connection share.
pub struct Exchange {
    server: Server,
    /// The start of each URI.
    origin: String,
    _slot: Slot,
}

/// The status, and the hint.
type Refusal = (StatusCode, String);

impl Exchange {
    pub fn new(server: Server, slot: Slot) -> Arc<Self> {
        let origin = match (server.transport, &server.target) {
            (Transport::Tls, Target { host, port: 443 }) => format!("https://{host}"),
            (Transport::Tls, target) => format!("https://{target}"),
            (Transport::Plain, Target { host, port: 80 }) => format!("http://{host}"),
            (Transport::Plain, target) => format!("http://{target}"),
        };
        Arc::new(Self { server, origin, _slot: slot })
    }

    pub fn shared(&self) -> &Arc<Shared> {
        &self.server.shared
    }

    pub fn deny(&self, hint: String) {
        self.shared().reporter.deny(denial(&self.server.target, hint));
    }

    /// On an error the client's stream is cut, as it would be if it had reached the server itself.
    pub async fn answer(self: Arc<Self>, mut request: Request<Incoming>) -> Result<Response<Body>, BoxError> {
        let client = is_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
        let (mut head, content) = request.into_parts();
        let takes_compression = head.headers.get(header::ACCEPT_ENCODING).is_some_and(|codings| codings != "identity");
        if let Err(refusal) = self.prepare(&mut head) {
            return Ok(self.refuse(refusal));
        }
        // Without this, hyper leaves out the body of a GET.
        if !content.is_end_stream() && !head.headers.contains_key(header::CONTENT_LENGTH) {
            head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let sent = self.server.send(Request::from_parts(head, content)).await;
        let mut response = sent.inspect_err(|error| self.explain(error))?;
        let (patterns, is_switching) =
            (&self.shared().secrets.patterns, response.status() == StatusCode::SWITCHING_PROTOCOLS);
        if is_switching {
            let client = client.filter(|_| is_websocket(response.headers())).ok_or("the server changed protocols")?;
            let (server, exchange) = (hyper::upgrade::on(&mut response), self.clone());
            self.shared().spawn(async move {
                if let Ok((client, server)) = tokio::try_join!(client, server) {
                    websocket::relay(client, server, &exchange.shared().secrets.patterns).await;
                }
            });
        }
        let (mut head, content) = response.into_parts();
        let (was_compressed, exchange) = (head.headers.contains_key(header::CONTENT_ENCODING), self.clone());
        let report = move |cause: &io::Error| {
            exchange.deny(format!("its answer cannot be checked for secrets ({cause}); {WITHOUT}"))
        };
        let content = match Body::scrubbed(&mut head.headers, content, patterns, Box::new(report)) {
            Ok(content) => content,
            Err(coding) => {
                let coding = shown(&String::from_utf8_lossy(patterns.masked(&coding).as_ref().unwrap_or(&coding)));
                let hint =
                    format!("its answer was compressed as `{coding}` unasked, and cannot be checked for secrets");
                return Ok(self.refuse((StatusCode::BAD_GATEWAY, format!("{hint}; have it send gzip, or nothing"))));
            }
        };
        if was_compressed && !takes_compression && !head.headers.contains_key(header::CONTENT_ENCODING) {
            self.deny(format!("it sent a compressed answer, which was unpacked to check it for secrets; {WITHOUT}"));
        }
        remove_connection_headers(&mut head.headers);
        body::scrub_headers(&mut head.headers, patterns);
        if is_switching {
            ask_for_websocket(&mut head.headers);
        }
        head.extensions.remove::<ReasonPhrase>();
        head.version = Version::HTTP_11;
        Ok(Response::from_parts(head, content))
    }

    fn prepare(&self, head: &mut Parts) -> Result<(), Refusal> {
        let Server { shared, target, transport, .. } = &self.server;
        self.check_host(head)?;
        let headers = &mut head.headers;
        let is_chunked = |coding: &HeaderValue| coding.as_bytes().eq_ignore_ascii_case(b"chunked");
        if head.method == Method::CONNECT
            || !head.uri.path().starts_with('/')
            || !headers.get_all(header::TRANSFER_ENCODING).iter().all(is_chunked)
        {
            let hint = "this host has a secret, so it takes no CONNECT, no `*` and no transfer coding but chunked";
            return Err((StatusCode::NOT_IMPLEMENTED, hint.into()));
        }
        let is_websocket = is_websocket(headers);
        remove_connection_headers(headers);
        headers.remove(header::HOST);
        if is_websocket {
            ask_for_websocket(headers);
        }
        // Compression could hide an echo.
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
            headers.get_mut(name).into_iter().for_each(|value| *value = HeaderValue::from_static("identity,gzip"));
        }
        // HTTP/2 splits this header, and an HTTP/1 server wants it whole.
        if head.version == Version::HTTP_2 && headers.contains_key(header::COOKIE) {
            let cookies = Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes));
            if let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..])) {
                headers.insert(header::COOKIE, joined);
            }
        }
        let note = |hint| self.deny(hint);
        let path =
            shared.secrets.fill((target, *transport), head, note).map_err(|hint| (StatusCode::FORBIDDEN, hint))?;
        let too_long = |_| (StatusCode::URI_TOO_LONG, "the URL of a request is too long".to_owned());
        (head.uri, head.version) = (format!("{}{path}", self.origin).parse().map_err(too_long)?, Version::HTTP_11);
        Ok(())
    }

    /// Each place in which a request names a host must name the one that was dialled.
    fn check_host(&self, head: &Parts) -> Result<(), Refusal> {
        let target = &self.server.target;
        let in_headers = head.headers.get_all(header::HOST).iter().map(|value| value.to_str().unwrap_or_default());
        let is_target = |named: &&str| {
            host::split_port(named).is_ok_and(|(host, port)| {
                Host::parse(host).as_ref() == Ok(&target.host) && port.is_none_or(|port| port == target.port)
            })
        };
        match head.uri.authority().map(|named| named.as_str()).into_iter().chain(in_headers).find(|it| !is_target(it)) {
            Some(other) => Err((
                StatusCode::MISDIRECTED_REQUEST,
                format!("a request on this connection asked for `{}`; connect to that by its own name", shown(other)),
            )),
            None => Ok(()),
        }
    }

    /// Reports a failure that the client might not have had by itself. A server that is down or hangs up is none.
    fn explain(&self, error: &(dyn Error + 'static)) {
        let is_ours = |cause: &&(dyn Error + 'static)| {
            cause.downcast_ref().is_some_and(hyper::Error::is_parse)
                || cause.downcast_ref().is_some_and(|cause: &io::Error| cause.kind() == io::ErrorKind::InvalidData)
        };
        if let Some(cause) = std::iter::successors(Some(error), |cause| (*cause).source()).find(is_ours) {
            self.deny(format!("it has a secret, and the proxy's own request to it failed ({cause}); {WITHOUT}"));
        }
    }

    fn refuse(&self, (status, hint): Refusal) -> Response<Body> {
        let mut response = Response::new(Body::text(format!("sbx: {}: {hint}\n", self.server.target)));
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        self.deny(hint);
        response
    }
}

fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

fn remove_connection_headers(headers: &mut HeaderMap) {
    // With both, it is the coding that says where the body ends.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    // gRPC needs `TE: trailers`, which HTTP/1 clients list here.
    let listed = body::list(headers, &header::CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok());
    for name in Vec::from_iter(listed.filter(|name| name != header::TE)) {
        headers.remove(name);
    }
    if headers.get(header::TE).is_some_and(|codings| codings != "trailers") {
        headers.remove(header::TE);
    }
    NOT_FORWARDED.iter().for_each(|name| _ = headers.remove(*name));
}
