//! The stored formats. The samples in `data/` are never edited: every later release must open them.

use sandboxd_tests::{Mode, World, finish};
use serde_json::{Value, json};

use crate::{answer, ask, asking, assert_has, entries, list, state};

const RULES: &str = include_str!("data/rules-1.jsonl");
const AUDIT: &str = include_str!("data/audit-1.jsonl");

/// A daemon that starts on these files. The rules are moved to its workspace.
fn world_with(rules: &str, audit: &str) -> World {
    let mut world = World::new(Mode::Rootless);
    world.connect().call("hello", json!({}));
    world.daemon.stop();
    world.write(state(&world).join("rules.jsonl"), rules.replace("/srv/project", world.workspace.to_str().unwrap()));
    world.write(state(&world).join("audit/00000001.jsonl"), audit);
    world.restart();
    world
}

fn sample_entries() -> Vec<Value> {
    AUDIT.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn version_1_opens() {
    let world = world_with(RULES, AUDIT);
    let (mut wire, _) = asking(&world);
    assert_eq!(entries(&mut wire), sample_entries());
    let [first, second] = list(&mut wire, "list_rules", "rules").try_into().unwrap();
    assert_has(&first, json!({ "rule_id": "5d1c0a7be942", "prefix": "cargo test", "exact": false }));
    assert_has(&second, json!({ "prefix": "touch 'two words'", "created_at": "2026-01-31T09:02:11.905Z" }));
    for (command, reason) in
        [("cargo test --lib", "remembered"), ("touch 'two words'", "remembered"), ("touch 'two words' x", "mutating")]
    {
        assert_eq!(wire.call("check_command", json!({ "command": command }))["reason"], reason);
    }
}

#[test]
fn a_torn_last_line_loses_nothing_else() {
    let world = world_with(&format!("{RULES}{}", &RULES[..60]), &format!("{AUDIT}{}", &AUDIT[..60]));
    let (mut wire, _) = asking(&world);
    let asked = ask(&mut wire, "run_command", json!({ "command": "touch new" }));
    answer(&mut wire, &asked, "always");
    let prefixes: Value = list(&mut wire, "list_rules", "rules").iter().map(|rule| rule["prefix"].clone()).collect();
    assert_eq!(prefixes, json!(["cargo test", "touch 'two words'", "touch new"]));

    let mut kept = entries(&mut wire);
    let added = kept.split_off(sample_entries().len());
    assert_eq!(kept, sample_entries());
    assert_eq!(added.iter().map(|entry| entry["event"].clone()).collect::<Value>(), json!(["command", "approval"]));
    assert!(finish(&mut world.sbx(&["audit"])).stderr.contains("torn or of a later format: 1"));
}

#[test]
fn sbx_audit_filters_and_reads_past_one_page() {
    let world = world_with("", &AUDIT.repeat(100));
    let count = |flags: &str| {
        let printed = finish(world.sbx(&["audit", "--json"]).args(flags.split_whitespace())).success();
        printed.parse::<Value>().unwrap()["entries"].as_array().unwrap().len()
    };
    assert_eq!(["", "-n 1050", "-n 5000"].map(count), [100, 1050, 1100]);
    let filters =
        ["--event exit", "--decision deny", "--pid 7", "--since 2026-01-31T09:02:00Z", "--sandbox 0123456789ab"];
    assert_eq!(filters.map(|filter| count(&format!("-n 5000 {filter}"))), [200, 100, 100, 200, 0]);

    let table = finish(&mut world.sbx(&["audit", "-n", "9"])).success();
    let row = table.lines().nth(3).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(
        row,
        "2026-01-31T09:00:34Z 3fa9c2d1 exit code 137, timed out, 30002 ms cargo test (denied example.com:443)"
    );
}
