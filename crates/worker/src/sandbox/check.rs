//! Decides when a copy is checked: whether it has changes, and what the host has at their paths.
//!
//! A small one is checked before a command's answer, and a large one after it. In doubt, there are changes.

use std::sync::Arc;

use sandboxd_protocol::Result;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::overlay::{Overlay, on_changes, with_rights};
use crate::{blocking, deadline, limits};

static IN_BACKGROUND: Semaphore = Semaphore::const_new(limits::CHECKS_AT_ONCE);

impl Overlay {
    /// Checks now, however large it is.
    pub async fn check(self: &Arc<Self>) -> bool {
        let (overlay, turn) = (self.clone(), self.findings.lock().next_turn());
        let check = move || Ok(!overlay.is_untouched() && overlay.with_here(|layer, it| layer.check(it))?);
        let has_changes = on_changes(check).await.unwrap_or(true);
        self.findings.lock().conclude(turn, has_changes);
        has_changes
    }

    /// For when a command or a write has ended. The time that it takes does not grow with the changes.
    pub async fn check_after_use(self: &Arc<Self>) {
        let Ok(layer) = self.layer() else { return };
        if layer.is_large() {
            return self.check_later();
        }
        let (overlay, turn) = (self.clone(), self.findings.lock().next_turn());
        let check = move || match layer.last_check() {
            None if overlay.is_untouched() => Ok(Some(false)),
            None => overlay.with_here(|layer, workspace| layer.check_if_small(workspace)),
            known => Ok(known),
        };
        match on_changes(check).await.unwrap_or(Some(true)) {
            Some(has_changes) => self.findings.lock().conclude(turn, has_changes),
            None => self.check_later(),
        }
    }

    /// Brings [`Self::had_changes`] up to date for those whose check has been put off.
    pub async fn peek_at_unchecked(mut overlays: Vec<Arc<Self>>) {
        overlays.retain(|overlay| overlay.findings.lock().has_changes.is_none());
        let peek_at_all = async {
            for overlay in overlays {
                let turn = overlay.findings.lock().turn();
                let peek = move || {
                    let has_changes = with_rights(|| overlay.with_here(|layer, workspace| layer.peek(workspace)));
                    overlay.findings.lock().conclude(turn, has_changes.unwrap_or(true));
                };
                // It fails only as the daemon stops.
                let _ = blocking::PEEKS.run(peek).await;
            }
        };
        deadline::within(limits::PEEK_DEADLINE, peek_at_all).await;
    }

    /// As of the last check.
    pub fn had_changes(&self) -> bool {
        self.findings.lock().has_changes.unwrap_or(true)
    }

    /// This blocks. It needs no workspace.
    fn is_untouched(&self) -> bool {
        self.layer().and_then(|layer| layer.is_untouched()) == Ok(true)
    }

    fn check_later(self: &Arc<Self>) {
        let findings = &mut *self.findings.lock();
        findings.next_turn();
        (findings.has_changes, findings.is_due) = (None, true);
        if !std::mem::replace(&mut findings.has_task, true) {
            tokio::spawn(self.clone().check_while_due());
        }
    }

    async fn check_while_due(self: Arc<Self>) {
        loop {
            let permit = IN_BACKGROUND.acquire().await;
            let turn = {
                let findings = &mut *self.findings.lock();
                findings.has_task = std::mem::take(&mut findings.is_due);
                if !findings.has_task {
                    return;
                }
                findings.turn()
            };
            let (overlay, started) = (self.clone(), Instant::now());
            match on_changes(move || overlay.check_in_background()).await.unwrap_or(Some(true)) {
                Some(has_changes) => self.findings.lock().conclude(turn, has_changes),
                None => self.findings.lock().is_due = true,
            }
            drop(permit);
            tokio::time::sleep(limits::CHECK_INTERVAL.max(started.elapsed() * limits::CHECK_REST_FACTOR)).await;
        }
    }

    /// This blocks.
    fn check_in_background(&self) -> Result<Option<bool>> {
        if let Some(has_changes) = self.layer()?.last_check() {
            return Ok(Some(has_changes));
        }
        self.with_here(|layer, workspace| match layer.check_in_background(workspace) {
            // A command has closed a directory to its owner, and opening that takes the lock.
            Err(error) if error.is_errno("EACCES") => layer.check(workspace).map(Some),
            checked => checked,
        })
    }
}
