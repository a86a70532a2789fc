//! All that a worker and a registry helper say to each other. The worker trusts none of what it hears.

use std::net::IpAddr;

use sandboxd_images::messages::Descriptor;
use sandboxd_ipc::{Link, ReplyTo};
use sandboxd_protocol::Result;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::settings::Settings;

/// The helper's end.
pub(crate) type WorkerLink = Link<FromRegistry, ToRegistry>;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToRegistry {
    /// The first message.
    Start(Box<Settings>),
    /// Get the manifest or the index with this tag or digest.
    Manifest(String, ReplyTo<Result<Document>>),
    /// Answered with the image's configuration.
    Config(Descriptor, ReplyTo<Result<ByteBuf>>),
    /// An empty file comes with this. Answered once that holds the whole blob, with the right digest.
    Download(Descriptor, ReplyTo<Result<()>>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromRegistry {
    /// See [`sandboxd_egress::lookups::resolve`].
    Resolve(String, ReplyTo<Result<Vec<IpAddr>>>),
    /// See [`sandboxd_egress::lookups::trusted_certificates`].
    Certificates(ReplyTo<Result<Vec<ByteBuf>>>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Document {
    pub json: ByteBuf,
    /// Why mirrors were passed over for it.
    pub warnings: Vec<String>,
}
