//! A scripted HTTP server on loopback that plays a registry, a token server or a proxy, and records what it is asked.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::image::Image;

/// The first byte of a TLS handshake.
const TLS: u8 = 0x16;

pub struct Server {
    /// `127.0.0.1:PORT`
    pub address: String,
    listener: TcpListener,
    requests: Arc<Mutex<Vec<Request>>>,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub target: String,
    /// By their names in lowercase.
    headers: BTreeMap<String, String>,
    pub body: String,
    /// How many before it had the same target.
    pub repeat: usize,
}

pub struct Reply {
    status: u16,
    headers: String,
    pub body: Vec<u8>,
    end: End,
}

enum End {
    Whole,
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// Nothing comes after this many, until the client hangs up.
    Stall(usize),
}

type Script = dyn Fn(&Request) -> Reply + Send + Sync;

impl Server {
    pub fn start(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap().to_string(), listener, requests: Arc::default() };
        let (listener, requests) = (server.listener.try_clone().unwrap(), server.requests.clone());
        let script = Arc::new(script);
        std::thread::spawn(move || {
            while let Ok((stream, _)) = listener.accept() {
                let (script, requests) = (script.clone(), requests.clone());
                std::thread::spawn(move || serve(&stream, &*script, &requests));
            }
        });
        server
    }

    /// A registry that has `image` under every name, unless `script` answers first.
    pub fn with(image: &Image, script: impl Fn(&Request, &Image) -> Option<Reply> + Send + Sync + 'static) -> Self {
        let image = image.clone();
        Self::start(move |request| script(request, &image).unwrap_or_else(|| Reply::from(request, &image)))
    }

    pub fn of(image: &Image) -> Self {
        Self::with(image, |_, _| None)
    }

    pub fn name(&self) -> String {
        format!("{}/team/app:1", self.address)
    }

    /// Those whose target has `word` in it.
    pub fn requests(&self, word: &str) -> Vec<Request> {
        self.requests.lock().unwrap().iter().filter(|request| request.is_for(word)).cloned().collect()
    }

    /// The values that the header `name` had in those requests.
    pub fn headers(&self, word: &str, name: &str) -> Vec<String> {
        self.requests(word).iter().map(|request| request.header(name).to_owned()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).unwrap();
    }
}

impl Request {
    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn is_for(&self, word: &str) -> bool {
        self.target.contains(word)
    }
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into(), end: End::Whole }
    }

    pub fn error(status: u16, message: &str) -> Self {
        Self::new(status, serde_json::json!({ "errors": [{ "code": "UNKNOWN", "message": message }] }).to_string())
    }

    /// What a registry that has `image` answers.
    pub fn from(request: &Request, image: &Image) -> Self {
        if request.is_for("/manifests/") {
            return Self::new(200, image.manifest.clone());
        }
        let Some((_, blob)) = image.blobs.iter().find(|(digest, _)| request.is_for(digest)) else {
            return Self::error(404, "blob unknown");
        };
        match request.header("range").strip_prefix("bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()) {
            Some(start) => Self::new(206, &blob[start..])
                .header("Content-Range", &format!("bytes {start}-{}/{}", blob.len() - 1, blob.len())),
            None => Self::new(200, blob.clone()),
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    pub fn cut_after(self, bytes: usize) -> Self {
        Self { end: End::Cut(bytes), ..self }
    }

    pub fn stall_after(self, bytes: usize) -> Self {
        Self { end: End::Stall(bytes), ..self }
    }
}

/// After a `CONNECT`, it also plays the server at the tunnel's end.
fn serve(mut stream: &TcpStream, script: &Script, requests: &Mutex<Vec<Request>>) -> Option<()> {
    let mut reader = BufReader::new(stream);
    while *reader.fill_buf().ok()?.first()? != TLS {
        let mut request = read_request(&mut reader)?;
        {
            let mut requests = requests.lock().unwrap();
            request.repeat = requests.iter().filter(|earlier| earlier.target == request.target).count();
            requests.push(request.clone());
        }
        let Reply { status, headers, body, end } = script(&request);
        let head = format!("HTTP/1.1 {status} Status\r\nContent-Length: {}\r\n{headers}\r\n", body.len());
        let sent = if let End::Cut(bytes) | End::Stall(bytes) = end { &body[..bytes] } else { &body };
        stream.write_all(&[head.as_bytes(), sent].concat()).ok()?;
        match end {
            End::Whole => {}
            End::Cut(_) => break,
            End::Stall(_) => _ = reader.read_to_end(&mut Vec::new()),
        }
    }
    None
}

fn read_request(reader: &mut impl BufRead) -> Option<Request> {
    let mut lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let (method, rest) = first.split_once(' ')?;
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
    let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
    let body = std::io::read_to_string(reader.take(length)).ok()?;
    Some(Request { method: method.to_owned(), target: rest.split(' ').next()?.to_owned(), headers, body, repeat: 0 })
}
