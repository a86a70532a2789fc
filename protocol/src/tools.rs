//! The tools for a model: which methods they are, their schemas in each provider's form, and the check of a
//! model's arguments. No tool has a way to choose, widen or approve policy.

mod schema;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::keys::keys;
use crate::method::{Description, methods};
use crate::{Error, Result, files, network, processes, terminals, text};

methods! {
    "list_tools": ListTools => Tools, for All;
}

keys! {
    /// Gives the tools for a model, ready to put in a provider's request. A tool has the name and parameters of the
    /// method that runs it, less those that choose, widen or approve policy.
    pub struct ListTools {
        /// Default: `anthropic`.
        pub format: Format,
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// For `tools` in the Messages API.
    #[default]
    Anthropic,
    /// For `tools` in the Chat Completions API.
    Openai,
    /// For the result of `tools/list`, with annotations and output schemas.
    Mcp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tools {
    pub tools: Vec<Value>,
}

/// `list_tools`.
pub fn list(request: &ListTools) -> Tools {
    Tools { tools: TOOLS.iter().map(|tool| tool.describe(request.format)).collect() }
}

/// Checks a model's call, and returns the parameters for the method of that name.
///
/// A parameter that is null is left out, since some models fill every optional one so.
pub fn check_call(name: &str, arguments: Value) -> Result<Map<String, Value>> {
    let tool = find(name)?;
    let Value::Object(mut arguments) = arguments else {
        return Err(Error::invalid("the arguments must be a JSON object with named parameters"));
    };
    check_object(&mut arguments, &schema::for_input(&(tool.method().params)()))?;
    Ok(arguments)
}

/// Fails if no tool has this name.
pub fn check_name(name: &str) -> Result<()> {
    find(name).map(drop)
}

fn find(name: &str) -> Result<&'static Tool> {
    TOOLS.iter().find(|tool| tool.name == name).ok_or_else(|| {
        let known = TOOLS.iter().map(|tool| tool.name).collect::<Vec<_>>().join(", ");
        Error::not_found(format!("unknown tool `{}`; the tools are {known}", text::shorten(name, 64)))
    })
}

/// Parameters that are the person's to give. They are not offered, and a model that sends one is refused.
const WITHHELD: [&str; 9] = [
    "sandbox",
    "sandbox_id",
    "as_user",
    "caller_dir",
    "approval_id",
    "record",
    "resources",
    "run_on_host",
    "target_host",
];

/// Harmless parameters that a model has no use for. They are accepted, and left out of the schemas to save tokens.
const UNLISTED: [&str; 8] =
    ["encoding", "args_encoding", "path_encoding", "open_stdin", "agent", "idle_ms", "no_hooks", "pagers"];

struct Tool {
    name: &'static str,
    title: &'static str,
    effect: Effect,
    /// Added to the method's description.
    advice: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    /// Changes nothing in the sandbox.
    Reads,
    /// Only adds, and a second time adds nothing.
    Adds,
    /// May overwrite, remove or end something in the sandbox.
    Changes,
    /// Runs or drives a program, which may do all that the sandbox allows.
    Runs,
    /// Reads from the network.
    Fetches,
}

const fn tool(name: &'static str, title: &'static str, effect: Effect, advice: &'static str) -> Tool {
    Tool { name, title, effect, advice }
}

const TOOLS: [Tool; 25] = [
    tool(
        "run_command",
        "Run a command",
        Effect::Runs,
        "Try this first. Each call starts a new shell without a terminal; for a program that asks questions use \
         `open_shell`. `denials` lists what the sandbox's rules refused.",
    ),
    tool("wait_for_process", "Wait for a command", Effect::Reads, "Get its output with `read_process_output`."),
    tool("read_process_output", "Read a command's output", Effect::Reads, ""),
    tool("kill_process", "Signal a command", Effect::Changes, "`pid` is from `run_command`, not from `ps`."),
    tool("list_processes", "List commands", Effect::Reads, ""),
    tool("process_stats", "Measure a command", Effect::Reads, ""),
    tool("open_shell", "Open a terminal", Effect::Runs, "The `shell_` tools take its `session_id`."),
    tool("shell_exec", "Run a command in a terminal", Effect::Runs, ""),
    tool("shell_write", "Type into a terminal", Effect::Runs, ""),
    tool("shell_keys", "Press keys in a terminal", Effect::Runs, ""),
    tool("shell_read", "Read a terminal", Effect::Reads, ""),
    tool("shell_expect", "Wait for a pattern", Effect::Reads, ""),
    tool(
        "shell_expect_cases",
        "Wait for patterns and answer",
        Effect::Runs,
        "Tag a prompt `needs_user` if only the person can answer it, such as a password.",
    ),
    tool("shell_wait", "Wait for a terminal", Effect::Reads, ""),
    tool("shell_batch", "Run a dialogue in a terminal", Effect::Runs, ""),
    tool("shell_signal", "Signal a terminal's job", Effect::Changes, ""),
    tool("shell_screen", "See a terminal's screen", Effect::Reads, ""),
    tool("shell_close", "Close a terminal", Effect::Changes, ""),
    tool("read_file", "Read a file", Effect::Reads, "To search files, use `run_command` with grep."),
    tool("write_file", "Write a file", Effect::Changes, ""),
    tool("list_dir", "List a directory", Effect::Reads, ""),
    tool("stat_path", "Describe a path", Effect::Reads, ""),
    tool("make_dir", "Make a directory", Effect::Adds, ""),
    tool("remove_path", "Remove a path", Effect::Changes, ""),
    tool("fetch_url", "Fetch a URL", Effect::Fetches, ""),
];

impl Tool {
    fn method(&self) -> &'static Description {
        let mut methods =
            [processes::METHODS, terminals::METHODS, files::METHODS, network::METHODS].into_iter().flatten();
        methods.find(|method| method.name == self.name).expect("every tool is a method of these families")
    }

    fn describe(&self, format: Format) -> Value {
        let Self { name, title, effect, advice } = *self;
        let mut input = schema::for_input(&(self.method().params)());
        let summary = input.as_object_mut().and_then(|input| input.remove("description")).unwrap_or_default();
        let description = format!("{} {advice}", summary.as_str().unwrap_or_default());
        let description = description.trim_end();
        schema::remove_properties(&mut input, &[&WITHHELD[..], &UNLISTED].concat());
        // A harness cuts results to a size of its own, so the method's default would mislead.
        for size in ["max_bytes", "max_output_bytes"] {
            if let Some(size) = input["properties"].get_mut(size) {
                size["description"] = json!("How many bytes to return at most, if the default is too few or too many.");
            }
        }
        match format {
            Format::Anthropic => json!({ "name": name, "description": description, "input_schema": input }),
            Format::Openai => json!({
                "type": "function",
                "function": { "name": name, "description": description, "parameters": input },
            }),
            Format::Mcp => json!({
                "name": name,
                "title": title,
                "description": description,
                "inputSchema": input,
                "outputSchema": self.output_schema(),
                "annotations": {
                    "title": title,
                    "readOnlyHint": matches!(effect, Effect::Reads | Effect::Fetches),
                    "destructiveHint": matches!(effect, Effect::Changes | Effect::Runs),
                    "idempotentHint": effect == Effect::Adds,
                    "openWorldHint": matches!(effect, Effect::Runs | Effect::Fetches),
                },
            }),
        }
    }

    fn output_schema(&self) -> Value {
        let mut output = schema::for_output(&(self.method().result)());
        schema::remove_properties(&mut output, &["sandbox_id", "enforced"]);
        output["properties"]["note"] =
            json!({ "type": "string", "description": "What was refused or left out, and what to do next." });
        output
    }
}

/// Follows the schema into the steps of a batch and their cases, but not into `env`, whose keys are data.
fn check_object(arguments: &mut Map<String, Value>, schema: &Value) -> Result<()> {
    let Some(properties) = schema["properties"].as_object() else { return Ok(()) };
    if let Some(key) = WITHHELD.iter().find(|key| arguments.contains_key(**key)) {
        return Err(Error::denied(format!(
            "`{key}` is not yours to give: only the user chooses the sandbox, changes its rules or approves a call; \
             call again without it"
        )));
    }
    arguments.retain(|_, value| !value.is_null());
    for (key, value) in arguments {
        // The daemon's own message for an unknown key would list the withheld ones.
        let Some(property) =
            properties.get(key).or_else(|| properties.get("cwd").filter(|_| key == "working_directory"))
        else {
            let is_offered = |key: &&str| !WITHHELD.contains(key) && !UNLISTED.contains(key);
            let known = properties.keys().map(String::as_str).filter(is_offered).collect::<Vec<_>>().join(", ");
            return Err(Error::invalid(format!("unknown key `{}`; the keys are {known}", text::shorten(key, 64))));
        };
        for item in value.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            check_object(item, &property["items"])?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::ErrorKind;

    /// Every schema in every tool's input, the nested ones included.
    fn offered() -> Vec<Value> {
        let tools = list(&ListTools { format: Format::Anthropic }).tools;
        let mut schemas: Vec<Value> = tools.iter().map(|tool| tool["input_schema"].clone()).collect();
        let mut next = 0;
        while let Some(schema) = schemas.get(next).cloned() {
            schemas.extend(schema["properties"].as_object().into_iter().flat_map(|all| all.values().cloned()));
            schemas.extend(schema.get("items").cloned());
            next += 1;
        }
        schemas
    }

    /// A method's new parameter fails this until somebody has decided that a model may give it.
    #[test]
    fn only_reviewed_parameters_are_offered() {
        let reviewed = "all append args backup cases cols command content cursor cwd env follow input keys \
            kill_after_secs label match_echo max_bytes max_entries max_lines max_output_bytes merge_stderr mode offset path \
            pattern pid raw recursive respond retries rows secret session_id shell signal start_line stdin steps stream tag \
            timeout_ms timeout_secs type until url wait wait_ms";
        let schemas = offered();
        let names = schemas.iter().filter_map(|schema| schema["properties"].as_object()).flat_map(Map::keys);
        assert_eq!(names.map(String::as_str).collect::<BTreeSet<_>>(), reviewed.split_whitespace().collect());
    }

    #[test]
    fn inputs_keep_to_what_every_provider_takes() {
        let portable = ["type", "description", "properties", "required", "additionalProperties", "items", "enum"];
        for schema in offered() {
            assert!(schema.as_object().unwrap().keys().all(|key| portable.contains(&key.as_str())), "{schema}");
            assert!(schema["type"].is_string(), "{schema}");
            assert_eq!(schema["type"] == "array", schema.get("items").is_some(), "{schema}");
            for name in schema["required"].as_array().into_iter().flatten() {
                assert!(schema["properties"].get(name.as_str().unwrap()).is_some(), "{schema}");
            }
        }
    }

    #[test]
    fn the_three_forms_hold_the_same_tools() {
        let [anthropic, openai, mcp] =
            [Format::Anthropic, Format::Openai, Format::Mcp].map(|format| list(&ListTools { format }).tools);
        for ((anthropic, openai), mcp) in anthropic.iter().zip(&openai).zip(&mcp) {
            assert_eq!([&openai["function"]["name"], &mcp["name"]], [&anthropic["name"]; 2]);
            assert_eq!([&openai["function"]["parameters"], &mcp["inputSchema"]], [&anthropic["input_schema"]; 2]);
            assert!((20..=1024).contains(&anthropic["description"].as_str().unwrap().len()), "{anthropic}");
            assert_eq!(mcp["outputSchema"]["type"], "object");
            assert!(!WITHHELD.iter().any(|key| anthropic.to_string().contains(&format!("`{key}`"))), "{anthropic}");
        }
    }

    #[test]
    fn a_batch_step_is_one_object_with_a_choice_of_type() {
        let tools = list(&ListTools::default()).tools;
        let batch = tools.iter().find(|tool| tool["name"] == "shell_batch").unwrap();
        let step = &batch["input_schema"]["properties"]["steps"]["items"];
        assert_eq!(step["required"], json!(["type"]));
        assert_eq!(
            step["properties"]["type"]["enum"],
            json!(["send", "expect", "expect_cases", "signal", "keys", "exec"])
        );
    }

    #[test]
    fn calls_are_checked() {
        let kind = |name, arguments| check_call(name, arguments).unwrap_err().kind;
        for key in WITHHELD {
            assert_eq!(kind("run_command", json!({ "command": "true", key: "x" })), ErrorKind::Denied);
            assert_eq!(kind("shell_batch", json!({ "steps": [{ "type": "exec", key: "x" }] })), ErrorKind::Denied);
        }
        assert_eq!(kind("resolve_approval", json!({})), ErrorKind::NotFound);
        assert_eq!(kind("run_command", json!(["ls"])), ErrorKind::InvalidParams);
        assert_eq!(kind("run_command", json!({ "profile": "default" })), ErrorKind::InvalidParams);
        let given = json!({ "env": { "record": "1" }, "working_directory": "src", "wait": null });
        let kept = json!({ "env": { "record": "1" }, "working_directory": "src" });
        assert_eq!(Value::Object(check_call("run_command", given).unwrap()), kept);
    }
}
