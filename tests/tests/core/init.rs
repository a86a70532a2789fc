//! A command can neither reach init nor get away from its reaper.

use libc::{PTRACE_SEIZE, RLIMIT_CORE, RLIMIT_NOFILE, SYS_prlimit64, SYS_ptrace};
use sandboxd_tests::{Mode, World, eventually, in_every_mode};
use serde_json::json;

use crate::host;
use crate::support::{Calls, has, probing};

in_every_mode!(
    init_and_reapers_cannot_be_traced_or_read,
    file_methods_reach_no_descriptor_through_a_planted_link,
    init_outlives_every_signal,
    inits_limits_cannot_be_changed,
    the_oom_killer_prefers_commands,
    a_command_that_stops_its_reaper_still_times_out,
    a_command_that_kills_its_reaper_is_ended,
);

fn init_and_reapers_cannot_be_traced_or_read(mode: Mode) {
    let world = World::new(mode);
    let mut wire = probing(&world, json!({}));
    for process in ["1", "$PPID"] {
        wire.probe(&[
            (&format!("call {SYS_ptrace} {PTRACE_SEIZE} {process}"), "EPERM"),
            (&format!("open /proc/{process}/mem"), "EACCES"),
            (&format!("open /proc/{process}/environ"), "EACCES"),
            (&format!("open /proc/{process}/fd/3"), "EACCES"),
            (&format!("open /proc/{process}/exe"), "EACCES"),
        ]);
    }
    wire.probe(&[("trace-child", "ok"), ("open /proc/self/mem", "ok"), ("open /proc/self/fd/0", "ok")]);
    let command_line = wire.output("tr -d '\\0' </proc/1/cmdline");
    assert_eq!(command_line, "sbx-init");
}

fn file_methods_reach_no_descriptor_through_a_planted_link(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    wire.output("echo plain >file; ln -s file link; ln -s /proc/1/fd init; ln -s /proc/self/fd own");
    for path in (3..10).flat_map(|number| [format!("init/{number}"), format!("own/{number}")]) {
        wire.refusal("read_file", json!({ "path": path }));
        wire.refusal("write_file", json!({ "path": path, "content": "0", "append": true }));
    }
    assert_eq!(wire.call("read_file", json!({ "path": "link" }))["content"], "plain\n");
}

fn init_outlives_every_signal(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    wire.output("echo kept >/tmp/file; for signal in $(seq 64); do kill -n $signal 1; done");
    assert_eq!(wire.output("cat /tmp/file"), "kept");
    assert_eq!(wire.run("kill -n 15 $$")["signal"], 15);
}

fn inits_limits_cannot_be_changed(mode: Mode) {
    let world = World::new(mode);
    probing(&world, json!({})).probe(&[
        (&format!("call {SYS_prlimit64} 1 {RLIMIT_NOFILE} zeros"), "EPERM"),
        (&format!("call {SYS_prlimit64} 0x100000001 {RLIMIT_NOFILE} zeros"), "EPERM"),
        (&format!("call {SYS_prlimit64} 0 {RLIMIT_CORE} zeros"), "ok"),
    ]);
}

fn the_oom_killer_prefers_commands(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    assert_eq!(wire.run("echo 1000 >/proc/1/oom_score_adj")["exit_code"], 1);
    wire.output("echo 1000 >/proc/self/oom_score_adj");
    let mut score = |process| wire.output(&format!("cat /proc/{process}/oom_score_adj")).parse::<i32>().unwrap();
    // Init takes the higher score while it forks a reaper.
    eventually("a command scores higher", || score("self") > score("1"));
}

fn a_command_that_stops_its_reaper_still_times_out(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let line = "setsid sleep 600 & while kill -STOP $PPID; do sleep 0.01; done; sleep 600";
    has(&wire.call("run_command", json!({ "command": line, "timeout_secs": 1 })), json!({ "timed_out": true }));
    assert_eq!(host::named(&world, "sleep"), [0; 0]);
    assert_eq!(wire.output("echo next"), "next");
}

fn a_command_that_kills_its_reaper_is_ended(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let bystander = wire.start("echo ready; exec cat");
    let ran = wire.run("setsid sleep 600 & kill -KILL $PPID; sleep 600");
    has(&ran, json!({ "status": "signaled", "exit_code": 137 }));
    assert_eq!(host::named(&world, "sleep"), [0; 0]);
    assert_eq!(wire.call("process_stats", json!({ "pid": bystander }))["status"], "running");
    assert_eq!(wire.output("echo next"), "next");
}
