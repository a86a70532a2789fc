//! The network engine: the only way out of a sandbox's network namespace, and the only way in.
//!
//! An allowed name resolves, inside, to a stand-in address where the engine listens. Each connection to it is checked
//! and relayed over the host's network, with the rights of the process that the engine runs in. No packet is ever
//! forwarded, and the engine knows nothing of how the namespace was made.
//!
//! `host`, `rules`, `address` and `inspect` decide, and do no I/O. The other modules act.

mod address;
mod attempts;
mod dial;
mod dns;
mod engine;
mod fetch;
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod host;
mod inspect;
mod limits;
mod namespace;
mod ports;
mod proxy;
mod relay;
mod report;
mod rules;

pub use engine::{Engine, Options};
pub use namespace::{Family, Inside, NewSocket};
pub use ports::Port;
pub use report::Connection;
pub use rules::Rules;
