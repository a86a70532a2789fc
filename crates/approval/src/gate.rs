//! Joins the decision, the pending approvals, the remembered answers and the log into the one gate of a worker.

use std::path::Path;
use std::time::Duration;

use sandboxd_audit::AuditLog;
use sandboxd_protocol::approval::{
    Answer, ApprovalNotice, Approvals, AuditEntry, AuditEvent, Checked, Decision, ListRules, Mode, Reason, RemoveRule,
    ResolveApproval, Resolved, Rules,
};
use sandboxd_protocol::processes::Outcome;
use sandboxd_protocol::{Error, ErrorKind, Pid, Result};

use crate::action::Action;
use crate::call::Call;
use crate::limits::APPROVAL_LIFETIME;
use crate::pending::{Asked, Pending};
use crate::policy::{Policy, Verdict};
use crate::rules::{Prefix, RuleStore};

pub struct Gate {
    audit: AuditLog,
    rules: RuleStore,
    pending: Pending,
    notify: Box<dyn Fn(ApprovalNotice) + Send + Sync>,
}

/// A call that may go ahead, and is in the log.
#[derive(Debug, Clone)]
#[must_use]
pub struct Admitted {
    /// It passed only because it is read-only, so the kernel must refuse its writes and its egress.
    pub only_as_reader: bool,
    call_id: String,
    sandbox_id: Option<String>,
}

impl Admitted {
    /// The entry for this call's end, to fill in and give to [`AuditLog::record`].
    pub fn ended(&self) -> AuditEntry {
        let (call_id, sandbox_id) = (Some(self.call_id.clone()), self.sandbox_id.clone());
        AuditEntry { event: AuditEvent::Exit, call_id, sandbox_id, ..AuditEntry::default() }
    }

    /// As [`Self::ended`], with how a process ended.
    pub fn exited(&self, pid: Pid, outcome: &Outcome) -> AuditEntry {
        AuditEntry {
            pid: Some(pid),
            exit_code: outcome.exit_code,
            signal: outcome.signal,
            timed_out: outcome.timed_out,
            duration_ms: Some(outcome.duration_ms),
            denials: outcome.denials.clone(),
            ..self.ended()
        }
    }
}

impl Gate {
    /// Keeps `audit/` and `rules.jsonl` in `directory`, which is the user's own. Nothing is touched until it is needed.
    pub fn new(directory: &Path, uid: u32, notify: impl Fn(ApprovalNotice) + Send + Sync + 'static) -> Self {
        let (audit, rules) = (AuditLog::new(directory.join("audit"), uid), RuleStore::new(directory));
        Self { audit, rules, pending: Pending::default(), notify: Box::new(notify) }
    }

    pub fn audit(&self) -> &AuditLog {
        &self.audit
    }

    /// What would be decided. It classifies in every mode, and neither asks nor logs.
    pub fn check(&self, policy: &Policy, call: &Call) -> Result<Checked> {
        self.decide(policy, call).map(|verdict| verdict.checked)
    }

    /// Decides a call and logs the decision. On any error the call must not go ahead.
    ///
    /// It waits only with an `approval_id`, for that answer, and may be dropped while it does.
    pub async fn admit(&self, policy: &Policy, call: &Call<'_>, approval_id: Option<&str>) -> Result<Admitted> {
        let mut entry = AuditEntry { approval_id: approval_id.map(Into::into), ..call.audit_entry() };
        let verdict = if policy.is_off() { None } else { Some(self.decide(policy, call)?) };
        if let Some(Verdict { checked, .. }) = &verdict {
            entry.class = Some(checked.class);
            entry.rules.extend(checked.rule.clone());
        }
        let outcome = match (verdict, approval_id) {
            (Some(Verdict { checked, .. }), _) if checked.decision == Decision::Deny => {
                let message = format!("{}; only a change to the sandbox's profile lifts it", checked.detail);
                Err((checked.reason, Error::denied(message)))
            }
            (_, Some(id)) => self.pending.redeem(id, call).await.map(|()| Reason::Approved),
            (Some(verdict), None) if verdict.checked.decision == Decision::Ask => {
                return Err(self.ask(call, verdict, entry)?);
            }
            (Some(verdict), None) => Ok(verdict.checked.reason),
            (None, None) => Ok(Reason::ModeOff),
        };
        match outcome {
            Ok(reason) => {
                let call_id = uuid::Uuid::new_v4().simple().to_string();
                (entry.decision, entry.reason) = (Some(Decision::Allow), Some(reason));
                self.audit.record(AuditEntry { call_id: Some(call_id.clone()), ..entry })?;
                let sandbox_id = call.sandbox_id.map(Into::into);
                Ok(Admitted { only_as_reader: reason == Reason::ReadOnly, call_id, sandbox_id })
            }
            Err((reason, error)) => {
                self.audit.record(AuditEntry { decision: Some(Decision::Deny), reason: Some(reason), ..entry })?;
                Err(error)
            }
        }
    }

    /// Holds a connection to `HOST:PORT` until a person lets it through. Those that come meanwhile share the answer.
    ///
    /// `workspace` is as in a [`Call`]. The error says why not.
    pub async fn admit_connection(
        &self,
        sandbox_id: &str,
        workspace: &str,
        target: &str,
        wait: Duration,
    ) -> Result<()> {
        let prefix = Prefix::host(target);
        if self.rules.prefixes(workspace)?.contains(&prefix) {
            return Ok(());
        }
        let call = Call::new(Some(sandbox_id), workspace, Action::Connect(target));
        let checked = Checked {
            class: call.analyse().class(),
            decision: Decision::Ask,
            reason: Reason::UnlistedHost,
            detail: "network.allow does not have this host".into(),
            rule: None,
            mode: Mode::Ask,
        };
        // A refusal for want of room is not logged here, since a sandbox can cause any number.
        let asked = self.pending.ask(&call, Verdict { checked, prefixes: vec![prefix] }, wait)?;
        let first_to_ask = match &asked {
            Asked::New(approval) => Some((**approval).clone()),
            Asked::Already(_) => None,
        };
        let entry =
            AuditEntry { decision: Some(Decision::Ask), reason: Some(Reason::UnlistedHost), ..call.audit_entry() };
        match self.pending.share(&self.announce(asked, entry)?).await {
            Some(Answer::Allow | Answer::Always) => Ok(()),
            Some(Answer::Deny) => Err(Error::denied("the user refused this connection")),
            None => {
                let closed = first_to_ask.map(|approval| ApprovalNotice { approval, answer: Some(Answer::Deny) });
                closed.into_iter().for_each(&self.notify);
                Err(Error::denied(format!("nobody answered within {} s whether it may connect", wait.as_secs())))
            }
        }
    }

    pub fn list_approvals(&self, sandbox_id: Option<&str>) -> Approvals {
        Approvals { approvals: self.pending.list(sandbox_id) }
    }

    /// Gives a person's answer. It is logged before it has any effect.
    pub async fn resolve(&self, params: ResolveApproval) -> Result<Resolved> {
        let ResolveApproval { approval_id, decision: answer } = params;
        let question = self.pending.question(&approval_id)?;
        let remembers = answer == Answer::Always && !question.prefixes.is_empty();
        self.audit.record(AuditEntry {
            event: AuditEvent::Approval,
            sandbox_id: question.shown.sandbox_id.clone(),
            workspace: Some(question.workspace.clone()),
            method: Some(question.shown.method.clone()),
            command: Some(question.shown.command.clone()),
            approval_id: Some(approval_id.clone()),
            answer: Some(answer),
            rules: if remembers { question.shown.remembers.clone() } else { Vec::new() },
            ..AuditEntry::default()
        })?;
        let rules = if remembers { self.rules.add(question.workspace, question.prefixes).await? } else { Vec::new() };
        self.pending.answer(&approval_id, answer)?;
        (self.notify)(ApprovalNotice { approval: question.shown, answer: Some(answer) });
        Ok(Resolved { rules })
    }

    /// Withdraws the approvals of a sandbox that is gone. Calls that wait on them fail.
    pub fn forget_sandbox(&self, sandbox_id: &str) {
        self.pending.withdraw(|approval| approval.sandbox_id.as_deref() == Some(sandbox_id));
    }

    pub fn list_rules(&self, params: &ListRules) -> Result<Rules> {
        self.rules.list(params.workspace.as_deref()).map(|rules| Rules { rules })
    }

    pub async fn remove_rule(&self, params: RemoveRule) -> Result<()> {
        let rule = self.rules.remove(params.rule_id).await?;
        let (workspace, command) = (Some(rule.workspace), Some(rule.prefix));
        self.audit.record(AuditEntry { event: AuditEvent::RuleRemoved, workspace, command, ..AuditEntry::default() })
    }

    fn decide(&self, policy: &Policy, call: &Call) -> Result<Verdict> {
        policy.decide(call, || self.rules.prefixes(call.workspace))
    }

    /// Puts the question, and returns the `approval_required` that tells the caller so.
    fn ask(&self, call: &Call, verdict: Verdict, entry: AuditEntry) -> Result<Error> {
        let Checked { reason, detail, .. } = verdict.checked.clone();
        let entry = AuditEntry { decision: Some(Decision::Ask), reason: Some(reason), ..entry };
        let id = match self.pending.ask(call, verdict, APPROVAL_LIFETIME) {
            Ok(asked) => self.announce(asked, entry)?,
            Err(full) => {
                let error = Some(full.message.clone());
                self.audit.record(AuditEntry { decision: Some(Decision::Deny), error, ..entry })?;
                return Err(full);
            }
        };
        let message = format!(
            "approval is needed: {detail}; a person can answer with `sbx approve {id}` or `sbx deny {id}`, \
             and the same call with `approval_id` \"{id}\" waits for that"
        );
        Ok(Error { approval_id: Some(id), ..Error::new(ErrorKind::ApprovalRequired, message) })
    }

    /// Logs a question that is new, and tells the subscribers of it. Returns its id.
    fn announce(&self, asked: Asked, entry: AuditEntry) -> Result<String> {
        let approval = match asked {
            Asked::Already(id) => return Ok(id),
            Asked::New(approval) => *approval,
        };
        let id = approval.approval_id.clone();
        let recorded = self.audit.record(AuditEntry { approval_id: Some(id.clone()), ..entry });
        recorded.inspect_err(|_| self.pending.withdraw(|approval| approval.approval_id == id))?;
        (self.notify)(ApprovalNotice { approval, answer: None });
        Ok(id)
    }
}
