//! Says how a JSON Schema breaks a program that was written for an earlier one. Types are compared by shape, so
//! they may be renamed. A keyword that it does not know is a failure, and never a pass.

use serde_json::{Map, Value, json};

/// Who writes the values that a schema describes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// The program: all that was accepted must still be.
    Input,
    /// We do: all that the program could count on must still hold.
    Output,
}

/// A schema, and the document that its references point into.
#[derive(Clone, Copy)]
pub struct Schema<'a> {
    pub document: &'a Value,
    pub node: &'a Value,
}

const NOTES: [&str; 5] = ["$defs", "$schema", "default", "description", "title"];
const RULES: [&str; 9] =
    ["additionalProperties", "const", "format", "items", "maximum", "minimum", "properties", "required", "type"];

pub fn breaks(path: &str, old: Schema<'_>, new: Schema<'_>, direction: Direction) -> Vec<String> {
    if new.node.is_null() {
        return vec![format!("{path} is gone")];
    }
    let (olds, news, mut found) = (old.alternatives(), new.alternatives(), Vec::new());
    if direction == Direction::Input && old.node.get("default").is_some_and(|it| *it != new.node["default"]) {
        found.push(format!("{path} has another default"));
    }
    for before in &olds {
        let candidates = news.iter().filter(|after| covers(after, before));
        let outcomes = candidates.map(|after| shape_breaks(path, old.at(before), new.at(after), direction));
        match outcomes.min_by_key(Vec::len) {
            Some(outcome) => found.extend(outcome),
            None if direction == Direction::Output && before["type"] == "null" => {}
            None => found.push(format!("{path} can no longer be {}", label(before))),
        }
    }
    if direction == Direction::Output {
        let is_known = |after: &&Value| olds.iter().any(|it| it["type"] == after["type"] || covers(it, after));
        found.extend(news.iter().filter(|it| !is_known(it)).map(|it| format!("{path} can now be {}", label(it))));
    }
    found
}

impl<'a> Schema<'a> {
    pub fn whole(document: &'a Value) -> Self {
        Self { document, node: document }
    }

    pub fn at(self, node: &'a Value) -> Self {
        Self { node, ..self }
    }

    /// The forms that a value can take, each with at most one type and one constant.
    pub fn alternatives(self) -> Vec<Value> {
        let mut own: Map<String, Value> = self.node.as_object().cloned().unwrap_or_default();
        own.retain(|key, _| !NOTES.contains(&key.as_str()));
        let branches: Vec<Value> = if let Some(reference) = own.remove("$ref") {
            vec![self.document.pointer(&reference.as_str().unwrap()[1..]).unwrap().clone()]
        } else if let Some(branches) = own.remove("anyOf").or_else(|| own.remove("oneOf")) {
            list(&branches).to_vec()
        } else if let Some(values) = own.remove("enum") {
            own.remove("type");
            let constant = |value: &Value| match value {
                Value::Null => json!({ "type": "null" }),
                _ => json!({ "type": "string", "const": value.as_str().unwrap() }),
            };
            list(&values).iter().map(constant).collect()
        } else if own.get("type").is_some_and(Value::is_array) {
            list(&own.remove("type").unwrap()).iter().map(|name| json!({ "type": name })).collect()
        } else {
            own.keys().for_each(|key| assert!(RULES.contains(&key.as_str()), "teach this file the keyword `{key}`"));
            return if *self.node == false { Vec::new() } else { vec![own.into()] };
        };
        let mut forms: Vec<_> = branches.iter().flat_map(|branch| self.at(branch).alternatives()).collect();
        for form in forms.iter_mut().filter(|form| form["type"] != "null") {
            for (key, value) in &own {
                assert!(RULES.contains(&key.as_str()) && form[key].is_null(), "teach this file to merge `{key}`");
                form[key] = value.clone();
            }
        }
        forms
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// The constant that tells a form from the others: its own, or that of a field such as a notification's `method`.
pub fn tag(form: &Value) -> Option<&Value> {
    form.get("const").or_else(|| members(&form["properties"]).find_map(|(_, field)| field.get("const")))
}

fn label(form: &Value) -> String {
    tag(form).or(form.get("type")).map_or("anything".to_owned(), Value::to_string)
}

/// Whether `wide` has the type and the tag to stand for `narrow`.
fn covers(wide: &Value, narrow: &Value) -> bool {
    let is_number = wide["type"] == "number" && narrow["type"] == "integer";
    let has_type = wide["type"].is_null() || wide["type"] == narrow["type"] || is_number;
    has_type && tag(wide).is_none_or(|own| Some(own) == tag(narrow))
}

/// Compares two alternatives of the same type.
fn shape_breaks(path: &str, old: Schema<'_>, new: Schema<'_>, direction: Direction) -> Vec<String> {
    let (mut found, is_input) = (Vec::new(), direction == Direction::Input);
    let (wide, narrow) = if is_input { (new.node, old.node) } else { (old.node, new.node) };
    if range(wide).0 > range(narrow).0 || range(wide).1 < range(narrow).1 {
        found.push(format!("{path} has another range"));
    }
    for name in list(&wide["required"]).iter().filter(|name| !list(&narrow["required"]).contains(name)) {
        found.push(format!(
            "{path}.{} is now {}",
            name.as_str().unwrap(),
            if is_input { "required" } else { "optional" }
        ));
    }
    let path = match tag(old.node) {
        Some(tag) => format!("{path}({tag})"),
        None => path.to_owned(),
    };
    for (name, field) in members(&old.node["properties"]) {
        found.extend(breaks(
            &format!("{path}.{name}"),
            old.at(field),
            new.at(&new.node["properties"][name]),
            direction,
        ));
    }
    for key in ["items", "additionalProperties"].into_iter().filter(|key| old.node[key].is_object()) {
        found.extend(breaks(&format!("{path}[]"), old.at(&old.node[key]), new.at(&new.node[key]), direction));
    }
    found
}

/// The least and the greatest number, from the bounds or from a format such as `uint32`.
fn range(form: &Value) -> (f64, f64) {
    let bits = form["format"].as_str().and_then(|format| format.split_once("int")).map(|(sign, bits)| {
        let bits: i32 = bits.parse().unwrap_or(64);
        if sign == "u" { bits } else { bits - 1 }
    });
    let greatest = bits.map_or(f64::INFINITY, |bits| 2f64.powi(bits));
    (form["minimum"].as_f64().unwrap_or(-greatest), form["maximum"].as_f64().unwrap_or(greatest))
}

#[cfg(test)]
mod tests {
    use super::Direction::{Input, Output};
    use super::*;

    fn released() -> Value {
        json!({
            "type": "object",
            "required": ["id"],
            "properties": {
                "id": { "type": "integer", "format": "uint32", "minimum": 0 },
                "name": { "type": ["string", "null"] },
                "wait": { "type": "boolean", "default": true },
                "modes": { "type": "array", "items": { "$ref": "#/$defs/Mode" } },
            },
            "$defs": { "Mode": { "oneOf": [{ "type": "string", "enum": ["on"] }, { "type": "string", "const": "off" }] } },
        })
    }

    #[track_caller]
    fn check(pointer: &str, replacement: Value, as_input: &str, as_output: &str) {
        let (old, mut new) = (released(), released());
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        new.pointer_mut(parent).unwrap()[key] = replacement;
        let found = [Input, Output].map(|direction| breaks("", Schema::whole(&old), Schema::whole(&new), direction));
        assert_eq!(found.map(|lines| lines.join("; ")), [as_input, as_output]);
    }

    #[test]
    fn additions_pass() {
        check("/properties/more", json!({ "type": "string" }), "", "");
        check("/$defs/Mode", json!({ "type": "string", "enum": ["on", "off", "auto"] }), "", "");
    }

    #[test]
    fn removals_and_changes_fail() {
        check("/properties/name", Value::Null, ".name is gone", ".name is gone");
        let lost = r#".modes[] can no longer be "off""#;
        check("/$defs/Mode", json!({ "type": "string", "enum": ["on"] }), lost, lost);
        let lost = r#".id can no longer be "integer""#;
        check("/properties/id/type", json!("string"), lost, &format!(r#"{lost}; .id can now be "string""#));
    }

    #[test]
    fn some_changes_break_one_direction() {
        check("/required", json!(["id", "name"]), ".name is now required", "");
        check("/required", json!([]), "", ".id is now optional");
        check("/properties/name/type", json!("string"), r#".name can no longer be "null""#, "");
        check("/properties/id/type", json!(["integer", "null"]), "", r#".id can now be "null""#);
        check("/properties/id/format", json!("uint16"), ".id has another range", "");
        check("/properties/id/format", json!("uint64"), "", ".id has another range");
        check("/properties/wait/default", json!(false), ".wait has another default", "");
    }
}
