//! One connection: typed calls, answers in any order, and notifications.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use sandboxd_protocol::Method;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::rpc::{self, Incoming};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::{Error, FrameReader, FrameWriter, Result};

/// Notifications kept for `next_event`. Older ones give way to newer.
const KEPT_EVENTS: usize = 4096;

/// A connection. Its default sandbox and its ephemeral ones end when it is dropped.
#[derive(Debug)]
pub struct Client {
    stream: BufReader<UnixStream>,
    last_id: u64,
    answers: HashMap<u64, sandboxd_protocol::Result<Box<RawValue>>>,
    events: VecDeque<Event>,
}

impl Client {
    /// Speaks over a stream that already leads to a daemon.
    pub fn over(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), last_id: 0, answers: HashMap::new(), events: VecDeque::new() }
    }

    /// The stream, to set timeouts on.
    pub fn stream(&self) -> &UnixStream {
        self.stream.get_ref()
    }

    pub fn call<M: Method>(&mut self, request: &M) -> Result<M::Output> {
        let id = self.send(M::NAME, request)?;
        Ok(serde_json::from_str(self.answer(id)?.get())?)
    }

    /// Sends a request without waiting, and returns its id for [`Self::answer`] or `cancel`.
    pub fn send(&mut self, method: &str, params: &impl Serialize) -> Result<u64> {
        self.last_id += 1;
        if self.stream().write_all(&rpc::request_line(self.last_id, method, params)).is_err() {
            // A daemon that refuses a connection says why before it closes it.
            loop {
                self.receive()?;
            }
        }
        Ok(self.last_id)
    }

    /// Waits for the result of a request that was sent, as JSON.
    pub fn answer(&mut self, id: u64) -> Result<Box<RawValue>> {
        loop {
            if let Some(answer) = self.answers.remove(&id) {
                return Ok(answer?);
            }
            self.receive()?;
        }
    }

    /// Waits for a notification. There are none before `subscribe`.
    pub fn next_event(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Ok(event);
            }
            self.receive()?;
        }
    }

    /// The two directions of a connection on which `attach` has succeeded.
    pub fn into_frames(self) -> Result<(FrameReader, FrameWriter)> {
        let writer = self.stream().try_clone().map_err(|_| Error::Lost)?;
        Ok((FrameReader(self.stream), FrameWriter(writer)))
    }

    fn receive(&mut self) -> Result<()> {
        let mut line = Vec::new();
        if self.stream.read_until(b'\n', &mut line).is_err() || !line.ends_with(b"\n") {
            return Err(Error::Lost);
        }
        match Incoming::parse(&line)? {
            Incoming::Response(id, answer) => match id.as_u64() {
                Some(id) => drop(self.answers.insert(id, answer)),
                None => drop(answer?),
            },
            Incoming::Event(event) => {
                if self.events.len() == KEPT_EVENTS {
                    self.events.pop_front();
                }
                self.events.push_back(*event);
            }
            Incoming::Unknown => {}
        }
        Ok(())
    }
}
