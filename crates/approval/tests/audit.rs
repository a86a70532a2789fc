//! The audit log on a real filesystem.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use sandboxd_approval::limits::{AUDIT_FILE_BYTES, AUDIT_FILES, MAX_COMMAND_BYTES};
use sandboxd_approval::{Action, Call, Gate, Policy};
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::approval::{AuditEntry, AuditEvent, AuditPage, ReadAudit, Reason};
use sandboxd_protocol::processes::Outcome;

const FIRST: &str = "audit/00000001.jsonl";

fn record(gate: &Gate, pid: u64) {
    gate.audit().record(AuditEntry { pid: Some(pid), ..AuditEntry::default() }).unwrap();
}

fn pids(page: &AuditPage) -> Vec<u64> {
    page.entries.iter().filter_map(|entry| entry.pid).collect()
}

#[tokio::test]
async fn a_command_is_logged_before_and_after_without_its_secrets() {
    let directory = tempfile::tempdir().unwrap();
    let gate = Gate::new(directory.path(), 1000, drop);
    let env = BTreeMap::from([("TOKEN".into(), "hunter2".into())]);
    let call = Call { env: Some(&env), input: Some(b"hunter2"), ..Call::new(Some("box"), "/w", Action::Line("cat\n")) };
    let admitted = gate.admit(&Policy::default(), &call, None).await.unwrap();
    let path = directory.path().join(FIRST);
    let written = fs::read_to_string(&path).unwrap();
    assert!(written.contains("TOKEN") && !written.contains("hunter2") && written.lines().count() == 1, "{written}");
    assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);

    gate.audit().record(admitted.exited(7, &Outcome { exit_code: Some(3), ..Outcome::default() })).unwrap();
    let page = gate.audit().read(ReadAudit { sandbox_id: Some("box".into()), ..ReadAudit::default() }).await.unwrap();
    let [before, after] = page.entries.as_slice() else { panic!("{page:?}") };
    assert_eq!(
        (before.uid, before.reason, before.class, before.input_bytes),
        (1000, Some(Reason::ModeOff), None, Some(7))
    );
    assert_eq!((after.event, after.exit_code, &after.call_id), (AuditEvent::Exit, Some(3), &before.call_id));
}

#[tokio::test]
async fn a_call_that_cannot_be_logged_is_refused_until_it_can() {
    let directory = tempfile::tempdir().unwrap();
    let (gate, call) = (Gate::new(directory.path(), 0, drop), Call::new(None, "/w", Action::Line("ls")));
    record(&gate, 1);
    let path = directory.path().join(FIRST);
    fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink("/dev/full", &path).unwrap();
    assert!(gate.admit(&Policy::default(), &call, None).await.unwrap_err().is_errno("ENOSPC"));
    fs::remove_file(&path).unwrap();
    assert!(gate.admit(&Policy::default(), &call, None).await.is_ok());
}

#[tokio::test]
async fn torn_lines_lose_nothing_else() {
    let directory = tempfile::tempdir().unwrap();
    let whole = r#"{"version":1,"time":"2026-01-01T00:00:00.000Z","uid":0,"event":"exit","pid":1}"#;
    let (torn, later) = (&whole[..30], whole.replace(r#"version":1"#, r#"version":2"#));
    fs::create_dir(directory.path().join("audit")).unwrap();
    fs::write(directory.path().join(FIRST), format!("{whole}\n{later}\n{torn}{whole}\n{torn}")).unwrap();
    let gate = Gate::new(directory.path(), 0, drop);
    record(&gate, 2);
    let page = gate.audit().read(ReadAudit::default()).await.unwrap();
    assert_eq!((pids(&page), page.skipped), (vec![1, 1, 2], 2));
    let since = Some("2026-01-01T00:00:01Z".into());
    assert_eq!(pids(&gate.audit().read(ReadAudit { since, ..ReadAudit::default() }).await.unwrap()), [2]);
}

#[tokio::test]
async fn two_writers_rotate_and_pages_cross_files() {
    let directory = tempfile::tempdir().unwrap();
    let gates = [Gate::new(directory.path(), 0, drop), Gate::new(directory.path(), 0, drop)];
    let files = AUDIT_FILES + 2;
    for number in 1..=files {
        record(&gates[0], number * 2);
        record(&gates[1], number * 2 + 1);
        let file = fs::File::options().write(true).open(directory.path().join(format!("audit/{number:08}.jsonl")));
        // A hole fills the file. It is cut off again below.
        file.unwrap().set_len(AUDIT_FILE_BYTES).unwrap();
    }
    assert_eq!(fs::read_dir(directory.path().join("audit")).unwrap().count() as u64, AUDIT_FILES);
    for entry in fs::read_dir(directory.path().join("audit")).unwrap() {
        let path = entry.unwrap().path();
        let bytes = fs::read(&path).unwrap();
        fs::write(path, bytes.split(|byte| *byte == 0).next().unwrap()).unwrap();
    }
    let (mut read, mut before) = (Vec::new(), None);
    loop {
        let page = gates[0].audit().read(ReadAudit { limit: Some(3), before, ..ReadAudit::default() }).await.unwrap();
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
    let gates = [Gate::new(directory.path(), 0, drop), Gate::new(directory.path(), 0, drop)];
    std::thread::scope(|scope| {
        for gate in &gates {
            scope.spawn(move || (0..400).for_each(|pid| record(gate, pid)));
        }
    });
    let page = gates[0].audit().read(ReadAudit { limit: Some(1000), ..ReadAudit::default() }).await.unwrap();
    assert_eq!((page.entries.len(), page.skipped), (800, 0));
}

#[tokio::test]
async fn long_text_is_cut_and_bad_queries_are_named() {
    let directory = tempfile::tempdir().unwrap();
    let gate = Gate::new(directory.path(), 0, drop);
    gate.audit().record(AuditEntry { command: Some("€".repeat(MAX_COMMAND_BYTES)), ..AuditEntry::default() }).unwrap();
    let entry = gate.audit().read(ReadAudit::default()).await.unwrap().entries.remove(0);
    assert!(entry.truncated && entry.command.unwrap().len() <= MAX_COMMAND_BYTES);
    for (key, query) in [
        ("limit", ReadAudit { limit: Some(0), ..ReadAudit::default() }),
        ("since", ReadAudit { since: Some("yesterday".into()), ..ReadAudit::default() }),
        ("before", ReadAudit { before: Some("x".into()), ..ReadAudit::default() }),
    ] {
        let error = gate.audit().read(query).await.unwrap_err();
        assert!(error.kind == ErrorKind::InvalidParams && error.message.starts_with(key), "{error}");
    }
}
