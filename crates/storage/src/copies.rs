//! Measures the stored changes of copy-on-write sandboxes. `sandboxd-layers` owns them, and nothing here changes them.

use std::io;
use std::path::Path;

use sandboxd_layers::base;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use crate::beneath::Status;
use crate::item::{Item, Kind};
use crate::measure;
use crate::slot::Slot;

pub const CHANGES: &str = "changes";

pub fn list(state: &Path) -> Result<Vec<Item>> {
    Slot::all(state.join(CHANGES)).and_then(|copies| copies.map(|copy| item(&copy?)).collect()).step("list the copies")
}

pub fn bases(state: &Path) -> Result<Vec<(Option<String>, Vec<String>)>> {
    let base = |copy: io::Result<Slot>| copy.and_then(|copy| Ok((Some(copy.name()), base::read(&copy)?)));
    Slot::all(state.join(CHANGES)).and_then(|copies| copies.map(base).collect()).step("list the copies")
}

fn item(copy: &Slot) -> io::Result<Item> {
    // Each mount of the overlay changes its work directory.
    let used = [Some(Status::of(copy)?), Status::at(copy, "upper")?, Status::at(copy, "work")?];
    Ok(Item {
        kind: Kind::Copy,
        name: copy.name(),
        bytes: measure::tree(copy, ".", measure::allocated),
        last_used: used.iter().flatten().map(Status::modified_time).fold(std::time::UNIX_EPOCH, Ord::max),
        is_in_use: copy.is_in_use()?,
    })
}
