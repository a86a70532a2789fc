//! Continues a shell that has stopped itself, once the programs that pass its output on have caught up.

use std::sync::Arc;
use std::time::Duration;

use sandboxd_ipc::Json;
use sandboxd_protocol::Signal;
use tokio::time::sleep_until;

use crate::limits::STALL_TIME;
use crate::messages::{InputWait, Request};
use crate::patience::Patience;
use crate::state::Shared;

/// For programs that do not go back to reading. It counts only their own time: see `patience`.
const DRAIN_TIME: Duration = Duration::from_secs(1);

pub async fn run(shared: Arc<Shared>) {
    let mut patience = Patience::new(DRAIN_TIME);
    loop {
        let pipes = InputWait::from(shared.leader().await.and_then(|leader| leader.pipes));
        match patience.next_look(pipes) {
            Some(look_at) if pipes != InputWait::Reading => sleep_until(look_at).await,
            _ if pipes == InputWait::Unanswered => return,
            _ => break,
        }
    }
    shared.ask(|reply| Request::Signal(Json(Signal::CONT), reply), STALL_TIME).await;
}
