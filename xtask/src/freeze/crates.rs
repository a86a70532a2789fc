//! Writes a program that uses every public item of the Rust crates, so that it stops compiling when one goes or
//! changes its type. It goes on compiling when an item, a public field or a variant is added.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::Value;

use super::syntax::{Syntax, angle_brackets, definition, joined, list, tagged, text, type_names};

/// Rustdoc lists these, but they are unstable, or say nothing that a program can rely on.
const UNNAMED_TRAITS: [&str; 7] =
    ["Drop", "Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];

/// `crates` has rustdoc's JSON of each.
pub fn source(crates: &[Value]) -> Result<String> {
    let exports: Vec<_> = crates.iter().flat_map(|docs| exports(docs, item(docs, &docs["root"]), "")).collect();
    let mut public = BTreeMap::new();
    for Export { docs, id, path } in &exports {
        public.entry(definition(docs, id)).or_insert_with(|| path.clone());
    }
    let mut lines = vec!["// Written by `cargo xtask freeze`. Never edit it.".to_owned()];
    for Export { docs, id, path } in &exports {
        lines.push(format!("use {path} as _;"));
        if public[&definition(docs, id)] == *path && !item(docs, id).is_null() {
            let uses = uses(Syntax { docs, public: &public, own_type: path }, item(docs, id))?;
            lines.extend(uses.iter().map(|line| format!("const _: () = {{ {line} }};")));
        }
    }
    Ok(lines.join("\n") + "\n")
}

/// One public path of an item.
struct Export<'a> {
    docs: &'a Value,
    id: &'a Value,
    path: String,
}

fn item<'a>(docs: &'a Value, id: &Value) -> &'a Value {
    &docs["index"][id.to_string()]
}

fn items<'a>(docs: &'a Value, ids: &'a Value) -> impl Iterator<Item = &'a Value> {
    list(ids).iter().map(|id| item(docs, id))
}

fn exports<'a>(docs: &'a Value, module: &'a Value, parent: &str) -> Vec<Export<'a>> {
    let prefix = format!("{parent}{}::", text(&module["name"]));
    let mut found = Vec::new();
    for child in items(docs, &module["inner"]["module"]["items"]) {
        let (kind, inner) = tagged(&child["inner"]);
        let named = if kind == "use" { inner } else { child };
        found.push(Export { docs, id: &named["id"], path: format!("{prefix}{}", text(&named["name"])) });
        if kind == "module" {
            found.extend(exports(docs, child, &prefix));
        }
    }
    found
}

/// Items that compile as long as this one, at `syntax.own_type`, can be used as it can now.
fn uses(syntax: Syntax<'_>, exported: &Value) -> Result<Vec<String>> {
    let (path, (kind, inner)) = (syntax.own_type, tagged(&exported["inner"]));
    Ok(match kind {
        "module" => Vec::new(),
        "constant" | "function" => value(syntax, path, exported, Vec::new()).into_iter().collect(),
        "struct" => [fields(syntax, &inner["kind"]), implementations(syntax, inner)].concat(),
        "enum" => {
            let variants = items(syntax.docs, &inner["variants"]).flat_map(|it| variant(syntax, it));
            variants.chain(implementations(syntax, inner)).collect()
        }
        "trait" => trait_items(syntax, inner),
        "type_alias" => {
            let generics = angle_brackets(&type_names(&inner["generics"]));
            vec![format!("fn f{generics}(it: {path}{generics}) -> {} {{ it }}", syntax.of_type(&inner["type"]))]
        }
        _ => bail!("cannot freeze {path}, which is a {kind}; add that kind to xtask/src/freeze/crates.rs"),
    })
}

/// Calls a function, or reads a constant. `generics` are those of what it is in.
fn value(syntax: Syntax<'_>, path: &str, item: &Value, mut generics: Vec<String>) -> Option<String> {
    match tagged(&item["inner"]) {
        ("constant" | "assoc_const", constant) => {
            let of = syntax.of_type(&constant["type"]).replace("&'static ", "&").replace('&', "&'static ");
            Some(format!("fn f{}() -> {of} {{ {path} }}", angle_brackets(&generics)))
        }
        ("function", function) => {
            generics.splice(..0, syntax.parameters(&function["generics"]));
            let (signature, name) = (&function["sig"], |input: &Value| text(&input[0]).replace("self", "it"));
            let inputs = list(&signature["inputs"]).iter().enumerate();
            let (names, declared): (Vec<_>, Vec<_>) = inputs
                .map(|(index, input)| {
                    // A parameter may be a pattern.
                    let name = Some(name(input)).filter(|name| name.starts_with(char::is_alphabetic));
                    let name = name.unwrap_or(format!("p{index}"));
                    (name.clone(), format!("{name}: {}", syntax.of_type(&input[1])))
                })
                .unzip();
            let given = angle_brackets(&type_names(&function["generics"])).replacen('<', "::<", 1);
            let constant = if function["header"]["is_const"] == true { "const " } else { "" };
            let head = format!("{constant}fn f{}({})", angle_brackets(&generics), declared.join(", "));
            Some(format!("{head}{} {{ {path}{given}({}) }}", syntax.output(signature), names.join(", ")))
        }
        _ => None,
    }
}

/// Reads each public field. If all are public, builds the struct from another, as `..Default::default()` does.
fn fields(syntax: Syntax<'_>, kind: &Value) -> Vec<String> {
    let (path, (_, shape)) = (syntax.own_type, tagged(kind));
    let ids = shape.get("fields").unwrap_or(shape);
    let read = |field: &Value| {
        let of = syntax.of_type(field["inner"].get("struct_field")?);
        Some(format!("fn f(it: {path}) -> {of} {{ it.{} }}", text(&field["name"])))
    };
    let is_open = shape["has_stripped_fields"] != true && !list(ids).contains(&Value::Null);
    let build = is_open.then(|| format!("fn f(it: {path}) {{ {path} {{ ..it }}; }}"));
    items(syntax.docs, ids).filter_map(read).chain(build).collect()
}

fn variant(syntax: Syntax<'_>, variant: &Value) -> Vec<String> {
    let (owner, path) = (syntax.own_type, format!("{}::{}", syntax.own_type, text(&variant["name"])));
    let of = |field: &Value| syntax.of_type(&field["inner"]["struct_field"]);
    match tagged(&variant["inner"]["variant"]["kind"]) {
        ("struct", shape) => {
            let read = |field: &Value| {
                let pattern = format!("{path} {{ {}: field, .. }}", text(&field["name"]));
                format!("fn f(it: {owner}) {{ if let {pattern} = it {{ let _: {} = field; }} }}", of(field))
            };
            items(syntax.docs, &shape["fields"]).map(read).collect()
        }
        ("tuple", ids) => {
            vec![format!("fn f() -> fn({}) -> {owner} {{ {path} }}", joined(ids, ", ", |id| of(item(syntax.docs, id))))]
        }
        _ => vec![format!("fn f() -> {owner} {{ {path} }}")],
    }
}

/// Uses a type's own methods and constants, and requires each trait that it has.
fn implementations(syntax: Syntax<'_>, of: &Value) -> Vec<String> {
    let (owner, mut lines, mut traits) = (syntax.own_type, Vec::new(), Vec::new());
    for block in items(syntax.docs, &of["impls"]).map(|block| &block["inner"]["impl"]) {
        let (name, members) = (&block["trait"], items(syntax.docs, &block["items"]));
        if name.is_null() {
            let path = |member: &Value| format!("{owner}::{}", text(&member["name"]));
            lines.extend(members.filter_map(|member| value(syntax, &path(member), member, Vec::new())));
            continue;
        }
        let is_unnamed = UNNAMED_TRAITS.contains(&text(&name["path"]));
        if is_unnamed || block["is_negative"] == true || !block["blanket_impl"].is_null() {
            continue;
        }
        let associated = members.filter_map(|member| {
            Some(format!("{} = {}", text(&member["name"]), syntax.of_type(&member["inner"].get("assoc_type")?["type"])))
        });
        let (bound, implementor) = (syntax.path(name, associated.collect()), syntax.of_type(&block["for"]));
        if implementor == owner {
            traits.push(bound.replace("'de", "'static"));
        } else {
            lines.push(format!("fn f(it: {implementor}) -> impl {bound} {{ it }}"));
        }
    }
    lines.push(format!("fn f(it: {owner}) -> impl Sized + {} {{ it }}", traits.join(" + ")));
    lines
}

/// Uses each function and constant of a trait, for any type that has it.
fn trait_items(syntax: Syntax<'_>, of: &Value) -> Vec<String> {
    let name = format!("{}{}", syntax.own_type, angle_brackets(&type_names(&of["generics"])));
    let generics = [syntax.parameters(&of["generics"]), vec![format!("This: {name}")]].concat();
    let syntax = Syntax { own_type: "This", ..syntax };
    let path = |member: &Value| format!("<This as {name}>::{}", text(&member["name"]));
    items(syntax.docs, &of["items"]).filter_map(|it| value(syntax, &path(it), it, generics.clone())).collect()
}
