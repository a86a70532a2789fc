//! `sbx port`: publishes and closes ports of a live sandbox. `sbx ls` shows them.

use anyhow::Result;
use sandboxd_protocol::network::{PublishPort, UnpublishPort};

use crate::context::Context;
use crate::output;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Publish or close a port of a live sandbox
    #[command(subcommand)]
    Port(Action),
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Publish a port on the host's 127.0.0.1, and print its address
    Add {
        /// An id or a name
        sandbox: String,
        /// A HOSTPORT of 0 picks a free one
        #[arg(value_name = "[HOSTPORT:]PORT", value_parser = ports)]
        ports: (u16, u16),
    },
    /// Close a published port
    Rm {
        /// An id or a name
        sandbox: String,
        #[arg(value_name = "HOSTPORT", value_parser = ports)]
        ports: (u16, u16),
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result<u8> {
        let Self::Port(action) = self;
        let mut client = context.daemon.connect()?;
        match action {
            Action::Add { sandbox, ports: (host_port, port) } => {
                let request = PublishPort { port, host_port: Some(host_port), sandbox_id: Some(sandbox) };
                let published = client.call(&request)?;
                if context.json {
                    output::json(&published)?;
                } else {
                    output::line(format!("127.0.0.1:{}", published.host_port))?;
                }
            }
            Action::Rm { sandbox, ports: (host_port, _) } => {
                let closed = client.call(&UnpublishPort { host_port, sandbox_id: Some(sandbox) })?;
                if context.json {
                    output::json(&closed)?;
                }
            }
        }
        Ok(0)
    }
}

fn ports(word: &str) -> Result<(u16, u16), &'static str> {
    let (host_port, port) = word.split_once(':').unwrap_or((word, word));
    host_port.parse().ok().zip(port.parse().ok()).ok_or("write a port or HOSTPORT:PORT, as in 8080:3000")
}
