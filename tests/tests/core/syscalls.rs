//! The seccomp allow-list, both ways.

use std::os::unix::process::CommandExt;

use libc::*;
use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::json;

use crate::support::{Calls, probing};

in_every_mode!(
    calls_outside_the_list_are_refused,
    calls_that_ordinary_tools_need_are_allowed,
    no_call_leaves_a_set_id_file_or_a_device,
);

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
    const SYS_FCHMODAT2: i64 = 452;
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
