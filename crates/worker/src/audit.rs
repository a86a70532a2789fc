//! Passes a call through the approval gate, and sees that it gets its closing entry in the audit log however it ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sandboxd_approval::{Admitted, Call, Gate, Policy};
use sandboxd_protocol::approval::AuditEntry;
use sandboxd_protocol::{Error, Result};

/// A call that the gate has let through.
pub struct AuditedCall {
    pub admitted: Admitted,
    gate: Arc<Gate>,
    has_ended: AtomicBool,
}

/// Decides a call and logs the decision. On any error the call must not go ahead.
pub async fn admit(
    gate: &Arc<Gate>,
    policy: &Policy,
    call: &Call<'_>,
    approval_id: Option<&str>,
) -> Result<AuditedCall> {
    let admitted = gate.admit(policy, call, approval_id).await?;
    Ok(AuditedCall { admitted, gate: gate.clone(), has_ended: false.into() })
}

/// Logs what has happened already, and so cannot be refused any more.
pub fn log(gate: &Gate, entry: AuditEntry) {
    if let Err(error) = gate.audit().record(entry) {
        tracing::warn!("{error}");
    }
}

impl AuditedCall {
    /// Writes the closing entry, unless there is one.
    pub fn end(&self, entry: AuditEntry) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            log(&self.gate, entry);
        }
    }

    /// As `end`, with only the error, if there was one.
    pub fn end_with(&self, error: Option<&Error>) {
        self.end(AuditEntry { error: error.map(|error| error.message.clone()), ..self.admitted.ended() });
    }
}

impl Drop for AuditedCall {
    fn drop(&mut self) {
        if !*self.has_ended.get_mut() {
            let error = Some("the call was given up, and may have taken effect".to_owned());
            self.end(AuditEntry { error, ..self.admitted.ended() });
        }
    }
}
