//! Writes whole lines to a client, from any task.

use std::io::{self, Write};
use std::sync::Arc;

use sandboxd_protocol::{Error, Result, rpc};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{Mutex, MutexGuard, mpsc};

use crate::limits::STEP_BYTES;
use crate::methods::Answer;

#[derive(Clone)]
pub struct Writer(Arc<Mutex<OwnedWriteHalf>>);

/// Cuts what is written to it into pieces of [`STEP_BYTES`]. With nowhere to send them, it fails at the second.
struct Pieces {
    last: Vec<u8>,
    sender: Option<mpsc::Sender<Vec<u8>>>,
}

impl Writer {
    pub fn new(socket: OwnedWriteHalf) -> Self {
        Self(Arc::new(Mutex::new(socket)))
    }

    /// Waits for all that is being written, and keeps others from writing.
    pub async fn lock(&self) -> MutexGuard<'_, OwnedWriteHalf> {
        self.0.lock().await
    }

    /// A client that has gone is noticed by the reader.
    pub async fn write(&self, line: &[u8]) {
        let _ = self.lock().await.write_all(line).await;
    }

    /// As `write`, but a line that has been started is finished even if the caller is cancelled.
    pub async fn write_whole(&self, line: Vec<u8>) {
        let mut writer = self.0.clone().lock_owned().await;
        let _ = tokio::spawn(async move { writer.write_all(&line).await }).await;
    }

    /// A request with no `id` gets no answer.
    pub async fn answer(&self, id: Option<Value>, result: Result<Answer>) {
        let Some(id) = id else { return };
        let answer = match result {
            Ok(answer) => answer,
            Err(error) => return self.write(&rpc::error_line(&id, None, &error)).await,
        };
        let mut line = Pieces { last: Vec::new(), sender: None };
        match answer.write_line(&id, &mut line) {
            Ok(()) => self.write(&line.last).await,
            Err(_) => self.answer_in_pieces(id, answer).await,
        }
    }

    /// As JSON, output can take six times its size. So a large answer is never whole in memory, and is spelt out on
    /// another thread. That is no thread of a pool, since a client that does not read holds it.
    async fn answer_in_pieces(&self, id: Value, answer: Answer) {
        let (mut socket, (sender, mut pieces), copy) = (self.lock().await, mpsc::channel(1), id.clone());
        let spell = move || {
            let mut line = Pieces { last: Vec::new(), sender: Some(sender) };
            answer.write_line(&copy, &mut line).and_then(|()| line.flush())
        };
        if let Err(cause) = std::thread::Builder::new().spawn(spell) {
            let _ = socket.write_all(&rpc::error_line(&id, None, &Error::io("write a large result", cause))).await;
        }
        while let Some(piece) = pieces.recv().await
            && socket.write_all(&piece).await.is_ok()
        {}
    }
}

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.last.len() == STEP_BYTES {
            self.flush()?;
        }
        let count = bytes.len().min(STEP_BYTES - self.last.len());
        self.last.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        let sender = self.sender.as_ref().ok_or(io::ErrorKind::WriteZero)?;
        sender.blocking_send(std::mem::take(&mut self.last)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
