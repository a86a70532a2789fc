//! The `[approval]` section of a profile. A spec holds one and the approval methods take a spec, so both import it
//! from here. Its public path is in [`crate::approval`].

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::keys::keys;

keys! {
    /// Which calls need a person's consent. A rule is the first words of a command, such as `cargo test`; `*` in a
    /// word matches any text. A gated method, such as `write_file`, `move_path`, `apply_changes` or `open_shell`,
    /// counts as a command of that name.
    pub struct Approval {
        /// Default: `off`.
        pub mode: Option<Mode>,
        /// Commands that run without asking, unless they are dangerous.
        pub allow: Vec<String>,
        /// Commands that are refused, in every mode and under any wrapper.
        pub deny: Vec<String>,
    }
}

// In order, from the one that asks least.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Never asks.
    #[default]
    Off,
    /// Asks about dangerous commands, and about lines that do not parse.
    Auto,
    /// Asks unless the command is read-only.
    Ask,
}
