//! `sbx audit`: the latest entries of the caller's log, oldest first.

use std::num::NonZeroUsize;
use std::time::SystemTime;

use anyhow::Result;
use sandboxd_protocol::approval::{AuditEntry, AuditEvent, AuditPage, Decision, ReadAudit};
use sandboxd_protocol::{Pid, text};

use crate::context::Context;
use crate::{output, sandboxes, spec};

/// The most that the daemon gives in one call.
const PAGE_ENTRIES: usize = 1000;
/// Of a command in the table. `--json` has all of it.
const SHOWN_CHARACTERS: usize = 200;

#[derive(clap::Args)]
pub struct Audit {
    /// How many entries to show
    #[arg(short = 'n', long, value_name = "N", default_value = "100")]
    limit: NonZeroUsize,
    /// Only those of this sandbox
    #[arg(long)]
    sandbox: Option<String>,
    /// Only one kind: command, terminal, file, apply, exit, approval, rule_removed, egress, signature or widen
    #[arg(long, value_name = "KIND", value_parser = spec::word::<AuditEvent>)]
    event: Option<AuditEvent>,
    /// Only one decision: allow, ask or deny
    #[arg(long, value_parser = spec::word::<Decision>)]
    decision: Option<Decision>,
    /// Only those of this process
    #[arg(long)]
    pid: Option<Pid>,
    /// Only the last 15m or 2h, or those from a time in UTC on, such as 2026-01-31T09:00:00Z
    #[arg(long, value_name = "AGE|TIME", value_parser = moment)]
    since: Option<String>,
}

impl Audit {
    pub fn run(self, context: &Context) -> Result<()> {
        let mut client = context.daemon.connect()?;
        let Self { limit, sandbox, event, decision, pid, since } = self;
        let sandbox_id = sandboxes::resolve_id(&mut client, sandbox)?;
        let query = ReadAudit { sandbox_id, event, decision, pid, since, limit: None, before: None };
        let mut log = AuditPage { entries: Vec::new(), earlier: None, skipped: 0 };
        loop {
            let wanted = Some(limit.get().saturating_sub(log.entries.len()).min(PAGE_ENTRIES));
            let page = client.call(&ReadAudit { limit: wanted, before: log.earlier, ..query.clone() })?;
            log.entries.splice(..0, page.entries);
            (log.earlier, log.skipped) = (page.earlier, log.skipped + page.skipped);
            if log.earlier.is_none() || log.entries.len() >= limit.get() {
                break;
            }
        }
        if context.json {
            return output::json(&log);
        }
        if log.skipped > 0 {
            output::note(format!("lines passed over because they are torn or of a later format: {}", log.skipped));
        }
        let rows = log.entries.iter().map(|entry| {
            let sandbox = entry.sandbox_id.clone().unwrap_or_else(|| "-".to_owned());
            [to_seconds(&entry.time), sandbox, output::name(&entry.event), result(entry), subject(entry, &log.entries)]
        });
        output::table(["TIME", "SANDBOX", "EVENT", "RESULT", "WHAT"], rows)
    }
}

/// An RFC 3339 time without its fraction.
pub fn to_seconds(time: &str) -> String {
    time.split_once('.').map_or_else(|| time.to_owned(), |(whole, _)| format!("{whole}Z"))
}

fn moment(text: &str) -> Result<String, String> {
    let ago = spec::duration(text).ok().map(|age| SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH));
    let time = ago.or_else(|| humantime::parse_rfc3339_weak(text).ok());
    let time = time.ok_or("write it like 15m, 2h or 2026-01-31T09:00:00Z")?;
    Ok(humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string())
}

fn result(entry: &AuditEntry) -> String {
    let mut parts = Vec::new();
    parts.extend(entry.decision.iter().map(output::name));
    parts.extend(entry.reason.iter().map(output::name));
    parts.extend(entry.answer.iter().map(output::name));
    parts.extend(entry.exit_code.map(|code| format!("code {code}")));
    parts.extend(entry.timed_out.then(|| "timed out".to_owned()));
    parts.extend(entry.error.as_ref().map(|_| "failed".to_owned()));
    parts.extend(entry.duration_ms.map(|duration| format!("{duration} ms")));
    if parts.is_empty() { "done".to_owned() } else { parts.join(", ") }
}

/// What an entry is about. The end of a call is shown with that call, where it is among `entries`.
fn subject(entry: &AuditEntry, entries: &[AuditEntry]) -> String {
    let is_start = |other: &&AuditEntry| other.event != AuditEvent::Exit && other.call_id == entry.call_id;
    let is_end = entry.event == AuditEvent::Exit && entry.call_id.is_some();
    let call = is_end.then(|| entries.iter().find(is_start)).flatten().unwrap_or(entry);
    let mut words: Vec<String> = call.command.iter().chain(&call.target).cloned().collect();
    if words.is_empty() {
        words.extend(call.method.clone().or_else(|| entry.pid.map(|pid| format!("pid {pid}"))));
    }
    words.extend(call.key.iter().map(|key| format!("with {key}")));
    words.extend(call.args.iter().flatten().chain(&call.paths).map(|word| text::quote(word).into_owned()));
    let mut shown = text::shorten(&words.join(" "), SHOWN_CHARACTERS).into_owned();
    shown.extend(entry.denials.iter().map(|denial| format!(" (denied {})", denial.target)));
    shown.extend(entry.error.iter().map(|error| format!(" ({error})")));
    shown
}
