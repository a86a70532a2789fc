//! Decides a sandbox's own system: an image or a copy of the host's, with the files that are generated in it.

pub mod host;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandbox_core::plan::{HOSTNAME, InsidePath, MountKind, Privilege};
use sandbox_core::system::{Base, Durability, Generated, GeneratedKind, InsideIds, System};
use sandboxd_images::store::{self, Held};
use sandboxd_protocol::images::Reference;
use sandboxd_protocol::spec::NetworkMode;
use sandboxd_protocol::{Error, Result, text};

use crate::context::Context;
use crate::generated;
use crate::placed::Placed;
use crate::profile::Profile;
use crate::stored::STATE;
use crate::view::{GrantKind, SystemKind, TEMPORARY, View};

/// Keeps apt from checking that it has become another user, where users are emulated.
const APT_SETTINGS: (&str, &str) = ("/etc/sandboxd-apt.conf", "APT::Sandbox::User \"root\";\n");

/// What a profile asks for, and this daemon can give.
#[derive(Debug, Clone)]
pub struct OwnSystem {
    pub ids: InsideIds,
    /// `None` for a copy of the host's. A policy that is kept holds none.
    pub image: Option<Arc<Held>>,
    /// Whom commands run as, unless they name a user.
    pub user: String,
}

/// The generated files and the whiteouts, as they are collected.
#[derive(Default)]
pub(crate) struct Files {
    generated: BTreeMap<PathBuf, GeneratedKind>,
    hidden: BTreeSet<PathBuf>,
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
        InsidePath::new(&dir).is_ok().then_some(dir)
    }

    /// The variables that the system itself sets.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let of_image = self.image.iter().flat_map(|image| &image.env).filter_map(|entry| entry.split_once('='));
        let for_apt = self.ids.range.is_none().then_some(("APT_CONFIG", APT_SETTINGS.0));
        let usable = of_image.chain(for_apt).filter(|(name, value)| crate::check_variable(name, value).is_ok());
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

    /// Takes out of `placed` all that is part of the system instead of a mount.
    pub(crate) fn plan(
        &self,
        view: &View,
        placed: &mut Vec<Placed>,
        mut files: Files,
        network: NetworkMode,
        disk: Option<u64>,
    ) -> Result<System> {
        let is_copied = |path: &Path| view.grant(path).is_some_and(|grant| grant.kind == GrantKind::SystemCopy);
        // A private directory in a grant must go on hiding the host's.
        let is_in_system = |path: &Path| {
            path != Path::new("/dev/shm") && path.parent().is_some_and(|it| is_copied(it) || !view.is_from_host(it))
        };
        let is_taken = |Placed { origin, at, kind, .. }: &mut Placed| match kind {
            MountKind::Private if origin == at => is_in_system(origin),
            MountKind::Private => *origin == view.workspace && !view.is_from_host(origin),
            _ => origin == at && is_copied(origin),
        };
        for Placed { origin, at, kind, .. } in placed.extract_if(.., is_taken) {
            match kind {
                MountKind::Private if self.image.is_none() => {
                    let is_shared = TEMPORARY.iter().any(|dir| at == Path::new(dir));
                    files.hidden.extend(at.parent().is_some_and(is_copied).then(|| at.clone()));
                    files
                        .generated
                        .insert(at, GeneratedKind::Directory { mode: if is_shared { 0o1777 } else { 0o755 } });
                }
                // Whoever the image's user is, an empty workspace is to be theirs to write.
                MountKind::Private if origin == view.workspace && self.working_dir().as_ref() != Some(&at) => {
                    files.generated.insert(at, GeneratedKind::Directory { mode: 0o777 });
                }
                MountKind::Replace(content) => {
                    _ = files.generated.insert(at, GeneratedKind::File { mode: 0o644, content })
                }
                MountKind::Redirect(target) => files.link(&at, target.as_path()),
                MountKind::Hide => _ = files.hidden.insert(at),
                _ => {}
            }
        }
        generated::network_files(network).into_iter().for_each(|(path, text)| files.write(path, 0o644, text));
        files.write("/etc/hostname", 0o644, format!("{HOSTNAME}\n"));
        if self.ids.range.is_none() {
            files.write(APT_SETTINGS.0, 0o644, APT_SETTINGS.1.to_owned());
        }
        let base = match &self.image {
            Some(image) => Base::Image(image.layers.clone()),
            None => Base::Host(host::complete(view, &mut files)?),
        };
        let generated = files.generated.into_iter().map(|(at, kind)| Ok(Generated { at: InsidePath::new(&at)?, kind }));
        Ok(System {
            base,
            generated: generated.collect::<Result<_>>()?,
            hidden: files.hidden.iter().map(|path| InsidePath::new(path)).collect::<Result<_>>()?,
            disk,
            durability: Durability::Volatile,
        })
    }
}

impl Files {
    pub fn link(&mut self, at: impl AsRef<Path>, target: impl AsRef<Path>) {
        let target = target.as_ref().as_os_str().as_bytes().to_vec().into();
        self.generated.insert(at.as_ref().to_owned(), GeneratedKind::Link { target });
    }

    fn write(&mut self, at: &str, mode: u32, text: String) {
        self.generated.insert(at.into(), GeneratedKind::File { mode, content: text.into_bytes().into() });
    }

    /// An empty one, whatever the base has there.
    fn replace_directory(&mut self, at: &Path, mode: u32) {
        self.hidden.insert(at.to_owned());
        self.generated.insert(at.to_owned(), GeneratedKind::Directory { mode });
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
