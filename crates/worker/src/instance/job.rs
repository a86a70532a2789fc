//! One command under its reaper: starting it, steering it, and learning how it ended.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use sandboxd_init::messages::{Cut, Event, Exit, Failed, Key, Request, Role, Spawn, Streams, Usage};
use sandboxd_init::probe::{InputNeed, InputWait, Leader};
use sandboxd_protocol::Signal;
use tokio::sync::{Notify, mpsc, oneshot, watch};

use super::init::{Init, Reaper};
use crate::{deadline, limits};

/// A reaper that its command keeps stopping is not waited for.
const QUESTION_DEADLINE: Duration = Duration::from_secs(2);

/// A handle on a command. The command runs on when this is dropped.
#[derive(Clone)]
pub struct Job {
    requests: mpsc::Sender<Question>,
    kill: Arc<Notify>,
    stops: Arc<Notify>,
    end: watch::Receiver<Option<Exit>>,
    init: Weak<Init>,
    key: Key,
}

/// The one owner of a command from its launch until it is in the registry.
///
/// Dropping it kills the command and all that it started, so a call that is given up leaves nothing unlisted.
pub struct UnlistedJob {
    job: Job,
    is_listed: bool,
}

/// A request, and who wants the reaper's answer to it.
type Question = (Request, Option<oneshot::Sender<Event>>);

/// A command runs.
#[derive(Default)]
pub struct Started {
    /// The master and the slave, if it has one.
    pub terminal: Vec<OwnedFd>,
    pub cuts: Vec<Cut>,
}

impl Job {
    /// Starts a command, and returns once it runs or has failed to. Safe to cancel.
    pub async fn start(
        init: &Arc<Init>,
        role: Role,
        spawn: Spawn,
        streams: Vec<OwnedFd>,
    ) -> io::Result<(UnlistedJob, Result<Started, Failed>)> {
        // A read-only reaper that has had a command can open no terminal.
        let needs_new_reaper = role == Role::ReadOnlyReaper && matches!(spawn.streams, Streams::Terminal { .. });
        let idle = if needs_new_reaper { None } else { init.take_idle(role) };
        let (request, fds) = (Request::Spawn(spawn), streams.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        // A command can kill an idle reaper. That shows as a failure to send, and so nothing runs twice.
        let reaper = match idle {
            Some(reaper) if reaper.channel.send(&request, &fds).await.is_ok() => reaper,
            _ => {
                let reaper: Reaper = init.start(role).await?;
                // If init could not fork, it has said so and closed the channel.
                match reaper.channel.send(&request, &fds).await {
                    Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => return Err(cause),
                    _ => reaper,
                }
            }
        };
        drop(streams);
        let ((requests, questions), (ended, end), (started, start)) =
            (mpsc::channel(16), watch::channel(None), oneshot::channel());
        let job = Self {
            requests,
            kill: Arc::default(),
            stops: Arc::default(),
            end,
            init: Arc::downgrade(init),
            key: reaper.key,
        };
        let (init, kill, stops) = (init.clone(), job.kill.clone(), job.stops.clone());
        tokio::spawn(async move {
            let end = match follow(&reaper, started, questions, &kill, &stops).await {
                Some(end) => end,
                None => Exit { status: libc::SIGKILL, usage: init.end(reaper.key).await, left_nothing: true },
            };
            if end.left_nothing && end.status != libc::SIGKILL {
                init.keep_idle(reaper);
            }
            ended.send_replace(Some(end));
        });
        // No await lies between the reaper getting the command and this.
        let job = UnlistedJob { job, is_listed: false };
        // With no word at all, the command was quick enough to kill its reaper, or the sandbox has died.
        Ok((job, start.await.unwrap_or(Ok(Started::default()))))
    }

    /// To the command's process group. `SIGKILL` ends its whole tree.
    pub async fn signal(&self, signal: Signal) {
        if signal == Signal::KILL {
            self.kill();
        } else {
            self.tell(Request::Signal(signal.number())).await;
        }
    }

    /// To the foreground job of the command's terminal.
    pub async fn signal_foreground(&self, signal: Signal) {
        self.tell(Request::SignalForeground(signal.number())).await;
    }

    pub async fn probe_input(&self) -> Option<InputWait> {
        if let Event::Input(wait) = self.ask(Request::ProbeInput).await? { Some(wait) } else { None }
    }

    pub async fn probe_need(&self) -> Option<InputNeed> {
        if let Event::Need(need) = self.ask(Request::ProbeNeed).await? { Some(need) } else { None }
    }

    pub async fn probe_leader(&self) -> Option<Leader> {
        if let Event::Leader(leader) = self.ask(Request::ProbeLeader).await? { leader } else { None }
    }

    /// Whether the command neither catches nor ignores `SIGTSTP`.
    pub async fn stops_by_default(&self) -> bool {
        matches!(self.ask(Request::ProbeStop).await, Some(Event::StopsByDefault(true)))
    }

    /// Waits for a command that was started as a job to stop. For one listener.
    pub async fn stopped(&self) {
        self.stops.notified().await;
    }

    /// Kills the whole tree, or what the command left behind when it ended, and returns when that is gone.
    pub async fn kill_all(&self) {
        self.kill();
        // A reaper that was left with nothing may have another command by now.
        if !self.wait().await.left_nothing
            && let Some(init) = self.init.upgrade()
        {
            init.end(self.key).await;
        }
    }

    /// Kills the whole tree, unless the command has ended.
    pub fn kill(&self) {
        self.kill.notify_one();
    }

    pub async fn wait(&self) -> Exit {
        let killed = Exit { status: libc::SIGKILL, usage: Usage::default(), left_nothing: false };
        self.end.clone().wait_for(Option::is_some).await.ok().and_then(|end| *end).unwrap_or(killed)
    }

    /// What the tree uses now, or what it had used when it ended. `None` if the sandbox does not answer.
    pub async fn usage(&self) -> Option<Usage> {
        if let Some(Event::Usage(usage)) = self.ask(Request::Measure).await {
            return Some(usage);
        }
        // A command can stall its reaper, but not init.
        let from_init = async { self.init.upgrade()?.measure(self.key).await };
        let measured = async {
            tokio::select! {
                biased;
                exit = self.wait() => exit.usage,
                Some(usage) = from_init => usage,
            }
        };
        deadline::within(limits::ANSWER_DEADLINE, measured).await
    }

    async fn tell(&self, request: Request) {
        // It fails only if the command has ended.
        let _ = deadline::within(QUESTION_DEADLINE, self.requests.send((request, None))).await;
    }

    async fn ask(&self, request: Request) -> Option<Event> {
        let (asker, answer) = oneshot::channel();
        let ask = async {
            self.requests.send((request, Some(asker))).await.ok()?;
            answer.await.ok()
        };
        deadline::within(QUESTION_DEADLINE, ask).await?
    }
}

impl UnlistedJob {
    pub fn handle(&self) -> Job {
        self.job.clone()
    }

    /// Hands the command to the registry.
    pub fn into_listed(mut self) -> Job {
        self.is_listed = true;
        self.handle()
    }
}

impl Drop for UnlistedJob {
    fn drop(&mut self) {
        if !self.is_listed {
            let job = self.handle();
            tokio::spawn(async move { job.kill_all().await });
        }
    }
}

/// Follows a command to its end. `None` means that its tree is to be killed.
async fn follow(
    reaper: &Reaper,
    started: oneshot::Sender<Result<Started, Failed>>,
    mut questions: mpsc::Receiver<Question>,
    kill: &Notify,
    stops: &Notify,
) -> Option<Exit> {
    let first = loop {
        tokio::select! {
            event = reaper.channel.receive() => match event.ok()?? {
                (Event::Started(cuts), terminal) => break Ok(Started { terminal, cuts }),
                (Event::Failed(failed), _) => break Err(failed),
                // A late answer about this reaper's last command.
                _ => {}
            },
            () = kill.notified() => return None,
        }
    };
    let has_failed = first.is_err();
    // A caller that has gone has dropped its `UnlistedJob`.
    let _ = started.send(first);
    if has_failed {
        return Some(Exit { status: 0, usage: Usage::default(), left_nothing: true });
    }

    let askers = parking_lot::Mutex::new(VecDeque::new());
    let pass_on = async {
        while let Some((request, asker)) = questions.recv().await {
            askers.lock().extend(asker);
            // A reaper that has died is noticed below.
            let _ = reaper.channel.send(&request, &[]).await;
        }
        std::future::pending().await
    };
    let hear = async {
        loop {
            match reaper.channel.receive().await.ok()?? {
                (Event::Exited(exit), _) => return Some(exit),
                (Event::Stopped, _) => stops.notify_one(),
                (answer, _) => drop(askers.lock().pop_front()?.send(answer)),
            }
        }
    };
    tokio::select! {
        biased;
        end = hear => end,
        () = kill.notified() => None,
        never = pass_on => never,
    }
}
