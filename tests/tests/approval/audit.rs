//! What the log holds, what it never holds, and that nothing runs unrecorded.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, symlink};

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, PATIENCE, Wire, World, eventually, finish, in_every_mode};
use serde_json::{Value, json};

use crate::{answer, approved, ask, asking, assert_has, entries, state};

in_every_mode!(a_command_is_logged_before_it_starts_and_after_it_ends, a_log_that_cannot_be_written_stops_the_call);

/// Waits for an entry with these keys.
#[track_caller]
fn entry(wire: &mut Wire, keys: Value) -> Value {
    let fits = |entry: &Value| keys.as_object().unwrap().iter().all(|(key, value)| entry[key] == *value);
    let mut found = None;
    eventually(&format!("the log has {keys}"), || {
        found = entries(wire).into_iter().find(fits);
        found.is_some()
    });
    found.unwrap()
}

fn a_command_is_logged_before_it_starts_and_after_it_ends(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({}));
    let line = "read line; echo four; touch /usr/refused; exit 3";
    let start =
        json!({ "command": line, "cwd": world.workspace, "agent": "tester", "wait": false, "open_stdin": true });
    let pid = wire.call("run_command", start)["pid"].clone();
    let [before] = entries(&mut wire).try_into().unwrap();
    assert_has(&before, json!({ "version": 1, "uid": mode.uid(), "event": "command", "sandbox_id": id }));
    assert_has(&before, json!({ "command": line, "cwd": world.workspace, "agent": "tester" }));
    assert_has(&before, json!({ "decision": "allow", "reason": "mode_off" }));
    assert!(before["time"].as_str().unwrap().ends_with('Z'));

    wire.call("write_process_input", json!({ "pid": pid, "data": "go\n", "eof": true }));
    let after = entry(&mut wire, json!({ "event": "exit" }));
    assert_has(&after, json!({ "call_id": before["call_id"], "pid": pid, "exit_code": 3, "output_bytes": 5 }));
    assert!(after["duration_ms"].is_u64() && after["error_bytes"].as_u64() > Some(0), "{after}");
    assert_eq!(after["denials"][0]["target"], "/usr/refused");

    let file = state(&world).join("audit/00000001.jsonl");
    let lines: Vec<Value> = fs::read_to_string(&file).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(lines, [before, after]);
    assert_eq!(file.metadata().map(|file| (file.uid(), file.mode() & 0o777)).unwrap(), (mode.uid(), 0o600));
}

#[test]
fn no_variable_input_or_content_is_logged() {
    let world = World::new(Mode::User);
    let spec = json!({ "approval": { "mode": "ask" }, "env": { "set": { "OF_SPEC": "hush-spec" } } });
    let (mut wire, _) = world.sandbox(spec);
    let env = json!({ "TOKEN": "hush-variable" });
    let run = json!({ "command": "tee copy; echo $TOKEN $OF_SPEC", "env": env, "stdin": "hush-input " });
    assert_eq!(approved(&mut wire, "run_command", run)["stdout"], "hush-input hush-variable hush-spec\n");
    approved(&mut wire, "write_file", json!({ "path": "file", "content": "hush-content" }));
    approved(&mut wire, "edit_file", json!({ "path": "file", "old": "hush-content", "new": "hush-edited" }));
    let miss = ask(&mut wire, "edit_file", json!({ "path": "file", "old": "hush-editor", "new": "" }));
    answer(&mut wire, &miss, "allow");
    assert!(wire.refusal("edit_file", miss).message.ends_with("1:hush-edited"));
    let open = json!({ "shell": "bash", "args": ["-c", "read -rsp word: word; echo ${#word}"], "env": env });
    let session = approved(&mut wire, "open_shell", open)["session_id"].clone();
    let expect = |pattern| json!({ "session_id": session, "pattern": pattern, "timeout_secs": PATIENCE.as_secs() });
    wire.call("shell_expect", expect("word:"));
    wire.call("shell_write", json!({ "session_id": session, "input": "hush-typed\n", "secret": true }));
    assert_eq!(wire.call("shell_expect", expect("10"))["matched"], true);

    let opened = entry(&mut wire, json!({ "event": "terminal", "decision": "allow", "env_names": ["TOKEN"] }));
    entry(&mut wire, json!({ "event": "exit", "call_id": opened["call_id"], "exit_code": 0 }));
    entry(&mut wire, json!({ "event": "command", "env_names": ["TOKEN"], "input_bytes": 11 }));
    entry(&mut wire, json!({ "event": "file", "paths": ["file"], "input_bytes": 12 }));
    let log = fs::read_to_string(state(&world).join("audit/00000001.jsonl")).unwrap();
    assert!(log.contains("TOKEN") && !log.contains("hush"), "{log}");
}

#[test]
fn egress_is_logged_whether_made_or_refused() {
    let world = World::new(Mode::User);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed = TcpListener::bind("127.0.0.1:0").unwrap();
    let [open, other] = [&server, &closed].map(|listener| listener.local_addr().unwrap().port());
    let network = json!({ "allow": [format!("db.test:{open}")], "hosts": { "db.test": "127.0.0.1" } });
    let (mut wire, id) = world.sandbox(json!({ "network": network }));
    wire.run(&format!("echo four >/dev/tcp/db.test/{open}"));
    assert_eq!(std::io::read_to_string(server.accept().unwrap().0).unwrap(), "four\n");
    wire.run(&format!("echo >/dev/tcp/db.test/{other}"));

    let made = entry(&mut wire, json!({ "event": "egress", "decision": "allow" }));
    assert_has(&made, json!({ "sandbox_id": id, "target": format!("db.test:{open}"), "input_bytes": 5 }));
    entry(&mut wire, json!({ "event": "egress", "decision": "deny", "target": format!("db.test:{other}") }));
}

fn a_log_that_cannot_be_written_stops_the_call(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    wire.run("true");
    entry(&mut wire, json!({ "event": "exit" }));
    let file = state(&world).join("audit/00000001.jsonl");
    fs::remove_file(&file).and_then(|()| symlink("/dev/full", &file)).unwrap();
    for (method, params) in [
        ("run_command", json!({ "command": "touch made" })),
        ("run_command", json!({ "command": "touch made", "sandbox": { "workspace": world.workspace } })),
        ("open_shell", json!({ "shell": "touch", "args": ["made"] })),
        ("write_file", json!({ "path": "made", "content": "" })),
    ] {
        let error = wire.refusal(method, params);
        assert!(
            error.kind == ErrorKind::Io && error.is_errno("ENOSPC") && error.message.contains("audit"),
            "{error:?}"
        );
    }
    asking(&world).0.refusal("run_command", json!({ "command": "touch made" }));
    assert!(crate::pending(&mut wire).is_empty());
    assert_eq!(world.on_host("ls"), "");

    fs::remove_file(file).unwrap();
    assert_eq!(wire.run("touch made")["exit_code"], 0);
}

#[test]
fn a_cancelled_call_has_its_closing_entry() {
    let world = World::new(Mode::User);
    let (mut wire, _) = world.sandbox(json!({}));
    let session_id = wire.call("open_shell", json!({}))["session_id"].take();
    let id =
        wire.0.send("shell_exec", &json!({ "session_id": session_id, "command": "touch begun; sleep 600" })).unwrap();
    sandboxd_tests::eventually("it runs", || world.workspace.join("begun").exists());
    wire.call("cancel", json!({ "id": id }));
    wire.0.answer(id).unwrap_err();
    let entries = wire.call("read_audit", json!({}))["entries"].take();
    let [.., command, exit] = &entries.as_array().unwrap()[..] else { panic!("{entries:#}") };
    assert_eq!((&exit["event"], &exit["call_id"]), (&json!("exit"), &command["call_id"]), "{entries:#}");
}

#[test]
fn sbx_audit_filters_and_reads_past_one_page() {
    let mut world = World::new(Mode::Rootless);
    world.connect().call("hello", json!({}));
    world.daemon.stop();
    let line = |(time, keys): (&str, &str)| {
        format!(r#"{{"version":1,"time":"2026-01-31T09:{time}Z","uid":1000,"sandbox_id":"3fa9c2d1",{keys}}}"#) + "\n"
    };
    let killed = r#""event":"exit","call_id":"c1","pid":7,"exit_code":137,"timed_out":true,"duration_ms":30002"#;
    let denial = r#""denials":[{"kind":"network","target":"example.com:443","hint":""}]"#;
    let lines = [
        ("00:04.125", r#""event":"command","call_id":"c1","command":"cargo","args":["test"],"decision":"allow""#),
        ("00:34.130", &format!("{killed},{denial}")),
        ("01:02.000", r#""event":"command","command":"npm publish","decision":"deny""#),
        ("02:00.000", r#""event":"exit","error":"write notes.md: permission denied""#),
        ("03:00.000", r#""event":"rule_removed","command":"cargo test""#),
    ];
    world.write(state(&world).join("audit/00000001.jsonl"), lines.map(line).concat().repeat(220));
    world.restart();
    let count = |flags: &str| {
        let printed = finish(world.sbx(&["audit", "--json"]).args(flags.split_whitespace())).success();
        printed.parse::<Value>().unwrap()["entries"].as_array().unwrap().len()
    };
    assert_eq!(["", "-n 1050", "-n 5000"].map(count), [100, 1050, 1100]);
    let filters =
        ["--event exit", "--decision deny", "--pid 7", "--since 2026-01-31T09:02:00Z", "--sandbox 0123456789ab"];
    assert_eq!(filters.map(|filter| count(&format!("-n 5000 {filter}"))), [440, 220, 220, 440, 0]);

    let table = finish(&mut world.sbx(&["audit", "-n", "5"])).success();
    let row = table.lines().nth(2).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(
        row,
        "2026-01-31T09:00:34Z 3fa9c2d1 exit code 137, timed out, 30002 ms cargo test (denied example.com:443)"
    );
}
