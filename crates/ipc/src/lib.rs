//! Typed, bounded channels between our processes. The receiver trusts nothing that it is sent.
//!
//! [`Channel`] blocks, and is all that the privileged processes use. The rest needs the `runtime` feature.

#[cfg(feature = "runtime")]
mod async_channel;
mod channel;
#[cfg(feature = "runtime")]
mod json;
mod limits;
#[cfg(feature = "runtime")]
mod link;
#[cfg(feature = "runtime")]
#[allow(unsafe_code)]
mod sys;

pub use self::channel::Channel;
#[cfg(feature = "runtime")]
pub use self::{
    async_channel::AsyncChannel,
    json::Json,
    link::{CallId, Incoming, Link, Peer, ReplyTo},
    sys::watch,
};
