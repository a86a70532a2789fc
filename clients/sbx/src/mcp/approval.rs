//! Brings an approval to the person: as a form in the MCP client, or else by `sbx approve`.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use rmcp::model::{
    CallToolRequestParams, ClientResult, ElicitRequest, ElicitResult, ElicitationAction, InputRequest,
    InputRequiredResult, ProgressNotificationParam, ServerRequest,
};
use rmcp::service::{PeerRequestOptions, RequestContext};
use rmcp::{Peer, RoleServer};
use sandboxd_client::Result;
use sandboxd_protocol::approval::{Answer, CONNECT_METHOD, PendingApproval};
use sandboxd_protocol::{Error, ErrorKind};
use serde_json::json;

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
    pub async fn obtain(
        &self,
        approval: &PendingApproval,
        request: &CallToolRequestParams,
        context: &RequestContext<RoleServer>,
        limits: &Limits,
    ) -> Result<Option<InputRequiredResult>> {
        let id = &approval.approval_id;
        if let Some(question) = self.put(approval, context).await?
            && !self.take_answer(id, request).await?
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
    pub async fn put(
        &self,
        approval: &PendingApproval,
        context: &RequestContext<RoleServer>,
    ) -> Result<Option<InputRequiredResult>> {
        let elicitation = context.client_capabilities().and_then(|capabilities| capabilities.elicitation);
        if !elicitation.is_some_and(|elicitation| elicitation.supports_form()) {
            announce(approval, context).await;
        } else if context.protocol_version().is_none_or(|version| version.has_initialize()) {
            self.show(approval, context.peer.clone())?;
        } else {
            let questions = [(QUESTION.to_owned(), InputRequest::Elicitation(form(approval)?))];
            return Ok(Some(InputRequiredResult::new(Some(questions.into()), Some(approval.approval_id.clone()))));
        }
        Ok(None)
    }

    /// Passes on the answer that a repeated call brings to the question `id`. False if it brings none.
    pub async fn take_answer(&self, id: &str, request: &CallToolRequestParams) -> Result<bool> {
        let response = request.input_responses.as_ref().and_then(|responses| responses.get(QUESTION));
        let Some(response) = response.filter(|_| request.request_state.as_deref() == Some(id)) else {
            return Ok(false);
        };
        let answer = serde_json::from_value(response.clone()).map_or(Answer::Deny, |filled| decision(&filled));
        self.toolbox.answer(id, answer).await.map(|()| true)
    }

    /// Opens a form that stays until the approval is settled, even if the call has had to return by then.
    fn show(&self, approval: &PendingApproval, peer: Peer<RoleServer>) -> Result<()> {
        let (form, id) = (ServerRequest::ElicitRequest(form(approval)?), approval.approval_id.clone());
        if !self.shown.lock().insert(id.clone()) {
            return Ok(());
        }
        let (toolbox, shown) = (self.toolbox.clone(), self.shown.clone());
        tokio::spawn(async move {
            if let Ok(mut sent) = peer.send_cancellable_request(form, PeerRequestOptions::no_options()).await {
                tokio::select! {
                    response = &mut sent.rx => match response {
                        Ok(Ok(ClientResult::ElicitResult(filled))) => {
                            if let Err(error) = toolbox.answer(&id, decision(&filled)).await {
                                output::note(format!("answer the approval {id}: {error}"));
                            }
                        }
                        _ => output::note(format!("the client showed no form; answer with `sbx approve {id}`")),
                    },
                    _ = toolbox.settled(&id) => drop(sent.cancel(Some("it was settled elsewhere".to_owned())).await),
                }
            }
            shown.lock().remove(&id);
        });
        Ok(())
    }
}

/// Says how to answer, in the two places that a client without forms may show.
async fn announce(approval: &PendingApproval, context: &RequestContext<RoleServer>) {
    let PendingApproval { approval_id: id, command, .. } = approval;
    let message = format!("waiting for `sbx approve {id}` or `sbx deny {id}`: {command}");
    output::note(&message);
    if let Some(token) = context.meta.get_progress_token() {
        // A client that has gone cancels the call too.
        let _ = context.peer.notify_progress(ProgressNotificationParam::new(token, 0.0).with_message(message)).await;
    }
}

/// The daemon has escaped the approval's text, so nothing in it can pass for a line of ours.
fn form(approval: &PendingApproval) -> serde_json::Result<ElicitRequest> {
    let what = if approval.method == CONNECT_METHOD { "a connection to this host from" } else { "this in" };
    let mut lines = vec![format!("Allow {what} the sandbox on {}?", approval.workspace), approval.command.clone()];
    lines.extend(approval.cwd.iter().map(|cwd| format!("Directory: {cwd}")));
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
    serde_json::from_value(params).map(ElicitRequest::new)
}

/// Accepting the form allows the call unless its field says otherwise. All else is a no.
fn decision(filled: &ElicitResult) -> Answer {
    match (&filled.action, filled.content.as_ref().and_then(|content| content.get("decision"))) {
        (ElicitationAction::Accept, None) => Answer::Allow,
        (ElicitationAction::Accept, Some(chosen)) => serde_json::from_value(chosen.clone()).unwrap_or(Answer::Deny),
        _ => Answer::Deny,
    }
}
