//! Starts a command, enters it in the registry, and sees it through to its outcome.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::fs::Mode;
use sandbox_core::init::messages::{Exit, Failed, Role, Step, Streams};
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::processes::{Outcome, Status, Stream};
use sandboxd_protocol::sandboxes::Enforced;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::stream::Down;
use sandboxd_protocol::{Error, Result, text};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::transcript::Transcript;
use super::{Command, Process, denials};
use crate::bounds;
use crate::worker::Worker;
use crate::worker::client::{Client, Target};
use crate::worker::sandbox::{Counts, Instance, Job};

pub struct Started {
    pub process: Arc<Process>,
    /// Of a sandbox that was made for it.
    pub enforced: Option<Enforced>,
}

/// Starts `command` in the named sandbox, a fresh one, or the connection's default.
pub async fn start(client: &Client, command: Command, name: Option<&str>, spec: Option<Spec>) -> Result<Started> {
    let worker = &client.worker;
    let pid = worker.registry.next_pid()?;
    let target = client.target(name, spec).await?;
    let instance = target.sandbox.instance()?;
    let is_fresh = target.lease.is_some();
    let warnings = if is_fresh { instance.warnings.clone() } else { instance.check_guards() };
    let counts = if is_fresh { Counts::default() } else { instance.counts() };
    let (cwd, (started_at, started)) = (command.directory(&instance), (SystemTime::now(), Instant::now()));

    let (pipes, streams) = Pipes::open(&command).step("make the command's pipes")?;
    let start = Job::start(&instance, Role::Keeper, command.spawn(&instance, Streams::Given)?, streams);
    let late = |_| Error::busy("the command did not start in time; a granted filesystem may be hung");
    let (job, start) =
        tokio::time::timeout(bounds::START_DEADLINE, start).await.map_err(late)?.step("start the command")?;
    let failure = start.err().map(|failed| explain_failure(failed, &command, &instance)).transpose()?;

    let (shown, args) = command.shown();
    let Command { stdin: input, open_stdin, output_bytes, tap, time_limit, agent, merge_stderr, .. } = command;
    let process = Arc::new(Process {
        pid,
        sandbox_id: target.sandbox.id.clone(),
        command: shown,
        args,
        agent,
        started_at,
        job,
        started,
        stdin: tokio::sync::Mutex::new(pipes.stdin),
        stdout: Arc::new(Transcript::new(output_bytes)),
        stderr: Arc::new(Transcript::new(output_bytes)),
        warnings: Mutex::new(warnings),
        outcome: watch::Sender::new(None),
    });
    worker.registry.insert(process.clone());
    worker.publish(|| Event::ProcessStarted {
        sandbox_id: process.sandbox_id.clone(),
        pid,
        command: process.command.clone(),
        args: process.args.clone(),
        agent: process.agent.clone(),
    });

    let enforced = is_fresh.then(|| instance.enforced.clone());
    let errors = if merge_stderr { Stream::Stdout } else { Stream::Stderr };
    let outputs = [(Stream::Stdout, Some(pipes.stdout)), (Stream::Stderr, pipes.stderr)];
    let run = Run { worker: worker.clone(), process: process.clone(), instance, cwd, counts, errors, tap };
    tokio::spawn(run.see_through(target, outputs, (input, open_stdin), time_limit, failure));
    Ok(Started { process, enforced })
}

/// The worker's ends of a command's streams.
struct Pipes {
    stdin: Option<pipe::Sender>,
    stdout: pipe::Receiver,
    stderr: Option<pipe::Receiver>,
}

impl Pipes {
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
        let stdin = (command.open_stdin || !command.stdin.is_empty())
            .then(|| pipe::Sender::from_owned_fd(stdin))
            .transpose()?;
        Ok((
            Self { stdin, stdout: receiver(stdout)?, stderr: stderr.map(receiver).transpose()? },
            vec![input, output, errors],
        ))
    }
}

/// A program that cannot run is a result, which this returns the cause of. Any other failure is an error.
fn explain_failure(failed: Failed, command: &Command, instance: &Instance) -> Result<Error> {
    let cause = io::Error::from_raw_os_error(failed.errno);
    match failed.step {
        _ if failed.errno == libc::EAGAIN => {
            Err(Error::limit(format!("no command can start: {}", denials::pids(instance).hint)))
        }
        Step::Prepare => Err(Error::io("start the command", cause)),
        Step::EnterDirectory => {
            let cwd = command.directory(instance);
            let error = Error::io(format!("enter the directory {}", cwd.display()), cause);
            Err(denials::unseen(instance, &cwd).into_iter().fold(error, |error, denial| error.advise(denial.hint)))
        }
        Step::Execute if command.args.is_none() => Ok(Error::io("bash", cause)),
        Step::Execute if failed.errno == libc::ENOENT && !command.text.contains('/') => {
            Ok(Error { message: format!("{}: command not found", command.text), ..Error::io("", cause) })
        }
        Step::Execute => Ok(Error::io(&command.text, cause)),
    }
}

/// What is needed to see one command through.
struct Run {
    worker: Arc<Worker>,
    process: Arc<Process>,
    instance: Arc<Instance>,
    cwd: PathBuf,
    /// From before it started.
    counts: Counts,
    /// Where its error messages go.
    errors: Stream,
    tap: Option<mpsc::Sender<Down>>,
}

impl Run {
    async fn see_through(
        self,
        target: Target,
        outputs: [(Stream, Option<pipe::Receiver>); 2],
        input: (Vec<u8>, bool),
        time_limit: Option<Duration>,
        failure: Option<Error>,
    ) {
        let Self { process, instance, .. } = &self;
        let in_use = target.sandbox.use_now();
        if let Some(failure) = &failure {
            let message = format!("sbx: {}\n", text::escape(&failure.message)).into_bytes();
            process.transcript(self.errors).record(self.errors, message, self.tap.as_ref()).await;
        }
        let collect = async |(stream, pipe): (Stream, Option<pipe::Receiver>)| {
            let transcript = if stream == Stream::Stdout { &process.stdout } else { &process.stderr };
            transcript.collect(pipe?, stream, self.tap.as_ref(), &process.job).await;
            Some(())
        };
        let end = async {
            let timed_out =
                tokio::time::timeout(time_limit.unwrap_or(Duration::MAX), process.job.wait()).await.is_err();
            process.job.kill();
            let exit = process.job.wait().await;
            let (duration, counts) = (process.started.elapsed(), instance.counts());
            if target.lease.is_some() && !exit.left_nothing {
                instance.init.launch.end().await;
            }
            (exit, timed_out && exit.status == libc::SIGKILL, duration, counts)
        };
        let [stdout, stderr] = outputs;
        let ((exit, timed_out, duration, counts), ..) =
            tokio::join!(end, collect(stdout), collect(stderr), self.feed(input));

        let mut outcome = Outcome { timed_out, duration_ms: duration.as_millis() as u64, ..ending(exit, failure) };
        outcome.denials = denials::observed(instance, self.counts, counts);
        if outcome.exit_code != Some(0) {
            let (errors, instance, cwd) =
                (process.transcript(self.errors).last(denials::EXAMINED_BYTES), instance.clone(), self.cwd.clone());
            if !errors.is_empty() {
                let inferred = crate::worker::blocking(move || Ok(denials::inferred(&instance, &cwd, &errors))).await;
                outcome.denials.extend(inferred.unwrap_or_default());
            }
        }
        outcome.warnings = [process.take_warnings(), instance.check_guards()].concat();
        self.report(outcome);
        drop((in_use, target));
    }

    /// Writes the input that came with the request, and closes the pipe when it should be closed.
    async fn feed(&self, (input, stays_open): (Vec<u8>, bool)) {
        let process = &self.process;
        let write = async {
            if let Some(stdin) = process.stdin.lock().await.as_mut() {
                // A command need not read its input.
                let _ = stdin.write_all(&input).await;
            }
            drop(input);
            if stays_open {
                std::future::pending().await
            }
        };
        tokio::select! {
            () = write => {}
            _ = process.job.wait() => {}
        }
        process.close_input().await;
    }

    fn report(&self, outcome: Outcome) {
        let Self { worker, process, .. } = self;
        let (sandbox_id, pid) = (&process.sandbox_id, process.pid);
        for denial in &outcome.denials {
            worker.publish(|| Event::Denial { sandbox_id: sandbox_id.clone(), pid: Some(pid), denial: denial.clone() });
        }
        worker.publish(|| Event::ProcessExited { sandbox_id: sandbox_id.clone(), pid, outcome: outcome.clone() });
        process.outcome.send_replace(Some(outcome));
        process.stdout.finish();
        process.stderr.finish();
        worker.registry.ended(process);
    }
}

fn ending(exit: Exit, failure: Option<Error>) -> Outcome {
    let (status, code, signal) = match &failure {
        Some(failure) => (Status::Exited, if failure.is_errno("ENOENT") { 127 } else { 126 }, None),
        None if libc::WIFEXITED(exit.status) => (Status::Exited, libc::WEXITSTATUS(exit.status), None),
        None => (Status::Signaled, 128 + libc::WTERMSIG(exit.status), Some(libc::WTERMSIG(exit.status))),
    };
    Outcome {
        status,
        exit_code: Some(code),
        signal,
        errno: failure.and_then(|failure| failure.errno),
        ..Outcome::default()
    }
}
