//! Writes messages to the client, and pairs our requests with its responses.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, Stdout};
use tokio::sync::oneshot;

pub struct Peer {
    output: tokio::sync::Mutex<Stdout>,
    next_id: AtomicU64,
    /// Our requests that have no response yet. `None` once the client's input has ended.
    waiting: Mutex<Option<HashMap<u64, oneshot::Sender<Value>>>>,
}

/// A request of ours.
pub struct Sent {
    id: u64,
    /// It fails if the client answers with an error, or leaves.
    pub result: oneshot::Receiver<Value>,
}

impl Peer {
    pub fn stdout() -> Self {
        let waiting = Mutex::new(Some(HashMap::new()));
        Self { output: tokio::io::stdout().into(), next_id: AtomicU64::default(), waiting }
    }

    pub async fn notify(&self, method: &str, params: Value) {
        self.send(&json!({ "jsonrpc": "2.0", "method": method, "params": params })).await;
    }

    /// `request` has a method and its parameters.
    pub async fn request(&self, mut request: Value) -> Sent {
        let (id, (sender, result)) = (self.next_id.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        if self.waiting.lock().as_mut().map(|waiting| waiting.insert(id, sender)).is_some() {
            (request["jsonrpc"], request["id"]) = ("2.0".into(), id.into());
            self.send(&request).await;
        }
        Sent { id, result }
    }

    pub async fn cancel(&self, sent: Sent, reason: &str) {
        self.settle(&sent.id.into(), None);
        self.notify("notifications/cancelled", json!({ "requestId": sent.id, "reason": reason })).await;
    }

    /// Ends the wait for a response.
    pub fn settle(&self, id: &Value, result: Option<Value>) {
        // Some clients send a number back as a string.
        let id = id.as_u64().or_else(|| id.as_str()?.parse().ok());
        if let Some((sender, result)) = id.and_then(|id| self.waiting.lock().as_mut()?.remove(&id)).zip(result) {
            let _ = sender.send(result);
        }
    }

    /// Fails our requests, since no response can come any more.
    pub fn end_of_input(&self) {
        *self.waiting.lock() = None;
    }

    /// Writes a whole message, or a batch of them.
    pub async fn send(&self, message: &Value) {
        let (line, mut output) = (format!("{message}\n"), self.output.lock().await);
        // A client that has gone closes our input too, and that ends the session.
        let _ = output.write_all(line.as_bytes()).await;
        let _ = output.flush().await;
    }
}

/// `outcome` is a result, or the object of an error.
pub fn response(id: Option<Value>, outcome: Result<Value, Value>) -> Value {
    let mut message = json!({ "jsonrpc": "2.0" });
    match outcome {
        Ok(result) => message["result"] = result,
        Err(error) => message["error"] = error,
    }
    if let Some(id) = id {
        message["id"] = id;
    }
    message
}
