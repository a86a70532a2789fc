//! What the agent shows as it works: the model's words on standard output and all else on standard error, or with
//! `--json` one event a line. All text of the model's or a command's is escaped.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::AsFd;

use anyhow::Result;
use sandboxd_protocol::approval::PendingApproval;
use sandboxd_protocol::text;
use serde::Serialize;
use serde_json::Value;

use super::usage::Usage;
use crate::context::Context;
use crate::output;

/// How much of a call's arguments or of one line of its result is shown, in characters.
const SHOWN_CHARACTERS: usize = 300;
/// How many of a result's last lines are shown.
const SHOWN_LINES: usize = 8;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event<'a> {
    Start {
        conversation: &'a str,
        model: &'a str,
        sandbox_id: &'a str,
        workspace: &'a str,
    },
    Text {
        text: &'a str,
    },
    Thinking {
        text: &'a str,
    },
    /// The text and thinking since the last `usage` or `retry` are void.
    Retry {
        attempt: u32,
        wait_ms: u64,
        cause: &'a str,
    },
    /// A reply is complete.
    Usage(Usage),
    ToolCall {
        id: &'a str,
        name: &'a str,
        arguments: Option<&'a Value>,
    },
    ApprovalRequired {
        #[serde(flatten)]
        approval: &'a PendingApproval,
        waits: bool,
    },
    NeedsUser {
        session_id: &'a str,
        waits: bool,
    },
    ToolResult {
        id: &'a str,
        name: &'a str,
        result: Option<&'a Value>,
        error: Option<&'a String>,
    },
    Notice {
        message: &'a str,
    },
    TurnEnd {
        reason: &'a str,
        advice: Option<&'a str>,
    },
    Error {
        message: &'a str,
    },
    End {
        conversation: Option<&'a str>,
        usage: Usage,
    },
}

pub struct Report {
    as_json: bool,
    /// Where a line has been begun and not ended.
    open_line: Cell<Option<Channel>>,
    failure: RefCell<Option<anyhow::Error>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Channel {
    /// On standard output.
    Text,
    Thinking,
    Own,
}

impl Report {
    pub fn new(context: &Context) -> Self {
        Self { as_json: context.json, open_line: Cell::new(None), failure: RefCell::new(None) }
    }

    pub fn event(&self, event: &Event<'_>) {
        match event {
            Event::Text { text: "" } | Event::Thinking { text: "" } => {}
            _ if self.as_json => self.keep_failure(output::json(event)),
            Event::Text { text } => self.say(Channel::Text, text),
            Event::Thinking { text } => self.say(Channel::Thinking, text),
            _ => {
                let lines = describe(event).into_iter().map(|line| text::escape(line) + "\n");
                self.say(Channel::Own, &lines.collect::<String>());
            }
        }
    }

    /// Fails once standard output could not be written to, as after `| head`.
    pub fn check(&self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    fn say(&self, channel: Channel, words: &str) {
        match self.open_line.replace((!words.is_empty() && !words.ends_with('\n')).then_some(channel)) {
            Some(other) if other != channel => self.write(other, "\n"),
            _ => {}
        }
        let escape_line = |line: &str| line.split('\t').map(text::escape).collect::<Vec<_>>().join("\t");
        self.write(channel, &words.split('\n').map(escape_line).collect::<Vec<_>>().join("\n"));
    }

    fn write(&self, channel: Channel, escaped: &str) {
        if channel == Channel::Text {
            self.keep_failure(output::print(escaped));
        } else {
            // There is nowhere to report that this failed.
            let _ = output::write_all(io::stderr().as_fd(), escaped.as_bytes());
        }
    }

    fn keep_failure(&self, written: Result<()>) {
        if let Err(error) = written {
            self.failure.replace(Some(error));
        }
    }
}

/// The lines that tell a person of an event.
fn describe(event: &Event<'_>) -> Vec<String> {
    let note = match *event {
        Event::ToolCall { name, arguments, .. } => {
            let arguments = arguments.map_or("(unreadable arguments)".to_owned(), Value::to_string);
            return vec![text::shorten(&format!("→ {name} {arguments}"), SHOWN_CHARACTERS).into_owned()];
        }
        Event::ToolResult { result: Some(result), .. } => return summary(result),
        Event::ToolResult { error: Some(error), .. } => return vec![format!("  ✗ {error}")],
        Event::Start { model, sandbox_id, workspace, .. } => {
            format!("{model} in the sandbox {sandbox_id} on {workspace}")
        }
        Event::Retry { wait_ms, cause, .. } => format!("{cause}; trying again in {:.1} s", wait_ms as f64 / 1000.0),
        Event::ApprovalRequired { approval: PendingApproval { approval_id: id, command, .. }, waits: true } => {
            format!("waiting for `sbx approve {id}` or `sbx deny {id}`: {command}")
        }
        Event::NeedsUser { session_id, waits: true } => {
            format!("waiting for you to `sbx attach {session_id}`, answer and detach")
        }
        Event::NeedsUser { .. } => "the model asks you to answer in its terminal; detach to hand it back".to_owned(),
        Event::Notice { message } | Event::TurnEnd { advice: Some(message), .. } => message.to_owned(),
        Event::End { conversation, usage: Usage { input_tokens, cached_tokens, output_tokens } } => {
            let resume = conversation.map(|id| format!("; `sbx agent --resume {id}` goes on from here"));
            format!(
                "{input_tokens} tokens in ({cached_tokens} cached), {output_tokens} out{}",
                resume.unwrap_or_default()
            )
        }
        _ => return Vec::new(),
    };
    vec![format!("sbx: {note}")]
}

/// The end of a result's output, what the sandbox refused, and how it ended.
fn summary(result: &Value) -> Vec<String> {
    let texts = ["stdout", "stderr", "output", "data"].into_iter().filter_map(|field| result[field].as_str());
    let lines: Vec<&str> = texts.flat_map(str::lines).collect();
    let hidden = lines.len().saturating_sub(SHOWN_LINES);
    let mut shown: Vec<String> = (hidden > 0).then(|| format!("  │ … {hidden} lines")).into_iter().collect();
    shown.extend(
        lines[hidden..]
            .iter()
            .map(|line| format!("  │ {}", text::shorten(&line.replace('\t', "    "), SHOWN_CHARACTERS))),
    );
    let word = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let denials = result["denials"].as_array().into_iter().flatten();
    shown.extend(denials.map(|denial| format!("  denied {}: {}", word(&denial["target"]), word(&denial["hint"]))));
    shown.extend(
        result["warnings"].as_array().into_iter().flatten().map(|warning| format!("  warning: {}", word(warning))),
    );
    shown.extend(result["exit_code"].as_i64().map(|code| format!("  exit {code}")));
    shown
}
