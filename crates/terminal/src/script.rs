//! The files through which a shell is given its hooks and commands, in the directory that the sandbox sees read-only.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{AtFlags, Mode, OFlags};
use sandbox_core::plan::SHARED_DIR;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

pub const SCRIPT_MODE: Mode = Mode::RUSR.union(Mode::RGRP).union(Mode::ROTH);

/// A file for a shell to read, which is removed when this is dropped.
#[derive(Debug)]
pub struct Script {
    directory: Arc<OwnedFd>,
    name: String,
}

impl Script {
    pub fn create(directory: Arc<OwnedFd>, name: String, text: &str) -> Result<(Self, File)> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&directory, &name, flags, SCRIPT_MODE).step("create a file for the shell")?;
        let (script, mut file) = (Self { directory, name }, File::from(file));
        file.write_all(text.as_bytes()).step("write a file for the shell")?;
        Ok((script, file))
    }

    /// In the sandbox.
    pub fn path(&self) -> String {
        format!("{SHARED_DIR}/{}", self.name)
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
    }
}

/// A directory for one shell's start-up file, which is removed when this is dropped after that file.
#[derive(Debug)]
pub struct Folder {
    parent: Arc<OwnedFd>,
    name: String,
    opened: Arc<OwnedFd>,
}

impl Folder {
    pub fn create(parent: Arc<OwnedFd>, name: String) -> Result<Self> {
        let (mode, flags) = (Mode::from_raw_mode(0o755), OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC);
        let opened = rustix::fs::mkdirat(&parent, &name, mode)
            .and_then(|()| rustix::fs::openat(&parent, &name, flags, Mode::empty()))
            .and_then(|opened| rustix::fs::fchmod(&opened, mode).map(|()| Arc::new(opened)));
        Ok(Self { opened: opened.step("create a directory for the shell")?, parent, name })
    }

    pub fn directory(&self) -> Arc<OwnedFd> {
        self.opened.clone()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(&self.parent, &self.name, AtFlags::REMOVEDIR);
    }
}
