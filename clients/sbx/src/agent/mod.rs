//! `sbx agent`: a small reference loop from a model to a sandbox. The loop itself is in `turn`.

mod api;
mod history;
mod model;
mod person;
mod prompt;
mod report;
mod state;
mod tool;
mod turn;
mod usage;

use anyhow::{Result, ensure};
use sandboxd_protocol::approval::Mode;
use sandboxd_protocol::tools::ToolSet;

use self::history::Entry;
use self::model::{Endpoint, EndpointArgs, Model};
use self::person::Interrupts;
use self::report::{Event, Report};
use self::state::{Agent, Options};
use self::turn::Ending;
use self::usage::Usage;
use crate::context::Context;
use crate::mcp::toolbox::{Toolbox, ToolboxArgs};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Let a model do a task in a sandbox, or talk with it
    Agent(Box<Args>),
}

#[derive(clap::Args)]
pub struct Args {
    /// What to do. Without it, each line of standard input is a message
    task: Vec<String>,
    #[command(flatten)]
    options: Options,
    /// Go on with a saved conversation
    #[arg(long, value_name = "ID")]
    resume: Option<String>,
    /// Go on with this workspace's latest conversation
    #[arg(short = 'c', long = "continue", conflicts_with = "resume")]
    resume_latest: bool,
    /// The file, from the workspace, that the model keeps notes in
    #[arg(long, value_name = "FILE", default_value = "AGENT_NOTES.md")]
    notes: String,
    #[command(flatten)]
    endpoint: EndpointArgs,
    #[command(flatten)]
    toolbox: ToolboxArgs,
}

impl Command {
    pub fn run(self, context: &Context) -> Result<u8> {
        let Self::Agent(args) = self;
        crate::mcp::block_on(args.run(context))
    }
}

impl Args {
    async fn run(mut self, context: &Context) -> Result<u8> {
        let task = (!self.task.is_empty()).then(|| self.task.join(" "));
        ensure!(task.as_ref().is_none_or(|task| !task.trim().is_empty()), "the task is empty; say what to do");
        self.options.interactive |= task.is_none();
        let mut endpoint = self.endpoint.resolve(|name| std::env::var(name).ok())?;
        let mut spec = self.toolbox.spec.to_spec()?;
        endpoint.keep_key_out_of(&mut spec)?;
        let store = history::Store::open()?;
        // A grant as wide as the home directory would show the conversations, and let the model rewrite them.
        spec.filesystem.hide.push(crate::spec::absolute(store.directory())?);
        let workspace = spec.workspace.clone();
        let id = if self.resume_latest { Some(store.latest(workspace.as_deref())?) } else { self.resume };
        let saved = id.map(|id| store.resume(&id, |api| endpoint.go_on_in(api))).transpose()?;
        let offer = self.toolbox.offer();
        ensure!(offer.has(ToolSet::Files), "the agent keeps its guide and notes in files; add `files` to `--tools`");
        let model = Model::new(endpoint.clone(), &offer)?;

        let toolbox = Toolbox::open(context, &self.toolbox, spec, Mode::Ask)?;
        let result = async {
            let history = match saved {
                Some(history) => history,
                None => store.begin(endpoint.api, workspace, prompt::system(&toolbox, &self.notes).await?),
            };
            let (report, interrupts, usage) = (Report::new(context), Interrupts::catch()?, Usage::default());
            let options = self.options;
            Agent { context, options, model, toolbox: &toolbox, history, report, interrupts, usage }
                .run(task, &endpoint)
                .await
        };
        let result = result.await;
        toolbox.close().await;
        result
    }
}

impl Agent<'_> {
    async fn run(mut self, task: Option<String>, endpoint: &Endpoint) -> Result<u8> {
        let sandbox = &self.toolbox.sandbox;
        self.report.event(&Event::Start {
            conversation: self.history.id(),
            model: &endpoint.model,
            sandbox_id: &sandbox.sandbox_id,
            workspace: &sandbox.workspace,
        });
        let ending = self.converse(task).await;
        if let Err(error) = &ending {
            self.report.event(&Event::Error { message: &format!("{error:#}") });
        }
        let conversation = Some(self.history.id()).filter(|_| !self.history.entries().is_empty());
        self.report.event(&Event::End { conversation, usage: self.usage });
        Ok(ending?.exit_code())
    }

    /// Returns how the last turn ended.
    async fn converse(&mut self, mut task: Option<String>) -> Result<Ending> {
        let mut resume_note = (!self.history.entries().is_empty()).then(|| prompt::resumed(self.toolbox));
        let mut ending = Ending::Done;
        while task.is_some() || self.options.interactive {
            let text = match task.take() {
                Some(task) => task,
                None => tokio::select! {
                    message = person::next_message() => match message? {
                        Some(message) => message,
                        None => break,
                    },
                    () = self.interrupts.next() => return Ok(Ending::Interrupted),
                },
            };
            self.history.push(Entry::User { text: resume_note.take().unwrap_or_default() + &text })?;
            ending = self.turn().await?;
            self.report.event(&Event::TurnEnd { reason: ending.name(), advice: ending.advice().as_deref() });
        }
        Ok(ending)
    }
}
