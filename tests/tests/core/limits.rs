//! Limits on memory, CPU, processes and the private directories, and the figures that report their use.

use std::fs;

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, World, eventually, in_every_mode};
use serde_json::json;

use crate::cgroups::Delegated;
use crate::host;
use crate::support::{Calls, NEVER_READY, contains, failed, has, probing, sbx, text};

in_every_mode!(
    a_command_over_the_memory_limit_is_killed_and_the_sandbox_lives,
    the_process_limit_holds_and_is_reported,
    the_cpu_limit_throttles,
    cgroups_are_beneath_the_daemons_own_whose_limits_hold,
    every_tmpfs_has_a_size,
    process_stats_are_real,
    a_stalled_reaper_hides_no_figures,
    many_small_commands_do_not_get_init_killed,
    a_limit_above_the_sandbox_is_not_blamed_on_its_flags,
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
    let Some(daemon) = Delegated::new(mode, NEVER_READY) else { return };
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
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap();
        let is_init =
            |member: &&str| host::status(member.parse().unwrap(), "PPid") == Some(daemon.world.daemon.id().to_string());
        assert_eq!(members.lines().filter(is_init).count(), 1, "{members}");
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

fn a_stalled_reaper_hides_no_figures(mode: Mode) {
    let world = World::new(mode);
    let mut wire = probing(&world, json!({}));
    let pid = wire.start("exec probe hold 32");
    // Init wakes a reaper that a signal has stopped, but not one that its tracer has.
    let reaper = nix::unistd::Pid::from_raw(host::parent(host::named(&world, "probe")[0]) as i32);
    nix::sys::ptrace::attach(reaper).and_then(|()| nix::sys::wait::waitpid(reaper, None)).unwrap();
    let stats = wire.call("process_stats", json!({ "pid": pid }));
    let listed = wire.call("list_processes", json!({}))["processes"][0].take();
    nix::sys::ptrace::detach(reaper, None).unwrap();
    assert!(stats["memory_bytes"].as_u64() >= Some(32 << 20), "{stats:#}");
    assert!(listed["mem_bytes"].as_u64() >= Some(32 << 20), "{listed:#}");
}

fn many_small_commands_do_not_get_init_killed(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let (mut wire, _) = daemon.world.sandbox(json!({ "limits": { "memory": "24M" } }));
    wire.output("echo kept >/tmp/file");
    let sleep = json!({ "command": "sleep", "args": ["600"], "wait": false });
    let mut started = Vec::new();
    for _ in 0..200 {
        match wire.try_call("run_command", sleep.clone()) {
            Ok(mut ran) => started.push(ran["pid"].take()),
            Err(error) => assert!(error.to_string().contains("--memory"), "{error}"),
        }
    }
    let mut denials = Vec::new();
    for pid in started {
        let _ = wire.try_call("kill_process", json!({ "pid": pid, "signal": "KILL" }));
        denials.push(wire.wait(&pid)["denials"][0]["kind"].clone());
    }
    assert!(denials.contains(&json!("memory")));
    assert_eq!(wire.output("cat /tmp/file"), "kept");
}

fn a_limit_above_the_sandbox_is_not_blamed_on_its_flags(mode: Mode) {
    let Some(daemon) = Delegated::new(mode, "") else { return };
    let set = |names: &[&str], value: &str| {
        let files = daemon.cgroups.iter().flat_map(|cgroup| names.iter().map(|name| cgroup.path().join(name)));
        files.filter(|file| file.exists()).for_each(|file| fs::write(file, value).unwrap());
    };
    let mut wire = probing(&daemon.world, json!({ "limits": { "memory": "1G", "pids": 100 } }));
    set(&["memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.max"], "160M");
    set(&["memory.swap.max"], "0");
    set(&["pids.max"], "40");
    for (line, kind, flag) in [("exec probe hold 320", "memory", "--memory"), ("probe threads 60", "pids", "--pids")] {
        let denial = wire.run(line)["denials"][0].clone();
        // Some kernels count a refused fork only in the cgroup whose limit it was.
        if kind == "memory" || !denial.is_null() {
            has(&denial, json!({ "kind": kind, "target": "a limit above the sandbox" }));
            assert!(!text(&denial["hint"]).contains(flag), "{denial:#}");
        }
    }
}

/// Rootless, since no limit on processes holds for root.
#[test]
fn only_a_launch_at_the_ceiling_of_sandboxes_is_tried_again() {
    let Some(daemon) = Delegated::new(Mode::Rootless, NEVER_READY) else { return };
    let (world, mut wire) = (&daemon.world, daemon.world.connect());
    // A cgroup's name ends in the number of its launch.
    let launches = || {
        let (mut wire, sandbox_id) = world.sandbox(json!({}));
        wire.start("echo ready; exec cat");
        eventually("the command runs", || host::named(world, "cat").len() == 1);
        let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", host::named(world, "cat")[0])).unwrap();
        wire.call("destroy_sandbox", json!({ "sandbox_id": sandbox_id }));
        eventually("no launcher is left", || host::descendants(world).len() == 1);
        cgroups.lines().find_map(|line| line.rsplit_once("/sbx-")?.1.rsplit('-').next()?.parse::<u32>().ok()).unwrap()
    };
    let before = launches();
    let limit = |count: &str| world.on_host(&format!("prlimit --pid {} --nproc={count}:", world.daemon.id()));
    let usual = world.on_host("ulimit -u");
    limit("0");
    for _ in 0..10 {
        wire.refuses("create_sandbox", json!({}), ErrorKind::LimitExceeded, "out of processes");
    }
    limit(&usual);
    // Each may also have had a launcher ordered ahead.
    let count = launches() - before;
    assert!(count <= 2 * 11, "{count}");
}
