//! A sandbox whose launcher has carried out its plan, and in which nothing has run.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use sandbox_core::plan::{self, Answer, Failure, Handle, InsidePath, Plan, SHARED_SOURCE};
use sandboxd_init::messages::{Event, Request, Role};
use sandboxd_ipc::{AsyncChannel, Channel};
use sandboxd_protocol::Error;
use sandboxd_protocol::error::Context;

use super::counters::Counters;
use super::handles::{Handles, Mounts};
use super::init::{FIRST_REAPER, Init, Reaper};
use super::system_dir::SystemDir;
use crate::supervisor::ChildProcess;

pub const STEP: &str = "launch the sandbox";

/// Dropping it kills the sandbox.
pub struct Launched {
    pub(super) init: Arc<Init>,
    pub(super) report: plan::Launched,
    /// [`Handle::Root`].
    pub(super) root: Arc<OwnedFd>,
    /// What the sandbox sees, read-only, at [`plan::SHARED_DIR`].
    pub(super) shared_dir: Arc<OwnedFd>,
    pub(super) handles: Handles,
    pub(super) counters: Counters,
    /// The git worktrees that it has placeholders for.
    pub(super) placed: BTreeSet<InsidePath>,
    /// That of a ready sandbox with a system of its own.
    pub(super) system_dir: Option<Arc<SystemDir>>,
}

impl Launched {
    /// Waits for the answer of a launcher that has had its plan, and behind that the order for `reaper`.
    pub(super) async fn hear(
        process: ChildProcess,
        channel: Channel<Plan, Answer>,
        reaper: Channel<Request, Event>,
    ) -> Result<Self, Failure> {
        let channel = AsyncChannel::new(channel).step(STEP)?;
        let died = || Error::limit("the sandbox died as it started; its memory limit may be too low");
        let (answer, fds) = channel.receive().await.step(STEP)?.ok_or_else(died)?;
        let mut report = answer?;
        if fds.len() != report.handles.len() {
            return Err(Error::io(STEP, Errno::MFILE).into());
        }
        let mut handles: Vec<(Handle, OwnedFd)> = report.handles.drain(..).zip(fds).collect();
        let mut take = |wanted| handles.extract_if(.., |(handle, _)| *handle == wanted).next().map(|(_, fd)| fd);

        let init = Init::new(process, AsyncChannel::new(channel.into_socket().into()).step(STEP)?);
        init.keep_idle(Reaper {
            key: FIRST_REAPER,
            role: Role::Reaper,
            channel: AsyncChannel::new(reaper).step(STEP)?,
        });
        let root = take(Handle::Root).ok_or(Errno::BADF).step(STEP)?;
        let scratch = take(Handle::Scratch).ok_or(Errno::BADF).step(STEP)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let shared_dir = rustix::fs::openat(&root, SHARED_SOURCE, flags, Mode::empty()).step(STEP)?.into();
        let handles =
            Handles::new(Mounts { scratch, namespace: take(Handle::MountNamespace), disk: take(Handle::Disk) });
        let counters = Counters::new(take);
        Ok(Self {
            init,
            report,
            root: root.into(),
            shared_dir,
            handles,
            counters,
            placed: BTreeSet::new(),
            system_dir: None,
        })
    }
}
