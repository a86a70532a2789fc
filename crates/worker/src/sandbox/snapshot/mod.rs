//! Takes a snapshot of a sandbox, restores one, and forks a sandbox.

mod fork;
mod restore;
mod save;
mod temporary;

use sandboxd_policy::Mapping;
use sandboxd_protocol::{Error, Result};

use super::entry::Sandbox;
use super::lifecycle::Sandboxes;
use super::origin::Outline;
use super::prepared;

impl Sandboxes {
    async fn outline(&self, sandbox: &Sandbox) -> Result<Outline> {
        if sandbox.is_removed() {
            return Err(sandbox.has_ended_error());
        }
        sandbox.check_rules()?;
        let (spec, context) = (&sandbox.record.spec, &self.context);
        match sandbox.running() {
            Some(instance) => Outline::new(spec, (&instance.profile, &instance.plan, &instance.view()), context),
            None => {
                let policy = prepared::resolve_again(context, sandbox, Mapping::Try).await?;
                Outline::new(spec, (&policy.profile, &policy.plan, &policy.view), context)
            }
        }
    }
}

/// Fails if a new start would have wider rules than the sandbox has now.
fn check_repeatable(sandbox: &Sandbox) -> Result<()> {
    if sandbox.record.added.lock().uncovers_hosts {
        return Err(Error::unsupported(
            "this sandbox was given hosts under a profile that lists others, and a new start would reach those too; \
            take a snapshot, and create a sandbox from it with `--from` and `--allow`",
        ));
    }
    Ok(())
}

fn advise_on_room(error: Error) -> Error {
    if sandboxd_layers::is_disk_full(&error) {
        return error.advise("make room in the state directory: `sbx df` shows what takes it");
    }
    error
}
