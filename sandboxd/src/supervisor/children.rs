//! The launchers and helpers that the supervisor has started for workers, and each sandbox's cgroup.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use sandbox_core::cgroup::Cgroup;
use sandbox_core::claim::Claim;
use sandbox_core::control::{ChildId, HelperKind, StartFailure, ToWorker};
use sandbox_core::helper::{Charge, Helper};
use sandbox_core::launcher::{Host, Launcher, Remounter};
use sandbox_core::limits;
use sandbox_core::plan::NetworkKind;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::workers::Worker;
use crate::config::Config;

/// A worker, and its name for a child.
pub type Owner = (Pid, ChildId);

/// A cgroup empties a moment after its last process is reaped. One that takes longer is left for the next start.
const REMOVAL_DEADLINE: Duration = Duration::from_secs(5);

/// How many killed spares a user may have beyond the ceiling. One that waits for a hung filesystem cannot die.
const MOST_EVICTED: usize = 32;

pub struct Children {
    own_cgroup: Cgroup,
    /// Starts the name of each of this daemon's cgroups, and of no other daemon's.
    prefix: String,
    launches: u64,
    /// By the name of their cgroup.
    sandboxes: HashMap<String, Sandbox>,
    processes: HashMap<Pid, Process>,
    /// Cgroups to remove.
    leftovers: Vec<Leftover>,
}

/// A launcher or the sandbox that it became, for as long as that has init or a helper.
struct Sandbox {
    owner: Owner,
    uid: u32,
    /// Once init has ended: when to kill the helpers that are left.
    helpers_until: Option<Instant>,
    standing: Standing,
}

enum Standing {
    InUse,
    /// It was started ahead, and its worker may have claimed it since.
    Spare(Claim),
    /// It was killed unused, and so no longer counts.
    Evicted,
}

/// Why a launcher is started.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Now,
    Spare,
}

struct Process {
    owner: Owner,
    is_helper: bool,
    /// That of its sandbox. A helper for a terminal that has ended has its own.
    cgroup: String,
}

struct Leftover {
    owner: Option<Owner>,
    cgroup: String,
    give_up_at: Instant,
}

impl Children {
    /// Also removes the cgroups that an earlier daemon with this state directory left.
    pub fn new(own_cgroup: Cgroup, state_dir: &Path) -> Self {
        // FNV-1a, because the name must be the same in every release.
        let bytes = state_dir.as_os_str().as_bytes().iter();
        let hash = bytes.fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193));
        let prefix = format!("sbx-{hash:08x}-");
        let leftovers = own_cgroup.children(&prefix).into_iter().map(|name| Leftover::new(None, name)).collect();
        let (sandboxes, processes) = Default::default();
        let mut children = Self { own_cgroup, prefix, launches: 0, sandboxes, processes, leftovers };
        children.remove_cgroups();
        children
    }

    /// Returns the worker's end of the launcher's channel, and then that of a spare's claim.
    pub fn start_launcher(
        &mut self,
        id: ChildId,
        worker: &Worker,
        (network, purpose): (NetworkKind, Purpose),
        host: &Host,
        config: &Config,
    ) -> Result<Vec<OwnedFd>, StartFailure> {
        let (owner, caller, own_map) = ((worker.pid, id), &worker.caller, worker.own_map.as_ref());
        let (most, ceilings) = config.ceilings(caller.uid);
        let own = || self.sandboxes.values().filter(|sandbox| sandbox.uid == caller.uid);
        let evicted = own().filter(|sandbox| matches!(sandbox.standing, Standing::Evicted)).count();
        let may_evict = purpose == Purpose::Now && evicted < MOST_EVICTED;
        if own().count() - evicted >= most && !(may_evict && self.evict_one(|sandbox| sandbox.uid == caller.uid)) {
            return Err(StartFailure::AtCeiling(Error::limit(format!(
                "you have {most} sandboxes, which is this daemon's ceiling; remove one with `sbx rm`"
            ))));
        }
        let claims = (purpose == Purpose::Spare).then(Claim::pair).transpose().step("make a spare's claim")?;
        let (own_claim, workers_claim) = claims.unzip();
        let name = self.new_cgroup_name();
        let started = self.own_cgroup.create(&name).and_then(|cgroup| {
            let (ceilings, may_nest, cgroup) = (&ceilings, config.may_nest(caller.uid), &cgroup);
            let (ids, state_device) =
                (&worker.ids, rustix::fs::fstat(&worker.state_dir).step("find the state")?.st_dev);
            Launcher {
                host,
                caller,
                own_map,
                ceilings,
                may_nest,
                ids,
                state_device,
                disk_ceiling: config.disk_ceiling(caller.uid),
                network,
                cgroup,
                init: sandboxd_init::run,
            }
            .start()
        });
        let (pid, channel) = started.inspect_err(|_| self.leftovers.push(Leftover::new(None, name.clone())))?;
        let standing = own_claim.map_or(Standing::InUse, Standing::Spare);
        self.sandboxes.insert(name.clone(), Sandbox { owner, uid: caller.uid, helpers_until: None, standing });
        self.processes.insert(pid, Process { owner, is_helper: false, cgroup: name });
        Ok([channel.into()].into_iter().chain(workers_claim).collect())
    }

    /// Kills a spare that is `chosen` and that its worker has not claimed. Returns whether there was one.
    fn evict_one(&mut self, chosen: impl Fn(&Sandbox) -> bool) -> bool {
        let evicted = self.sandboxes.values_mut().filter(|sandbox| chosen(sandbox)).find_map(Sandbox::evict);
        evicted.inspect(|evicted| self.kill(|owner| owner == *evicted)).is_some()
    }

    /// Returns the worker's end of the helper's channel. `sandbox` is one of the same worker's.
    pub fn start_helper(
        &mut self,
        id: ChildId,
        worker: &Worker,
        (kind, sandbox): (HelperKind, Option<ChildId>),
        host: &Host,
    ) -> Result<OwnedFd> {
        let shared = self.room_for_helper(worker, sandbox)?.map(|(_, cgroup)| cgroup);
        let run = match kind {
            HelperKind::Terminal => sandboxd_terminal::run,
            HelperKind::Proxy => sandboxd_egress::run,
            HelperKind::Registry => sandboxd_registry::run,
            HelperKind::Store => sandboxd_images::run,
        };
        let start = |cgroup: &Cgroup, charge| {
            Helper { host, caller: &worker.caller, ids: &worker.ids, kind, cgroup, charge, run }.start()
        };
        let (name, (pid, channel)) = if let Some(name) = shared {
            let started = self.start_in_sandbox(&name, |cgroup| start(cgroup, Charge::Sandbox))?;
            (name, started)
        } else {
            let name = self.new_cgroup_name();
            let started = self.own_cgroup.create(&name).and_then(|cgroup| start(&cgroup, Charge::Itself));
            (name.clone(), started.inspect_err(|_| self.leftovers.push(Leftover::new(None, name)))?)
        };
        self.processes.insert(pid, Process { owner: (worker.pid, id), is_helper: true, cgroup: name });
        Ok(channel.into())
    }

    /// Returns the worker's end of the remounter's channel. It counts as a helper of `sandbox`, one of the same worker's.
    pub fn start_remounter(&mut self, id: ChildId, worker: &Worker, sandbox: ChildId, host: &Host) -> Result<OwnedFd> {
        let (init, name) = self.room_for_helper(worker, Some(sandbox))?.ok_or_else(has_ended)?;
        let (pid, channel) =
            self.start_in_sandbox(&name, |cgroup| Remounter { host, caller: &worker.caller, init, cgroup }.start())?;
        self.processes.insert(pid, Process { owner: (worker.pid, id), is_helper: true, cgroup: name });
        Ok(channel.into())
    }

    /// Fails if that sandbox, or the worker outside any, has too many helpers. Returns the sandbox's init and cgroup.
    fn room_for_helper(&self, worker: &Worker, sandbox: Option<ChildId>) -> Result<Option<(Pid, String)>> {
        let own = || self.processes.iter().filter(|(_, process)| process.owner.0 == worker.pid);
        let init = |sandbox| own().find(|(_, process)| process.owner.1 == sandbox && !process.is_helper);
        let init = sandbox.map(|sandbox| init(sandbox).ok_or_else(has_ended)).transpose()?;
        let shared = init.map(|(_, init)| &init.cgroup);
        let is_sibling = |(_, process): &(_, &Process)| {
            process.is_helper && shared == self.sandboxes.get_key_value(&process.cgroup).map(|(name, _)| name)
        };
        if own().filter(is_sibling).count() >= if shared.is_some() { limits::HELPERS } else { limits::LONE_HELPERS } {
            return Err(Error::limit("too many helper processes are still ending; try again"));
        }
        Ok(init.map(|(pid, init)| (*pid, init.cgroup.clone())))
    }

    fn start_in_sandbox<T>(&self, cgroup: &str, start: impl FnOnce(&Cgroup) -> Result<T>) -> Result<T> {
        let cgroup = self.own_cgroup.open(cgroup)?;
        // The limit on processes is for the commands, so raise it by one for the helper.
        cgroup.shift_pids_limit(1);
        start(&cgroup).inspect_err(|_| cgroup.shift_pids_limit(-1))
    }

    /// Killing a sandbox's init kills every command in it. Its helpers go on, to deliver what it last wrote.
    pub fn kill(&self, chosen: impl Fn(Owner) -> bool) {
        self.kill_where(|process| chosen(process.owner));
    }

    pub fn kill_sandboxes(&self) {
        self.kill_where(|process| !process.is_helper);
    }

    /// Kills the helpers that have outlived their sandbox for too long.
    pub fn kill_overdue_helpers(&self) {
        let now = Instant::now();
        let until = |process: &Process| self.sandboxes.get(&process.cgroup)?.helpers_until;
        self.kill_where(|process| until(process).is_some_and(|until| until < now));
    }

    /// Notes that a child has ended. Returns a worker that is to be told, and what.
    pub fn reaped(&mut self, pid: Pid) -> Option<(Pid, ToWorker)> {
        let Process { owner: (worker, id), is_helper, cgroup: name } = self.processes.remove(&pid)?;
        let helper_gone = is_helper.then_some((worker, ToWorker::Gone(id)));
        if self.processes.values().all(|process| process.cgroup != name) {
            let owner = self.sandboxes.remove(&name).map(|sandbox| sandbox.owner);
            self.leftovers.push(Leftover::new(owner, name));
            helper_gone
        } else if is_helper {
            self.own_cgroup.open(&name).iter().for_each(|cgroup| cgroup.shift_pids_limit(-1));
            helper_gone
        } else {
            self.sandboxes.get_mut(&name)?.helpers_until = Some(Instant::now() + limits::HELPER_AFTERLIFE);
            Some((worker, ToWorker::Exited(id)))
        }
    }

    /// Removes the cgroups that have emptied, and returns the sandboxes of which nothing is left.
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

    /// Whether a launcher or a sandbox that is `chosen` still has its init, once the spares among them are killed.
    pub fn any_in_use(&mut self, chosen: impl Fn(Owner) -> bool) -> bool {
        while self.evict_one(|sandbox| chosen(sandbox.owner)) {}
        let is_in_use = |name| self.sandboxes.get(name).is_some_and(|it| matches!(it.standing, Standing::InUse));
        self.processes.values().any(|process| !process.is_helper && chosen(process.owner) && is_in_use(&process.cgroup))
    }

    pub fn has_leftovers(&self) -> bool {
        !self.leftovers.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty() && self.leftovers.is_empty()
    }

    fn new_cgroup_name(&mut self) -> String {
        self.launches += 1;
        format!("{}{}-{}", self.prefix, std::process::id(), self.launches)
    }

    fn kill_where(&self, chosen: impl Fn(&Process) -> bool) {
        for (pid, _) in self.processes.iter().filter(|(_, process)| chosen(process)) {
            // It is not reaped yet, so the pid is still its own.
            let _ = rustix::process::kill_process(*pid, Signal::KILL);
        }
    }
}

fn has_ended() -> Error {
    Error::not_found("the sandbox has ended; create another")
}

impl Sandbox {
    /// Returns its owner if it was a spare, and can now never be used.
    fn evict(&mut self) -> Option<Owner> {
        let (standing, evicted) = match std::mem::replace(&mut self.standing, Standing::InUse) {
            Standing::Spare(claim) => match claim.win() {
                true => (Standing::Evicted, Some(self.owner)),
                false => (Standing::InUse, None),
            },
            other => (other, None),
        };
        self.standing = standing;
        evicted
    }
}

impl Leftover {
    fn new(owner: Option<Owner>, cgroup: String) -> Self {
        Self { owner, cgroup, give_up_at: Instant::now() + REMOVAL_DEADLINE }
    }
}
