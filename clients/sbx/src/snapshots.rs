//! `sbx snapshot`, `snapshots`, `restore` and `fork`.

use anyhow::Result;
use sandboxd_protocol::snapshots::{ForkSandbox, ListSnapshots, RemoveSnapshot, RestoreSandbox, SnapshotSandbox};

use crate::context::Context;
use crate::output;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Save a sandbox's files, and print the snapshot's id. Its processes go on
    Snapshot {
        /// An id or a name
        sandbox: String,
        /// A name to use in place of the snapshot's id
        name: Option<String>,
    },
    /// List or remove snapshots
    #[command(args_conflicts_with_subcommands = true)]
    Snapshots {
        /// Print only ids
        #[arg(short, long)]
        quiet: bool,
        #[command(subcommand)]
        action: Option<Action>,
    },
    /// End a sandbox's processes, and put back the files of a snapshot
    Restore {
        /// An id or a name
        sandbox: String,
        /// An id or a name
        snapshot: String,
    },
    /// Make a sandbox with the rules and the files of another, and print its id
    Fork {
        /// An id or a name
        sandbox: String,
        /// A name for the new one
        #[arg(long)]
        name: Option<String>,
    },
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// Remove snapshots. What was started from them keeps its files
    Rm {
        /// Ids or names
        #[arg(required = true, value_name = "SNAPSHOT")]
        snapshots: Vec<String>,
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result<u8> {
        match self {
            Self::Snapshot { sandbox: sandbox_id, name } => {
                let taken = context.daemon.connect()?.call(&SnapshotSandbox { sandbox_id, name })?;
                if context.json {
                    return output::json(&taken).map(|()| 0);
                }
                output::note(format!("not in the snapshot: {}", taken.left_out.join("; ")));
                output::line(taken.snapshot_id).map(|()| 0)
            }
            Self::Snapshots { quiet, action: None } => list(context, quiet),
            Self::Snapshots { action: Some(Action::Rm { snapshots }), .. } => remove(context, snapshots),
            Self::Restore { sandbox: sandbox_id, snapshot: snapshot_id } => {
                let restored =
                    context.daemon.connect()?.call(&RestoreSandbox { sandbox_id, snapshot_id, approval_id: None })?;
                if context.json {
                    return output::json(&restored).map(|()| 0);
                }
                match restored.ended_processes {
                    0 => {}
                    1 => output::note("ended 1 process"),
                    count => output::note(format!("ended {count} processes")),
                }
                output::warn(&restored.warnings);
                Ok(0)
            }
            Self::Fork { sandbox: sandbox_id, name } => {
                let created = context.daemon.connect()?.call(&ForkSandbox { sandbox_id, name, ephemeral: false })?;
                output::warn(&created.warnings);
                if context.json { output::json(&created) } else { output::line(created.sandbox_id) }.map(|()| 0)
            }
        }
    }
}

fn list(context: &Context, quiet: bool) -> Result<u8> {
    let listed = context.daemon.connect()?.call(&ListSnapshots::default())?;
    if context.json {
        return output::json(&listed).map(|()| 0);
    }
    if quiet {
        return listed.snapshots.iter().try_for_each(|snapshot| output::line(&snapshot.snapshot_id)).map(|()| 0);
    }
    let rows = listed.snapshots.into_iter().map(|snapshot| {
        let covers = Vec::from_iter(snapshot.covers.iter().map(output::name)).join(",");
        let problem = snapshot.problem.map_or_else(String::new, |problem| format!(" ({problem})"));
        let workspace = (snapshot.workspace.unwrap_or_default() + &problem).trim_start().to_owned();
        let (name, sandbox) = (snapshot.name.unwrap_or_default(), snapshot.sandbox_name.unwrap_or(snapshot.sandbox_id));
        [snapshot.snapshot_id, name, sandbox, snapshot.created_at, covers, workspace]
            .map(|cell| if cell.is_empty() { "-".to_owned() } else { cell })
    });
    output::table(["ID", "NAME", "SANDBOX", "CREATED", "COVERS", "WORKSPACE"], rows).map(|()| 0)
}

/// A failure is reported, and does not stop the rest.
fn remove(context: &Context, snapshots: Vec<String>) -> Result<u8> {
    let (mut client, mut code) = (context.daemon.connect()?, 0);
    for snapshot_id in snapshots {
        match client.call(&RemoveSnapshot { snapshot_id }) {
            Ok(removed) if context.json => output::json(&removed)?,
            Ok(_) => {}
            Err(error) => code = output::fail(&error.into()),
        }
    }
    Ok(code)
}
