//! A server on loopback that plays a script, and refuses a request as the real ones would.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use sandboxd_tests::{Finished, World, finish};
use serde_json::{Value, json};

use crate::responses_form;
use crate::script::{Api, Reply, Step, frame};

pub const KEY: &str = "dummy-key-for-the-scripted-server";

pub struct Server {
    api: Api,
    listener: TcpListener,
    /// Each with its path and query.
    requests: Arc<Mutex<Vec<(String, Value)>>>,
}

impl Server {
    pub fn start(api: Api, script: impl IntoIterator<Item = Step>) -> Self {
        let server = Self { api, listener: TcpListener::bind("127.0.0.1:0").unwrap(), requests: Arc::default() };
        let (listener, requests) = (server.listener.try_clone().unwrap(), server.requests.clone());
        let mut script = script.into_iter().collect::<Vec<_>>().into_iter().enumerate();
        std::thread::spawn(move || {
            let mut sent = Vec::new();
            while let Ok((stream, _)) = listener.accept() {
                let (head, request) = read_request(&stream);
                requests.lock().unwrap().push((target(&head).to_owned(), request.clone()));
                let step = check(api, &head, &request, &sent).and_then(|()| script.next().ok_or("the script is over"));
                let (number, step) = step.unwrap_or_else(|fault| (0, Step::Status(400, "", fault.to_owned())));
                // The agent may hang up as soon as it has what it needs.
                let _ = play(api, number, step, &request, &stream, &mut sent);
            }
        });
        server
    }

    /// Points a command, whose environment is otherwise plain, at this server.
    pub fn serve(&self, mut command: Command) -> Command {
        let (prefix, path) = if self.api == Api::Anthropic { ("ANTHROPIC", "") } else { ("OPENAI", "/v1") };
        command.env(format!("{prefix}_BASE_URL"), self.origin() + path);
        command.env(format!("{prefix}_API_KEY"), KEY).env(format!("{prefix}_MODEL"), "scripted");
        command
    }

    pub fn origin(&self) -> String {
        format!("http://{}", self.listener.local_addr().unwrap())
    }

    /// The first arguments of `sbx` for this server.
    pub fn subcommand(&self) -> &'static [&'static str] {
        if self.api == Api::Responses { &["agent", "--api", "responses"] } else { &["agent"] }
    }

    pub fn agent(&self, world: &World, args: &[&str]) -> Command {
        self.serve(world.sbx(&[self.subcommand(), args].concat()))
    }

    pub fn run(&self, world: &World, args: &[&str]) -> Finished {
        finish(&mut self.agent(world, args))
    }

    pub fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().iter().map(|(_, request)| request.clone()).collect()
    }

    pub fn targets(&self) -> Vec<String> {
        self.requests.lock().unwrap().iter().map(|(target, _)| target.clone()).collect()
    }

    pub fn last_request(&self) -> Value {
        self.requests().pop().unwrap()
    }

    /// What the model has been told of its calls, in order.
    pub fn results(&self) -> Vec<String> {
        let request = self.last_request();
        let parts = parts(&request).filter(|part| answered(part).is_some());
        parts.map(|part| part.get("output").unwrap_or(&part["content"]).as_str().unwrap().to_owned()).collect()
    }

    /// It holds a port of its own, and never listens.
    pub fn absent(api: Api) -> Self {
        let socket = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
        bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
        Self { api, listener: socket.into(), requests: Arc::default() }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

fn read_request(stream: &TcpStream) -> (String, Value) {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).unwrap() > "\r\n".len() {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap();
    (head, serde_json::from_reader(stream.take(length)).unwrap())
}

fn target(head: &str) -> &str {
    head.strip_prefix("POST ").and_then(|rest| rest.split(' ').next()).unwrap_or_default()
}

/// The list that holds the conversation.
pub fn messages(request: &Value) -> &Value {
    request.get("input").unwrap_or(&request["messages"])
}

/// The messages, and after each its blocks and calls.
fn parts(request: &Value) -> impl Iterator<Item = &Value> {
    messages(request).as_array().unwrap().iter().flat_map(|message| {
        let inner = ["content", "tool_calls"].into_iter().filter_map(|field| message[field].as_array()).flatten();
        [message].into_iter().chain(inner)
    })
}

fn answered(part: &Value) -> Option<&str> {
    part["tool_use_id"].as_str().or(part["tool_call_id"].as_str()).or(part.get("output").and(part["call_id"].as_str()))
}

fn check(api: Api, head: &str, request: &Value, sent: &[Value]) -> Result<(), &'static str> {
    let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
    let headers = match api {
        Api::Anthropic => [format!("x-api-key: {KEY}\r"), "anthropic-version: 2023-06-01\r".to_owned()],
        _ => [format!("authorization: Bearer {KEY}\r"), "application/json".to_owned()],
    };
    require(target(head).split('?').next() == Some(api.path()), "the path is wrong")?;
    require(headers.iter().all(|line| head.contains(line)), "a header is wrong")?;
    require(request["stream"] == true && request["model"] == "scripted", "a field is wrong")?;
    let schema = match api {
        Api::Anthropic => &request["tools"][0]["input_schema"],
        Api::Openai => &request["tools"][0]["function"]["parameters"],
        Api::Responses => return responses_form::check(request, sent),
    };
    require(schema.is_object(), "a tool has another form")?;
    require(api == Api::Openai || request["max_tokens"].is_u64(), "max_tokens is required")?;
    let mut open = std::collections::VecDeque::new();
    for part in parts(request) {
        if let Some(id) = answered(part) {
            require(open.pop_front() == Some(id), "a result is out of order")?;
        } else if part["type"] == "tool_use" || part["type"] == "function" {
            open.push_back(part["id"].as_str().unwrap());
        } else if part["role"] == "assistant" {
            require(open.is_empty(), "a call has no result")?;
            // After a pause, two replies come back as one.
            let joined = |pair: &[Value]| {
                [&pair[0], &pair[1]]
                    .into_iter()
                    .filter_map(|reply| reply["content"].as_array())
                    .flatten()
                    .cloned()
                    .collect::<Value>()
            };
            let is_pair = sent.windows(2).any(|pair| joined(pair) == part["content"]);
            require(sent.contains(part) || is_pair, "an assistant's message was changed")?;
        }
    }
    require(open.is_empty(), "a call has no result")
}

fn play(
    api: Api,
    number: usize,
    step: Step,
    request: &Value,
    mut stream: &TcpStream,
    sent: &mut Vec<Value>,
) -> io::Result<()> {
    let render = |mut reply: Reply| {
        let (ids, request) = (regex::Regex::new(r#"session_id\\":\\"(\w+)"#).unwrap(), messages(request).to_string());
        if let Some(id) = ids.captures_iter(&request).last() {
            reply.calls.iter_mut().for_each(|(_, written)| *written = written.replace("$terminal", &id[1]));
        }
        reply.stream(api, number)
    };
    let (events, is_whole) = match step {
        Step::Silence => {
            let mut held = stream.try_clone()?;
            std::thread::spawn(move || held.read(&mut [0]));
            return Ok(());
        }
        Step::Status(status, headers, message) => {
            let body = json!({ "error": { "type": "scripted", "message": message } }).to_string();
            let head = format!("HTTP/1.1 {status} Scripted\r\nconnection: close\r\ncontent-type: application/json\r\n");
            return stream.write_all(format!("{head}{headers}content-length: {}\r\n\r\n{body}", body.len()).as_bytes());
        }
        Step::Reply(reply) => {
            let (events, message) = render(reply);
            sent.push(message);
            (events, true)
        }
        Step::Events(events, message) => {
            sent.push(message);
            (events.iter().map(frame).collect(), true)
        }
        Step::Cut(reply) => {
            let mut events = render(reply).0;
            events.truncate(events.len() - 2);
            // Every other time HTTP ends in order, as it does behind a proxy.
            (events, number.is_multiple_of(2))
        }
        Step::Overloaded => {
            let error = json!({ "type": "error", "error": { "type": "overloaded_error", "message": "Overloaded" } });
            (vec![render(Reply::default()).0.remove(0), format!("data: {error}\n\n")], true)
        }
    };
    let head =
        "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
    stream.write_all(head.as_bytes())?;
    // Chunks end inside events and inside characters.
    for chunk in events.concat().as_bytes().chunks(61) {
        stream.write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())?;
    }
    stream.write_all(if is_whole { b"0\r\n\r\n" } else { b"" })
}

/// The events of a run with `--json` that are of this type.
pub fn events(run: &Finished, kind: &str) -> Vec<Value> {
    let all = run.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter(|event| event["type"] == kind).collect()
}
