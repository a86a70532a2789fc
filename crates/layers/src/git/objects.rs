//! The ids of objects, and the quick questions that keep an apply from losing commits: whether a repository may have
//! an object, and the parents of loose commits. `object_reader` reads any object.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, Read};

use sha2::{Digest, Sha256};

use super::pack;
use crate::entry::Trees;
use crate::limits::{MAX_COMMIT_BYTES, MAX_OBJECT_SEARCHES};
use crate::path::RelPath;
use crate::view::View;

/// The hash that names a repository's objects.
#[derive(Clone, Copy)]
pub enum ObjectFormat {
    Sha1,
    Sha256,
}

impl ObjectFormat {
    /// Of an id in hexadecimal.
    pub fn digits(self) -> usize {
        match self {
            Self::Sha1 => 40,
            Self::Sha256 => 64,
        }
    }

    /// The id of an object with this type, size and content.
    pub fn id(self, kind: &str, size: u64, content: impl Read) -> io::Result<Id> {
        let (header, mut buffer) = (header(kind, size), [0; 16 << 10]);
        let mut object = header.as_bytes().chain(content.take(size));
        let (mut sha1, mut sha256) = (sha1_smol::Sha1::new(), Sha256::new());
        while let length @ 1.. = object.read(&mut buffer)? {
            match self {
                Self::Sha1 => sha1.update(&buffer[..length]),
                Self::Sha256 => sha256.update(&buffer[..length]),
            }
        }
        Ok(Id(match self {
            Self::Sha1 => sha1.digest().bytes().into(),
            Self::Sha256 => sha256.finalize()[..].into(),
        }))
    }
}

/// The name of an object, by SHA-1 or SHA-256.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(Box<[u8]>);

impl Id {
    /// `None` also for the id of zeros, which stands for no object.
    pub fn parse(hex: &[u8]) -> Option<Self> {
        let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
        let pairs = matches!(hex.len(), 40 | 64).then(|| hex.chunks(2))?;
        let bytes: Box<[u8]> = pairs.map(|pair| Some(digit(pair[0])? << 4 | digit(pair[1])?)).collect::<Option<_>>()?;
        Self::new(&bytes)
    }

    /// Whether this is a full object id in hexadecimal. The id of zeros counts.
    pub fn is_full_hex(hex: &[u8]) -> bool {
        matches!(hex.len(), 40 | 64) && hex.iter().all(u8::is_ascii_hexdigit)
    }

    pub fn new(bytes: &[u8]) -> Option<Self> {
        bytes.iter().any(|byte| *byte != 0).then(|| Self(bytes.into()))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn digits(&self) -> usize {
        2 * self.0.len()
    }

    /// Whether this is the id of an object with this type, size and content.
    pub fn is_of(&self, kind: &str, size: u64, content: impl Read) -> io::Result<bool> {
        let format = if self.0.len() == 20 { ObjectFormat::Sha1 } else { ObjectFormat::Sha256 };
        Ok(format.id(kind, size, content)? == *self)
    }

    /// Where in the directory `objects` it is, unless it is packed.
    pub fn loose_path(&self, objects: &RelPath) -> RelPath {
        objects.join(hex(&self.0[..1]).as_bytes()).join(hex(&self.0[1..]).as_bytes())
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex(&self.0))
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub struct Objects<'a> {
    view: View<'a>,
    directory: RelPath,
    /// The paths in `pack`, once they have been listed.
    packs: OnceCell<BTreeSet<RelPath>>,
    searches: Cell<usize>,
}

impl<'a> Objects<'a> {
    pub fn of(repository: &RelPath, view: View<'a>) -> Self {
        Self { view, directory: repository.join(b"objects"), packs: OnceCell::new(), searches: Cell::new(0) }
    }

    /// False only if the object is certainly missing.
    pub fn may_have(&self, trees: &mut Trees, id: &Id) -> bool {
        self.search(trees, id).unwrap_or(true)
    }

    /// Whether it is that of a partial clone, which fetches some objects only when they are needed.
    pub fn is_partial(&self, trees: &mut Trees) -> io::Result<bool> {
        Ok(self.packs(trees)?.iter().any(|path| path.name().ends_with(b".promisor")))
    }

    /// Adds to `reached` the ancestors of `tips` that loose commits lead to. A commit that was just made is loose.
    /// One in `shallow` has no parents.
    pub fn add_ancestors(
        &self,
        trees: &mut Trees,
        mut tips: Vec<Id>,
        shallow: &BTreeSet<Id>,
        reached: &mut BTreeSet<Id>,
    ) {
        while let Some(id) = tips.pop().filter(|_| self.may_search()) {
            if shallow.contains(&id) {
                continue;
            }
            tips.extend(self.parents(trees, &id).into_iter().flatten().filter(|parent| reached.insert(parent.clone())));
        }
    }

    fn search(&self, trees: &mut Trees, id: &Id) -> io::Result<bool> {
        let (packs, alternates) = (self.directory.join(b"pack"), self.directory.join(b"info").join(b"alternates"));
        let mut node = |path| self.view.node(trees, path);
        let loose = id.loose_path(&self.directory);
        if !self.may_search() || node(&loose)?.is_some() || node(&alternates)?.is_some() {
            return Ok(true);
        }
        // Objects may lie behind a link.
        for directory in [&self.directory, &packs] {
            if node(directory)?.is_some_and(|node| !node.is_dir()) {
                return Ok(true);
            }
        }
        for path in self.packs(trees)?.iter().filter(|path| path.name().ends_with(b".idx")) {
            let mut open = || self.view.open(trees, path)?.ok_or(io::Error::from(io::ErrorKind::NotFound));
            if !self.may_search() || pack::find(&open()?, id.bytes())?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn may_search(&self) -> bool {
        self.searches.update(|count| count + 1);
        self.searches.get() <= MAX_OBJECT_SEARCHES
    }

    fn packs(&self, trees: &mut Trees) -> io::Result<&BTreeSet<RelPath>> {
        match self.packs.get() {
            Some(packs) => Ok(packs),
            None => self.view.files(trees, &self.directory.join(b"pack")).map(|packs| self.packs.get_or_init(|| packs)),
        }
    }

    fn parents(&self, trees: &mut Trees, id: &Id) -> Option<Vec<Id>> {
        let deflated = self.view.read(trees, &id.loose_path(&self.directory), &mut { MAX_COMMIT_BYTES }).ok()??;
        let object =
            miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(&deflated, MAX_COMMIT_BYTES as usize).ok()?;
        let content = object.strip_prefix(b"commit ")?.splitn(2, |byte| *byte == 0).nth(1)?;
        // The sandbox may have put anything under this name.
        (object.starts_with(header("commit", content.len() as u64).as_bytes())
            && id.is_of("commit", content.len() as u64, content).ok()?)
        .then_some(())?;
        let after_tree = content.split(|byte| *byte == b'\n').skip(1);
        Some(after_tree.map_while(|line| Id::parse(line.strip_prefix(b"parent ")?)).collect())
    }
}

fn header(kind: &str, size: u64) -> String {
    format!("{kind} {size}\0")
}
