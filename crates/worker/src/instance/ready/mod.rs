//! Keeps, for each spec that was used lately, its policy and a ready sandbox: one in which nothing has run.
//!
//! A start takes the policy only if none of its inputs has changed. It takes a sandbox only if that has the same plan,
//! and the same files beneath its mounts. So it gets what it would have made itself.

mod entries;
mod pool;
mod renewal;

pub use self::pool::{Launch, Pool, Start};
pub use self::renewal::Renewal;
