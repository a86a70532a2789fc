//! Ready sandboxes: which are kept, for how long, and that they are never in the way.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::inotify;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::Signal;
use sandboxd_protocol::ErrorKind::LimitExceeded;
use sandboxd_tests::{Finished, Mode, World, eventually, finish, in_every_mode, unshare_mounts};
use serde_json::json;

use crate::host;
use crate::support::{Calls, sbx, text, world_with};

in_every_mode!(
    a_ready_sandbox_is_unused_and_only_for_its_own_request,
    a_ready_sandbox_is_not_listed,
    the_least_recently_used_goes_first,
    ready_sandboxes_can_be_turned_off,
    a_ready_sandbox_expires,
    a_copy_or_a_named_home_gets_none,
    a_stale_one_goes_without_a_start,
    a_change_counts_even_if_the_worker_hears_of_the_request_first,
    a_start_survives_the_death_of_its_ready_sandbox,
    a_mount_drops_them_all,
    the_workspaces_disk_can_be_unmounted,
    a_ready_sandbox_gives_way_at_a_ceiling_of_one,
    clients_within_the_ceiling_are_never_refused,
    prune_removes_the_caches_of_a_ready_sandbox,
);

/// A sandbox in which no command has run. Every command of these tests makes `/tmp/used`.
pub struct Ready {
    init: u32,
    /// Its PID namespace. While that is open, no other can get its number.
    namespace: File,
    /// Its mount points, which tell the request that it is for.
    mounts: Vec<String>,
}

/// How a command ended, and the number of its PID namespace if it ran.
pub struct Started {
    pub finished: Finished,
    namespace: Option<u64>,
}

impl Ready {
    pub fn all(world: &World) -> Vec<Self> {
        let unused = |keeper: u32| {
            let namespace = File::open(format!("/proc/{keeper}/ns/pid")).ok()?;
            let init = host::status(keeper, "PPid")?.parse().ok()?;
            // A process that is exiting has no root, and so no mark either.
            let has = |path: &str| Path::new(&format!("/proc/{keeper}/root{path}")).exists();
            let table = fs::read_to_string(format!("/proc/{keeper}/mountinfo")).ok()?;
            let mounts = table.lines().map(|line| String::from_iter(line.split(' ').skip(4).take(2))).collect();
            (!has("/tmp/used") && has("/tmp")).then_some(Self { init, namespace, mounts })
        };
        // This is polled, so it reads less than `host::named` does.
        let is_keeper = |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"sbx-keeper\n");
        let parent = |pid: &u32| host::status(*pid, "PPid")?.parse().ok();
        let is_ours = |pid: &u32| std::iter::successors(Some(*pid), parent).any(|above| above == world.daemon.id());
        host::all().filter(is_keeper).filter(is_ours).filter_map(unused).collect()
    }

    /// Repeats `start` until it leaves a new ready sandbox. One start may not, since its end can make that stale.
    #[track_caller]
    pub fn after(world: &World, mut start: impl FnMut()) -> Self {
        let mut found = None;
        eventually("a sandbox is ready", || {
            let earlier = Self::all(world);
            start();
            found = Self::besides(world, &earlier).and_then(|ready| ready.settled(world));
            found.is_some()
        });
        found.unwrap()
    }

    /// Waits until the second one that a burst of starts leaves has gone, and returns the one that stays.
    fn settled(self, world: &World) -> Option<Self> {
        let mut alike = Vec::new();
        eventually("one sandbox is ready for the request", || {
            let (inits, all) = (host::named(world, host::INIT).len(), Self::all(world));
            // One more is the spare launcher. Any other is still being made, or is ending.
            let is_quiet = inits <= all.len() + 1;
            alike = all.into_iter().filter(|other| other.mounts == self.mounts).collect();
            is_quiet && alike.len() <= 1
        });
        alike.pop()
    }

    /// Looks a bounded number of times for one that is not among the `earlier`.
    pub fn besides(world: &World, earlier: &[Self]) -> Option<Self> {
        let (mut found, mut looks) = (None, 0..100);
        eventually("the looks are over", || {
            found = Self::all(world).into_iter().find(|ready| earlier.iter().all(|old| old.init != ready.init));
            found.is_some() || looks.next().is_none()
        });
        found
    }

    pub fn served(&self, started: &Started) -> bool {
        started.namespace == Some(self.namespace.metadata().unwrap().ino())
    }

    #[track_caller]
    fn wait_until_gone(&self) {
        eventually("the ready sandbox is gone", || !host::is_alive(self.init));
    }
}

/// Runs `script` with `run`, which is `sbx run` and its flags.
pub fn start(mut run: Command, script: &str) -> Started {
    let script = format!("test -e /tmp/used && exit 99; : >/tmp/used; stat -Lc %i /proc/self/ns/pid\n{script}");
    let mut finished = finish(run.args(["--", "bash", "-c", &script]));
    let (first, rest) = finished.stdout.split_once('\n').unwrap_or_default();
    let namespace = first.parse().ok();
    finished.stdout = rest.to_owned();
    Started { finished, namespace }
}

/// Gives this thread and its daemons mounts of their own, which propagate among them as a host's do.
pub fn own_mounts() {
    unshare_mounts();
    rustix::mount::mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC).unwrap();
}

/// No mount of the machine's can drop this world's ready sandboxes.
pub fn world(mode: Mode, config: &str) -> World {
    own_mounts();
    world_with(mode, config)
}

pub fn run(world: &World, flags: &[&str], script: &str) -> Started {
    start(world.sbx(&[&["run"], flags].concat()), script)
}

/// The ready sandbox for these flags, once starts have settled into using them.
#[track_caller]
pub fn ready_for(world: &World, flags: &[&str]) -> Ready {
    let (mut last, mut was_used) = (None::<Ready>, false);
    eventually("a start uses a ready sandbox", || {
        last = Some(Ready::after(world, || {
            let started = run(world, flags, "");
            started.finished.success();
            was_used = last.as_ref().is_some_and(|ready| ready.served(&started));
        }));
        was_used
    });
    last.unwrap()
}

fn other_workspace(world: &World, name: &str) -> String {
    world.write(format!("{name}/file"), "").parent().unwrap().to_str().unwrap().to_owned()
}

fn mount_disk(world: &World, name: &str) -> PathBuf {
    let (disk, uid) = (world.top.join(name), world.mode.uid());
    fs::create_dir(&disk).unwrap();
    let options = std::ffi::CString::new(format!("mode=755,uid={uid},gid={uid}")).unwrap();
    rustix::mount::mount("tmpfs", &disk, "tmpfs", MountFlags::empty(), &*options).unwrap();
    disk
}

fn a_ready_sandbox_is_unused_and_only_for_its_own_request(mode: Mode) {
    let world = world(mode, "");
    let ready = ready_for(&world, &[]);
    let started = run(&world, &[], "touch file; echo $$ /tmp/u*");
    assert_eq!((started.finished.success().as_str(), ready.served(&started)), ("3 /tmp/used", true));

    let ready = ready_for(&world, &[]);
    let refused = run(&world, &["--profile", "read-only"], "touch file || echo refused");
    assert_eq!((refused.finished.success().as_str(), ready.served(&refused)), ("refused", false));
    assert_eq!(run(&world, &["-e", "OWN=value"], "echo $OWN").finished.success(), "value");
    assert_eq!(run(&world, &[], "echo ${OWN-unset}").finished.success(), "unset");
}

fn a_ready_sandbox_is_not_listed(mode: Mode) {
    let world = world(mode, "");
    let ready = ready_for(&world, &[]);
    eventually("the used ones are gone", || {
        world.connect().call("list_sandboxes", json!({}))["sandboxes"] == json!([])
    });
    assert!(!sbx(&world, &["ls"]).success().contains("workspace"));
    assert!(ready.served(&run(&world, &[], "")));
}

fn the_least_recently_used_goes_first(mode: Mode) {
    let world = world(mode, "ready_sandboxes = 2");
    let [first, second, third] = ["first", "second", "third"].map(|name| other_workspace(&world, name));
    ready_for(&world, &["--workspace", &first]);
    let oldest = ready_for(&world, &["--workspace", &second]);
    let used_again = ready_for(&world, &["--workspace", &first]);
    assert!(host::is_alive(oldest.init));
    ready_for(&world, &["--workspace", &third]);
    oldest.wait_until_gone();
    eventually("two are left", || Ready::all(&world).len() == 2);
    assert!(used_again.served(&run(&world, &["--workspace", &first], "")));
}

fn ready_sandboxes_can_be_turned_off(mode: Mode) {
    let world = world(mode, "ready_sandboxes = 0");
    for _ in 0..5 {
        run(&world, &[], "").finished.success();
        assert!(Ready::all(&world).is_empty());
        eventually("only the worker is left", || host::descendants(&world).len() == 1);
    }
}

fn a_ready_sandbox_expires(mode: Mode) {
    let world = world(mode, "ready_for = '1s'");
    Ready::after(&world, || _ = run(&world, &[], "").finished.success()).wait_until_gone();
    eventually("only the worker is left", || host::descendants(&world).len() == 1);
    run(&world, &[], "").finished.success();
}

fn a_copy_or_a_named_home_gets_none(mode: Mode) {
    let world = world(mode, "");
    for flags in [&["--cow"][..], &["--home", "mine"]].repeat(2) {
        run(&world, flags, "").finished.success();
    }
    // By the time that a later request has one, these would have theirs.
    let ready = ready_for(&world, &[]);
    eventually("it is the only one", || Ready::all(&world).iter().map(|other| other.init).eq([ready.init]));
}

fn a_stale_one_goes_without_a_start(mode: Mode) {
    let world = world(mode, "");
    let other = ["--workspace", &other_workspace(&world, "other")];
    let (stale, unaffected) = (ready_for(&world, &[]), ready_for(&world, &other));
    world.write("workspace/.envrc", "");
    stale.wait_until_gone();
    assert_eq!(Ready::all(&world).len(), 1);

    let ready = ready_for(&world, &[]);
    let started = run(&world, &[], "touch .envrc || echo protected");
    assert_eq!((started.finished.success().as_str(), ready.served(&started)), ("protected", true));
    assert!(unaffected.served(&run(&world, &other, "")));
}

fn a_change_counts_even_if_the_worker_hears_of_the_request_first(mode: Mode) {
    let world = world(mode, "");
    let line = ": >/tmp/used; for name in .envrc .mcp.json; do test -e $name && ! test -w $name && echo $name; done";
    let request = json!({ "command": line, "sandbox": { "workspace": world.workspace } });
    let mut wire = world.connect();
    for (change, protected) in [
        ("touch .envrc", ".envrc\n"),
        ("touch new; mv new .envrc", ".envrc\n"),
        ("cd ..; mv workspace old; mkdir workspace; touch workspace/.mcp.json", ".mcp.json\n"),
    ] {
        wire.call("run_command", request.clone());
        Ready::after(&world, || _ = wire.call("run_command", request.clone()));
        let worker = host::named(&world, host::WORKER)[0];
        host::stop(worker);
        let id = wire.0.send("run_command", &request).unwrap();
        world.on_host(change);
        host::signal(worker, Signal::CONT);
        let ran: serde_json::Value = serde_json::from_str(wire.0.answer(id).unwrap().get()).unwrap();
        assert_eq!(text(&ran["stdout"]), protected, "{change}");
    }
}

fn a_start_survives_the_death_of_its_ready_sandbox(mode: Mode) {
    let world = world(mode, "");
    let ready = ready_for(&world, &[]);
    host::signal(ready.init, Signal::KILL);
    ready.wait_until_gone();
    assert_eq!(run(&world, &[], "echo ran").finished.success(), "ran");
}

fn a_mount_drops_them_all(mode: Mode) {
    let world = world(mode, "");
    let other = other_workspace(&world, "other");
    let both = || [ready_for(&world, &[]), ready_for(&world, &["--workspace", &other])];
    let before_mount = both();
    let disk = mount_disk(&world, "unrelated");
    before_mount.iter().for_each(Ready::wait_until_gone);
    let before_unmount = both();
    rustix::mount::unmount(disk, UnmountFlags::empty()).unwrap();
    before_unmount.iter().for_each(Ready::wait_until_gone);
}

fn the_workspaces_disk_can_be_unmounted(mode: Mode) {
    let world = world(mode, "");
    let disk = mount_disk(&world, "disk");
    world.on_host("git init --quiet ../disk/project; touch ../disk/marker");
    ready_for(&world, &["--workspace", disk.join("project").to_str().unwrap()]);
    // The kernel tells every watch when the filesystem itself goes, which is after its last mount in any namespace.
    let events = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK).unwrap();
    inotify::add_watch(&events, disk.join("marker"), inotify::WatchFlags::DELETE_SELF).unwrap();
    // The last sandbox that was used may still be ending. A ready one would last longer than this waits.
    eventually("the disk is not busy", || rustix::mount::unmount(&disk, UnmountFlags::empty()).is_ok());
    eventually("the filesystem is released", || rustix::io::read(&events, &mut [0; 256]).is_ok());
}

fn a_ready_sandbox_gives_way_at_a_ceiling_of_one(mode: Mode) {
    let world = world(mode, "ceilings.sandboxes = 1");
    let other = other_workspace(&world, "other");
    for flags in [&["--workspace", &other][..], &["--cow"], &["--net", "host"]] {
        ready_for(&world, &[]);
        run(&world, flags, "").finished.success();
    }
    ready_for(&world, &[]);
    let mut wire = world.connect();
    wire.call("create_sandbox", json!({}));
    wire.refuses("create_sandbox", json!({}), LimitExceeded, "ceiling");
}

fn clients_within_the_ceiling_are_never_refused(mode: Mode) {
    const CLIENTS: usize = 3;
    let world = world(mode, &format!("ceilings.sandboxes = {CLIENTS}"));
    let workspaces = ["a", "b", "c", "d", "e"].map(|name| other_workspace(&world, name));
    let client = |number: usize| {
        let mut wire = world.connect();
        for workspace in workspaces.iter().cycle().skip(number).step_by(number + 1).take(20) {
            let ran = wire.call("run_command", json!({ "command": "true", "sandbox": { "workspace": workspace } }));
            assert_eq!(ran["exit_code"], 0);
        }
    };
    std::thread::scope(|scope| (0..CLIENTS).for_each(|number| _ = scope.spawn(move || client(number))));
}

fn prune_removes_the_caches_of_a_ready_sandbox(mode: Mode) {
    let world = world(mode, "");
    run(&world, &[], "mkdir -p ~/.cache; echo kept >~/.cache/file").finished.success();
    let ready = ready_for(&world, &[]);
    let started = run(&world, &[], "cat ~/.cache/file");
    assert_eq!((started.finished.success().as_str(), ready.served(&started)), ("kept", true));

    ready_for(&world, &[]);
    eventually("the cache is pruned", || sbx(&world, &["prune"]).success().contains("removed cache"));
    assert_eq!(run(&world, &[], "cat ~/.cache/file || echo gone").finished.success(), "gone");
}
