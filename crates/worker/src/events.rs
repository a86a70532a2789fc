//! The notifications that connections can subscribe to, and those of one call.

use std::pin::Pin;
use std::sync::Arc;

use sandboxd_protocol::connection::Event;
use tokio::sync::broadcast;

use crate::limits;

/// Sends a notification to the connection of one call, and waits until that has taken it.
pub type Notify<'a> = &'a (dyn Fn(Event) -> Pin<Box<dyn Future<Output = ()> + Send>> + Sync);

#[derive(Clone)]
pub struct Events(broadcast::Sender<Arc<Event>>);

impl Default for Events {
    fn default() -> Self {
        Self(broadcast::Sender::new(limits::EVENTS))
    }
}

impl Events {
    /// Tells subscribers. The event is made only if there is one.
    pub fn publish(&self, event: impl FnOnce() -> Event) {
        if self.0.receiver_count() > 0 {
            let _ = self.0.send(Arc::new(event()));
        }
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Event>> {
        self.0.subscribe()
    }
}
