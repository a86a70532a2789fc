//! Why the kernel refused a namespace or a mount, and what to do about it.

use std::io;
use std::path::Path;
use std::sync::OnceLock;

use sandboxd_protocol::{Error, ErrorKind};

const DOCKER: &str = "this is a container: start it with `--cap-add SYS_ADMIN --security-opt apparmor=unconfined \
    --security-opt systempaths=unconfined`, or with `--privileged`";

/// Explains a failure to make a namespace, or to use a new user namespace.
pub fn namespaces(step: &str, cause: io::Error) -> Error {
    let error = Error::io(step, cause);
    if error.is_errno("EAGAIN") || error.is_errno("ENOMEM") {
        return Error { kind: ErrorKind::LimitExceeded, ..error }
            .advise("the daemon is out of processes or memory; end some sandboxes");
    }
    let advice = if sysctl("user/max_user_namespaces") == Some(0) {
        "user namespaces are turned off: run `sudo sysctl user.max_user_namespaces=15000`, or run sandboxd as root"
    } else if error.is_errno("ENOSPC") {
        "a limit in /proc/sys/user is reached: end some sandboxes or raise it"
    } else if sysctl("kernel/unprivileged_userns_clone") == Some(0) {
        "user namespaces are for root only: run `sudo sysctl kernel.unprivileged_userns_clone=1`, or run sandboxd as root"
    } else if in_container() {
        DOCKER
    } else if sysctl("kernel/apparmor_restrict_unprivileged_userns") == Some(1) {
        "AppArmor restricts user namespaces: run sandboxd as root, or put `profile sandboxd /path/to/sandboxd \
        flags=(unconfined) { userns, }` in /etc/apparmor.d/sandboxd and load it with `sudo apparmor_parser -r`"
    } else {
        "user namespaces are forbidden here, as in a chroot or another sandbox: run sandboxd outside it, or as root"
    };
    Error { kind: ErrorKind::Unsupported, ..error }.advise(advice)
}

/// Explains a failure to mount `/proc`, which needs an existing one with nothing mounted over its files.
pub fn proc(cause: io::Error) -> Error {
    let advice = if in_container() {
        DOCKER
    } else {
        "part of this machine's /proc is covered by other mounts, so only root may mount another: run sandboxd as root"
    };
    Error { kind: ErrorKind::Unsupported, ..Error::io("mount /proc", cause) }.advise(advice)
}

fn sysctl(name: &str) -> Option<u64> {
    std::fs::read_to_string(Path::new("/proc/sys").join(name)).ok()?.trim().parse().ok()
}

/// Caches whether this is a container. A launcher cannot check later, since it no longer sees the host's files.
pub fn detect_container() {
    in_container();
}

fn in_container() -> bool {
    static FOUND: OnceLock<bool> = OnceLock::new();
    *FOUND.get_or_init(|| ["/.dockerenv", "/run/.containerenv"].iter().any(|marker| Path::new(marker).exists()))
}
