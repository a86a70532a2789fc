//! Git's patch format, for one file. No I/O.

use std::time::Instant;

use sandboxd_protocol::files::FileType;
use similar::{Algorithm, DiffTag};

use crate::git::objects::ObjectFormat;
use crate::limits::{DIFF_FILE_TIME, MAX_DIFF_LINES};
use crate::tree::Node;

const SYMLINK: u32 = 0o120000;
const CONTEXT_LINES: usize = 3;

/// One version of a file, as git sees it.
#[derive(PartialEq, Eq)]
pub struct Blob {
    mode: u32,
    bytes: Vec<u8>,
}

impl Blob {
    pub fn new(node: &Node, bytes: Vec<u8>) -> Self {
        let file = if node.mode & 0o100 == 0 { 0o100644 } else { 0o100755 };
        Self { mode: if node.kind == FileType::Symlink { SYMLINK } else { file }, bytes }
    }
}

#[derive(Default)]
pub struct Patch {
    /// Empty if git sees no difference.
    pub text: String,
    pub insertions: u64,
    pub deletions: u64,
    pub binary: bool,
}

impl Patch {
    pub fn rename(from: &[u8], to: &[u8]) -> Self {
        let (a, b, from, to) = (quote("a/", from), quote("b/", to), quote("", from), quote("", to));
        let text = format!("diff --git {a} {b}\nsimilarity index 100%\nrename from {from}\nrename to {to}\n");
        Self { text, ..Self::default() }
    }

    pub fn between(path: &[u8], old: Option<&Blob>, new: Option<&Blob>, format: ObjectFormat) -> Self {
        let mut patch = Self::default();
        if old.zip(new).is_some_and(|(old, new)| (old.mode == SYMLINK) != (new.mode == SYMLINK)) {
            patch.file(path, old, None, format);
            patch.file(path, None, new, format);
        } else if old != new {
            patch.file(path, old, new, format);
        }
        patch
    }

    fn file(&mut self, path: &[u8], old: Option<&Blob>, new: Option<&Blob>, format: ObjectFormat) {
        let (a, b) = (quote("a/", path), quote("b/", path));
        self.text += &format!("diff --git {a} {b}\n");
        let mut same_mode = String::new();
        match (old.map(|old| old.mode), new.map(|new| new.mode)) {
            (Some(old), Some(new)) if old == new => same_mode = format!(" {old:o}"),
            (Some(old), Some(new)) => self.text += &format!("old mode {old:o}\nnew mode {new:o}\n"),
            (Some(old), None) => self.text += &format!("deleted file mode {old:o}\n"),
            (None, new) => self.text += &format!("new file mode {:o}\n", new.unwrap_or_default()),
        }
        let (before, after) = (old.map(|old| &old.bytes[..]), new.map(|new| &new.bytes[..]));
        if before == after {
            return;
        }
        let text = lines(before.unwrap_or_default()).zip(lines(after.unwrap_or_default()));
        // Git checks a binary patch against the whole object id.
        let digits = if text.is_some() { 7 } else { format.digits() };
        let [from, to] = [before, after].map(|bytes| object_id(format, bytes));
        self.text += &format!("index {}..{}{same_mode}\n", &from[..digits], &to[..digits]);
        match text {
            Some((before, after)) if before == after => {}
            Some((before, after)) => {
                let label = |name: String, blob: Option<&Blob>| match blob {
                    None => "/dev/null".into(),
                    Some(_) if name.contains(' ') => name + "\t",
                    Some(_) => name,
                };
                self.text += &format!("--- {}\n+++ {}\n", label(a, old), label(b, new));
                self.hunks(&before, &after);
            }
            None => self.literal(after.unwrap_or_default()),
        }
    }

    fn hunks(&mut self, old: &[&str], new: &[&str]) {
        let deadline = Some(Instant::now() + DIFF_FILE_TIME);
        let edits = similar::capture_diff_slices_deadline(Algorithm::Myers, old, new, deadline);
        for hunk in similar::group_diff_ops(edits, CONTEXT_LINES) {
            let (old_start, new_start) = match hunk.first().map(|edit| edit.as_tag_tuple()) {
                Some((DiffTag::Equal, old, new)) => (old.start, new.start),
                _ => (0, 0),
            };
            let before = range(old_start, hunk.iter().map(|edit| edit.old_range().len()).sum());
            let after = range(new_start, hunk.iter().map(|edit| edit.new_range().len()).sum());
            self.text += &format!("@@ -{before} +{after} @@\n");
            for (tag, removed, added) in hunk.iter().map(|edit| edit.as_tag_tuple()) {
                if tag == DiffTag::Equal {
                    self.lines(' ', &old[removed]);
                    continue;
                }
                self.deletions += removed.len() as u64;
                self.insertions += added.len() as u64;
                self.lines('-', old.get(removed).unwrap_or_default());
                self.lines('+', new.get(added).unwrap_or_default());
            }
        }
    }

    fn lines(&mut self, sign: char, lines: &[&str]) {
        for line in lines {
            self.text.push(sign);
            self.text += line;
            if !line.ends_with('\n') {
                self.text += "\n\\ No newline at end of file\n";
            }
        }
    }

    /// The whole new content, deflated, in git's base 85. Each line starts with a letter for its length.
    fn literal(&mut self, bytes: &[u8]) {
        const DIGITS: &[u8; 85] =
            b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
        self.binary = true;
        self.text += &format!("GIT binary patch\nliteral {}\n", bytes.len());
        for line in miniz_oxide::deflate::compress_to_vec_zlib(bytes, 1).chunks(52) {
            self.text.push(DIGITS[9 + line.len()].into());
            for group in line.chunks(4) {
                let mut word = [0; 4];
                word[..group.len()].copy_from_slice(group);
                let digit = |place| char::from(DIGITS[(u32::from_be_bytes(word) / 85u32.pow(place) % 85) as usize]);
                self.text.extend((0..5).rev().map(digit));
            }
            self.text.push('\n');
        }
        self.text.push('\n');
    }
}

/// `None` for content that a JSON string cannot carry, or that has too many lines.
fn lines(bytes: &[u8]) -> Option<Vec<&str>> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))?;
    let lines: Vec<_> = text.split_inclusive('\n').take(MAX_DIFF_LINES + 1).collect();
    (lines.len() <= MAX_DIFF_LINES).then_some(lines)
}

fn range(start: usize, length: usize) -> String {
    match length {
        0 => format!("{start},0"),
        1 => format!("{}", start + 1),
        _ => format!("{},{length}", start + 1),
    }
}

fn object_id(format: ObjectFormat, bytes: Option<&[u8]>) -> String {
    let Some(bytes) = bytes else { return "0".repeat(format.digits()) };
    format.id("blob", bytes.len() as u64, bytes).expect("a slice can be read").to_string()
}

/// A name as git writes it: in quotes with C escapes, unless it is plain ASCII.
fn quote(prefix: &str, path: &[u8]) -> String {
    let mut name = String::from(prefix);
    for byte in path {
        match byte {
            b'"' | b'\\' => name.extend(['\\', char::from(*byte)]),
            b'\t' => name += "\\t",
            b'\n' => name += "\\n",
            b' '..=b'~' => name.push(char::from(*byte)),
            _ => name += &format!("\\{byte:03o}"),
        }
    }
    if name.contains('\\') { format!("\"{name}\"") } else { name }
}
