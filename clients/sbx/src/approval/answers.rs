//! `sbx approvals`, `approve` and `deny`: answering calls that other clients made.

use std::collections::HashSet;

use anyhow::Result;
use sandboxd_client::Client;
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::approval::{Answer, ListApprovals, PendingApproval, ResolveApproval, Resolved};
use sandboxd_protocol::connection::{Event, Subscribe};

use super::prompt::{self, Reply, Terminal};
use crate::context::Context;
use crate::{output, sandboxes};

#[derive(clap::Args)]
pub struct Approvals {
    /// Keep waiting, and ask about each call as it comes. With --json or without a terminal, only print each
    #[arg(short, long, visible_alias = "watch")]
    wait: bool,
    /// Only those of this sandbox
    #[arg(long)]
    sandbox: Option<String>,
}

#[derive(clap::Args)]
pub struct Approve {
    /// From `sbx approvals`
    id: String,
    /// Also allow commands that start the same way, or that host, in that workspace from now on
    #[arg(long)]
    always: bool,
}

#[derive(clap::Args)]
pub struct Deny {
    /// From `sbx approvals`
    id: String,
}

impl Approvals {
    pub fn run(self, context: &Context) -> Result<()> {
        let mut client = context.daemon.connect()?;
        let query = ListApprovals { sandbox_id: sandboxes::resolve_id(&mut client, self.sandbox)? };
        if self.wait {
            return wait(context, &mut client, &query);
        }
        let listed = client.call(&query)?;
        if context.json {
            return output::json(&listed);
        }
        if listed.approvals.is_empty() {
            output::note("nothing waits for approval");
        }
        // Not a table: whoever approves from this list must have seen the variables and the input too.
        output::print(listed.approvals.iter().map(prompt::describe).collect::<Vec<_>>().join("\n"))
    }
}

impl Approve {
    pub fn run(self, context: &Context) -> Result<()> {
        resolve(context, self.id, if self.always { Answer::Always } else { Answer::Allow })
    }
}

impl Deny {
    pub fn run(self, context: &Context) -> Result<()> {
        resolve(context, self.id, Answer::Deny)
    }
}

/// The approval, while it is open.
pub fn find(client: &mut Client, id: &str) -> Result<Option<PendingApproval>> {
    Ok(client.call(&ListApprovals::default())?.approvals.into_iter().find(|approval| approval.approval_id == id))
}

/// Waits for an open approval that is not in `seen`, and adds it. The client has subscribed.
pub fn next(client: &mut Client, query: &ListApprovals, seen: &mut HashSet<String>) -> Result<PendingApproval> {
    loop {
        // Notifications can be dropped, so they only say when to look at the list.
        if let Some(approval) = first_unseen(client.call(query)?.approvals, seen) {
            return Ok(approval);
        }
        while !matches!(client.next_event()?, Event::ApprovalRequired(_) | Event::EventsDropped { .. }) {}
    }
}

/// It is added to `seen`, which forgets those that are no longer open.
pub fn first_unseen(open: Vec<PendingApproval>, seen: &mut HashSet<String>) -> Option<PendingApproval> {
    seen.retain(|id| open.iter().any(|approval| approval.approval_id == *id));
    open.into_iter().find(|approval| seen.insert(approval.approval_id.clone()))
}

/// Gives the answer from a prompt. False if it came too late.
pub fn give(client: &mut Client, id: &str, decision: Answer) -> Result<bool> {
    match client.call(&ResolveApproval { approval_id: id.to_owned(), decision }) {
        Ok(resolved) => report(decision, &resolved),
        Err(error) if matches!(error.kind(), Some(ErrorKind::NotFound | ErrorKind::Conflict)) => {
            output::note(error.to_string());
            return Ok(false);
        }
        Err(error) => return Err(error.into()),
    }
    Ok(true)
}

fn resolve(context: &Context, approval_id: String, decision: Answer) -> Result<()> {
    let resolved = context.daemon.connect()?.call(&ResolveApproval { approval_id, decision })?;
    if context.json {
        return output::json(&resolved);
    }
    report(decision, &resolved);
    Ok(())
}

fn report(decision: Answer, resolved: &Resolved) {
    if decision == Answer::Always && resolved.rules.is_empty() {
        output::note("allowed once: no rule is narrow enough to remember this call by");
    }
    for rule in &resolved.rules {
        output::note(format!("remembered `{}`; `sbx rules rm {}` forgets it", rule.prefix, rule.rule_id));
    }
}

fn wait(context: &Context, client: &mut Client, query: &ListApprovals) -> Result<()> {
    client.call(&Subscribe { sandbox_id: query.sandbox_id.clone() })?;
    output::note("waiting for calls that need approval; Ctrl-C stops");
    let mut seen = HashSet::new();
    loop {
        let approval = &next(client, query, &mut seen)?;
        let id = &approval.approval_id;
        if context.json {
            output::json(approval)?;
        } else if let Some(terminal) = Terminal::open() {
            match terminal.ask(approval, || Ok(find(client, id)?.is_some()))? {
                Reply::Answer(answer) => _ = give(client, id, answer)?,
                Reply::Closed => {}
                Reply::Interrupted => return prompt::interrupt(),
            }
        } else {
            output::print(prompt::describe(approval))?;
        }
    }
}
