//! Has trees copied, by the worker or by a store helper, and makes layers that way.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use sandbox_core::control::ChildId;
use sandbox_core::plan::UPPER;
use sandboxd_images::messages::Request;
use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_snapshots::copy::{self, Files, Job};
use sandboxd_snapshots::store::{self, Store};

use crate::supervisor::Supervisor;
use crate::{blocking, images};

/// Who copies. A helper has every right to the files of a system's users, and none to any other user's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Copier {
    Worker,
    /// With the sandbox that it is charged to.
    Helper(Option<ChildId>),
    /// The worker, which is quicker for a few files, and then a helper if the worker may not.
    WorkerFirst(Option<ChildId>),
}

/// The first of `trees` is the one that is written to.
pub async fn copy(supervisor: &Supervisor, copier: Copier, trees: Vec<OwnedFd>, jobs: Vec<Job>) -> Result<()> {
    let trees = Arc::new(trees);
    let here = || {
        let (trees, jobs) = (trees.clone(), jobs.clone());
        blocking::run(move || copy::run(&Vec::from_iter(trees.iter().map(AsFd::as_fd)), &jobs))
    };
    let sandbox = match copier {
        Copier::Worker => return here().await,
        Copier::Helper(sandbox) => sandbox,
        Copier::WorkerFirst(sandbox) => match here().await {
            Err(error) if error.is_errno("EACCES") || error.is_errno("EPERM") => sandbox,
            done => return done,
        },
    };
    images::ask_about_trees(supervisor, sandbox, &trees, Request::Copy(jobs)).await
}

/// Copies the upper directory in a system's `changes` to a new layer, which shares what it can with the layer `earlier`.
/// `root` is the system's root user.
pub async fn copy_layer(
    (supervisor, store): (&Supervisor, &Store),
    root: (u32, u32),
    changes: OwnedFd,
    earlier: Option<&String>,
) -> Result<String> {
    let (key, target) = store.new_layer(Some(root))?;
    let earlier = earlier.map(|key| store::open_layer(Path::new(STATE), key)).transpose()?;
    let job =
        job(vec![(1, UPPER.to_owned())], Files::Copied { earlier: earlier.as_ref().map(|_| (2, ".".to_owned())) });
    let trees = [target, changes].into_iter().chain(earlier).collect();
    copy(supervisor, Copier::Helper(None), trees, vec![job]).await.map(|()| key)
}

/// Makes one layer of a system's `layers`, by hard links.
pub async fn merge_layers(
    (supervisor, store): (&Supervisor, &Store),
    root: (u32, u32),
    layers: &[String],
) -> Result<String> {
    let (key, target) = store.new_layer(Some(root))?;
    let sources = layers.iter().map(|key| store::open_layer(Path::new(STATE), key));
    let trees = [Ok(target)].into_iter().chain(sources).collect::<Result<_>>()?;
    let job = job((1..=layers.len()).map(|tree| (tree, ".".to_owned())).collect(), Files::Linked);
    copy(supervisor, Copier::Helper(None), trees, vec![job]).await.map(|()| key)
}

fn job(sources: Vec<copy::Place>, files: Files) -> Job {
    Job { sources, target: (0, ".".to_owned()), files, owner: None, skipped: None, shown_as: String::new() }
}
