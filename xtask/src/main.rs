//! The development tasks: `cargo xtask --help`.

mod daemon;
mod lint;
mod packages;
mod processes;
mod setup;
mod shell;
mod test;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Development tasks. Each installs the Debian packages that it needs, through sudo when not root.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build in release, and run a command in a sandbox
    Setup,
    /// Build as you, and run the tests as root
    Test(test::Options),
    /// Check formatting, clippy and the dependencies' licences
    Lint,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Setup => setup::run(),
        Task::Test(options) => test::run(&options),
        Task::Lint => lint::run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
