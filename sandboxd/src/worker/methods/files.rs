//! The Files methods. Each is done by a confined child of the sandbox's init, so it has exactly a command's rights.

use std::path::Path;

use sandbox_core::files::{Action as FileAction, Output, Reply, Request};
use sandbox_core::init::messages::Role;
use sandboxd_approval::{Action, Call};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::{
    FileContent, FileInfo, FileWritten, ListDir, Listing, MakeDir, MakeLink, MovePath, ReadFile, RemovePath, SetMode,
    StatPath, WriteFile,
};
use sandboxd_protocol::{Empty, Error, Method, Result};

use crate::bounds;
use crate::worker::blocking;
use crate::worker::client::Client;
use crate::worker::process::hint_for_file;
use crate::worker::sandbox::Instance;

/// Declares each handler, with the field that holds its `approval_id` if it writes.
macro_rules! handlers {
    ($($name:ident: $params:ty => $kind:ident($output:ty) $(, $approval_id:ident)?;)*) => {
        $(pub async fn $name(client: &Client, mut params: $params) -> Result<$output> {
            let (sandbox_id, approval_id) = (params.sandbox_id.take(), None $(.or(params.$approval_id.take()))?);
            match serve(client, <$params>::NAME, sandbox_id, approval_id, params.try_into()?).await? {
                Output::$kind(output) => Ok(output),
                _ => Err(Error::io("read the sandbox's answer", rustix::io::Errno::PROTO)),
            }
        })*
    };
}

handlers! {
    read_file: ReadFile => Content(FileContent);
    list_dir: ListDir => Listing(Listing);
    stat_path: StatPath => Info(FileInfo);
    write_file: WriteFile => Written(FileWritten), approval_id;
    make_dir: MakeDir => Done(Empty), approval_id;
    remove_path: RemovePath => Done(Empty), approval_id;
    move_path: MovePath => Done(Empty), approval_id;
    make_link: MakeLink => Done(Empty), approval_id;
    set_mode: SetMode => Done(Empty), approval_id;
}

async fn serve(
    client: &Client,
    method: &str,
    sandbox_id: Option<String>,
    approval_id: Option<String>,
    request: Request,
) -> Result<Output> {
    let (worker, sandbox) = (&client.worker, client.sandbox_or_default(sandbox_id.as_deref()).await?);
    let admitted = if request.writes() {
        // A move changes its destination above all, and the person is shown the rest as the call's input.
        let (path, input, options) = match &request.action {
            FileAction::Write(write) => {
                (&request.path, Some(&write.content), format!("{:?}", (write.mode, write.append, write.backup)))
            }
            FileAction::Move { to, overwrite } => (to, Some(&request.path), format!("{to:?} {overwrite}")),
            FileAction::MakeLink { target } => (&request.path, Some(target), String::new()),
            other => (&request.path, None, format!("{other:?}")),
        };
        let (scope, path, binding) =
            (sandbox.rule_scope(), String::from_utf8_lossy(path), [&request.path, options.as_bytes()].join(&0));
        let call = Call::new(Some(&sandbox.id), &scope, Action::File { method, path: &path });
        let call = Call { input: input.map(|input| &input[..]), binding: &binding, ..call };
        Some(worker.admit(&sandbox.approval, &call, approval_id.as_deref()).await?)
    } else {
        None
    };
    let result = async {
        let in_use = sandbox.enter(worker).await?;
        let error = match perform(&in_use.instance, &request).await {
            Ok(reply) => return Ok(reply.into()),
            Err(error) => error,
        };
        let (instance, path) = (in_use.instance.clone(), String::from_utf8_lossy(&request.path).into_owned());
        blocking(move || Err(hint_for_file(&instance, Path::new(&path), error))).await
    };
    let result: Result<Output> = result.await;
    if let Some(admitted) = admitted {
        admitted.end_with(result.as_ref().err());
        if let Some(copy) = &sandbox.copy {
            copy.check().await;
        }
    }
    result
}

async fn perform(instance: &Instance, request: &Request) -> Result<Reply> {
    let step = "reach the sandbox";
    let child = instance.init.start::<Request, Result<Reply>>(Role::Files).await.step(step)?;
    let exchange = async {
        child.channel.send(request, &[]).await.ok()?;
        child.channel.receive().await.ok()?
    };
    match tokio::time::timeout(bounds::FILE_DEADLINE, exchange).await {
        Ok(Some((reply, _))) => reply,
        Ok(None) => {
            Err(Error::limit("the operation was cut short; the sandbox may be at its limit of memory or processes"))
        }
        Err(_) => {
            instance.init.end(child.key).await;
            Err(Error::io("finish the file operation", rustix::io::Errno::TIMEDOUT)
                .advise("its filesystem may be hung"))
        }
    }
}
