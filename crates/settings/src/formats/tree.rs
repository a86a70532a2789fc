//! Filters nested tables and lists, as TOML, YAML and JSON have them.

use serde::{Serialize, Serializer};
use toml::{Table, Value};

use crate::filter::{self, Filter};

/// A table in the order of its file. Among OpenCode's permissions, the last one that matches wins.
pub type Entries = Vec<(String, Node)>;

pub enum Node {
    Table(Entries),
    List(Vec<Node>),
    Text(String),
    /// A boolean, a number or a date.
    Other(Value),
}

/// What comes in of `entries`, with the values of `set` over it.
pub fn filter(entries: Entries, set: &Table, filter: &mut Filter<'_>) -> Entries {
    let mut kept = filter_table(entries, &[], filter);
    overlay(&mut kept, from_toml(set.clone()));
    kept
}

pub fn from_toml(table: Table) -> Entries {
    table.into_iter().map(|(key, value)| (key, value.into())).collect()
}

pub fn to_toml(entries: Entries) -> Table {
    entries.into_iter().map(|(key, node)| (key, node.into())).collect()
}

fn filter_table(entries: Entries, parents: &[&str], filter: &mut Filter<'_>) -> Entries {
    let (mut kept, mut is_usable) = (Entries::new(), true);
    for (key, node) in entries {
        let name = [parents, &[&key]].concat();
        match filter_node(node, &name, filter) {
            Some(node) => kept.push((key, node)),
            None => is_usable &= parents.is_empty() || !filter.is_essential(&name),
        }
    }
    if is_usable { kept } else { Entries::new() }
}

fn filter_node(node: Node, name: &[&str], filter: &mut Filter<'_>) -> Option<Node> {
    match node {
        Node::Table(entries) if entries.is_empty() && filter.knows(name) => {
            filter.setting(name, "").map(|_| Node::Table(entries))
        }
        Node::Table(entries) => Some(filter_table(entries, name, filter)).filter(|it| !it.is_empty()).map(Node::Table),
        Node::Text(text) => filter.setting(name, &text).map(Node::Text),
        Node::List(items) if items.is_empty() => filter.setting(name, "").map(|_| Node::List(items)),
        Node::List(items) => {
            let count = items.len();
            let is_whole = |it: &Node| matches!(it, Node::Table(_)) || it.text().is_some_and(|it| it.contains("://"));
            let stand_alone = filter.is_rule(name) || items.iter().all(is_whole);
            let kept = Vec::from_iter(items.into_iter().filter_map(|item| filter_node(item, name, filter)));
            // Other lists may be command lines, where one word announces a secret in the next, and none can be missed.
            let line = kept.iter().filter_map(Node::text).collect::<Vec<_>>().join(" ");
            if !stand_alone && (kept.len() < count || filter.setting(name, &line).is_none_or(|it| it != line)) {
                filter.leave_out(filter::label(name));
                return None;
            }
            (!kept.is_empty()).then_some(Node::List(kept))
        }
        Node::Other(value) => filter.setting(name, &value.to_string()).map(|_| Node::Other(value)),
    }
}

fn overlay(base: &mut Entries, over: Entries) {
    for (key, node) in over {
        // Of a key that JSON has twice, the last counts.
        match (base.iter_mut().rfind(|(known, _)| *known == key), node) {
            (Some((_, Node::Table(base))), Node::Table(over)) => overlay(base, over),
            (Some((_, old)), node) => *old = node,
            (None, node) => base.push((key, node)),
        }
    }
}

impl Node {
    fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

impl From<Value> for Node {
    fn from(value: Value) -> Self {
        match value {
            Value::Table(table) => Self::Table(from_toml(table)),
            Value::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
            Value::String(text) => Self::Text(text),
            other => Self::Other(other),
        }
    }
}

impl From<Node> for Value {
    fn from(node: Node) -> Self {
        match node {
            Node::Table(entries) => Self::Table(to_toml(entries)),
            Node::List(items) => Self::Array(items.into_iter().map(Self::from).collect()),
            Node::Text(text) => Self::String(text),
            Node::Other(value) => value,
        }
    }
}

impl Serialize for Node {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Table(entries) => serializer.collect_map(entries.iter().map(|(key, node)| (key, node))),
            Self::List(items) => items.serialize(serializer),
            Self::Text(text) => text.serialize(serializer),
            Self::Other(value) => value.serialize(serializer),
        }
    }
}
