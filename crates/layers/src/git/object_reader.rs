//! Reads a repository's objects, loose or packed, until a deadline. Each is checked against its id, since the sandbox
//! may have put anything under that name. Alternates are not followed.

use std::fs::File;
use std::io;
use std::time::Instant;

use super::commit::Commit;
use super::objects::Id;
use super::pack::{self, check_time, damaged};
use crate::entry::Trees;
use crate::path::RelPath;
use crate::tree::{Node, Time};
use crate::view::View;

/// A tag of a tag is rare, and git itself warns of it.
const MAX_NESTED_TAGS: usize = 16;

pub struct ObjectReader<'a> {
    view: View<'a>,
    directory: RelPath,
    /// Each pack's index, and the pack.
    packs: Vec<(RelPath, RelPath)>,
    /// The index and the pack that had the last object, and most likely have the next.
    last: Option<(File, File)>,
    deadline: Instant,
}

enum Place<'a> {
    Loose(File),
    Packed { index: &'a File, pack: &'a File, offset: u64 },
}

impl<'a> ObjectReader<'a> {
    pub fn open(repository: &RelPath, view: View<'a>, trees: &mut Trees, deadline: Instant) -> io::Result<Self> {
        let directory = repository.join(b"objects");
        let with_pack = |index: RelPath| {
            let pack = index.parent().join(&[index.name().strip_suffix(b".idx")?, b".pack"].concat());
            Some((index, pack))
        };
        let packs = view.files(trees, &directory.join(b"pack"))?.into_iter().filter_map(with_pack).collect();
        Ok(Self { view, directory, packs, last: None, deadline })
    }

    pub fn has(&mut self, trees: &mut Trees, id: &Id) -> io::Result<bool> {
        Ok(self.locate(trees, id)?.is_some())
    }

    /// When the file that holds an object was written. Git touches a pack when it reuses an object, but not the index.
    pub fn stored_at(&mut self, trees: &mut Trees, id: &Id) -> io::Result<Option<Time>> {
        let node = self.locate(trees, id)?.map(|place| match place {
            Place::Loose(file) => Node::of(&file),
            Place::Packed { index, .. } => Node::of(index),
        });
        Ok(node.transpose()?.map(|node| node.modified))
    }

    /// Whether more objects are in another repository.
    pub fn has_alternates(&self, trees: &mut Trees) -> io::Result<bool> {
        Ok(self.view.node(trees, &self.directory.join(b"info").join(b"alternates"))?.is_some())
    }

    /// The content of an object of this type.
    pub fn read(&mut self, trees: &mut Trees, id: &Id, kind: &str) -> io::Result<Vec<u8>> {
        self.read_any(trees, id).and_then(|(found, content)| if found == kind { Ok(content) } else { Err(damaged()) })
    }

    pub fn commit(&mut self, trees: &mut Trees, id: &Id) -> io::Result<Commit> {
        Commit::parse(&self.read(trees, id, "commit")?).ok_or_else(damaged)
    }

    /// The commit that an object is, or that a tag leads to. Only the object itself and further tags are read.
    pub fn peel(&mut self, trees: &mut Trees, id: &Id) -> io::Result<Option<Id>> {
        let mut id = id.clone();
        for _ in 0..MAX_NESTED_TAGS {
            let (kind, content) = self.read_any(trees, &id)?;
            if kind != "tag" {
                return Ok((kind == "commit").then_some(id));
            }
            let mut lines = content.split(|byte| *byte == b'\n');
            id = lines.next().and_then(|line| Id::parse(line.strip_prefix(b"object ")?)).ok_or_else(damaged)?;
            match lines.next() {
                Some(b"type tag") => {}
                kind => return Ok((kind == Some(b"type commit")).then_some(id)),
            }
        }
        Err(damaged())
    }

    pub fn check_time(&self) -> io::Result<()> {
        check_time(self.deadline)
    }

    fn read_any(&mut self, trees: &mut Trees, id: &Id) -> io::Result<(&'static str, Vec<u8>)> {
        let deadline = self.deadline;
        let (kind, content) = match self.locate(trees, id)? {
            Some(Place::Packed { index, pack, offset }) => pack::read(pack, index, offset, id.bytes().len(), deadline)?,
            Some(Place::Loose(file)) => {
                let mut object = pack::inflate(&file, 0, deadline)?;
                let kind = ["commit", "tree", "blob", "tag"].into_iter().find(|it| object.starts_with(it.as_bytes()));
                let end = object.iter().position(|byte| *byte == 0).ok_or_else(damaged)?;
                (kind.ok_or_else(damaged)?, object.split_off(end + 1))
            }
            // The id is not quoted: it may be the content of any file that was put in the place of a ref.
            None => return Err(io::Error::new(io::ErrorKind::NotFound, "an object is missing")),
        };
        if id.is_of(kind, content.len() as u64, &content[..])? { Ok((kind, content)) } else { Err(damaged()) }
    }

    fn locate(&mut self, trees: &mut Trees, id: &Id) -> io::Result<Option<Place<'_>>> {
        self.check_time()?;
        let mut found = self.last.as_ref().map(|(index, _)| pack::find(index, id.bytes())).transpose()?.flatten();
        if found.is_none() {
            if let Some(file) = self.view.open(trees, &id.loose_path(&self.directory))? {
                return Ok(Some(Place::Loose(file)));
            }
            for (index, pack) in &self.packs {
                self.check_time()?;
                if let Some(index) = self.view.open(trees, index)?
                    && let Some(offset) = pack::find(&index, id.bytes())?
                    && let Some(pack) = self.view.open(trees, pack)?
                {
                    (found, self.last) = (Some(offset), Some((index, pack)));
                    break;
                }
            }
        }
        Ok(found.zip(self.last.as_ref()).map(|(offset, (index, pack))| Place::Packed { index, pack, offset }))
    }
}
