//! A sandbox as its caller knows it: a [`Record`] of what it is, and a `State` that says whether it runs.
//!
//! It can outlive its processes. Each run of it is an [`crate::instance::Instance`].

mod added;
mod check;
mod create;
pub mod disk_meter;
mod entry;
mod findings;
mod lifecycle;
mod lineage;
mod origin;
mod overlay;
mod prepared;
mod record;
mod reload;
mod restoring;
mod scope;
mod snapshot;
mod state;
mod system;
mod table;
mod temporary;
mod widen;

pub use self::entry::{InUse, Sandbox};
pub use self::lifecycle::{Lease, Lifetime, Sandboxes};
pub use self::overlay::{Overlay, Overlays};
pub use self::prepared::{Prepared, resolve};
pub use self::record::Record;
pub use self::scope::{Restriction, Scope};
pub use self::system::Systems;
pub use self::temporary::Temporary;
