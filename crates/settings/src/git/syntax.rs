//! The sections of git's configuration as plain values, and how they are written.

pub struct Section {
    /// In lower case.
    pub name: String,
    pub subsection: Option<String>,
    /// A key with no value is true.
    pub entries: Vec<(String, Option<String>)>,
}

pub fn write(sections: &[Section]) -> String {
    let mut text = String::new();
    for section in sections.iter().filter(|section| !section.entries.is_empty()) {
        text.push_str(&write_header(section));
        text.extend(section.entries.iter().map(|(key, value)| write_entry(key, value.as_deref())));
    }
    text
}

pub fn write_header(Section { name, subsection, .. }: &Section) -> String {
    match subsection {
        Some(subsection) => ["[", name, " \"", &escape(subsection), "\"]\n"].concat(),
        None => ["[", name, "]\n"].concat(),
    }
}

pub fn write_entry(key: &str, value: Option<&str>) -> String {
    let Some(value) = value else { return ["\t", key, "\n"].concat() };
    let quote = if value.contains(['#', ';', '\r']) || value.trim() != value { "\"" } else { "" };
    let value = escape(value).replace('\n', "\\n").replace('\t', "\\t");
    ["\t", key, " = ", quote, &value, quote, "\n"].concat()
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
