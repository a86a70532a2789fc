//! Says which layers and limits hold in a sandbox that has been launched.

use sandbox_core::plan::{Identity, Launched, Plan, Privilege};
use sandboxd_policy::system::OwnSystem;
use sandboxd_protocol::sandboxes::{Enforced, RootInside};
use sandboxd_protocol::spec::NetworkMode;

/// What the proxy adds, such as secrets, is left for the caller to fill in.
pub fn enforced(plan: &Plan, system: Option<&OwnSystem>, launched: &Launched, privilege: Privilege) -> Enforced {
    let optional = [
        ("network", plan.network != NetworkMode::Host),
        ("user", privilege == Privilege::Rootless || system.is_some()),
    ];
    let namespaces = ["mount", "pid", "ipc", "uts", "cgroup"].map(|name| (name, true)).into_iter().chain(optional);
    Enforced {
        namespaces: namespaces.filter(|(_, is_used)| *is_used).map(|(name, _)| name.to_owned()).collect(),
        // A launcher answers only once these are on and have been read back.
        seccomp: true,
        no_new_privs: launched.no_new_privs,
        capabilities_dropped: system.is_none(),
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
        image: system.and_then(|system| Some(system.image.as_ref()?.id.clone())),
        root: system.map(|system| if system.ids.range.is_some() { RootInside::Range } else { RootInside::Emulated }),
        disk: None,
        given_up: if plan.nested {
            given_up(launched)
        } else {
            system.and(launched.landlock).map(|_| "landlock_read_only".to_owned()).into_iter().collect()
        },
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
