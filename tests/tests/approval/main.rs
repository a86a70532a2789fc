//! Command approval and the audit log, through a real daemon. Dangerous lines are classified or refused, never run.

mod audit;
mod cli;
mod gate;
mod person;
mod readers;

use std::path::PathBuf;

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Wire, World};
use serde_json::{Value, json};

/// Dangerous by its text, and harmless if a fault let it run: the workspace is no repository, and has no remote.
const DANGEROUS: &str = "git push --force nowhere";

/// A lasting sandbox in mode `ask`, as its connection's default.
fn asking(world: &World) -> (Wire, String) {
    world.sandbox(json!({ "approval": { "mode": "ask" } }))
}

/// Makes a call that must need approval, and returns it with the `approval_id` to repeat it with.
#[track_caller]
fn ask(wire: &mut Wire, method: &str, mut params: Value) -> Value {
    let error = wire.refusal(method, params.clone());
    assert_eq!(error.kind, ErrorKind::ApprovalRequired, "{method} {params}: {error:?}");
    params["approval_id"] = json!(error.approval_id.unwrap());
    params
}

#[track_caller]
fn answer(wire: &mut Wire, asked: &Value, decision: &str) -> Value {
    wire.call("resolve_approval", json!({ "approval_id": asked["approval_id"], "decision": decision }))
}

/// Makes a call that must need approval, allows it, and returns its result.
#[track_caller]
fn approved(wire: &mut Wire, method: &str, params: Value) -> Value {
    let asked = ask(wire, method, params);
    answer(wire, &asked, "allow");
    wire.call(method, asked)
}

#[track_caller]
fn list(wire: &mut Wire, method: &str, key: &str) -> Vec<Value> {
    wire.call(method, json!({}))[key].as_array().unwrap().clone()
}

fn entries(wire: &mut Wire) -> Vec<Value> {
    list(wire, "read_audit", "entries")
}

fn pending(wire: &mut Wire) -> Vec<Value> {
    list(wire, "list_approvals", "approvals")
}

/// Every key of `wanted` must have that value in `found`.
#[track_caller]
fn assert_has(found: &Value, wanted: Value) {
    for (key, value) in wanted.as_object().unwrap() {
        assert_eq!(&found[key], value, "{key} in {found:#}");
    }
}

/// Where the caller's rules and log are kept.
fn state(world: &World) -> PathBuf {
    world.top.join(format!("daemon/state/users/{}", world.mode.uid()))
}
