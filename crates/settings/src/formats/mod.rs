//! The formats of tools' files. Each is parsed, filtered and written again without its comments.
//!
//! An error never quotes the file, as the parsers' own messages do.

mod pairs;
mod program;
mod tree;
mod xml;
mod yaml;

use serde::Deserialize;

use crate::filter::Filter;
use crate::secrets;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// `key=value` in optional sections, as npm reads it.
    Ini,
    /// As Python's `configparser` reads it.
    PythonIni,
    /// Java's.
    Properties,
    /// `key "value"`, as Yarn 1 reads it.
    Words,
    Toml,
    Yaml,
    Xml,
    /// A pattern of file names on each line, as in `.gitignore`.
    Patterns,
    Vim,
    Lua,
    /// A statement on each line, and `#` before a comment.
    Lines,
}

/// The content of the copy, or why the file cannot be used.
pub fn copy(format: Format, text: &str, filter: &mut Filter<'_>) -> Result<String, String> {
    match format {
        Format::Ini => Ok(pairs::copy_ini(text, filter)),
        Format::PythonIni => pairs::copy_python_ini(text, filter),
        Format::Properties => pairs::copy_properties(text, filter),
        Format::Words => Ok(pairs::copy_words(text, filter)),
        Format::Toml => {
            let table = text.parse().map_err(|error: toml::de::Error| {
                let before = text.bytes().take(error.span().map_or(0, |span| span.start));
                invalid(before.filter(|byte| *byte == b'\n').count() + 1)
            })?;
            toml::to_string(&tree::filter(table, filter)).map_err(|_| "cannot be written as TOML".to_owned())
        }
        Format::Yaml => Ok(yaml::write(&tree::filter(yaml::parse(text)?, filter))),
        Format::Xml => xml::copy(text, filter),
        Format::Patterns => Ok(copy_patterns(text, filter)),
        Format::Vim => Ok(program::copy(program::vim(text), filter)),
        Format::Lua => Ok(program::copy(program::lua(text), filter)),
        Format::Lines => Ok(program::copy(program::lines(text), filter)),
    }
}

/// Such files name the files that hold secrets, so words such as "secret" are at home in them.
fn copy_patterns(text: &str, filter: &mut Filter<'_>) -> String {
    let mut copy = String::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim_start().starts_with('#')) {
        if secrets::has_known_token(line) || line.contains("://") {
            filter.leave_out(format!("line {number}"));
        } else if !line.is_empty() {
            copy.extend([line, "\n"]);
        }
    }
    copy
}

fn invalid(line: usize) -> String {
    format!("not valid on line {line}")
}

/// `line` up to a `marker` that is outside quotes, and at the start or after a space.
fn before_comment<'a>(line: &'a str, markers: &[&str]) -> &'a str {
    let starts_comment = |at: &usize| {
        (*at == 0 || line[..*at].ends_with(char::is_whitespace)) && markers.iter().any(|it| line[*at..].starts_with(it))
    };
    line[..unquoted(line).map(|(at, _)| at).find(starts_comment).unwrap_or(line.len())].trim_end()
}

/// The characters of `line` that are outside quotes, with their offsets. A quote that is never closed quotes nothing.
fn unquoted(line: &str) -> impl Iterator<Item = (usize, char)> {
    let last = [line.rfind('"'), line.rfind('\'')];
    let (mut quote, mut is_escaped) = (None, false);
    line.char_indices().filter(move |&(at, c)| {
        match quote {
            _ if std::mem::take(&mut is_escaped) => {}
            _ if c == '\\' => is_escaped = true,
            Some(open) => quote = Some(open).filter(|_| c != open),
            None if matches!(c, '"' | '\'') && !last.contains(&Some(at)) => quote = Some(c),
            None => return true,
        }
        false
    })
}
