//! Starts a program on a PTY, plays the sandbox's part for it, and calls methods by name.

use std::fs::{self, File};
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use sandboxd_protocol::terminals::OpenShell;
use sandboxd_protocol::{Error, ErrorKind, Result};
use sandboxd_terminal::{InputWait, NeedsUser, Options, Request, Terminal, plan};
use serde_json::{Value, from_value, json, to_value};
use tempfile::TempDir;

use crate::input_wait;

pub struct Session {
    pub terminal: Terminal,
    pub home: TempDir,
    pub scripts: TempDir,
    pub needs_user: Mutex<mpsc::Receiver<NeedsUser>>,
    leader: Pid,
}

pub fn open(shell: &str, args: &[&str]) -> Session {
    open_with(json!({ "shell": shell, "args": args }))
}

pub fn script(line: &str) -> Session {
    open("bash", &["-c", line])
}

pub fn python(code: &str) -> Session {
    open("python3", &["-c", &format!("import os, select, sys, termios, time, tty\n{code}")])
}

pub fn open_with(params: Value) -> Session {
    let params: OpenShell = from_value(params).unwrap();
    let (home, scripts) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let launch = plan(&params, "bash", scripts.path().to_str().unwrap(), uuid::Uuid::new_v4()).unwrap();
    let hooks = launch.integration.map(|it| it.install(Arc::new(File::open(&scripts).unwrap().into())).unwrap());
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    let slave = ioctl_tiocgptpeer(&master, flags).unwrap();
    let rdev = rustix::fs::fstat(&slave).unwrap().st_rdev;
    let (requests, mut inbox) = tokio::sync::mpsc::channel(8);
    let (notices, needs_user) = mpsc::channel();
    let recording = params.record.map(|name| File::create(home.path().join(name)).unwrap().into());
    let on_needs_user = Box::new(move |notice| notices.send(notice).unwrap());
    let options = Options { size: launch.size, hooks, recording, requests, on_needs_user };
    let terminal = Terminal::start(master, options).unwrap();
    let mut child = Command::new("setsid")
        .args(["--ctty", "env", "--default-signal", &launch.program])
        .args(launch.args)
        .env_clear()
        .envs([("PATH", "/usr/local/bin:/usr/bin:/bin"), ("LANG", "C.UTF-8")])
        .env("HOME", home.path())
        .envs(launch.env)
        .current_dir(&home)
        .stdin(slave.try_clone().unwrap())
        .stdout(slave.try_clone().unwrap())
        .stderr(slave)
        .spawn()
        .unwrap();
    let (leader, reporter) = (Pid::from_child(&child), terminal.clone());
    std::thread::spawn(move || {
        let status = child.wait().unwrap();
        let signal = std::os::unix::process::ExitStatusExt::signal(&status);
        reporter.exited(status.code().unwrap_or_else(|| 128 + signal.unwrap()));
    });
    std::thread::spawn(move || {
        while let Some(request) = inbox.blocking_recv() {
            serve(request, leader, rdev);
        }
    });
    Session { terminal, home, scripts, needs_user: Mutex::new(needs_user), leader }
}

fn serve(request: Request, leader: Pid, rdev: u64) {
    let stat = fs::read_to_string(format!("/proc/{}/stat", leader.as_raw_pid())).unwrap_or_default();
    let job = stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(5)?.parse().ok());
    let job = job.filter(|&job| job > 0).and_then(Pid::from_raw);
    match request {
        Request::Signal(signal, reply) => {
            let sent = kill_process_group(job.unwrap(), Signal::from_named_raw(signal.number()).unwrap());
            _ = reply.send(sent.map_err(|cause| Error::io("signal", cause)));
        }
        Request::Probe(reply) => {
            _ = reply.send(match job.map(|job| input_wait::probe(rdev, job.as_raw_pid())) {
                Some(input_wait::InputWait::Reading) => InputWait::Reading,
                Some(input_wait::InputWait::Unknown) => InputWait::Unknown,
                _ => InputWait::NotReading,
            });
        }
        Request::KillTree(reply) => {
            kill_session(leader);
            _ = reply.send(());
        }
    }
}

fn kill_session(leader: Pid) {
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<i32>().ok());
    for pid in pids {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        let session = stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(3)?.parse().ok());
        if session == Some(leader.as_raw_pid()) {
            _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        kill_session(self.leader);
    }
}

impl Session {
    pub async fn try_call(&self, method: &str, mut params: Value) -> Result<Value> {
        params["session_id"] = "test".into();
        let (terminal, params) = (&self.terminal, params.to_string());
        macro_rules! parsed {
            () => {
                sandboxd_protocol::method::parse_params(&params)?
            };
        }
        let result = match method {
            "write" => to_value(terminal.write(parsed!()).await?),
            "keys" => to_value(terminal.keys(parsed!()).await?),
            "read" => to_value(terminal.read(parsed!()).await?),
            "expect" => to_value(terminal.expect(parsed!()).await?),
            "expect_cases" => to_value(terminal.expect_cases(parsed!()).await?),
            "batch" => to_value(terminal.batch(parsed!()).await?),
            "signal" => to_value(terminal.signal(parsed!()).await?),
            "exec" => to_value(terminal.exec(parsed!()).await?),
            "wait" => to_value(terminal.wait(parsed!()).await?),
            "resize" => to_value(terminal.resize(parsed!())?),
            "screen" => to_value(terminal.screen()?),
            "close" => to_value(terminal.close().await?),
            _ => panic!("no method {method}"),
        };
        Ok(result.unwrap())
    }

    /// Calls a method, and checks that its result has all that `wanted` has.
    pub async fn check(&self, method: &str, params: Value, wanted: Value) -> Value {
        let result = sendable(self.try_call(method, params.clone())).await;
        let result = result.unwrap_or_else(|error| panic!("{method} {params}: {error}"));
        assert!(
            contains(&result, &wanted),
            "{method} {params:.300}\n gave {:.3000}\n not {wanted}",
            result.to_string()
        );
        result
    }

    pub async fn refuse(&self, method: &str, params: Value, kind: ErrorKind, words: &str) {
        let error = self.try_call(method, params).await.unwrap_err();
        assert!(error.kind == kind && error.message.contains(words), "{error:?}");
    }

    pub async fn send(&self, input: &str) {
        self.check("write", json!({ "input": input }), json!({ "written": input.len() })).await;
    }

    pub async fn press(&self, keys: &[&str]) {
        self.check("keys", json!({ "keys": keys }), json!({})).await;
    }

    /// Returns the output through the match.
    pub async fn expect(&self, pattern: &str) -> String {
        let result = self.check("expect", json!({ "pattern": pattern }), json!({ "matched": true })).await;
        result["output"].as_str().unwrap().to_owned()
    }

    pub async fn wait(&self, until: &str) -> Value {
        self.check("wait", json!({ "until": until }), json!({ "reached": true })).await
    }

    pub async fn exec(&self, command: &str, output: &str, exit_code: i32) -> Value {
        let wanted = json!({ "status": "exited", "output": output, "exit_code": exit_code });
        self.check("exec", json!({ "command": command }), wanted).await
    }
}

fn sendable<T: Send>(future: T) -> T {
    future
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
