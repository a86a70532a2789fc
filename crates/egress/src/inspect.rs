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
/// No version of TLS allows a longer record (RFC 5246, 6.2.3).
const MAX_RECORD: usize = (1 << 14) + 2048;
/// The transfer codings that can come before `chunked`. They change what is in the chunks, and not where those end.
const COMPRESSIONS: [&str; 7] = ["br", "compress", "deflate", "gzip", "x-compress", "x-gzip", "zstd"];

#[derive(Default)]
pub struct Inspector {
    state: State,
    /// The last request asked to change protocols once it has ended.
    is_switching: bool,
}

/// What to do with the bytes that have not been passed yet.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Hold them back, and ask again with more.
    Hold,
    /// They may be the start of a request line or a ClientHello, which no server acts on, or a whole message of
    /// another protocol. Send them, and ask again with them and more.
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
        self.is_switching = is_tunnel || !values("upgrade").is_empty();
        self.state = self.after_request();
        let body = match (values("content-length").as_slice(), values("transfer-encoding").as_slice()) {
            ([], []) => Some(0),
            ([length], []) => number(length, 10),
            ([], codings) if is_chunked(codings) && request.version == Some(1) => {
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
            (State::Trailer, []) => (self.after_request(), 0),
            (State::Trailer, _) => (State::Trailer, 0),
            // A server that does not know the coding sees no body, and would take this for the next request.
            _ if ends_with_version(line) => return Err(MALFORMED),
            _ => match line.split(|byte| *byte == b';').next().and_then(|size| number(size.trim_ascii_end(), 16)) {
                Some(0) => (State::Trailer, 0),
                Some(size) => (State::ChunkEnd, size),
                None => return Err(MALFORMED),
            },
        };
        self.state = next;
        data.checked_add(end as u64 + 1).map(pass).ok_or(MALFORMED)
    }

    fn after_request(&self) -> State {
        if self.is_switching { State::Open } else { State::Request }
    }
}

/// `None` while the bytes could still go either way.
fn recognise(start: &[u8]) -> Option<Protocol> {
    if let [0x14..=0x17] | [0x14..=0x17, 3, ..] = start {
        // Records that never come to a ClientHello could still be followed by one.
        return recognise_records(start).or((start.len() >= MAX_HEAD).then_some(Protocol::Tls));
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
    // HTTP/2 without TLS has its host in compressed headers, which are not read.
    let is_http = ends_with_version(line) && line != b"PRI * HTTP/2.0";
    Some(if is_http { Protocol::Http } else { Protocol::Other })
}

/// Tells TLS from a binary message that only starts like a record, by whether the records lead to a ClientHello.
///
/// It skips all that some server skips before one: records of other kinds, empty records and HelloRequests. Nor do all
/// servers check the version of a later record.
fn recognise_records(mut records: &[u8]) -> Option<Protocol> {
    let mut message = Vec::new();
    loop {
        let (&[kind, _, _, high, low], rest) = records.split_first_chunk()?;
        let length = usize::from(u16::from_be_bytes([high, low]));
        if !(0x14..=0x18).contains(&kind) || length > MAX_RECORD {
            return Some(Protocol::Other);
        }
        for byte in rest.iter().take(if kind == 0x16 { length } else { 0 }) {
            message.push(*byte);
            // A ClientHello is its type and a length that servers bound well below 192 KiB. Some ignore its version.
            match message[..] {
                [0, 0, 0, 0] => message.clear(),
                [1, 0..=2] => return Some(Protocol::Tls),
                [0] | [0, 0] | [0, 0, 0] | [1] => {}
                _ => return Some(Protocol::Other),
            }
        }
        records = rest.get(length..)?;
    }
}

/// Whether a line ends as a request line does.
fn ends_with_version(line: &[u8]) -> bool {
    let version = line.trim_ascii_end().rsplit(u8::is_ascii_whitespace).next().and_then(|word| word.get(..5));
    version.is_some_and(|version| version.eq_ignore_ascii_case(b"HTTP/"))
}

/// Whether the `Transfer-Encoding` headers together list any compressions, and then `chunked`.
fn is_chunked(headers: &[&[u8]]) -> bool {
    let mut codings = headers.iter().flat_map(|list| list.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii);
    codings.next_back().is_some_and(|last| last.eq_ignore_ascii_case(b"chunked"))
        && codings.all(|coding| COMPRESSIONS.iter().any(|known| coding.eq_ignore_ascii_case(known.as_bytes())))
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
