//! The near end of `--host`: runs the user's `ssh` on one end of a socket pair, and gives a client the other.
//!
//! `ssh` stays in this process group, so that it can ask for a password on the terminal. It starts with the signals
//! blocked that a terminal or a supervisor sends to a whole group: those are for the command, and need the link.

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use sandboxd_client::{Client, Error, Result};

use super::bridge::{self, Caller, Greeting, Request};
use super::host::Host;
use crate::output;

/// The command that `ssh` runs. It holds nothing that the user typed, and any login shell reads it the same way. It
/// adds the two directories where a user installs programs, which the `PATH` of an `ssh` command lacks.
const REMOTE_COMMAND: &str = r#"sh -c 'PATH="$PATH:$HOME/.local/bin:$HOME/.cargo/bin" exec sbx bridge'"#;

/// As `scp` does, turns off what a configuration meant for logins may turn on. The last makes a link that has gone
/// silent an error, after three unanswered probes.
const OPTIONS: [&str; 7] = [
    "-T",
    "-x",
    "-a",
    "-oClearAllForwardings=yes",
    "-oPermitLocalCommand=no",
    "-oRemoteCommand=none",
    "-oServerAliveInterval=15",
];

/// These end the wait for a login.
const INTERRUPTS: [Signal; 3] = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
const OTHER_BLOCKED: [Signal; 3] = [Signal::SIGTSTP, Signal::SIGUSR1, Signal::SIGUSR2];

/// The greeting, which holds an environment, and all that login scripts print before it.
const MAX_GREETING_BYTES: usize = 4 << 20;
/// `ssh` gets two seconds to exit, and as long again for its standard error to be drained.
const PAUSES: u32 = 400;
const PAUSE: Duration = Duration::from_millis(5);
/// A shell's exit code for a program that it cannot find.
const NOT_FOUND: i32 = 127;
/// The exit code of `ssh` for a failure of its own.
const SSH_FAILED: i32 = 255;

/// Logs in, and connects to that machine's daemon.
pub fn open(host: &Host, socket: Option<&Path>) -> Result<(Client, Caller)> {
    let blocked: SigSet = INTERRUPTS.into_iter().chain(OTHER_BLOCKED).collect();
    let opened = with_blocked(blocked, || log_in(host, socket));
    opened.map_err(|cause| Error::NoDaemon(format!("{}: {cause}", host.name)))
}

fn log_in(host: &Host, socket: Option<&Path>) -> io::Result<(Client, Caller)> {
    let (mut near, far) = UnixStream::pair()?;
    let request = Request { version: bridge::VERSION, socket: socket.map(Path::to_owned) };
    near.write_all((serde_json::to_string(&request)? + "\n").as_bytes())?;
    let mut ssh = start(host, far)?;
    let messages = ssh.stderr.take().map(|from| in_background(move || pass_on(from))).transpose()?;
    let greeting = read_greeting(&near);
    if let Ok(Some(Greeting::Connected(caller))) = greeting {
        in_background(move || drop(ssh.wait()))?;
        return Ok((Client::over(near), caller));
    }
    drop(near);
    if greeting.is_err() {
        end(&mut ssh)?;
    }
    let status = ssh.wait()?;
    let failure = match (greeting?, status.code()) {
        (Some(Greeting::Failed(reason)), _) => reason,
        (_, Some(NOT_FOUND)) => {
            "sbx is not installed there; put sbx and sandboxd in /usr/local/bin or ~/.local/bin on that machine".into()
        }
        (_, Some(SSH_FAILED)) => "ssh could not connect or log in; make sure that plain `ssh` to it works".into(),
        _ => format!("sbx did not answer there ({status}); install the same release on both machines"),
    };
    // What `ssh` said comes first. A connection that it left for sharing may hold the pipe, so the wait is short.
    messages.into_iter().for_each(|messages| finish_briefly(&messages));
    Err(io::Error::other(failure))
}

fn start(host: &Host, far: UnixStream) -> io::Result<Child> {
    // `ssh` makes anything but a terminal non-blocking, which others who write to it do not expect.
    let stderr = if io::stderr().is_terminal() { Stdio::inherit() } else { Stdio::piped() };
    let far = OwnedFd::from(far);
    let mut command = Command::new("ssh");
    command.args(OPTIONS).args(host.arguments()).arg(REMOTE_COMMAND);
    command.stdin(far.try_clone()?).stdout(far).stderr(stderr).spawn().map_err(|cause| {
        io::Error::other(sandboxd_protocol::Error::io("run ssh", cause).advise("install the OpenSSH client").message)
    })
}

/// Unlike SIGKILL, SIGALRM lets `ssh` turn echo back on if it is asking for a password. It is repeated, since one that
/// comes between the prompt and the read is only noted.
fn end(ssh: &mut Child) -> io::Result<()> {
    for _ in 0..PAUSES {
        rustix::process::kill_process(rustix::process::Pid::from_child(ssh), rustix::process::Signal::ALARM)?;
        std::thread::sleep(PAUSE);
        if ssh.try_wait()?.is_some() {
            return Ok(());
        }
    }
    ssh.kill()
}

/// Takes no byte past the greeting's line. `None` if the link ends first.
fn read_greeting(mut link: &UnixStream) -> io::Result<Option<Greeting>> {
    // The signalfd is only polled, never read: the signal stays pending, and is delivered once `ssh` has gone and the
    // mask is restored.
    let interrupts = SignalFd::with_flags(&INTERRUPTS.into_iter().collect(), SfdFlags::SFD_CLOEXEC)?;
    let (mut line, mut total, mut chunk) = (Vec::new(), 0, [0; 4096]);
    while total < MAX_GREETING_BYTES {
        let mut watched = [PollFd::new(&interrupts, PollFlags::IN), PollFd::new(link, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            return Err(io::Error::other("the login was interrupted"));
        }
        let waiting = match rustix::net::recv(link, &mut chunk, RecvFlags::PEEK) {
            Ok((0, _)) | Err(Errno::CONNRESET) => return Ok(None),
            peeked => peeked?.0,
        };
        let count = chunk[..waiting].iter().position(|byte| *byte == b'\n').map_or(waiting, |end| end + 1);
        link.read_exact(&mut chunk[..count])?;
        line.extend_from_slice(&chunk[..count]);
        total += count;
        if line.ends_with(b"\n")
            && let Some((_, greeting)) =
                String::from_utf8_lossy(&std::mem::take(&mut line)).split_once(bridge::GREETING_PREFIX)
        {
            let advice = "its greeting is not understood; install the same release of sbx on both machines";
            return serde_json::from_str(greeting).map(Some).map_err(|_| io::Error::other(advice));
        }
    }
    Err(io::Error::other("it printed megabytes and no greeting; quieten the login scripts there"))
}

fn pass_on(mut messages: impl Read) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = messages.read(&mut buffer) {
        // With nowhere to put them, they are still read, so that `ssh` goes on.
        let _ = output::write_all(io::stderr().as_fd(), &buffer[..count]);
    }
}

fn finish_briefly(thread: &JoinHandle<()>) {
    for _ in (0..PAUSES).take_while(|_| !thread.is_finished()) {
        std::thread::sleep(PAUSE);
    }
}

/// A thread that no signal is delivered to, since other threads wait for them.
fn in_background(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    with_blocked(SigSet::all(), || std::thread::Builder::new().spawn(work))
}

fn with_blocked<T>(signals: SigSet, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let before = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let result = work();
    before.thread_set_mask()?;
    result
}
