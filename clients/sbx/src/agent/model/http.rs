//! One POST to the model's server, and the server-sent events that answer it.

use std::io::{self, BufRead, BufReader, Read};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use sandboxd_protocol::text;
use tokio::sync::mpsc;
use ureq::http::{HeaderMap, Response};
use ureq::tls::{Certificate, TlsConfig};
use ureq::unversioned::transport::DefaultConnector;
use ureq::{Agent, Body, Error, Proxy, Timeout};

use super::endpoint::Endpoint;
use super::remedy;
use super::reply::Failure;
use super::resolver::SystemResolver;
use crate::agent::api::Api;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long the server may be silent. A local model can take minutes over a long prompt.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// One reply as it is on the wire, where each token costs a few hundred bytes.
const REPLY_BYTES: u64 = 128 << 20;
/// What is read of an error's body.
const ERROR_BYTES: u64 = 64 << 10;
/// Events that have been read and not yet shown.
const QUEUED_EVENTS: usize = 64;

#[derive(Clone)]
pub struct Http {
    agent: Agent,
    endpoint: Arc<Endpoint>,
}

/// The data of each event. Dropping this abandons the request.
pub struct Events(mpsc::Receiver<Result<String, Failure>>);

impl Events {
    pub(super) async fn next(&mut self) -> Result<Option<String>, Failure> {
        self.0.recv().await.transpose()
    }
}

impl Http {
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let host = endpoint.base_url.host();
        let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let roots = rustls_native_certs::load_native_certs().certs;
        ensure!(
            !roots.is_empty() || !endpoint.base_url.is_https(),
            "no certificate authorities were found; install ca-certificates, or set SSL_CERT_FILE"
        );
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but is far lighter to build than AWS-LC")]
        let crypto = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(roots.iter().map(|root| Certificate::from_der(root).to_owned()).into())
            .unversioned_rustls_crypto_provider(Arc::new(crypto));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .http_status_as_error(false)
            // A redirect would take the key to another host.
            .max_redirects(0)
            .user_agent(concat!("sbx/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(IDLE_TIMEOUT))
            .timeout_per_write(Some(IDLE_TIMEOUT));
        Ok(Self {
            agent: Agent::with_parts(config.build(), DefaultConnector::new(), SystemResolver),
            endpoint: Arc::new(endpoint.clone()),
        })
    }

    pub fn post(&self, body: String) -> Events {
        let (http, (sender, receiver)) = (self.clone(), mpsc::channel(QUEUED_EVENTS));
        tokio::task::spawn_blocking(move || {
            let deliver = |data| sender.blocking_send(Ok(data)).is_ok();
            let read = |stream: Body| read_events(BufReader::new(stream.into_reader()), deliver);
            if let Err(failure) = http.open(&body).and_then(read) {
                // After Ctrl-C nobody is listening.
                let _ = sender.blocking_send(Err(failure));
            }
        });
        Events(receiver)
    }

    fn open(&self, body: &str) -> Result<Body, Failure> {
        let Endpoint { base_url, api, .. } = &*self.endpoint;
        let url = base_url.shown(*api);
        let mut request = self.agent.post(base_url.of(*api)).content_type("application/json");
        for (name, value) in self.endpoint.headers() {
            request = request.header(name, value);
        }
        let unreachable =
            |cause| format!("cannot reach {url}: {cause}; check `--base-url`, and that the server is running");
        let response = request.send(body).map_err(|cause| match &cause {
            Error::Io(cause) if is_cut(cause) => Failure::broken(cause),
            Error::Timeout(phase) if !matches!(phase, Timeout::Resolve | Timeout::Connect) => Failure::broken(cause),
            Error::Io(cause) => Failure::Unreachable(unreachable(cause.to_string())),
            _ => Failure::Unreachable(unreachable(cause.to_string())),
        })?;
        let kind = response.body().mime_type().unwrap_or_default();
        if response.status().is_success() && !["text/html", "application/json"].contains(&kind) {
            return Ok(response.into_body());
        }
        Err(self.refusal(response))
    }

    fn refusal(&self, response: Response<Body>) -> Failure {
        let (head, body) = response.into_parts();
        let mut bytes = Vec::new();
        // The status says enough if the body cannot be read.
        let _ = body.into_reader().take(ERROR_BYTES).read_to_end(&mut bytes);
        let message = self.endpoint.without_key(&remedy::error_message(&String::from_utf8_lossy(&bytes)));
        let message = text::shorten(&message, 500);
        let (api, status) = (self.endpoint.api, head.status.as_u16());
        let cause = format!("{} answered {status}: {message}", self.endpoint.base_url.shown(api));
        let is_transient = matches!(status, 408 | 409 | 429 | 500..);
        // A gateway that fails may name the API which it uses itself.
        let other_api = remedy::other_api(api, &message).filter(|_| !is_transient);
        if let Some(remedy) = remedy::more_context(&message).filter(|_| status != 429).or(other_api) {
            return Failure::Permanent(format!("{cause}; {remedy}"));
        }
        let advice = match status {
            200..=299 => "; that is no event stream, so check `--base-url`",
            300..=399 => "; redirects are not followed, so give the new address as `--base-url`",
            401 | 403 => "; check the key",
            404 | 405 | 501 if api == Api::Responses => {
                "; check `--base-url` and `--model`, or give `--api chat` if the server lacks the Responses API"
            }
            404 => "; check `--base-url` and `--model`",
            _ => "",
        };
        let cause = cause + advice;
        if header(&head.headers, "x-should-retry").and_then(|word| word.parse().ok()).unwrap_or(is_transient) {
            Failure::Transient(cause, retry_after(&head.headers, SystemTime::now()))
        } else {
            Failure::Permanent(cause)
        }
    }
}

fn is_cut(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// `retry-after-ms`, else `retry-after` in seconds or as a date.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let number = |name, per_second: f64| {
        Duration::try_from_secs_f64(header(headers, name)?.parse::<f64>().ok()? / per_second).ok()
    };
    let date = || httpdate::parse_http_date(header(headers, "retry-after")?).ok()?.duration_since(now).ok();
    number("retry-after-ms", 1000.0).or_else(|| number("retry-after", 1.0)).or_else(date)
}

/// Gives `deliver` the data of each whole event, until it returns false. Each API repeats an event's name in its data.
fn read_events(stream: impl BufRead, mut deliver: impl FnMut(String) -> bool) -> Result<(), Failure> {
    let (mut stream, mut data) = (stream.take(REPLY_BYTES), Vec::new());
    for line in stream.by_ref().split(b'\n') {
        let line = line.map_err(Failure::broken)?;
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_start_matches('\u{feff}').trim_end_matches('\r');
        if let Some(more) = line.strip_prefix("data:") {
            data.push(more.strip_prefix(' ').unwrap_or(more).to_owned());
        } else if line.is_empty() {
            let event = std::mem::take(&mut data).join("\n");
            if !event.is_empty() && !deliver(event) {
                return Ok(());
            }
        }
    }
    if stream.limit() == 0 {
        return Err(Failure::Permanent(format!("the model's reply is longer than {REPLY_BYTES} bytes")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_events_are_delivered() {
        let stream = "\u{feff}data: a\r\n\r\n: ping\n\nevent: x\ndata:b\ndata:  c\n\ndata:\n\ndata: cut";
        let mut events = Vec::new();
        let keep = |data| {
            events.push(data);
            true
        };
        assert!(read_events(stream.as_bytes(), keep).is_ok());
        assert_eq!(events, ["a", "b\n c"]);
    }

    #[test]
    fn a_pause_is_read_in_each_of_its_forms() {
        let millis = |headers: &[(&'static str, &str)]| {
            let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            retry_after(&headers, SystemTime::UNIX_EPOCH).map(|pause| pause.as_millis())
        };
        assert_eq!(millis(&[("retry-after", "1.5")]), Some(1500));
        assert_eq!(millis(&[("retry-after", "2"), ("retry-after-ms", "250")]), Some(250));
        assert_eq!(millis(&[("retry-after", "Thu, 01 Jan 1970 00:00:07 GMT")]), Some(7000));
        for nonsense in ["-1", "NaN", "soon", "1e300"] {
            assert_eq!(millis(&[("retry-after", nonsense)]), None);
        }
    }
}
