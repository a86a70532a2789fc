//! `sbx image pull`, `import`, `build`, `ls` and `rm`.

mod build;

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use sandboxd_client::Error;
use sandboxd_protocol::images::{Credentials, ImageInfo, Images, ImportImage, ListImages, Reference, RemoveImage};
use sandboxd_protocol::secrets::SecretValue;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{ErrorKind, Seconds};

use crate::context::Context;
use crate::pull::{self, login, writable};
use crate::{output, spec};

/// The longest tokens that registries take as passwords have a few KiB.
const PASSWORD_BYTES: u64 = 64 << 10;
/// Hexadecimal digits of an id that are shown, as in Docker.
const SHORT_ID: usize = 12;
/// The exit code after a failed `RUN`, as of `docker build`.
const STEP_FAILED: u8 = 1;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Fetch an image from a registry, with the login that Docker or podman has stored
    Pull(Pull),
    /// Store an OCI layout or archive, a `docker save` archive, a tar file of a root filesystem, or a directory
    Import(Import),
    /// Build an image from a Dockerfile. Each RUN is a sandbox, with no network unless you give it
    Build(Box<build::Build>),
    /// List your images
    Ls(Ls),
    /// Remove images, and the layers that no other has
    Rm(Rm),
}

#[derive(clap::Args)]
pub struct Pull {
    /// Such as debian:12, registry.example/team/app:1 or app@sha256:…
    name: String,
    /// Log in as this user, in place of a stored login
    #[arg(short, long, value_name = "USER", requires = "password_stdin")]
    username: Option<String>,
    /// Read that user's password from standard input
    #[arg(long, requires = "username")]
    password_stdin: bool,
    /// Give up after this long, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = spec::duration)]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Import {
    /// What to import
    #[arg(value_name = "FILE|DIR")]
    path: PathBuf,
    /// The name to store it under
    name: String,
    /// Give up after this long, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = spec::duration)]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Ls {
    /// Only the one with this name or id
    name: Option<String>,
}

#[derive(clap::Args)]
pub struct Rm {
    /// Names or ids
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

impl Command {
    pub fn run(self, context: &Context) -> Result<u8> {
        match self {
            Self::Pull(command) => command.run(context),
            Self::Import(command) => command.run(context),
            Self::Build(command) => match command.run(context) {
                Err(error) if error.downcast_ref().and_then(Error::kind) == Some(ErrorKind::StepFailed) => {
                    output::note(error.to_string());
                    Ok(STEP_FAILED)
                }
                built => report(context, &built?),
            },
            Self::Ls(command) => command.run(context),
            Self::Rm(command) => command.run(context),
        }
    }
}

impl Pull {
    fn run(self, context: &Context) -> Result<u8> {
        let name: Reference = self.name.parse()?;
        let given = self.username.map(read_password).transpose()?;
        let mut client = context.daemon.connect()?;
        let credentials = given.or_else(|| login::find(&name, || writable::safe_path(&mut client, default_spec())));
        report(context, &pull::pull(&mut client, &name, credentials, self.timeout.map(Seconds))?)
    }
}

impl Import {
    fn run(self, context: &Context) -> Result<u8> {
        let (path, timeout_secs) = (spec::anchored("import", &self.path)?, self.timeout.map(Seconds));
        report(context, &context.daemon.connect()?.call(&ImportImage { path, name: self.name, timeout_secs })?)
    }
}

impl Ls {
    fn run(self, context: &Context) -> Result<u8> {
        let listed = context.daemon.connect()?.call(&ListImages { name: self.name })?;
        if context.json {
            return output::json(&listed).map(|()| 0);
        }
        let rows = listed
            .images
            .iter()
            .map(|image| [short_name(image), short_id(image), output::bytes(image.size), image.stored_at.clone()]);
        output::table(["NAME", "ID", "SIZE", "STORED"], rows).map(|()| 0)
    }
}

impl Rm {
    /// One that cannot be removed does not keep the others.
    fn run(self, context: &Context) -> Result<u8> {
        let (mut client, mut removed, mut code) = (context.daemon.connect()?, Images::default(), 0);
        for name in self.names {
            match client.call(&RemoveImage { name }) {
                Ok(Images { images }) => removed.images.extend(images),
                Err(error) => code = output::fail(&error.into()),
            }
        }
        if context.json {
            return output::json(&removed).map(|()| code);
        }
        let say = |image| output::line(format!("removed {} ({})", short_name(image), short_id(image)));
        removed.images.iter().try_for_each(say).map(|()| code)
    }
}

fn read_password(username: String) -> Result<Credentials> {
    let text = io::read_to_string(io::stdin().take(PASSWORD_BYTES + 1)).context("read the password")?;
    ensure!(text.len() as u64 <= PASSWORD_BYTES, "standard input has more than a password; give it only that");
    let password = text.trim_end_matches(['\r', '\n']);
    ensure!(!password.is_empty(), "standard input is empty; pipe the password in");
    Ok(Credentials { username: Some(username), password: Some(SecretValue(password.to_owned())), identity_token: None })
}

/// As much of what `sbx run` would send from here as decides its profile.
fn default_spec() -> Spec {
    let workspace = writable::workspace_here().and_then(|dir| dir.into_os_string().into_string().ok());
    let mut env = spec::own_environment();
    env.extend(spec::profile_variable().ok().flatten());
    Spec { find_profile: true, workspace, caller_env: Some(env), ..Spec::default() }
}

fn report(context: &Context, image: &ImageInfo) -> Result<u8> {
    output::warn(&image.warnings);
    let line = format!("stored {} ({}, {})", short_name(image), short_id(image), output::bytes(image.size));
    if context.json { output::json(image) } else { output::line(line) }.map(|()| 0)
}

fn short_name(image: &ImageInfo) -> String {
    match image.name.parse::<Reference>() {
        Ok(name) => name.short(),
        Err(_) if image.name.is_empty() => "<none>".to_owned(),
        Err(_) => image.name.clone(),
    }
}

fn short_id(image: &ImageInfo) -> String {
    image.image_id.trim_start_matches("sha256:").chars().take(SHORT_ID).collect()
}
