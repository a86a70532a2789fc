//! Puts a sandbox's requests to the caller's SSH agent. The proxy helper has parsed them, and can reach no agent itself.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use sandbox_core::sys;
use sandboxd_egress::ssh_agent::AgentRequest;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use tokio::sync::Mutex;

use super::network_log::NetworkLog;
use crate::{blocking, limits};

/// The lock gives each sandbox one thread at most.
pub struct SshAgent(Result<Arc<Mutex<Arc<OwnedFd>>>>);

impl SshAgent {
    /// `socket` is from [`sandboxd_policy::Policy::ssh_agent`].
    pub fn new(socket: Result<Arc<OwnedFd>>) -> Self {
        Self(socket.map(|socket| Arc::new(Mutex::new(socket))))
    }

    /// A signature is in the audit log before it is made.
    pub async fn ask(&self, request: AgentRequest, log: &NetworkLog) -> Result<Vec<u8>> {
        let socket = self.0.clone()?.lock_owned().await;
        request.signing.iter().try_for_each(|signing| log.signature(signing.fingerprint(), &signing.purpose))?;
        let ask = move || {
            let mut agent = UnixStream::connect(sys::fd_path(socket.as_fd()))?;
            agent.set_read_timeout(Some(limits::SIGNATURE_DEADLINE))?;
            agent.set_write_timeout(Some(limits::SIGNATURE_DEADLINE))?;
            request.send(&mut agent)
        };
        let answer = blocking::SIGNATURES.run(ask).await?.step("ask your SSH agent");
        answer.map_err(|error| error.advise("if the agent has been restarted, start the sandbox again too"))
    }
}
