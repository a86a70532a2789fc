//! `sbx check`: what the gate would make of a command.

use anyhow::{Result, ensure};
use sandboxd_protocol::approval::CheckCommand;

use crate::context::Context;
use crate::output;
use crate::spec::SpecArgs;

#[derive(clap::Args)]
pub struct Check {
    /// Decide by the rules of this lasting sandbox
    #[arg(long)]
    sandbox: Option<String>,
    /// A shell line in one argument, or a program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    words: Vec<String>,
    #[command(flatten)]
    spec: SpecArgs,
}

impl Check {
    pub fn run(mut self, context: &Context) -> Result<()> {
        let command = self.words.remove(0);
        let mut request =
            CheckCommand { command, args: Some(self.words).filter(|args| !args.is_empty()), ..CheckCommand::default() };
        if self.sandbox.is_some() {
            let place = std::mem::take(&mut self.spec.place);
            ensure!(self.spec == SpecArgs::default(), "give `--sandbox` or flags for a new one, not both");
            (request.cwd, request.env) = (place.directory(None)?, Some(place.variables()));
            request.sandbox_id = self.sandbox;
        } else {
            let spec = self.spec.to_spec()?;
            request.cwd = self.spec.place.directory(spec.workspace.as_deref())?;
            request.sandbox = Some(spec);
        }
        let checked = context.daemon.connect()?.call(&request)?;
        if context.json {
            return output::json(&checked);
        }
        let rule = checked.rule.as_ref().map(|rule| format!(": {rule}")).unwrap_or_default();
        output::line(format!("class     {}", output::name(&checked.class)))?;
        output::line(format!(
            "decision  {} ({}{rule})",
            output::name(&checked.decision),
            output::name(&checked.reason)
        ))?;
        output::line(format!("detail    {}", checked.detail))
    }
}
