//! A command's `resources`: checks them, and says which of them the daemon's own ceilings have cut.

use sandboxd_init::messages::{self, Cut};
use sandboxd_protocol::processes::{Resource, Resources};
use sandboxd_protocol::sandboxes::Enforced;
use sandboxd_protocol::{Error, Result};

/// As in the kernel's default set of processors.
const MOST_CPUS: usize = 1024;

/// So many descriptors or processes that a higher limit is only a way to say "enough".
const PLENTY: u64 = 16 << 10;

pub fn check(Resources { limits, nice, cpus }: &Resources) -> Result<()> {
    for (index, limit) in limits.iter().enumerate() {
        let fault = if limits[..index].iter().any(|earlier| earlier.resource == limit.resource) {
            "is given twice"
        } else if limit.soft.unwrap_or(u64::MAX) > limit.hard.unwrap_or(u64::MAX) {
            "has a `soft` above its `hard`; give both"
        } else {
            continue;
        };
        let name = format!("{:?}", limit.resource).to_lowercase();
        return Err(Error::invalid(format!("resources.limits: `{name}` {fault}")));
    }
    if nice.is_some_and(|nice| !(-20..=19).contains(&nice)) {
        return Err(Error::invalid("resources.nice must be from -20 to 19"));
    }
    if cpus.len() > MOST_CPUS || cpus.iter().any(|cpu| *cpu as usize >= MOST_CPUS) {
        return Err(Error::invalid(format!("resources.cpus are numbers below {MOST_CPUS}, each given once")));
    }
    Ok(())
}

pub fn for_reaper(resources: &Resources) -> messages::Resources {
    let Resources { limits, nice, cpus } = resources.clone();
    messages::Resources { limits, nice, cpus }
}

/// One warning for the cuts that matter. A login and a service differ in many defaults, and those get none.
pub fn warnings(asked: &Resources, cuts: &[Cut], enforced: &Enforced) -> Vec<String> {
    // A system daemon's priority is its administrator's choice. A user's own has that of whichever command started it.
    let is_users_own = enforced.namespaces.iter().any(|name| name == "user");
    let describe = |cut: &Cut| match *cut {
        Cut::Limit(resource, given) => {
            let wanted = asked.limits.iter().find(|limit| limit.resource == resource)?.soft.unwrap_or(u64::MAX);
            let (flag, unit) = ulimit_flag(resource)?;
            // Commands get three quarters of the daemon's descriptors, which is no news to a caller with the same limit.
            let is_slight = resource == Resource::Nofile && given >= wanted - wanted / 4;
            let is_plenty = matches!(resource, Resource::Nofile | Resource::Nproc) && given >= PLENTY;
            (!is_slight && !is_plenty).then(|| format!("`ulimit -{flag} {}`", given / unit))
        }
        Cut::Nice(given) => (asked.nice != Some(0) || is_users_own).then(|| format!("niceness {given}")),
        Cut::Cpus => Some("other processors than were asked for".to_owned()),
    };
    // No more than a reaper can truthfully report.
    let described: Vec<String> = cuts.iter().take(asked.limits.len() + 2).filter_map(describe).collect();
    let warning = || {
        format!(
            "the command runs with {}, as it gets no more than the daemon has; start `sandboxd` again with more \
            (one that was started on demand has what its first caller had)",
            described.join(" and ")
        )
    };
    Vec::from_iter((!described.is_empty()).then(warning))
}

/// For the limits that can change a command's result: bash's flag, and its unit.
fn ulimit_flag(resource: Resource) -> Option<(char, u64)> {
    match resource {
        Resource::As => Some(('v', 1024)),
        Resource::Core => Some(('c', 1024)),
        Resource::Cpu => Some(('t', 1)),
        Resource::Data => Some(('d', 1024)),
        Resource::Fsize => Some(('f', 1024)),
        Resource::Nofile => Some(('n', 1)),
        Resource::Nproc => Some(('u', 1)),
        Resource::Stack => Some(('s', 1024)),
        _ => None,
    }
}
