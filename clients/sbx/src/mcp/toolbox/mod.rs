//! A model's sandbox, as `sbx mcp` and `sbx agent` share it.
//!
//! There are two connections. All that a model chose goes over one that is restricted to the sandbox. The other owns
//! the sandbox and carries a person's answers, and nothing of the model's is ever sent on it.

mod call;
mod command;
mod compact;
mod link;
mod wait;

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use parking_lot::Mutex;
use sandboxd_client::{Error, Result};
use sandboxd_protocol::approval::{Answer, CONNECT_METHOD, ListApprovals, Mode, PendingApproval, ResolveApproval};
use sandboxd_protocol::connection::Subscribe;
use sandboxd_protocol::files::{FileContent, ReadFile};
use sandboxd_protocol::network::ListLearnedHosts;
use sandboxd_protocol::project::{ChosenProfile, WhichProfile};
use sandboxd_protocol::sandboxes::{CreateSandbox, CreatedSandbox, DestroySandbox, UseSandbox};
use sandboxd_protocol::spec::{NetworkMode, Spec};
use sandboxd_protocol::tools::{Offer, ToolSet};
use sandboxd_protocol::{Encoding, ErrorKind};
use serde_json::{Map, Value};

use self::call::Call;
pub use self::compact::add_note;
use self::link::Link;
pub use self::wait::{Limits, cancelled};
use crate::context::Context;
use crate::spec::SpecArgs;
use crate::{approval, output, pull};

/// Room for a result's fixed fields and notes, and some output.
const SMALLEST_RESULT: usize = 2000;
/// Room for what [`explain`] adds to an error.
const ERROR_WORDS: usize = 100;
/// Calls whose approval is remembered for when they are repeated: as many as the daemon keeps for a sandbox.
const ASKED_CALLS: usize = 32;
/// An approval that expires tells nobody, so one that is waited for is looked at this often.
const EXPIRY_CHECK: Duration = Duration::from_secs(5);

// The flags that both commands have.
#[derive(clap::Args)]
pub struct ToolboxArgs {
    /// The size of a tool's result, unless the model asks for more. Longer output keeps its head and tail
    #[arg(long, value_name = "N", default_value_t = 8000, help_heading = None)]
    result_bytes: usize,
    /// Which tools to offer, of commands, files, terminals, network and snapshots [default: all but snapshots]
    #[arg(long, value_name = "SET[,SET]", value_delimiter = ',', value_parser = tool_set, help_heading = None)]
    tools: Vec<ToolSet>,
    #[command(flatten)]
    pub spec: SpecArgs,
}

impl ToolboxArgs {
    pub fn offer(&self) -> Offer {
        Offer { sets: self.tools.clone() }
    }
}

pub struct Toolbox {
    pub sandbox: CreatedSandbox,
    pub offer: Offer,
    for_model: Link,
    for_person: Link,
    result_bytes: usize,
    /// Where commands start unless the model says.
    cwd: Option<String>,
    /// What a relative `cwd` is from.
    caller_dir: Option<String>,
    as_user: Option<String>,
    allowed_hosts: Vec<String>,
    asked: Mutex<VecDeque<Asked>>,
    /// The approvals of held connections that have been put to the person.
    held: Mutex<HashSet<String>>,
}

/// The tools that `--as` applies to.
const AS_A_USER: [&str; 10] = [
    "run_command",
    "open_shell",
    "read_file",
    "write_file",
    "edit_file",
    "search_files",
    "list_dir",
    "stat_path",
    "make_dir",
    "remove_path",
];

/// How a model's call went, if it was not an error.
pub enum Progress {
    Done(Value),
    /// Nothing has run. Once this is answered, the same call goes ahead or is refused.
    NeedsApproval(Box<PendingApproval>),
}

/// A call that met `approval_required`. The id is kept here because a model may not send one.
struct Asked {
    tool: String,
    arguments: Map<String, Value>,
    approval_id: String,
}

impl Toolbox {
    /// Makes the sandbox, which ends with this process. `mode` holds if neither a flag nor the profile names one.
    pub fn open(context: &Context, args: &ToolboxArgs, mut spec: Spec, mode: Mode) -> anyhow::Result<Self> {
        ensure!(args.result_bytes >= SMALLEST_RESULT, "`--result-bytes` must be at least {SMALLEST_RESULT}");
        let place = &args.spec.place;
        let (caller_dir, cwd) = place.directories()?;
        let (caller_dir, as_user) = (caller_dir.filter(|_| cwd.is_some()), place.as_user.clone());
        let mut for_person = context.daemon.connect()?;
        let ChosenProfile { profile, restrictions_only, .. } =
            for_person.call(&WhichProfile { sandbox: spec.clone() })?;
        // What stands in for a changed sbx.toml can only make the mode stricter.
        let of_profile = profile.approval.mode.filter(|named| !restrictions_only || *named > mode);
        spec.approval.mode = spec.approval.mode.or(of_profile).or(Some(mode));
        let request = CreateSandbox { ephemeral: true, ..CreateSandbox::from_spec(spec) };
        let sandbox = pull::call(&mut for_person, &request)?;
        sandbox.warnings.iter().for_each(|warning| output::note(format!("warning: {warning}")));
        let mut for_model = context.daemon.connect()?;
        let (offer, sandbox_id) = (args.offer(), sandbox.sandbox_id.clone());
        for_model.call(&UseSandbox { sandbox_id, restrict: true, snapshots: offer.has(ToolSet::Snapshots) })?;
        for_person.call(&Subscribe { sandbox_id: Some(sandbox.sandbox_id.clone()) })?;
        let link = |client| Link::new(client).context("set up the connection to the daemon");
        Ok(Self {
            sandbox,
            offer,
            for_model: link(for_model)?,
            for_person: link(for_person)?,
            result_bytes: args.result_bytes,
            cwd,
            caller_dir,
            as_user,
            allowed_hosts: profile.secrets.into_values().flat_map(|it| it.hosts).chain(profile.network.allow).collect(),
            asked: Mutex::default(),
            held: Mutex::default(),
        })
    }

    /// What a model should know before its first call.
    pub fn briefing(&self) -> String {
        let network = match self.sandbox.enforced.network {
            NetworkMode::None => "There is no network but the sandbox's own localhost.".to_owned(),
            NetworkMode::Allowlist if self.allowed_hosts.is_empty() => "The network is filtered.".to_owned(),
            NetworkMode::Allowlist => format!("These hosts can be reached: {}.", self.allowed_hosts.join(", ")),
            NetworkMode::Host => "The network is the host's.".to_owned(),
        };
        let network = match self.sandbox.enforced.secrets.as_slice() {
            [] => network,
            names => format!("{network} Use ${} in request headers as you would the real key.", names.join(" and $")),
        };
        let start = self.cwd.as_ref().map(|cwd| format!(" Commands start in {cwd}.")).unwrap_or_default();
        let choice = self.offer.without_lacking(
            "Use `run_command` for most things. Use `open_shell` and the shell_ tools for programs that ask questions \
             or fill the screen. Some calls wait for the user's approval.",
        );
        format!(
            "These tools work in one Linux sandbox. Its workspace is {}, and relative paths start there.{start} \
             {network} Files and background commands last between calls. {choice} A denial or a refusal is a \
             decision, not an outage: do not retry it or work around it, and tell the user what you need.",
            self.sandbox.workspace
        )
    }

    /// Runs a model's call, and returns a result of a size that is fit for it.
    pub async fn call(&self, tool: &str, arguments: Value, limits: &Limits) -> Result<Progress> {
        let arguments = self.offer.check_call(tool, arguments)?;
        let mut approval_id = {
            let mut asked = self.asked.lock();
            let index = asked.iter().position(|asked| asked.tool == tool && asked.arguments == arguments);
            index.and_then(|index| asked.remove(index)).map(|asked| asked.approval_id)
        };
        loop {
            if let Some(id) = &approval_id
                && let Some(approval) = self.pending(id).await?
            {
                let mut asked = self.asked.lock();
                asked.truncate(ASKED_CALLS - 1);
                asked.push_front(Asked { tool: tool.to_owned(), arguments, approval_id: id.clone() });
                return Ok(Progress::NeedsApproval(Box::new(approval)));
            }
            let mut params = arguments.clone();
            if let Some(id) = &approval_id {
                params.insert("approval_id".to_owned(), id.as_str().into());
            }
            if let ("run_command" | "open_shell", Some(cwd)) = (tool, &self.cwd)
                && !params.contains_key("working_directory")
                && !params.contains_key("cwd")
            {
                params.insert("cwd".to_owned(), cwd.as_str().into());
                params.insert("caller_dir".to_owned(), self.caller_dir.clone().into());
            }
            if let Some(user) = self.as_user.as_ref().filter(|_| AS_A_USER.contains(&tool)) {
                params.insert("as_user".to_owned(), user.as_str().into());
            }
            match Call::new(&self.for_model, &self.offer, tool, params, self.result_bytes, limits).run().await {
                Err(Error::Refused(error)) if error.approval_id.is_some() => approval_id = error.approval_id,
                // The approval has expired, so the question is put again.
                Err(Error::Refused(error)) if approval_id.as_ref().is_some_and(|id| is_unknown(id, &error)) => {
                    approval_id = None
                }
                Err(Error::Refused(error)) => return Err(self.error_for_model(error).into()),
                result => return result.map(Progress::Done),
            }
        }
    }

    /// The exact start of a file that a model has asked for.
    pub async fn read_bytes(&self, path: &str, most: usize, limits: &Limits) -> Result<FileContent> {
        let (path, as_user) = (path.to_owned(), self.as_user.clone());
        let request =
            ReadFile { path, as_user, max_bytes: Some(most), encoding: Some(Encoding::Base64), ..ReadFile::default() };
        Ok(serde_json::from_value(call::in_time(&self.for_model, "read_file", &request, limits).await?)?)
    }

    /// Gives a person's answer. If the approval was answered elsewhere or has expired, that stands.
    pub async fn answer(&self, approval_id: &str, decision: Answer) -> Result<()> {
        match self.for_person.call(&ResolveApproval { approval_id: approval_id.to_owned(), decision }).await {
            Err(error) if !matches!(error.kind(), Some(ErrorKind::Conflict | ErrorKind::NotFound)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Takes back the question of a call that was cancelled. The same call would ask again.
    pub async fn withdraw(&self, approval_id: &str) -> Result<()> {
        self.asked.lock().retain(|asked| asked.approval_id != approval_id);
        self.answer(approval_id, Answer::Deny).await
    }

    /// Returns once an approval has been answered, from anywhere, or has expired.
    pub async fn settled(&self, approval_id: &str) -> Result<()> {
        let mut changes = self.for_person.approvals_changed();
        while self.pending(approval_id).await?.is_some() {
            let _ = tokio::time::timeout(EXPIRY_CHECK, changes.changed()).await;
        }
        Ok(())
    }

    /// Waits for a connection that `--ask` holds, and that has not been returned before.
    pub async fn next_held(&self) -> Result<PendingApproval> {
        if !self.sandbox.enforced.ask {
            return std::future::pending().await;
        }
        let mut changes = self.for_person.approvals_changed();
        loop {
            let mut open = self.open_approvals().await?;
            open.retain(|approval| approval.method == CONNECT_METHOD);
            if let Some(approval) = approval::first_unseen(open, &mut self.held.lock()) {
                return Ok(approval);
            }
            let _ = tokio::time::timeout(EXPIRY_CHECK, changes.changed()).await;
        }
    }

    /// Ends the sandbox, and says what a person should know of it.
    pub async fn close(&self) {
        let id = &self.sandbox.sandbox_id;
        // Without `--learn` this call fails or lists nothing, and nothing is printed.
        let learned = self.for_person.call(&ListLearnedHosts { sandbox_id: Some(id.clone()) }).await;
        learned
            .iter()
            .filter(|learned| !learned.allow.is_empty())
            .for_each(|learned| output::learned(&learned.profile));
        match self.for_person.call(&DestroySandbox { sandbox_id: id.clone(), discard: false }).await {
            Ok(destroyed) => destroyed.warnings.iter().for_each(|warning| output::note(format!("warning: {warning}"))),
            Err(error) if error.kind() == Some(ErrorKind::Conflict) => output::note(format!(
                "the changes are kept in the sandbox {id}; see them with `sbx diff {id}`, take them with `sbx apply {id}`"
            )),
            // It has ended already.
            Err(_) => {}
        }
    }

    /// Cuts an error to the size of a result, and drops advice that names a tool which the model lacks. Advice follows
    /// `; ` in the first line.
    fn error_for_model(&self, mut error: sandboxd_protocol::Error) -> sandboxd_protocol::Error {
        let (first, rest) = error.message.split_at(error.message.find('\n').unwrap_or(error.message.len()));
        let clauses =
            first.split("; ").enumerate().filter(|(index, it)| *index == 0 || !self.offer.lacks_method_in(it));
        error.message = clauses.map(|(_, clause)| clause).collect::<Vec<_>>().join("; ") + rest;
        let end = error.message.floor_char_boundary(self.result_bytes - ERROR_WORDS);
        if end < error.message.len() {
            error.message.replace_range(end.., "…");
        }
        error
    }

    async fn pending(&self, approval_id: &str) -> Result<Option<PendingApproval>> {
        Ok(self.open_approvals().await?.into_iter().find(|approval| approval.approval_id == approval_id))
    }

    async fn open_approvals(&self) -> Result<Vec<PendingApproval>> {
        let request = ListApprovals { sandbox_id: Some(self.sandbox.sandbox_id.clone()) };
        Ok(self.for_person.call(&request).await?.approvals)
    }
}

/// An error as a model is told it.
pub fn explain(error: &Error) -> String {
    let message = error.to_string();
    let is_from_system = matches!(error, Error::Refused(error) if error.errno.is_some());
    match error.kind() {
        Some(ErrorKind::Denied) if !is_from_system => {
            format!("denied: {message}. This is a decision, not an outage: do not retry it.")
        }
        Some(kind) => format!("{}: {message}", output::name(&kind)),
        None => message,
    }
}

/// The terminal that a call has asked a person into, by matching a case tagged `needs_user`.
pub fn wants_person<'a>(arguments: &'a Value, result: &Value) -> Option<&'a str> {
    let last = result["steps"].as_array().and_then(|steps| steps.last()).unwrap_or(result);
    arguments["session_id"].as_str().filter(|_| last["tag"] == "needs_user")
}

fn tool_set(name: &str) -> Result<ToolSet, String> {
    serde_json::from_value(name.trim().into())
        .map_err(|_| "the sets are commands, files, terminals, network and snapshots".to_owned())
}

/// Whether it is this approval that was not found, and not the call's program or terminal.
fn is_unknown(approval_id: &str, error: &sandboxd_protocol::Error) -> bool {
    error.kind == ErrorKind::NotFound && error.message.contains(approval_id)
}
