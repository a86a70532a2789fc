//! What lasts from one sandbox to the next in a user's state directory: each workspace's caches, and named homes.
//!
//! Everything here blocks, and runs with the caller's rights. Commands wrote the content, so no link in it is followed.

pub mod caches;
pub mod homes;
