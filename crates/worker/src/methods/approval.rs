//! The Approval methods. A restricted connection sees its own sandbox's alone, and decides nothing.

use sandboxd_approval::{Action, Call};
use sandboxd_protocol::approval::{
    Approvals, AuditPage, CheckCommand, Checked, ListApprovals, ListRules, ReadAudit, RemoveRule, ResolveApproval,
    Resolved, Rules,
};
use sandboxd_protocol::sandboxes::CreateSandbox;
use sandboxd_protocol::{Empty, Result};

use crate::client::Client;
use crate::sandbox::{Blueprint, Sandbox};

pub async fn check_command(client: &Client, request: CheckCommand) -> Result<Checked> {
    let CheckCommand { command, args, cwd, env, stdin, sandbox_id, sandbox } = request;
    let args: Option<Vec<Vec<u8>>> = args.map(|args| args.into_iter().map(String::into_bytes).collect());
    let check = |sandbox: &Sandbox, scope: String| {
        let action = args.as_ref().map_or(Action::Line(&command), |args| Action::Program { program: &command, args });
        let input = stdin.as_ref().map(String::as_bytes);
        let call =
            Call { cwd: cwd.as_deref(), env: env.as_ref(), input, ..Call::new(Some(&sandbox.id), &scope, action) };
        client.worker.gate.check(&sandbox.approval, &call)
    };
    match client.spec_alone(sandbox_id.as_deref(), sandbox)? {
        Some(spec) => {
            let blueprint = Blueprint::draw(&client.worker, CreateSandbox::from_spec(spec)).await?;
            check(&blueprint.sandbox, blueprint.rule_scope())
        }
        None => {
            let sandbox = client.sandbox_or_default(sandbox_id.as_deref()).await?;
            check(&sandbox, sandbox.rule_scope())
        }
    }
}

pub async fn list_approvals(client: &Client, request: ListApprovals) -> Result<Approvals> {
    Ok(client.worker.gate.list_approvals(client.filter(request.sandbox_id)?.as_deref()))
}

pub async fn resolve_approval(client: &Client, request: ResolveApproval) -> Result<Resolved> {
    client.unrestricted("answer an approval")?;
    client.worker.gate.resolve(request).await
}

pub async fn list_rules(client: &Client, request: ListRules) -> Result<Rules> {
    let workspace = client.own_sandbox().map(|own| own.rule_scope()).or(request.workspace);
    client.worker.gate.list_rules(&ListRules { workspace })
}

pub async fn remove_rule(client: &Client, request: RemoveRule) -> Result<Empty> {
    client.unrestricted("remove a rule")?;
    client.worker.gate.remove_rule(request).await.map(|()| Empty {})
}

pub async fn read_audit(client: &Client, mut request: ReadAudit) -> Result<AuditPage> {
    request.sandbox_id = client.filter(request.sandbox_id)?;
    client.worker.gate.audit().read(request).await
}
