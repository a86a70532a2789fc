//! What is sensitive in a repository's own data, where the path of no changed file shows it.

use std::collections::BTreeSet;

use super::objects::Id;
use super::refs::Refs;
use crate::path::RelPath;

/// A file in a commit, or a ref.
pub struct Carried {
    /// From the workspace.
    pub path: RelPath,
    /// Why it is named, safe for a terminal.
    pub reason: String,
    /// The object that fixes its content.
    pub id: Option<Id>,
}

/// The refs under `refs/replace` that differ. With one, git checks out other content in the place of any object, a tracked
/// hook's among them. Case is ignored, as some filesystems do.
pub fn replacements(repository: &RelPath, old: &Refs, new: &Refs) -> Vec<Carried> {
    let is_replacement = |name: &&RelPath| name.names().nth(1).is_some_and(|it| it.eq_ignore_ascii_case(b"replace"));
    let names = [old, new].into_iter().flat_map(|refs| refs.loose.keys().chain(refs.packed.keys()));
    let differs = |name: &&RelPath| {
        let [old, new] = [old, new].map(|refs| (refs.exists(name), refs.symbolic.get(*name), refs.resolve(name)));
        old != new
    };
    let carried = |name: &RelPath| Carried {
        path: repository.concat(name),
        reason: "it changes what git checks out".into(),
        id: new.resolve(name).cloned(),
    };
    BTreeSet::from_iter(names.filter(is_replacement)).into_iter().filter(differs).map(carried).collect()
}
