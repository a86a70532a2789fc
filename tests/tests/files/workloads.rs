//! Ordinary work in a copy-on-write workspace: it runs, leaves the host alone, and can be applied.
//!
//! Each mode takes a third of the cases of the core tests. `SBX_WORKLOADS` names a file of others, with one JSON
//! object a line, and every mode takes all of those.

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::Value;

use crate::support::*;

in_every_mode!(ordinary_work_runs_in_a_copy);

fn workloads(mode: Mode) -> Vec<Value> {
    if let Some(path) = std::env::var_os("SBX_WORKLOADS") {
        return std::fs::read_to_string(path)
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
    }
    let all: Value = toml::from_str(include_str!("../core/workloads.toml")).unwrap();
    all["workload"].as_array().unwrap().iter().skip(mode as usize).step_by(3).cloned().collect()
}

fn ordinary_work_runs_in_a_copy(mode: Mode) {
    let (world, workloads) = (World::new(mode), workloads(mode));
    assert!(!workloads.is_empty());
    let failure = |workload: &Value| {
        world.on_host("find . -mindepth 1 -delete");
        let script = format!("set -e\n{}", workload["script"].as_str().unwrap());
        let ran = world.run(&["--cow", "--timeout", "2m"], &script);
        assert!(snapshot(&world.workspace).is_empty(), "{} changed the host", workload["name"]);
        if let Some((_, id)) = ran.stderr.split_once("sbx apply ") {
            finish(&mut world.sbx(&["apply", "--force", id.lines().next().unwrap()])).success();
            assert!(!snapshot(&world.workspace).is_empty(), "nothing of {} was applied", workload["name"]);
        }
        let passed = ran.code == Some(0) && ran.stdout.trim() == workload["expect"].as_str().unwrap().trim();
        (!passed).then(|| format!("{}: {ran:#?}", workload["name"]))
    };
    let failures: Vec<String> = workloads.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{} of {} failed:\n{}", failures.len(), workloads.len(), failures.join("\n"));
}
