//! Filters nested tables and lists, as TOML and YAML have them.

use toml::{Table, Value};

use crate::filter::{self, Filter};

pub fn filter(table: Table, filter: &mut Filter<'_>) -> Table {
    filter_table(table, &[], filter)
}

fn filter_table(table: Table, parents: &[&str], filter: &mut Filter<'_>) -> Table {
    let had_url = table.contains_key("url");
    let mut kept = Table::new();
    for (key, value) in table {
        if let Some(value) = filter_value(value, &[parents, &[&key]].concat(), filter) {
            kept.insert(key, value);
        }
    }
    // An index without its URL would be an error to its tool.
    if had_url && !kept.contains_key("url") && !parents.is_empty() { Table::new() } else { kept }
}

fn filter_value(value: Value, name: &[&str], filter: &mut Filter<'_>) -> Option<Value> {
    match value {
        Value::Table(table) => Some(filter_table(table, name, filter)).filter(|it| !it.is_empty()).map(Value::Table),
        Value::String(text) => filter.setting(name, &text).map(Value::String),
        Value::Array(items) if items.is_empty() => filter.setting(name, "").map(|_| Value::Array(items)),
        Value::Array(items) => {
            let count = items.len();
            let stand_alone = items.iter().all(|it| it.is_table() || it.as_str().is_some_and(|it| it.contains("://")));
            let kept: Vec<Value> = items.into_iter().filter_map(|item| filter_value(item, name, filter)).collect();
            // Other lists may be command lines, where one word announces a secret in the next, and none can be missed.
            let line = kept.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" ");
            if !stand_alone && (kept.len() < count || filter.setting(name, &line).is_none_or(|it| it != line)) {
                filter.leave_out(filter::label(name));
                return None;
            }
            (!kept.is_empty()).then_some(Value::Array(kept))
        }
        other => filter.setting(name, &other.to_string()).map(|_| other),
    }
}
