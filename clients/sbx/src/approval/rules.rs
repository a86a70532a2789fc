//! `sbx rules`: the answers that "always" remembered.

use anyhow::Result;
use sandboxd_protocol::approval::{ListRules, RemoveRule};

use crate::context::Context;
use crate::output;

#[derive(clap::Args)]
pub struct Rules {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
enum Action {
    /// List them, as `sbx rules` alone does
    #[command(visible_alias = "list")]
    Ls,
    /// Forget some, so that their commands ask again
    #[command(visible_alias = "remove")]
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

impl Rules {
    pub fn run(self, context: &Context) -> Result<()> {
        let mut client = context.daemon.connect()?;
        if let Some(Action::Rm { ids }) = self.action {
            for rule_id in ids {
                let removed = client.call(&RemoveRule { rule_id })?;
                if context.json {
                    output::json(&removed)?;
                }
            }
            return Ok(());
        }
        let listed = client.call(&ListRules::default())?;
        if context.json {
            return output::json(&listed);
        }
        let rows = listed.rules.into_iter().map(|rule| {
            let allows = if rule.exact { rule.prefix } else { format!("{} …", rule.prefix) };
            [rule.rule_id, super::audit::to_seconds(&rule.created_at), rule.workspace, allows]
        });
        output::table(["ID", "SINCE", "WORKSPACE", "ALLOWS"], rows)
    }
}
