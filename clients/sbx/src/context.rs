//! The global flags, as every subcommand gets them.

use crate::daemon::Daemon;

pub struct Context {
    pub daemon: Daemon,
    pub json: bool,
}
