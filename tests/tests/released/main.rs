//! The two promises of `docs/compatibility.md`: programs written for a release keep working, and what it stored opens.
//!
//! Each directory that is named for a version holds what `cargo xtask freeze` recorded of that release. Never edit one.

mod frozen;
mod interface;
mod stored;

#[allow(dead_code)]
#[path = "../mcp/session.rs"]
mod mcp;
#[allow(dead_code)]
#[path = "../agent/responses_form.rs"]
mod responses_form;
#[allow(dead_code)]
#[path = "../agent/script.rs"]
mod script;
#[allow(dead_code)]
#[path = "../agent/server.rs"]
mod server;

use serde_json::Value;

/// `found` must have all that `wanted` has. Its objects may have more keys, at any depth.
#[track_caller]
fn assert_within(wanted: &Value, found: &Value) {
    assert!(is_within(wanted, found), "wanted {wanted:#}\nwithin {found:#}");
}

fn is_within(wanted: &Value, found: &Value) -> bool {
    match (wanted, found) {
        (Value::Object(wanted), Value::Object(found)) => {
            wanted.iter().all(|(key, value)| found.get(key).is_some_and(|own| is_within(value, own)))
        }
        (Value::Array(wanted), Value::Array(found)) => {
            wanted.len() == found.len() && wanted.iter().zip(found).all(|(wanted, found)| is_within(wanted, found))
        }
        _ => wanted == found,
    }
}
