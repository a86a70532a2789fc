//! Reads the YAML of settings into a table, and writes one. Aliases are refused, since they can multiply a file.

use toml::{Table, Value};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use super::lines::invalid;
use crate::limits::NESTING;

type Events<'a> = Parser<std::str::Chars<'a>>;

pub fn parse(text: &str) -> Result<Table, String> {
    let mut events = Parser::new_from_str(text);
    let mut table = Table::new();
    loop {
        match next(&mut events)? {
            Event::StreamEnd => return Ok(table),
            Event::StreamStart | Event::DocumentStart | Event::DocumentEnd => {}
            first => match value(first, &mut events, 0)? {
                Some(Value::Table(document)) => table.extend(document),
                Some(_) => return Err("not a YAML mapping".to_owned()),
                None => {}
            },
        }
    }
}

pub fn write(table: &Table) -> String {
    let mut text = String::new();
    write_table(table, "", &mut text);
    text
}

fn write_table(table: &Table, indent: &str, text: &mut String) {
    for (key, value) in table {
        let is_word = key.starts_with(char::is_alphabetic) && key.chars().all(|c| c.is_alphanumeric() || c == '-');
        let key = if is_word { key.clone() } else { serde_json::json!(key).to_string() };
        if let Value::Table(inner) = value {
            text.extend([indent, &key, ":\n"]);
            write_table(inner, &format!("{indent}  "), text);
        } else {
            // JSON is YAML.
            text.extend([indent, &key, ": ", &serde_json::json!(value).to_string(), "\n"]);
        }
    }
}

fn next(events: &mut Events<'_>) -> Result<Event, String> {
    events.next_token().map(|(event, _)| event).map_err(|error| invalid(error.marker().line()))
}

/// The value that starts with `first`. Null is `None`.
fn value(first: Event, events: &mut Events<'_>, depth: usize) -> Result<Option<Value>, String> {
    if depth > NESTING {
        return Err(format!("nested more than {NESTING} deep"));
    }
    match first {
        Event::Scalar(text, TScalarStyle::Plain, ..) => Ok(match (text.as_str(), text.parse::<i64>()) {
            ("" | "~" | "null", _) => None,
            ("true" | "false", _) => Some(Value::Boolean(text == "true")),
            (_, Ok(number)) if number.to_string() == text => Some(Value::Integer(number)),
            _ => Some(Value::String(text)),
        }),
        Event::Scalar(text, ..) => Ok(Some(Value::String(text))),
        Event::SequenceStart(..) => {
            let mut items = Vec::new();
            loop {
                match next(events)? {
                    Event::SequenceEnd => return Ok(Some(Value::Array(items))),
                    first => items.extend(value(first, events, depth + 1)?),
                }
            }
        }
        Event::MappingStart(..) => {
            let mut table = Table::new();
            loop {
                match next(events)? {
                    Event::MappingEnd => return Ok(Some(Value::Table(table))),
                    Event::Scalar(key, ..) => {
                        table.extend(value(next(events)?, events, depth + 1)?.map(|it| (key, it)))
                    }
                    _ => return Err("has a YAML key that is not text".to_owned()),
                }
            }
        }
        _ => Err("has a YAML alias".to_owned()),
    }
}
