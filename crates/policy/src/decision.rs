//! A policy that was resolved once, for each later sandbox of its spec until one of its [`inputs`] changes.
//!
//! It holds no descriptor, so it keeps no disk busy, no secret's value, and of the caller's variables only those that
//! commands get.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use sandbox_core::plan::MountKind;
use sandbox_core::sys;
use sandboxd_protocol::Result;
use sandboxd_protocol::spec::Spec;
use sandboxd_storage::caches::{self, Caches};

use crate::context::Context;
use crate::inputs::{self, Watcher};
use crate::policy::{Mapping, Policy};
use crate::secrets::{SecretValues, Secrets};
use crate::stored::STATE;
use crate::system::{self, OwnSystem};
use crate::worktrees::{self, Worktrees};
use crate::{environment, host_mounts};

#[derive(Debug)]
pub struct Decision {
    policy: Policy,
    /// What a search finds.
    pub worktrees: Worktrees,
    has_caches: bool,
    /// The two inputs that are no files, from before it was resolved.
    mount_changes: u64,
    total_memory: u64,
}

impl Decision {
    /// Resolves a policy, and has `watcher` watch its inputs. There is no decision if some cannot be watched, or if
    /// such a sandbox is never made ahead. This blocks.
    pub fn resolve(spec: &Spec, context: &Context, watcher: Watcher) -> Result<(Policy, Option<Self>)> {
        let (mount_changes, total_memory) = (host_mounts::changes(), sys::total_memory());
        let (resolved, is_watched) = inputs::record(watcher, || {
            let policy = Policy::new(spec, BTreeSet::new(), context, Mapping::Try)?;
            let is_wanted = inputs::is_recording() && policy.fingerprint.is_some();
            Result::Ok((is_wanted.then(|| worktrees::search(&policy.view, None, &mut |_| {})), policy))
        });
        let (worktrees, policy) = resolved?;
        let decision = worktrees.filter(|_| is_watched).zip(mount_changes).map(|(worktrees, mount_changes)| {
            let secrets = Secrets { values: SecretValues::default(), ..policy.secrets.clone() };
            let caller_env = policy.caller_env.with_variables(BTreeMap::new()).into();
            let system = policy.system.clone().map(|system| OwnSystem { image: None, ..system });
            let bare = Policy { sources: Vec::new(), caches: None, secrets, caller_env, system, ..policy.clone() };
            Self { policy: bare, worktrees, has_caches: policy.caches.is_some(), mount_changes, total_memory }
        });
        Ok((policy, decision))
    }

    /// The policy without its descriptors, its secrets' values and the caller's variables.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Whether nothing has been mounted or unmounted since. The watcher knows about the files.
    pub fn fits_the_mount_table(&self) -> bool {
        host_mounts::changes() == Some(self.mount_changes)
    }

    /// The policy for one more sandbox, but for its `sources`. `spec` equals the one that this was resolved for.
    ///
    /// It does not block. Whether the inputs are unchanged must be asked afterwards, when the caches are held.
    pub fn apply(&self, spec: &Spec, context: &Context) -> Option<Policy> {
        let mut policy = (sys::total_memory() == self.total_memory).then(|| self.policy.clone())?;
        if self.has_caches {
            policy.caches = Some(Arc::new(Caches::hold(Path::new(STATE), policy.cache_owner.as_ref()?)?));
        }
        if let Some(name) = policy.profile.get(|file| file.system.image.clone()) {
            let image = system::open_image(&name, context).ok()?;
            policy.fingerprint.as_ref()?.has_image(image.stamp).then_some(())?;
            policy.system.as_mut()?.image = Some(image);
        }
        let mut caller = policy.caller_env.with_variables(environment::variables(spec, context));
        if !policy.secrets.declared.is_empty() {
            policy.secrets = Secrets::find(&policy.profile, &spec.secret_values, &caller, &policy.view).ok()?;
            policy.secrets.remove_from(&mut caller.variables);
        }
        policy.caller_env = caller.into();
        Some(policy)
    }

    /// The plan's descriptors, unless a path no longer leads to the file that it did.
    ///
    /// It waits for no filesystem but the state directory's, and so also fails if a path has left the kernel's caches.
    pub fn open_sources(&self) -> Option<Vec<Arc<OwnedFd>>> {
        let Policy { plan, origins, cache_owner, fingerprint, .. } = &self.policy;
        let (flags, how) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED);
        let mut sources = Vec::new();
        for (mount, origin) in plan.mounts.iter().zip(origins.iter()) {
            let (at, (has_kept, has_host)) = match mount.kind {
                MountKind::Host { .. } => (origin.as_path(), (false, true)),
                MountKind::Cache { has_kept, has_host } => (origin.as_path(), (has_kept, has_host)),
                _ => continue,
            };
            if has_kept {
                sources.push(caches::kept_for(Path::new(STATE), cache_owner.as_ref()?, at)?);
            }
            if has_host {
                sources.push(rustix::fs::openat2(CWD, at, flags, Mode::empty(), how).ok()?);
            }
        }
        fingerprint.as_ref()?.has_sources(&sources).then(|| sources.into_iter().map(Arc::new).collect())
    }
}
