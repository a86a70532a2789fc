//! What a model can and cannot do with the tools, and what it is told.

use sandboxd_tests::{Mode, World, eventually, in_every_mode};
use serde_json::{Value, json};

use crate::session::{Session, text};

in_every_mode!(the_sandbox_lasts_as_long_as_the_server);

fn the_sandbox_lasts_as_long_as_the_server(mode: Mode) {
    let world = World::new(mode);
    let sandboxes = || world.connect().call("list_sandboxes", json!({}))["sandboxes"].as_array().unwrap().len();
    let mut session = Session::start(&world, &[]);
    session.call("write_file", json!({ "path": "/tmp/kept", "content": "here" }));
    assert_eq!(session.call("run_command", json!({ "command": "cat /tmp/kept" }))["stdout"], "here");
    session.call("run_command", json!({ "command": "sleep 600", "wait": false }));
    assert_eq!(sandboxes(), 1);
    session.end().success();
    assert_eq!(sandboxes(), 0);
    Session::start(&world, &[]).kill();
    eventually("a killed server's sandbox has ended", || sandboxes() == 0);
}

#[test]
fn the_daemon_lists_the_same_tools() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    let id = session.request("tools/list", json!({}));
    let listed = |format| world.connect().call("list_tools", json!({ "format": format }))["tools"].clone();
    assert_eq!(session.result(id)["tools"], listed("mcp"));
    assert_eq!(listed("anthropic")[0]["input_schema"]["required"], json!(["command"]));
    assert_eq!(listed("openai")[0]["function"]["name"], "run_command");
}

#[test]
fn a_model_cannot_choose_widen_or_approve() {
    let world = World::new(Mode::User);
    let (mut other, other_id) = world.sandbox(json!({}));
    let pid = other.call("run_command", json!({ "command": "sleep 600", "wait": false }))["pid"].clone();
    let terminal = other.call("open_shell", json!({}))["session_id"].clone();
    let mut session = Session::start(&world, &[]);
    for (key, value) in [
        ("sandbox", json!({ "filesystem": { "write": [world.home] } })),
        ("sandbox_id", json!(other_id)),
        ("approval_id", json!("0123456789ab")),
        ("run_on_host", json!(true)),
    ] {
        let refusal = session.error("run_command", json!({ "command": "touch ran", key: value }));
        assert!(refusal.starts_with(&format!("denied: `{key}`")), "{refusal}");
    }
    assert!(session.error("open_shell", json!({ "record": world.home.join("cast") })).starts_with("denied"));
    session.unknown("resolve_approval");
    session.unknown("create_sandbox");
    assert!(session.error("kill_process", json!({ "pid": pid })).starts_with("not_found"));
    assert!(session.error("shell_screen", json!({ "session_id": terminal })).starts_with("not_found"));
    assert_eq!(session.call("list_processes", json!({ "all": true }))["processes"], json!([]));
    assert_eq!(world.on_host("ls . ~ | grep -c -e ran -e cast || true"), "0");
}

#[test]
fn bad_arguments_are_results_that_name_the_cause() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    for (tool, arguments, cause) in [
        ("run_command", json!({}), "`command`"),
        ("run_command", json!({ "command": 5 }), "command: invalid type"),
        ("run_command", json!({ "command": "true", "timeout": 1 }), "timeout_secs"),
        ("run_command", json!({ "command": "true", "timeout_secs": -1 }), "negative"),
        ("run_command", json!({ "command": "true", "kill_after_secs": 1 }), "`wait: false`"),
        ("read_file", json!({ "path": "missing" }), "no such file"),
        ("read_file", json!({ "path": "missing", "max_bytes": "all" }), "max_bytes"),
        ("shell_wait", json!({ "session_id": "t1", "until": "input", "timeout_secs": "long" }), "timeout_secs"),
    ] {
        let error = session.error(tool, arguments);
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(session.call("run_command", json!({ "command": "exit 3", "args": null }))["exit_code"], 3);
}

#[test]
fn long_output_keeps_its_ends_and_says_how_to_read_the_rest() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    // The second is more than the daemon keeps.
    let gap = regex::Regex::new(r"(?s)^(.*)\n\[\.\.\. (\d+) bytes left out; read_process_output (.*) \.\.\.\]\n(.*)$")
        .unwrap();
    for lines in [20_000, 400_000] {
        let whole: String = (1..=lines).map(|line| format!("{line}\n")).collect();
        let ran = session.call("run_command", json!({ "command": format!("seq {lines}; echo oops >&2") }));
        assert!((7900..=8000).contains(&ran.to_string().len()));
        assert_eq!((&ran["stderr"], &ran["truncated"]), (&json!("oops\n"), &json!(true)));
        let (_, [head, count, call, tail]) = gap.captures(text(&ran["stdout"])).unwrap().extract();
        assert!(whole.starts_with(head) && whole.ends_with(tail));
        assert_eq!(head.len() + count.parse::<usize>().unwrap() + tail.len(), whole.len());
        let more = session.call("read_process_output", serde_json::from_str(call).unwrap());
        assert_eq!(more["data"], whole[head.len()..more["next_offset"].as_u64().unwrap() as usize]);
        assert!((4000..=8000).contains(&more.to_string().len()));
    }
    let terminal = session.call("open_shell", json!({}))["session_id"].clone();
    let executed = session.call("shell_exec", json!({ "session_id": terminal, "command": "seq 5000" }));
    let output = text(&executed["output"]);
    assert!(executed.to_string().len() <= 8000);
    assert!(output.starts_with("1\n") && output.contains("bytes left out") && output.ends_with("5000\n"), "{output}");
}

#[test]
fn the_fields_of_a_cut_result_say_so() {
    let world = World::new(Mode::User);
    world.write("workspace/page", "x".repeat(20_000));
    let mut session = Session::start(&world, &["--approval", "off"]);
    let server = "exec python3 -m http.server --bind 127.0.0.1 8123";
    session.call("run_command", json!({ "command": server, "wait": false }));
    let mut fetch = json!({ "url": "http://127.0.0.1:8123/page" });
    eventually("the server listens", || {
        let id = session.begin("fetch_url", fetch.clone());
        session.result(id)["isError"] == false
    });
    assert_eq!(session.call("fetch_url", fetch.clone())["truncated"], true);
    fetch["max_bytes"] = 30_000.into();
    assert_eq!(session.call("fetch_url", fetch)["truncated"], false);

    let terminal = session.call("open_shell", json!({}))["session_id"].clone();
    let gap = regex::Regex::new(r"(?s)^(.*)\n\[\.\.\. (\d+) bytes left out; .* \.\.\.\]\n(.*)$").unwrap();
    // The second is more than the daemon keeps.
    for lines in [5000, 200_000] {
        let whole = (1..=lines).map(|line| format!("{line}\n").len()).sum::<usize>();
        let ran = session.call("shell_exec", json!({ "session_id": terminal, "command": format!("seq {lines}") }));
        let (_, [head, count, tail]) = gap.captures(text(&ran["output"])).unwrap().extract();
        let left_out = whole - head.len() - tail.len();
        assert_eq!((count.parse().ok(), &ran["dropped_bytes"]), (Some(left_out), &json!(left_out)));
    }
}

#[test]
fn files_and_directories_come_in_pages_that_lose_nothing() {
    let world = World::new(Mode::User);
    let whole = "\"é€\"\t\u{1}\n".repeat(2000);
    world.write("workspace/file", &whole);
    world.on_host("mkdir many; cd many; touch $(seq 100)");
    let mut session = Session::start(&world, &["--result-bytes", "3000"]);
    let mut pages = |tool, path, (key, from): (&str, &str)| {
        let mut pages: Vec<Value> = Vec::new();
        while pages.last().is_none_or(|page| page["truncated"] == true) {
            pages.push(session.call(tool, json!({ "path": path, key: pages.last().map(|page| &page[from]) })));
        }
        assert!(pages.iter().all(|page| page.to_string().len() <= 3000));
        pages
    };
    let content = pages("read_file", "file", ("offset", "next_offset"));
    assert_eq!(content.iter().map(|page| text(&page["content"])).collect::<String>(), whole);
    let listings = pages("list_dir", "many", ("cursor", "next"));
    assert_eq!(listings.iter().map(|page| page["entries"].as_array().unwrap().len()).sum::<usize>(), 100);
    assert_eq!(session.call("read_file", json!({ "path": "file", "max_bytes": 60_000 }))["content"], whole);
}

#[test]
fn a_denial_says_what_was_refused() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &["--profile", "read-only"]);
    let ran = session.call("run_command", json!({ "command": "touch \"$PWD/new\"" }));
    assert_eq!(ran["denials"][0]["target"], json!(world.workspace.join("new")));
    assert!(text(&ran["note"]).contains("not an outage"));
    let refusal = session.error("fetch_url", json!({ "url": "http://docs.test/" }));
    assert!(refusal.contains("docs.test") && refusal.contains("not an outage"), "{refusal}");
}

#[test]
fn a_long_call_returns_how_things_stand() {
    let world = World::new(Mode::User);
    world.on_host("mkfifo gate");
    let mut session = Session::start(&world, &["--max-wait", "1s"]);
    let ran = session.call("run_command", json!({ "command": "cat gate", "timeout_secs": 600 }));
    assert_eq!(ran["status"], "running");
    assert!(text(&ran["note"]).contains("wait_for_process"));
    let wait = json!({ "pid": ran["pid"], "timeout_ms": 600_000 });
    assert!(text(&session.call("wait_for_process", wait.clone())["note"]).contains("wait again"));
    world.on_host("echo through >gate");
    eventually("the command has ended", || session.call("wait_for_process", wait.clone())["exit_code"] == 0);
    assert_eq!(session.call("read_process_output", json!({ "pid": ran["pid"] }))["data"], "through\n");

    let terminal = session.call("open_shell", json!({ "shell": "cat" }))["session_id"].clone();
    let steps = json!([{ "type": "expect", "pattern": "never", "timeout_secs": 600 }]);
    assert!(session.error("shell_batch", json!({ "session_id": terminal, "steps": steps })).contains("shell_screen"));
    let expect = json!({ "session_id": terminal, "pattern": "never", "timeout_secs": 600 });
    assert_eq!(session.call("shell_expect", expect)["reason"], "timeout");
}

#[test]
fn a_timeout_still_kills() {
    let world = World::new(Mode::User);
    let ran = Session::start(&world, &[]).call("run_command", json!({ "command": "sleep 600", "timeout_secs": 0.1 }));
    assert_eq!((&ran["timed_out"], &ran["status"]), (&json!(true), &json!("signaled")));
}

#[test]
fn cancellation_kills_the_command() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    let terminal = session.call("open_shell", json!({}))["session_id"].clone();
    let command = "sh -c 'trap \"\" INT; echo $$ >pid; exec sleep 600'";
    for (tool, terminal) in [("run_command", None), ("shell_exec", Some(&terminal))] {
        let mut arguments = json!({ "command": command, "timeout_secs": 600 });
        if let Some(terminal) = terminal {
            arguments["session_id"] = terminal.clone();
        }
        let id = session.begin(tool, arguments);
        let mut is_alive = || {
            session.call("run_command", json!({ "command": "test -s pid && test -d /proc/$(cat pid)" }))["exit_code"]
                == 0
        };
        eventually("the command runs, and other calls are answered meanwhile", &mut is_alive);
        session.cancel(id);
        let gone = json!({ "command": "test ! -d /proc/$(cat pid) && rm pid" });
        eventually("the command is gone", || session.call("run_command", gone.clone())["exit_code"] == 0);
    }
    eventually("the shell takes commands again", || {
        let id = session.begin("shell_exec", json!({ "session_id": terminal, "command": "echo alive" }));
        session.result(id)["structuredContent"]["output"] == "alive\n"
    });
}

#[test]
fn commands_start_in_the_named_directory() {
    let world = World::new(Mode::User);
    world.write("workspace/src/file", "");
    let mut session = Session::start(&world, &["-w", "src"]);
    assert_eq!(session.call("run_command", json!({ "command": "ls" }))["stdout"], "file\n");
    assert_eq!(session.call("run_command", json!({ "command": "ls", "cwd": "." }))["stdout"], "src\n");
}

#[test]
fn changes_to_a_copy_outlive_the_server() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &["--cow"]);
    session.call("write_file", json!({ "path": "new", "content": "text" }));
    let ended = session.end();
    let id = ended.stderr.split("`sbx apply ").nth(1).and_then(|rest| rest.split('`').next()).expect(&ended.stderr);
    assert_eq!(world.on_host("ls"), "");
    assert_eq!(world.on_host(&format!("sbx apply {id} >&2; cat new")), "text");
}

#[test]
fn a_lost_daemon_is_an_error_result() {
    let mut world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    world.daemon.stop();
    assert!(session.error("run_command", json!({ "command": "true" })).contains("was lost"));
}
