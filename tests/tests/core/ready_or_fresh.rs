//! After each of a seeded sequence of changes on the host, the very next start is the same with and without ready
//! sandboxes. `ready_or_fresh.toml` has the changes, and the script that looks around.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::mount::UnmountFlags;
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde::Deserialize;

use crate::ready::{Ready, Started, own_mounts, start};
use crate::support::{configure, utf8};

in_every_mode!(a_start_is_the_same_with_and_without_ready_sandboxes);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scripts {
    functions: String,
    set_up: String,
    observe: String,
    changes: Vec<Vec<String>>,
    changes_by_root: Vec<Vec<String>>,
    harmless: Vec<String>,
}

#[derive(Clone, Copy)]
enum By {
    Caller,
    Root,
}

/// Two daemons. The home and the workspace are in the first one's world.
struct Pair {
    ready: World,
    fresh: World,
}

fn a_start_is_the_same_with_and_without_ready_sandboxes(mode: Mode) {
    let scripts: Scripts = toml::from_str(include_str!("ready_or_fresh.toml")).unwrap();
    own_mounts();
    match std::env::var("SANDBOXD_TEST_SEEDS") {
        Ok(count) => (0..count.parse().unwrap()).for_each(|seed| check(mode, &scripts, seed, |_| true)),
        // To be quick, each mode takes half of the lists. Every list still runs for a caller who is not root.
        Err(_) => check(mode, &scripts, mode as u64, |index| match mode {
            Mode::Root => index % 4 < 2,
            Mode::User => index % 2 == 0,
            Mode::Rootless => index % 2 == 1,
        }),
    }
}

fn check(mode: Mode, scripts: &Scripts, seed: u64, is_chosen: impl Fn(usize) -> bool) {
    let pair = Pair::new(mode);
    pair.change(By::Caller, &format!("{}\n{}", scripts.functions, scripts.set_up));
    let steps = sequence(scripts, seed, is_chosen);
    let mut refused = 0;
    let make_ready = || _ = Ready::after(&pair.ready, || _ = pair.start(&pair.ready, "").finished.success());
    make_ready();
    // Returns whether the start used a sandbox from before the change, unless both daemons refused it.
    let step = |number: usize, by: By, change: &str| {
        let earlier = Ready::all(&pair.ready);
        pair.change(by, &format!("N={number}\n{}\ncd $APP\n{change}", scripts.functions));
        let (ours, fresh) = std::thread::scope(|scope| {
            let fresh = scope.spawn(|| pair.start(&pair.fresh, &scripts.observe));
            (pair.start(&pair.ready, &scripts.observe), fresh.join().unwrap())
        });

        let was_ready = earlier.iter().any(|ready| ready.served(&ours));
        let (ours_saw, fresh_saw) = (pair.observation(&ours), pair.observation(&fresh));
        let only =
            |one: &[String], other: &[String]| Vec::from_iter(one.iter().filter(|line| !other.contains(line)).cloned());
        assert!(
            ours_saw == fresh_saw,
            "seed {seed}, step {number}: {change}\nused the ready sandbox: {was_ready}\n\
            only with ready sandboxes: {:#?}\nonly without: {:#?}",
            only(&ours_saw, &fresh_saw),
            only(&fresh_saw, &ours_saw),
        );
        (fresh.finished.code == Some(0)).then(|| {
            if Ready::besides(&pair.ready, &earlier).is_none() {
                make_ready();
            }
            was_ready
        })
    };
    for (number, (by, change)) in steps.into_iter().enumerate() {
        // A daemon that never used a ready sandbox would pass the comparison. A late effect of the step before can
        // make the ready one stale, so a harmless step is repeated until it gets one.
        let is_harmless = scripts.harmless.iter().any(|harmless| harmless == change);
        eventually(&format!("a ready sandbox serves step {number} of seed {seed}: {change}"), || {
            let was_ready = step(number, by, change);
            refused += usize::from(was_ready.is_none());
            !is_harmless || was_ready != Some(false)
        });
    }
    // Only a broken profile refuses a start, for its own step and a harmless one.
    assert!(refused <= 2, "seed {seed}: {refused} starts failed on both daemons");
}

/// The chosen lists of changes, in a random order, with a harmless change after half of the steps on average.
fn sequence(scripts: &Scripts, seed: u64, is_chosen: impl Fn(usize) -> bool) -> Vec<(By, &str)> {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let by_caller = scripts.changes.iter().map(|list| (By::Caller, list));
    let all = by_caller.chain(scripts.changes_by_root.iter().map(|list| (By::Root, list)));
    let mut lists = Vec::from_iter(all.enumerate().filter_map(|(index, list)| is_chosen(index).then_some(list)));
    lists.sort_by_cached_key(|_| random.next_u32());
    let mut steps = Vec::new();
    for (by, list) in lists {
        for change in list {
            steps.push((by, change.as_str()));
            let harmless = scripts.harmless.get(random.next_u32() as usize % (2 * scripts.harmless.len()));
            steps.extend(harmless.map(|change| (By::Caller, change.as_str())));
        }
    }
    steps
}

impl Pair {
    fn new(mode: Mode) -> Self {
        // On a mount of its own, so that one unmount takes away all that the changes have mounted beneath it.
        let ready = World::with(mode, |_, top| rustix::mount::mount_bind(top, top).unwrap());
        Self { ready, fresh: World::with(mode, |command, top| configure(command, top, "ready_sandboxes = 0")) }
    }

    fn top(&self) -> &Path {
        &self.ready.top
    }

    fn workspace(&self) -> PathBuf {
        self.top().join("projects/app")
    }

    fn change(&self, by: By, script: &str) {
        let mut shell = self.command("bash");
        if let By::Root = by {
            shell.uid(0);
        }
        shell.env("TOP", self.top()).env("APP", self.workspace());
        shell.env("READY", self.ready.daemon.socket()).env("FRESH", self.fresh.daemon.socket());
        let finished = finish(shell.args(["-ec", script]));
        assert_eq!(finished.code, Some(0), "{script}\n{}", finished.stderr);
    }

    /// A start on the daemon of `world`.
    fn start(&self, world: &World, script: &str) -> Started {
        let mut run = self.command(self.top().join("bin/sbx"));
        run.arg("run").env("SBX_SOCKET", world.daemon.socket()).current_dir(self.workspace());
        start(run, script)
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = self.ready.command(program);
        let top = self.top().display();
        command.env("PATH", format!("{top}/home/bin:{top}/home/later/bin:{top}/bin:/usr/bin:/bin"));
        command
    }

    /// Each daemon has its own state directory, whose path shows in the mount table.
    fn observation(&self, started: &Started) -> Vec<String> {
        let finished = &started.finished;
        let all = format!("exit {:?}\n{}{}", finished.code, finished.stdout, finished.stderr);
        all.replace(utf8(&self.fresh.top), "$TOP")
            .replace(utf8(self.top()), "$TOP")
            .lines()
            .map(str::to_owned)
            .collect()
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(self.top(), UnmountFlags::DETACH);
    }
}
