//! The audit log on a real filesystem.

use std::fs;

use sandboxd_audit::AuditLog;
use sandboxd_audit::limits::{FILE_BYTES, KEPT_FILES, MAX_TEXT_BYTES};
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::approval::{AuditEntry, AuditPage, ReadAudit};

const FIRST: &str = "audit/00000001.jsonl";

fn record(log: &AuditLog, pid: u64) {
    log.record(AuditEntry { pid: Some(pid), ..AuditEntry::default() }).unwrap();
}

fn pids(page: &AuditPage) -> Vec<u64> {
    page.entries.iter().filter_map(|entry| entry.pid).collect()
}

#[tokio::test]
async fn torn_lines_lose_nothing_else() {
    let directory = tempfile::tempdir().unwrap();
    let whole = r#"{"version":1,"time":"2026-01-01T00:00:00.000Z","uid":0,"event":"exit","pid":1}"#;
    let (torn, later) = (&whole[..30], whole.replace(r#"version":1"#, r#"version":2"#));
    fs::create_dir(directory.path().join("audit")).unwrap();
    fs::write(directory.path().join(FIRST), format!("{whole}\n{later}\n{torn}{whole}\n{torn}")).unwrap();
    let log = AuditLog::new(directory.path().join("audit"), 0);
    record(&log, 2);
    let page = log.read(ReadAudit::default()).await.unwrap();
    assert_eq!((pids(&page), page.skipped), (vec![1, 1, 2], 2));
    let since = Some("2026-01-01T00:00:01Z".into());
    assert_eq!(pids(&log.read(ReadAudit { since, ..ReadAudit::default() }).await.unwrap()), [2]);
}

#[tokio::test]
async fn two_writers_rotate_and_pages_cross_files() {
    let directory = tempfile::tempdir().unwrap();
    let logs = [AuditLog::new(directory.path().join("audit"), 0), AuditLog::new(directory.path().join("audit"), 0)];
    let files = KEPT_FILES + 2;
    for number in 1..=files {
        record(&logs[0], number * 2);
        record(&logs[1], number * 2 + 1);
        let file = fs::File::options().write(true).open(directory.path().join(format!("audit/{number:08}.jsonl")));
        // A hole fills the file. It is cut off again below.
        file.unwrap().set_len(FILE_BYTES).unwrap();
    }
    assert_eq!(fs::read_dir(directory.path().join("audit")).unwrap().count() as u64, KEPT_FILES);
    for entry in fs::read_dir(directory.path().join("audit")).unwrap() {
        let path = entry.unwrap().path();
        let bytes = fs::read(&path).unwrap();
        fs::write(path, bytes.split(|byte| *byte == 0).next().unwrap()).unwrap();
    }
    let (mut read, mut before) = (Vec::new(), None);
    loop {
        let page = logs[0].read(ReadAudit { limit: Some(3), before, ..ReadAudit::default() }).await.unwrap();
        read.splice(..0, pids(&page));
        before = page.earlier;
        if before.is_none() {
            break;
        }
    }
    assert_eq!(read, (6..=files * 2 + 1).collect::<Vec<_>>());
}

#[tokio::test]
async fn writers_at_the_same_time_keep_every_entry() {
    let directory = tempfile::tempdir().unwrap();
    let logs = [AuditLog::new(directory.path().join("audit"), 0), AuditLog::new(directory.path().join("audit"), 0)];
    std::thread::scope(|scope| {
        for log in &logs {
            scope.spawn(move || (0..400).for_each(|pid| record(log, pid)));
        }
    });
    let page = logs[0].read(ReadAudit { limit: Some(1000), ..ReadAudit::default() }).await.unwrap();
    assert_eq!((page.entries.len(), page.skipped), (800, 0));
}

#[tokio::test]
async fn long_text_is_cut_and_bad_queries_are_named() {
    let directory = tempfile::tempdir().unwrap();
    let log = AuditLog::new(directory.path().join("audit"), 0);
    log.record(AuditEntry { command: Some("€".repeat(MAX_TEXT_BYTES)), ..AuditEntry::default() }).unwrap();
    let entry = log.read(ReadAudit::default()).await.unwrap().entries.remove(0);
    assert!(entry.truncated && entry.command.unwrap().len() <= MAX_TEXT_BYTES);
    for (key, query) in [
        ("limit", ReadAudit { limit: Some(0), ..ReadAudit::default() }),
        ("since", ReadAudit { since: Some("yesterday".into()), ..ReadAudit::default() }),
        ("before", ReadAudit { before: Some("x".into()), ..ReadAudit::default() }),
    ] {
        let error = log.read(query).await.unwrap_err();
        assert!(error.kind == ErrorKind::InvalidParams && error.message.starts_with(key), "{error}");
    }
}
