//! `sbx df` and `sbx prune`: what is stored from one sandbox to the next, and removing it.

use anyhow::Result;
use sandboxd_protocol::storage::{DiskUsage, Prune as PruneCaches, RemoveHome, StoredItem};

use crate::context::Context;
use crate::output;

#[derive(clap::Args)]
pub struct Df {}

#[derive(clap::Args)]
pub struct Prune {
    /// Delete this named home with all that is in it, and nothing else
    #[arg(long, value_name = "NAME")]
    home: Option<String>,
}

impl Df {
    pub fn run(self, context: &Context) -> Result<u8> {
        let usage = context.daemon.connect()?.call(&DiskUsage {})?;
        if context.json {
            return output::json(&usage).map(|()| 0);
        }
        let rows = usage.items.iter().map(|item| {
            let last_used = if item.in_use { "in use" } else { &item.last_used_at };
            [output::name(&item.kind), output::bytes(item.bytes), last_used.to_owned(), item.name.clone()]
        });
        let total = ["total".to_owned(), total(&usage.items), String::new(), String::new()];
        output::table(["KIND", "SIZE", "LAST USED", "NAME"], rows.chain([total])).map(|()| 0)
    }
}

impl Prune {
    pub fn run(self, context: &Context) -> Result<u8> {
        let mut client = context.daemon.connect()?;
        let pruned = match self.home {
            Some(name) => client.call(&RemoveHome { name })?,
            None => client.call(&PruneCaches {})?,
        };
        if context.json {
            return output::json(&pruned).map(|()| 0);
        }
        let describe =
            |item: &StoredItem| format!("{} {} ({})", output::name(&item.kind), item.name, output::bytes(item.bytes));
        for item in &pruned.removed {
            output::line(format!("removed {}", describe(item)))?;
        }
        for item in &pruned.in_use {
            output::line(format!("left {}, which a sandbox is using; `sbx ls` lists the sandboxes", describe(item)))?;
        }
        output::line(format!("freed {}", total(&pruned.removed))).map(|()| 0)
    }
}

fn total(items: &[StoredItem]) -> String {
    output::bytes(items.iter().fold(0, |sum, item| item.bytes.saturating_add(sum)))
}
