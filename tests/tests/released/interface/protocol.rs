//! The released methods and MCP tools: their schemas, and the names that the daemon gives as data.

use std::path::Path;

use sandboxd_protocol::Method;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::method::Visitor;
use sandboxd_tests::{Mode, World};
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::compare::Direction::{self, Input, Output};
use super::compare::{self, Schema, list, members};
use crate::frozen::{self, Names};
use crate::mcp::Session;

const SCHEMA: &str = "protocol.schema.json";
const TOOLS: &str = "mcp-tools.json";
const NAMES: &str = "protocol.txt";

#[test]
fn the_schema_only_grows() {
    check_schemas(SCHEMA, &published_schema().parse().unwrap(), |old, new| {
        // The other definitions are types, which are reached from these.
        let roots = members(&old["$defs"]).filter(|(name, _)| name.contains('.') || *name == "notification");
        let compare = |(name, node): (&String, &Value)| {
            let direction = if name.ends_with(".params") { Input } else { Output };
            compare::breaks(name, Schema::whole(old).at(node), Schema::whole(new).at(&new["$defs"][name]), direction)
        };
        // A profile is in one result, and is also what people write.
        let profile = |document| Schema::whole(document).at(&document["$defs"]["ProfileFile"]);
        roots.flat_map(compare).chain(compare::breaks("profile", profile(old), profile(new), Input)).collect()
    });
}

#[test]
fn the_mcp_tools_only_grow() {
    const SIDES: [(&str, Direction); 2] = [("inputSchema", Input), ("outputSchema", Output)];
    check_schemas(TOOLS, &mcp_tools(), |old, new| {
        let compare = |name: &String, (side, direction)| {
            let (old, new) = (Schema::whole(&old[name][side]), Schema::whole(&new[name][side]));
            compare::breaks(&format!("{name}.{side}"), old, new, direction)
        };
        members(old).flat_map(|(name, _)| SIDES.map(|side| compare(name, side)).concat()).collect()
    });
}

#[test]
fn methods_limits_profiles_and_certain_fields_are_kept() {
    frozen::check_names(NAMES, &names());
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_protocol() {
    frozen::write(SCHEMA, &published_schema());
    let tools = mcp_tools();
    let lines: Vec<_> = members(&tools).map(|(name, tool)| format!("\"{name}\": {tool}")).collect();
    frozen::write(TOOLS, &format!("{{\n{}\n}}\n", lines.join(",\n")));
    frozen::write_names(NAMES, &names());
}

#[track_caller]
fn check_schemas(name: &str, today: &Value, breaks: impl Fn(&Value, &Value) -> Vec<String>) {
    for file in frozen::releases().iter().map(|release| release.join(name)) {
        frozen::assert_none(&file, &breaks(&frozen::read(&file).parse().unwrap(), today));
    }
}

/// `cargo xtask lint` keeps this file equal to the types.
fn published_schema() -> String {
    frozen::read(&frozen::releases()[0].join(Path::new("../../../../docs").join(SCHEMA)))
}

/// The schemas of what `sbx mcp` offers with no flag, by the tool's name.
fn mcp_tools() -> Value {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    let id = session.request("tools/list", json!({}));
    let listed = session.result(id);
    session.end().success();
    let schemas = |tool: &Value| json!({ "inputSchema": tool["inputSchema"], "outputSchema": tool["outputSchema"] });
    let named = list(&listed["tools"]).iter().map(|tool| (tool["name"].as_str().unwrap().to_owned(), schemas(tool)));
    named.collect::<Map<_, _>>().into()
}

fn names() -> Names {
    let mut certain = CertainFields::default();
    sandboxd_protocol::visit(&mut certain);
    certain.add::<Event>("notification");
    let (mut names, world) = (certain.0, World::new(Mode::User));
    let (hello, profiles) = ["hello", "list_profiles"].map(|method| world.connect().call(method, json!({}))).into();
    names.insert(format!("protocol {}", hello["protocol"]));
    names.extend(list(&hello["features"]).iter().map(|method| format!("method {method}")));
    names.extend(members(&hello["limits"]).map(|(limit, _)| format!("limit {limit}")));
    names.extend(list(&profiles["profiles"]).iter().map(|profile| format!("profile {}", profile["name"])));
    names
}

/// The fields that a result always has, if only as null. The published schema does not say, since it describes what
/// can be read, and a reader takes a missing field for null.
#[derive(Default)]
struct CertainFields(Names);

impl CertainFields {
    fn add<T: schemars::JsonSchema>(&mut self, name: &str) {
        let schema = SchemaSettings::default().for_serialize().into_generator().into_root_schema_for::<T>();
        self.walk(name, Schema::whole(schema.as_value()));
    }

    fn walk(&mut self, path: &str, schema: Schema<'_>) {
        for form in schema.alternatives() {
            let path = compare::tag(&form).map_or(path.to_owned(), |tag| format!("{path}({tag})"));
            let certain = list(&form["required"]).iter().map(|field| field.as_str().unwrap());
            self.0.extend(certain.map(|field| format!("{path}.{field}: always present")));
            for (name, field) in members(&form["properties"]) {
                self.walk(&format!("{path}.{name}"), schema.at(field));
            }
            for inner in ["items", "additionalProperties"].into_iter().filter_map(|key| form.get(key)) {
                self.walk(&format!("{path}[]"), schema.at(inner));
            }
        }
    }
}

impl Visitor for CertainFields {
    fn visit<M: Method>(&mut self) {
        self.add::<M::Output>(M::NAME);
    }
}
