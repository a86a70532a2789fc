//! Has the daemon pull an image with the user's login, and shows how far it is.

pub mod login;
mod progress;
pub mod writable;

use sandboxd_client::{Client, Error, Result};
use sandboxd_protocol::connection::{Event, Subscribe};
use sandboxd_protocol::images::{Credentials, ImageInfo, PullImage, Reference};
use sandboxd_protocol::sandboxes::CreateSandbox;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Method, Seconds};

use self::progress::Bar;
use crate::{output, spec};

/// Where the parameters of a call have their spec: those of `attach`, of a command, and of `create_sandbox`.
const SPECS: [&str; 4] = ["/run/sandbox", "/shell/sandbox", "/sandbox", ""];

/// Makes a call that may start a sandbox. If its image is missing, this pulls that and repeats the call.
pub fn call<M: Method>(client: &mut Client, request: &M) -> Result<M::Output> {
    let name: Reference = match client.call(request) {
        Err(Error::Refused(sandboxd_protocol::Error { image: Some(name), .. })) => name.parse()?,
        result => return result,
    };
    pull_missing(client, &name, spec_in(request).unwrap_or_default())?;
    client.call(request)
}

/// Pulls an image that the daemon has asked for. `spec` is that of the call that needs it.
pub fn pull_missing(client: &mut Client, name: &Reference, spec: Spec) -> Result<()> {
    // Another machine's daemon must not get the login of any registry that it cares to name.
    let is_users_choice = spec.system.image.as_ref().is_some_and(|image| image.parse().as_ref() == Ok(name));
    let credentials = if is_users_choice || client.is_local() {
        login::find(name, || writable::safe_path(client, spec))
    } else {
        None
    };
    output::warn(&pull(client, name, credentials, None)?.warnings);
    Ok(())
}

pub fn pull(
    client: &mut Client,
    name: &Reference,
    credentials: Option<Credentials>,
    timeout_secs: Option<Seconds>,
) -> Result<ImageInfo> {
    output::note(format!("pulling {}", name.short()));
    let mut bar = Bar::on_terminal();
    if bar.is_some() {
        client.call(&Subscribe::default())?;
    }
    let request =
        PullImage { name: name.to_string(), credentials, caller_env: Some(spec::own_environment()), timeout_secs };
    let id = client.send(PullImage::NAME, &request)?;
    let answer = client.answer_watching(id, |event| match (event, &mut bar) {
        (Event::ImageProgress(progress), Some(bar)) if progress.name == request.name => bar.show(&progress),
        _ => {}
    });
    Ok(serde_json::from_str(answer?.get())?)
}

fn spec_in(request: &impl Method) -> Option<Spec> {
    let params = serde_json::to_value(request).ok()?;
    let spec = SPECS.into_iter().find_map(|at| params.pointer(at))?;
    // It has the keys of a spec, and more.
    serde_json::from_value(spec.clone()).ok().map(CreateSandbox::into_spec)
}
