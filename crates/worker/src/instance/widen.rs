//! Gives a running sandbox more paths, and checks new hosts. Calls for one sandbox must not overlap, and none may be cancelled.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use sandbox_core::launcher::{Remount, Unfinished};
use sandboxd_policy::Context;
use sandboxd_policy::widen::Widening;
use sandboxd_protocol::error::Context as _;
use sandboxd_protocol::sandboxes::Enforced;
use sandboxd_protocol::{Error, Result};

use super::running::Instance;
use super::{remounter, root_entries};
use crate::{blocking, deadline, limits};

impl Instance {
    /// [`Self::enforced`] is as of the launch. A sandbox that had no network has an allow-list once it is given a host.
    pub fn enforced_now(&self) -> Enforced {
        Enforced { network: self.network.mode(), ..self.enforced.clone() }
    }

    /// Whether a new start with these hosts would also reach those of its built-in profile, as it does not now.
    pub fn would_uncover_hosts(&self, allow: &[String]) -> bool {
        !allow.is_empty() && self.paths.get().lacks_built_in_hosts()
    }

    /// Refuses hosts that [`super::network::Network::widen`] would, or that could not be stored.
    pub fn check_hosts(&self, allow: &[String], hosts: &BTreeMap<String, String>) -> Result<()> {
        self.network.widened(allow, hosts)?;
        if (self.enforced.copy_on_write || self.user.is_some()) && self.would_uncover_hosts(allow) {
            return Err(Error::unsupported(
                "this sandbox has network.mode `none` under a profile that lists hosts, and with an allow-list it would \
                reach those too when it starts again; create a sandbox with `--allow`",
            ));
        }
        Ok(())
    }

    /// Opens the paths, and changes nothing. `None` if it has them all.
    pub async fn plan_paths(
        &self,
        context: Arc<Context>,
        read: Vec<String>,
        write: Vec<String>,
    ) -> Result<Option<Widening>> {
        let (paths, caller, abi) = (self.paths.get(), self.caller_env.clone(), self.enforced.landlock);
        let plan = blocking::run(move || paths.widen((&read, &write), &caller, &context, abi));
        let late = || Err(Error::busy("the paths did not open in time; a filesystem may be hung"));
        deadline::within(limits::START_DEADLINE, plan).await.unwrap_or_else(late)
    }

    /// When this returns, commands see the paths. It returns warnings.
    pub async fn add_paths(&self, mut widening: Widening) -> Result<Vec<String>, Unfinished> {
        let mounts = self.handles.get().ok_or_else(|| Error::not_found("the sandbox has ended; create another"))?;
        self.forget_decision();
        let request = &widening.request;
        let places = Vec::from_iter(request.places().map(Path::to_owned));
        places.iter().for_each(|path| self.strays.lock().expect(path));
        self.stored.skip(&places).await;

        for (path, entry) in &request.points {
            let made = root_entries::make_point(self.root.as_fd(), path, *entry);
            made.step_with(|| format!("make a place for {}", path.display()))?;
        }
        let grant = Remount::Grant(Box::new(request.subtrees.clone()));
        // A command can plant a link as soon as the first mount is there, so the view has them all beforehand.
        let before = self.paths.get();
        self.paths.set(widening.paths.in_doubt().into());
        let mounted = remounter::ask(&self.supervisor, &self.init, &mounts, &grant, &request.sources).await;
        if let Err(unchanged @ Unfinished::Unchanged(_)) = mounted {
            self.paths.set(before);
            self.placeholders.search_again();
            return Err(unchanged);
        }
        // The mounts are there for good, so they are recorded whatever fails from here on.
        for (path, target) in request.links.iter().filter(|_| mounted.is_ok()) {
            if let Err(cause) = root_entries::put_link(self.root.as_fd(), path, target) {
                let error = Error::io(format!("make the link {}", path.display()), cause);
                widening.warnings.push(format!("{error}; commands can use {}", target.display()));
            }
        }
        if let Some(home) = widening.named_home.take() {
            let mut guards = blocking::run(move || Ok(home.guards())).await.unwrap_or_default();
            guards.retain(|guard| widening.replaces(guard.subject()));
            widening.guards.extend(guards);
        }
        let is_replaced = |path: &Path| mounted.is_ok() && widening.replaces(path);
        self.path_checks.replace(is_replaced, &widening.granted, &widening.guards);
        self.placeholders.search_again();
        mounted?;
        self.paths.set(widening.paths.into());
        Ok(widening.warnings)
    }
}
