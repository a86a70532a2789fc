//! Finds the host that a TLS or HTTP client asks for, in the bytes that it sends. No I/O, and no byte is changed.
//!
//! Plain HTTP is followed from request to request. A request whose end two servers could see in different places is
//! refused, since another could hide in it. Any other protocol passes, and is never kept waiting.

use tokio_rustls::rustls::server::Acceptor;

use crate::host::{self, Host};
use crate::limits::MAX_HEAD;

/// Common servers stop at 100.
const MAX_HEADERS: usize = 256;
/// The longest registered method has 17 letters.
const MAX_METHOD: usize = 32;

#[derive(Default)]
pub struct Inspector {
    state: State,
}

/// What to do with the bytes that have not been passed yet.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Hold them back, and ask again with more.
    Hold,
    /// They may be the start of a request line, which no server acts on, or a whole message of another protocol. Send
    /// them, and ask again with them and more.
    Undecided,
    /// If `named` are allowed, pass this many bytes, some of which may be yet to come. Then ask about what follows.
    Pass { length: u64, named: Vec<Host> },
    /// If `named` is allowed, pass everything from here on.
    PassAll { named: Option<Host> },
}

/// Why the stream cannot be checked.
pub type Unreadable = &'static str;

#[derive(Default)]
enum State {
    /// At the start, or after a request to change protocols: anything may come.
    #[default]
    Open,
    Hello {
        acceptor: Box<Acceptor>,
        fed: usize,
    },
    Request,
    ChunkSize,
    ChunkEnd,
    Trailer,
}

enum Protocol {
    Tls,
    Http,
    Other,
}

impl Inspector {
    pub fn step(&mut self, pending: &[u8]) -> Result<Step, Unreadable> {
        let step = match &mut self.state {
            _ if pending.is_empty() => Step::Undecided,
            // Servers skip empty lines before a request.
            State::Open | State::Request if matches!(pending[0], b'\r' | b'\n') => {
                pass(pending.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count() as u64)
            }
            State::Open => {
                self.state = match recognise(pending) {
                    None => return Ok(Step::Undecided),
                    Some(Protocol::Other) => return Ok(Step::PassAll { named: None }),
                    Some(Protocol::Tls) => State::Hello { acceptor: Box::default(), fed: 0 },
                    Some(Protocol::Http) => State::Request,
                };
                return self.step(pending);
            }
            State::Hello { acceptor, fed } => hello(acceptor, fed, pending)?,
            State::Request => self.request(pending)?,
            State::ChunkSize | State::ChunkEnd | State::Trailer => self.chunked(pending)?,
        };
        match step {
            Step::Hold if pending.len() >= MAX_HEAD => Err("its first message is longer than 64 KiB"),
            step => Ok(step),
        }
    }

    fn request(&mut self, pending: &[u8]) -> Result<Step, Unreadable> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(head) = request.parse(pending).map_err(|_| "it is malformed HTTP")? else {
            return Ok(Step::Hold);
        };
        let values = |name: &str| -> Vec<&[u8]> {
            let named = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
            named.map(|header| header.value.trim_ascii()).collect()
        };
        let is_tunnel = request.method == Some("CONNECT");
        let in_line = request.path.filter(|path| !path.starts_with('/') && *path != "*").map(host::authority);
        let named = in_line.map(str::as_bytes).into_iter().chain(values("host")).map(|authority| {
            let host = str::from_utf8(authority).ok().and_then(|authority| host::split_port(authority).ok());
            host.and_then(|(host, _)| Host::parse(host).ok()).ok_or("its HTTP request names a malformed host")
        });
        let named = named.collect::<Result<_, _>>()?;
        self.state = if is_tunnel || !values("upgrade").is_empty() { State::Open } else { State::Request };
        let body = match (values("content-length").as_slice(), values("transfer-encoding").as_slice()) {
            ([], []) => Some(0),
            ([length], []) => number(length, 10),
            ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") && request.version == Some(1) => {
                self.state = State::ChunkSize;
                Some(0)
            }
            _ => None,
        };
        let length = body.and_then(|body| body.checked_add(head as u64));
        Ok(Step::Pass { length: length.ok_or("the length of its HTTP request is ambiguous")?, named })
    }

    fn chunked(&mut self, pending: &[u8]) -> Result<Step, Unreadable> {
        const MALFORMED: Unreadable = "its chunked HTTP body is malformed";
        let Some(end) = pending.iter().position(|byte| *byte == b'\n') else { return Ok(Step::Hold) };
        let line = pending[..end].strip_suffix(b"\r").filter(|line| !line.contains(&b'\r')).ok_or(MALFORMED)?;
        let (next, data) = match (&self.state, line) {
            (State::ChunkEnd, []) => (State::ChunkSize, 0),
            (State::ChunkEnd, _) => return Err(MALFORMED),
            (State::Trailer, []) => (State::Request, 0),
            (State::Trailer, _) => (State::Trailer, 0),
            _ => match line.split(|byte| *byte == b';').next().and_then(|size| number(size.trim_ascii_end(), 16)) {
                Some(0) => (State::Trailer, 0),
                Some(size) => (State::ChunkEnd, size),
                None => return Err(MALFORMED),
            },
        };
        self.state = next;
        data.checked_add(end as u64 + 1).map(pass).ok_or(MALFORMED)
    }
}

/// `None` while the bytes could still go either way.
fn recognise(start: &[u8]) -> Option<Protocol> {
    // Any kind of TLS record counts, because servers skip some before a ClientHello.
    match start {
        [0x14..=0x17] | [0x14..=0x17, 3] => return None,
        [0x14..=0x17, 3, 0..=4, ..] => return Some(Protocol::Tls),
        _ => {}
    }
    let method = start.iter().take_while(|byte| byte.is_ascii_alphabetic() || b"-_".contains(byte)).count();
    if !(1..=MAX_METHOD).contains(&method) || !start.get(method).is_none_or(|next| b" \t".contains(next)) {
        return Some(Protocol::Other);
    }
    let Some(end) = start.iter().position(|byte| *byte == b'\n') else {
        let has_path = start[method..].trim_ascii_start().starts_with(b"/");
        return (start.len() >= MAX_HEAD).then_some(if has_path { Protocol::Http } else { Protocol::Other });
    };
    let line = start[..end].trim_ascii_end();
    let version = line.rsplit(u8::is_ascii_whitespace).next().and_then(|word| word.get(..5));
    // HTTP/2 without TLS has its host in compressed headers, which are not read.
    let is_http = version.is_some_and(|version| version.eq_ignore_ascii_case(b"HTTP/")) && line != b"PRI * HTTP/2.0";
    Some(if is_http { Protocol::Http } else { Protocol::Other })
}

fn hello(acceptor: &mut Acceptor, fed: &mut usize, pending: &[u8]) -> Result<Step, Unreadable> {
    const MALFORMED: Unreadable = "it does not start with a well-formed ClientHello of TLS 1.2 or later";
    while *fed < pending.len() {
        *fed += acceptor.read_tls(&mut &pending[*fed..]).ok().filter(|read| *read > 0).ok_or(MALFORMED)?;
        if let Some(accepted) = acceptor.accept().map_err(|_| MALFORMED)? {
            let named = accepted.client_hello().server_name().map(Host::parse).transpose().map_err(|_| MALFORMED)?;
            return Ok(Step::PassAll { named });
        }
    }
    Ok(Step::Hold)
}

fn pass(length: u64) -> Step {
    Step::Pass { length, named: Vec::new() }
}

/// Digits alone: no sign, and no space.
fn number(digits: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?, radix).ok()
}

#[cfg(test)]
mod tests;
