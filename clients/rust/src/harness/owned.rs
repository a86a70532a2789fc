//! The sandbox that a test's handles and terminals share. It is destroyed when the last of them is dropped.

use std::sync::Arc;

use sandboxd_protocol::Method;
use sandboxd_protocol::sandboxes::{CreatedSandbox, DestroySandbox, UseSandbox};

use super::panic::or_panic;
use crate::{Client, Result};

type Connect = Arc<dyn Fn() -> Result<Client> + Send + Sync>;

pub struct OwnedSandbox {
    pub id: String,
    /// The sandbox is ephemeral, so it ends with this connection even if the test is killed.
    owner: Client,
    pub connect: Connect,
}

impl OwnedSandbox {
    /// `request` makes an ephemeral sandbox.
    #[track_caller]
    pub fn create(connect: Connect, request: &impl Method<Output = CreatedSandbox>) -> Self {
        let mut owner = or_panic("connect", connect());
        let id = or_panic("make a sandbox", owner.call(request)).sandbox_id;
        Self { id, owner, connect }
    }

    /// A new connection whose default sandbox is this one.
    #[track_caller]
    pub fn client(&self) -> Client {
        let mut client = or_panic("connect", (self.connect)());
        or_panic("use the sandbox", client.call(&UseSandbox { sandbox_id: self.id.clone(), ..UseSandbox::default() }));
        client
    }
}

impl Drop for OwnedSandbox {
    fn drop(&mut self) {
        // Closing the connection would end it too, but would not wait. It fails only if the sandbox is gone.
        let _ = self.owner.call(&DestroySandbox { sandbox_id: self.id.clone(), discard: true });
    }
}
