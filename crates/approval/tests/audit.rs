//! What the gate writes to the audit log, on a real filesystem.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use sandboxd_approval::{Action, Call, Gate, Policy};
use sandboxd_protocol::approval::{AuditEntry, AuditEvent, ReadAudit, Reason};
use sandboxd_protocol::processes::Outcome;

const FIRST: &str = "audit/00000001.jsonl";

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
    gate.audit().record(AuditEntry::default()).unwrap();
    let path = directory.path().join(FIRST);
    fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink("/dev/full", &path).unwrap();
    assert!(gate.admit(&Policy::default(), &call, None).await.unwrap_err().is_errno("ENOSPC"));
    fs::remove_file(&path).unwrap();
    assert!(gate.admit(&Policy::default(), &call, None).await.is_ok());
}
