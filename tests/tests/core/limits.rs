//! Limits on memory, CPU, processes and the private directories, and the figures that report their use.

use std::fs;

use sandboxd_tests::{Mode, World, eventually, in_every_mode};
use serde_json::json;

use crate::cgroups::Delegated;
use crate::host;
use crate::support::{Calls, contains, failed, has, probing, sbx, text};

in_every_mode!(
    a_command_over_the_memory_limit_is_killed_and_the_sandbox_lives,
    the_process_limit_holds_and_is_reported,
    the_cpu_limit_throttles,
    cgroups_are_beneath_the_daemons_own_whose_limits_hold,
    every_tmpfs_has_a_size,
    process_stats_are_real,
);

fn a_command_over_the_memory_limit_is_killed_and_the_sandbox_lives(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let mut wire = probing(&daemon.world, json!({ "limits": { "memory": "48M" } }));
    let bystander = wire.start("echo ready; exec cat");
    let ran = wire.run("exec probe hold 96");
    has(&ran, json!({ "exit_code": 137, "signal": 9, "timed_out": false }));
    has(&ran["denials"][0], json!({ "kind": "memory", "target": "48M" }));
    has(&wire.run("probe hold 8"), json!({ "exit_code": 0, "denials": [] }));
    assert_eq!(wire.call("process_stats", json!({ "pid": bystander }))["status"], "running");

    let run = |limit| daemon.world.run(&["--ro", "../bin", "--memory", limit], "exec probe hold 64");
    failed(&run("32M"), 137, &["memory limit of 32M", "--memory"]);
    run("128M").success();
}

fn the_process_limit_holds_and_is_reported(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let mut wire = probing(&daemon.world, json!({ "limits": { "pids": 16 } }));
    let ran = wire.run("probe threads 32");
    assert_eq!(ran["stdout"], "EAGAIN\n");
    has(&ran["denials"][0], json!({ "kind": "pids", "target": "16" }));
    has(&wire.run("probe threads 8"), json!({ "stdout": "ok\n", "denials": [] }));

    // A command that has taken every process can still be ended.
    let line = "for i in $(seq 32); do setsid sleep 600 & done; wait";
    has(&wire.call("run_command", json!({ "command": line, "timeout_secs": 1 })), json!({ "timed_out": true }));
    wire.probe(&[("threads 8", "ok")]);
    contains(daemon.world.run(&["--ro", "../bin", "--pids", "8"], "probe threads 32").stderr, "--pids");
}

fn the_cpu_limit_throttles(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let throttled = |limits| {
        let line = "probe spin 100 >/dev/null; find /sys/fs/cgroup -name cpu.stat | xargs grep -h ^nr_throttled";
        probing(&daemon.world, json!({ "limits": limits })).output(line) != "nr_throttled 0"
    };
    assert!(throttled(json!({ "cpus": 0.1 })));
    assert!(!throttled(json!({})));
}

fn cgroups_are_beneath_the_daemons_own_whose_limits_hold(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let own_limit = daemon.cgroups.iter().map(|cgroup| cgroup.path().join("pids.max")).find(|path| path.exists());
    let own_limit = own_limit.unwrap();
    fs::write(&own_limit, "40").unwrap();
    let mut wires = [(); 2].map(|()| probing(&daemon.world, json!({ "limits": { "pids": 100 } })));
    let mut cgroups = Vec::new();
    eventually("each sandbox has one cgroup", || {
        cgroups = daemon.sandbox_cgroups();
        cgroups.len() == 2 * daemon.cgroups.len()
    });
    for cgroup in cgroups {
        let member = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap().trim().parse().unwrap();
        assert_eq!(host::status(member, "Name").unwrap(), host::INIT);
    }
    wires[0].probe(&[("threads 60", "EAGAIN"), ("threads 4", "ok")]);
    assert_eq!(fs::read_to_string(&own_limit).unwrap(), "40\n");

    // A sandbox reads its limits and cannot raise them.
    let file = wires[0].output("find /sys/fs/cgroup -name pids.max");
    assert_eq!(wires[0].output(&format!("cat {file}; probe write {file}")), "100\nEROFS");
    fs::write(&own_limit, "max").unwrap();
    wires[0].probe(&[("threads 60", "ok")]);
    assert!(!sbx(&daemon.world, &["doctor"]).success().contains("warning"));
}

fn every_tmpfs_has_a_size(mode: Mode) {
    let world = World::new(mode);
    let mut wire = world.connect();
    let created = wire.call("create_sandbox", json!({ "limits": { "tmp": "2M" } }));
    assert_eq!(created["enforced"]["tmp"], 2 << 20);
    wire.call("use_sandbox", json!({ "sandbox_id": created["sandbox_id"] }));
    for dir in ["/tmp", "/var/tmp", "/dev/shm", "/run", "~", "/workspace"] {
        let ran = wire.run(&format!("head -c 3M /dev/zero >{dir}/file"));
        contains(text(&ran["stderr"]), "No space left");
        wire.output(&format!("head -c 1M /dev/zero >{dir}/file && rm {dir}/file"));
    }
    contains(text(&wire.run("cd /tmp; seq 2000 | xargs touch")["stderr"]), "No space left");
    assert_eq!(wire.output("awk '$3 == \"tmpfs\" && $4 ~ /^rw/ && $4 !~ /size=/' /proc/mounts"), "");
}

fn process_stats_are_real(mode: Mode) {
    let world = World::new(mode);
    let mut wire = probing(&world, json!({}));
    let busy = wire.start("probe spin 200 >/dev/null; probe hold 32; true");
    // It starts no program once it is ready: in the middle of an exec, a process has no memory.
    let idle = wire.start("echo ready; read -r line");
    let mut figures = |pid| {
        let stats = wire.call("process_stats", json!({ "pid": pid }));
        (stats["cpu_usage_ns"].as_u64().unwrap(), stats["memory_bytes"].as_u64().unwrap())
    };
    let ((cpu, memory), (idle_cpu, idle_memory)) = (figures(&busy), figures(&idle));
    // The kernel counts in ticks of 10 ms, and rounds down.
    assert!(cpu >= 150_000_000 && idle_cpu < cpu, "{cpu} {idle_cpu}");
    assert!((32 << 20..64 << 20).contains(&memory) && (1..16 << 20).contains(&idle_memory), "{memory} {idle_memory}");
    let listed = &wire.call("list_processes", json!({}))["processes"][0];
    assert!(listed["cpu_pct"].as_f64() > Some(0.0) && listed["mem_bytes"].as_u64() >= Some(32 << 20), "{listed:#}");

    wire.call("write_process_input", json!({ "pid": busy, "eof": true }));
    wire.wait(&busy);
    let ended = wire.call("process_stats", json!({ "pid": busy }));
    assert!(
        ended["cpu_usage_ns"].as_u64() >= Some(cpu) && ended["memory_bytes"].as_u64() >= Some(31 << 20),
        "{ended:#}"
    );
}
