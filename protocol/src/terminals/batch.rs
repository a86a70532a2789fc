//! Several steps on one terminal in one call.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::steps::{CasesStep, ExecStep, ExpectStep, KeysStep, SendStep, SignalStep};
use crate::Seconds;

/// Runs a dialogue with a terminal in one call, stopping at the first step that fails. All steps are checked before
/// the first one runs.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShellBatch {
    pub session_id: String,
    pub steps: Vec<Step>,
    /// The default for each step. Default: 30.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<Seconds>,
    /// From an `approval_required` error: wait for that answer, then run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<String>,
}

impl ShellBatch {
    /// The commands of its `exec` steps, in order.
    pub fn commands(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().filter_map(|step| match step {
            Step::Exec(exec) => Some(exec.command.as_str()),
            _ => None,
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Step {
    /// As `shell_write`.
    Send(SendStep),
    /// As `shell_expect`.
    Expect(ExpectStep),
    /// As `shell_expect_cases`.
    ExpectCases(CasesStep),
    /// As `shell_signal`.
    Signal(SignalStep),
    /// As `shell_keys`.
    Keys(KeysStep),
    /// As `shell_exec`. It succeeds if the command exits with 0 or waits for input.
    Exec(ExecStep),
}

impl Step {
    /// Its `type`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Send(_) => "send",
            Self::Expect(_) => "expect",
            Self::ExpectCases(_) => "expect_cases",
            Self::Signal(_) => "signal",
            Self::Keys(_) => "keys",
            Self::Exec(_) => "exec",
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Batched {
    /// Those that ran.
    pub steps: Vec<StepResult>,
    /// How many ran, counting one that failed.
    pub completed: usize,
    pub total: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepResult {
    pub index: usize,
    pub step_type: String,
    pub success: bool,
    /// Why it failed.
    pub error: Option<String>,
    /// The fields of that method's result.
    #[serde(flatten)]
    pub result: serde_json::Map<String, serde_json::Value>,
}
