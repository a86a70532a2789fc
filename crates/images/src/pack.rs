//! Writes files as a tar, for a helper to unpack: a whole directory for an import, or what a build has selected.
//!
//! It follows no link. The same tree always gives the same bytes, and so the same image.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, SeekFrom, Statx, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use sandbox_core::system::IDS_IN_A_RANGE;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};
use tar::{EntryType, Header};

use crate::messages::Extent;
use crate::store::IMAGES;
use crate::{Hasher, limits};

const BLOCK: usize = 512;
const BUFFER_BYTES: usize = 64 << 10;

/// How the host's users, or its groups, become an image's. Any other id stays as it is.
#[derive(Default)]
pub struct Renumbering {
    /// These become 0.
    pub roots: Vec<u32>,
    /// This becomes 1, and so on.
    pub first_of_range: Option<u32>,
}

/// For an import. `ids` are for users and for groups. It enters no other mount, and the store of `state` is left out, as
/// it may be inside `root`.
pub fn pack(root: &OwnedFd, ids: [Renumbering; 2], state: &Path, output: impl Write) -> Result<()> {
    let store = fs::statx(fs::CWD, state.join(IMAGES), AtFlags::empty(), StatxFlags::INO).step("find the store")?;
    let mut packer = Packer::new(output, Some(ids));
    packer.add_tree(root, b".", b".", (0, identity(&store)))?;
    packer.finish().step("read the directory")
}

type Identity = (u32, u32, u64);

pub(crate) struct Packer<W: Write> {
    output: Output<W>,
    /// With none, all is root's.
    ids: Option<[Renumbering; 2]>,
    /// The first path of each file that has several.
    pub linked: HashMap<Identity, Vec<u8>>,
    pub keeps_holes: bool,
}

struct Output<W: Write> {
    tar: BufWriter<W>,
    /// It gets all but the times.
    hasher: Option<Hasher>,
}

#[derive(Clone, Copy)]
struct Attributes {
    owner: (u32, u32),
    mode: u32,
    modified: (i64, u32),
}

/// The records of a pax header.
#[derive(Default)]
struct Records(Vec<u8>);

impl<W: Write> Packer<W> {
    pub fn new(output: W, ids: Option<[Renumbering; 2]>) -> Self {
        let output = Output { tar: BufWriter::with_capacity(BUFFER_BYTES, output), hasher: None };
        Self { output, ids, linked: HashMap::new(), keeps_holes: true }
    }

    /// Of what is added from now on.
    pub fn hasher(&mut self) -> &mut Option<Hasher> {
        &mut self.output.hasher
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.output.write_all(&[0; 2 * BLOCK]).and_then(|()| self.output.flush())
    }

    fn add_tree(
        &mut self,
        parent: &OwnedFd,
        name: &[u8],
        path: &[u8],
        (depth, store): (usize, Identity),
    ) -> Result<()> {
        check_depth(depth)?;
        let step = || format!("read `{}`", text::escape(path));
        let stat = look_at(parent, name).step_with(step)?;
        let is_mount = name != b"." && stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
        if is_mount || identity(&stat) == store {
            return if kind_of(&stat).is_dir() { self.add_bare_directory(path, &stat).step_with(step) } else { Ok(()) };
        }
        let Some(dir) = self.add(parent, name, path, &stat).step_with(step)? else { return Ok(()) };
        let names = sorted_names(&dir).step_with(step)?;
        names.iter().try_for_each(|name| self.add_tree(&dir, name, &[path, name].join(&b'/'), (depth + 1, store)))
    }

    pub fn add_bare_directory(&mut self, path: &[u8], stat: &Statx) -> io::Result<()> {
        self.write_header(path, self.attributes(stat), (EntryType::Directory, 0), Records::default())
    }

    /// A file with this content, or else a directory, that is on no disk.
    pub fn add_new(&mut self, path: &[u8], owner: (u32, u32), mode: u32, content: Option<&[u8]>) -> io::Result<()> {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        let (kind, content) = content.map_or((EntryType::Directory, &[][..]), |content| (EntryType::Regular, content));
        let size = content.len() as u64;
        self.write_header(path, Attributes { owner, mode, modified: (now, 0) }, (kind, size), Records::default())?;
        self.output.write_all(content).and_then(|()| self.pad(size))
    }

    /// Returns a directory whose content is to follow. `stat` is from [`look_at`].
    pub fn add(&mut self, parent: &OwnedFd, name: &[u8], path: &[u8], stat: &Statx) -> io::Result<Option<OwnedFd>> {
        let (attributes, mut records) = (self.attributes(stat), Records::default());
        let open = |more| open(parent, name, more);
        let kind = match kind_of(stat) {
            FileType::Directory => {
                let dir = open(OFlags::DIRECTORY)?;
                records.add_xattrs(&dir)?;
                return self.write_header(path, attributes, (EntryType::Directory, 0), records).map(|()| Some(dir));
            }
            FileType::Socket | FileType::Unknown => return Ok(None),
            _ if let Some(first) = self.earlier_path(stat, path) => {
                records.add(b"linkpath", first);
                EntryType::Link
            }
            FileType::RegularFile => return self.add_file(open(OFlags::empty())?, path, stat).map(|()| None),
            FileType::Symlink => {
                records.add(b"linkpath", fs::readlinkat(parent, name, Vec::new())?.as_bytes());
                EntryType::Symlink
            }
            FileType::Fifo => EntryType::Fifo,
            FileType::CharacterDevice => EntryType::Char,
            FileType::BlockDevice => EntryType::Block,
        };
        self.write_header(path, attributes, (kind, 0), records).map(|()| None)
    }

    fn earlier_path(&mut self, stat: &Statx, path: &[u8]) -> Option<&[u8]> {
        match (stat.stx_nlink > 1).then(|| self.linked.entry(identity(stat)))? {
            Entry::Occupied(first) => Some(first.into_mut()),
            Entry::Vacant(place) => {
                place.insert(path.to_vec());
                None
            }
        }
    }

    fn add_file(&mut self, file: OwnedFd, path: &[u8], stat: &Statx) -> io::Result<()> {
        let (mut records, mut parts) = (Records::default(), vec![Extent { offset: 0, length: stat.stx_size }]);
        records.add_xattrs(&file)?;
        let is_sparse = self.keeps_holes && stat.stx_blocks < stat.stx_size / BLOCK as u64;
        if is_sparse {
            parts = data_parts(&file, stat.stx_size)?;
            let map = Vec::from_iter(parts.iter().map(|part| format!("{},{}", part.offset, part.length)));
            records.add(b"GNU.sparse.size", stat.stx_size.to_string().as_bytes());
            records.add(b"GNU.sparse.map", map.join(",").as_bytes());
        }
        let (mut file, size) = (File::from(file), parts.iter().map(|part| part.length).sum());
        self.write_header(path, self.attributes(stat), (EntryType::Regular, size), records)?;
        for Extent { offset, length } in parts {
            if is_sparse {
                file.seek(io::SeekFrom::Start(offset))?;
            }
            if io::copy(&mut (&mut file as &mut dyn Read).take(length), &mut self.output)? < length {
                return Err(io::Error::other("it shrank while it was read"));
            }
        }
        self.pad(size)
    }

    fn attributes(&self, stat: &Statx) -> Attributes {
        Attributes {
            owner: self.ids.as_ref().map_or((0, 0), |ids| (ids[0].apply(stat.stx_uid), ids[1].apply(stat.stx_gid))),
            mode: u32::from(stat.stx_mode) & 0o7777,
            modified: (stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec),
        }
    }

    fn write_header(
        &mut self,
        path: &[u8],
        Attributes { owner, mode, modified: (seconds, nanoseconds) }: Attributes,
        (kind, size): (EntryType, u64),
        mut records: Records,
    ) -> io::Result<()> {
        records.add(b"path", path);
        if let Some(hasher) = &mut self.output.hasher {
            hasher.update(format!("{kind:?} {size} {owner:?} {mode} {} ", records.0.len()).as_bytes());
            hasher.update(&records.0);
        }
        records.add(b"mtime", format!("{seconds}.{:09}", if seconds < 0 { 0 } else { nanoseconds }).as_bytes());
        let mut header = Header::new_ustar();
        header.set_mode(mode);
        header.set_uid(owner.0.into());
        header.set_gid(owner.1.into());
        let mut block = |kind, size| {
            header.set_entry_type(kind);
            header.set_size(size);
            header.set_cksum();
            *header.as_bytes()
        };
        self.output.tar.write_all(&block(EntryType::XHeader, records.0.len() as u64))?;
        self.output.tar.write_all(&records.0)?;
        self.pad(records.0.len() as u64)?;
        self.output.tar.write_all(&block(kind, size))
    }

    fn pad(&mut self, size: u64) -> io::Result<()> {
        self.output.tar.write_all(&[0; BLOCK][..(size.next_multiple_of(BLOCK as u64) - size) as usize])
    }
}

impl<W: Write> Write for Output<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.tar.write(bytes)?;
        self.hasher.iter_mut().for_each(|hasher| hasher.update(&bytes[..count]));
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.tar.flush()
    }
}

impl Records {
    fn add(&mut self, key: &[u8], value: &[u8]) {
        // The length counts its own digits.
        let rest = key.len() + value.len() + " =\n".len();
        let length = rest + (rest + rest.to_string().len()).to_string().len();
        self.0.extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
    }

    fn add_xattrs(&mut self, file: &OwnedFd) -> io::Result<()> {
        let mut names = match fs::flistxattr(file, &mut [0_u8; 0]) {
            Ok(0) | Err(Errno::NOTSUP) => return Ok(()),
            length => vec![0; length?],
        };
        let length = fs::flistxattr(file, &mut names[..])?;
        // The host's labels are no part of the tree, and a key cannot have `=`.
        let is_wanted = |name: &&[u8]| !matches!(*name, b"" | b"security.selinux") && !name.contains(&b'=');
        let mut names = Vec::from_iter(names[..length].split(|byte| *byte == 0).filter(is_wanted));
        names.sort();
        for name in names {
            // The helper drops the others, and only needs to hear of them.
            let mut value = Vec::new();
            if name.starts_with(b"user.") {
                value.resize(fs::fgetxattr(file, name, &mut [0_u8; 0])?, 0);
                fs::fgetxattr(file, name, &mut value[..]).map(|length| value.truncate(length))?;
            }
            self.add(&[b"SCHILY.xattr.", name].concat(), &value);
        }
        Ok(())
    }
}

impl Renumbering {
    fn apply(&self, id: u32) -> u32 {
        let in_range = self.first_of_range.and_then(|first| id.checked_sub(first)).filter(|id| *id < IDS_IN_A_RANGE);
        if self.roots.contains(&id) { 0 } else { in_range.map_or(id, |offset| offset + 1) }
    }
}

/// The parts of a file that are not holes.
fn data_parts(file: &OwnedFd, size: u64) -> io::Result<Vec<Extent>> {
    let (mut parts, mut end) = (Vec::new(), 0);
    loop {
        let offset = match fs::seek(file, SeekFrom::Data(end)) {
            Ok(offset) if offset < size => offset,
            Ok(_) | Err(Errno::NXIO) => return Ok(parts),
            Err(errno) => return Err(errno.into()),
        };
        // Past the limit, the holes are read as zeros.
        end = if parts.len() < limits::SPARSE_PARTS { fs::seek(file, SeekFrom::Hole(offset))? } else { size };
        end = end.clamp(offset + 1, size);
        parts.push(Extent { offset, length: end - offset });
    }
}

pub(crate) fn check_depth(depth: usize) -> Result<()> {
    if depth <= limits::PATH_DEPTH {
        return Ok(());
    }
    Err(Error::limit(format!("it is deeper than the limit of {} directories", limits::PATH_DEPTH)))
}

pub(crate) fn look_at(parent: &OwnedFd, name: &[u8]) -> rustix::io::Result<Statx> {
    fs::statx(parent, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT, StatxFlags::BASIC_STATS)
}

pub(crate) fn kind_of(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

/// It may have become a link or a FIFO since it was looked at.
pub(crate) fn open(parent: &OwnedFd, name: &[u8], more: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    fs::openat(parent, name, flags | more, Mode::empty())
}

pub(crate) fn sorted_names(dir: &OwnedFd) -> rustix::io::Result<Vec<Vec<u8>>> {
    let names = Dir::read_from(dir)?.map(|entry| entry.map(|entry| entry.file_name().to_bytes().to_vec()));
    let mut names = names.collect::<rustix::io::Result<Vec<_>>>()?;
    names.retain(|name| name != b"." && name != b"..");
    names.sort();
    Ok(names)
}

fn identity(stat: &Statx) -> Identity {
    (stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino)
}
