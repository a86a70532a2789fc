//! What a sandbox is: its names and its rules. This is stored beside the changes of a copy-on-write workspace, and
//! those of a lasting sandbox's own system.
//!
//! Rules that cannot be read never give way to defaults. The sandbox is then there for review, and does not start.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use sandboxd_layers::Metadata;
use sandboxd_policy::{self as policy, GrantKind, NamedGrant, Policy};
use sandboxd_protocol::approval::{Approval, Mode};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::secrets::Secret;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Result, text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::added::Added;

/// The length of a sandbox's id, in hexadecimal digits.
const ID_DIGITS: usize = 12;

pub struct Record {
    pub id: String,
    pub name: Option<String>,
    pub created_at: SystemTime,
    /// Its host path, or the usual path of a private one.
    pub workspace: String,
    places: Places,
    pub profile: String,
    /// Without the values of its secrets.
    pub spec: Arc<Spec>,
    pub approval: sandboxd_approval::Policy,
    /// A copy does not store it, since one that is taken up again has ended already.
    pub idle_timeout: Option<Duration>,
    /// Why its stored rules cannot be read. It then never starts.
    pub problem: Option<String>,
    /// What it has been given beyond `spec`.
    pub(super) added: Mutex<Added>,
    /// The paths whose change was sensitive in the copy that it starts with. Its own spec may not name them.
    pub(super) sensitive: Vec<String>,
}

/// Paths in the sandbox, where they are not the workspace's own.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Places {
    workspace: Option<String>,
    /// Where relative paths start, if that is not the workspace.
    start: Option<String>,
}

/// The rules are here in full, so that the changes can be applied when the profile's file is gone.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    spec: Spec,
    /// The name that it was asked for by.
    profile: Option<String>,
    approval: Approval,
    protect: Vec<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    added: BTreeSet<NamedGrant>,
    #[serde(default, skip_serializing_if = "Places::is_usual")]
    places: Places,
}

impl Places {
    fn of(policy: &Policy) -> Self {
        let (view, start) = (&policy.view, policy.plan.workspace.as_path());
        let (shown, text) = (view.inside(&view.workspace), |path: &Path| path.to_string_lossy().into_owned());
        Self {
            workspace: (shown != view.workspace).then(|| text(&shown)),
            start: (start != shown).then(|| text(start)),
        }
    }

    fn is_usual(&self) -> bool {
        *self == Self::default()
    }
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()[..ID_DIGITS].to_owned()
}

/// Whether `word` has the form of a sandbox's id.
pub fn is_id(word: &str) -> bool {
    word.len() == ID_DIGITS && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The `user` of a stored sandbox's spec.
pub(super) fn stored_user(metadata: &Metadata) -> Option<u32> {
    metadata.spec["spec"]["user"].as_u64()?.try_into().ok()
}

impl Record {
    pub fn new(
        name: Option<String>,
        idle_timeout: Option<Duration>,
        mut spec: Arc<Spec>,
        policy: &Policy,
    ) -> Result<Self> {
        // The policy has refused any value that is not of one of these.
        if !policy.secrets.declared.is_empty() {
            let spec = Arc::make_mut(&mut spec);
            spec.secret_values.clear();
            spec.caller_env.iter_mut().for_each(|variables| policy.secrets.remove_from(variables));
        }
        Ok(Self {
            id: new_id(),
            name,
            created_at: SystemTime::now(),
            workspace: policy.view.workspace.to_string_lossy().into_owned(),
            places: Places::of(policy),
            profile: policy.profile.name.clone(),
            spec,
            approval: sandboxd_approval::Policy::new(&policy.profile.approval())?,
            idle_timeout,
            problem: None,
            added: Mutex::default(),
            sensitive: Vec::new(),
        })
    }

    /// That of a new sandbox with the same rules, but for published ports, which only one can have.
    pub(super) fn fork(&self, name: Option<String>) -> Self {
        let (mut spec, added) = ((*self.spec).clone(), self.added.lock());
        added.apply(&mut spec);
        spec.network.publish.clear();
        Self {
            id: new_id(),
            name,
            created_at: SystemTime::now(),
            workspace: self.workspace.clone(),
            places: self.places.clone(),
            profile: self.profile.clone(),
            spec: Arc::new(spec),
            approval: self.approval.clone(),
            idle_timeout: self.idle_timeout,
            problem: self.problem.clone(),
            added: Mutex::new(Added { grants: added.grants.clone(), ..Added::default() }),
            sensitive: Vec::new(),
        }
    }

    /// What a person would type for it.
    pub fn label(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.id)
    }

    /// The workspace's path in the sandbox.
    pub fn shown_workspace(&self) -> &str {
        self.places.workspace.as_ref().unwrap_or(&self.workspace)
    }

    /// Where relative paths start in the sandbox.
    pub fn start_dir(&self) -> &str {
        self.places.start.as_deref().unwrap_or(self.shown_workspace())
    }

    /// The `cwd` of a command whose client is in `caller_dir`.
    pub fn directory(&self, caller_dir: Option<String>, cwd: Option<String>) -> Option<String> {
        let caller_dir = caller_dir.filter(|_| self.spec.workspace.is_some() && self.places.start.is_none());
        let below = caller_dir.as_ref().and_then(|dir| Path::new(dir).strip_prefix(&self.workspace).ok());
        let here = below.map(|below| Path::new(self.shown_workspace()).join(below).components().collect::<PathBuf>());
        let here = here.map(|here| here.to_string_lossy().into_owned());
        match (here, cwd) {
            (Some(here), Some(cwd)) if !Path::new(&cwd).starts_with("~") => {
                Some(Path::new(&here).join(cwd).to_string_lossy().into_owned())
            }
            (here, cwd) => cwd.or(here),
        }
    }

    /// What remembered answers belong to. Private workspaces all have one path, and are not one workspace.
    pub fn rule_scope(&self) -> String {
        if self.spec.workspace.is_some() { self.workspace.clone() } else { format!("sandbox:{}", self.id) }
    }

    /// The same for a sandbox that is made for one call. Its private workspace is as empty as the last one.
    pub fn fresh_rule_scope(&self) -> String {
        if self.spec.workspace.is_some() { self.rule_scope() } else { "sandbox:fresh".to_owned() }
    }

    /// For when the sandbox starts again or is forked, by when its profile's files or its image's name may mean something else.
    pub fn pin(&mut self, policy: &Policy) {
        let mut pinned = policy.profile.pin((*self.spec).clone());
        pinned.system.image = policy.system.as_ref().and_then(|system| Some(system.image.as_ref()?.id.clone()));
        // Its profile's files stay read-only, but in a copy, and where a grant names one.
        let is_protected = |path: &&Path| {
            policy.view.grant(path).is_none_or(|grant| grant.kind != GrantKind::Copy && grant.path != *path)
        };
        pinned
            .filesystem
            .protect
            .extend(policy.profile.paths().filter(is_protected).filter_map(|it| Some(it.to_str()?.to_owned())));
        // An optional secret that it has now is asked for again.
        let had = policy.secrets.declared.iter().filter(|(name, _)| policy.secrets.values.0.contains_key(*name));
        pinned.secrets.extend(had.map(|(name, secret)| (name.clone(), Secret { optional: false, ..secret.clone() })));
        self.spec = Arc::new(pinned);
    }

    /// What to store for a sandbox that is pinned, and the paths in its workspace whose change is sensitive.
    ///
    /// Of the caller's variables, only those that the sandbox uses go to the disk.
    pub fn store(&self, policy: &Policy) -> Result<(Metadata, Vec<String>)> {
        let merged = policy.profile.merged();
        let mut spec = (*self.spec).clone();
        spec.caller_env = spec.caller_env.map(|_| policy.variables_to_store());
        let workspace = &policy.view.workspace;
        let protected =
            merged.filesystem.protect.iter().filter_map(|written| policy.caller_env.expand(written, workspace));
        let protected = protected.chain(policy.profile.paths().map(Path::to_owned));
        // Where one is a link, it is the link's target that the host executes.
        let protected: BTreeSet<_> = protected.flat_map(|path| [policy::locate(&path, workspace), path]).collect();
        let protect = protected.iter().filter_map(|path| Some(path.strip_prefix(workspace).ok()?.to_str()?.to_owned()));
        let protect = Vec::from_iter(BTreeSet::from_iter(protect.chain(self.sensitive.iter().cloned())));
        let profile = Some(self.profile.clone());
        let stored = Stored {
            spec,
            profile,
            approval: merged.approval,
            protect,
            added: self.added.lock().grants.clone(),
            places: self.places.clone(),
        };
        let metadata = Metadata {
            id: self.id.clone(),
            name: self.name.clone(),
            workspace: self.workspace.clone(),
            created_ms: self.created_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
            spec: serde_json::to_value(&stored).step("store the sandbox's rules")?,
        };
        Ok((metadata, stored.protect))
    }

    /// The stored rules of `metadata`, with what has been added since.
    pub(super) fn store_added(&self, metadata: &Metadata) -> Result<Value> {
        const STEP: &str = "store the sandbox's rules";
        let mut stored = Stored::deserialize(&metadata.spec).step(STEP)?;
        let added = self.added.lock();
        added.apply(&mut stored.spec);
        stored.added.clone_from(&added.grants);
        serde_json::to_value(&stored).step(STEP)
    }

    /// The reverse of [`Self::store`].
    pub fn load(metadata: &Metadata) -> (Self, Vec<String>) {
        let Metadata { id, name, workspace, created_ms, spec } = metadata.clone();
        let (Stored { spec, profile, protect, added: grants, places, .. }, approval, problem) = read(&spec);
        let created_at = SystemTime::UNIX_EPOCH + Duration::from_millis(created_ms);
        let profile = profile.or_else(|| spec.profile.clone()).unwrap_or_else(|| "default".to_owned());
        let (spec, added) = (Arc::new(spec), Mutex::new(Added { grants, ..Added::default() }));
        (
            Self {
                id,
                name,
                created_at,
                workspace,
                places,
                profile,
                spec,
                approval,
                idle_timeout: None,
                problem,
                added,
                sensitive: Vec::new(),
            },
            protect,
        )
    }

    /// As [`Self::load`], for the record beside a copy's changes.
    pub fn load_copy(metadata: &Metadata) -> (Self, Vec<String>) {
        let (mut record, protect) = Self::load(metadata);
        let spec = Arc::make_mut(&mut record.spec);
        spec.workspace.get_or_insert_with(|| metadata.workspace.clone());
        spec.filesystem.copy_on_write = Some(true);
        (record, protect)
    }
}

/// The stored rules, or what a review needs of them and why the rest cannot be read.
///
/// If even those parts are lost, an apply or a discard asks a person first.
fn read(stored: &Value) -> (Stored, sandboxd_approval::Policy, Option<String>) {
    let checked = |stored: Stored| Ok((sandboxd_approval::Policy::new(&stored.approval)?, stored));
    let whole = Stored::deserialize(stored).map_err(|cause| text::suggest_known(&cause.to_string()));
    let cause = match whole.and_then(|stored| checked(stored).map_err(|error: sandboxd_protocol::Error| error.message))
    {
        Ok((approval, stored)) => return (stored, approval, None),
        Err(cause) => cause,
    };
    let protect = Vec::deserialize(&stored["protect"]).ok();
    let approval = Approval::deserialize(&stored["approval"]).ok().filter(|_| protect.is_some());
    let approval = approval.and_then(|approval| sandboxd_approval::Policy::new(&approval).ok());
    let salvaged = Stored {
        spec: Spec::default(),
        profile: Some(stored["profile"].as_str().unwrap_or_default().to_owned()),
        approval: Approval::default(),
        protect: protect.unwrap_or_default(),
        added: BTreeSet::new(),
        places: Places::default(),
    };
    let problem = format!("its stored rules are damaged or from a newer sandboxd ({})", text::shorten(&cause, 200));
    (salvaged, approval.unwrap_or_else(|| sandboxd_approval::Policy::without_rules(Mode::Ask)), Some(problem))
}
