//! Says which layers and limits hold in a sandbox that has been launched.

use sandbox_core::plan::{Identity, Launched, Plan, Privilege};
use sandboxd_protocol::sandboxes::Enforced;
use sandboxd_protocol::spec::NetworkMode;

/// What the proxy adds, such as secrets, is left for the caller to fill in.
pub fn enforced(plan: &Plan, launched: &Launched, privilege: Privilege) -> Enforced {
    let optional = [("network", plan.network != NetworkMode::Host), ("user", privilege == Privilege::Rootless)];
    let namespaces = ["mount", "pid", "ipc", "uts", "cgroup"].map(|name| (name, true)).into_iter().chain(optional);
    Enforced {
        namespaces: namespaces.filter(|(_, is_used)| *is_used).map(|(name, _)| name.to_owned()).collect(),
        // A launcher answers only once these three are on and have been read back.
        seccomp: true,
        no_new_privs: true,
        capabilities_dropped: true,
        landlock: launched.landlock,
        uid: launched.uid,
        id_mapping: plan.identity == Identity::Reserved,
        network: plan.network,
        copy_on_write: plan.has_copy(),
        memory: launched.limits.memory,
        cpus: launched.limits.cpus,
        pids: launched.limits.pids,
        tmp: launched.tmp,
        secrets: Vec::new(),
        ask: plan.holds_connections,
        ssh_agent: plan.ssh_agent,
        nested: plan.nested,
        image: None,
        root: None,
        disk: None,
        given_up: if plan.nested { given_up(launched) } else { Vec::new() },
    }
}

/// `docs/nested.md` explains each word.
fn given_up(launched: &Launched) -> Vec<String> {
    let landlock = launched.landlock.map(|_| "landlock_files");
    let always = [
        "namespace_filter",
        "proc_masks",
        "own_file_modes",
        "tmp_limit",
        "terminal_limit",
        "namespace_quota",
        "git_config_guard",
    ];
    landlock.into_iter().chain(always).map(str::to_owned).collect()
}
