//! The size of everything that a sandbox can make its proxy hold.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// Entries of `allow`, `deny` and `hosts` together. Every lookup scans them.
pub const MAX_RULES: usize = 4096;
/// Pairs of address and port in `allow`. Each is a listener that is made before the first command.
pub const MAX_ADDRESS_ENTRIES: usize = 256;
/// Relayed connections and fetches of one sandbox. Twice what a package manager or a load test is likely to open.
pub const MAX_CONNECTIONS: usize = 1024;
/// Listeners inside one sandbox, and so its names too. The name that was used longest ago makes room.
pub const MAX_LISTENERS: usize = 1024;
/// Published ports of one sandbox.
pub const MAX_PUBLISHED: usize = 128;
/// Entries that `learn` remembers: half of what a profile may hold.
pub const MAX_LEARNED: usize = MAX_RULES / 2;
/// Connections to the resolver of one sandbox. Clients use TCP only when told to.
pub const MAX_DNS_CONNECTIONS: usize = 16;
/// Calls of `getaddrinfo` for one sandbox. Each holds one of the worker's threads, and cannot be cancelled.
pub const MAX_LOOKUPS: usize = 8;
/// A ClientHello or the head of a request, which is held back until it is whole. Servers take no more.
pub const MAX_HEAD: usize = 64 * 1024;
/// Requests at once on one HTTP/2 connection to a host that has a secret. Servers commonly take as many.
pub const MAX_STREAMS: u32 = 100;
/// A compressed gRPC message, which is held whole to be scrubbed. It is four times gRPC's own default.
pub const MAX_MESSAGE: usize = 16 << 20;
/// Connections to a sandbox's SSH agent. Each `ssh` has one while it logs in.
pub const MAX_AGENT_CONNECTIONS: usize = 64;
/// As in OpenSSH's agent.
pub const MAX_AGENT_MESSAGE: usize = 256 << 10;
/// A server's key or certificate with one signature, which is kept for as long as the connection to the agent.
pub const MAX_BINDING: usize = 16 << 10;
/// Different denials of one sandbox in a second. A port scan must not fill the audit log.
pub const MAX_DENIALS_A_SECOND: usize = 64;

/// For the rest of a ClientHello, of a request's head or of a DNS query over TCP.
pub const HEAD_TIME: Duration = Duration::from_secs(30);
/// For the lookup, the proxy and the connection together.
pub const DIAL_TIME: Duration = Duration::from_secs(30);

/// The most connections, and the most listeners, that this process has descriptors for. A connection holds up to six,
/// when both directions are stalled on a pipe.
pub(crate) fn descriptor_share() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| usize::try_from(limit / 8).ok()).unwrap_or(usize::MAX)
}
