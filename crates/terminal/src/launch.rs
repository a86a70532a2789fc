//! Decides what to start for `open_shell`, and keeps the files through which a shell is given its hooks and commands.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{AtFlags, Mode, OFlags};
use sandbox_core::plan::SHARED_DIR;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::terminals::OpenShell;
use sandboxd_protocol::{Error, Result, text};
use uuid::Uuid;

use crate::size::Size;

const PAGER_VARIABLES: [&str; 4] = ["PAGER", "GIT_PAGER", "MANPAGER", "SYSTEMD_PAGER"];

const SCRIPT_MODE: Mode = Mode::RUSR.union(Mode::RGRP).union(Mode::ROTH);

/// Names the next command's file. No name is used twice, so a line that a shell reads late cannot run another command.
static NEXT_SCRIPT: AtomicU64 = AtomicU64::new(0);

/// What to start on the slave side of a PTY, as the leader of a new session.
#[derive(Debug)]
pub struct Launch {
    pub program: String,
    pub args: Vec<String>,
    /// To add to the sandbox's variables. The caller's own are among them.
    pub env: BTreeMap<String, String>,
    pub size: Size,
    /// For an interactive bash or sh. Install it before the program starts.
    pub integration: Option<Integration>,
}

/// Plans a terminal. `default_shell` is the sandbox's bash, else its sh. `key` must be random: it keeps output from forging marks.
pub fn plan(params: &OpenShell, default_shell: &str, key: Uuid) -> Result<Launch> {
    let size = Size::new(params.rows.unwrap_or(24), params.cols.unwrap_or(80))?;
    let program = params.shell.as_deref().unwrap_or(default_shell);
    if program.is_empty() {
        return Err(Error::invalid("shell is empty; name a program, or leave it out for bash"));
    }
    let mut env = BTreeMap::from([("TERM".to_owned(), "xterm-256color".to_owned())]);
    if !params.pagers {
        env.extend(PAGER_VARIABLES.map(|name| (name.to_owned(), "cat".to_owned())));
    }
    env.extend(params.env.clone());
    let mut args = params.args.clone();
    let key = format!("{:015x}", key.as_u64_pair().1 >> 4 ^ key.as_u64_pair().0 >> 4);
    let path = format!("{SHARED_DIR}/{}", startup_name(&key));
    let only = |allowed: &[&str]| params.args.iter().all(|arg| allowed.contains(&arg.as_str()));
    let has = |flag: &str| params.args.iter().any(|arg| arg == flag);
    let preamble = match program.rsplit('/').next() {
        _ if params.no_hooks => None,
        Some("bash") if only(&["-i", "-l", "--login", "--norc", "--noprofile", "--noediting"]) => {
            // A login shell would ignore `--rcfile`, so our file reads what bash would have.
            args = vec!["--rcfile".to_owned(), path];
            args.extend(has("--noediting").then(|| "--noediting".to_owned()));
            args.push("-i".to_owned());
            Some(match has("-l") || has("--login") {
                true if !has("--noprofile") => LOGIN_FILES.to_owned(),
                false if !has("--norc") => "[ ! -r ~/.bashrc ] || . ~/.bashrc".to_owned(),
                _ => String::new(),
            })
        }
        Some("sh" | "dash" | "ash") if only(&["-i", "-l"]) => Some(match env.insert("ENV".to_owned(), path) {
            Some(own) => format!("ENV={}\n[ ! -r \"$ENV\" ] || . \"$ENV\"", text::quote(&own)),
            None => "unset ENV".to_owned(),
        }),
        _ => None,
    };
    let preamble = preamble.map(|preamble| match params.env.get("PS1") {
        // The system's own start-up file may have replaced it.
        Some(prompt) => format!("{preamble}\nPS1={}", text::quote(prompt)),
        None => preamble,
    });
    let integration = preamble.map(|preamble| Integration { preamble, key });
    Ok(Launch { program: program.to_owned(), args, env, size, integration })
}

const LOGIN_FILES: &str = r#"[ ! -r /etc/profile ] || . /etc/profile
for __sbx_file in ~/.bash_profile ~/.bash_login ~/.profile; do
    if [ -r "$__sbx_file" ]; then . "$__sbx_file"; break; fi
done
unset __sbx_file"#;

fn startup_name(key: &str) -> String {
    format!("{key}.sh")
}

/// A shell's start-up file, not yet written.
#[derive(Debug)]
pub struct Integration {
    preamble: String,
    key: String,
}

impl Integration {
    /// Writes the file in `directory`, which the sandbox sees read-only at [`SHARED_DIR`].
    pub fn install(self, directory: Arc<OwnedFd>) -> Result<StartupFile> {
        let text = format!("{}\n{}", self.preamble, include_str!("hooks.sh").replace("@KEY@", &self.key));
        let (_file, written) = Script::create(directory, startup_name(&self.key), &text)?;
        // The shell may be another user, whatever the worker's umask is. A helper's is 0.
        rustix::fs::fchmod(written, SCRIPT_MODE).step("make the shell's file readable")?;
        Ok(StartupFile { _file, key: self.key })
    }
}

/// An installed start-up file, which is removed when this is dropped.
#[derive(Debug)]
pub struct StartupFile {
    _file: Script,
    key: String,
}

impl StartupFile {
    /// What the shell's marks will carry.
    pub fn key(&self) -> &str {
        &self.key
    }
}

/// The helper's side of a start-up file.
#[derive(Debug)]
pub(crate) struct Hooks {
    key: String,
    directory: Arc<OwnedFd>,
}

impl Hooks {
    pub(crate) fn new(key: String, directory: Arc<OwnedFd>) -> Self {
        Self { key, directory }
    }

    pub(crate) fn key(&self) -> &str {
        &self.key
    }

    /// Stores a command, and returns the line that makes the shell run it.
    ///
    /// Typing the command itself would expose it to completion, history expansion and the limit on a line's length.
    pub(crate) fn store(&self, id: &str, command: &str) -> Result<(Script, String)> {
        let shown = text::escape(&*text::shorten(command.trim_end(), 200));
        let (shown, command) = (text::quote(&shown), text::quote(&format!(" {command}")).into_owned());
        let text = format!(
            "{{ __sbx_begin {id} {shown} && :; }} 2>/dev/null\neval {command}\n{{ __sbx_end {id}; }} 2>/dev/null\n"
        );
        // The name is short because a line editor spends several system calls on each character that is typed.
        let script = loop {
            let name = format!("{:x}", NEXT_SCRIPT.fetch_add(1, Ordering::Relaxed));
            match Script::create(self.directory.clone(), name, &text) {
                // An earlier helper of this sandbox was killed, and left it.
                Err(error) if error.is_errno("EEXIST") => {}
                other => break other?.0,
            }
        };
        let line = format!(" . {SHARED_DIR}/{}\n", script.name);
        Ok((script, line))
    }
}

/// A file for a shell to read, which is removed when this is dropped.
#[derive(Debug)]
pub(crate) struct Script {
    directory: Arc<OwnedFd>,
    name: String,
}

impl Script {
    fn create(directory: Arc<OwnedFd>, name: String, text: &str) -> Result<(Self, File)> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&directory, &name, flags, SCRIPT_MODE).step("create a file for the shell")?;
        let (script, mut file) = (Self { directory, name }, File::from(file));
        file.write_all(text.as_bytes()).step("write a file for the shell")?;
        Ok((script, file))
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
    }
}
