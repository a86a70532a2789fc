//! The formats of tools' files. Each is parsed, filtered and written again without its comments.
//!
//! An error never quotes the file, as the parsers' own messages do.

mod lines;
mod pairs;
mod program;
mod tree;
mod xml;
mod yaml;

use self::lines::invalid;
use crate::filter::Filter;
use crate::secrets;
use crate::table::Format;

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
