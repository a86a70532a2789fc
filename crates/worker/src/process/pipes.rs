//! A command on pipes: starting it, feeding its input and collecting its output.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::fs::Mode;
use sandboxd_approval::Action;
use sandboxd_init::messages::Streams as Wiring;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::processes::Stream;
use sandboxd_protocol::{Error, Result, text};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use super::finish::{Run, Traffic};
use super::start::{self, Spawned, Started};
use super::transcript::Transcript;
use super::{Command, Streams, hints};
use crate::client::Client;
use crate::sandbox::Job;

const USUAL_PIPE_BYTES: usize = 64 << 10;

pub struct Pipes {
    stdin: tokio::sync::Mutex<Option<pipe::Sender>>,
    input_bytes: AtomicU64,
    stdout: Arc<Transcript>,
    stderr: Arc<Transcript>,
    job: Job,
}

/// The worker's ends of a command's pipes.
struct Ends {
    stdin: Option<pipe::Sender>,
    stdout: pipe::Receiver,
    stderr: Option<pipe::Receiver>,
}

pub async fn run(client: &Client, mut command: Command) -> Result<Started> {
    let cleared = start::clear(client, &mut command, |command| match &command.args {
        Some(args) => Action::Program { program: &command.text, args },
        None => Action::Line(&command.text),
    });
    let cleared = cleared.await?;
    let spawn = async {
        let (ends, streams) = Ends::open(&command).step("make the command's pipes")?;
        Ok((ends, cleared.spawn(&command, Wiring::Given, streams).await?))
    };
    let (ends, Spawned { job, failure, .. }) = spawn.await.map_err(|error| cleared.failed(error))?;
    let [stdout, stderr] = [(); 2].map(|()| Arc::new(Transcript::new(command.output_bytes)));
    let pipes = Pipes { stdin: ends.stdin.into(), input_bytes: 0.into(), stdout, stderr, job: job.handle() };
    let (started, run) = cleared.register(&command, job, Streams::Pipes(pipes));
    let is_over = failure.is_some() && command.tap.is_none();
    tokio::spawn(see_through(run, command, ends.stdout, ends.stderr, failure));
    if is_over {
        // A caller that does not wait must not be told that it is running.
        started.process.wait().await;
    }
    Ok(started)
}

async fn see_through(
    run: Run,
    command: Command,
    stdout: pipe::Receiver,
    stderr: Option<pipe::Receiver>,
    failure: Option<Error>,
) {
    let Command { stdin, open_stdin, tap, .. } = { command };
    let process = run.process.clone();
    let Streams::Pipes(pipes) = &process.streams else { return };
    let errors = if stderr.is_some() { Stream::Stderr } else { Stream::Stdout };
    if let Some(failure) = &failure {
        let message = format!("sbx: {}\n", text::escape(&failure.message)).into_bytes();
        pipes.output(errors).record(errors, message, tap.as_ref()).await;
    }
    let collect = async |stream, pipe: Option<pipe::Receiver>| {
        let (worker, pid) = (run.cleared.worker.clone(), process.pid);
        pipes.output(stream).collect(pipe?, stream, tap.as_ref(), &pipes.job, move || worker.registry.grew(pid)).await;
        Some(())
    };
    let feed = async move {
        // A command need not read its input.
        let _ = pipes.write(&stdin, None).await;
        drop(stdin);
        if open_stdin {
            pipes.job.wait().await;
        }
        pipes.close_input().await;
    };
    let (outcome, ..) =
        tokio::join!(run.wait(failure), collect(Stream::Stdout, Some(stdout)), collect(Stream::Stderr, stderr), feed);
    let traffic = Traffic {
        input_bytes: Some(pipes.input_bytes.load(Ordering::Relaxed)),
        output_bytes: pipes.stdout.total(),
        error_bytes: Some(pipes.stderr.total()),
        complaints: if outcome.exit_code == Some(0) {
            Vec::new()
        } else {
            pipes.output(errors).last(hints::EXAMINED_BYTES)
        },
    };
    run.report(outcome, traffic).await;
    pipes.stdout.finish();
    pipes.stderr.finish();
}

impl Pipes {
    pub fn output(&self, stream: Stream) -> &Arc<Transcript> {
        match stream {
            Stream::Stdout => &self.stdout,
            Stream::Stderr => &self.stderr,
        }
    }

    pub fn bytes_held(&self) -> usize {
        self.stdout.bytes_held() + self.stderr.bytes_held()
    }

    /// Returns how much was written before `patience` ran out.
    pub async fn write(&self, bytes: &[u8], patience: Option<Duration>) -> Result<usize> {
        let mut rest = bytes;
        let write = async {
            let mut stdin = self.stdin.lock().await;
            let closed =
                || Error::conflict("its input is closed; start a background command with `open_stdin` to write to it");
            let pipe = stdin.as_mut().ok_or_else(closed)?;
            if bytes.len() >= USUAL_PIPE_BYTES {
                super::transcript::enlarge(&*pipe);
            }
            tokio::select! {
                biased;
                written = pipe.write_all_buf(&mut rest) => written.step("write to the command"),
                _ = self.job.wait() => Err(closed()),
            }
        };
        let result = tokio::time::timeout(patience.unwrap_or(Duration::MAX), write).await;
        let written = bytes.len() - rest.len();
        self.input_bytes.fetch_add(written as u64, Ordering::Relaxed);
        match result {
            Ok(Err(error)) if written == 0 => Err(error),
            _ => Ok(written),
        }
    }

    pub async fn close_input(&self) {
        self.stdin.lock().await.take();
    }
}

impl Ends {
    /// Also returns the command's ends.
    fn open(command: &Command) -> io::Result<(Self, Vec<OwnedFd>)> {
        let open = || {
            let (reader, writer) = io::pipe()?;
            // A command of another uid must be able to open /dev/stdout. Nobody else has a path to the pipe.
            rustix::fs::fchmod(&reader, Mode::from(0o666))?;
            io::Result::Ok((OwnedFd::from(reader), OwnedFd::from(writer)))
        };
        let receiver = |fd: OwnedFd| {
            rustix::io::ioctl_fionbio(&fd, true)?;
            pipe::Receiver::from_owned_fd_unchecked(fd)
        };
        let ((input, stdin), (stdout, output)) = (open()?, open()?);
        let (stderr, errors) = if command.merge_stderr {
            (None, output.try_clone()?)
        } else {
            open().map(|ends| (Some(ends.0), ends.1))?
        };
        let has_input = command.open_stdin || !command.stdin.is_empty();
        let stdin = has_input.then(|| pipe::Sender::from_owned_fd(stdin)).transpose()?;
        Ok((
            Self { stdin, stdout: receiver(stdout)?, stderr: stderr.map(receiver).transpose()? },
            vec![input, output, errors],
        ))
    }
}
