//! The supervisor's list of launchers and the sandboxes that they became, each with its cgroup.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use sandbox_core::cgroup::Cgroup;
use sandbox_core::control::{LaunchId, NoLauncher};
use sandbox_core::launcher::{Host, Launcher};
use sandbox_core::plan::{Answer, NetworkKind, Plan};
use sandboxd_ipc::Channel;
use sandboxd_protocol::{Error, Result};

use super::workers::Worker;
use crate::config::Config;

/// A worker, and its name for a launch.
pub type Owner = (Pid, LaunchId);

/// A cgroup empties a moment after its last process is reaped. One that takes longer is left for the next start.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(5);

pub struct Launches {
    own_cgroup: Cgroup,
    /// Starts the name of each of this daemon's cgroups, and of no other daemon's.
    prefix: String,
    started: u64,
    running: HashMap<Pid, Launch>,
    per_user: HashMap<u32, usize>,
    leftovers: Vec<Leftover>,
}

struct Launch {
    owner: Owner,
    uid: u32,
    cgroup: String,
}

struct Leftover {
    owner: Option<Owner>,
    cgroup: String,
    give_up_at: Instant,
}

impl Launches {
    /// Also removes the cgroups that an earlier daemon with this state directory left.
    pub fn new(own_cgroup: Cgroup, state_dir: &Path) -> Self {
        // FNV-1a, because the name must be the same in every release.
        let bytes = state_dir.as_os_str().as_bytes().iter();
        let hash = bytes.fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193));
        let prefix = format!("sbx-{hash:08x}-");
        let leftovers = own_cgroup.children(&prefix).into_iter().map(|name| Leftover::new(None, name)).collect();
        let (running, per_user) = Default::default();
        let mut launches = Self { own_cgroup, prefix, started: 0, running, per_user, leftovers };
        launches.remove_cgroups();
        launches
    }

    pub fn start(
        &mut self,
        id: LaunchId,
        worker: &Worker,
        network: NetworkKind,
        host: &Host,
        config: &Config,
    ) -> Result<Channel<Plan, Answer>, NoLauncher> {
        let (owner, caller, own_map) = ((worker.pid, id), &worker.caller, worker.own_map.as_ref());
        let (most, ceilings) = config.ceilings(caller.uid);
        let count = self.per_user.entry(caller.uid).or_default();
        if *count >= most {
            return Err(NoLauncher::AtCeiling(Error::limit(format!(
                "you have {most} sandboxes, which is this daemon's ceiling; remove one with `sbx rm`"
            ))));
        }
        self.started += 1;
        let name = format!("{}{}-{}", self.prefix, std::process::id(), self.started);
        let started = self.own_cgroup.create(&name);
        match started.and_then(|cgroup| {
            Launcher { host, caller, own_map, ceilings: &ceilings, network, cgroup: &cgroup, init: sandboxd_init::run }
                .start()
        }) {
            Ok((pid, channel)) => {
                *count += 1;
                self.running.insert(pid, Launch { owner, uid: caller.uid, cgroup: name });
                Ok(channel)
            }
            Err(error) => {
                self.leftovers.push(Leftover::new(None, name));
                Err(error.into())
            }
        }
    }

    /// Killing PID 1 of a namespace kills everything in it.
    pub fn kill(&self, chosen: impl Fn(Owner) -> bool) {
        for (pid, _) in self.running.iter().filter(|(_, launch)| chosen(launch.owner)) {
            // It is not reaped yet, so the pid is still its own.
            let _ = rustix::process::kill_process(*pid, Signal::KILL);
        }
    }

    pub fn reaped(&mut self, pid: Pid) {
        if let Some(Launch { owner, uid, cgroup }) = self.running.remove(&pid) {
            self.per_user.entry(uid).and_modify(|count| *count -= 1);
            self.leftovers.push(Leftover::new(Some(owner), cgroup));
        }
    }

    /// Removes the cgroups that have emptied, and returns the launches of which nothing is left.
    pub fn remove_cgroups(&mut self) -> Vec<Owner> {
        let is_done = |leftover: &mut Leftover| match self.own_cgroup.remove(&leftover.cgroup) {
            Ok(()) => true,
            Err(_) if Instant::now() < leftover.give_up_at => false,
            Err(cause) => {
                tracing::warn!("{}", Error::io(format!("remove cgroup {}", leftover.cgroup), cause));
                true
            }
        };
        self.leftovers.extract_if(.., is_done).filter_map(|leftover| leftover.owner).collect()
    }

    /// Whether a launcher or a sandbox that is `chosen` has a process.
    pub fn any_running(&self, chosen: impl Fn(Owner) -> bool) -> bool {
        self.running.values().any(|launch| chosen(launch.owner))
    }

    pub fn has_leftovers(&self) -> bool {
        !self.leftovers.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.leftovers.is_empty()
    }
}

impl Leftover {
    fn new(owner: Option<Owner>, cgroup: String) -> Self {
        Self { owner, cgroup, give_up_at: Instant::now() + REMOVAL_PATIENCE }
    }
}
