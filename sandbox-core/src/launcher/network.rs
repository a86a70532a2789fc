//! Sets up a sandbox's own network namespace, which has a loopback interface and nothing else.

use std::io;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

/// The first interface of every network namespace.
const LOOPBACK: u32 = 1;

pub fn bring_up_loopback() -> Result<()> {
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    // `struct ifinfomsg`: family and type, index, flags, and which flags to change.
    let link = [[0; 4], LOOPBACK.to_ne_bytes(), up, up].concat();
    request(libc::RTM_NEWLINK, 0, &link).step("bring up the loopback interface")
}

/// Sends one routing request to the kernel and reads its verdict.
fn request(kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
    const HEADER: usize = size_of::<libc::nlmsghdr>();
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let length = ((HEADER + body.len()) as u32).to_ne_bytes();
    let flags = ((flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16).to_ne_bytes();
    let message = [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], body].concat();
    rustix::net::send(&socket, &message, SendFlags::empty())?;
    let mut reply = [0xff; HEADER + 4];
    rustix::net::recv(&socket, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        negative => Err(io::Error::from_raw_os_error(-negative)),
    }
}
