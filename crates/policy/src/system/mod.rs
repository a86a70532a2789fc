//! Decides a sandbox's own system: an image or a copy of the host's.

pub mod host;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandbox_core::plan::{InsidePath, Privilege};
use sandbox_core::system::InsideIds;
use sandboxd_images::store::{self, Held};
use sandboxd_protocol::images::Reference;
use sandboxd_protocol::{Error, Result, text};

use crate::context::Context;
use crate::environment::check_variable;
use crate::profile::Profile;
use crate::stored::STATE;
use crate::view::{SystemKind, View};

/// Keeps apt from checking that it has become another user, where users are emulated.
pub(crate) const APT_SETTINGS: (&str, &str) = ("/etc/sandboxd-apt.conf", "APT::Sandbox::User \"root\";\n");

/// The files that the sandbox of a build's command has in place of the image's.
pub const GENERATED_IN_A_BUILD: [&str; 4] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf", APT_SETTINGS.0];

/// What a profile asks for, and this daemon can give.
#[derive(Debug, Clone)]
pub struct OwnSystem {
    pub ids: InsideIds,
    /// `None` for a copy of the host's. A policy that is kept holds none.
    pub image: Option<Arc<Held>>,
    /// Whom commands run as, unless they name a user.
    pub user: String,
}

impl OwnSystem {
    pub(crate) fn choose(profile: &Profile, context: &Context, warnings: &mut Vec<String>) -> Result<Option<Self>> {
        let (name, root) = (profile.get(|file| file.system.image.clone()), profile.get(|file| file.system.root));
        let refuse = |key, error| Err(profile.blame(key, error));
        let image = match (name, root) {
            (None, None | Some(false)) => return Ok(None),
            (Some(_), Some(false)) => {
                return refuse("root", Error::invalid("an image always has a root user; leave out `root = false`"));
            }
            (Some(name), _) => Some(open_image(&name, context).map_err(|error| profile.blame(&name, error))?),
            (None, Some(true)) => None,
        };
        let ids = context.ids.clone()?;
        if image.is_none() && (context.privilege == Privilege::Rootless || ids.range.is_none()) {
            return refuse(
                "root",
                Error::unsupported(
                    "`--root` on the host's system needs a daemon that runs as root and has ids to spare, since only that \
                    can make root's files yours inside; use `--image NAME`",
                ),
            );
        }
        let named = image.as_ref().and_then(|image| image.user.clone()).filter(|_| root.is_none());
        let mut user = named.filter(|user| !is_root(user));
        if ids.range.is_none() {
            let instead = user
                .take()
                .map(|user| format!(", so commands do not run as the image's `{}`", text::shorten(&user, 64)));
            warnings.push(format!(
                "the image has no user but root{}, and a change of user or owner does nothing; a rootless daemon needs a \
                range in /etc/subuid and /etc/subgid, and the programs of the `uidmap` package",
                instead.unwrap_or_default()
            ));
        }
        Ok(Some(Self { ids, image, user: user.unwrap_or_else(|| "0".to_owned()) }))
    }

    pub(crate) fn kind(&self) -> SystemKind {
        if self.image.is_some() { SystemKind::Image } else { SystemKind::HostCopy }
    }

    /// Where the image has its commands start.
    pub(crate) fn working_dir(&self) -> Option<PathBuf> {
        let dir = crate::paths::normalise(&Path::new("/").join(self.image.as_ref()?.working_dir.as_ref()?));
        // With none, the sandbox would get a `/workspace`, and so might the build's layer. Every system has `/etc`.
        InsidePath::new(&dir).is_ok().then_some(dir).or_else(|| self.is_for_a_build().then(|| "/etc".into()))
    }

    /// Whether its changes are to become a layer of an image.
    pub(crate) fn is_for_a_build(&self) -> bool {
        self.image.as_ref().is_some_and(|image| image.is_draft)
    }

    /// The variables that the system itself sets.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let of_image = self.image.iter().flat_map(|image| &image.env).filter_map(|entry| entry.split_once('='));
        let for_apt = self.ids.range.is_none().then_some(("APT_CONFIG", APT_SETTINGS.0));
        let usable = of_image.chain(for_apt).filter(|(name, value)| check_variable(name, value).is_ok());
        usable.map(|(name, value)| (name.to_owned(), value.to_owned()))
    }

    /// A warning if commands will find that they cannot write to the workspace.
    pub(crate) fn check_user(&self, view: &View) -> Option<String> {
        let is_writable = view.grant(&view.workspace).is_some_and(|grant| grant.kind.is_writable());
        (is_writable && !is_root(&self.user)).then(|| {
            format!(
                "the image's commands run as `{}`, and inside the workspace is root's; add `--root` to write to it",
                text::shorten(&self.user, 64)
            )
        })
    }
}

/// Whether a user is named as the one that every system has.
pub fn is_root(user: &str) -> bool {
    user.split(':').all(|part| matches!(part, "" | "0" | "root"))
}

/// It does not block.
pub(crate) fn open_image(name: &str, context: &Context) -> Result<Arc<Held>> {
    let image = store::open(Path::new(STATE), name, &context.ids.clone()?)?;
    image.map(Arc::new).ok_or_else(|| match name.parse::<Reference>() {
        Ok(_) => Error::image_missing(name),
        // An id cannot be pulled.
        Err(_) => Error::not_found(format!("there is no image {name}; `sbx image ls` lists them")),
    })
}
