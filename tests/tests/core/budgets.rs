//! What the daemon keeps for a sandbox, its output and its screens, comes out of that sandbox's budget.

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, PATIENCE, eventually, in_every_mode};
use serde_json::json;

use crate::cgroups::Delegated;
use crate::host;
use crate::support::{Calls, contains, has, text};

in_every_mode!(screens_share_a_budget);

#[test]
fn kept_output_is_bounded_by_the_sandboxs_memory() {
    let Some(daemon) = Delegated::new(Mode::User, "") else { return };
    let world = &daemon.world;
    let (mut wire, _) = world.sandbox(json!({ "limits": { "memory": "64M" } }));
    let line = "echo first; head -c 70M /dev/zero; echo last; touch done-$$; exec cat";
    let flood = json!({ "command": line, "max_output_bytes": 64 << 20, "wait": false, "open_stdin": true });
    let pids = [(); 8].map(|()| wire.call("run_command", flood.clone())["pid"].take());
    eventually("all have printed", || world.workspace.read_dir().unwrap().count() == pids.len());

    // Another sandbox has a budget of its own, and this one's next command still keeps something.
    let whole = json!({ "command": "head -c 3M /dev/zero | tr '\\0' x", "max_output_bytes": 4 << 20 });
    has(&world.sandbox(json!({})).0.call("run_command", whole.clone()), json!({ "truncated": false }));
    assert_eq!(wire.output("seq 10000 | tail -n +1").lines().count(), 10000);
    for pid in &pids {
        let mut read =
            |offset: u64| wire.call("read_process_output", json!({ "pid": pid, "offset": offset, "max_bytes": 6 }));
        assert_eq!([text(&read(0)["data"]), text(&read((70 << 20) + 6)["data"])], ["first\n", "last\n"]);
        wire.call("write_process_input", json!({ "pid": pid, "eof": true }));
        contains(text(&wire.wait(pid)["warnings"][0]), "share 16M");
    }
    has(&wire.call("run_command", whole), json!({ "truncated": false }));

    // As JSON this is six times its size.
    let nuls =
        json!({ "command": "head -c 8M /dev/zero", "max_output_bytes": 64 << 20, "timeout_secs": PATIENCE.as_secs() });
    assert_eq!(text(&wire.call("run_command", nuls)["stdout"]).len(), 8 << 20);
    let peak = host::peak_mib(host::named(world, host::WORKER)[0]);
    assert!(peak < 64, "{peak} MiB");
}

fn screens_share_a_budget(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let (mut wire, _) = daemon.world.sandbox(json!({ "limits": { "memory": "64M" } }));
    let largest = json!({ "shell": "cat", "rows": 500, "cols": 1000 });
    let first = json!({ "session_id": wire.call("open_shell", largest.clone())["session_id"] });
    assert_eq!(wire.call("shell_screen", first.clone())["lines"].as_array().unwrap().len(), 500);
    wire.refuses("open_shell", largest, ErrorKind::LimitExceeded, "--memory");

    let second = wire.call("open_shell", json!({ "shell": "cat" }))["session_id"].take();
    let resize = json!({ "session_id": second, "rows": 500, "cols": 1000 });
    wire.refuses("shell_resize", resize.clone(), ErrorKind::LimitExceeded, "32M");
    has(&wire.call("list_shells", json!({}))["shells"][1], json!({ "rows": 24, "cols": 80 }));
    wire.call("shell_close", first);
    wire.call("shell_resize", resize);
}
