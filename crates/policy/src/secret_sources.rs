//! Keeps a widening from giving commands a say in where secrets and the SSH agent come from.
//!
//! A start refuses that. The next one may not have the added grant, and would then run or read what a command has left.

use std::path::{Path, PathBuf};
use std::slice;

use sandboxd_protocol::{Error, Result};

use crate::environment::CallerEnv;
use crate::paths::{self, Link};
use crate::profile::Profile;
use crate::view::View;
use crate::{secrets, ssh_agent};

/// A host path that is used at each start.
#[derive(Debug, Clone)]
pub struct Source {
    /// What uses it, for a message.
    user: String,
    path: PathBuf,
    /// A program or its argument. Any other source is hidden, so only the links to it matter.
    is_run: bool,
    /// Where it led at the start, and through which links.
    at_start: Option<(PathBuf, Vec<Link>)>,
}

impl Source {
    /// Those of secrets whose values were given count too, since a client got them from there. This blocks.
    pub(crate) fn list(profile: &Profile, caller: &CallerEnv, view: &View) -> Vec<Self> {
        let mut sources = Vec::new();
        let mut add = |user: String, path: PathBuf, is_run| {
            sources.push(Self { user, at_start: paths::walk(&path).ok(), path, is_run });
        };
        for (name, secret) in profile.secrets() {
            if let Some(file) = secret.from_file.and_then(|file| caller.expand(&file, &view.workspace)) {
                add(format!("the secret {name}"), file, false);
            }
            if let Some(program) = secret.from_command.first() {
                let dirs = secrets::safe_dirs(caller, view);
                let command = secrets::locate(&secret.from_command, &dirs, caller, view);
                // A program of that name in an earlier directory would be found first.
                let places = dirs.iter().filter(|_| !program.contains('/')).map(|dir| Path::new(dir).join(program));
                let earlier = places.take_while(|place| Some(place.as_path()) != command.first().map(Path::new));
                for path in earlier.chain(secrets::paths_in(&command)) {
                    add(format!("the command for the secret {name}"), path, true);
                }
            }
        }
        if let Some(socket) = caller.dir(ssh_agent::VARIABLE).filter(|_| profile.has_ssh_agent()) {
            add("--ssh-agent".to_owned(), socket, false);
        }
        sources
    }

    /// The file or socket that is hidden for it.
    pub(crate) fn hidden(&self) -> Option<PathBuf> {
        self.at_start.as_ref().filter(|_| !self.is_run).map(|(real, _)| real.clone())
    }

    /// Fails if commands could change it with the view `new`, in a way that they could not with `old`. This blocks.
    pub(super) fn check(&self, old: &View, new: &View) -> Result<()> {
        let is_gained = |can_change: &dyn Fn(&View) -> bool| can_change(new) && !can_change(old);
        let now = paths::walk(&self.path).ok();
        for (real, links) in self.at_start.iter().chain(&now) {
            let is_exposed =
                |link: &&Link| is_gained(&|view| paths::untrusted_link(view, slice::from_ref(link)).is_some());
            if let Some(link) = links.iter().find(is_exposed) {
                return Err(self.refusal("the link ", &link.at));
            }
            if self.is_run && is_gained(&|view| view.grant(real).is_some_and(|grant| grant.kind.is_writable())) {
                return Err(self.refusal("", real));
            }
        }
        Ok(())
    }

    fn refusal(&self, what: &str, path: &Path) -> Error {
        Error::denied(format!(
            "{} uses {what}{}, which the sandbox could then change; name a narrower path, or use `--ro`",
            self.user,
            path.display()
        ))
    }
}
