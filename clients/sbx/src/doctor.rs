//! `sbx doctor`: tries each layer in a real sandbox, and says how to fix what is missing.

use anyhow::{Result, bail, ensure};
use sandboxd_client::Client;
use sandboxd_protocol::connection::Hello;
use sandboxd_protocol::processes::{DenialKind, Ran, RunCommand};
use sandboxd_protocol::spec::{Layers, Limits, Need, Spec};
use sandboxd_protocol::values::Size;
use serde::Serialize;

use crate::context::Context;
use crate::output;

#[derive(clap::Args)]
pub struct Doctor {}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    state: State,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    /// The default profile works without it.
    Warning,
    Failed,
}

/// A name, how bad a failure is, and a trial that returns what it saw.
type Check = (&'static str, State, fn(&mut Client) -> Result<String>);

const CHECKS: [Check; 10] = [
    ("daemon", State::Failed, daemon),
    ("namespaces", State::Failed, namespaces),
    ("capabilities", State::Failed, capabilities),
    ("seccomp", State::Failed, seccomp),
    ("landlock", State::Failed, landlock),
    ("network", State::Failed, network),
    ("user", State::Warning, user),
    ("cgroup memory", State::Warning, memory),
    ("cgroup pids", State::Warning, pids),
    ("cgroup cpu", State::Warning, cpu),
];

impl Doctor {
    pub fn run(self, context: &Context) -> Result<u8> {
        let mut findings = Vec::new();
        match context.daemon.connect() {
            Err(error) => findings.push(Finding { check: "daemon", state: State::Failed, detail: error.to_string() }),
            Ok(mut client) => {
                for (check, severity, trial) in CHECKS {
                    let (state, detail) = trial(&mut client)
                        .map_or_else(|error| (severity, format!("{error:#}")), |seen| (State::Ok, seen));
                    findings.push(Finding { check, state, detail });
                    // Without these, every other trial would fail for the same reason.
                    if state == State::Failed && ["daemon", "namespaces"].contains(&check) {
                        break;
                    }
                }
            }
        }
        let is_healthy = findings.iter().all(|finding| finding.state != State::Failed);
        if context.json {
            output::json(&serde_json::json!({ "ok": is_healthy, "checks": findings }))?;
        } else {
            let rows = findings
                .into_iter()
                .map(|finding| [finding.check.to_owned(), output::name(&finding.state), finding.detail]);
            output::table(["CHECK", "STATE", "DETAIL"], rows)?;
        }
        Ok(u8::from(!is_healthy))
    }
}

/// Runs a script in a sandbox that needs only the layers and limits given, so that each is tried by itself.
fn run(client: &mut Client, script: &str, layers: Layers, limits: Limits) -> Result<Ran> {
    let layers = Layers { landlock: layers.landlock.or(Some(Need::Optional)), ..layers };
    let sandbox = Some(Spec { layers, limits, ..Spec::default() });
    Ok(client.call(&RunCommand { command: script.to_owned(), sandbox, ..RunCommand::default() })?)
}

fn plain(client: &mut Client, script: &str) -> Result<String> {
    Ok(run(client, script, Layers::default(), Limits::default())?.stdout.trim().to_owned())
}

fn daemon(client: &mut Client) -> Result<String> {
    let hello = client.call(&Hello {})?;
    let own = sandboxd_protocol::PROTOCOL_VERSION;
    ensure!(
        hello.protocol == own,
        "it speaks protocol {} and sbx speaks {own}; install the same release of both",
        hello.protocol
    );
    Ok(format!("{} {}, {}", hello.name, hello.version, if hello.rootless { "rootless" } else { "privileged" }))
}

fn namespaces(client: &mut Client) -> Result<String> {
    let seen = plain(client, "cat /proc/1/comm; touch /usr/.sbx-doctor 2>&1 | grep -c 'Read-only'")?;
    ensure!(seen == "sbx-init\n1", "a command does not see a root and processes of its own: {seen}");
    Ok("own processes and root; /usr is read-only".to_owned())
}

fn capabilities(client: &mut Client) -> Result<String> {
    let seen = plain(client, "grep -cE '^(Cap(Inh|Prm|Eff|Bnd|Amb):\\s+0+|NoNewPrivs:\\s+1)$' /proc/self/status")?;
    ensure!(seen == "6", "a command has capabilities, or could gain them");
    Ok("all dropped; no_new_privs is set".to_owned())
}

fn seccomp(client: &mut Client) -> Result<String> {
    let seen = plain(client, "touch f && chmod 755 f && ! chmod 4755 f && echo refused")?;
    ensure!(seen == "refused", "the filter let a command make a set-uid file");
    Ok("the allow-list refused a set-uid file".to_owned())
}

fn landlock(client: &mut Client) -> Result<String> {
    let script = "echo '#!/bin/sh' | tee /tmp/s >/dev/shm/s; chmod +x /tmp/s /dev/shm/s; /tmp/s && ! /dev/shm/s";
    let ran = run(client, script, Layers { landlock: Some(Need::Required), ..Layers::default() }, Limits::default())?;
    match (ran.outcome.exit_code, ran.enforced.and_then(|enforced| enforced.landlock)) {
        (Some(0), Some(abi)) => Ok(format!("ABI {abi} refused what the mounts allow")),
        _ => bail!("it let a command run a program from /dev/shm"),
    }
}

fn network(client: &mut Client) -> Result<String> {
    // Some kernels put tunnel devices in every namespace, but no route leads to them.
    let seen = plain(client, "grep -c . /proc/net/route; grep -c ' lo:' /proc/net/dev")?;
    ensure!(matches!(seen.as_str(), "0\n1" | "1\n1"), "a command has a route to the outside");
    Ok("loopback only, with no route out".to_owned())
}

fn user(client: &mut Client) -> Result<String> {
    // The host's own files are what may not be mappable.
    let sandbox = Some(Spec {
        workspace: Some("/var/tmp".into()),
        layers: Layers { landlock: Some(Need::Optional), ..Layers::default() },
        ..Spec::default()
    });
    let ran = client.call(&RunCommand { command: "id -u".to_owned(), sandbox, ..RunCommand::default() })?;
    ensure!(ran.stdout.trim() != "0", "{}", ran.outcome.warnings.join("; "));
    Ok(format!("commands run as uid {}", ran.stdout.trim()))
}

fn limited(client: &mut Client, script: &str, limits: Limits, kind: DenialKind) -> Result<()> {
    let ran = run(client, script, Layers::default(), limits)?;
    ensure!(ran.outcome.denials.iter().any(|denial| denial.kind == kind), "the limit was set and did not hold");
    Ok(())
}

fn memory(client: &mut Client) -> Result<String> {
    let limits = Limits { memory: Some(Size::Bytes(32 << 20)), ..Limits::default() };
    limited(client, "dd if=/dev/zero of=/dev/null bs=64M count=1", limits, DenialKind::Memory)?;
    Ok("a limit of 32M stopped a process that took 64M".to_owned())
}

fn pids(client: &mut Client) -> Result<String> {
    let limits = Limits { pids: Some(4), ..Limits::default() };
    limited(client, "exec sh -c 'sleep 5 & sleep 5 & sleep 5 &'", limits, DenialKind::Pids)?;
    Ok("a limit of 4 refused a fifth process".to_owned())
}

fn cpu(client: &mut Client) -> Result<String> {
    let script = "timeout 0.3 sh -c 'while :; do :; done'; cd /sys/fs/cgroup; cat cpu.stat */cpu.stat | grep -c '^nr_throttled [1-9]'";
    let ran = run(client, script, Layers::default(), Limits { cpus: Some(0.1), ..Limits::default() })?;
    ensure!(ran.outcome.exit_code == Some(0), "the limit was set and did not slow a busy loop");
    Ok("a limit of 0.1 slowed a busy loop".to_owned())
}
