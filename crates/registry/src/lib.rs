//! The registry helper: a confined process that downloads one image, by the OCI distribution specification.
//!
//! It can open no file. The worker gives it a descriptor for each layer, resolves names for it and loads certificates.
//! It only fetches: a store helper, which has no network, parses the image's documents. The worker uses what is public
//! here, none of which reads from the network.
//!
//! A request passes through `pull` (which source), `source` (one registry or mirror), `auth` and
//! `http`, in that order.

mod auth;
mod blob;
mod failure;
mod helper;
mod http;
pub mod limits;
pub mod messages;
mod pull;
mod retry;
pub mod settings;
mod source;

pub use helper::run;
