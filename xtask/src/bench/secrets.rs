//! What a secret adds to a streamed event, to a request on a kept connection, and to a start.
//!
//! The other side has the real key and only the allow-list. The server is on loopback and answers at once.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result};
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{in_blocks, timed};
use super::setting::Setting;
use super::wire::{PATIENCE_SECS, Wire};
use crate::shell::Run;

const KEY: &str = "sk-dummy-0123456789abcdefghijklmnopqrstuvwxyz";
const SAMPLES: usize = 8;
const PREPARE: &str = r#"CGO_ENABLED=0 go build -o peer peer.go
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench -keyout server.key -out server.pem \
    -addext subjectAltName=DNS:bench.test 2>/dev/null"#;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    std::fs::write(setting.workspace.join("peer.go"), include_str!("secrets_peer.go"))?;
    setting.command("sh")?.args(["-ec", PREPARE]).run()?;
    let mut server = setting.command(setting.workspace.join("peer"))?;
    let mut server = server.arg("serve").env("KEY", KEY).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut ports = BufReader::new(server.stdout.take().context("no server")?).lines();
    let mut host = || anyhow::Ok(format!("bench.test:{}", ports.next().context("the server did not start")??));
    let rows = measure(setting, [&host()?, &host()?]);
    // Waiting closes its input.
    server.wait()?;
    rows
}

fn measure(setting: &Setting, hosts @ [older, newer]: [&str; 2]) -> Result<Vec<Row>> {
    let network = json!({ "allow": hosts, "hosts": { "bench.test": "127.0.0.1" } });
    let caller_env = json!({ "KEY": KEY, "SSL_CERT_FILE": setting.workspace.join("server.pem") });
    let secrets = json!({ "KEY": { "hosts": hosts } });
    let mut with = setting.lasting(json!({ "network": network, "caller_env": caller_env, "secrets": secrets }))?;
    let mut plain =
        setting.lasting(json!({ "network": network, "caller_env": caller_env, "env": { "inherit": ["KEY"] } }))?;
    let mut rows = Vec::new();
    for (work, title, count, target) in [
        ("events", "First byte of a streamed event", setting.size(100, 3), Target::Within(1.0)),
        ("requests", "A request on a kept connection", setting.size(2000, 3), Target::AtMost(1.5)),
    ] {
        for (version, host, name) in
            [("1", older, "HTTP/1.1"), ("2", newer, "HTTP/2"), ("1", newer, "HTTP/1.1 sent on as HTTP/2")]
        {
            let args = json!([work, format!("https://{host}"), version, count.to_string()]);
            let params = json!({ "command": "./peer", "args": args, "timeout_secs": PATIENCE_SECS });
            let median = |wire: &mut Wire| Ok(wire.run(params.clone())?.trim().parse()?);
            let [ours, theirs] =
                in_blocks(setting.few(SAMPLES), [&mut || median(&mut with), &mut || median(&mut plain)])?;
            let row = Row::new(format!("{title}, with a secret, {name}"), "ms", ours);
            rows.push(row.beside("allow-list alone", theirs).target(target));
        }
    }

    let mut with = setting.sbx(&["run", "--secret", "KEY@bench.test", "--", "/bin/true"])?;
    with.env("KEY", KEY);
    let without = setting.sbx(&["run", "--", "/bin/true"])?;
    let [with, without] = in_blocks(setting.bursts(), [&mut timed(with), &mut timed(without)])?;
    let start = Row::new("`sbx run --secret KEY@HOST -- /bin/true`", "ms", with).beside("no network", without);
    rows.push(start.target(Target::AtMost(1.25)));
    Ok(rows)
}
