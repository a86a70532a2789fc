//! Checks a `run_command` request, and turns it into what a reaper can start. Nothing here can block.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandboxd_init::messages::{Grouping, Role, Spawn, Streams};
use sandboxd_policy::system::is_root;
use sandboxd_policy::{SecretValues, check_variable};
use sandboxd_protocol::processes::{Resource, ResourceLimit, Resources, RunCommand};
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::stream::Down;
use sandboxd_protocol::{Error, Result, text};
use tokio::sync::mpsc;

use super::{long_line, resources};
use crate::instance::Instance;
use crate::limits;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// What runs a command line: the first that exists.
const SHELLS: [&str; 4] = ["/bin/bash", "bash", "/bin/sh", "sh"];

#[derive(Default)]
pub struct Command {
    /// A program if there are `args`, else a line for a shell.
    pub text: String,
    pub args: Option<Vec<Vec<u8>>>,
    /// What the program holds, if that is a script of the daemon's making. The gate gets this in its place.
    pub script: Option<String>,
    pub cwd: Option<String>,
    /// The client's directory on the host, until `cwd` has been joined to it.
    pub caller_dir: Option<String>,
    pub as_user: Option<String>,
    pub env: BTreeMap<String, String>,
    pub agent: Option<String>,
    pub stdin: Vec<u8>,
    /// Whether input stays open after `stdin`.
    pub open_stdin: bool,
    pub merge_stderr: bool,
    pub time_limit: Option<Duration>,
    pub output_bytes: usize,
    /// Gets all output, and slows the command if it is slow.
    pub tap: Option<mpsc::Sender<Down>>,
    pub approval_id: Option<String>,
    pub sandbox_id: Option<String>,
    /// For a fresh sandbox.
    pub spec: Option<Spec>,
    /// About a parameter that does not do what its caller may think.
    pub warning: Option<&'static str>,
    pub resources: Resources,
    pub inherited: Inherited,
}

/// What a command gets from the connection that starts it and stays attached.
#[derive(Default)]
pub struct Inherited {
    pub grouping: Grouping,
    /// Its ends of further pipes, by the numbers that it knows them by.
    pub descriptors: BTreeMap<u16, OwnedFd>,
}

impl Command {
    pub fn waited_for(request: RunCommand) -> Result<Self> {
        refuse(request.kill_after_secs.is_some(), "`kill_after_secs` is for `wait: false`; use `timeout_secs`")?;
        refuse(request.open_stdin == Some(true), "`open_stdin` is for `wait: false`; use `stdin`")?;
        let timeout = timeout(&request)?.unwrap_or(DEFAULT_TIMEOUT);
        Self::parse(request, Some(timeout))
    }

    /// A timeout is how long to wait, and nobody waits for this one.
    pub fn in_background(request: RunCommand) -> Result<Self> {
        let limit = request.kill_after_secs.map(|limit| limit.0);
        let warning = (request.timeout_secs.is_some() || request.timeout_ms.is_some())
            .then_some("with `wait: false` the timeout does nothing; `kill_after_secs` limits a background command");
        Ok(Self { warning, ..Self::parse(request, limit)? })
    }

    pub fn attached(request: RunCommand, tap: mpsc::Sender<Down>, inherited: Inherited) -> Result<Self> {
        let misplaced = request.wait.is_some() || request.kill_after_secs.is_some() || request.stdin.is_some();
        refuse(
            misplaced,
            "an attached command takes no `wait`, `kill_after_secs` or `stdin`; send its input as frames",
        )?;
        let (timeout, open_stdin) = (timeout(&request)?, request.open_stdin.unwrap_or(true));
        Ok(Self { open_stdin, tap: Some(tap), inherited, ..Self::parse(request, timeout)? })
    }

    /// Puts placeholders in place of secrets that its caller's shell has expanded. Returns a warning if there were any.
    pub(super) fn mask(&mut self, secrets: &SecretValues) -> Option<String> {
        // Only for the gate and its log: the file is written already.
        self.script.iter_mut().for_each(|script| _ = secrets.mask_text(script));
        let in_args = Vec::from_iter(self.args.iter_mut().flatten().filter_map(|arg| secrets.mask(arg)));
        let texts = self.env.values_mut().chain([&mut self.text]).filter_map(|text| secrets.mask_text(text));
        let name = *Vec::from_iter(texts.chain(in_args)).first()?;
        Some(format!(
            "the command held the value of the secret {name}, and got its placeholder instead; \
            in single quotes, it is the sandbox that expands ${name}"
        ))
    }

    fn parse(request: RunCommand, time_limit: Option<Duration>) -> Result<Self> {
        sandboxd_protocol::processes::refuse_other_host(request.run_on_host, request.target_host.as_deref())?;
        refuse(request.command.trim().is_empty(), "`command` is empty")?;
        let output_bytes = request.max_output_bytes.unwrap_or(limits::DEFAULT_OUTPUT_BYTES);
        if output_bytes > limits::OUTPUT_BYTES {
            return Err(Error::limit(format!(
                "`max_output_bytes` is at most {}; write more to a file",
                limits::OUTPUT_BYTES
            )));
        }
        let decode = |arg| request.args_encoding.unwrap_or_default().decode("an argument", arg);
        let command = Self {
            text: request.command,
            args: request.args.map(|args| args.into_iter().map(decode).collect()).transpose()?,
            script: None,
            cwd: request.cwd,
            caller_dir: request.caller_dir,
            as_user: request.as_user,
            env: request.env.unwrap_or_default(),
            agent: request.agent,
            stdin: request.encoding.unwrap_or_default().decode("`stdin`", request.stdin.unwrap_or_default())?,
            open_stdin: request.open_stdin.unwrap_or(false),
            merge_stderr: request.merge_stderr.unwrap_or(false),
            time_limit,
            output_bytes,
            tap: None,
            approval_id: request.approval_id,
            sandbox_id: request.sandbox_id,
            spec: request.sandbox,
            warning: None,
            resources: request.resources.unwrap_or_default(),
            inherited: Inherited::default(),
        };
        command.check().map(|()| command)
    }

    /// Refuses what could never be started, before a sandbox is made for it.
    pub fn check(&self) -> Result<()> {
        refuse(
            self.time_limit == Some(Duration::ZERO),
            "a time limit of 0 would kill the command at once; give a longer one",
        )?;
        let words = || {
            self.args
                .iter()
                .flatten()
                .map(Vec::as_slice)
                .chain(self.cwd.iter().chain(&self.caller_dir).chain([&self.text]).map(String::as_bytes))
        };
        refuse(words().any(|word| word.contains(&0)), "a command, argument or directory cannot hold a NUL character")?;
        resources::check(&self.resources)?;
        self.env.iter().try_for_each(|(name, value)| check_variable(name, value))?;
        let variables = self.env.iter().map(|(name, value)| name.len() + value.len());
        // Each word after the first costs a pointer too.
        let bytes = words().map(<[u8]>::len).chain(variables).reduce(|sum, bytes| sum + size_of::<usize>() + bytes);
        if bytes > Some(limits::COMMAND_BYTES) {
            return Err(Error::limit(format!(
                "a command is at most {} bytes; pass large data as `stdin`",
                limits::COMMAND_BYTES
            )));
        }
        refuse(self.as_user.as_ref().is_some_and(|user| user.len() > limits::NAME_BYTES), "`as_user` is too long")?;
        refuse(
            self.agent.as_ref().is_some_and(|label| label.len() > limits::NAME_BYTES),
            "the `agent` label is too long",
        )
    }

    /// Where it starts, as a path in the sandbox.
    pub fn directory(&self, instance: &Instance) -> PathBuf {
        let cwd = Path::new(self.cwd.as_deref().unwrap_or(""));
        let path =
            cwd.strip_prefix("~").map_or_else(|_| instance.start_dir.join(cwd), |rest| instance.view().home.join(rest));
        path.components().collect()
    }

    /// A long command line adds one to the descriptors that it inherits.
    pub fn spawn(&mut self, instance: &Instance, streams: Streams, role: Role) -> Result<Spawn> {
        let word =
            |bytes: &[u8]| CString::new(bytes).map_err(|_| Error::invalid("a command cannot hold a NUL character"));
        let words = |words: &[&str]| words.iter().map(|text| word(text.as_bytes())).collect::<Result<Vec<_>>>();
        let (programs, args) = match &self.args {
            Some(args) => (words(&[&self.text])?, args.iter().map(|arg| word(arg)).collect::<Result<_>>()?),
            None => {
                (words(&SHELLS)?, words(&["-c", "--", &long_line::fit(&self.text, &mut self.inherited.descriptors)?])?)
            }
        };
        let cwd = self.directory(instance);
        let pwd = cwd.to_string_lossy();
        let mut env: BTreeMap<&str, &str> = BTreeMap::from([("PWD", &*pwd)]);
        env.extend(instance.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let user = instance.user(self.as_user.as_deref())?;
        if user != instance.user(None)? && !user.as_deref().is_some_and(is_root) {
            env.retain(|name, _| !["HOME", "USER", "LOGNAME"].contains(name));
        }
        // Only the reaper knows the home of a system's user.
        let from_home = self.cwd.as_deref().filter(|cwd| Path::new(cwd).starts_with("~") && !env.contains_key("HOME"));
        from_home.iter().for_each(|_| _ = env.remove("PWD"));
        env.extend(self.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let mut resources = resources::for_reaper(&self.resources);
        if instance.is_over_disk_limit() {
            resources.limits.push(ResourceLimit { resource: Resource::Fsize, soft: Some(0), hard: Some(0) });
        }
        if role == Role::ReadOnlyReaper {
            env.insert("TMPDIR", sandboxd_init::read_only::SCRATCH_DIR);
        }
        let env = env.iter().map(|(name, value)| word(format!("{name}={value}").as_bytes())).collect::<Result<_>>()?;
        Ok(Spawn {
            programs,
            args,
            env,
            cwd: word(from_home.map_or(cwd.as_os_str().as_bytes(), str::as_bytes))?,
            user,
            streams,
            descriptors: self.inherited.descriptors.keys().copied().collect(),
            resources,
            grouping: self.inherited.grouping,
        })
    }

    /// The command and its arguments as the registry remembers them.
    pub fn shown(&self) -> (String, Vec<String>) {
        let mut room = limits::SHOWN_COMMAND_BYTES;
        let mut show = |word: &str| {
            let shown = (room > 0).then(|| text::shorten(word, room).into_owned())?;
            room = room.saturating_sub(shown.len() + size_of::<String>());
            Some(shown)
        };
        let command = show(&self.text).unwrap_or_default();
        (command, self.args.iter().flatten().map_while(|arg| show(&String::from_utf8_lossy(arg))).collect())
    }
}

fn timeout(request: &RunCommand) -> Result<Option<Duration>> {
    refuse(
        request.timeout_secs.is_some() && request.timeout_ms.is_some(),
        "give `timeout_secs` or `timeout_ms`, not both",
    )?;
    Ok(request.timeout_secs.map(|timeout| timeout.0).or(request.timeout_ms.map(|timeout| timeout.0)))
}

fn refuse(is_wrong: bool, message: &str) -> Result<()> {
    if is_wrong { Err(Error::invalid(message)) } else { Ok(()) }
}
