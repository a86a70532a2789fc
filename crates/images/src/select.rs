//! Finds the sources of a step in a build's context or in an image, and writes them as a tar for a helper to copy.
//!
//! Each name is opened from its directory's descriptor, and the kernel follows no link and no `..`. So nothing outside
//! the tree is read, however that changes meanwhile. In the tar, a source is at `NUMBER/NAME`.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use rustix::fs::{FileType, OFlags, Statx};
use rustix::io::Errno;
use sandboxd_dockerfile::plan::{Selection, Source};
use sandboxd_dockerfile::{Patterns, Wildcard};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};

use crate::pack::{self, Packer, kind_of, look_at};
use crate::{Digest, Hasher, limits};

#[derive(Clone, Copy)]
pub enum Tree<'a> {
    /// With its `.dockerignore`. All its files become root's.
    Context(&'a OwnedFd, &'a Patterns),
    Image(&'a OwnedFd),
}

/// The digest is of names, content, modes and owners, and not of times. It fails rather than write more than `room` bytes.
pub fn pack(tree: Tree<'_>, selection: &Selection, output: impl Write, room: u64) -> Result<Digest> {
    let mut selector = Selector::new(tree, selection, Bounded { output, room });
    selection.sources.iter().try_for_each(|source| selector.add_source(source))?;
    let digest = selector.packer.hasher().take().unwrap_or_default().finish();
    selector.packer.finish().step(STEP).map(|()| digest)
}

/// Fails as [`pack`] would for a source that is missing or cannot be unpacked. It enters no source.
pub fn check(tree: Tree<'_>, selection: &Selection) -> Result<()> {
    let selector = Selector::new(tree, selection, io::sink());
    for source in &selection.sources {
        let Source::Path(pattern) = source else { continue };
        selector.expand(pattern)?.iter().try_for_each(|path| selector.require(path).map(drop))?;
    }
    Ok(())
}

const STEP: &str = "collect the files";

static NOTHING: LazyLock<Patterns> = LazyLock::new(Patterns::default);

struct Bounded<W> {
    output: W,
    room: u64,
}

impl<W: Write> Write for Bounded<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let most = limits::IMAGE_BYTES >> 30;
        let too_large = || io::Error::other(format!("the step's files take more than the limit of {most} GiB"));
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or_else(too_large)?;
        self.output.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

struct Selector<'a, W: Write> {
    root: &'a OwnedFd,
    ignored: &'a Patterns,
    selection: &'a Selection,
    packer: Packer<W>,
    /// Of the sources so far.
    count: usize,
    /// Directories that are left out, unless something in them is not.
    unwritten: Vec<(Vec<u8>, Statx)>,
}

/// A name in a directory, which is no link.
struct Found {
    parent: OwnedFd,
    name: Vec<u8>,
    /// From the root, through no link.
    path: Vec<u8>,
    stat: Statx,
}

/// A source that is a directory.
struct Top<'a> {
    /// From the root.
    path: &'a [u8],
    in_tar: &'a [u8],
    excluded: &'a Patterns,
}

impl<'a, W: Write> Selector<'a, W> {
    fn new(tree: Tree<'a>, selection: &'a Selection, output: W) -> Self {
        let (root, ignored, ids) = match tree {
            Tree::Context(root, ignored) => (root, ignored, None),
            Tree::Image(root) => (root, &*NOTHING, Some(Default::default())),
        };
        let mut packer = Packer::new(output, ids);
        // A helper looks for an archive in one piece.
        (*packer.hasher(), packer.keeps_holes) = (Some(Hasher::new()), !selection.unpacks);
        Self { root, ignored, selection, packer, count: 0, unwritten: Vec::new() }
    }

    fn add_source(&mut self, source: &Source) -> Result<()> {
        let exclude = self.selection.exclude.iter().map(String::as_str);
        match source {
            Source::File { name, content } => {
                let path = self.next_path(name.as_bytes());
                self.packer.add_new(&path, (0, 0), 0o644, Some(content.as_bytes())).step(STEP)
            }
            Source::EmptyDirectory { owner, mode } => {
                self.add_top_directory(|it, path| it.add_new(path, *owner, *mode, None)).map(drop)
            }
            Source::Path(pattern) => {
                let excluded = Patterns::new(exclude)?;
                self.expand(pattern)?.iter().try_for_each(|path| self.add_path(path, &excluded))
            }
            Source::WithParents { from, pattern } => {
                if !Wildcard::is_in(pattern) {
                    self.require(&join(from.as_bytes(), pattern.as_bytes()))?;
                }
                let only = if pattern.is_empty() { "!**".to_owned() } else { format!("!{pattern}") };
                self.add_path(from.as_bytes(), &Patterns::new(["**", &only].into_iter().chain(exclude))?)
            }
        }
    }

    /// The paths that `pattern` matches. Without a wildcard that is itself, whether or not it exists.
    fn expand(&self, pattern: &str) -> Result<Vec<Vec<u8>>> {
        if !Wildcard::is_in(pattern) {
            return Ok(vec![pattern.into()]);
        }
        let mut paths = vec![Vec::new()];
        for name in pattern.split('/') {
            let (wildcard, mut next) = (Wildcard::new(name)?, Vec::new());
            for path in paths {
                let Some(found) = self.find(&path)?.filter(|found| kind_of(&found.stat).is_dir()) else { continue };
                let dir = pack::open(&found.parent, &found.name, OFlags::DIRECTORY);
                let names = dir.and_then(|dir| pack::sorted_names(&dir)).step_with(|| reading(&path))?;
                next.extend(names.iter().filter(|name| wildcard.matches(name)).map(|name| join(&path, name)));
                if next.len() as u64 > limits::ENTRIES {
                    return Err(Error::limit(format!("`{pattern}` matches more than {} paths", limits::ENTRIES)));
                }
            }
            paths = next;
        }
        let existing = paths.into_iter().map(|path| Ok(self.find(&path)?.map(|_| path)));
        existing.filter_map(Result::transpose).collect()
    }

    fn require(&self, path: &[u8]) -> Result<Found> {
        let found = self.find(path)?.ok_or_else(|| {
            let why = if self.ignored.ignores(path) {
                "is left out of the context, by .dockerignore or by the profile's `hide`"
            } else {
                "is not among the files to copy from; neither `..` nor a link leads out of those"
            };
            Error::not_found(format!("`{}` {why}", text::escape(path)))
        })?;
        if self.selection.unpacks && kind_of(&found.stat).is_file() {
            let file = pack::open(&found.parent, &found.name, OFlags::empty()).step_with(|| reading(path))?;
            check_compression(&file, path)?;
        }
        Ok(found)
    }

    /// Follows links as if the tree were the whole filesystem. `None` for what is missing or ignored.
    fn find(&self, wanted: &[u8]) -> Result<Option<Found>> {
        let names = |path: &[u8]| Vec::from_iter(path.rsplit(|byte| *byte == b'/').map(<[u8]>::to_vec));
        // The next name is last, and each directory has its path.
        let (mut waiting, mut dirs, mut links) = (names(wanted), Vec::<(OwnedFd, Vec<u8>)>::new(), 0);
        let step = || reading(wanted);
        loop {
            let next = waiting.pop();
            match next.as_deref() {
                Some(b"" | b".") => continue,
                Some(b"..") => {
                    dirs.pop();
                    continue;
                }
                _ => pack::check_depth(dirs.len())?,
            }
            let (dir, dir_path) = dirs.last().map_or((self.root, &[][..]), |(dir, path)| (dir, path));
            let path = next.as_ref().map_or_else(|| dir_path.to_vec(), |name| join(dir_path, name));
            let (is_end, name) = (next.is_none(), next.unwrap_or_else(|| b".".to_vec()));
            let stat = match look_at(dir, &name) {
                Err(Errno::NOENT) => return Ok(None),
                stat => stat.step_with(step)?,
            };
            match kind_of(&stat) {
                FileType::Directory if self.ignored.ignores_tree(&path) => return Ok(None),
                FileType::Directory if !is_end => {
                    dirs.push((pack::open(dir, &name, OFlags::PATH | OFlags::DIRECTORY).step_with(step)?, path));
                }
                kind if !kind.is_dir() && self.ignored.ignores(&path) => return Ok(None),
                FileType::Symlink if links == limits::LINKS_IN_A_PATH => return Err(Error::io(step(), Errno::LOOP)),
                FileType::Symlink => {
                    let target = rustix::fs::readlinkat(dir, &name[..], Vec::new()).step_with(step)?.into_bytes();
                    dirs.retain(|_| !target.starts_with(b"/"));
                    waiting.extend(names(&target));
                    links += 1;
                }
                _ if !waiting.is_empty() => return Ok(None),
                _ => return Ok(Some(Found { parent: dir.try_clone().step_with(step)?, name, path, stat })),
            }
        }
    }

    fn add_path(&mut self, written: &[u8], excluded: &Patterns) -> Result<()> {
        let (Found { parent, name, path, stat }, step) = (self.require(written)?, || reading(written));
        if kind_of(&stat).is_dir() {
            let dir = pack::open(&parent, &name, OFlags::DIRECTORY).step_with(step)?;
            // Where its own attributes are not copied, they are no part of the digest.
            let set_aside = self.packer.hasher().take_if(|_| !self.selection.keeps_top);
            let in_tar = self.add_top_directory(|packer, path| packer.add_bare_directory(path, &stat))?;
            if let Some(hasher) = set_aside {
                self.packer.hasher().insert(hasher).update(&in_tar);
            }
            return self.add_content(&dir, b"", &Top { path: &path, in_tar: &in_tar, excluded }, 0);
        }
        let last = written.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        if excluded.ignores(last) {
            return Ok(());
        }
        let in_tar = self.next_path(last);
        self.packer.add(&parent, &name, &in_tar, &stat).step_with(step).map(drop)
    }

    /// Returns its path in the tar.
    fn add_top_directory(&mut self, add: impl FnOnce(&mut Packer<W>, &[u8]) -> io::Result<()>) -> Result<Vec<u8>> {
        let path = self.next_path(b"directory");
        add(&mut self.packer, &path).step(STEP).map(|()| path)
    }

    /// `below` is the path of `dir` from the top.
    fn add_content(&mut self, dir: &OwnedFd, below: &[u8], top: &Top<'_>, depth: usize) -> Result<()> {
        pack::check_depth(depth)?;
        for name in pack::sorted_names(dir).step_with(|| reading(&join(top.path, below)))? {
            let below = join(below, &name);
            let (path, in_tar) = (join(top.path, &below), join(top.in_tar, &below));
            if self.ignored.ignores_tree(&path) || top.excluded.ignores_tree(&below) {
                continue;
            }
            let step = || reading(&path);
            let stat = look_at(dir, &name).step_with(step)?;
            if !self.ignored.ignores(&path) && !top.excluded.ignores(&below) {
                let mut unwritten = self.unwritten.drain(..);
                unwritten.try_for_each(|(path, stat)| self.packer.add_bare_directory(&path, &stat)).step(STEP)?;
                drop(unwritten);
                if let Some(inner) = self.packer.add(dir, &name, &in_tar, &stat).step_with(step)? {
                    self.add_content(&inner, &below, top, depth + 1)?;
                }
            } else if let Ok(inner) = pack::open(dir, &name, OFlags::DIRECTORY) {
                self.unwritten.push((in_tar, stat));
                self.add_content(&inner, &below, top, depth + 1)?;
                self.unwritten.pop();
            }
        }
        Ok(())
    }

    fn next_path(&mut self, name: &[u8]) -> Vec<u8> {
        self.count += 1;
        // A hard link stays within its source.
        self.packer.linked.clear();
        join(self.count.to_string().as_bytes(), name)
    }
}

/// Docker unpacks bzip2 as well, so to copy it as it is would give another image.
fn check_compression(file: &OwnedFd, path: &[u8]) -> Result<()> {
    let mut start = [0; 6];
    rustix::io::pread(file, &mut start, 0).step_with(|| reading(path))?;
    if !matches!(start, [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41]) {
        return Ok(());
    }
    let error = Error::unsupported(format!("`{}` is compressed with bzip2", text::escape(path)));
    Err(error.advise("ADD unpacks only gzip, zstd and xz, so COPY it and unpack it in a RUN"))
}

fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    Vec::from_iter([directory, name].into_iter().filter(|part| !part.is_empty())).join(&b'/')
}

fn reading(path: &[u8]) -> String {
    format!("read `{}`", text::escape(if path.is_empty() { b"." } else { path }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_of_an_image_take_no_more_than_their_room() {
        let root = std::fs::File::open(env!("CARGO_MANIFEST_DIR")).unwrap().into();
        let selection = Selection { sources: vec![Source::Path("Cargo.toml".into()); 100], ..Selection::default() };
        let (mut whole, mut cut) = (Vec::new(), Vec::new());
        pack(Tree::Image(&root), &selection, &mut whole, u64::MAX).unwrap();
        pack(Tree::Image(&root), &selection, io::sink(), whole.len() as u64).unwrap();
        let error = pack(Tree::Image(&root), &selection, &mut cut, whole.len() as u64 / 2).unwrap_err();
        assert!(error.message.contains("more than the limit") && cut.len() <= whole.len() / 2, "{error:?}");
    }
}
