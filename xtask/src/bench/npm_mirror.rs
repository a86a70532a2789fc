//! Generated npm packages, a server for them on loopback, and a project that depends on them all.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use serde_json::{Value, json};

use super::setting::Setting;
use crate::shell::Run;

const VERSION: &str = "1.0.0";
/// With these, a package unpacks to about 80 KiB.
const FILES_PER_PACKAGE: usize = 20;
const LINES_PER_FILE: usize = 80;

/// Its server ends with this process.
pub struct Mirror {
    pub address: SocketAddr,
    downloads: Arc<AtomicUsize>,
}

impl Mirror {
    /// Also writes the project's `package.json` and lock file in the workspace.
    pub fn start(setting: &Setting, packages: usize) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mirror = Self { address: listener.local_addr()?, downloads: Arc::default() };
        let tarballs = setting.scratch().join("mirror");
        let (mut project, mut locked) = (json!({ "name": "project", "version": VERSION }), json!({}));
        for name in (0..packages).map(|index| format!("package-{index}")) {
            let (resolved, integrity) =
                (format!("http://{}/{name}.tgz", mirror.address), pack(setting, &tarballs, &name)?);
            project["dependencies"][&name] = json!(VERSION);
            locked[format!("node_modules/{name}")] =
                json!({ "version": VERSION, "resolved": resolved, "integrity": integrity });
        }
        locked[""] = project.clone();
        save(&setting.workspace.join("package.json"), &project)?;
        save(&setting.workspace.join("package-lock.json"), &json!({ "lockfileVersion": 3, "packages": locked }))?;

        let downloads = mirror.downloads.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                downloads.fetch_add(1, Ordering::Relaxed);
                // A failure is npm's to report.
                let _ = answer(stream, &tarballs);
            }
        });
        Ok(mirror)
    }

    pub fn downloads(&self) -> usize {
        self.downloads.load(Ordering::Relaxed)
    }
}

/// Makes `NAME.tgz` in `tarballs`, and returns its `integrity`.
fn pack(setting: &Setting, tarballs: &Path, name: &str) -> Result<String> {
    let package = tarballs.join("package");
    fs::create_dir_all(package.join("lib"))?;
    save(&package.join("package.json"), &json!({ "name": name, "version": VERSION, "main": "lib/0.js" }))?;
    for file in 0..FILES_PER_PACKAGE {
        let line = |line| format!("exports.f{line} = (x) => `{name} {file} ${{x * {line}}}`;\n");
        fs::write(package.join(format!("lib/{file}.js")), (0..LINES_PER_FILE).map(line).collect::<String>())?;
    }
    let script = r#"tar -czf "$0.tgz" package && openssl dgst -sha512 -binary "$0.tgz" | openssl base64 -A"#;
    Ok(format!("sha512-{}", setting.command("sh")?.args(["-c", script, name]).current_dir(tarballs).read()?))
}

fn save(path: &Path, json: &Value) -> io::Result<()> {
    fs::write(path, json.to_string())
}

fn answer(mut stream: TcpStream, tarballs: &Path) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let name = head.first().and_then(|line| Path::new(line.split(' ').nth(1)?).file_name());
    let (status, body) = match name.and_then(|name| fs::read(tarballs.join(name)).ok()) {
        Some(body) => ("200 OK", body),
        None => ("404 Not Found", Vec::new()),
    };
    let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), &body].concat())
}
