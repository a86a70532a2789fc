//! What a snapshot and a restore do to the processes in a sandbox.

use sandboxd_tests::{Mode, Wire, World, in_every_mode};
use serde_json::json;

use crate::support::{exec, sbx, try_sbx};

in_every_mode!(shells_and_jobs_go_on_and_a_restore_ends_them, a_snapshot_is_of_one_moment);

fn shells_and_jobs_go_on_and_a_restore_ends_them(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({ "filesystem": { "copy_on_write": true } }));
    let session = wire.call("open_shell", json!({}))["session_id"].clone();
    let in_shell = |command: &str| json!({ "session_id": session, "command": command });
    wire.call(
        "shell_exec",
        in_shell("mark=kept; exec 7>log; sleep 1000 & paused=$!; kill -STOP $paused; mkfifo /tmp/go"),
    );
    let job = "sh -c 'echo ready-$((1+1)); cat /tmp/go'; echo \"ended $?\"\n";
    wire.call("shell_write", json!({ "session_id": session, "input": job }));
    wire.call("shell_expect", json!({ "session_id": session, "pattern": "ready-2" }));

    for name in ["a", "b", "c"] {
        sbx(&world, &format!("snapshot {id} {name}"));
    }
    wire.run("echo >/tmp/go");
    // A shell that saw its job stop would have gone on, with 147.
    let ended = wire.call("shell_expect", json!({ "session_id": session, "pattern": "ended \\d+" }));
    assert!(ended.to_string().contains("ended 0"), "{ended}");
    let state = wire.call("shell_exec", in_shell("echo later >&7; echo $mark $(ps -o state= $paused) $(cat log)"));
    assert_eq!(state["output"].as_str().unwrap().trim(), "kept T later");
    assert_eq!(sbx(&world, "run --from c -- wc -c log"), "0 log");

    let restored = try_sbx(&world, &format!("restore {id} a"));
    assert_eq!(restored.stderr, "sbx: ended 2 processes\n");
    wire.refusal("shell_exec", in_shell("true"));
    assert_eq!(exec(&world, &id, "pgrep -c sleep || true; cat log"), "0");
}

fn a_snapshot_is_of_one_moment(mode: Mode) {
    let world = World::new(mode);
    sbx(&world, "create --name box --cow");
    // The private directories are copied before the workspace, and the count is always written to them first.
    let count = "i=0; while :; do i=$((i+1)); echo $i >>/tmp/count; echo $i >>count; done >/dev/null 2>&1 &
        until test -s count; do :; done";
    exec(&world, "box", count);
    let mut last = 0;
    for _ in 0..3 {
        let id = sbx(&world, "fork box");
        let counts = exec(&world, &id, "wc -l </tmp/count; wc -l <count");
        let counts = Vec::from_iter(counts.split(' ').map(|count| count.parse::<u64>().unwrap()));
        assert!((counts[1]..=counts[1] + 1).contains(&counts[0]) && counts[1] > last, "{counts:?} after {last}");
        last = counts[1];
        exec(&world, "box", &format!("until test $(wc -l <count) -gt {last}; do :; done"));
    }
}

#[test]
fn an_idle_sandbox_stays_running_with_its_ports() {
    let world = World::new(Mode::User);
    let (mut wire, id) = world.sandbox(json!({ "filesystem": { "copy_on_write": true } }));
    wire.call("publish_port", json!({ "host_port": 0, "port": 80 }));
    wire.run("touch a /tmp/b");
    let describe = |wire: &mut Wire| {
        let listed = &wire.call("list_sandboxes", json!({}))["sandboxes"][0];
        [&listed["state"], &listed["ports"], &listed["enforced"]].map(Clone::clone)
    };
    let before = describe(&mut wire);
    wire.call("snapshot_sandbox", json!({ "sandbox_id": id }));
    assert_eq!(describe(&mut wire), before);
    assert_eq!((wire.run("ls a /tmp/b")["exit_code"].as_i64(), describe(&mut wire)), (Some(0), before));
    let fork = wire.call("fork_sandbox", json!({ "sandbox_id": id }));
    assert!(fork["ports"].is_null() && fork["warnings"].to_string().contains("no published ports"), "{fork}");
}
