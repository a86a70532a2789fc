//! The sandboxd daemon: a supervisor that holds the privilege, and a worker for each user that holds the rest.

mod config;
mod supervisor;

use std::process::ExitCode;

use clap::Parser;
use sandbox_core::control::WORKER_ARGUMENT;
use sandbox_core::launcher::executable;
use sandboxd_protocol::text;

#[cfg(test)]
#[path = "../../tests/tests/released/interface/flags.rs"]
mod released_flags;
#[cfg(test)]
use self::config::Options as Cli;

fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false).init();
    let result = if std::env::args_os().nth(1).is_some_and(|argument| argument == WORKER_ARGUMENT) {
        sandboxd_worker::run()
    } else {
        let options = config::Options::parse();
        // Before the configuration is read, since that may be a pipe.
        let read_only_executable = executable::restart_read_only();
        config::Config::load(options).and_then(|config| supervisor::run(config, read_only_executable))
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("sandboxd: {}", text::escape(error.message));
            ExitCode::FAILURE
        }
    }
}
