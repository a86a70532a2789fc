//! Reads JSON, with or without comments and trailing commas, and writes plain JSON.

use jsonc_parser::ast::Value;
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};

use super::lines::invalid;
use super::tree::{Entries, Node};
use crate::limits::NESTING;

pub fn parse(text: &str) -> Result<Entries, String> {
    let parsed = parse_to_ast(text, &CollectOptions::default(), &ParseOptions::default());
    match parsed.map_err(|error| invalid(error.line_display()))?.value.map(|top| node(top, 0)).transpose()? {
        None => Ok(Entries::new()),
        Some(Some(Node::Table(entries))) => Ok(entries),
        Some(_) => Err("not a JSON object".to_owned()),
    }
}

/// With no entries, it gives no text, so that no file is made.
pub fn write(entries: Entries) -> Result<String, String> {
    if entries.is_empty() {
        return Ok(String::new());
    }
    let text = serde_json::to_string_pretty(&Node::Table(entries));
    text.map(|text| text + "\n").map_err(|_| "cannot be written as JSON".to_owned())
}

/// Null is `None`.
fn node(value: Value<'_>, depth: usize) -> Result<Option<Node>, String> {
    if depth > NESTING {
        return Err(format!("nested more than {NESTING} deep"));
    }
    Ok(match value {
        Value::NullKeyword(_) => None,
        Value::StringLit(text) => Some(Node::Text(text.value.into_owned())),
        Value::BooleanLit(flag) => Some(Node::Other(flag.value.into())),
        Value::NumberLit(number) => {
            let number = serde_json::from_str(number.value).map_err(|_| "has a number that is not JSON's")?;
            Some(Node::Other(number))
        }
        Value::Array(list) => {
            let items = list.elements.into_iter().filter_map(|item| node(item, depth + 1).transpose());
            Some(Node::List(items.collect::<Result<_, _>>()?))
        }
        Value::Object(object) => {
            let mut entries = Entries::new();
            for property in object.properties {
                entries.extend(node(property.value, depth + 1)?.map(|node| (property.name.into_string(), node)));
            }
            Some(Node::Table(entries))
        }
    })
}
