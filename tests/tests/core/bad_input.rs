//! Bad input gets an error that names the cause, nothing starts, and the daemon goes on.

use std::io::{BufRead, BufReader, Write};

use sandboxd_protocol::ErrorKind::{InvalidParams, Io, LimitExceeded, NotFound};
use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::{Value, json};

use crate::cgroups::Delegated;
use crate::support::{Calls, contains, failed, sbx, text, utf8};

in_every_mode!(bad_parameters_are_named_and_nothing_starts, what_would_be_ignored_gets_a_warning);

#[test]
fn bad_lines_are_answered_and_the_connection_goes_on() {
    let world = World::new(Mode::User);
    let socket = world.socket_as(world.mode.uid()).unwrap();
    let mut answers = BufReader::new(&socket).lines();
    let mut ask = |line: &[u8]| {
        (&socket).write_all(&[line, b"\n"].concat()).unwrap();
        serde_json::from_str::<Value>(&answers.next().unwrap().unwrap()).unwrap()
    };
    let nested = "[".repeat(200_000) + &"]".repeat(200_000);
    let cases = [
        (b"{\"id\":1,".to_vec(), -32700, "not JSON"),
        (b"\xff\xfe\0".to_vec(), -32700, "not JSON"),
        ("[".repeat(200_000).into(), -32700, "not JSON"),
        (b"[1]".to_vec(), -32600, "object"),
        (br#"{"id":1}"#.to_vec(), -32600, "method"),
        (br#"{"id":{},"method":"hello"}"#.to_vec(), -32600, "id"),
        (br#"{"jsonrpc":"1.0","id":1,"method":"hello"}"#.to_vec(), -32600, "2.0"),
        (br#"{"id":1,"method":"hello","parms":{}}"#.to_vec(), -32600, "params"),
        (vec![b'x'; (16 << 20) + 1], -32600, "at most"),
        (br#"{"id":1,"method":"run_comand"}"#.to_vec(), -32601, "did you mean `run_command`"),
        (br#"{"id":1,"method":"run_command","params":["true"]}"#.to_vec(), -32602, "object"),
        (br#"{"id":1,"method":"run_command","params":{"command":"a","command":"b"}}"#.to_vec(), -32602, "duplicate"),
        (format!(r#"{{"id":1,"method":"cancel","params":{{"id":{nested}}}}}"#).into(), -32602, "recursion"),
    ];
    for (line, code, words) in cases {
        let error = &ask(&line)["error"];
        assert!(error["code"] == code && error["data"]["kind"].is_string(), "{words}: {error:#}");
        contains(text(&error["message"]), words);
    }
    assert_eq!(ask(br#"{"id":7,"method":"hello"}"#)["result"]["name"], "sandboxd");
}

fn bad_parameters_are_named_and_nothing_starts(mode: Mode) {
    let world = World::new(mode);
    let (missing, file) = (world.top.join("missing"), world.write("file", ""));
    let mut wire = world.connect();
    let commands = [
        (json!({ "timeout_sec": 1 }), InvalidParams, "`timeout_secs`"),
        (json!({ "timeout_secs": -1 }), InvalidParams, "timeout_secs"),
        (json!({ "timeout_secs": 1, "timeout_ms": 1 }), InvalidParams, "not both"),
        (json!({ "args": "a b" }), InvalidParams, "args"),
        (json!({ "args": ["a\0b"] }), InvalidParams, "NUL"),
        (json!({ "args": ["x".repeat(3 << 20)] }), LimitExceeded, "stdin"),
        (json!({ "env": { "A=B": "c" } }), InvalidParams, "A=B"),
        (json!({ "stdin": "not base64!", "encoding": "base64" }), InvalidParams, "stdin"),
        (json!({ "max_output_bytes": 1_u64 << 40 }), LimitExceeded, "max_output_bytes"),
        (json!({ "sandbox_id": "nowhere" }), NotFound, "nowhere"),
        (json!({ "sandbox": { "limits": { "memroy": "1G" } } }), InvalidParams, "`memory`"),
    ];
    for (mut params, kind, words) in commands {
        params["command"] = json!("true");
        wire.refuses("run_command", params, kind, words);
    }
    wire.refuses("run_command", json!({}), InvalidParams, "command");
    wire.refuses("kill_process", json!({ "pid": 1, "signal": "SIGNOPE" }), InvalidParams, "SIGNOPE");
    let specs = [
        (json!({ "profile": "stirct" }), NotFound, "did you mean `strict`"),
        (json!({ "profile": missing }), Io, utf8(&missing)),
        (json!({ "workspace": missing }), Io, utf8(&missing)),
        (json!({ "workspace": file }), Io, "not a directory"),
        (json!({ "workspace": "relative" }), InvalidParams, "absolute"),
        (json!({ "filesystem": { "read": [missing] } }), Io, utf8(&missing)),
        (json!({ "filesystem": { "hide": ["*.pem"] } }), InvalidParams, "pattern"),
        (json!({ "network": { "mode": "bridge" } }), InvalidParams, "bridge"),
        (json!({ "limits": { "memory": "lots" } }), InvalidParams, "lots"),
        (json!({ "limits": { "memory": 512 } }), InvalidParams, "bytes"),
        (json!({ "limits": { "cpus": 0 } }), InvalidParams, "cpus"),
        (json!({ "limits": { "pids": 0 } }), InvalidParams, "pids"),
        (json!({ "name": "../a" }), InvalidParams, "../a"),
        (json!({ "idle_timeout_secs": 0 }), InvalidParams, "idle_timeout_secs"),
    ];
    for (spec, kind, words) in specs {
        wire.refuses("create_sandbox", spec, kind, words);
    }
    assert!(wire.refusal("create_sandbox", json!({ "workspace": missing })).is_errno("ENOENT"));
    assert_eq!(wire.call("list_sandboxes", json!({}))["sandboxes"], json!([]));
    assert_eq!(wire.call("list_processes", json!({ "all": true }))["processes"], json!([]));

    // More time than a clock can count is as good as no limit.
    assert_eq!(wire.call("run_command", json!({ "command": "echo on", "timeout_secs": 1e18 }))["stdout"], "on\n");
}

#[test]
fn requests_in_flight_are_bounded() {
    let world = World::new(Mode::User);
    let mut wire = world.connect();
    let most = wire.call("hello", json!({}))["limits"]["requests_in_flight"].as_u64().unwrap();
    let pid = wire.start("echo ready; exec cat");
    for _ in 0..most {
        wire.0.send("wait_for_process", &json!({ "pid": pid, "timeout_ms": 600_000 })).unwrap();
    }
    wire.refuses("hello", json!({}), LimitExceeded, "in flight");
    assert_eq!(world.run(&[], "echo served").success(), "served");
}

#[test]
fn a_bad_profile_is_blamed_by_file_and_line() {
    let world = World::new(Mode::User);
    let cases = [
        ("# one\n[filesystem]\nwirte = []\n", ["bad.toml:3:", "`write`"]),
        ("\n[limits\n", ["bad.toml:2:", "]"]),
        ("[limits]\n\nmemory = 'lots'\n", ["bad.toml:3:", "lots"]),
        ("[limits]\npids = 1\n", ["bad.toml:2:", "pids"]),
        ("[filesystem]\nread = [\n  '/usr',\n  'missing',\n]\n", ["bad.toml:4:", "no such file"]),
        ("\nextends = 'defualt'\n", ["bad.toml:2:", "did you mean `default`"]),
        ("extends = './bad.toml'\n", ["bad.toml:1:", "circle"]),
        ("\u{feff}[env]\r\n\r\ninherit = 1\r\n", ["bad.toml:3:", "1"]),
    ];
    for (content, words) in cases {
        let path = world.write("bad.toml", content);
        failed(&world.run(&["--profile", utf8(&path)], "touch ran"), 125, &words);
        failed(&sbx(&world, &["profile", "check", utf8(&path)]), 125, &words);
    }
    world.on_host("test ! -e ran; mkfifo ../pipe");
    failed(&world.run(&["--profile", "../pipe"], "true"), 125, &["not a regular file"]);
}

#[test]
fn profiles_work_however_an_editor_saved_them() {
    let world = World::new(Mode::User);
    let windows = "\u{feff}# note\r\n[env]\r\nset = { WORD = \"é\" }\r\n";
    for content in [windows.into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>()] {
        let path = world.write("saved.toml", content);
        assert_eq!(world.run(&["--profile", utf8(&path)], "echo $WORD.").success(), "é.");
    }
}

#[test]
fn sizes_work_however_they_are_typed() {
    let Some(daemon) = Delegated::new(Mode::User, "") else { return };
    for (typed, bytes) in [("512m", 512 << 20), ("512MB", 512 << 20), ("1.5 GiB", 3 << 29), ("536870912", 512 << 20)] {
        let profile = daemon.world.write("sized.toml", format!("limits.memory = '{typed}'"));
        for flags in [["--memory", typed], ["--profile", utf8(&profile)]] {
            let ran = daemon.world.run(&[&flags[..], &["--json"]].concat(), "true").success();
            assert_eq!(serde_json::from_str::<Value>(&ran).unwrap()["enforced"]["memory"], bytes, "{flags:?}");
        }
    }
}

#[test]
fn a_daemon_that_cannot_start_says_why_and_harms_nothing() {
    let world = World::new(Mode::Rootless);
    world.write("workspace/notes", "kept");
    world.write("workspace/bad.toml", "\n[ceilings]\nsandbxes = 1\n");
    let cases = [
        (["--socket", "notes", "--state-dir", "state"], "not a socket"),
        (["--socket", "../daemon/api.sock", "--state-dir", "state"], "answers there already"),
        (["--socket", "s", "--state-dir", "../daemon/state"], "another daemon"),
        (["--socket", "s", "--socket-mode", "rw"], "octal"),
        (["--socket", "s", "--config", "bad.toml"], "bad.toml:3:"),
    ];
    for (args, words) in cases {
        failed(&finish(world.command("sandboxd").args(args).args(["--exit-when-idle", "1ms"])), 1, &[words]);
    }
    assert_eq!(world.run(&[], "cat notes").success(), "kept");
}

fn what_would_be_ignored_gets_a_warning(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({}));
    for timeout in ["timeout_secs", "timeout_ms"] {
        let ran = wire.call("run_command", json!({ "command": "true", "wait": false, timeout: 5 }));
        contains(text(&ran["warnings"][0]), "`kill_after_secs`");
    }
    for start in ["run -e X -- true", &format!("exec -e X {id} -- true"), "shell -e X --shell true"] {
        let said = world.on_host(&format!(r"X=$'\xff' sbx {start} 2>&1"));
        assert!(said.lines().count() == 1 && said.contains("`-e X`") && said.contains("UTF-8"), "{start}: {said}");
    }
}

/// Each grant that is opened costs a descriptor, and laying them out takes seconds.
#[test]
fn too_many_grants_are_refused_before_all_are_opened() {
    let world = World::new(Mode::User);
    world.on_host("mkdir -p ../many/{1..3000}");
    let mut read: Vec<_> = (1..=3000).map(|number| world.top.join(format!("many/{number}"))).collect();
    read.push(world.top.join("missing"));
    let spec = json!({ "filesystem": { "read": read } });
    world.connect().refuses("create_sandbox", spec, LimitExceeded, "grant a common parent");
}
