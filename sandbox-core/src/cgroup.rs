//! One cgroup per sandbox, beneath the daemon's own, on cgroup v1, v2 or a mix.
//!
//! It changes no limit above the daemon and moves no process but its caller.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::spec::Need;
use sandboxd_protocol::{Error, Result};

use crate::plan::{Applied, Handle, Limit, Limits};

/// The daemon's own cgroup in each hierarchy where it can make children, or a sandbox's in each of those.
#[derive(Debug)]
pub struct Cgroup {
    dirs: Vec<Dir>,
}

#[derive(Debug)]
struct Dir {
    fd: OwnedFd,
    version: Version,
    controllers: Vec<&'static str>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Version {
    One,
    Two,
}

/// The most that one sandbox may have, from the daemon's configuration.
pub type Ceilings = Applied;

const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
const CPU_PERIOD_MICROSECONDS: f64 = 100_000.0;

/// On v2 a cgroup with controllers for its children can hold no process, so the daemon lives in this child.
const LEAF: &str = "daemon";

/// What to do when there is no usable cgroup.
pub const ADVICE: &str = "give the daemon a cgroup of its own: run it as a systemd service with Delegate=yes, or \
    under `systemd-run --user --scope -p Delegate=yes`; on cgroup v1 it must run as root";

impl Cgroup {
    /// Finds the daemon's own cgroups, and on v2 readies its own for children.
    pub fn own() -> Self {
        let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).unwrap_or_default();
        let places = locate(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo"));
        let dirs = places.into_iter().filter_map(|(path, version, controllers)| {
            rustix::fs::access(&path, rustix::fs::Access::WRITE_OK).ok()?;
            let controllers = match version {
                Version::One => controllers,
                Version::Two => delegate(&path).ok()?,
            };
            let fd = File::open(path).ok()?.into();
            (!controllers.is_empty()).then_some(Dir { fd, version, controllers })
        });
        Self { dirs: dirs.collect() }
    }

    /// Makes a child. Remove it with [`Self::remove`], even if this fails.
    pub fn create(&self, name: &str) -> Result<Self> {
        let make = |dir: &Dir| rustix::fs::mkdirat(&dir.fd, name, Mode::from(0o755));
        self.dirs.iter().try_for_each(make).step_with(|| format!("make cgroup {name}"))?;
        self.open(name)
    }

    /// A child that exists.
    pub fn open(&self, name: &str) -> Result<Self> {
        let open = |dir: &Dir| {
            let fd = rustix::fs::openat(&dir.fd, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            io::Result::Ok(Dir { fd, version: dir.version, controllers: dir.controllers.clone() })
        };
        let dirs = self.dirs.iter().map(open).collect::<io::Result<_>>().step_with(|| format!("open cgroup {name}"))?;
        Ok(Self { dirs })
    }

    /// Removes a child. It fails with `EBUSY` while a process is in it.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        let remove = |dir: &Dir| match rustix::fs::unlinkat(&dir.fd, name, AtFlags::REMOVEDIR) {
            Err(rustix::io::Errno::NOENT) => Ok(()),
            other => other,
        };
        Ok(self.dirs.iter().map(remove).fold(Ok(()), Result::and)?)
    }

    /// The children whose names start with `prefix`.
    pub fn children(&self, prefix: &str) -> Vec<String> {
        let entries = self.dirs.iter().filter_map(|dir| rustix::fs::Dir::read_from(&dir.fd).ok()).flatten();
        let names = entries.filter_map(|entry| Some(entry.ok()?.file_name().to_str().ok()?.to_owned()));
        names.filter(|name| name.starts_with(prefix)).collect()
    }

    /// The v2 directory, which a launcher is born in.
    pub fn unified(&self) -> Option<BorrowedFd<'_>> {
        self.dirs.iter().find(|dir| dir.version == Version::Two).map(|dir| dir.fd.as_fd())
    }

    /// Each directory, with where runtimes look for it under `/sys/fs/cgroup`.
    pub fn dirs(&self) -> impl Iterator<Item = (BorrowedFd<'_>, &'static str)> {
        self.dirs.iter().map(|dir| match dir.version {
            Version::One => (dir.fd.as_fd(), dir.controllers[0]),
            Version::Two if self.dirs.len() > 1 => (dir.fd.as_fd(), "unified"),
            Version::Two => (dir.fd.as_fd(), ""),
        })
    }

    /// Moves this single-threaded process into the v1 directories.
    pub fn join(&self) -> Result<()> {
        // Unlike `cgroup.procs`, moving oneself through `tasks` takes no machine-wide lock.
        self.dirs.iter().filter(|dir| dir.version == Version::One).try_for_each(|dir| dir.write("tasks", 0))
    }

    /// Sets the limits, cut to `ceilings`, and says which hold.
    pub fn apply(&self, limits: &Limits, ceilings: &Ceilings) -> Result<Applied> {
        let memory = self.settle("memory", "memory", limits.memory, ceilings.memory)?;
        if let Some((dir, bytes)) = memory {
            // Swap counts, or a runaway would thrash the disk and never stop. The files are missing without swap.
            let (limit, swap, swap_bytes) = match dir.version {
                Version::One => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes),
                Version::Two => ("memory.max", "memory.swap.max", 0),
            };
            dir.write(limit, bytes)?;
            match dir.write(swap, swap_bytes) {
                Err(error) if error.is_errno("ENOENT") => {}
                other => other?,
            }
        }
        let pids = self.settle("pids", "pids", limits.pids, ceilings.pids)?;
        if let Some((dir, count)) = pids {
            dir.write("pids.max", count)?;
        }
        let cpus = self.settle("cpus", "cpu", limits.cpus, ceilings.cpus)?;
        if let Some((dir, cores)) = cpus {
            let quota = (cores * CPU_PERIOD_MICROSECONDS).round() as u64;
            match dir.version {
                Version::One => dir.write("cpu.cfs_quota_us", quota),
                Version::Two => dir.write("cpu.max", format_args!("{quota} {CPU_PERIOD_MICROSECONDS}")),
            }
            .map_err(|error| error.advise("ask for no more CPUs than the daemon itself may use"))?;
        }
        Ok(Applied { memory: memory.map(|set| set.1), cpus: cpus.map(|set| set.1), pids: pids.map(|set| set.1) })
    }

    /// Moves the limit on processes up or down, if there is one.
    pub fn shift_pids_limit(&self, change: i64) {
        let shift = |dir: &Dir| {
            let text = io::read_to_string(dir.open("pids.max", OFlags::RDONLY).ok()?).ok()?;
            // This fails only at the kernel's own ceiling, where one process makes no difference.
            dir.write("pids.max", text.trim().parse::<i64>().ok()? + change).ok()
        };
        self.with("pids").and_then(shift);
    }

    /// Where to set a limit and to what, or nothing if it is optional and there is no controller.
    fn settle<T: Copy + PartialOrd + std::fmt::Display>(
        &self,
        key: &str,
        controller: &str,
        limit: Option<Limit<T>>,
        ceiling: Option<T>,
    ) -> Result<Option<(&Dir, T)>> {
        let limit = match (limit, ceiling) {
            (Some(limit), Some(ceiling)) if limit.value <= ceiling => Limit { need: Need::Required, ..limit },
            (Some(Limit { value, need: Need::Required }), Some(ceiling)) => {
                return Err(Error::limit(format!(
                    "limits.{key} of {value} is above this daemon's ceiling of {ceiling}; ask for less"
                )));
            }
            (_, Some(value)) => Limit { value, need: Need::Required },
            (Some(limit), None) => limit,
            (None, None) => return Ok(None),
        };
        match (self.with(controller), limit.need) {
            (Some(dir), _) => Ok(Some((dir, limit.value))),
            (None, Need::Optional) => Ok(None),
            (None, Need::Required) => Err(Error::unsupported(format!(
                "limits.{key} needs the {controller} cgroup controller, which this daemon cannot use; {ADVICE}"
            ))),
        }
    }

    /// The files that tell what was refused and by whose limit, opened for reading.
    pub fn event_files(&self) -> Result<Vec<(Handle, OwnedFd)>> {
        // Each is the first of its names that this kernel has.
        let files: [(_, _, &[_]); 4] = [
            (Handle::MemoryEvents, "memory", &["memory.oom_control", "memory.events"]),
            (Handle::MemoryPeak, "memory", &["memory.memsw.max_usage_in_bytes", "memory.max_usage_in_bytes"]),
            (Handle::PidsEvents, "pids", &["pids.events"]),
            (Handle::PidsPeak, "pids", &["pids.peak"]),
        ];
        let open = |(handle, controller, names): (Handle, &str, &[&str])| {
            let dir = self.with(controller)?;
            names.iter().find_map(|name| match dir.open(name, OFlags::RDONLY) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
                file => Some(file.map(|file| (handle, file.into())).step_with(|| format!("open the cgroup's {name}"))),
            })
        };
        files.into_iter().filter_map(open).collect()
    }

    fn with(&self, controller: &str) -> Option<&Dir> {
        self.dirs.iter().find(|dir| dir.controllers.contains(&controller))
    }
}

impl Dir {
    fn open(&self, name: &str, access: OFlags) -> io::Result<File> {
        Ok(rustix::fs::openat(&self.fd, name, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn write(&self, name: &str, value: impl std::fmt::Display) -> Result<()> {
        let value = value.to_string();
        let written = self.open(name, OFlags::WRONLY).and_then(|mut file| file.write_all(value.as_bytes()));
        written.step_with(|| format!("set the cgroup's {name} to {value}"))
    }
}

/// Turns on the controllers for the children of a v2 cgroup, and returns those that are on.
fn delegate(own: &Path) -> io::Result<Vec<&'static str>> {
    let available = fs::read_to_string(own.join("cgroup.controllers"))?;
    let wanted = among(available.split_whitespace());
    // The root cgroup, which alone has no type, may hold processes beside its children.
    if !wanted.is_empty() && own.join("cgroup.type").exists() {
        if fs::read_to_string(own.join("cgroup.procs"))?.trim() != std::process::id().to_string() {
            return Ok(Vec::new());
        }
        fs::create_dir_all(own.join(LEAF))?;
        fs::write(own.join(LEAF).join("cgroup.procs"), "0")?;
    }
    let enable = |controller: &&str| fs::write(own.join("cgroup.subtree_control"), format!("+{controller}")).is_ok();
    Ok(wanted.into_iter().filter(enable).collect())
}

fn among<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<&'static str> {
    CONTROLLERS.into_iter().filter(|known| names.clone().any(|name| name == *known)).collect()
}

/// This process's directory in each mounted hierarchy that matters, from `/proc/self/{cgroup,mountinfo}`.
fn locate(memberships: &str, mounts: &str) -> Vec<(PathBuf, Version, Vec<&'static str>)> {
    let place = |membership: &str| {
        let (names, path) = membership.split_once(':')?.1.split_once(':')?;
        let controllers = among(names.split(','));
        let version = if names.is_empty() { Version::Two } else { Version::One };
        let dir = mounts.lines().find_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let mut filesystem = filesystem.split(' ');
            let (kind, options) = (filesystem.next()?, filesystem.nth(1)?);
            let matches = match version {
                Version::One => kind == "cgroup" && options.split(',').any(|name| controllers.contains(&name)),
                Version::Two => kind == "cgroup2",
            };
            let mut fields = mount.split(' ').skip(3);
            let (root, point) = (fields.next()?, fields.next()?);
            let below = Path::new(path).strip_prefix(root).ok().filter(|below| !below.starts_with(".."))?;
            matches.then(|| Path::new(point).join(below))
        })?;
        Some((dir, version, controllers))
    };
    memberships.lines().filter_map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_directories_are_found_on_mixed_and_nested_layouts() {
        let mounts = "\
            1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
            2 0 0:2 / /sys/fs/cgroup/cpu,cpuacct rw shared:4 - cgroup cgroup rw,cpu,cpuacct\n\
            3 0 0:3 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
            4 0 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        let found = locate("4:cpuset:/\n3:cpu,cpuacct:/x\n2:memory:/docker/a/b\n1:pids:/\n0::/y:z\n", mounts);
        let expected = [
            ("/sys/fs/cgroup/cpu,cpuacct/x".into(), Version::One, vec!["cpu"]),
            ("/sys/fs/cgroup/memory/b".into(), Version::One, vec!["memory"]),
            ("/sys/fs/cgroup/unified/y:z".into(), Version::Two, vec![]),
        ];
        assert_eq!(found, expected);
        assert_eq!(locate("0::/../outside\n", mounts), []);
    }
}
