//! A small internet for one test: its own network namespace, name server and servers, and the daemon among them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use nix::sched::{CloneFlags, unshare};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandboxd_tests::{Mode, PATIENCE, Wire, World, finish};
use serde_json::{Value, json};

/// Public by the rules, and served on this namespace's loopback. No interface has it, so it is not the host's own.
pub const PUBLIC: &str = "11.0.0.1";
/// Public too, but an address of the namespace's interface.
pub const OWN: &str = "11.0.1.1";
pub const PRIVATE: &str = "10.0.0.1";

pub struct Internet {
    pub world: World,
    /// The names whose IPv4 address the name server was asked for, in order.
    lookups: Arc<Mutex<Vec<String>>>,
    web: Option<Child>,
    _resolver: tempfile::NamedTempFile,
}

impl Internet {
    /// Moves this thread, and all that it starts from now on, off the machine's network.
    pub fn new(mode: Mode) -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
        let descriptors = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors }).unwrap();
        let resolver = tempfile::NamedTempFile::new().unwrap();
        fs::write(&resolver, "nameserver 127.0.0.1\nsearch .\n").unwrap();
        let script = format!(
            "mount --make-rprivate /; chmod 644 $0; mount --bind $0 /etc/resolv.conf
             ip link set lo up; ip address add {OWN} dev lo
             ip route add local {PUBLIC} dev lo; ip route add local {PRIVATE} dev lo"
        );
        finish(Command::new("sh").args(["-ec", &script]).arg(resolver.path())).success();
        let lookups = Arc::<Mutex<Vec<String>>>::default();
        let (socket, log) = (UdpSocket::bind("127.0.0.1:53").unwrap(), lookups.clone());
        thread::spawn(move || serve_names(&socket, &log));
        Self { world: World::new(mode), lookups, web: None, _resolver: resolver }
    }

    /// Also serves `top/site` on ports 80 and 443 of every address. The workspace has the authority as `ca.pem`.
    pub fn with_web(mode: Mode) -> Self {
        let mut command = Command::new("/usr/bin/python3");
        command.args(["-c", include_str!("web.py")]);
        Self::with_server(mode, command)
    }

    /// The server finds its certificates in its directory, and says when it is ready.
    pub fn with_server(mode: Mode, mut command: Command) -> Self {
        let mut internet = Self::new(mode);
        let world = &internet.world;
        world.write("site/hello", "hello\n");
        world.on_host(
            "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
             $new -subj /CN=authority -keyout ../ca.key -out ca.pem -addext keyUsage=keyCertSign
             $new -subj /CN=server -keyout ../server.key -out ../server.pem -CA ca.pem -CAkey ../ca.key \
                 -addext basicConstraints=CA:false -addext subjectAltName=DNS:web.test,DNS:other.test
             $new -subj /CN=impostor -keyout ../impostor.key -out ../impostor.pem -addext subjectAltName=DNS:web.test",
        );
        let mut web = command.current_dir(&world.top).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(read_line(web.stdout.take().unwrap()), "ready\n");
        internet.web = Some(web);
        internet
    }

    /// A lasting sandbox with these `network` keys.
    pub fn sandbox(&self, network: Value) -> Wire {
        self.sandbox_for(network, json!({}))
    }

    pub fn sandbox_for(&self, network: Value, mut caller_env: Value) -> Wire {
        caller_env["HOME"] = json!(self.world.home);
        caller_env["PATH"] = json!("/usr/bin:/bin");
        self.world.sandbox(json!({ "network": network, "caller_env": caller_env })).0
    }

    pub fn lookups(&self) -> Vec<String> {
        self.lookups.lock().unwrap().clone()
    }

    /// The `Host` of each request that reached the web server.
    pub fn hosts_asked_for(&self) -> Vec<String> {
        fs::read_to_string(self.world.top.join("requests")).unwrap().lines().map(str::to_owned).collect()
    }
}

impl Drop for Internet {
    fn drop(&mut self) {
        // Waiting closes its input, and that ends it.
        self.web.as_mut().map(Child::wait);
    }
}

/// Handles each connection to `address` on a thread of its own.
pub fn serve(address: &str, handle: impl Fn(TcpStream) + Clone + Send + 'static) {
    let listener = TcpListener::bind(address).unwrap();
    rustix::net::listen(&listener, 4096).unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || handle(stream));
        }
    });
}

pub fn echo(stream: TcpStream) {
    // A reset is the client's to notice.
    let _ = std::io::copy(&mut &stream, &mut &stream);
}

/// Asks a published port for a page, and returns the whole answer.
pub fn get(port: u16, path: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    std::io::read_to_string(stream)
}

pub fn read_line(source: impl Read) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, source).read_line(&mut line).unwrap();
    line
}

/// Runs Python in the sandbox, with `socket`'s names and `connect(host, port)` at hand.
pub fn python(wire: &mut Wire, script: &str) -> Value {
    let script = format!("from socket import *\ndef connect(*to): return create_connection(to)\n{script}");
    wire.call(
        "run_command",
        json!({ "command": "python3", "args": ["-c", script], "timeout_secs": PATIENCE.as_secs() }),
    )
}

/// The trimmed output of a command that must have succeeded with no denial.
#[track_caller]
pub fn output(result: Value) -> String {
    assert!(result["exit_code"] == 0 && denials(&result).is_empty(), "{result:#}");
    result["stdout"].as_str().unwrap().trim().to_owned()
}

/// The command failed by itself, with a network denial of `target` whose hint has `hint` in it.
#[track_caller]
pub fn assert_denied(result: Value, target: &str, hint: &str) {
    assert!(result["exit_code"] != 0 && result["timed_out"] == false, "{result:#}");
    assert!(denials(&result).iter().any(|denial| denial.0 == target && denial.1.contains(hint)), "{result:#}");
}

/// The target and hint of each network denial.
pub fn denials(result: &Value) -> Vec<(&str, &str)> {
    let network = result["denials"].as_array().into_iter().flatten().filter(|denial| denial["kind"] == "network");
    network.map(|denial| (denial["target"].as_str().unwrap(), denial["hint"].as_str().unwrap())).collect()
}

fn serve_names(socket: &UdpSocket, lookups: &Mutex<Vec<String>>) {
    let mut query = [0; 512];
    while let Ok((_, client)) = socket.recv_from(&mut query) {
        let (mut labels, mut at) = (Vec::new(), 12);
        while query[at] != 0 {
            labels.push(String::from_utf8_lossy(&query[at + 1..][..query[at].into()]).into_owned());
            at += usize::from(query[at]) + 1;
        }
        let mut answer = [&query[..2], &[0x85, 0x80, 0, 1, 0, 0, 0, 0, 0, 0], &query[12..at + 5]].concat();
        if query[at + 1..at + 3] == [0, 1] {
            let name = labels.join(".");
            let mut lookups = lookups.lock().unwrap();
            let addresses: &[&str] = match name.as_str() {
                "loopback.test" => &["127.0.0.1"],
                "private.test" => &[PRIVATE],
                "own.test" => &[OWN],
                "mixed.test" => &["127.0.0.1", PUBLIC],
                "rebinding.test" if lookups.contains(&name) => &["127.0.0.1"],
                _ => &[PUBLIC],
            };
            lookups.push(name);
            answer[7] = addresses.len() as u8;
            for address in addresses {
                answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4]);
                answer.extend(address.parse::<Ipv4Addr>().unwrap().octets());
            }
        }
        socket.send_to(&answer, client).unwrap();
    }
}
