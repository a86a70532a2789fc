//! A client of `sbx mcp` that speaks plain JSON-RPC, for what the official ones do not let a test do.

use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use sandboxd_tests::{Finished, PATIENCE, World};
use serde_json::{Value, json};

pub struct Session {
    stream: BufReader<UnixStream>,
    server: Child,
    last_id: u64,
    pub instructions: String,
    /// What has come and was not waited for yet.
    inbox: Vec<Value>,
}

impl Session {
    pub fn start(world: &World, flags: &[&str]) -> Self {
        Self::with_capabilities(world, flags, json!({}))
    }

    pub fn without_handshake(world: &World, flags: &[&str]) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let end = || OwnedFd::from(theirs.try_clone().unwrap());
        let server = world.sbx(&["mcp"]).args(flags).stdin(end()).stdout(end()).stderr(Stdio::piped()).spawn().unwrap();
        drop(theirs);
        Self { stream: BufReader::new(ours), server, last_id: 0, instructions: String::new(), inbox: Vec::new() }
    }

    pub fn with_capabilities(world: &World, flags: &[&str], capabilities: Value) -> Self {
        Self::speaking("2025-06-18", world, flags, capabilities)
    }

    pub fn speaking(version: &str, world: &World, flags: &[&str], capabilities: Value) -> Self {
        let mut session = Self::without_handshake(world, flags);
        let client = json!({ "name": "test", "version": "1" });
        let params = json!({ "protocolVersion": version, "capabilities": capabilities, "clientInfo": client });
        let id = session.request("initialize", params);
        let agreed = session.result(id);
        assert_eq!(agreed["protocolVersion"], version);
        session.instructions = text(&agreed["instructions"]).to_owned();
        session.send(json!({ "method": "notifications/initialized" }));
        session
    }

    pub fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = json!("2.0");
        self.send_line(message.to_string());
    }

    pub fn send_line(&mut self, line: impl AsRef<[u8]>) {
        self.stream.get_ref().write_all(&[line.as_ref(), b"\n"].concat()).unwrap();
    }

    pub fn request(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.send(json!({ "id": self.last_id, "method": method, "params": params }));
        self.last_id
    }

    /// Starts a call without waiting for it.
    pub fn begin(&mut self, tool: &str, arguments: Value) -> u64 {
        self.request("tools/call", json!({ "name": tool, "arguments": arguments }))
    }

    pub fn cancel(&mut self, id: u64) {
        self.send(json!({ "method": "notifications/cancelled", "params": { "requestId": id } }));
    }

    #[track_caller]
    pub fn result(&mut self, id: u64) -> Value {
        let response = self.receive(|message| message["id"] == id && message["method"].is_null());
        response.get("result").unwrap_or_else(|| panic!("{response}")).clone()
    }

    #[track_caller]
    pub fn receive(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            if let Some(index) = self.inbox.iter().position(&is_wanted) {
                return self.inbox.remove(index);
            }
            let mut line = String::new();
            assert!(self.stream.read_line(&mut line).unwrap() > 0, "the server has ended");
            self.inbox.push(serde_json::from_str(&line).unwrap());
        }
    }

    pub fn has_unread(&self, method: &str) -> bool {
        self.inbox.iter().any(|message| message["method"] == method)
    }

    /// The result of a call that must succeed. Its text must say the same.
    #[track_caller]
    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        let id = self.begin(tool, arguments);
        let result = self.result(id);
        assert_eq!(result["isError"], false, "{result}");
        assert_eq!(
            serde_json::from_str::<Value>(text(&result["content"][0]["text"])).unwrap(),
            result["structuredContent"]
        );
        result["structuredContent"].clone()
    }

    /// The text of a call that must fail.
    #[track_caller]
    pub fn error(&mut self, tool: &str, arguments: Value) -> String {
        let id = self.begin(tool, arguments);
        let result = self.result(id);
        assert_eq!(result["isError"], true, "{result}");
        text(&result["content"][0]["text"]).to_owned()
    }

    /// The message that refuses a tool as unknown.
    #[track_caller]
    pub fn unknown(&mut self, tool: &str) -> String {
        let id = self.begin(tool, json!({}));
        let error = &self.receive(|message| message["id"] == id)["error"];
        assert!(error["code"] == -32602 && text(&error["message"]).starts_with("unknown tool"), "{error}");
        text(&error["message"]).to_owned()
    }

    pub fn kill(mut self) {
        self.server.kill().and_then(|()| self.server.wait()).unwrap();
    }

    /// Closes the server's input, as a client does when it is done.
    pub fn close_input(&self) {
        self.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.server.try_wait().unwrap().is_some()
    }

    pub fn end(self) -> Finished {
        self.close_input();
        self.server.wait_with_output().unwrap().into()
    }
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}
