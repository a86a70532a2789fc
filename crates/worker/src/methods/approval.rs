//! The Approval methods. A restricted connection sees its own sandbox's alone, and decides nothing.

use sandboxd_approval::{Action, Call, Gate};
use sandboxd_protocol::approval::{
    Approvals, AuditPage, CheckCommand, Checked, ListApprovals, ListRules, ReadAudit, RemoveRule, ResolveApproval,
    Resolved, Rules,
};
use sandboxd_protocol::{Empty, Result};

use crate::sandbox::{Record, Scope, resolve};

pub async fn check_command(scope: &Scope, gate: &Gate, request: CheckCommand) -> Result<Checked> {
    let CheckCommand { command, args, cwd, env, stdin, sandbox_id, sandbox } = request;
    let args: Option<Vec<Vec<u8>>> = args.map(|args| args.into_iter().map(String::into_bytes).collect());
    let check = |record: &Record, rule_scope: String| {
        let action = args.as_ref().map_or(Action::Line(&command), |args| Action::Program { program: &command, args });
        let input = stdin.as_ref().map(String::as_bytes);
        let call =
            Call { cwd: cwd.as_deref(), env: env.as_ref(), input, ..Call::new(Some(&record.id), &rule_scope, action) };
        gate.check(&record.approval, &call)
    };
    match Scope::spec_alone(sandbox_id.as_deref(), sandbox)? {
        Some(spec) => {
            let (record, _) = resolve(&scope.sandboxes.context, spec).await?;
            check(&record, record.fresh_rule_scope())
        }
        None => {
            let sandbox = scope.sandbox_or_default(sandbox_id.as_deref()).await?;
            check(&sandbox.record, sandbox.record.rule_scope())
        }
    }
}

pub async fn list_approvals(scope: &Scope, gate: &Gate, request: ListApprovals) -> Result<Approvals> {
    Ok(gate.list_approvals(scope.filter(request.sandbox_id)?.as_deref()))
}

pub async fn resolve_approval(gate: &Gate, request: ResolveApproval) -> Result<Resolved> {
    gate.resolve(request).await
}

pub async fn list_rules(scope: &Scope, gate: &Gate, request: ListRules) -> Result<Rules> {
    let workspace = scope.own_sandbox().map(|own| own.record.rule_scope()).or(request.workspace);
    gate.list_rules(&ListRules { workspace })
}

pub async fn remove_rule(gate: &Gate, request: RemoveRule) -> Result<Empty> {
    gate.remove_rule(request).await.map(|()| Empty {})
}

pub async fn read_audit(scope: &Scope, gate: &Gate, mut request: ReadAudit) -> Result<AuditPage> {
    request.sandbox_id = scope.filter(request.sandbox_id)?;
    gate.audit().read(request).await
}
