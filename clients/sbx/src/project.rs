//! `sbx init` and `sbx trust`: a project's `sbx.toml`, and a person's consent to it.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, ensure};
use rustix::termios::{self, QueueSelector};
use sandboxd_client::Client;
use sandboxd_protocol::project::{
    InitProject, PROJECT_FILE, Project, RevokeTrust, ShowProject, TrustProject, WhichProfile,
};
use sandboxd_protocol::sandboxes::ShowProfile;
use sandboxd_protocol::secrets::Secret;
use sandboxd_protocol::text;
use serde_json::Value;

use crate::context::Context;
use crate::output;
use crate::spec::{self, SpecArgs};

/// The smallest usual screen. A longer description may have scrolled off it.
const SCREEN_ROWS: usize = 24;
const SCREEN_COLUMNS: usize = 80;

#[derive(clap::Args)]
pub struct Init {
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub struct Trust {
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Forget what was trusted for this workspace, its restrictions included
    #[arg(long)]
    revoke: bool,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
struct Place {
    /// The project's directory [default: the git work tree around here, else the current directory]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

impl Init {
    pub fn run(self, context: &Context) -> Result<u8> {
        let (workspace, mut client) = (self.place.workspace()?, context.daemon.connect()?);
        let mut sandbox = flags_for(&workspace).to_spec()?;
        let (umask, caller_env) = (Some(spec::own_umask()), Some(spec::own_environment()));
        let project = client.call(&InitProject { workspace, umask, caller_env })?;
        if context.json {
            output::json(&project)?;
        } else {
            output::line(format!("wrote and trusted {}; after each change to it, run `sbx trust`", path(&project)))?;
        }
        sandbox.workspace = None;
        let elsewhere = client.call(&WhichProfile { sandbox }).map(|chosen| chosen.name);
        if let Some(own) = elsewhere.ok().filter(|name| name.ends_with("/default.toml")) {
            output::note(format!("{own} no longer applies in this workspace; to keep it, name that path in `extends`"));
        }
        check_in_use(&mut client, &project).map(|()| 0)
    }
}

impl Trust {
    pub fn run(self, context: &Context) -> Result<u8> {
        let (workspace, mut client) = (self.place.workspace()?, context.daemon.connect()?);
        if self.revoke {
            let answer = client.call(&RevokeTrust { workspace })?;
            let what = if answer.revoked { "nothing is trusted any more" } else { "nothing was trusted" };
            let line = format!("{what} for {}", answer.workspace);
            return if context.json { output::json(&answer) } else { output::line(line) }.map(|()| 0);
        }
        let caller_env = Some(spec::own_environment());
        let mut project = client.call(&ShowProject { workspace: workspace.clone(), caller_env: caller_env.clone() })?;
        let description = describe(&project)?;
        let is_settled = self.yes || project.trusted;
        if !is_settled && io::stdin().is_terminal() && io::stderr().is_terminal() {
            ensure!(ask(&description)?, "{} is not trusted", path(&project));
        } else if !context.json {
            output::print(&description)?;
            ensure!(is_settled, no_terminal(&project));
        } else if !is_settled {
            return output::json(&project).and(Err(no_terminal(&project)));
        }
        if !project.trusted {
            project = client.call(&TrustProject { workspace, digest: project.digest, caller_env })?;
        }
        if context.json { output::json(&project) } else { output::line(format!("{} is trusted", path(&project))) }?;
        check_in_use(&mut client, &project).map(|()| 0)
    }
}

impl Place {
    fn workspace(&self) -> Result<String> {
        let none = || anyhow!("a private workspace has no {PROJECT_FILE}; name a directory with `--workspace DIR`");
        spec::workspace(self.workspace.as_deref())?.ok_or_else(none)
    }
}

fn path(project: &Project) -> &str {
    project.files.first().map_or(PROJECT_FILE, String::as_str)
}

fn no_terminal(project: &Project) -> anyhow::Error {
    anyhow!("{} is not trusted: there is no terminal to ask on; `--yes` trusts it without asking", path(project))
}

fn flags_for(workspace: &str) -> SpecArgs {
    let mut flags = SpecArgs::default();
    flags.workspace = Some(workspace.into());
    flags
}

/// Warns if the next start would take another profile, or would fail with this one.
fn check_in_use(client: &mut Client, project: &Project) -> Result<()> {
    let sandbox = flags_for(&project.workspace).to_spec()?;
    match client.call(&WhichProfile { sandbox: sandbox.clone() }) {
        Ok(chosen) if !chosen.warnings.is_empty() => output::warn(&chosen.warnings),
        Ok(chosen) if chosen.name != path(project) => {
            output::note(format!("warning: SBX_PROFILE names {}, which is used instead", text::quote(&chosen.name)));
        }
        _ => {
            if let Err(error) = client.call(&ShowProfile { sandbox }) {
                output::note(format!("warning: no sandbox starts as things are: {error}"));
            }
        }
    }
    Ok(())
}

/// Every setting, one value to a line. It is made from what was parsed, so no comment, escape or spacing can hide one.
fn describe(project: &Project) -> Result<String> {
    let mut lines = vec![format!("{} has these settings:", path(project))];
    list_settings("", &serde_json::to_value(&project.profile)?, &mut lines);
    lines.extend(project.files.iter().skip(1).map(|file| format!("They include those of {file}.")));
    lines.extend(project.profile.secrets.iter().map(|(name, secret)| describe_secret(name, secret)));
    Ok(lines.iter().map(|line| text::escape(line) + "\n").collect())
}

fn describe_secret(name: &str, secret: &Secret) -> String {
    let all = |words: &[String]| Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ");
    let source = match (secret.variable(name), &secret.from_file) {
        (Some(variable), _) => format!("your variable {}", quoted(variable)),
        (None, Some(file)) => format!("your file {}", quoted(file)),
        (None, None) => {
            format!("the output of {}, which runs OUTSIDE the sandbox at each start,", all(&secret.from_command))
        }
    };
    format!("It lets commands send {source} to {}.", all(&secret.hosts))
}

fn list_settings(key: &str, value: &Value, lines: &mut Vec<String>) {
    match value {
        Value::Object(table) => {
            for (name, value) in table {
                let is_bare = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
                let name = if is_bare { name.clone() } else { quoted(name) };
                list_settings(format!("{key}.{name}").trim_start_matches('.'), value, lines);
            }
        }
        Value::Array(values) => values.iter().for_each(|value| list_settings(key, value, lines)),
        Value::String(word) => lines.push(format!("  {key:<27} {}", quoted(word))),
        other => lines.push(format!("  {key:<27} {other}")),
    }
}

/// In ASCII, since a letter of another script can look like one of ours, or like nothing.
fn quoted(word: &str) -> String {
    format!("\"{}\"", word.escape_default())
}

fn ask(description: &str) -> Result<bool> {
    let show = |text: &str| output::write_all(io::stderr().as_fd(), text.as_bytes()).context("write to the terminal");
    show(description)?;
    let rows: usize = description.lines().map(|line| line.len().div_ceil(SCREEN_COLUMNS)).sum();
    if rows >= SCREEN_ROWS - 1 {
        show("WARNING: this is long; scroll up to read all of it.\n")?;
    }
    // What was typed before the question was on the screen is no answer to it.
    termios::tcflush(io::stdin(), QueueSelector::IFlush).context("discard earlier input")?;
    show("Trust it? [y]es, [N]o: ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("read the terminal")?;
    Ok(matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes"))
}
