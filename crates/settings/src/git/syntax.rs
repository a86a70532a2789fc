//! Parses git's configuration into plain values, and writes them again. Comments are lost on the way.

use gix_config::parse::{EventRef, Events};

pub struct Section {
    /// In lower case.
    pub name: String,
    pub subsection: Option<String>,
    /// A key with no value is true.
    pub entries: Vec<(String, Option<String>)>,
}

pub fn parse(text: &str) -> Result<Vec<Section>, String> {
    let events = Events::from_str(text).map_err(|error| format!("not valid on line {}", error.line_number()))?;
    let mut sections: Vec<Section> = Vec::new();
    let (mut key, mut has_value, mut raw) = (String::new(), false, Vec::new());
    for event in events.iter() {
        match event {
            EventRef::SectionHeader { name, separator, subsection_name } => {
                let mut header = name.to_string().to_ascii_lowercase();
                if let Some(subsection) = subsection_name.map(ToString::to_string) {
                    // Only the old form, `[section.subsection]`, ignores case.
                    let is_old_form = separator.is_some_and(|separator| separator == ".");
                    header = format!("{header}.{}", if is_old_form { subsection.to_lowercase() } else { subsection });
                }
                sections.push(Section::new(&header));
            }
            EventRef::SectionValueName(name) => (key, has_value) = (name.to_string(), false),
            EventRef::KeyValueSeparator => has_value = true,
            EventRef::ValueNotDone(part) => raw.extend_from_slice(part),
            EventRef::Value(part) | EventRef::ValueDone(part) => {
                raw.extend_from_slice(part);
                let value = has_value.then(|| gix_config::value::normalize(raw.as_slice()).to_string());
                raw.clear();
                let section = sections.last_mut().ok_or("has a key before the first section")?;
                section.entries.push((std::mem::take(&mut key), value));
            }
            EventRef::Comment { .. } | EventRef::Newline(_) | EventRef::Whitespace(_) => {}
        }
    }
    Ok(sections)
}

pub fn write(sections: &[Section]) -> String {
    let mut text = String::new();
    for Section { name, subsection, entries } in sections.iter().filter(|section| !section.entries.is_empty()) {
        match subsection {
            Some(subsection) => text.extend(["[", name, " \"", &escape(subsection), "\"]\n"]),
            None => text.extend(["[", name, "]\n"]),
        }
        for (key, value) in entries {
            let Some(value) = value else {
                text.extend(["\t", key, "\n"]);
                continue;
            };
            let quote = if value.contains(['#', ';', '\r']) || value.trim() != value { "\"" } else { "" };
            let value = escape(value).replace('\n', "\\n").replace('\t', "\\t");
            text.extend(["\t", key, " = ", quote, &value, quote, "\n"]);
        }
    }
    text
}

impl Section {
    /// `header` is `section` or `section.subsection`.
    pub fn new(header: &str) -> Self {
        let (name, subsection) = header.split_once('.').map_or((header, None), |(name, rest)| (name, Some(rest)));
        Self { name: name.to_ascii_lowercase(), subsection: subsection.map(str::to_owned), entries: Vec::new() }
    }

    /// The parts of the full name of one of its keys.
    pub fn name_of<'a>(&'a self, key: &'a str) -> Vec<&'a str> {
        [Some(self.name.as_str()), self.subsection.as_deref(), Some(key)].into_iter().flatten().collect()
    }

    pub fn is_include(&self, key: &str) -> bool {
        self.name == if self.subsection.is_some() { "includeif" } else { "include" } && key.eq_ignore_ascii_case("path")
    }
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"")
}
