//! Opens the devices that a profile names. No device is opened for reading or writing here, as that can act on it.

use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{Access, FileType};
use sandbox_core::plan::{self, OWN_DEVICES, can_be_device};
use sandbox_core::{limits, sys};
use sandboxd_protocol::{Error, Result};

use super::Resolver;
use crate::paths::{self, Opened};
use crate::{host_files, inputs};

impl Resolver<'_> {
    pub(super) fn grant_devices(&mut self) -> Result<()> {
        let profile = self.profile;
        for written in profile.list(|file| &file.filesystem.devices) {
            self.grant_device(written).map_err(|error| profile.blame(written, error))?;
        }
        self.resolved.view.devices = self.resolved.sources.devices.keys().cloned().collect();
        Ok(())
    }

    fn grant_device(&mut self, written: &str) -> Result<()> {
        let path = self.expand(written)?.unwrap_or_default();
        if OWN_DEVICES.iter().any(|own| path == Path::new("/dev").join(own)) {
            return Ok(());
        }
        let is_misplaced = || {
            Error::invalid(format!(
                "{written} cannot be granted as a device; name one beneath /dev that the sandbox does not have itself"
            ))
        };
        if !can_be_device(&path) {
            return Err(is_misplaced());
        }
        let failed = |cause| Error::io(format!("grant the device {written}"), cause);
        // A driver can put another device behind the same node.
        inputs::give_up();
        let found = paths::open(&path).map_err(failed)?;
        if !can_be_device(&found.path) || !can_be_device(&paths::normalise(&path)) {
            return Err(is_misplaced());
        }
        let nodes = if found.kind() == Some(FileType::Directory) {
            let entries = host_files::read_dir(&found.path).map_err(failed)?.take(limits::GRANTS + 1);
            let nodes =
                entries.filter_map(|entry| Some((path.join(entry.file_name()), paths::open(&entry.path()).ok()?)));
            nodes
                .filter(|(_, node)| node.kind() == Some(FileType::CharacterDevice) && can_be_device(&node.path))
                .collect()
        } else {
            vec![(path, found)]
        };
        if !nodes.iter().any(|(_, node)| node.kind() == Some(FileType::CharacterDevice)) {
            return Err(Error::invalid(format!("{written} is not a character device, nor a directory that has one")));
        }
        let is_usable = |node: &Opened| rustix::fs::access(sys::fd_path(node.fd.as_fd()), Access::READ_OK).is_ok();
        if !nodes.iter().any(|(_, node)| is_usable(node)) {
            let error = failed(rustix::io::Errno::ACCESS.into());
            return Err(error.advise("you cannot open it on the host; join the group that owns it"));
        }
        self.resolved.sources.devices.extend(nodes.into_iter().map(|(at, node)| (paths::normalise(&at), node.fd)));
        if self.resolved.sources.devices.len() > limits::GRANTS { Err(plan::too_many_mounts()) } else { Ok(()) }
    }
}
