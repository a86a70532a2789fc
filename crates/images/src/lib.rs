//! A user's images: the store, and the confined helper that unpacks layers into it.
//!
//! Everything here blocks. Only `helper` parses what comes from an image, and the worker hears of it through [`messages`].

mod digest;
mod helper;
pub mod limits;
pub mod messages;
pub mod pack;
pub mod select;
pub mod store;

pub use self::digest::{Digest, Hasher};
pub use self::helper::run;
