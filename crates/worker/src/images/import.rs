//! Imports what is at a path of the caller's: an image in a directory or an archive, or a root filesystem in either.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use sandbox_core::control::Settings;
use sandbox_core::plan::Privilege;
use sandboxd_images::Digest;
use sandboxd_images::messages::{ARCHITECTURE, Archive, Config, Extent, LAYOUT_MARKER, Request};
use sandboxd_images::pack::{Renumbering, pack};
use sandboxd_images::store::{Addition, NewImage};
use sandboxd_policy::STATE;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::images::{ImageInfo, Reference};
use sandboxd_protocol::{Error, Result};

use super::add::{self, Blob};
use super::layout::Layout;
use super::staging::Staging;
use crate::{blocking, limits};

enum Source {
    Layout(OwnedFd),
    RootDirectory(OwnedFd),
    /// With its size, and a text that changes if the file does.
    Tar(File, u64, String),
}

pub async fn import(staging: &Staging, settings: &Settings, path: String, name: Reference) -> Result<ImageInfo> {
    match blocking::run(move || open(&path)).await? {
        Source::Layout(dir) => Layout::Directory(dir).import(staging, name).await,
        Source::RootDirectory(dir) => import_directory(staging, settings, dir, name).await,
        Source::Tar(file, length, source) => {
            let spool = staging.new_file()?;
            let archive = staging.ask(Request::ReadArchive, &[file.as_fd(), spool.as_fd()]).await;
            match archive.map_err(add::advise_on_room)? {
                Archive::Image { members, is_compressed } => {
                    Layout::Archive(if is_compressed { spool } else { file }, members).import(staging, name).await
                }
                Archive::RootFilesystem => {
                    drop(spool);
                    let blob = Blob { file: file.into(), extent: Some(Extent { offset: 0, length }), digest: None };
                    import_tarball(staging, blob, source, name).await
                }
            }
        }
    }
}

fn open(path: &str) -> Result<Source> {
    // To open a device or a FIFO can have effects of its own.
    let found = std::fs::metadata(path).step("open it")?;
    if !found.is_file() && !found.is_dir() {
        return Err(Error::invalid("it is neither a file nor a directory; save it to a file first"));
    }
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).step("open it")?);
    let found = file.metadata().step("open it")?;
    Ok(if !found.is_dir() {
        let source =
            format!("{}:{}:{}:{}.{}", found.dev(), found.ino(), found.size(), found.ctime(), found.ctime_nsec());
        Source::Tar(file, found.size(), source)
    } else if rustix::fs::statat(&file, LAYOUT_MARKER, AtFlags::empty()).is_ok() {
        Source::Layout(file.into())
    } else {
        Source::RootDirectory(file.into())
    })
}

/// Its id is not known until it is unpacked, so `source` stands in for that.
async fn import_tarball(staging: &Staging, blob: Blob, source: String, name: Reference) -> Result<ImageInfo> {
    let (mut addition, wanted) = (add::claim(staging, &source).await?, source.clone());
    let (stored, mut addition) = blocking::run(move || Ok((addition.reuse_source(&wanted)?, addition))).await?;
    let id = match stored {
        Some(id) => id,
        None => root_image_id(add::unpack(staging, &mut addition, &mut add::Allowance::new(), blob, &[]).await?),
    };
    add::publish(staging, addition, NewImage { id, config: Config::default(), name, source: Some(source) }).await
}

async fn import_directory(staging: &Staging, settings: &Settings, dir: OwnedFd, name: Reference) -> Result<ImageInfo> {
    let (reader, writer) = std::io::pipe().step("make a pipe")?;
    // A smaller pipe is only slower.
    let _ = rustix::pipe::fcntl_setpipe_size(&writer, limits::IMPORT_PIPE_BYTES);
    let (caller, privilege, range) = (settings.caller.clone(), settings.privilege, staging.ids.range.unzip());
    let packed = blocking::run(move || {
        let ids = [(caller.uid, range.0, "overflowuid"), (caller.gid, range.1, "overflowgid")];
        let ids = ids.map(|(own, first_of_range, overflow)| {
            // A rootless daemon sees all other users as one, and most files of a system are root's.
            let others = (privilege == Privilege::Rootless).then(|| overflow_id(overflow));
            Renumbering { roots: others.into_iter().chain([own]).collect(), first_of_range }
        });
        pack(&dir, ids, Path::new(STATE), writer)
    });
    let mut addition = Addition::new(&staging.dir, staging.ids)?;
    let (mut allowance, blob) = (add::Allowance::new(), Blob { file: reader.into(), extent: None, digest: None });
    let unpacked = add::unpack(staging, &mut addition, &mut allowance, blob, &[]);
    // When one end fails, the other finds the pipe closed.
    let diff_id = match tokio::join!(packed, unpacked) {
        (Err(error), _) if error.is_errno("EACCES") => {
            return Err(error.advise("have its owner make a tar file of the directory, and import that"));
        }
        (Err(error), _) if !error.is_errno("EPIPE") => return Err(error),
        (_, unpacked) => unpacked?,
    };
    let image = NewImage { id: root_image_id(diff_id), config: Config::default(), name, source: None };
    add::publish(staging, addition, image).await
}

fn overflow_id(name: &str) -> u32 {
    let text = std::fs::read_to_string(Path::new("/proc/sys/kernel").join(name));
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(65534)
}

/// The digest of the shortest configuration that has this one layer.
fn root_image_id(diff_id: Digest) -> Digest {
    Digest::of(format!(
        r#"{{"architecture":"{ARCHITECTURE}","os":"linux","rootfs":{{"type":"layers","diff_ids":["{diff_id}"]}}}}"#
    ))
}
