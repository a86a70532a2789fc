//! The proxy helper's process: it confines itself, and then acts on each of the worker's messages.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use sandbox_core::helper::Unconfined;
use sandboxd_ipc::{Incoming, Json, Link, Peer};

use crate::limits;
use crate::messages::{ToProxy, WorkerLink};
use crate::proxy::Proxy;

/// Serves the worker until it closes the channel.
pub fn run(helper: Unconfined<'_>) -> io::Result<()> {
    let (runtime, descriptor_share) =
        (tokio::runtime::Builder::new_current_thread().enable_all().build()?, limits::descriptor_share());
    let (socket, _) = helper.confine()?;
    runtime.block_on(async {
        let (worker, proxy) = (Link::new(socket, Peer::Worker)?, Arc::new(OnceLock::new()));
        while let Some(incoming) = worker.receive().await {
            match (incoming, proxy.get()) {
                (Incoming::Message(ToProxy::Start(settings, reply), sockets), _) => {
                    let (start, proxy) =
                        (Proxy::start(worker.clone(), settings, sockets, descriptor_share), proxy.clone());
                    worker.serve(reply, async move { start.await.map(|started| drop(proxy.set(Arc::new(started)))) });
                }
                (Incoming::Message(message, fds), Some(proxy)) => handle(&worker, proxy.clone(), message, fds),
                (Incoming::Message(..) | Incoming::Unheard(_), _) => {}
            }
        }
        Ok(())
    })
}

fn handle(worker: &Arc<WorkerLink>, proxy: Arc<Proxy>, message: ToProxy, mut fds: Vec<OwnedFd>) {
    match message {
        ToProxy::Start(..) => {}
        ToProxy::Widen(rules, reply) => worker.serve(reply, async move { proxy.widen(rules).await }),
        ToProxy::Publish(numbers, reply) => worker.reply(reply, proxy.publish(numbers, fds.pop())),
        ToProxy::Unpublish(host_port, reply) => {
            proxy.unpublish(host_port);
            worker.reply(reply, ());
        }
        ToProxy::Fetch(Json(request), reply) => worker.serve(reply, async move { proxy.fetch(request).await }),
        ToProxy::FlushDenials(reply) => worker.serve(reply, async move { proxy.flush_denials().await }),
        ToProxy::Drain(reply) => worker.serve(reply, async move { proxy.drain().await }),
        ToProxy::Stop(reply) => worker.serve(reply, async move { proxy.stop().await }),
    }
}
