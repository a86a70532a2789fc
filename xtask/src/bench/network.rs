//! The allow-list: one download through it from a server on loopback, and what turning it on adds to a start.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{in_blocks, timed};
use super::setting::Setting;
use super::wire::PATIENCE_SECS;
use crate::shell::Run;

const CURL: [&str; 6] = ["--disable", "-fsS", "-o", "/dev/null", "--write-out", "%{size_download} %{time_total}"];

pub const SAMPLES: usize = 6;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let server = Server::start(setting)?;
    let mut inside = server.download(setting)?;
    let mut outside = setting.command("curl")?;
    outside.args(CURL).arg(format!("http://127.0.0.1:{}/", server.port));
    let speed = |milliseconds: f64| server.mebibytes as f64 * 1000.0 / milliseconds;
    let [through, direct] = in_blocks(
        setting.few(SAMPLES),
        [&mut || inside().map(speed), &mut || server.milliseconds(&outside.read()?).map(speed)],
    )?;

    let (allowed, pinned) = (server.authority(), "bench.test:127.0.0.1");
    let mut with = timed(setting.sbx(&["run", "--allow", &allowed, "--add-host", pinned, "--", "/bin/true"])?);
    let mut without = timed(setting.sbx(&["run", "--", "/bin/true"])?);
    let [with, without] = in_blocks(setting.bursts(), [&mut with, &mut without])?;
    Ok(vec![
        Row::new(server.work(), "MiB/s", through).beside("direct loopback", direct).target(Target::AtLeast(0.5)),
        Row::new("`sbx run --allow HOST -- /bin/true`", "ms", with)
            .beside("no network", without)
            .target(Target::AtMost(1.25)),
    ])
}

/// An HTTP server on loopback, which a sandbox knows as `bench.test`.
pub struct Server {
    port: u16,
    mebibytes: usize,
}

impl Server {
    pub fn start(setting: &Setting) -> Result<Self> {
        let mebibytes = setting.size(1024, 16);
        Ok(Self { port: serve(mebibytes)?, mebibytes })
    }

    pub fn work(&self) -> String {
        format!("{} MiB in one stream through the allow-list", self.mebibytes)
    }

    /// Makes a sandbox that may reach this server, and returns what times one download in it.
    pub fn download(&self, setting: &Setting) -> Result<impl FnMut() -> Result<f64>> {
        let network = json!({ "allow": [self.authority()], "hosts": { "bench.test": "127.0.0.1" } });
        let mut wire = setting.lasting(json!({ "network": network }))?;
        let url = format!("http://{}/", self.authority());
        let args = [&CURL[..], &[&url]].concat();
        let params = json!({ "command": "curl", "args": args, "timeout_secs": PATIENCE_SECS });
        Ok(move || self.milliseconds(&wire.run(params.clone())?))
    }

    fn authority(&self) -> String {
        format!("bench.test:{}", self.port)
    }

    fn milliseconds(&self, curl_said: &str) -> Result<f64> {
        let (bytes, seconds) = curl_said.split_once(' ').with_context(|| format!("curl said {curl_said:?}"))?;
        ensure!(bytes.parse::<usize>()? == self.mebibytes << 20, "only {bytes} bytes arrived");
        Ok(seconds.parse::<f64>()? * 1000.0)
    }
}

/// Starts a server that answers every request with that much, and returns its port. It ends with this process.
fn serve(mebibytes: usize) -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    let answer = move |mut stream: TcpStream| -> io::Result<()> {
        BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", mebibytes << 20)?;
        let chunk = vec![b'x'; 1 << 20];
        (0..mebibytes).try_for_each(|_| stream.write_all(&chunk))
    };
    std::thread::spawn(move || listener.incoming().try_for_each(|stream| answer(stream?)));
    Ok(port)
}
