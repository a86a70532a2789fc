//! A policy that was resolved once, with the watches that tell whether it still holds.

use std::sync::Arc;

use sandboxd_policy::{Context, Decision, Policy};
use sandboxd_protocol::Result;
use sandboxd_protocol::spec::Spec;

use super::inotify::{Inotify, Subscription, Urgency};

pub struct Decided {
    pub decision: Decision,
    inputs: Arc<Subscription>,
}

impl Decided {
    /// As [`Decision::resolve`]. This blocks.
    pub(super) fn resolve(
        spec: &Spec,
        context: &Context,
        inotify: &Arc<Inotify>,
    ) -> Result<(Policy, Option<Arc<Self>>)> {
        let inputs = Arc::new(inotify.subscribe(Urgency::Idle));
        let watcher = inputs.clone();
        let (policy, decision) =
            Decision::resolve(spec, context, Box::new(move |path, interest| watcher.watch(path, interest)))?;
        Ok((policy, decision.map(|decision| Arc::new(Self { decision, inputs }))))
    }

    /// Whether resolving it now would give the same. This never waits for a filesystem.
    pub fn holds(&self) -> bool {
        self.inputs.count() == Subscription::FIRST_COUNT && self.decision.fits_the_mount_table()
    }

    /// Returns soon after one of its files has changed, or when it is dropped.
    pub(super) fn changed(&self) -> impl Future<Output = ()> + use<> {
        self.inputs.changed_since(Subscription::FIRST_COUNT)
    }
}
