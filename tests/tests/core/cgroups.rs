//! A daemon in a cgroup that is delegated to it, beneath the test's own, as a service manager would start it.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sandboxd_client::harness::Daemon;
use sandboxd_tests::{Mode, PATIENCE, World};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{after, configure, daemon_uid};

pub struct Delegated {
    pub world: World,
    /// After `world`, so that they are empty when they are dropped.
    pub cgroups: Vec<Cgroup>,
}

pub struct Cgroup(TempDir);

impl Delegated {
    /// `None` on a machine that gives the tests no controllers, which is a failure in CI.
    pub fn new(mode: Mode, config: &str) -> Option<Self> {
        let cgroups: Vec<_> = own_cgroups().iter().map(|own| Cgroup::beneath(own, daemon_uid(mode))).collect();
        let world = World::with(mode, |command, top| {
            configure(command, top, config);
            *command = after(&join(&cgroups), daemon_uid(mode), command);
        });
        let ran = world.connect().call("run_command", json!({ "command": "true", "sandbox": {} }));
        let delegated = Self { world, cgroups };
        if ran["enforced"]["memory"].is_null() || ran["enforced"]["pids"].is_null() {
            let why = "the tests' cgroup has no controllers to hand on";
            let is_v1 = delegated.cgroups.len() > 1;
            assert!(!is_v1 && std::env::var_os("CI").is_none(), "{why}: {ran:#}");
            eprintln!("skipped: {why}");
            return None;
        }
        Some(delegated)
    }

    /// Starts another daemon with the same state in the same cgroups.
    pub fn restart(&mut self) {
        let world = &mut self.world;
        world.daemon.stop();
        // On v2, a cgroup takes no process while it hands controllers on.
        for control in self.cgroups.iter().map(|cgroup| cgroup.path().join("cgroup.subtree_control")) {
            if control.exists() {
                fs::write(control, "-memory -pids -cpu").unwrap();
            }
        }
        let mut command = world.command(world.top.join("bin/sandboxd"));
        command.args(["--socket-mode", "666", "--config"]).arg(world.top.join("config.toml"));
        let command = after(&join(&self.cgroups), daemon_uid(world.mode), &command);
        world.daemon = Daemon::start_in(command, &world.top.join("daemon")).unwrap();
    }

    /// The cgroups that the daemon has made for sandboxes, in every hierarchy.
    pub fn sandbox_cgroups(&self) -> Vec<PathBuf> {
        self.cgroups.iter().flat_map(|cgroup| children(cgroup.path())).filter(|dir| !dir.ends_with("daemon")).collect()
    }
}

impl Cgroup {
    fn beneath(own: &Path, uid: u32) -> Self {
        let dir = tempfile::Builder::new().prefix("sbx-test-").disable_cleanup(true).tempdir_in(own).unwrap();
        let delegated = ["", "cgroup.procs", "cgroup.subtree_control"].map(|name| dir.path().join(name));
        delegated.iter().filter(|path| path.exists()).for_each(|path| chown(path, Some(uid), Some(uid)).unwrap());
        Self(dir)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        let remove = || children(self.path()).iter().try_for_each(fs::remove_dir).and(fs::remove_dir(self.path()));
        while remove().is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn join(cgroups: &[Cgroup]) -> String {
    cgroups.iter().map(|cgroup| format!("echo $$ >'{}/cgroup.procs'\n", cgroup.path().display())).collect()
}

fn children(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
}

/// This process's memory, pids and cpu cgroups on v1, or its one cgroup on v2.
fn own_cgroups() -> Vec<PathBuf> {
    let top = Path::new("/sys/fs/cgroup");
    let is_unified = top.join("cgroup.controllers").exists();
    let place = |line: &str| {
        let (names, path) = line.split_once(':')?.1.split_once(":/")?;
        let limits = names.split(',').any(|name| ["memory", "pids", "cpu"].contains(&name));
        (limits || (is_unified && names.is_empty())).then(|| top.join(names).join(path))
    };
    let own: Vec<_> = fs::read_to_string("/proc/self/cgroup").unwrap().lines().filter_map(place).collect();
    if is_unified {
        // Only the root cgroup can do this while the tests are in it. Elsewhere `enforced` shows that it failed.
        let _ = fs::write(own[0].join("cgroup.subtree_control"), "+memory +pids +cpu");
    }
    own
}
