//! Settles who gets a spare launcher: its worker, to run a command, or the supervisor, to kill it and make room.
//!
//! Both hold one socket with one byte in it. Whoever reads that byte has won, and neither waits for the other.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

pub struct Claim(OwnedFd);

impl Claim {
    /// The supervisor's, and a descriptor for the worker's.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        // The sending end closes here, so the worker cannot queue anything for the supervisor to read or close.
        let (sender, socket) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        rustix::io::write(sender, &[0])?;
        Ok((Self(socket.try_clone()?), socket))
    }

    /// Whether this side was first.
    pub fn win(self) -> bool {
        rustix::net::recv(self.0, &mut [0], RecvFlags::DONTWAIT).is_ok_and(|(count, _)| count == 1)
    }
}

impl From<OwnedFd> for Claim {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

#[cfg(test)]
mod tests {
    use super::Claim;

    #[test]
    fn only_the_first_side_wins() {
        let (supervisor, worker) = Claim::pair().unwrap();
        assert_eq!([Claim::from(worker).win(), supervisor.win()], [true, false]);
        let (supervisor, worker) = Claim::pair().unwrap();
        assert_eq!([supervisor.win(), Claim::from(worker).win()], [true, false]);
    }
}
