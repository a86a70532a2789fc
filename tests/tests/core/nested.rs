//! `--nested`: programs' own sandboxes work, and what is promised still holds from inside them.

use libc::*;
use sandboxd_protocol::ErrorKind::{Denied, Unsupported};
use sandboxd_tests::{Mode, Wire, World, eventually, in_every_mode};
use serde_json::{Value, json};

use crate::support::{Calls, OTHER, configure, contains, failed, has, probing, world_after};

in_every_mode!(
    bubblewrap_works,
    unshare_works,
    chromium_runs_in_its_own_sandbox,
    a_copy_and_a_reader_work_too,
    without_the_flag_a_hint_names_it,
    no_namespace_leaves_a_set_id_file_a_capability_or_a_device,
    only_harmless_filesystems_can_be_mounted,
    openat2_finds_what_it_would_outside,
    hidden_and_read_only_paths_stay_so,
    guards_outlast_a_detached_root,
    so_do_those_of_a_later_grant,
    a_key_that_an_older_namespace_writes_is_named,
    no_namespace_reaches_init_or_the_daemon,
    no_command_can_change_the_daemons_executable,
    the_configuration_can_forbid_nesting,
    an_endless_status_file_does_not_hold_the_reaper,
    a_timeout_ends_nested_namespaces,
);

/// Runs what follows as root of a user namespace, with mounts of its own.
const AS_ROOT: &str = "unshare -Urm";

/// As the coding agents call it.
const BWRAP: &str = "bwrap --new-session --die-with-parent --unshare-all --ro-bind / / --dev /dev --proc /proc";

/// Bubblewrap's way to `openat2`.
const IN_ROOT: u64 = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS;

const SYS_SETXATTRAT: i64 = 463;

fn nested(world: &World, mut keys: Value) -> Wire {
    keys["system"] = json!({ "nested": true });
    probing(world, keys)
}

/// As [`Calls::probe`], as root of a user namespace.
#[track_caller]
fn probe_as_root(wire: &mut Wire, cases: &[(&str, &str)]) {
    for (action, answer) in cases {
        assert_eq!(wire.output(&format!("{AS_ROOT} probe {action}")), *answer, "probe {action}");
    }
}

fn bubblewrap_works(mode: Mode) {
    let world = World::new(mode);
    world.on_host("git init -q; mkdir kept; echo secret >.env");
    let script = format!(
        "{BWRAP} --tmpfs /tmp --bind $PWD $PWD --ro-bind kept $PWD/kept --ro-bind /dev/null $PWD/.env \
            --ro-bind .git/hooks $PWD/.git/hooks --mqueue /dev/mqueue --hostname inner sh -ec '
            hostname; set -- /proc/[0-9]*; echo $#; ls /sys/class/net; ! cat .env; ! touch kept/file; touch made
            git status --short made; script -qc tty /dev/null; bwrap --unshare-all --ro-bind / / --proc /proc echo twice'"
    );
    let inside = world.run(&["--nested"], &script).success();
    assert_eq!(inside, "inner\n2\nlo\n?? made\n/dev/pts/0\r\ntwice");
    assert_eq!(world.on_host("stat -c %u made"), mode.uid().to_string());
}

fn unshare_works(mode: Mode) {
    let world = World::new(mode);
    let mut wire = nested(&world, json!({}));
    let script = "mkdir a b; mount -t tmpfs -o size=1m,mode=750 own a; touch a/file; mount --bind a b; ls b
        findmnt -no source,size a; umount b; mkdir b/d; chmod 2755 b/d; stat -c %a a b/d; id -u
        unshare -pfn --mount-proc sh -c \"ip link set lo up; ps -o pid=\" | wc -l";
    let lines = wire.output(&format!("{AS_ROOT} sh -ec '{script}' | tr -s ' '"));
    assert_eq!(lines, "file\nown 1M\n750\n2755\n0\n2");
    // Codex's sandbox would not start with a covered mount that holds /tmp.
    assert_eq!(wire.output("grep -c ' /run ' /proc/self/mountinfo"), "1");
    assert_eq!(wire.output("ls a; grep CapPrm /proc/self/status"), "CapPrm:\t0000000000000000");
}

fn chromium_runs_in_its_own_sandbox(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/page.html", "<script>document.write(6 * 7, ' rendered')</script>");
    // It refuses to start without a sandbox.
    let line = "chromium --headless --disable-gpu --dump-dom page.html";
    contains(world.run(&["--nested"], line).success(), "42 rendered");
    contains(world.run(&[], line).stderr, "`--nested`");
}

fn a_copy_and_a_reader_work_too(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/file", "old\n");
    let mut wire = nested(&world, json!({ "filesystem": { "copy_on_write": true } }));
    assert_eq!(wire.output(&format!("{BWRAP} --bind $PWD $PWD sh -c 'echo new >>file'; cat file")), "old\nnew");
    probe_as_root(&mut wire, &[("set-capability file 2", "EPERM")]);
    assert_eq!(world.on_host("cat file"), "old");

    // It runs without asking since it seems to be `ls`.
    let calls = [
        format!("{SYS_unshare} {CLONE_NEWUSER}"),
        format!("{SYS_openat2} -1"),
        format!("{SYS_setns} -1"),
        format!("{SYS_mount} -1"),
    ];
    let script = calls.map(|call| format!("probe call {call}\n")).concat();
    world.write("workspace/bin/ls", format!("#!/bin/sh\n{script}probe write file"));
    let line = "chmod +x bin/ls; PATH=$PWD/bin:$PATH sbx run --nested --approval ask -- ls";
    assert_eq!(world.on_host(line), "EPERM\nENOSYS\nEPERM\nEPERM\nEACCES");
}

fn without_the_flag_a_hint_names_it(mode: Mode) {
    let world = World::new(mode);
    for line in [&format!("{BWRAP} true"), "unshare -Urm true"] {
        failed(&world.run(&[], line), 1, &["sbx: denied making namespaces or mounts", "`--nested`"]);
    }
    // An agent says that its sandbox failed, and goes on.
    failed(&world.run(&[], &format!("{BWRAP} true; true")), 0, &["`--nested`"]);
    let refused = world.run(&["--nested"], "unshare -Urm mount -t ramfs none /tmp");
    failed(&refused, 32, &["only bind mounts, tmpfs"]);
}

#[test]
fn enforced_says_what_is_given_up() {
    let world = World::new(Mode::User);
    let enforced = |nested: bool| {
        let spec = json!({ "workspace": world.workspace, "system": { "nested": nested } });
        world.connect().call("create_sandbox", spec)["enforced"].take()
    };
    let words = [
        "landlock_files",
        "namespace_filter",
        "proc_masks",
        "own_file_modes",
        "tmp_limit",
        "terminal_limit",
        "namespace_quota",
        "git_config_guard",
    ];
    has(&enforced(true), json!({ "nested": true, "given_up": words, "seccomp": true, "no_new_privs": true }));
    words.iter().for_each(|word| contains(include_str!("../../../docs/nested.md"), &format!("| `{word}` |")));
    let plain = enforced(false);
    assert!(plain["nested"].is_null() && plain["given_up"].is_null(), "{plain:#}");
}

#[test]
fn commands_that_would_be_uid_0_cannot_nest() {
    let world = world_after(Mode::Root, "mount -t ramfs -o mode=777 ramfs $TOP/workspace");
    let mut spec = json!({ "workspace": world.workspace, "system": { "nested": true } });
    let mut wire = world.connect();
    wire.refuses("create_sandbox", spec.clone(), Unsupported, "--user UID");
    spec["user"] = json!(OTHER);
    let ran = wire.call("run_command", json!({ "command": format!("{BWRAP} id -u"), "sandbox": spec }));
    has(&ran, json!({ "stdout": format!("{OTHER}\n"), "stderr": "" }));
}

/// Its mounts would go unchecked, so they are refused.
#[test]
fn under_another_listener_no_filesystem_is_mounted() {
    let world = World::with(Mode::User, |daemon, top| {
        let mut listened = std::process::Command::new(top.join("bin/probe"));
        listened.arg("listened").arg(daemon.get_program()).args(daemon.get_args());
        *daemon = listened;
    });
    probe_as_root(
        &mut nested(&world, json!({})),
        &[
            (&format!("call {SYS_mount} none /tmp tmpfs"), "EPERM"),
            (&format!("openat2 . . {O_PATH} 0 {IN_ROOT}"), "ENOSYS"),
            (&format!("call {SYS_mount} /usr /tmp 0 {}", MS_BIND | MS_REC), "ok"),
        ],
    );
}

fn no_namespace_leaves_a_set_id_file_a_capability_or_a_device(mode: Mode) {
    let world = World::new(mode);
    world.on_host("touch file control old; chmod 6755 old; mkdir lower upper work merged");
    let (create, unnamed) = (O_CREAT | O_WRONLY, O_TMPFILE | O_WRONLY);
    let overlay =
        format!("call {SYS_mount} none merged overlay 0 lowerdir=lower,upperdir=upper,workdir=work,userxattr");
    probe_as_root(
        &mut nested(&world, json!({})),
        &[
            (&format!("call {SYS_fchmodat} {AT_FDCWD} file 0o4755"), "EPERM"),
            (&format!("call {SYS_openat} {AT_FDCWD} new {create} 0o4755"), "EPERM"),
            (&format!("openat2 . new {create} 0o4755 {IN_ROOT}"), "ENOSYS"),
            (&format!("openat2 . . {unnamed} 0o4755 {IN_ROOT}"), "ENOSYS"),
            (&format!("openat2 . new {} 0o4755 {IN_ROOT}", create | O_PATH), "ENOSYS"),
            // A write clears the bits, whatever capabilities the namespace gives.
            ("write old", "ok"),
            ("set-capability file 1", "EINVAL"),
            ("set-capability file 2", "EPERM"),
            ("set-capability file 3", "EPERM"),
            (&format!("call {SYS_fsetxattr} fd:file security.capability zeros 20"), "EPERM"),
            (&format!("call {SYS_lsetxattr} file security.capability zeros 24"), "EPERM"),
            (&format!("call {SYS_SETXATTRAT}"), "ENOSYS"),
            (&format!("call {SYS_mknodat} {AT_FDCWD} node 0o20600"), "EPERM"),
            (&format!("call {SYS_renameat2} {AT_FDCWD} file {AT_FDCWD} moved {RENAME_WHITEOUT}"), "EPERM"),
            // It would copy set-id files and capabilities to `upper`, and make devices there as whiteouts.
            (&overlay, "EPERM"),
        ],
    );
    let read = |path| rustix::fs::getxattr(world.workspace.join(path), "security.capability", &mut [0; 24]);
    assert_eq!(read("file"), Err(rustix::io::Errno::NODATA));
    assert_eq!(world.on_host("find . -perm /6000 -o -type c -o -type b"), "");
    // The kernel alone refuses none of these.
    for action in ["set-capability control 2", "set-capability control 3", &overlay] {
        assert_eq!(world.on_host(&format!("{AS_ROOT} probe {action}")), "ok", "{action}");
    }
    assert!(read("control").is_ok());
}

fn only_harmless_filesystems_can_be_mounted(mode: Mode) {
    let world = World::new(mode);
    let mut wire = nested(&world, json!({}));
    let harmless = ["tmpfs", "proc", "devpts", "mqueue"].map(|kind| (kind, "ok"));
    let others = ["ramfs", "sysfs", "cgroup2", "cgroup", "binfmt_misc", "fuse"].map(|kind| (kind, "EPERM"));
    for (kind, answer) in harmless.into_iter().chain(others) {
        // The kernel ignores the magic number, and the high half.
        let flags = [0, MS_MGC_VAL, MS_MGC_VAL | MS_NOSUID | MS_NODEV | 1 << 32];
        let calls = flags.map(|flags| format!("probe call {SYS_mount} none $(mktemp -d) {kind} {flags}")).join(";");
        assert_eq!(wire.output(&format!("unshare -UrmpfinC sh -c '{calls}'")), [answer; 3].join("\n"), "{kind}");
    }
    for call in [SYS_fsopen, SYS_open_tree, SYS_move_mount, SYS_mount_setattr, SYS_clone3] {
        probe_as_root(&mut wire, &[(&format!("call {call} -1"), "ENOSYS")]);
    }
    // The setter mounts nothing for a process that could not.
    let tmpfs = format!("call {SYS_mount} none /tmp tmpfs");
    wire.probe(&[(&tmpfs, "EPERM")]);
    assert_eq!(wire.output(&format!("unshare -Ur probe {tmpfs}; {BWRAP} probe {tmpfs}")), "EPERM\nEPERM");
}

fn openat2_finds_what_it_would_outside(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir -p t/d; cd t; touch d/file; ln -s /d absolute; ln -s ../../d d/up; ln -s loop loop");
    let paths = "/ . /d/file ../../d absolute absolute/ absolute/file d/up/up/.. loop missing d/file/ d/file/x ''";
    let script = format!(
        "for flags in {O_PATH} {} {O_DIRECTORY}; do for path in {paths}; do
            echo $flags $path $(probe openat2 t \"$path\" $flags 0 {IN_ROOT}); done; done
        probe openat2 / proc/self/cwd {O_PATH} 0 {IN_ROOT}",
        O_PATH | O_NOFOLLOW
    );
    assert_eq!(nested(&world, json!({})).output(&script), world.on_host(&script));
}

/// A sandbox with each kind of guard.
fn guarded(world: &World) -> Wire {
    world.on_host("git init -q; mkdir private ../shown; echo dummy | tee .envrc secret private/key ../shown/file");
    nested(world, json!({ "filesystem": { "read": [world.top.join("shown")], "hide": ["secret", "private"] } }))
}

fn hidden_and_read_only_paths_stay_so(mode: Mode) {
    let world = World::new(mode);
    let mut wire = guarded(&world);
    for path in ["secret", "private", ".envrc", ".git/hooks", "../shown", "/run", "/proc/sys", "/proc", "/"] {
        probe_as_root(
            &mut wire,
            &[
                (&format!("call {SYS_umount2} {path} {MNT_DETACH}"), "EINVAL"),
                (&format!("call {SYS_mount} {path} /dev/shm 0 {MS_MOVE}"), "EINVAL"),
            ],
        );
    }
    for path in [".envrc", ".git/hooks", "../shown", "/usr", "/proc/sys", "/"] {
        for flags in [MS_REMOUNT, MS_REMOUNT | MS_BIND].map(|flags| flags | MS_NOSUID | MS_NODEV) {
            probe_as_root(&mut wire, &[(&format!("call {SYS_mount} 0 {path} 0 {flags}"), "EPERM")]);
        }
    }
    probe_as_root(
        &mut wire,
        &[
            // Without `MS_REC` it would leave the covers behind.
            (&format!("call {SYS_mount} . /dev/shm 0 {MS_BIND}"), "EINVAL"),
            (&format!("call {SYS_mount} 0 . 0 {}", MS_REMOUNT | MS_BIND), "EPERM"),
            ("write ../shown/file", "EROFS"),
            ("write .envrc", "EROFS"),
            ("write new", "ok"),
        ],
    );
    let script =
        "mount --rbind . /dev/shm; cat /dev/shm/new; cat secret private/key /dev/shm/secret /dev/shm/private/key";
    assert_eq!(wire.output(&format!("{AS_ROOT} sh -c '{script}' || true")), "probe");
}

fn guards_outlast_a_detached_root(mode: Mode) {
    let world = World::new(mode);
    let mut wire = guarded(&world);
    let attempts = [". rename .envrc moved", ". remove .envrc", ". rename .git moved", ". rename private moved"];
    for action in attempts.into_iter().chain([".git rename hooks moved", ".git remove config"]) {
        probe_as_root(&mut wire, &[(&format!("detached {action}"), "EBUSY")]);
    }
    // Some kernels put an empty stand-in where a detached mount was, so only the effects count.
    for action in ["write .envrc", "write .git/hooks/new", "write new", "print secret", "print private/key"] {
        assert!(!wire.output(&format!("{AS_ROOT} probe detached . {action}")).contains("dummy"), "{action}");
    }
    assert_eq!(world.on_host("test ! -e .git/hooks/new; cat .envrc new"), "dummy\nprobe");

    // So does a guard that is put back.
    world.on_host("git config user.name Host");
    eventually("the guard is back", || wire.output("test -L .git/config && echo link || true") == "link");
    probe_as_root(&mut wire, &[("detached .git remove config", "EBUSY")]);

    // A locked mount alone would not hold.
    let script = format!("mount --bind .envrc .envrc; {AS_ROOT} probe detached . remove .envrc");
    assert_eq!(world.on_host(&format!("{AS_ROOT} sh -ec '{script}'")), "ok");
}

fn so_do_those_of_a_later_grant(mode: Mode) {
    let world = world_after(mode, "mkdir $TOP/mnt; mount --bind $TOP/mnt /mnt");
    // One goes on the sandbox's root, and one in its /tmp.
    for (source, dir) in [("mnt", "/mnt".into()), ("later", world.top.join("later"))] {
        world.write(format!("{source}/guarded"), "");
        let (path, guards) = (dir.display(), json!({ "protect": [dir.join("guarded")] }));
        let mut wire = nested(&world, json!({ "filesystem": guards }));
        let id = wire.run("true")["sandbox_id"].take();
        wire.call("widen_sandbox", json!({ "sandbox_id": id, "write": [dir] }));
        wire.output(&format!("{BWRAP} --bind {path} {path} touch {path}/new"));
        probe_as_root(&mut wire, &[(&format!("detached {path} rename guarded moved"), "EBUSY")]);
    }
}

/// What `git_config_guard` gives up, and what is left.
fn a_key_that_an_older_namespace_writes_is_named(mode: Mode) {
    let world = World::new(mode);
    let inside = "echo >ready; read _ <go; printf \"[core]\\npager = planted\\n\" >>.git/config";
    let said = world.on_host(&format!(
        "git init -q; mkfifo ready go; sbx run --nested -- {AS_ROOT} sh -ec '{inside}' 2>&1 &
        timeout 120 cat ready; git config user.name Host; echo >go; wait $!"
    ));
    assert_eq!(world.on_host("git config core.pager"), "planted");
    contains(said, "core.pager");
}

fn no_namespace_reaches_init_or_the_daemon(mode: Mode) {
    let world = World::new(mode);
    let mut wire = nested(&world, json!({ "filesystem": { "write": [world.top.join("daemon")] } }));
    let setter = format!("$({AS_ROOT} mount -t tmpfs none /tmp; pgrep -nx sbx-chmod)");
    for process in ["1", "$PPID", &setter] {
        probe_as_root(
            &mut wire,
            &[
                (&format!("call {SYS_ptrace} {PTRACE_SEIZE} {process}"), "EPERM"),
                (&format!("open /proc/{process}/mem"), "EACCES"),
                (&format!("open /proc/{process}/root"), "EACCES"),
                (&format!("open /proc/{process}/ns/mnt"), "EACCES"),
            ],
        );
    }
    probe_as_root(
        &mut wire,
        &[
            ("listen", "EBUSY"),
            (&format!("call {SYS_setns} fd:/proc/self/ns/mnt"), "EPERM"),
            (&format!("call {SYS_umount2} ../daemon/api.sock {MNT_DETACH}"), "EINVAL"),
            ("detached ../daemon rename state moved", "EBUSY"),
            ("detached ../daemon remove api.sock", "EBUSY"),
        ],
    );
    assert_ne!(wire.output(&format!("{AS_ROOT} probe connect ../daemon/api.sock")), "ok");
    // A new /proc has no read-only mounts. What it lets a command set belongs to that command's own namespaces.
    let writable = "find /proc/sys /proc/sysrq-trigger /proc/irq /sys/fs/cgroup -type f -writable 2>/dev/null";
    let found = wire.output(&format!("unshare -Urmpf --mount-proc {writable} | grep -v ^/proc/sys/user/ || true"));
    let own = ["/proc/sys/kernel/ns_last_pid", "/proc/sys/kernel/pid_max"];
    assert!(found.lines().all(|path| own.contains(&path)), "{found}");
}

/// The pattern of runc's CVE-2019-5736.
fn no_command_can_change_the_daemons_executable(mode: Mode) {
    let world = World::new(mode);
    world.on_host("echo '#!/proc/self/exe --version' >planted; chmod +x planted; mkfifo pause; touch target");
    let mut wire = nested(&world, json!({}));
    // The dynamic linker waits at the pipe, so the process stays.
    let planted = json!({ "command": "./planted", "args": [], "env": { "LD_PRELOAD": "./pause" }, "wait": false });
    wire.call("run_command", planted);
    let file = format!("/proc/{}/exe", wire.output("until pgrep -x planted; do :; done"));
    // The mode that it has, so that a failure of this test does no harm.
    let same = world.on_host("stat -c 0o%a ../bin/sandboxd");
    let chmod = format!("call {SYS_fchmodat} {AT_FDCWD} {file} {same}");
    wire.probe(&[(&format!("open {file}"), "ok"), (&chmod, "EROFS")]);
    // Root of a user namespace cannot follow the link, but can inherit a descriptor.
    for call in [format!("0 /dev/fd/3 0 {}", MS_REMOUNT | MS_BIND), format!("/dev/fd/3 target 0 {MS_BIND}")] {
        probe_as_root(&mut wire, &[(&format!("call {SYS_mount} {call} 3<{file}"), "EINVAL")]);
    }
    let own = |name| std::fs::read_to_string(format!("/proc/{}/{name}", world.daemon.id())).unwrap();
    assert_eq!(own("comm"), "sandboxd\n");
    assert!(own("cmdline").starts_with(&format!("{}/bin/sandboxd\0--", world.top.display())));
}

#[test]
fn an_executable_that_stays_writable_rules_out_nesting_alone() {
    let uncopyable = "mount --bind --make-unbindable $TOP/bin $TOP/bin";
    let world = world_after(Mode::User, uncopyable);
    let spec = |nested| json!({ "workspace": world.workspace, "system": { "nested": nested } });
    world.connect().refuses("create_sandbox", spec(true), Unsupported, "on a read-only mount");
    world.connect().call("create_sandbox", spec(false));

    let world = world_after(Mode::User, &format!("{uncopyable}; mount -o remount,bind,ro $TOP/bin"));
    world.sandbox(json!({ "system": { "nested": true } })).0.output("unshare -Ur true");
}

fn the_configuration_can_forbid_nesting(mode: Mode) {
    let config = |uid| format!("[ceilings]\nnested = false\n[users.{uid}]\nnested = true\n");
    let world = World::with(mode, |daemon, top| configure(daemon, top, &config(OTHER)));
    let spec = json!({ "workspace": world.workspace, "system": { "nested": true } });
    world.connect().refuses("create_sandbox", spec, Denied, "configuration forbids `nested`");
    world.run(&[], "true").success();

    let world = World::with(mode, |daemon, top| configure(daemon, top, &config(mode.uid())));
    world.run(&["--nested"], "unshare -Ur true").success();
}

/// The reaper reads `status` to learn what `self` means in a nested `/proc`.
fn an_endless_status_file_does_not_hold_the_reaper(mode: Mode) {
    let world = World::new(mode);
    let mut wire = nested(&world, json!({}));
    let chmod = format!("exec probe call {SYS_fchmodat} {AT_FDCWD} /proc/self/cwd 0o2755");
    for (prelude, answer) in [("true", "ok"), ("mount --bind /proc/1/pagemap /proc/1/status", "ENOENT")] {
        assert_eq!(wire.output(&format!("unshare -Urmpf --mount-proc sh -ec '{prelude}; {chmod}'")), answer);
    }
}

fn a_timeout_ends_nested_namespaces(mode: Mode) {
    let world = World::new(mode);
    let mut wire = nested(&world, json!({}));
    let line = format!("setsid unshare -Urpf sleep 600 & while :; do {BWRAP} true; done");
    assert_eq!(wire.call("run_command", json!({ "command": line, "timeout_secs": 0.5 }))["timed_out"], true);
    assert_eq!(wire.output("pgrep -c 'sleep|bwrap|unshare' || true"), "0");
}
