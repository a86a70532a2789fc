//! The options and the state of one run of `sbx agent`, which `turn` and `tool` work on.

use super::history::History;
use super::model::Model;
use super::person::Interrupts;
use super::report::Report;
use super::usage::Usage;
use crate::context::Context;
use crate::mcp::toolbox::Toolbox;

#[derive(clap::Args)]
pub struct Options {
    /// Go on as a conversation after the task
    #[arg(short, long)]
    pub interactive: bool,
    /// Stop after this many replies to one message
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_rounds: u32,
    /// Wait for `sbx approve` and `sbx attach` from elsewhere, in place of asking on this terminal
    #[arg(long)]
    pub wait_for_user: bool,
}

/// One run of `sbx agent`.
pub struct Agent<'a> {
    pub context: &'a Context,
    pub options: Options,
    pub model: Model,
    pub toolbox: &'a Toolbox,
    pub history: History,
    pub report: Report,
    pub interrupts: Interrupts,
    /// The tokens used in this run, without those from before a resume.
    pub usage: Usage,
}
