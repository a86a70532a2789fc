//! Decides what to start for `open_shell`, and writes the start-up file that gives a shell its hooks.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use sandbox_core::plan::SHARED_DIR;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::terminals::OpenShell;
use sandboxd_protocol::{Error, Result, text};
use uuid::Uuid;

use crate::dialect::{Dialect, Interactive};
use crate::messages::Hooks;
use crate::script::{Folder, SCRIPT_MODE, Script};
use crate::size::Size;

const PAGER_VARIABLES: [&str; 4] = ["PAGER", "GIT_PAGER", "MANPAGER", "SYSTEMD_PAGER"];

/// zsh takes no other name, and the other shells take any.
const STARTUP_FILE: &str = ".zshenv";

/// What to start on the slave side of a PTY, as the leader of a new session.
#[derive(Debug)]
pub struct Launch {
    pub program: String,
    pub args: Vec<String>,
    /// To add to the sandbox's variables. The caller's own are among them.
    pub env: BTreeMap<String, String>,
    pub size: Size,
    /// For an interactive shell. Install it before the program starts.
    pub integration: Option<Integration>,
}

/// Plans a terminal. `default_shell` is the sandbox's bash, else its sh. `inherited` are the sandbox's
/// variables. `key` must be random: it keeps output from forging marks.
pub fn plan(
    params: &OpenShell,
    default_shell: &str,
    inherited: &BTreeMap<String, String>,
    key: Uuid,
) -> Result<Launch> {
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
    let shell = Interactive::of([program].into_iter().chain(params.args.iter().map(String::as_str)));
    let integration = shell.filter(|_| !params.no_hooks).map(|Interactive { dialect, .. }| {
        let directory = format!("{SHARED_DIR}/{key}");
        let preamble = add_startup_file(program, params, inherited, &directory, &mut args, &mut env);
        Integration { dialect, preamble, key }
    });
    Ok(Launch { program: program.to_owned(), args, env, size, integration })
}

/// Has a shell read our file in `directory` as it starts, if it can. Returns what that file must do before the hooks.
fn add_startup_file(
    program: &str,
    params: &OpenShell,
    inherited: &BTreeMap<String, String>,
    directory: &str,
    args: &mut Vec<String>,
    env: &mut BTreeMap<String, String>,
) -> Option<String> {
    let path = format!("{directory}/{STARTUP_FILE}");
    let only = |allowed: &[&str]| params.args.iter().all(|arg| allowed.contains(&arg.as_str()));
    let has = |flag: &str| params.args.iter().any(|arg| arg == flag);
    // Returns the line that gives the variable its value back.
    let mut borrow = |name: &str, value: &str| match env
        .insert(name.to_owned(), value.to_owned())
        .as_ref()
        .or(inherited.get(name))
    {
        Some(own) => format!("{name}={}", text::quote(own)),
        None => format!("unset {name}"),
    };
    let preamble = match program.rsplit('/').next()? {
        "bash" if only(&["-i", "-l", "--login", "--norc", "--noprofile", "--noediting"]) => {
            // A login shell would ignore `--rcfile`, so our file reads what bash would have.
            *args = vec!["--rcfile".to_owned(), path];
            args.extend(has("--noediting").then(|| "--noediting".to_owned()));
            args.push("-i".to_owned());
            match has("-l") || has("--login") {
                true if !has("--noprofile") => LOGIN_FILES.to_owned(),
                false if !has("--norc") => "[ ! -r ~/.bashrc ] || . ~/.bashrc".to_owned(),
                _ => String::new(),
            }
        }
        "sh" | "dash" | "ash" if only(&["-i", "-l"]) => borrow("ENV", &path) + "\n[ ! -r \"${ENV-}\" ] || . \"$ENV\"",
        "zsh" if only(&["-i", "-l", "--login"]) => {
            return Some(borrow("ZDOTDIR", directory) + "\n[ ! -r ${ZDOTDIR:-~}/.zshenv ] || . ${ZDOTDIR:-~}/.zshenv");
        }
        "fish" => {
            args.push(format!("--init-command=source {path}"));
            return Some(String::new());
        }
        _ => return None,
    };
    Some(match params.env.get("PS1") {
        // The system's own start-up file may have replaced it.
        Some(prompt) => format!("{preamble}\nPS1={}", text::quote(prompt)),
        None => preamble,
    })
}

const LOGIN_FILES: &str = r#"[ ! -r /etc/profile ] || . /etc/profile
for __sbx_file in ~/.bash_profile ~/.bash_login ~/.profile; do
    if [ -r "$__sbx_file" ]; then . "$__sbx_file"; break; fi
done
unset __sbx_file"#;

/// The hooks of an interactive shell, not yet written.
#[derive(Debug)]
pub struct Integration {
    dialect: Dialect,
    /// What the start-up file runs before the hooks. Without one, the helper types them in when they are first needed.
    preamble: Option<String>,
    key: String,
}

impl Integration {
    /// Writes any start-up file in `directory`, which the sandbox sees read-only at [`SHARED_DIR`].
    pub fn install(self, directory: Arc<OwnedFd>) -> Result<Installed> {
        let Self { dialect, preamble, key } = self;
        let write = |preamble: String| {
            let folder = Folder::create(directory, key.clone())?;
            let (script, written) =
                Script::create(folder.directory(), STARTUP_FILE.to_owned(), &dialect.hooks(&key, 0, &preamble))?;
            // The shell may be another user, whatever the worker's umask is. A helper's is 0.
            rustix::fs::fchmod(written, SCRIPT_MODE).step("make the shell's file readable").map(|()| (script, folder))
        };
        Ok(Installed { file: preamble.map(write).transpose()?, dialect, key })
    }
}

/// Its start-up file is removed when this is dropped.
#[derive(Debug)]
pub struct Installed {
    file: Option<(Script, Folder)>,
    dialect: Dialect,
    key: String,
}

impl Installed {
    pub fn hooks(&self) -> Hooks {
        Hooks { key: self.key.clone(), at_start: self.file.as_ref().map(|_| self.dialect) }
    }
}
