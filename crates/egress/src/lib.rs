//! The proxy helper: a confined process that is the only way out of a sandbox's network namespace, and the only way in.
//!
//! An allowed name resolves, inside, to a stand-in address where the proxy listens. Each connection to it is checked
//! and relayed over the host's network. No packet is ever forwarded. For a host that has a secret, `intercept` ends
//! the client's TLS and sends each request on itself.
//!
//! `host`, `rules`, `address`, `inspect` and `secrets` decide, and do no I/O. The worker uses what is public here, none
//! of which reads from a sandbox or from the network.

mod address;
mod agent_relay;
mod attempts;
mod certificates;
mod dial;
mod dns;
mod dns_message;
mod entry;
mod fetch;
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod helper;
mod host;
mod host_port;
mod inspect;
mod intercept;
mod learned;
pub mod limits;
pub mod lookups;
pub mod messages;
mod namespace;
pub mod outbound;
mod ports;
mod proxy;
mod quota;
mod refusal;
mod relay;
mod report;
mod rules;
pub mod secrets;
mod shared;
pub mod ssh_agent;
mod tls;
mod upstream;

pub use helper::run;
pub use host::Target;
pub use host_port::Port;
pub use learned::Learned;
pub use rules::Rules;
pub use upstream::Upstreams;
