//! Typed, bounded channels between our processes. The receiver trusts nothing that it is sent.
//!
//! [`Channel`] blocks, and is all that the privileged processes use. The rest needs the `runtime` feature.

#[cfg(feature = "runtime")]
mod async_channel;
mod channel;
mod limits;
#[cfg(feature = "runtime")]
#[allow(unsafe_code)]
mod sys;

#[cfg(feature = "runtime")]
pub use self::async_channel::AsyncChannel;
pub use self::channel::Channel;
#[cfg(feature = "runtime")]
pub use self::sys::watch;
