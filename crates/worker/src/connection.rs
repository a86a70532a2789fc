//! One client's connection: reads request lines, runs each as a task, and writes answers as they finish.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use sandboxd_protocol::connection::{Attach, Cancel, Cancelled, Event, Subscribe};
use sandboxd_protocol::method::parse_params;
use sandboxd_protocol::rpc::{self, Request};
use sandboxd_protocol::sandboxes::UseSandbox;
use sandboxd_protocol::{Empty, Error, ErrorKind, Method, Result, text};
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::client::Client;
use super::{Worker, attach, methods};
use crate::limits;

/// Serves a connection until it closes. Requests still in flight then are dropped, which kills what they wait on.
pub async fn serve(worker: Arc<Worker>, socket: OwnedFd) {
    struct Counted(Arc<Worker>);
    impl Drop for Counted {
        fn drop(&mut self) {
            self.0.connections.fetch_sub(1, Ordering::Relaxed);
        }
    }
    let socket = std::os::unix::net::UnixStream::from(socket);
    let Ok(socket) = socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)) else { return };
    let (reader, writer) = socket.into_split();
    let others = worker.connections.fetch_add(1, Ordering::Relaxed);
    let _counted = Counted(worker.clone());
    let mut connection = Connection {
        client: Arc::new(Client::new(worker)),
        writer: Writer(Arc::new(tokio::sync::Mutex::new(writer))),
        in_flight: Mutex::default(),
        tasks: JoinSet::new(),
        subscription: JoinSet::new(),
    };
    if others >= limits::CONNECTIONS {
        let error =
            Error::limit(format!("you have {} connections, which is the limit; close some", limits::CONNECTIONS));
        return connection.writer.write(&rpc::error_line(&Value::Null, None, &error)).await;
    }
    connection.run(BufReader::new(reader)).await;
}

struct Connection {
    client: Arc<Client>,
    writer: Writer,
    in_flight: Mutex<Vec<InFlight>>,
    tasks: JoinSet<()>,
    subscription: JoinSet<()>,
}

/// A request that is not answered yet. It is forgotten once `cancel` closes.
struct InFlight {
    id: Option<Value>,
    bytes: usize,
    cancel: oneshot::Sender<()>,
}

#[derive(Clone)]
struct Writer(Arc<tokio::sync::Mutex<OwnedWriteHalf>>);

enum Line {
    Whole(Vec<u8>),
    TooLong,
    End,
}

impl Connection {
    async fn run(&mut self, mut reader: BufReader<OwnedReadHalf>) {
        loop {
            // A client that does not read its answers is not heard either, so they cannot pile up.
            tokio::select! {
                biased;
                _ = self.writer.0.lock() => {}
                () = hang_up(reader.get_ref()) => return,
            }
            let request = match read_line(&mut reader).await {
                Line::End => break,
                Line::Whole(line) if line.trim_ascii().is_empty() => continue,
                Line::Whole(line) => Request::parse(&line),
                Line::TooLong => {
                    let error = Error::limit(format!(
                        "a request is at most {} bytes; send less at once",
                        limits::REQUEST_BYTES
                    ));
                    Err(rpc::error_line(&Value::Null, Some(rpc::INVALID_REQUEST), &error))
                }
            };
            while self.tasks.try_join_next().is_some() {}
            match request {
                Err(refusal) => self.writer.write(&refusal).await,
                Ok(request) if request.method == Attach::NAME => {
                    if self.attach(request, &mut reader).await {
                        return;
                    }
                }
                Ok(request) => self.handle(request).await,
            }
        }
        // The client may have closed only its sending side, and still wants its answers.
        tokio::select! {
            biased;
            () = async { while self.tasks.join_next().await.is_some() || self.subscription.join_next().await.is_some() {} } => {}
            () = hang_up(reader.get_ref()) => {}
        }
    }

    /// Methods that change how later lines are read are done before the next line. The rest become tasks.
    async fn handle(&mut self, Request { id, method, params }: Request) {
        match method.as_str() {
            Cancel::NAME => self.writer.answer(&id, parse_params(&params).map(|cancel| self.cancel(&cancel))).await,
            Subscribe::NAME => {
                let result = parse_params(&params).and_then(|subscribe| self.subscribe(&subscribe));
                self.writer.answer(&id, result).await;
            }
            UseSandbox::NAME => {
                let result = async { methods::use_sandbox(&self.client, parse_params(&params)?).await }.await;
                self.writer.answer(&id, result).await;
            }
            _ if !sandboxd_protocol::method_names().any(|known| known == method) => {
                let advice = text::nearest(&method, sandboxd_protocol::method_names())
                    .map_or_else(|| "`hello` lists the methods".to_owned(), |near| format!("did you mean `{near}`?"));
                let error = Error::not_found(format!("unknown method `{}`; {advice}", text::shorten(&method, 64)));
                if let Some(id) = id {
                    self.writer.write(&rpc::error_line(&id, Some(rpc::METHOD_NOT_FOUND), &error)).await;
                }
            }
            _ => match self.admit(id.clone(), params.len()) {
                Err(error) => self.writer.answer(&id, Err::<Empty, _>(error)).await,
                Ok(mut cancelled) => {
                    let (client, writer) = (self.client.clone(), self.writer.clone());
                    self.tasks.spawn(async move {
                        let result = tokio::select! {
                            biased;
                            _ = &mut cancelled => Err(Error::new(ErrorKind::Cancelled, "the request was cancelled")),
                            result = methods::call(&client, &method, params) => result,
                        };
                        drop(cancelled);
                        writer.answer(&id, result.map_err(|error| client.worker.blame_lost_state(error))).await;
                    });
                }
            },
        }
    }

    fn admit(&self, id: Option<Value>, bytes: usize) -> Result<oneshot::Receiver<()>> {
        let mut in_flight = self.in_flight.lock();
        in_flight.retain(|request| !request.cancel.is_closed());
        let held: usize = in_flight.iter().map(|request| request.bytes).sum();
        if self.tasks.len() >= limits::REQUESTS_IN_FLIGHT || held + bytes > limits::BYTES_IN_FLIGHT {
            return Err(Error::limit("too many requests are in flight on this connection; wait for some answers"));
        }
        let (cancel, cancelled) = oneshot::channel();
        in_flight.push(InFlight { id, bytes, cancel });
        Ok(cancelled)
    }

    fn cancel(&self, Cancel { id }: &Cancel) -> Cancelled {
        let mut in_flight = self.in_flight.lock();
        let chosen = in_flight.extract_if(.., |request| request.id.as_ref() == Some(id));
        Cancelled { cancelled: chosen.filter_map(|request| request.cancel.send(()).ok()).count() > 0 }
    }

    fn subscribe(&mut self, Subscribe { sandbox_id }: &Subscribe) -> Result<Empty> {
        let only =
            sandbox_id.as_deref().map(|name| self.client.sandbox(name)).transpose()?.map(|found| found.id.clone());
        let (client, writer, mut events) =
            (self.client.clone(), self.writer.clone(), self.client.worker.events.subscribe());
        // Dropping the old set ends its task.
        self.subscription = JoinSet::new();
        self.subscription.spawn(async move {
            loop {
                let event = match events.recv().await {
                    Ok(event) => event,
                    Err(RecvError::Lagged(count)) => Arc::new(Event::EventsDropped { count }),
                    Err(RecvError::Closed) => return,
                };
                let is_wanted = |id| client.can_see(id) && only.as_deref().is_none_or(|only| only == id);
                // An approval for a sandbox that is not made yet is for those who see every sandbox.
                let is_general = || {
                    matches!(*event, Event::EventsDropped { .. }) || (only.is_none() && client.own_sandbox().is_none())
                };
                if event.sandbox_id().map_or_else(is_general, is_wanted) {
                    writer.write_whole(rpc::event_line(&event)).await;
                }
            }
        });
        Ok(Empty {})
    }

    /// Returns whether the connection has been used up.
    async fn attach(&mut self, Request { id, params, .. }: Request, reader: &mut BufReader<OwnedReadHalf>) -> bool {
        let is_alone = self.in_flight.lock().iter().all(|request| request.cancel.is_closed());
        let begin = async {
            if !is_alone {
                return Err(Error::busy("other requests are in flight; attach on a connection of its own"));
            }
            attach::begin(&self.client, parse_params(&params)?).await
        };
        let begun = tokio::select! {
            biased;
            begun = begin => begun,
            () = hang_up(reader.get_ref()) => return true,
        };
        let (attached, attachment) = match begun {
            Ok(begun) => begun,
            Err(error) => {
                self.writer.answer(&id, Err::<Empty, _>(self.client.worker.blame_lost_state(error))).await;
                return false;
            }
        };
        self.subscription = JoinSet::new();
        self.writer.answer(&id, Ok(attached)).await;
        attachment.relay(reader, &mut *self.writer.0.lock().await).await;
        true
    }
}

impl Writer {
    /// A client that has gone is noticed by the reader.
    async fn write(&self, line: &[u8]) {
        let _ = self.0.lock().await.write_all(line).await;
    }

    /// As `write`, but a line that has been started is finished even if the caller is cancelled.
    async fn write_whole(&self, line: Vec<u8>) {
        let mut writer = self.0.clone().lock_owned().await;
        let _ = tokio::spawn(async move { writer.write_all(&line).await }).await;
    }

    async fn answer(&self, id: &Option<Value>, result: Result<impl Serialize>) {
        let line = match (id, result) {
            (None, _) => return,
            (Some(id), Ok(result)) => rpc::result_line(id, &result),
            (Some(id), Err(error)) => rpc::error_line(id, None, &error),
        };
        self.write(&line).await;
    }
}

/// Reads one line. One that is too long is read to its end and not kept.
async fn read_line(reader: &mut BufReader<OwnedReadHalf>) -> Line {
    let mut line = Some(Vec::new());
    loop {
        let available = reader.fill_buf().await.unwrap_or_default();
        let end = available.iter().position(|byte| *byte == b'\n');
        let part = &available[..end.map_or(available.len(), |end| end + 1)];
        line = line.filter(|line| line.len() + part.len() <= limits::REQUEST_BYTES);
        line.iter_mut().for_each(|line| line.extend_from_slice(part));
        let count = part.len();
        reader.consume(count);
        match line {
            Some(line) if line.is_empty() => return Line::End,
            Some(line) if end.is_some() || count == 0 => return Line::Whole(line),
            None if end.is_some() || count == 0 => return Line::TooLong,
            _ => {}
        }
    }
}

/// Returns when the client has closed the socket altogether, and not just its sending side.
pub async fn hang_up(socket: &OwnedReadHalf) {
    // A hang-up is reported whatever is asked for, and no client sends priority data.
    let copy = socket.as_ref().as_fd().try_clone_to_owned();
    match copy.and_then(|copy| sandboxd_ipc::watch(copy, Interest::PRIORITY)) {
        Ok(watched) => drop(watched.ready(Interest::PRIORITY).await),
        Err(_) => std::future::pending().await,
    }
}
