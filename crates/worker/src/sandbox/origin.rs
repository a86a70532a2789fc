//! What a snapshot's files lie on: finding that for a sandbox, making a spec fit it, and checking that a sandbox does.
//! Nothing here does I/O.

use sandbox_core::plan::Plan;
use sandboxd_policy::profile::Profile;
use sandboxd_policy::{Context, GrantKind, View};
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result};
use sandboxd_snapshots::{Content, System};

/// What a sandbox is, with none of its files.
pub struct Outline {
    /// It has no layers.
    pub content: Content,
    pub has_copy: bool,
}

impl Outline {
    /// `spec` is pinned.
    pub fn new(spec: &Spec, (profile, plan, view): (&Profile, &Plan, &View), context: &Context) -> Result<Self> {
        let system = plan.system.as_ref().map(|_| {
            let (ids, root) = (context.ids.clone()?, profile.get(|file| file.system.root));
            let (image, ids) = (spec.system.image.clone(), (ids.root, ids.range));
            Result::Ok(System { image, root, packages_changed: None, ids, layers: Vec::new() })
        });
        let named_home = profile.get(|file| file.filesystem.named_home.clone());
        let direct = view.grants.iter().filter(|grant| grant.kind.writes_through()).map(|grant| &grant.path);
        let mut left_out =
            Vec::from_iter(direct.chain(view.writable_mounts()).map(|path| match *path == view.workspace {
                true => {
                    format!("the workspace {}, which is written directly (`--cow` makes it a copy)", path.display())
                }
                false => format!("{}, which is written directly", path.display()),
            }));
        left_out.extend(named_home.iter().map(|name| format!("the named home {name}, which sandboxes share")));
        let has_private_home = view.grant(&view.home).is_some_and(|grant| grant.kind == GrantKind::Private);
        let content = Content {
            workspace: spec.workspace.as_ref().map(|_| view.workspace.to_string_lossy().into_owned()),
            workspace_at: profile.get(|file| file.filesystem.workspace_at.clone()),
            user: spec.user,
            has_home: has_private_home || (spec.system.image.is_some() && named_home.is_none()),
            system: system.transpose()?,
            left_out,
            ..Content::default()
        };
        Ok(Self { content, has_copy: plan.has_copy() })
    }

    /// Fails unless the files of `saved` have their places in this sandbox.
    pub fn check_fit(&self, saved: &Content) -> Result<()> {
        let (here, workspace) = (&self.content, describe_workspace(saved, saved.copy.is_some()));
        let mismatch =
            |theirs: String, ours: String| Err(Error::conflict(format!("it is of {theirs}, and not of {ours}")));
        if describe_system(saved) != describe_system(here) {
            return mismatch(describe_system(saved), describe_system(here));
        }
        if saved.system.as_ref().map(|system| system.ids) != here.system.as_ref().map(|system| system.ids) {
            return Err(Error::conflict(
                "its files belong to other ids than you have now; go back to the group and the ranges in /etc/subuid and \
                /etc/subgid that it was made with",
            ));
        }
        if saved.has_workspace() && workspace != describe_workspace(here, self.has_copy) {
            return mismatch(workspace, describe_workspace(here, self.has_copy));
        }
        Ok(())
    }

    /// As [`Self::check_fit`], and fails if this sandbox has a workspace of its own that `saved` says nothing of.
    pub fn check_same(&self, saved: &Content) -> Result<()> {
        self.check_fit(saved)?;
        if !saved.has_workspace() && (self.has_copy || self.content.workspace.is_none()) {
            let ours = describe_workspace(&self.content, self.has_copy);
            return Err(Error::conflict(format!("it holds no workspace, and this sandbox has {ours}")));
        }
        Ok(())
    }
}

/// Fills in what `spec` leaves open, so that it has a place for the files of `saved`.
pub fn adapt(spec: &mut Spec, saved: &Content) {
    if saved.has_workspace() && (spec.workspace_is_fallback || spec.workspace.is_none()) {
        spec.workspace.clone_from(&saved.workspace);
    }
    if let Some(System { image, root, .. }) = &saved.system {
        spec.system.image = spec.system.image.take().or(image.clone());
        spec.system.root = spec.system.root.or(*root);
    }
    let filesystem = &mut spec.filesystem;
    filesystem.copy_on_write = filesystem.copy_on_write.or(saved.copy.as_ref().map(|_| true));
    filesystem.workspace_at = filesystem.workspace_at.take().or(saved.workspace_at.clone());
    spec.user = spec.user.or(saved.user);
}

fn describe_system(content: &Content) -> String {
    match &content.system {
        None => "a sandbox with no system of its own".to_owned(),
        Some(System { image: None, .. }) => "a copy of the host's system".to_owned(),
        Some(System { image: Some(id), .. }) => format!("the image {id}"),
    }
}

fn describe_workspace(content: &Content, is_copy: bool) -> String {
    match &content.workspace {
        None => "a private workspace".to_owned(),
        Some(path) if is_copy => format!("a copy of {path}"),
        Some(path) => format!("{path} itself"),
    }
}
