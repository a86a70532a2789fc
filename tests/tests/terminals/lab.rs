//! A sandbox with the harness's terminals, which also take plain JSON so that tests pin the names on the wire.

use std::ops::{Deref, DerefMut};

use sandboxd_client::harness::{Sandbox, Terminal};
use sandboxd_client::{Client, Error, FrameReader, FrameWriter};
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::stream::Down;
use sandboxd_tests::{Mode, PATIENCE, Wire, World};
use serde_json::{Value, from_value, json};

pub struct Lab {
    pub sandbox: Sandbox,
    pub world: std::sync::Arc<World>,
}

pub struct Session(Terminal);

impl Lab {
    pub fn new(mode: Mode) -> Self {
        let world = std::sync::Arc::new(World::new(mode));
        let variables = json!({ "HOME": world.home, "PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8" });
        let spec = from_value(json!({ "workspace": world.workspace, "caller_env": variables })).unwrap();
        let for_connections = world.clone();
        let sandbox = Sandbox::on(move || Ok(for_connections.connect().0), spec).with_timeout(PATIENCE);
        Self { sandbox, world }
    }

    #[track_caller]
    pub fn open(&self, program: &str, args: &[&str]) -> Session {
        Session(self.sandbox.spawn(program, args))
    }

    #[track_caller]
    pub fn open_with(&self, params: Value) -> Session {
        Session(self.sandbox.open(&from_value(params).unwrap()))
    }

    #[track_caller]
    pub fn script(&self, line: &str) -> Session {
        self.open("bash", &["-c", line])
    }

    /// A connection on which `attach` has succeeded.
    #[track_caller]
    pub fn attach(&self, params: Value) -> (FrameReader, FrameWriter) {
        let mut client = self.sandbox.client();
        call(&mut client, "attach", &params).unwrap();
        client.into_frames().unwrap()
    }

    /// The header of a recording in the workspace, and its output.
    #[track_caller]
    pub fn recording(&self, name: &str) -> (Value, String) {
        let cast = std::fs::read_to_string(self.world.workspace.join(name)).unwrap();
        let events: Vec<Value> = cast.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let output = events[1..].iter().filter(|event| event[1] == "o").map(|event| event[2].as_str().unwrap());
        (events[0].clone(), output.collect())
    }

    /// Checks that neither the daemon's log nor any file that it keeps holds a text.
    #[track_caller]
    pub fn assert_not_stored(&self, text: &str) {
        let mut paths = vec![self.world.top.join("daemon")];
        while let Some(path) = paths.pop() {
            if path.is_file() {
                let content = std::fs::read(&path).unwrap_or_default();
                assert!(!String::from_utf8_lossy(&content).contains(text), "{} holds `{text}`", path.display());
            } else if !path.is_symlink() {
                paths.extend(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
            }
        }
    }
}

impl Session {
    /// Calls `shell_METHOD`.
    pub fn try_call(&mut self, method: &str, mut params: Value) -> Result<Value, Error> {
        params["session_id"] = self.session_id().into();
        if ["expect", "expect_cases", "batch", "exec", "wait"].contains(&method) && params["timeout_secs"].is_null() {
            params["timeout_secs"] = (PATIENCE.as_secs() - 5).into();
        }
        call(self.client(), &format!("shell_{method}"), &params)
    }

    /// Calls `shell_METHOD`, and checks that its result has all that `wanted` has.
    #[track_caller]
    pub fn check(&mut self, method: &str, params: Value, wanted: Value) -> Value {
        match self.try_call(method, params.clone()) {
            Ok(result) if contains(&result, &wanted) => result,
            other => {
                let gave = other.map_or_else(|error| error.to_string(), |result| result.to_string());
                self.fail(&format!("{method} {:.300}\n gave {gave:.3000}\n not {wanted}", params.to_string()))
            }
        }
    }

    #[track_caller]
    pub fn refuse(&mut self, method: &str, params: Value, kind: ErrorKind, words: &str) {
        let error = self.try_call(method, params).unwrap_err();
        assert!(error.kind() == Some(kind) && error.to_string().contains(words), "{error:?}");
    }

    #[track_caller]
    pub fn check_exec(&mut self, command: &str, output: &str, exit_code: i32) -> Value {
        let wanted = json!({ "status": "exited", "output": output, "exit_code": exit_code });
        self.check("exec", json!({ "command": command }), wanted)
    }

    /// Waits for the program's end, and leaves its output unread.
    #[track_caller]
    pub fn finish(&mut self) {
        self.check("expect", json!({ "pattern": "never printed" }), json!({ "reason": "eof" }));
    }
}

impl Deref for Session {
    type Target = Terminal;

    fn deref(&self) -> &Terminal {
        &self.0
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Terminal {
        &mut self.0
    }
}

pub fn call(client: &mut Client, method: &str, params: &Value) -> Result<Value, Error> {
    let id = client.send(method, params)?;
    Ok(serde_json::from_str(client.answer(id)?.get())?)
}

/// `shell_exec` on a plain connection.
#[track_caller]
pub fn exec(wire: &mut Wire, session_id: &Value, command: &str) -> Value {
    wire.call("shell_exec", json!({ "session_id": session_id, "command": command, "timeout_secs": PATIENCE.as_secs() }))
}

/// Waits for a process to end.
#[track_caller]
pub fn outcome(wire: &mut Wire, pid: &Value) -> Value {
    wire.call("wait_for_process", json!({ "pid": pid, "timeout_ms": PATIENCE.as_millis() as u64 }))
}

/// The output of an attachment, until it holds `end`.
#[track_caller]
pub fn output_through(frames: &mut FrameReader, end: &str) -> String {
    let mut output = Vec::new();
    while !String::from_utf8_lossy(&output).contains(end) {
        if let Down::Output(_, bytes) = frames.receive().unwrap() {
            output.extend(bytes);
        }
    }
    String::from_utf8_lossy(&output).into_owned()
}

fn contains(value: &Value, wanted: &Value) -> bool {
    match (value, wanted) {
        (Value::Object(value), Value::Object(wanted)) => {
            wanted.iter().all(|(key, wanted)| value.get(key).is_some_and(|value| contains(value, wanted)))
        }
        (Value::Array(value), Value::Array(wanted)) => {
            value.len() == wanted.len() && value.iter().zip(wanted).all(|(value, wanted)| contains(value, wanted))
        }
        _ => value == wanted,
    }
}
