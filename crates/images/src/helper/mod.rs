//! The store helper: it answers one request of a worker's, confined to one directory, which is its `/`.

mod accounts;
mod archive;
mod attributes;
mod blob;
mod budget;
mod documents;
mod errors;
mod paths;
mod pax;
mod place;
mod settings;
mod tar_reader;
mod trim;
mod unpack;
mod walk;
mod whiteouts;
mod zstd;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{CWD, Mode};
use sandbox_core::helper::Unconfined;
use sandboxd_ipc::Channel;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_snapshots::{copy, measure};
use serde::Serialize;

use crate::messages::Request;
use crate::select::{self, Tree};

/// Runs as a store helper.
pub fn run(helper: Unconfined<'_>) -> io::Result<()> {
    rustix::process::umask(Mode::empty());
    let channel = Channel::<(), Request>::from(helper.confine()?.0);
    let (request, fds) = channel.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
    let (socket, files) = (channel.into(), Vec::from_iter(fds.into_iter().map(File::from)));
    let file = |index: usize| files.get(index).ok_or(io::ErrorKind::InvalidInput);
    match request {
        Request::Empty => answer(socket, walk::empty_root().step("delete stored files")),
        Request::Measure => answer(socket, walk::measure_root().step("measure stored files")),
        Request::MeasureEach(keys) => answer(socket, Ok(measure::layers(file(0)?.as_fd(), &keys))),
        Request::Copy(jobs) => answer(socket, copy::run(&Vec::from_iter(files.iter().map(AsFd::as_fd)), &jobs)),
        Request::ReadConfig(json) => answer(socket, documents::config(&json)),
        Request::ReadManifest(json, name) => answer(socket, documents::manifest(&json, name.as_deref())),
        Request::ReadSaved(json, name) => answer(socket, documents::saved_image(&json, &name)),
        Request::ReadArchive => answer(socket, archive::read(file(0)?, file(1)?)),
        Request::Unpack(request) => answer(socket, unpack::unpack(file(0)?.as_fd(), &request)),
        Request::Select(selection, room) => {
            answer(socket, select::pack(Tree::Image(&walk::open_directory(CWD, "/")?), &selection, file(0)?, room))
        }
        Request::Place(request) => answer(socket, place::place(file(0)?, &request)),
        Request::Trim(scaffolding) => answer(socket, trim::trim(&scaffolding)),
    }
}

fn answer<T: Serialize>(socket: OwnedFd, result: Result<T>) -> io::Result<()> {
    Channel::<Result<T>, ()>::from(socket).send(&result, &[])
}
