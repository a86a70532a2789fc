//! Has a child of a sandbox's init perform one file operation.

use sandboxd_init::files::{Reply, Request};
use sandboxd_init::messages::Role;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::running::Instance;
use crate::limits;

impl Instance {
    pub async fn perform(&self, request: &Request) -> Result<Reply> {
        let step = "reach the sandbox";
        let child = self.init.start::<Request, Result<Reply>>(Role::Files).await.step(step)?;
        let exchange = async {
            child.channel.send(request, &[]).await.ok()?;
            child.channel.receive().await.ok()?
        };
        match tokio::time::timeout(limits::FILE_DEADLINE, exchange).await {
            Ok(Some((reply, _))) => reply,
            Ok(None) => {
                Err(Error::limit("the operation was cut short; the sandbox may be at its limit of memory or processes"))
            }
            Err(_) => {
                self.init.end(child.key).await;
                Err(Error::io("finish the file operation", rustix::io::Errno::TIMEDOUT)
                    .advise("its filesystem may be hung"))
            }
        }
    }
}
