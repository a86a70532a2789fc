//! A connection to the daemon with many calls in flight, each of which can be cancelled.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use sandboxd_client::{Client, Error, Result};
use sandboxd_protocol::Method;
use sandboxd_protocol::connection::{Cancel, Event};
use sandboxd_protocol::rpc::{self, Incoming};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::{mpsc, oneshot, watch};

/// The daemon answers a longer line without an id, so no call would ever get that answer.
const REQUEST_BYTES: usize = 16 << 20;

type Answer = sandboxd_protocol::Result<Box<RawValue>>;

/// Who waits for which answer. `None` once the connection is lost.
type Waiting = Mutex<Option<HashMap<u64, oneshot::Sender<Answer>>>>;

pub struct Link {
    lines: mpsc::UnboundedSender<Vec<u8>>,
    waiting: Arc<Waiting>,
    last_id: AtomicU64,
    approvals_changed: watch::Receiver<()>,
    /// Whatever carries the connection lives as long as this does.
    _client: Client,
}

impl Link {
    /// Takes over a connection that has nothing in flight.
    pub fn new(client: Client) -> std::io::Result<Self> {
        let stream = client.stream().try_clone()?;
        stream.set_nonblocking(true)?;
        let (reader, mut writer) = UnixStream::from_std(stream)?.into_split();
        let (lines, mut to_write) = mpsc::unbounded_channel::<Vec<u8>>();
        // A task does the writing, so that a call which is dropped leaves no half line.
        tokio::spawn(async move {
            while let Some(line) = to_write.recv().await
                && writer.write_all(&line).await.is_ok()
            {}
        });
        let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
        let (changed, approvals_changed) = watch::channel(());
        tokio::spawn(receive(reader, waiting.clone(), changed));
        Ok(Self { lines, waiting, last_id: AtomicU64::new(0), approvals_changed, _client: client })
    }

    pub async fn call<M: Method>(&self, request: &M) -> Result<M::Output> {
        Ok(serde_json::from_value(self.call_until(M::NAME, request, std::future::pending()).await?)?)
    }

    /// Cancels the call when `stop` completes. A result that beat the cancellation is still returned, so that the
    /// caller knows what was started.
    pub async fn call_until(
        &self,
        method: &str,
        params: &impl Serialize,
        stop: impl Future<Output = ()>,
    ) -> Result<Value> {
        let (id, mut answer) = self.send(method, params)?;
        let answer = tokio::select! {
            answer = &mut answer => answer,
            () = stop => {
                self.send(Cancel::NAME, &Cancel { id: id.into() })?;
                answer.await
            }
        };
        Ok(serde_json::from_str(answer.map_err(|_| Error::Lost)??.get())?)
    }

    /// Changes whenever a subscribed connection hears that an approval was asked for or answered.
    pub fn approvals_changed(&self) -> watch::Receiver<()> {
        self.approvals_changed.clone()
    }

    fn send(&self, method: &str, params: &impl Serialize) -> Result<(u64, oneshot::Receiver<Answer>)> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed);
        let line = rpc::request_line(id, method, params);
        if line.len() > REQUEST_BYTES {
            let message = format!("a call is at most {REQUEST_BYTES} bytes; send less at once");
            return Err(sandboxd_protocol::Error::limit(message).into());
        }
        let (sender, answer) = oneshot::channel();
        self.waiting.lock().as_mut().ok_or(Error::Lost)?.insert(id, sender);
        self.lines.send(line).map_err(|_| Error::Lost)?;
        Ok((id, answer))
    }
}

async fn receive(reader: OwnedReadHalf, waiting: Arc<Waiting>, changed: watch::Sender<()>) {
    let mut lines = BufReader::new(reader).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        match Incoming::parse(&line) {
            Ok(Incoming::Response(id, answer)) => {
                let Some(id) = id.as_u64() else { break };
                if let Some(caller) = waiting.lock().as_mut().and_then(|waiting| waiting.remove(&id)) {
                    // Nobody waits for the answer to a `cancel`.
                    let _ = caller.send(answer);
                }
            }
            Ok(Incoming::Event(event))
                if matches!(*event, Event::ApprovalRequired(_) | Event::ApprovalResolved { .. }) =>
            {
                changed.send_replace(())
            }
            Ok(_) => {}
            Err(_) => break,
        }
    }
    *waiting.lock() = None;
}
