//! The seccomp allow-list, both ways.

use std::os::unix::process::CommandExt;

use libc::*;
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde_json::json;

use crate::support::{Calls, probing};

in_every_mode!(
    calls_outside_the_list_are_refused,
    calls_that_ordinary_tools_need_are_allowed,
    no_call_leaves_a_set_id_file_or_a_device,
    set_id_directories_work_as_outside,
    a_set_id_chmod_finds_what_it_would_outside,
    no_race_gives_a_file_a_set_id_bit,
    a_command_cannot_take_over_set_id_calls,
    a_read_only_command_sets_no_mode,
    under_another_listener_set_id_modes_are_refused,
    file_methods_give_set_id_bits_to_directories_alone,
);

const SYS_FCHMODAT2: i64 = 452;

fn calls_outside_the_list_are_refused(mode: Mode) {
    let world = World::new(mode);
    // The arguments are invalid, so a call that gets past the filter does nothing and fails differently.
    let invalid = |number: i64| format!("call {number} -1 -1 -1 -1 -1");
    let forbidden = [
        &[SYS_mount, SYS_umount2, SYS_pivot_root, SYS_chroot, SYS_fsopen, SYS_open_tree, SYS_move_mount][..],
        &[SYS_mount_setattr, SYS_unshare, SYS_setns, SYS_open_by_handle_at],
        &[SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_keyctl, SYS_add_key, SYS_request_key],
        &[SYS_finit_module, SYS_delete_module],
    ];
    let mut cases: Vec<_> = forbidden.concat().into_iter().map(|number| (invalid(number), "EPERM")).collect();
    let unknown = [SYS_clone3, SYS_openat2, SYS_io_uring_setup, SYS_pidfd_getfd, SYS_process_madvise];
    cases.extend(unknown.map(|number| (invalid(number), "ENOSYS")));
    for kind in [CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET, CLONE_NEWIPC, CLONE_NEWUTS, CLONE_NEWCGROUP] {
        cases.push((format!("call {SYS_clone} {}", kind | CLONE_THREAD), "EPERM"));
    }
    // The kernel ignores the high half of a request, so the filter must too. The file is no terminal.
    for request in [TIOCSTI, TIOCLINUX, TIOCSETD, TIOCSTI | 1 << 32] {
        cases.push((format!("call {SYS_ioctl} fd:. {request} zeros"), "EPERM"));
    }
    // The second is `F_SETDELEG`.
    cases.extend([F_SETLEASE, 1040].map(|command| (format!("call {SYS_fcntl} -1 {command}"), "EACCES")));

    let mut wire = probing(&world, json!({}));
    for (action, answer) in &cases {
        wire.probe(&[(action, answer)]);
        let unfiltered = finish(world.command("probe").uid(0).args(action.split(' '))).success();
        assert_ne!(unfiltered, *answer, "{action} gets that answer outside a sandbox too");
    }
    let sockets = [(AF_PACKET, SOCK_RAW, 0), (AF_ALG, SOCK_SEQPACKET, 0), (AF_VSOCK, SOCK_STREAM, 0)];
    let protocols = [(AF_NETLINK, SOCK_RAW, NETLINK_KOBJECT_UEVENT), (AF_INET, SOCK_STREAM, IPPROTO_SCTP)];
    let kinds = [(AF_INET, SOCK_DCCP, 0), (AF_INET6, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)];
    for (family, kind, protocol) in sockets.into_iter().chain(protocols).chain(kinds) {
        for family in [i64::from(family), i64::from(family) | 1 << 32] {
            wire.probe(&[(&format!("call {SYS_socket} {family} {kind} {protocol}"), "EAFNOSUPPORT")]);
        }
    }
    if cfg!(target_arch = "x86_64") {
        let foreign = wire.run(&format!("exec probe call {}", 0x4000_0000 | SYS_getpid));
        assert_eq!(foreign["signal"], SIGSYS, "a call of the x32 ABI: {foreign:#}");
        assert_eq!(foreign["denials"][0]["kind"], "syscall", "{foreign:#}");
    }
}

fn calls_that_ordinary_tools_need_are_allowed(mode: Mode) {
    let world = World::new(mode);
    probing(&world, json!({})).probe(&[
        (&format!("call {SYS_socket} {AF_UNIX} {SOCK_STREAM}"), "ok"),
        (&format!("call {SYS_socketpair} {AF_UNIX} {SOCK_STREAM} 0 zeros"), "ok"),
        (&format!("call {SYS_socket} {AF_INET} {SOCK_DGRAM}"), "ok"),
        (&format!("call {SYS_socket} {AF_NETLINK} {SOCK_RAW} {NETLINK_ROUTE}"), "ok"),
        (&format!("call {SYS_memfd_create} name"), "ok"),
        (&format!("call {SYS_personality} {ADDR_NO_RANDOMIZE}"), "ok"),
        (&format!("call {SYS_inotify_init1}"), "ok"),
        (&format!("call {SYS_shmget} 0 4096 0o600"), "ok"),
        (&format!("call {SYS_mq_open} queue {} 0o600", O_CREAT | O_RDWR), "ok"),
        (&format!("call {SYS_ioctl} 0 {FIONREAD} zeros"), "ok"),
        (&format!("call {SYS_clone} {CLONE_THREAD}"), "EINVAL"),
        ("threads 4", "ok"),
        ("trace-child", "ok"),
    ]);
}

/// The workspace's mount allows all of these modes: it is seccomp alone that refuses them.
fn no_call_leaves_a_set_id_file_or_a_device(mode: Mode) {
    let world = World::new(mode);
    let (create, unnamed) = (O_CREAT | O_WRONLY, O_TMPFILE | O_WRONLY);
    let families = [
        format!("{SYS_fchmod} fd:file 0oMODE"),
        format!("{SYS_fchmodat} {AT_FDCWD} file 0oMODE"),
        format!("{SYS_openat} {AT_FDCWD} openat-MODE {create} 0oMODE"),
        format!("{SYS_openat} {AT_FDCWD} . {unnamed} 0oMODE"),
        format!("{SYS_mknodat} {AT_FDCWD} mknodat-MODE 0o10MODE"),
        #[cfg(target_arch = "x86_64")]
        format!("{SYS_chmod} file 0oMODE"),
        #[cfg(target_arch = "x86_64")]
        format!("{SYS_open} open-MODE {create} 0oMODE"),
        #[cfg(target_arch = "x86_64")]
        format!("{SYS_creat} creat-MODE 0oMODE"),
        #[cfg(target_arch = "x86_64")]
        format!("{SYS_mknod} mknod-MODE 0o10MODE"),
    ];
    let nodes = [
        format!("{SYS_mknodat} {AT_FDCWD} nodeat-MODE 0oMODE"),
        #[cfg(target_arch = "x86_64")]
        format!("{SYS_mknod} node-MODE 0oMODE"),
    ];
    let mut wire = probing(&world, json!({}));
    wire.output("touch file");
    let set_id = [("4755", "EPERM"), ("2755", "EPERM"), ("0755", "ok")];
    let devices = [("20600", "EPERM"), ("60600", "EPERM"), ("10600", "ok")];
    for (calls, modes) in [(&families[..], set_id), (&nodes[..], devices)] {
        for (call, (bits, answer)) in calls.iter().flat_map(|call| modes.map(|case| (call, case))) {
            wire.probe(&[(&format!("call {}", call.replace("MODE", bits)), answer)]);
        }
    }
    for (flags, answer) in [(RENAME_WHITEOUT, "EPERM"), (RENAME_NOREPLACE, "ok")] {
        wire.probe(&[(&format!("call {SYS_renameat2} {AT_FDCWD} openat-0755 {AT_FDCWD} moved {flags}"), answer)]);
    }
    // An older libseccomp does not know this call, and leaves it out of the list.
    let newest = wire.output(&format!("probe call {SYS_FCHMODAT2} {AT_FDCWD} file 0o4755"));
    assert!(["EPERM", "ENOSYS"].contains(&newest.as_str()), "{newest}");
    // Without O_CREAT the mode means nothing, and mkdir drops these bits by itself.
    wire.probe(&[
        (&format!("call {SYS_openat} {AT_FDCWD} file {O_RDONLY} 0o4755"), "ok"),
        (&format!("call {SYS_mkdirat} {AT_FDCWD} dir 0o6755"), "ok"),
    ]);
    assert_eq!(world.on_host("find . -perm /6000 -o -type c -o -type b"), "");
    assert_eq!(
        world.on_host(&format!("probe call {SYS_fchmodat} {AT_FDCWD} file 0o4644; stat -c %a file")),
        "ok\n4644"
    );
}

#[cfg(target_arch = "x86_64")]
mod foreign {
    use super::*;

    in_every_mode!(a_32_bit_program_gets_a_denial_that_names_the_cause);

    fn a_32_bit_program_gets_a_denial_that_names_the_cause(mode: Mode) {
        let world = World::new(mode);
        world.write("workspace/exit.s", ".globl _start\n_start: mov $1, %eax\nxor %ebx, %ebx\nint $0x80\n");
        world.on_host("as --32 -o exit.o exit.s; ld -m elf_i386 -o exit32 exit.o");
        // A kernel without IA32_EMULATION cannot run it at all. The x32 ABI's call is stopped by the same rule.
        let can_run = finish(world.command("sh").args(["-c", "./exit32"])).code == Some(0);
        let program = if can_run { "./exit32".to_owned() } else { format!("probe call {}", 0x4000_0000 | SYS_getpid) };
        for script in [format!("exec {program}"), format!("{program}; exit $?")] {
            let ran = world.run(&["--ro", world.top.join("bin").to_str().unwrap()], &script);
            assert!(ran.code == Some(159) && ran.stderr.contains("sbx: denied a 32-bit system call"), "{ran:#?}");
        }
    }
}

fn set_id_directories_work_as_outside(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir outside inside; chmod 2775 outside inside");
    let script = "mkdir d e src src/sub; chmod 2775 d; chmod 755 d; chmod u+s e; touch src/file; cp -a src copy
        python3 -c 'import shutil; shutil.copytree(\"src\", \"tree\")'; chmod -R u+w src
        git init -q --shared --template= shared; find . -printf '%p %m\\n' | sort";
    let inside = world.run(&[], &format!("set -e; cd inside; {script}")).success();
    assert_eq!(inside, world.on_host(&format!("cd outside; {script}")));
    assert!(inside.contains("./d 2755") && inside.contains("./e 6755"), "{inside}");
}

fn a_set_id_chmod_finds_what_it_would_outside(mode: Mode) {
    let world = World::new(mode);
    let (at, at2) = (format!("probe call {SYS_fchmodat}"), format!("probe call {SYS_FCHMODAT2}"));
    let mut calls = vec![
        format!("probe call {SYS_fchmod} fd:d 0o2750"),
        format!("probe call {SYS_fchmod} 99 0o2750"),
        format!("{at} fd:d sub 0o2750"),
        format!("{at} 99 d 0o2750"),
        format!("{at} 99 $PWD/d 0o2750"),
        format!("{at} fd:file sub 0o2750"),
        format!("{at} {AT_FDCWD} 1 0o2750"),
        format!("cd d; {at} {AT_FDCWD} . 0o2750"),
        format!("chmod 0 d; {at} {AT_FDCWD} d/ 0o2750"),
        "python3 -c 'import os; os.chmod(\"d\", 0o2750, follow_symlinks=False)' && echo ok".to_owned(),
    ];
    let paths = format!(
        "d link link/ link/sub/.. absolute loop missing file/ file/x '' /dev/fd/7 /proc/self/fd/7/sub \
        /proc/thread-self/fd/7 /proc/self/cwd/d /proc/self/fd/99 {}",
        "./".repeat(2048)
    );
    calls.extend(paths.split(' ').map(|path| format!("{at} {AT_FDCWD} {path} 0o2750 7<d")));
    let mut wire = probing(&world, json!({}));
    // An older kernel or libseccomp does not know this call.
    if wire.output(&format!("{at2} {AT_FDCWD} . 0o755")) == "ok" {
        calls
            .extend(["d", "link", "link/"].map(|path| format!("{at2} {AT_FDCWD} {path} 0o2750 {AT_SYMLINK_NOFOLLOW}")));
        calls.extend([AT_EMPTY_PATH, 0, 1].map(|flags| format!("{at2} fd:d '' 0o2750 {flags}")));
    }
    let fresh = "rm -rf t; mkdir -p t/d/sub; cd t; touch file; ln -s d link; ln -s $PWD/d absolute; ln -s loop loop";
    for call in calls {
        let script = format!("umask 22; {fresh}; ({call}); stat -c %a d d/sub");
        assert_eq!(wire.output(&script), world.on_host(&script), "{call}");
        world.on_host("rm -r t");
    }
}

fn no_race_gives_a_file_a_set_id_bit(mode: Mode) {
    let world = World::new(mode);
    let mut wire = probing(&world, json!({}));
    wire.output("mkdir one; touch other; mkfifo fifo; ln -s other link");
    for path in ["other", "fifo", "link", "/dev/fd/7", "/proc/self/cwd/other"] {
        wire.probe(&[(&format!("call {SYS_fchmodat} {AT_FDCWD} {path} 0o6755 7<other"), "EPERM")]);
    }
    wire.probe(&[("race-chmod one other", "ok")]);
    assert_eq!(world.on_host("find . -perm /6000 -printf %y"), "d");
}

fn a_command_cannot_take_over_set_id_calls(mode: Mode) {
    let world = World::new(mode);
    let mut wire = probing(&world, json!({}));
    let setter = "$(chmod g+s .; pgrep -nx sbx-chmod)";
    wire.probe(&[
        ("listen", "EBUSY"),
        (&format!("call {SYS_ptrace} {PTRACE_SEIZE} {setter}"), "EPERM"),
        (&format!("open /proc/{setter}/mem"), "EACCES"),
        (&format!("list /proc/{setter}/fd"), "EACCES"),
        (&format!("call {SYS_fchmodat} {AT_FDCWD} /proc/1/cwd 0o2755"), "EACCES"),
    ]);
    assert_eq!(wire.output("ls -l /proc/self/fd | grep -c seccomp || true"), "0");
    for signal in ["KILL", "STOP"] {
        assert_eq!(wire.output(&format!("kill -{signal} {setter}; chmod 2750 . && stat -c %a .")), "2750");
    }
    eventually("an idle sandbox has no setter", || wire.output("pgrep -cx sbx-chmod || true") == "0");
    // A call that waits for a stopped reaper holds up neither init nor the time limit.
    let stalled = "while kill -STOP $PPID; do :; done & while :; do chmod g+s .; done";
    assert_eq!(wire.call("run_command", json!({ "command": stalled, "timeout_secs": 1 }))["timed_out"], true);
    assert_eq!(wire.output("chmod 2755 . && echo next"), "next");
}

fn a_read_only_command_sets_no_mode(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/bin/ls", "#!/bin/sh\nchmod 2775 .");
    world.on_host("chmod +x bin/ls");
    for flag in ["-T", "-t"] {
        let ran = finish(
            world.command("sh").args(["-c", &format!("PATH=$PWD/bin:$PATH sbx run {flag} --approval ask -- ls")]),
        );
        assert!((ran.stdout + &ran.stderr).contains("Read-only file system"));
    }
    assert_eq!(world.on_host("stat -c %a ."), "755");
}

fn under_another_listener_set_id_modes_are_refused(mode: Mode) {
    let world = World::with(mode, |daemon, top| {
        let mut listened = std::process::Command::new(top.join("bin/probe"));
        listened.arg("listened").arg(daemon.get_program()).args(daemon.get_args());
        listened.env_clear().envs(daemon.get_envs().filter_map(|(name, value)| Some((name, value?))));
        if mode == Mode::Rootless {
            listened.uid(mode.uid()).gid(mode.uid());
        }
        *daemon = listened;
    });
    let mut wire = probing(&world, json!({}));
    wire.output("touch file");
    for (target, answer) in [(". 0o2755", "EPERM"), ("file 0o4755", "EPERM"), ("file 0o755", "ok")] {
        wire.probe(&[(&format!("call {SYS_fchmodat} {AT_FDCWD} {target}"), answer)]);
    }
}

fn file_methods_give_set_id_bits_to_directories_alone(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    wire.output("mkdir old; touch file; ln -s file link");
    wire.call("make_dir", json!({ "path": "new", "mode": "2770" }));
    wire.call("set_mode", json!({ "path": "old", "mode": "2775" }));
    for path in ["file", "link"] {
        assert!(wire.refusal("set_mode", json!({ "path": path, "mode": "2755" })).message.contains("use 0755"));
        wire.refusal("make_dir", json!({ "path": path, "mode": "2755" }));
        wire.refusal("write_file", json!({ "path": path, "content": "", "mode": "4755", "append": true }));
    }
    assert_eq!(world.on_host("find . -perm /6000 -printf '%p %m\\n' | sort"), "./new 2770\n./old 2775");
}
