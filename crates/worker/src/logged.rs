//! A call that the gate has let through, which gets its closing entry in the audit log however it ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sandboxd_approval::{Admitted, Call, Policy};
use sandboxd_protocol::Result;
use sandboxd_protocol::approval::AuditEntry;

use super::Worker;

pub struct Logged {
    pub admitted: Admitted,
    worker: Arc<Worker>,
    has_ended: AtomicBool,
}

impl Worker {
    /// Decides a call and logs the decision. On any error the call must not go ahead.
    pub async fn admit(
        self: &Arc<Self>,
        policy: &Policy,
        call: &Call<'_>,
        approval_id: Option<&str>,
    ) -> Result<Logged> {
        let admitted = self.gate.admit(policy, call, approval_id).await?;
        Ok(Logged { admitted, worker: self.clone(), has_ended: false.into() })
    }
}

impl Logged {
    /// Writes the closing entry, unless there is one.
    pub fn end(&self, entry: AuditEntry) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            self.worker.log(entry);
        }
    }

    /// As `end`, with only the error, if there was one.
    pub fn end_with(&self, error: Option<&sandboxd_protocol::Error>) {
        self.end(AuditEntry { error: error.map(|error| error.message.clone()), ..self.admitted.ended() });
    }
}

impl Drop for Logged {
    fn drop(&mut self) {
        if !*self.has_ended.get_mut() {
            let error = Some("the call was given up, and may have taken effect".to_owned());
            self.end(AuditEntry { error, ..self.admitted.ended() });
        }
    }
}
