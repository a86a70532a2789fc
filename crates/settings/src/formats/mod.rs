//! The formats of tools' files. Each is parsed, filtered and written again without its comments.
//!
//! An error never quotes the file, as the parsers' own messages do.

mod json;
mod lines;
mod pairs;
mod program;
mod tree;
mod xml;
mod yaml;

use self::lines::invalid;
use crate::filter::Filter;
use crate::secrets;
use crate::table::{File, Format};

/// The content of the copy, or why the file cannot be used.
pub fn copy(file: &File, text: &str, filter: &mut Filter<'_>) -> Result<String, String> {
    let mut filter_toml = |table| tree::to_toml(tree::filter(tree::from_toml(table), &file.set, filter));
    match file.format {
        Format::Ini => Ok(pairs::copy_ini(text, filter)),
        Format::PythonIni => pairs::copy_python_ini(text, filter),
        Format::Properties => pairs::copy_properties(text, filter),
        Format::Words => Ok(pairs::copy_words(text, filter)),
        Format::Toml => {
            let table = text.parse().map_err(|error: toml::de::Error| {
                let before = text.bytes().take(error.span().map_or(0, |span| span.start));
                invalid(before.filter(|byte| *byte == b'\n').count() + 1)
            })?;
            toml::to_string(&filter_toml(table)).map_err(|_| "cannot be written as TOML".to_owned())
        }
        Format::Yaml => Ok(yaml::write(&filter_toml(yaml::parse(text)?))),
        Format::Json => json::write(tree::filter(json::parse(text)?, &file.set, filter)),
        Format::Text if secrets::file_has_secret(text) => Err("has a private key, a token or a password".to_owned()),
        Format::Text => Ok(text.to_owned()),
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
