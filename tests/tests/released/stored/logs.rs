//! Remembered answers, the audit log and `next-pid`, which one session of work wrote together.

use std::net::TcpListener;
use std::path::Path;

use sandboxd_protocol::approval::AuditEntry;
use sandboxd_tests::{Mode, Wire, World, eventually, finish};
use serde_json::json;

use super::{answered, json_lines, load_sample, save_sample, state, stopped_world};
use crate::{assert_within, frozen};

/// Each sample's name, and its place in the state directory.
const FILES: [(&str, &str); 3] =
    [("rules.jsonl", "rules.jsonl"), ("audit.jsonl", "audit/00000001.jsonl"), ("next-pid", "next-pid")];

/// What a crash leaves of a line.
const TORN: &str = r#"{"version":1,"ti"#;

#[test]
fn rules_come_back_and_decide() {
    for release in frozen::releases() {
        let (world, mut wire) = open(&release, "");
        let mut wanted = json_lines(&load_sample(&world, &release.join("rules.jsonl")));
        for (rule, prefix) in wanted.iter_mut().zip(["git add", "touch 'two words'", "cd sub && touch below"]) {
            rule.as_object_mut().unwrap().retain(|key, _| !["version", "words", "directory"].contains(&key.as_str()));
            rule["prefix"] = json!(prefix);
        }
        assert_within(&wanted.into(), &wire.call("list_rules", json!({}))["rules"]);
        for (command, cwd, reason) in [
            ("git add other", ".", "remembered"),
            ("touch 'two words'", ".", "remembered"),
            ("touch 'two words' more", ".", "mutating"),
            ("touch below", "sub", "remembered"),
            ("touch below", ".", "mutating"),
        ] {
            let checked = wire.call("check_command", json!({ "command": command, "cwd": cwd }));
            assert_eq!(checked["reason"], reason, "{command} in {cwd}");
        }
    }
}

#[test]
fn every_field_of_the_audit_log_comes_back() {
    for release in frozen::releases() {
        let (world, mut wire) = open(&release, "");
        let entries = json_lines(&load_sample(&world, &release.join("audit.jsonl")));
        assert_within(&json!({ "entries": entries, "skipped": 0 }), &wire.call("read_audit", json!({})));
    }
}

#[test]
fn process_numbers_go_on() {
    for release in frozen::releases() {
        let counter = frozen::read(&release.join("next-pid"));
        let next: u64 = counter.trim().split_once(' ').unwrap().1.parse().unwrap();
        let (_world, mut wire) = open(&release, "");
        assert_eq!(wire.run("true")["pid"], next);
    }
}

#[test]
fn both_files_grow_past_a_torn_last_line() {
    for release in frozen::releases() {
        let (world, mut wire) = open(&release, TORN);
        let mut rules = wire.call("list_rules", json!({}))["rules"].as_array().unwrap().clone();
        assert_eq!(rules.len(), frozen::read(&release.join("rules.jsonl")).lines().count());
        answered(&mut wire, "run_command", json!({ "command": "touch new" }), "always");
        rules.push(json!({ "prefix": "touch new" }));
        assert_within(&rules.into(), &wire.call("list_rules", json!({}))["rules"]);

        let mut entries = json_lines(&load_sample(&world, &release.join("audit.jsonl")));
        entries.extend([json!({ "event": "command" }), json!({ "event": "approval" })]);
        assert_within(&entries.into(), &wire.call("read_audit", json!({}))["entries"]);
        assert!(finish(&mut world.sbx(&["audit"])).stderr.contains("torn or of a later format: 1"));
    }
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_logs() {
    let mut world = World::new(Mode::User);
    world.on_host("mkdir sub");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let (mut wire, _) = world.sandbox(json!({ "approval": { "mode": "ask", "deny": ["npm publish"] } }));
    for (command, cwd) in [("git add file", "."), ("touch 'two words'", "."), ("touch below", "sub"), ("rm x", ".")] {
        answered(&mut wire, "run_command", json!({ "command": command, "cwd": cwd }), "always");
    }
    let last = wire.call("list_rules", json!({}))["rules"][3]["rule_id"].take();
    wire.call("remove_rule", json!({ "rule_id": last }));
    answered(&mut wire, "run_command", json!({ "command": "touch no" }), "deny");
    wire.refusal("run_command", json!({ "command": "npm publish" }));
    let program =
        json!({ "command": "tee", "args": ["/usr/refused"], "stdin": "in", "env": { "CI": "1" }, "agent": "a" });
    let allowed = answered(&mut wire, "run_command", program, "allow");
    wire.call("run_command", allowed);

    let network = json!({ "allow": [format!("db.test:{port}")], "hosts": { "db.test": "127.0.0.1" } });
    let (mut wire, _) = world.sandbox(json!({ "network": network, "filesystem": { "copy_on_write": true } }));
    wire.run(&format!("echo out >/dev/tcp/db.test/{port}; echo >/dev/tcp/other.test/80"));
    std::io::read_to_string(server.accept().unwrap().0).unwrap();
    wire.call("run_command", json!({ "command": "sleep 600", "timeout_ms": 10 }));
    wire.call("run_command", json!({ "command": "true", "args": vec!["x"; 2000] }));
    wire.call("write_file", json!({ "path": "notes", "content": "note" }));
    wire.refusal("write_file", json!({ "path": "/usr/refused", "content": "" }));
    wire.call("apply_changes", json!({}));
    let session = wire.call("open_shell", json!({}))["session_id"].take();
    wire.call("shell_exec", json!({ "session_id": session, "command": "echo typed" }));
    wire.call("shell_close", json!({ "session_id": session }));

    eventually("both connections are logged", || {
        wire.call("read_audit", json!({ "event": "egress" }))["entries"].as_array().unwrap().len() >= 2
    });

    let entries = wire.call("read_audit", json!({}))["entries"].as_array().unwrap().clone();
    let (schema, advice) = (schemars::schema_for!(AuditEntry).to_value(), "add a call that logs it");
    for field in schema["properties"].as_object().unwrap().keys() {
        assert!(entries.iter().any(|entry| entry.get(field).is_some()), "no entry has `{field}`; {advice}");
    }
    for event in schema["$defs"]["AuditEvent"]["oneOf"].as_array().unwrap() {
        assert!(entries.iter().any(|entry| entry["event"] == event["const"]), "no entry is {event}; {advice}");
    }
    world.daemon.stop();
    for (name, place) in FILES {
        save_sample(&world, name, &frozen::read(&world.top.join(state(&world)).join(place)));
    }
}

/// A daemon on a release's files, with `tail` added to each file of lines, and a sandbox in mode `ask`.
fn open(release: &Path, tail: &str) -> (World, Wire) {
    let mut world = stopped_world(Mode::User);
    for (name, place) in FILES {
        let tail = if name.ends_with(".jsonl") { tail } else { "" };
        world.write(state(&world).join(place), load_sample(&world, &release.join(name)) + tail);
    }
    for daemons in ["daemon/state", "daemon/state/users"] {
        std::os::unix::fs::chown(world.top.join(daemons), Some(0), Some(0)).unwrap();
    }
    world.restart();
    world.on_host("mkdir sub");
    let (wire, _) = world.sandbox(json!({ "approval": { "mode": "ask" } }));
    (world, wire)
}
