//! Seeded random changes, snapshots, restores and forks, held against a model of each sandbox and each snapshot.

use std::fs;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use sandboxd_tests::{Mode, Wire, World, in_every_mode};
use serde_json::{Value, json};

use crate::model::{Change, LIST, Tree, change};
use crate::support::{KEEP_BUSY, count_layers, record};

in_every_mode!(a_system_and_a_copy_follow_the_model, a_home_and_a_copy_follow_the_model);

/// The depth at which layers are merged.
const MOST_LAYERS: usize = 32;

/// The workspace, and one other place.
type Files = [Tree; 2];

#[derive(Debug, Clone)]
enum Step {
    Change(Vec<[Change; 2]>),
    Snapshot,
    KeepBusy,
    Stop,
    Restore(Index),
    Fork,
    CreateFrom(Index),
    RemoveSnapshot(Index),
    Destroy,
    Prune,
    RestartDaemon,
}

fn changes() -> impl Strategy<Value = Step> {
    vec([change(), change()], 1..4).prop_map(Step::Change)
}

fn steps() -> impl Strategy<Value = Vec<(Step, Index)>> {
    let step = prop_oneof![
        8 => changes(),
        4 => Just(Step::Snapshot),
        2 => Just(Step::KeepBusy),
        1 => Just(Step::Stop),
        3 => any::<Index>().prop_map(Step::Restore),
        2 => Just(Step::Fork),
        1 => any::<Index>().prop_map(Step::CreateFrom),
        1 => any::<Index>().prop_map(Step::RemoveSnapshot),
        1 => Just(Step::Destroy),
        1 => Just(Step::Prune),
    ];
    let some = || vec((step.clone(), any::<Index>()), 20);
    (some(), vec(changes(), MOST_LAYERS + 3), some(), some(), any::<Index>()).prop_map(|(a, deep, b, c, which)| {
        let deep = deep.into_iter().flat_map(|change| [change, Step::Snapshot]);
        let deep = [Step::Stop].into_iter().chain(deep).map(|step| (step, which));
        a.into_iter().chain(deep).chain(b).chain([(Step::RestartDaemon, which)]).chain(c).collect()
    })
}

fn a_system_and_a_copy_follow_the_model(mode: Mode) {
    run(mode, "/data");
}

fn a_home_and_a_copy_follow_the_model(mode: Mode) {
    run(mode, "~/data");
}

fn run(mode: Mode, place: &'static str) {
    let cases = std::env::var("SANDBOXD_TEST_SEEDS").map_or(1, |count| count.parse().unwrap());
    let rng_seed = RngSeed::Fixed(mode as u64 * 100 + place.len() as u64);
    let config = Config { cases, rng_seed, max_shrink_iters: 0, failure_persistence: None, ..Config::default() };
    let result = TestRunner::new(config).run(&steps(), |steps| {
        let mut run = Run::new(mode, place);
        steps.iter().for_each(|(step, which)| run.take(step, *which));
        run.finish();
        Ok(())
    });
    result.unwrap();
}

struct Run {
    wire: Wire,
    world: World,
    place: &'static str,
    sandboxes: Vec<(String, Files)>,
    snapshots: Vec<(String, Files)>,
    /// How many layers each snapshot had, of the copy and of any system.
    depths: Vec<Vec<usize>>,
}

impl Run {
    fn new(mode: Mode, place: &'static str) -> Self {
        let (world, (tree, make)) = (World::with_range(mode), Tree::first());
        world.on_host(make);
        let mut spec = json!({ "filesystem": { "copy_on_write": true } });
        if place == "/data" {
            world.import_small_image("small", &format!("mkdir data; cd data; {make}"), &[]);
            spec["system"] = json!({ "image": "small" });
        }
        let (mut wire, id) = world.sandbox(spec);
        wire.run(&format!("test -e {place} || {{ mkdir {place}; cd {place}; {make}; }}"));
        let sandboxes = vec![(id, [tree.clone(), tree])];
        let mut run = Self { wire, world, place, sandboxes, snapshots: Vec::new(), depths: Vec::new() };
        run.snapshot(0);
        run
    }

    fn take(&mut self, step: &Step, which: Index) {
        let which = which.index(self.sandboxes.len());
        let (id, files) = self.sandboxes[which].clone();
        match step {
            Step::Change(changes) => {
                let (files, mut lines) = (&mut self.sandboxes[which].1, [vec![], vec![format!("cd {}", self.place)]]);
                for pair in changes {
                    (0..2).for_each(|side| lines[side].push(files[side].change(&pair[side])));
                }
                self.check(&id, &self.sandboxes[which].1.clone(), &lines.concat().join("; "));
            }
            Step::Snapshot => self.snapshot(which),
            Step::KeepBusy => self.check(&id, &files, KEEP_BUSY),
            Step::Stop => _ = self.wire.call("stop_sandbox", json!({ "sandbox_id": id })),
            Step::Restore(snapshot) => {
                let (name, files) = snapshot.get(&self.snapshots).clone();
                self.wire.call("restore_sandbox", json!({ "sandbox_id": id, "snapshot_id": name }));
                self.check(&id, &files, "");
                self.sandboxes[which].1 = files;
            }
            Step::Fork => {
                let created = self.wire.call("fork_sandbox", json!({ "sandbox_id": id }));
                self.add(&created, files);
            }
            Step::CreateFrom(snapshot) => self.create_from(snapshot.index(self.snapshots.len())),
            Step::RemoveSnapshot(snapshot) if self.snapshots.len() > 1 => {
                let (name, _) = self.snapshots.remove(snapshot.index(self.snapshots.len()));
                self.wire.call("remove_snapshot", json!({ "snapshot_id": name }));
            }
            Step::Destroy if self.sandboxes.len() > 1 => self.destroy(which),
            Step::RemoveSnapshot(_) | Step::Destroy | Step::Prune => _ = self.wire.call("prune", json!({})),
            Step::RestartDaemon => {
                // A plain sandbox's home ends with the daemon, and its snapshots do not.
                while self.place != "/data" && !self.sandboxes.is_empty() {
                    self.snapshot(0);
                    self.destroy(0);
                }
                self.world.restart();
                self.wire = self.world.connect();
                self.create_from(self.snapshots.len() - 1);
            }
        }
    }

    fn snapshot(&mut self, which: usize) {
        let ((id, files), name) = (self.sandboxes[which].clone(), format!("s{}", self.depths.len()));
        self.wire.call("snapshot_sandbox", json!({ "sandbox_id": id, "name": name }));
        let stored: Value = fs::read_to_string(record(&self.world, &name)).unwrap().parse().unwrap();
        let depth = |part: &str| Some(stored["data"]["content"][part]["layers"].as_array()?.len());
        self.depths.push(["copy", "system"].into_iter().filter_map(depth).collect());
        self.snapshots.push((name, files));
    }

    fn create_from(&mut self, snapshot: usize) {
        let (name, files) = self.snapshots[snapshot].clone();
        let spec = json!({ "from_snapshot": name, "caller_env": { "HOME": self.world.home } });
        let created = self.wire.call("create_sandbox", spec);
        self.add(&created, files);
    }

    fn add(&mut self, created: &Value, files: Files) {
        let id = created["sandbox_id"].as_str().unwrap().to_owned();
        self.check(&id, &files, "");
        self.sandboxes.push((id, files));
    }

    fn destroy(&mut self, which: usize) {
        let (id, files) = self.sandboxes.remove(which);
        self.check(&id, &files, "");
        self.wire.call("destroy_sandbox", json!({ "sandbox_id": id, "discard": true }));
    }

    /// Runs `script`, after which the sandbox must have `files`.
    fn check(&mut self, id: &str, files: &Files, script: &str) {
        let command = format!("set -e; (:\n{script}\n); {LIST}; echo --; cd {}; {LIST}", self.place);
        let ran = self.wire.call("run_command", json!({ "sandbox_id": id, "command": command }));
        assert_eq!(ran["exit_code"], 0, "{script}: {ran}");
        let found = Vec::from_iter(ran["stdout"].as_str().unwrap().split("--").map(sorted));
        assert_eq!(found, files.each_ref().map(Tree::listing), "after {script}");
    }

    fn finish(mut self) {
        for part in 0..self.depths[0].len() {
            let depths = Vec::from_iter(self.depths.iter().map(|depths| depths[part]));
            assert!(depths.windows(2).any(|pair| pair == [MOST_LAYERS, 1]), "no layers were merged: {depths:?}");
        }
        for snapshot in (0..self.snapshots.len()).step_by(4) {
            self.create_from(snapshot);
            self.destroy(self.sandboxes.len() - 1);
        }
        (1..self.sandboxes.len()).for_each(|_| self.destroy(1));
        for (name, _) in &self.snapshots {
            self.wire.call("remove_snapshot", json!({ "snapshot_id": name }));
        }
        let (id, files) = self.sandboxes[0].clone();
        self.check(&id, &files, "");
        assert_eq!(sorted(&self.world.on_host(LIST)), Tree::first().0.listing());
        self.wire.call("apply_changes", json!({ "sandbox_id": id }));
        assert_eq!(sorted(&self.world.on_host(LIST)), files[0].listing());
        self.wire.call("destroy_sandbox", json!({ "sandbox_id": id }));
        self.wire.call("prune", json!({}));
        assert_eq!(count_layers(&self.world), 0);
    }
}

fn sorted(text: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(text.split_whitespace().map(str::to_owned));
    lines.sort();
    lines
}
