//! Allow-listed egress, published ports and `fetch_url`.
//!
//! Each test has a network namespace of its own, with no way out. It holds the daemon, the servers and a name server.

mod bad_input;
mod clients;
mod fetch;
mod internet;
mod learn;
mod ports;
mod proxy;
mod refusals;
mod streams;
