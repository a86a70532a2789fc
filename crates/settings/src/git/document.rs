//! One file of git's configuration, which can be changed key by key while all other lines stay byte for byte.

use std::collections::BTreeMap;

use gix_config::parse::{EventRef, Events};

use super::syntax::{self, Section};

/// The name of a setting. Git ignores case in all but the subsection, so the rest is in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub section: String,
    pub subsection: Option<String>,
    pub name: String,
}

/// Each key's values in order. A key with no value is true.
pub type Values = BTreeMap<Key, Vec<Option<String>>>;

pub struct Document {
    /// The first has no header, and holds the comments at the top.
    blocks: Vec<Block>,
}

struct Block {
    /// Without entries.
    section: Section,
    header: Vec<u8>,
    lines: Vec<Line>,
}

#[derive(Default)]
struct Line {
    bytes: Vec<u8>,
    entry: Option<(String, Option<String>)>,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let events =
            Events::from_bytes(bytes, None).map_err(|error| format!("not valid on line {}", error.line_number()))?;
        let (mut blocks, mut block, mut line) = (Vec::new(), Block::new(Section::new(""), Vec::new()), Line::default());
        let (mut key, mut has_value, mut raw, mut is_continued) = (String::new(), false, Vec::new(), false);
        for event in events.iter() {
            if matches!(event, EventRef::SectionHeader { .. }) {
                block.lines.push(std::mem::take(&mut line));
            }
            event.write_to(&mut line.bytes).map_err(|cause| cause.to_string())?;
            match event {
                EventRef::SectionHeader { name, separator, subsection_name } => {
                    let mut header = name.to_string().to_ascii_lowercase();
                    if let Some(subsection) = subsection_name.map(ToString::to_string) {
                        // Only the old form, `[section.subsection]`, ignores case.
                        let is_old_form = separator.is_some_and(|separator| separator == ".");
                        header =
                            format!("{header}.{}", if is_old_form { subsection.to_lowercase() } else { subsection });
                    }
                    let next = Block::new(Section::new(&header), std::mem::take(&mut line.bytes));
                    blocks.push(std::mem::replace(&mut block, next));
                }
                EventRef::SectionValueName(_) if blocks.is_empty() => {
                    return Err("has a key before the first section".to_owned());
                }
                EventRef::SectionValueName(name) => (key, has_value) = (name.to_string(), false),
                EventRef::KeyValueSeparator => has_value = true,
                EventRef::ValueNotDone(part) => {
                    raw.extend_from_slice(part);
                    is_continued = true;
                }
                EventRef::Value(part) | EventRef::ValueDone(part) => {
                    raw.extend_from_slice(part);
                    let value = has_value.then(|| gix_config::value::normalize(raw.as_slice()).to_string());
                    if line.entry.replace((std::mem::take(&mut key), value)).is_some() {
                        return Err("has two keys on one line".to_owned());
                    }
                    (raw, is_continued) = (Vec::new(), false);
                }
                EventRef::Newline(_) if !is_continued => block.lines.push(std::mem::take(&mut line)),
                EventRef::Comment { .. } | EventRef::Newline(_) | EventRef::Whitespace(_) => {}
            }
        }
        block.lines.push(line);
        blocks.push(block);
        Ok(Self { blocks })
    }

    pub fn into_sections(self) -> Vec<Section> {
        let section = |Block { section, lines, .. }| Section {
            entries: lines.into_iter().filter_map(|line: Line| line.entry).collect(),
            ..section
        };
        self.blocks.into_iter().skip(1).map(section).collect()
    }

    pub fn values(&self) -> Values {
        let mut values = Values::new();
        for Block { section, lines, .. } in &self.blocks {
            for (name, value) in lines.iter().filter_map(|line| line.entry.as_ref()) {
                let (section, subsection) = (section.name.clone(), section.subsection.clone());
                values
                    .entry(Key { section, subsection, name: name.to_ascii_lowercase() })
                    .or_default()
                    .push(value.clone());
            }
        }
        values
    }

    /// Gives a key these values in place of those that it has. A section that this leaves empty is removed.
    pub fn set(&mut self, key: &Key, values: &[Option<String>]) {
        let is_its = |block: &Block| block.section.name == key.section && block.section.subsection == key.subsection;
        for block in self.blocks.iter_mut().filter(|block| is_its(block)) {
            block
                .lines
                .retain(|line| !line.entry.as_ref().is_some_and(|(name, _)| name.eq_ignore_ascii_case(&key.name)));
        }
        if values.is_empty() {
            let is_blank = |block: &Block| block.lines.iter().all(|line| line.bytes.trim_ascii().is_empty());
            return self.blocks.retain(|block| !(is_its(block) && is_blank(block)));
        }
        let index = self.blocks.iter().rposition(is_its).unwrap_or_else(|| {
            self.blocks.last_mut().into_iter().for_each(Block::end_line);
            let section =
                Section { name: key.section.clone(), subsection: key.subsection.clone(), entries: Vec::new() };
            let header = syntax::write_header(&section).into_bytes();
            self.blocks.push(Block::new(section, header));
            self.blocks.len() - 1
        });
        let block = &mut self.blocks[index];
        block.end_line();
        block.lines.extend(values.iter().map(|value| Line {
            bytes: syntax::write_entry(&key.name, value.as_deref()).into_bytes(),
            entry: Some((key.name.clone(), value.clone())),
        }));
    }

    /// Its bytes, if they read back as the same settings.
    pub fn write(&self) -> Result<Vec<u8>, String> {
        let bytes: Vec<u8> = self.blocks.iter().flat_map(Block::parts).flatten().copied().collect();
        let is_same = Self::parse(&bytes).is_ok_and(|again| again.values() == self.values());
        is_same.then_some(bytes).ok_or_else(|| "cannot be changed without changing other settings".to_owned())
    }
}

impl Block {
    fn new(section: Section, header: Vec<u8>) -> Self {
        Self { section, header, lines: Vec::new() }
    }

    fn parts(&self) -> impl DoubleEndedIterator<Item = &Vec<u8>> {
        [&self.header].into_iter().chain(self.lines.iter().map(|line| &line.bytes))
    }

    fn end_line(&mut self) {
        if self.parts().rev().find_map(|part| part.last()).is_some_and(|byte| *byte != b'\n') {
            self.lines.push(Line { bytes: b"\n".to_vec(), entry: None });
        }
    }
}

impl Key {
    /// Another key of the same section.
    pub fn sibling(&self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self.clone() }
    }

    pub fn parts(&self) -> Vec<&str> {
        [Some(self.section.as_str()), self.subsection.as_deref(), Some(&self.name)].into_iter().flatten().collect()
    }
}
