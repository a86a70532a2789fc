//! Writes the types, bounds and generics of rustdoc's JSON as Rust source. It panics on a form that it does not know.

use std::collections::BTreeMap;

use serde_json::Value;

/// Rustdoc names an item by where it is defined. These turn that into a path that a program can write, in order.
const PRIVATE_MODULES: &[(&str, &str)] = &[
    ("serde_core::", "serde::"),
    ("alloc::", "std::"),
    ("core::", "std::"),
    ("::btree::map::", "::"),
    ("::function::", "::"),
    ("::io::error::", "::io::"),
    ("::net::stream::", "::net::"),
    ("::traits::collect::", "::"),
    ("::traits::iterator::", "::"),
    ("::str::traits::", "::str::"),
    ("schemars::schema::", "schemars::"),
    ("serde_json::raw::", "serde_json::value::"),
];

/// These are written without their path, to keep the lines short.
const PRELUDE: [&str; 13] =
    ["Box", "Clone", "Copy", "Default", "Eq", "From", "Into", "Option", "PartialEq", "Send", "String", "Sync", "Vec"];

#[derive(Clone, Copy)]
pub struct Syntax<'a> {
    /// One crate's JSON.
    pub docs: &'a Value,
    /// The public path of each of our items, by the path that it is defined at.
    pub public: &'a BTreeMap<String, String>,
    /// What to write for `Self`.
    pub own_type: &'a str,
}

impl Syntax<'_> {
    pub fn of_type(self, of: &Value) -> String {
        match tagged(of) {
            ("resolved_path", path) => self.path(path, Vec::new()),
            ("generic", name) if name == "Self" => self.own_type.to_owned(),
            ("primitive", name) if name == "never" => "!".to_owned(),
            ("generic" | "primitive", name) => text(name).to_owned(),
            ("tuple", parts) => format!("({})", joined(parts, "", |part| self.of_type(part) + ",")),
            ("slice", element) => format!("[{}]", self.of_type(element)),
            ("array", array) => format!("[{}; {}]", self.of_type(&array["type"]), text(&array["len"])),
            ("impl_trait", bounds) => format!("impl {}", self.bounds(bounds)),
            ("qualified_path", path) => format!("{}::{}", self.of_type(&path["self_type"]), text(&path["name"])),
            ("borrowed_ref", reference) => {
                let lifetime = reference["lifetime"].as_str().map(|name| format!("{name} ")).unwrap_or_default();
                let mutable = if reference["is_mutable"] == true { "mut " } else { "" };
                format!("&{lifetime}{mutable}{}", self.of_type(&reference["type"]))
            }
            ("function_pointer", pointer) => {
                let inputs = joined(&pointer["sig"]["inputs"], ", ", |input| self.of_type(&input[1]));
                format!("fn({inputs}){}", self.output(&pointer["sig"]))
            }
            (form, _) => panic!("cannot write a type of the form `{form}`; add it here"),
        }
    }

    /// A type or a trait, with its own arguments and then `more`.
    pub fn path(self, path: &Value, more: Vec<String>) -> String {
        let defined = definition(self.docs, &path["id"]);
        let name = self.public.get(&defined).cloned().unwrap_or_else(|| foreign(defined));
        if let Some(call) = path["args"].get("parenthesized") {
            return format!("{name}({}){}", joined(&call["inputs"], ", ", |it| self.of_type(it)), self.output(call));
        }
        let angled = &path["args"]["angle_bracketed"];
        let arguments = list(&angled["args"]).iter().map(|argument| match tagged(argument) {
            ("lifetime", name) => text(name).to_owned(),
            (_, of) => self.of_type(of),
        });
        let constraints = list(&angled["constraints"])
            .iter()
            .map(|it| format!("{} = {}", text(&it["name"]), self.of_type(&it["binding"]["equality"]["type"])));
        name + &angle_brackets(&arguments.chain(constraints).chain(more).collect::<Vec<_>>())
    }

    /// The ` -> T` of a signature.
    pub fn output(self, signature: &Value) -> String {
        let output = Some(&signature["output"]).filter(|output| !output.is_null());
        output.map(|output| format!(" -> {}", self.of_type(output))).unwrap_or_default()
    }

    /// The declaration of each generic parameter, with its bounds.
    pub fn parameters(self, generics: &Value) -> Vec<String> {
        assert!(list(&generics["where_predicates"]).is_empty(), "cannot write a `where` clause; add it here");
        let declare = |parameter: &Value| match self.bounds(&parameter["kind"]["type"]["bounds"]).as_str() {
            "" => text(&parameter["name"]).to_owned(),
            bounds => format!("{}: {bounds}", text(&parameter["name"])),
        };
        named_parameters(generics).map(declare).collect()
    }

    fn bounds(self, bounds: &Value) -> String {
        joined(bounds, " + ", |bound| match tagged(bound) {
            ("outlives", lifetime) => text(lifetime).to_owned(),
            (_, bound) => self.path(&bound["trait"], Vec::new()),
        })
    }
}

/// The names of the type parameters that a caller can give.
pub fn type_names(generics: &Value) -> Vec<String> {
    let types = named_parameters(generics).filter(|parameter| parameter["kind"]["lifetime"].is_null());
    types.map(|parameter| text(&parameter["name"]).to_owned()).collect()
}

pub fn angle_brackets(parts: &[String]) -> String {
    if parts.is_empty() { String::new() } else { format!("<{}>", parts.join(", ")) }
}

/// The path that an item is defined at.
pub fn definition(docs: &Value, id: &Value) -> String {
    joined(&docs["paths"][id.to_string()]["path"], "::", |part| text(part).to_owned())
}

/// The name and the content of an enum's variant.
pub fn tagged(value: &Value) -> (&str, &Value) {
    match value.as_object().and_then(|object| object.iter().next()) {
        Some((tag, content)) => (tag, content),
        None => (text(value), &Value::Null),
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("rustdoc's format has changed: {value} is not a string"))
}

pub fn joined(items: &Value, separator: &str, write: impl FnMut(&Value) -> String) -> String {
    list(items).iter().map(write).collect::<Vec<_>>().join(separator)
}

/// An `impl Trait` argument is a parameter with no name.
fn named_parameters(generics: &Value) -> impl Iterator<Item = &Value> {
    list(&generics["params"]).iter().filter(|parameter| parameter["kind"]["type"]["is_synthetic"] != true)
}

fn foreign(defined: String) -> String {
    let path = PRIVATE_MODULES.iter().fold(defined, |path, (private, public)| path.replace(private, public));
    match path.rsplit_once("::") {
        Some((_, name)) if path.starts_with("std::") && PRELUDE.contains(&name) => name.to_owned(),
        _ => path,
    }
}
