//! Overlay mounts: a host tree that can be written to while the host's copy stays as it is.
//!
//! An overlay reaches its layers with the credentials that mounted it, and those must override file modes.
//! That is safe because the user's own rights are checked first, against owners and modes copied from the
//! lower layer. The top directory alone takes them from the upper layer, so it must be the user's own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::Mode;
use rustix::thread::CapabilitySet;

use super::Privilege;
use super::frame::{self, Frame, INERT};
use crate::confine::privileges;
use crate::sys::fd_path;

/// Covers `lower` with an overlay whose changes stay on the scratch tmpfs, or returns `None` if it cannot.
pub fn cache(frame: &Frame, lower: BorrowedFd<'_>, name: &str, privilege: Privilege) -> io::Result<Option<OwnedFd>> {
    if !frame::is_dir(lower)? || rustix::fs::fstat(lower)?.st_uid != rustix::process::geteuid().as_raw() {
        return Ok(None);
    }
    let layer = |role: &str| {
        let name = format!("{name}-{role}");
        rustix::fs::mkdirat(&frame.scratch, &name, Mode::from(0o755))?;
        frame::open_path(frame.scratch.as_fd(), name)
    };
    let (upper, work) = (layer("upper")?, layer("work")?);
    let Ok(overlay) = mount([lower, upper.as_fd(), work.as_fd()], privilege)? else { return Ok(None) };
    frame::attach(overlay.as_fd(), lower, "")?;
    Ok(Some(overlay))
}

/// The outer error is about capabilities and is fatal. The inner one is the kernel's answer to the mount.
fn mount(layers: [BorrowedFd<'_>; 3], privilege: Privilege) -> io::Result<io::Result<OwnedFd>> {
    let [lower, upper, work] = layers.map(fd_path);
    let mut options = vec![("lowerdir", &*lower), ("upperdir", &upper), ("workdir", &work)];
    options.extend([("index", "off"), ("metacopy", "off")]);
    options.push(match privilege {
        Privilege::Privileged => ("redirect_dir", "on"),
        Privilege::Rootless => ("userxattr", ""),
    });
    // Without CHOWN, FSETID and SETFCAP, a copy-up can make nothing that the user could not.
    let mounter = CapabilitySet::SYS_ADMIN | CapabilitySet::DAC_OVERRIDE;
    privileges::raise_only(mounter).map_err(io::Error::other)?;
    let overlay = frame::new_mount("overlay", &options, INERT);
    privileges::raise_only(CapabilitySet::SYS_ADMIN).map_err(io::Error::other)?;
    Ok(overlay)
}
