//! Pulling, importing, building, listing and removing images.

mod bad_input;
mod build;
mod faults;
mod formats;
mod handmade;
mod pull;
mod store;
mod stored;
mod trees;
