//! The proxy helper: a confined process that is the only way out of a sandbox's network namespace, and the only way in.
//!
//! An allowed name resolves, inside, to a stand-in address where the proxy listens. Each connection to it is checked
//! and relayed over the host's network. No packet is ever forwarded.
//!
//! `host`, `rules`, `address` and `inspect` decide, and do no I/O. The worker uses [`Rules`], [`Port`], [`Learned`],
//! [`lookups`] and [`messages`], none of which reads from the network.

mod address;
mod attempts;
mod dial;
mod dns;
mod fetch;
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod helper;
mod host;
mod host_port;
mod inspect;
mod learned;
pub mod limits;
pub mod lookups;
pub mod messages;
mod namespace;
mod ports;
mod proxy;
mod quota;
mod refusal;
mod relay;
mod report;
mod rules;
mod shared;
mod upstream;

pub use helper::run;
pub use host_port::Port;
pub use learned::Learned;
pub use rules::Rules;
pub use upstream::Upstreams;
