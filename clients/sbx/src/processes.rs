//! `sbx ps`, `logs`, `wait` and `kill`.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandboxd_protocol::connection::Attach;
use sandboxd_protocol::processes::{
    KillProcess, ListProcesses, ProcessInfo, ReadProcessOutput, Status, Stream, WaitForProcess,
};
use sandboxd_protocol::stream::Down;
use sandboxd_protocol::{Encoding, Millis, Pid, Signal, text};

use crate::context::Context;
use crate::relay::Sink;
use crate::{output, spec};

#[derive(clap::Args)]
pub struct Ps {
    /// Only those in this sandbox
    sandbox: Option<String>,
    /// Also those that have ended
    #[arg(short, long)]
    all: bool,
    /// Only those with this label
    #[arg(long, value_name = "LABEL")]
    agent: Option<String>,
}

#[derive(clap::Args)]
pub struct Logs {
    pid: Pid,
    /// Go on printing until it ends
    #[arg(short, long)]
    follow: bool,
}

#[derive(clap::Args)]
pub struct Wait {
    pid: Pid,
    /// Give up after this long and exit with 124; the command runs on
    #[arg(long, value_name = "DURATION", value_parser = spec::duration)]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Kill {
    #[arg(required = true, value_name = "PID")]
    pids: Vec<Pid>,
    /// A name or a number. KILL ends the command's whole tree
    #[arg(short, long, value_name = "SIG", default_value = "TERM")]
    signal: Signal,
}

impl Ps {
    pub fn run(self, context: &Context) -> Result<u8> {
        let listed = context.daemon.connect()?.call(&ListProcesses {
            sandbox_id: self.sandbox,
            agent: self.agent,
            all: self.all,
        })?;
        if context.json {
            return output::json(&listed).map(|()| 0);
        }
        let row = |process: ProcessInfo| {
            let state =
                output::name(&process.state) + &process.exit_code.map_or(String::new(), |code| format!(" ({code})"));
            let command = process.args.iter().fold(process.command, |line, arg| format!("{line} {}", text::quote(arg)));
            let [cpu, memory] = [format!("{:.1}", process.cpu_pct), output::bytes(process.mem_bytes)]
                .map(|figure| if process.unmeasured { "?".to_owned() } else { figure });
            [process.pid.to_string(), process.sandbox_id, state, cpu, memory, text::shorten(&command, 100).into_owned()]
        };
        output::table(["PID", "SANDBOX", "STATE", "CPU%", "MEMORY", "COMMAND"], listed.processes.into_iter().map(row))
            .map(|()| 0)
    }
}

impl Logs {
    pub fn run(self, context: &Context) -> Result<u8> {
        ensure!(!(context.json && self.follow), "`--json` prints what there is now, and cannot follow");
        let mut client = context.daemon.connect()?;
        let skipped = |count| output::note(format!("{count} bytes of output were not kept"));
        if self.follow {
            client.call(&Attach { pid: Some(self.pid), read_only: true, ..Attach::default() })?;
            let (mut frames, _writer) = client.into_frames()?;
            loop {
                match frames.receive()? {
                    Down::Output(stream, bytes) => Sink::Streams.take(stream, &bytes)?,
                    Down::Dropped(count) => skipped(count),
                    _ => return Ok(0),
                }
            }
        }
        for stream in [Stream::Stdout, Stream::Stderr] {
            let encoding = if context.json { Encoding::Utf8 } else { Encoding::Base64 };
            let mut request =
                ReadProcessOutput { pid: self.pid, stream, encoding, max_bytes: Some(64 << 20), ..Default::default() };
            // What is kept has at most one gap, so it takes two reads, however fast the command writes.
            for is_head in [true, false] {
                let read = client.call(&request)?;
                request.offset = read.next_offset;
                if context.json {
                    if is_head || !read.data.is_empty() {
                        output::json(
                            &serde_json::json!({ "stream": stream, "data": read.data, "dropped_bytes": read.dropped_bytes }),
                        )?;
                    }
                } else {
                    (read.dropped_bytes > 0).then(|| skipped(read.dropped_bytes));
                    Sink::Streams.take(stream, &encoding.decode("the output", read.data)?)?;
                }
            }
        }
        Ok(0)
    }
}

impl Wait {
    pub fn run(self, context: &Context) -> Result<u8> {
        let timeout_ms = Some(Millis(self.timeout.unwrap_or(Duration::MAX)));
        let waited = context.daemon.connect()?.call(&WaitForProcess { pid: self.pid, timeout_ms })?;
        if context.json {
            output::json(&waited)?;
        } else if waited.outcome.status == Status::Running {
            output::note(format!("process {} is still running", self.pid));
        } else {
            output::explain(&waited.outcome);
        }
        Ok(output::exit_code(&waited.outcome))
    }
}

impl Kill {
    pub fn run(self, context: &Context) -> Result<u8> {
        let mut client = context.daemon.connect()?;
        let mut code = 0;
        for pid in self.pids {
            match client.call(&KillProcess { pid, signal: Some(self.signal) }) {
                Ok(result) if context.json => output::json(&result)?,
                Ok(_) => {}
                Err(error) => code = output::fail(&error.into()),
            }
        }
        Ok(code)
    }
}
