//! Brings an approval to the person: as a form in the MCP client, or else by `sbx approve`.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_client::Result;
use sandboxd_protocol::approval::{Answer, CONNECT_METHOD, PendingApproval};
use sandboxd_protocol::{Error, ErrorKind};
use serde_json::{Value, json};

use super::call::{Call, Params};
use super::input;
use super::peer::Peer;
use super::toolbox::{self, Limits, Toolbox};
use crate::output;

/// The name of our one request in a result that asks for input.
const QUESTION: &str = "approval";

pub struct Approvals {
    toolbox: Arc<Toolbox>,
    /// The approvals that a form is open for. A call that is repeated opens no second one.
    shown: Arc<Mutex<HashSet<String>>>,
}

impl Approvals {
    pub fn new(toolbox: Arc<Toolbox>) -> Self {
        Self { toolbox, shown: Arc::default() }
    }

    /// Returns `None` once the approval is answered. Since protocol 2026-07-28 a server sends no requests, so there it
    /// first returns a question, which the client repeats the call to answer.
    pub async fn obtain(&self, approval: &PendingApproval, call: &Call, limits: &Limits) -> Result<Option<Value>> {
        let id = &approval.approval_id;
        if let Some(question) = self.put(approval, call).await
            && !self.take_answer(id, &call.params).await?
        {
            return Ok(Some(question));
        }
        tokio::select! {
            biased;
            () = limits.cancel.cancelled() => self.toolbox.withdraw(id).await.and(Err(toolbox::cancelled())),
            settled = self.toolbox.settled(id) => settled.map(|()| None),
            () = limits.expired() => Err(Error::new(ErrorKind::ApprovalRequired, format!(
                "nothing has run, because the user has not answered yet ({}); they can answer with `sbx approve {id}` \
                 or `sbx deny {id}`; tell them so, then repeat this call unchanged",
                approval.detail
            )).into()),
        }
    }

    /// Puts the question, or returns it if the client takes one only as the result of a call.
    pub async fn put(&self, approval: &PendingApproval, call: &Call) -> Option<Value> {
        if !call.terms.shows_forms {
            announce(approval, call).await;
        } else if call.terms.has_initialize() {
            self.show(approval, call.peer.clone());
        } else {
            return Some(json!({
                "resultType": "input_required",
                "inputRequests": { QUESTION: form(approval) },
                "requestState": approval.approval_id,
            }));
        }
        None
    }

    /// Passes on the answer that a repeated call brings to the question `id`. False if it brings none.
    pub async fn take_answer(&self, id: &str, request: &Params) -> Result<bool> {
        let response = request.input_responses.get(QUESTION);
        let Some(response) = response.filter(|_| request.request_state.as_deref() == Some(id)) else {
            return Ok(false);
        };
        let answer = decision(response).unwrap_or(Answer::Deny);
        self.toolbox.answer(id, answer).await.map(|()| true)
    }

    /// Opens a form that stays until the approval is settled, even if the call has had to return by then.
    fn show(&self, approval: &PendingApproval, peer: Arc<Peer>) {
        let (form, id) = (form(approval), approval.approval_id.clone());
        if !self.shown.lock().insert(id.clone()) {
            return;
        }
        let (toolbox, shown) = (self.toolbox.clone(), self.shown.clone());
        tokio::spawn(async move {
            let mut sent = peer.request(form).await;
            tokio::select! {
                filled = &mut sent.result => match filled.ok().as_ref().and_then(decision) {
                    Some(answer) => {
                        if let Err(error) = toolbox.answer(&id, answer).await {
                            output::note(format!("answer the approval {id}: {error}"));
                        }
                    }
                    None => output::note(format!("the client showed no form; answer with `sbx approve {id}`")),
                },
                _ = toolbox.settled(&id) => peer.cancel(sent, "it was settled elsewhere").await,
            }
            shown.lock().remove(&id);
        });
    }
}

/// Says how to answer, in the two places that a client without forms may show.
async fn announce(approval: &PendingApproval, call: &Call) {
    let PendingApproval { approval_id: id, command, .. } = approval;
    let message = format!("waiting for `sbx approve {id}` or `sbx deny {id}`: {command}");
    output::note(&message);
    let token = &call.params.meta["progressToken"];
    if input::is_id(token) && !call.cancel.is_cancelled() {
        let progress = json!({ "progressToken": token, "progress": 0.0, "message": message });
        call.peer.notify("notifications/progress", progress).await;
    }
}

/// The daemon has escaped the approval's text, so nothing in it can pass for a line of ours.
fn form(approval: &PendingApproval) -> Value {
    let what = if approval.method == CONNECT_METHOD { "a connection to this host from" } else { "this in" };
    let mut lines = vec![format!("Allow {what} the sandbox on {}?", approval.workspace), approval.command.clone()];
    lines.extend(approval.cwd.iter().map(|cwd| format!("Directory: {cwd}")));
    lines.extend(approval.as_user.iter().map(|user| format!("User: {user}")));
    lines.extend(approval.env.iter().map(|variable| format!("Variable: {variable}")));
    lines.extend(approval.input.iter().map(|input| format!("Input: {input}")));
    lines.extend(approval.truncated.then(|| "It is too long to be shown whole.".to_owned()));
    lines.push(format!("Why it asks: {}", approval.detail));
    let (choices, meaning) = match approval.remembers.as_slice() {
        [] => (vec![Answer::Allow, Answer::Deny], "allow: this once".to_owned()),
        rules => (
            vec![Answer::Allow, Answer::Always, Answer::Deny],
            format!("allow: this once. always: from now on in this workspace, {}", rules.join(", ")),
        ),
    };
    let decision = json!({ "type": "string", "title": "Decision", "description": meaning, "enum": choices });
    let schema = json!({ "type": "object", "properties": { "decision": decision } });
    let params = json!({ "mode": "form", "message": lines.join("\n"), "requestedSchema": schema });
    json!({ "method": "elicitation/create", "params": params })
}

/// Accepting the form allows the call unless its field says otherwise. `None` if this is not the result of a form.
fn decision(filled: &Value) -> Option<Answer> {
    Some(match (filled["action"].as_str()?, filled["content"].get("decision")) {
        ("accept", None) => Answer::Allow,
        ("accept", Some(chosen)) => serde_json::from_value(chosen.clone()).unwrap_or(Answer::Deny),
        ("decline" | "cancel", _) => Answer::Deny,
        _ => return None,
    })
}
