//! Rewrites a generated JSON Schema in the few keywords that every provider and local server takes.
//!
//! One schema that a provider rejects fails the whole request. So there are no references, no `oneOf` or `anyOf`, no
//! formats, and in an input one type to a value.

use schemars::Schema;
use serde_json::{Map, Value, json};

pub fn for_input(schema: &Schema) -> Value {
    plain(schema.as_value(), schema.as_value(), Direction::Input)
}

pub fn for_output(schema: &Schema) -> Value {
    plain(schema.as_value(), schema.as_value(), Direction::Output)
}

/// Removes these properties at every depth.
pub fn remove_properties(schema: &mut Value, names: &[&str]) {
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.retain(|name, _| !names.contains(&name.as_str()));
        properties.values_mut().for_each(|property| remove_properties(property, names));
    }
    if let Some(Value::Array(required)) = schema.get_mut("required") {
        required.retain(|name| !names.iter().any(|removed| name == removed));
    }
    if let Some(items) = schema.get_mut("items") {
        remove_properties(items, names);
    }
}

/// Rewrites the descriptions at every depth, and removes those that become empty.
pub fn rewrite_descriptions(schema: &mut Value, rewrite: &impl Fn(&str) -> String) {
    let Value::Object(keywords) = schema else { return };
    let text = keywords.remove("description").and_then(|text| text.as_str().map(rewrite));
    keywords.extend(text.filter(|text| !text.is_empty()).map(|text| ("description".to_owned(), text.into())));
    let properties = keywords.get_mut("properties").and_then(Value::as_object_mut);
    properties.into_iter().flat_map(Map::values_mut).for_each(|property| rewrite_descriptions(property, rewrite));
    keywords.get_mut("items").into_iter().for_each(|items| rewrite_descriptions(items, rewrite));
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    /// An optional value is left out, so it need not be nullable.
    Input,
    /// Clients validate results, so what can be null must say so.
    Output,
}

fn plain(schema: &Value, root: &Value, direction: Direction) -> Value {
    let convert = |inner: &Value| plain(inner, root, direction);
    let target = schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?));
    let choices = schema["oneOf"].as_array().or(schema["anyOf"].as_array());
    let mut result = match (target, choices) {
        (Some(target), _) => convert(target),
        (None, Some(choices)) => join(choices.iter().map(convert).collect(), direction),
        (None, None) => json!({}),
    };
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("type", Value::Array(types)) if direction == Direction::Input => result["type"] = types[0].clone(),
            ("type" | "enum" | "required", _) | ("additionalProperties", Value::Bool(_)) => {
                result[keyword] = value.clone();
            }
            ("const", _) => result["enum"] = json!([value]),
            ("items" | "additionalProperties", _) => result[keyword] = convert(value),
            ("properties", Value::Object(properties)) => {
                result[keyword] = properties.iter().map(|(name, inner)| (name.clone(), convert(inner))).collect();
            }
            ("description", Value::String(own)) => {
                // What each value of an enumeration means is worth keeping beside what the parameter is for.
                let values = result.get("enum").map_or("", |_| description(&result));
                result[keyword] = json!(format!("{} {values}", own.replace('\n', " ")).trim_end());
            }
            _ => {}
        }
    }
    result
}

/// One schema that admits all of `choices`: a value or null, the values of an enumeration, or tagged objects.
fn join(mut choices: Vec<Value>, direction: Direction) -> Value {
    let is_nullable = choices.extract_if(.., |choice| choice["type"] == "null").count() > 0;
    let mut joined = match choices.as_slice() {
        [only] => only.clone(),
        all if all.iter().all(|choice| choice["enum"].is_array()) => join_values(all),
        all => join_objects(all),
    };
    if is_nullable && direction == Direction::Output {
        joined["type"] = json!([joined["type"], "null"]);
        if let Some(Value::Array(values)) = joined.get_mut("enum") {
            values.push(Value::Null);
        }
    }
    joined
}

fn join_values(choices: &[Value]) -> Value {
    let values: Vec<&Value> = choices.iter().filter_map(|choice| choice["enum"].as_array()).flatten().collect();
    let meaning =
        |choice: &Value| Some(format!("`{}`: {}", choice["enum"][0].as_str()?, choice["description"].as_str()?));
    let meanings: Vec<String> = choices.iter().filter_map(meaning).collect();
    let mut joined = json!({ "type": "string", "enum": values });
    if !meanings.is_empty() {
        joined["description"] = json!(meanings.join(" "));
    }
    joined
}

/// Objects that are told apart by `type` become one with all their properties. The description of `type` says which
/// of them each needs.
fn join_objects(choices: &[Value]) -> Value {
    let (mut properties, mut tags) = (Map::new(), Vec::new());
    for choice in choices {
        properties.extend(choice["properties"].as_object().cloned().unwrap_or_default());
        let required = choice["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let needs: String = required.filter(|name| *name != "type").map(|name| format!(" Needs `{name}`.")).collect();
        let meaning = format!("{}{needs}", description(choice));
        tags.push(json!({ "enum": choice["properties"]["type"]["enum"], "description": meaning }));
    }
    properties.insert("type".to_owned(), join_values(&tags));
    json!({ "type": "object", "properties": properties, "required": ["type"], "additionalProperties": false })
}

fn description(schema: &Value) -> &str {
    schema["description"].as_str().unwrap_or_default()
}
