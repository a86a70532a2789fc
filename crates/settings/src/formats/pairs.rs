//! The formats that have a key and a value on each line.

use super::lines::{before_comment, invalid};
use crate::filter::{self, Filter};

/// No line is an error to the tools that read this format.
pub fn copy_ini(text: &str, filter: &mut Filter<'_>) -> String {
    let mut copy = Sections::default();
    for (number, line) in numbered(text) {
        let line = before_comment(line.trim(), &["#", ";"]);
        if let Some(name) = section_name(line) {
            copy.start(name);
        } else if let Some((key, value)) = line.split_once('=') {
            let (key, value) = (key.trim(), value.trim());
            let quote =
                ["\"", "'"].into_iter().find(|it| value.len() > 1 && value.starts_with(it) && value.ends_with(it));
            let value = match quote {
                Some(_) => &value[1..value.len() - 1],
                // npm needs no space before a comment.
                None => value.split(['#', ';']).next().unwrap_or(value),
            };
            if let Some(value) = filter.setting(&[key.trim_end_matches("[]")], value) {
                let quote = quote.unwrap_or("");
                copy.push(&format!("{key}={quote}{value}{quote}"), filter);
            }
        } else if !line.is_empty() {
            filter.leave_out(format!("line {number}"));
        }
    }
    copy.text
}

pub fn copy_python_ini(text: &str, filter: &mut Filter<'_>) -> Result<String, String> {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut lines = numbered(text)
        .map(|(number, line)| (number, before_comment(line, &["#", ";"])))
        .filter(|(_, line)| !line.is_empty())
        .peekable();
    let (mut copy, mut is_in_section) = (Sections::default(), false);
    while let Some((number, line)) = lines.next() {
        if let Some(name) = section_name(line.trim()) {
            copy.start(name);
            is_in_section = true;
            continue;
        }
        let (key, first) = line.split_once(['=', ':']).filter(|_| is_in_section).ok_or_else(|| invalid(number))?;
        let mut values = vec![first.trim()];
        while let Some((_, more)) = lines.next_if(|(_, next)| indent(next) > indent(line)) {
            values.push(more.trim());
        }
        // Each line of a list stands alone, so that one private index does not take the others with it.
        let key = key.trim();
        let kept: Vec<String> = values.iter().filter_map(|value| filter.setting(&[key], value)).collect();
        if kept.iter().any(|value| !value.is_empty()) || kept.len() == values.len() {
            copy.push(format!("{key} = {}", kept.join("\n    ")).trim_end(), filter);
        }
    }
    Ok(copy.text)
}

pub fn copy_properties(text: &str, filter: &mut Filter<'_>) -> Result<String, String> {
    let mut copy = String::new();
    let mut lines = numbered(text).map(|(number, line)| (number, line.trim_start()));
    let continues = |line: &str| line.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1;
    while let Some((number, first)) = lines.find(|(_, line)| !line.is_empty() && !line.starts_with(['#', '!'])) {
        let (mut line, mut last) = (first.to_owned(), first);
        while continues(last) {
            line.pop();
            last = lines.next().map_or("", |(_, more)| more);
            line.push_str(last);
        }
        let (key, value) = line.split_at(line.find(['=', ':', ' ', '\t']).unwrap_or(line.len()));
        if value.is_empty() || key.contains('\\') {
            filter.leave_out(format!("line {number}"));
            continue;
        }
        let value = value.trim_start();
        let value = before_comment(value.strip_prefix(['=', ':']).unwrap_or(value).trim_start(), &["#"]);
        if let Some(value) = filter.setting(&[key], &unescape_property(value).ok_or_else(|| invalid(number))?) {
            copy.extend([key, "=", &escape_property(&value), "\n"]);
        }
    }
    Ok(copy)
}

pub fn copy_words(text: &str, filter: &mut Filter<'_>) -> String {
    let mut copy = String::new();
    for (number, line) in numbered(text) {
        let line = before_comment(line, &["#"]);
        // An indented line belongs to a nested table, which only `env` is.
        let pair = line.split_once([' ', '\t']).filter(|(key, _)| !key.is_empty() && !line.contains('\\'));
        if let Some((key, value)) = pair.map(|(key, value)| (key.trim_end_matches(':'), value.trim())) {
            if let Some(kept) = filter.setting(&[key.trim_matches('"')], value.trim_matches('"')) {
                let quote = if value.starts_with('"') { "\"" } else { "" };
                copy.extend([key, " ", quote, &kept, quote, "\n"]);
            }
        } else if !line.is_empty() {
            filter.leave_out(format!("line {number}"));
        }
    }
    copy
}

/// Writes a section's header only once it has a setting.
#[derive(Default)]
struct Sections<'a> {
    text: String,
    unwritten: Option<&'a str>,
}

impl<'a> Sections<'a> {
    fn start(&mut self, name: &'a str) {
        self.unwritten = Some(name);
    }

    fn push(&mut self, line: &str, filter: &mut Filter<'_>) {
        if self.unwritten.is_some_and(|name| !filter::is_safe_name(name)) {
            return filter.leave_out("a section whose name could be a secret".to_owned());
        }
        if let Some(name) = self.unwritten.take() {
            self.text.extend(["[", name, "]\n"]);
        }
        self.text.extend([line, "\n"]);
    }
}

fn numbered(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.split(['\n', '\r']))
}

fn section_name(line: &str) -> Option<&str> {
    line.strip_prefix('[')?.strip_suffix(']')
}

fn unescape_property(value: &str) -> Option<String> {
    let mut units = Vec::new();
    let mut chars = value.chars();
    while let Some(c) = chars.next() {
        match if c == '\\' { (true, chars.next().unwrap_or(' ')) } else { (false, c) } {
            (true, 'u') => units.push(u16::from_str_radix(&String::from_iter(chars.by_ref().take(4)), 16).ok()?),
            (true, 'n') => units.push(b'\n'.into()),
            (true, 'r') => units.push(b'\r'.into()),
            (true, 't') => units.push(b'\t'.into()),
            (_, c) => units.extend_from_slice(c.encode_utf16(&mut [0; 2])),
        }
    }
    String::from_utf16(&units).ok()
}

fn escape_property(value: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ b' '..=b'~') if byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    value.encode_utf16().map(escape).collect()
}
