//! `sbx`: the command line of sandboxd. It reaches the daemon only through the client library.

// Only glibc tells the standard library the arguments when there is no `main` of its own.
#![cfg_attr(all(not(test), target_env = "gnu"), no_main)]

mod agent;
mod allow;
mod approval;
mod bulk;
mod call;
mod console;
mod context;
mod daemon;
mod doctor;
mod files;
mod image;
mod inherit;
mod interrupt;
mod mcp;
mod name_service;
mod output;
mod policy;
mod ports;
mod processes;
mod project;
mod pull;
mod relay;
mod run;
mod run_result;
mod sandboxes;
mod secrets;
mod snapshots;
mod spec;
mod storage;
#[allow(unsafe_code)]
mod sys;
mod terminal;
mod workspace;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};

use self::context::Context;
use self::daemon::Daemon;
use self::output::OWN_FAILURE;

/// Runs commands in a Linux sandbox: the project is writable, secrets and the network are out of reach.
#[derive(Parser)]
#[command(name = "sbx", version = concat!(env!("CARGO_PKG_VERSION"), " (sandboxd)"))]
struct Cli {
    #[command(flatten)]
    daemon: Daemon,
    /// Print the result as JSON
    #[arg(long, global = true, display_order = 900)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a command in a fresh sandbox
    Run(run::Run),
    #[command(flatten)]
    Terminal(terminal::Command),
    /// Make a sandbox that lasts, and print its id
    Create(sandboxes::Create),
    /// Run a command in a lasting sandbox
    Exec(run::Exec),
    /// Give a running sandbox more paths or hosts
    Allow(allow::Allow),
    /// List sandboxes
    Ls(sandboxes::Ls),
    /// End a sandbox's processes and keep its files; the next command starts it
    Stop(sandboxes::Stop),
    /// End sandboxes and all that runs in them
    Rm(sandboxes::Rm),
    #[command(flatten)]
    Snapshots(snapshots::Command),
    /// List commands
    Ps(processes::Ps),
    /// Print a command's output
    Logs(processes::Logs),
    /// Wait for a command, and exit with its code
    Wait(processes::Wait),
    /// Signal commands
    Kill(processes::Kill),
    #[command(flatten)]
    Ports(ports::Command),
    #[command(flatten)]
    Files(files::Command),
    #[command(flatten)]
    Approval(approval::Command),
    #[command(flatten)]
    Mcp(mcp::Command),
    #[command(flatten)]
    Agent(agent::Command),
    /// Say what a sandbox may do with a path or a host, and why
    Why(policy::Why),
    /// List, show and check profiles
    #[command(subcommand)]
    Profile(policy::Profile),
    /// Write a commented sbx.toml for this project, and trust it
    Init(project::Init),
    /// Show what the workspace's sbx.toml grants, and accept that content
    Trust(project::Trust),
    /// Pull, import, build, list and remove images
    #[command(subcommand)]
    Image(image::Command),
    /// Show the room that caches, named homes, copies, systems, snapshots and images take
    Df(storage::Df),
    /// Remove unused caches, nameless images and snapshots, and leftovers, and never unapplied changes or what has a name
    Prune(storage::Prune),
    /// Try each layer of the sandbox, and say how to fix what is missing
    Doctor(doctor::Doctor),
    /// Call a method of the protocol
    Call(call::Call),
    /// Print a completion script
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    /// Reads a `run` or an `exec` that has no flag. Setting clap up takes a fifth of such a call.
    fn plain(args: &[OsString]) -> Option<Self> {
        fn is_flag(word: &OsString) -> bool {
            word.as_encoded_bytes().starts_with(b"-")
        }
        fn words(rest: &[OsString]) -> Option<&[OsString]> {
            match rest {
                [dashes, _, ..] if dashes == "--" => rest.get(1..),
                [program, ..] if !is_flag(program) => Some(rest),
                _ => None,
            }
        }
        let command = match args {
            [_, verb, rest @ ..] if verb == "run" => Command::Run(run::Run::plain(words(rest)?)),
            [_, verb, name, rest @ ..] if verb == "exec" && !is_flag(name) => {
                Command::Exec(run::Exec::plain(name.to_str()?, words(rest)?))
            }
            _ => return None,
        };
        Some(Self { daemon: Daemon::plain()?, json: false, command })
    }
}

#[cfg(target_env = "gnu")]
sys::entry_point!(run);

#[cfg(not(target_env = "gnu"))]
fn main() -> std::process::ExitCode {
    run().into()
}

fn run() -> u8 {
    let args = Vec::from_iter(std::env::args_os());
    let Cli { daemon, json, command } = match Cli::plain(&args).map_or_else(|| Cli::try_parse_from(args), Ok) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { OWN_FAILURE } else { 0 };
        }
    };
    let context = &Context { daemon, json };
    let result = match command {
        Command::Run(command) => command.run(context),
        Command::Create(command) => command.run(context),
        Command::Exec(command) => command.run(context),
        Command::Allow(command) => command.run(context),
        Command::Ls(command) => command.run(context),
        Command::Stop(command) => command.run(context),
        Command::Rm(command) => command.run(context),
        Command::Snapshots(command) => command.run(context),
        Command::Ps(command) => command.run(context),
        Command::Logs(command) => command.run(context),
        Command::Wait(command) => command.run(context),
        Command::Kill(command) => command.run(context),
        Command::Terminal(command) => command.run(context),
        Command::Ports(command) => command.run(context),
        Command::Files(command) => command.run(context),
        Command::Approval(command) => command.run(context),
        Command::Mcp(command) => command.run(context),
        Command::Agent(command) => command.run(context),
        Command::Why(command) => command.run(context),
        Command::Profile(command) => command.run(context),
        Command::Init(command) => command.run(context),
        Command::Trust(command) => command.run(context),
        Command::Image(command) => command.run(context),
        Command::Df(command) => command.run(context),
        Command::Prune(command) => command.run(context),
        Command::Doctor(command) => command.run(context),
        Command::Call(command) => command.run(context),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sbx", &mut script);
            output::print(script).map(|()| 0)
        }
    };
    let code = result.unwrap_or_else(|error| output::fail(&error));
    interrupt::die_as_the_command_did();
    code
}

#[cfg(test)]
#[path = "../../../tests/tests/released/interface/flags.rs"]
mod released_flags;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_command_line_reads_as_it_does_with_clap() {
        let args = |line: &str| Vec::from_iter(line.split(' ').map(OsString::from));
        let rests =
            ["-- ls", "-- ls --json -- -d", "-- -- ls", "-- -t --help", "ls", "ls --json -d --help", "ls -- a", "help"];
        for line in
            &Vec::from_iter(rests.iter().flat_map(|rest| ["run", "exec box"].map(|verb| format!("sbx {verb} {rest}"))))
        {
            let (plain, full) = (Cli::plain(&args(line)).unwrap(), Cli::try_parse_from(args(line)).unwrap());
            assert_eq!(plain.json, full.json, "{line}");
            match (plain.command, full.command) {
                (Command::Run(plain), Command::Run(full)) => assert!(plain == full, "{line}"),
                (Command::Exec(plain), Command::Exec(full)) => assert!(plain == full, "{line}"),
                _ => panic!("{line}"),
            }
        }
        for line in [
            "sbx run --",
            "sbx exec box",
            "sbx exec box -d ls",
            "sbx run -d -- ls",
            "sbx exec -d -- ls",
            "sbx exec -- ls",
            "sbx ps -- x",
        ] {
            assert!(Cli::plain(&args(line)).is_none(), "{line}");
        }
    }

    /// Flags are built late, and a doc comment on their struct would then replace the subcommand's own.
    #[test]
    fn each_subcommand_keeps_its_description() {
        let describe = |cli: &clap::Command| -> Vec<_> {
            let own = cli.get_subcommands().filter(|command| command.get_name() != "help");
            own.map(|command| command.get_about().map(ToString::to_string)).collect()
        };
        let (mut cli, listed) = (Cli::command(), describe(&Cli::command()));
        cli.build();
        assert_eq!(describe(&cli), listed);
    }
}
