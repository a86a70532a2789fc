//! The parameters of the terminal methods that can also be steps of a batch.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Encoding, Seconds, Signal};

/// Declares a method's parameters twice: with `session_id` for the method, and without for a step of a batch.
macro_rules! with_step {
    ($(#[$meta:meta])* pub struct $name:ident, $step:ident {
        $($(#[$field_meta:meta])* pub $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            pub session_id: String,
            $($(#[$field_meta])* pub $field: $type,)*
        }

        #[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $step {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl From<$name> for $step {
            fn from(params: $name) -> Self {
                Self { $($field: params.$field,)* }
            }
        }
    };
}

with_step! {
    /// Runs a command in a terminal's shell, as if typed, and returns only its output and exit code. The directory and
    /// variables last. If it is `waiting_for_input`, answer with `shell_write`; if it is still `running`, follow it
    /// with `shell_wait` or stop it with `shell_signal`.
    pub struct ShellExec, ExecStep {
        /// Several lines and heredocs are fine.
        pub command: String,
        /// Return after this long, leaving the command running. Default: 30.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub timeout_secs: Option<Seconds>,
        /// From an `approval_required` error: wait for that answer, then run.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub approval_id: Option<String>,
    }
}

with_step! {
    /// Types text into a terminal. End it with `\n` to press Enter. For arrows and control keys use `shell_keys`.
    pub struct ShellWrite, SendStep {
        pub input: String,
        /// For a password: wait until the program is ready for it, and keep it out of output and recordings.
        #[serde(default)]
        pub secret: bool,
        /// Of `input`. In text, `\n` and `\r\n` are the Enter key; `base64` is typed byte for byte.
        #[serde(default)]
        pub encoding: Encoding,
    }
}

with_step! {
    /// Presses keys in a terminal. See the effect with `shell_screen`.
    pub struct ShellKeys, KeysStep {
        /// Each is one character, or `Enter`, `Tab`, `Escape`, `Space`, `Backspace`, `Delete`, `Insert`, `Up`, `Down`,
        /// `Left`, `Right`, `Home`, `End`, `PageUp`, `PageDown` or `F1` to `F12`. Prefix `C-` for Ctrl, `M-` for Alt
        /// and `S-` for Shift, as in `C-c`.
        pub keys: Vec<String>,
    }
}

with_step! {
    /// Waits until a terminal's unread output matches a pattern, and consumes it through the match. A miss consumes
    /// nothing and shows what is there. The echo of a line that you sent is not matched.
    pub struct ShellExpect, ExpectStep {
        /// A regular expression, without look-around. `^` and `$` anchor the unread text, or with `(?m)` a line.
        pub pattern: String,
        /// In total. Default: 30. With 0, look only at what is there.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub timeout_secs: Option<Seconds>,
        /// Match and return the output with its escape sequences and carriage returns.
        #[serde(default)]
        pub raw: bool,
        /// Match the echo of input too.
        #[serde(default)]
        pub match_echo: bool,
    }
}

with_step! {
    /// Waits for any of several patterns, and can answer the one that appears. Use it when a program may ask
    /// different questions, or fail.
    pub struct ShellExpectCases, CasesStep {
        /// The first listed that matches wins.
        pub cases: Vec<Case>,
        /// In total. Default: 30. With 0, look only at what is there.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub timeout_secs: Option<Seconds>,
        /// Match and return the output with its escape sequences and carriage returns.
        #[serde(default)]
        pub raw: bool,
        /// Match the echo of input too.
        #[serde(default)]
        pub match_echo: bool,
    }
}

with_step! {
    /// Signals a terminal's foreground job. By default it interrupts the command, and the shell lives on.
    pub struct ShellSignal, SignalStep {
        /// A name or a number. Default: `SIGINT`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub signal: Option<Signal>,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Case {
    /// A regular expression, as in `shell_expect`.
    pub pattern: String,
    pub tag: Tag,
    /// Typed when the case matches; end it with `\n`. `$0`, `$1` and `${name}` are groups, and `$$` is a dollar.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub respond: Option<String>,
    /// Returned with the match.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// `respond` is a password, as in `shell_write`.
    #[serde(default)]
    pub secret: bool,
    /// With `continue`: how often this case may match before later cases get the prompt. Default: 10.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
}

/// What a match means.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tag {
    /// Success.
    #[default]
    Ok,
    /// Failure, which stops a batch.
    Fail,
    /// Go on waiting.
    Continue,
    /// Success, leaving the match unread for the next step.
    Next,
    /// A person is wanted: tells subscribers, and stops a batch. Then use `shell_wait` for `handback`.
    NeedsUser,
}
