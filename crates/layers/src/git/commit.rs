//! Parses a commit. No I/O.

use sandboxd_protocol::text;

use super::objects::Id;
use crate::limits::{MAX_PARENTS, MAX_SUBJECT_CHARS};

pub struct Commit {
    pub tree: Id,
    pub parents: Vec<Id>,
    /// When it was committed, in seconds since 1970.
    pub time: u64,
    /// The first paragraph of its message, on one line.
    pub subject: String,
}

impl Commit {
    pub fn parse(content: &[u8]) -> Option<Self> {
        let mut lines = content.split(|byte| *byte == b'\n').peekable();
        let tree = Id::parse(lines.next()?.strip_prefix(b"tree ")?)?;
        let mut parents = Vec::new();
        while let Some(line) = lines.next_if(|line| line.starts_with(b"parent ")) {
            parents.push(Id::parse(&line[b"parent ".len()..]).filter(|_| parents.len() < MAX_PARENTS)?);
        }
        let mut time = None;
        for header in lines.by_ref().take_while(|line| !line.is_empty()) {
            let seconds = header.strip_prefix(b"committer ").and_then(|who| who.rsplit(|byte| *byte == b' ').nth(1));
            time = time.or_else(|| str::from_utf8(seconds?).ok()?.parse().ok());
        }
        let paragraph =
            lines.map(<[u8]>::trim_ascii_end).skip_while(|it| it.is_empty()).take_while(|it| !it.is_empty());
        // A character has at most four bytes.
        let joined = paragraph.flat_map(|line| b" ".iter().chain(line)).skip(1).take(4 * MAX_SUBJECT_CHARS + 1);
        let subject =
            text::shorten(&String::from_utf8_lossy(&Vec::from_iter(joined.copied())), MAX_SUBJECT_CHARS).into();
        Some(Self { tree, parents, time: time.unwrap_or(0), subject })
    }
}
