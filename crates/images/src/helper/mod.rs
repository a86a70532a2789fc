//! The store helper: it answers one request of a worker's, confined to one directory, which is its `/`.

mod documents;
mod walk;

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::Mode;
use sandbox_core::helper::Unconfined;
use sandboxd_ipc::Channel;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::Serialize;

use crate::messages::Request;

/// Runs as a store helper.
pub fn run(helper: Unconfined<'_>) -> io::Result<()> {
    rustix::process::umask(Mode::empty());
    let channel = Channel::<(), Request>::from(helper.confine()?.0);
    let (request, _fds) = channel.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
    let socket = channel.into();
    match request {
        Request::Empty => answer(socket, walk::empty_root().step("delete stored files")),
        Request::Measure => answer(socket, walk::measure_root().step("measure stored files")),
        Request::ReadConfig(json) => answer(socket, documents::config(&json)),
        Request::ReadManifest(json, name) => answer(socket, documents::manifest(&json, &name)),
        Request::ReadSaved(json, name) => answer(socket, documents::saved_image(&json, &name)),
        Request::ReadArchive | Request::Unpack(_) => answer::<()>(socket, Err(Error::unsupported("not built yet"))),
    }
}

fn answer<T: Serialize>(socket: OwnedFd, result: Result<T>) -> io::Result<()> {
    Channel::<Result<T>, ()>::from(socket).send(&result, &[])
}
