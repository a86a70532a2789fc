//! Wire types: network.
