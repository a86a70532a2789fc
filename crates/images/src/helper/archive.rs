//! Tells an image's archive from the tar of a root filesystem, and finds where each file of the former is.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;

use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::blob::{BUFFER_BYTES, Blob};
use super::tar_reader::{BLOCK, Entry, Kind, Reader};
use super::{documents, errors, paths};
use crate::limits;
use crate::messages::{Archive, Extent, LAYOUT_INDEX, LAYOUT_MARKER, SAVED_MANIFEST};

/// `spool` gets the tar of an image's archive if that is compressed, since its files are read in another order.
pub fn read(file: &File, mut spool: &File) -> Result<Archive> {
    let open = || Ok::<_, Error>(BufReader::with_capacity(BUFFER_BYTES, whole(file)?.decompress(limits::IMAGE_BYTES)?));
    if !starts_as_image(open()?)? {
        return Ok(Archive::RootFilesystem);
    }
    let mut input = open()?;
    let is_compressed = input.get_ref().is_compressed;
    while is_compressed && let bytes @ [_, ..] = input.fill_buf().map_err(errors::unreadable)? {
        spool.write_all(bytes).step("decompress it")?;
        let count = bytes.len();
        input.consume(count);
    }
    let tar = if is_compressed { spool } else { file };
    let Some(mut members) = members(tar)? else { return Ok(Archive::RootFilesystem) };
    if let Some(extent) = members.get(SAVED_MANIFEST)
        && !is_saved_manifest(Blob { file: tar.as_fd(), extent: Some(*extent) }).map_err(errors::unreadable)?
    {
        members.remove(SAVED_MANIFEST);
    }
    let is_image = [SAVED_MANIFEST, LAYOUT_MARKER].iter().any(|name| members.contains_key(*name));
    if !is_image && members.contains_key("repositories") {
        return Err(Error::unsupported("it is from a Docker before 1.10; load it into a newer one, and save it again"));
    }
    Ok(if is_image { Archive::Image { members, is_compressed } } else { Archive::RootFilesystem })
}

/// It reads only the first entries, so that a root filesystem is not decompressed twice.
fn starts_as_image(input: impl BufRead) -> Result<bool> {
    let mut tar = Reader::new(input);
    for _ in 0..limits::STRAY_MEMBERS {
        let Some(entry) = tar.next_entry()? else { break };
        match member_name(&entry.path).as_deref() {
            Some("bin" | "dev" | "etc" | "usr") => break,
            Some(name) if belongs_to_image(name) => return Ok(true),
            _ => {}
        }
    }
    Ok(false)
}

/// `None` if too much in it is no part of an image. It reads only the headers.
fn members(file: &File) -> Result<Option<BTreeMap<String, Extent>>> {
    let (mut files, mut links, mut strays) = (BTreeMap::new(), Vec::new(), 0);
    let (size, mut offset) = (size_of(file)?, 0);
    for _ in 0..limits::ARCHIVE_MEMBERS {
        let rest = Extent { offset, length: size.checked_sub(offset).ok_or_else(errors::cut_short)? };
        let mut tar = Reader::new(BufReader::new(Blob { file: file.as_fd(), extent: Some(rest) }));
        let Some(Entry { path, kind, .. }) = tar.next_entry()? else {
            // `docker save` writes a layer that comes twice as a link.
            for (name, target) in links {
                files.get(&target).copied().map(|extent| files.insert(name, extent));
            }
            return if tar.has_end_marker { Ok(Some(files)) } else { Err(errors::cut_short()) };
        };
        let content = Extent { offset: offset + tar.position, length: tar.content_left() };
        offset = (content.offset + content.length.min(size)).next_multiple_of(BLOCK);
        match (member_name(&path).filter(|name| belongs_to_image(name)), kind) {
            (None, _) if strays == limits::STRAY_MEMBERS => return Ok(None),
            (None, _) => strays += 1,
            (Some(name), Kind::File) => _ = files.insert(name, content),
            (Some(name), Kind::HardLink(target)) => links.extend(member_name(&target).map(|target| (name, target))),
            (Some(name), Kind::Symlink(target)) => {
                links.extend(link_target(&name, &target).map(|target| (name, target)))
            }
            _ => {}
        }
    }
    Err(Error::limit(format!("the archive has more than the limit of {} files", limits::ARCHIVE_MEMBERS)))
}

fn link_target(link: &str, mut target: &[u8]) -> Option<String> {
    let mut directory = paths::split(link.as_bytes()).0;
    while let Some(rest) = target.strip_prefix(b"../") {
        (directory, target) = (paths::split(directory).0, rest);
    }
    member_name(&paths::join(directory, target))
}

fn member_name(path: &[u8]) -> Option<String> {
    String::from_utf8(paths::normalize(path).ok()?).ok().filter(|name| name.len() <= limits::MEMBER_NAME_BYTES)
}

/// Apart from a few fixed names, all that is in such an archive is named by a digest.
fn belongs_to_image(name: &str) -> bool {
    let first = name.split('/').next().unwrap_or_default();
    [LAYOUT_MARKER, LAYOUT_INDEX, SAVED_MANIFEST, "blobs", "repositories"].contains(&first)
        || first.trim_start_matches("sha256:").bytes().take_while(u8::is_ascii_hexdigit).count() == 64
}

fn is_saved_manifest(blob: Blob<'_>) -> io::Result<bool> {
    let mut json = Vec::new();
    blob.take(limits::JSON_BYTES).read_to_end(&mut json)?;
    Ok(documents::is_saved_manifest(&json))
}

fn whole(file: &File) -> Result<Blob<'_>> {
    Ok(Blob { file: file.as_fd(), extent: Some(Extent { offset: 0, length: size_of(file)? }) })
}

fn size_of(file: &File) -> Result<u64> {
    Ok(rustix::fs::fstat(file).step("read it")?.st_size.cast_unsigned())
}
