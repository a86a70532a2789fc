//! Refuses the changes to a host's repository that would break it, or lose commits in a way that no ref can prevent.
//! No flag lifts these refusals.

use std::io;

use rustix::io::Errno;
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};

use super::objects::{Id, Objects};
use super::refs::{self, Refs};
use super::repository::{Kind, Repository};
use crate::entry::{Entry, Trees};
use crate::limits::MAX_REFS_BYTES;
use crate::path::RelPath;
use crate::view::View;

/// `after` has the changes that the apply takes, and `sandbox` all of them.
pub fn check_files(repository: &Repository, after: View, sandbox: View, trees: &mut Trees) -> Result<()> {
    match find(repository, after, sandbox, trees).map_err(|cause| read_error(&repository.path, cause))? {
        Some(cause) => Err(refusal(&repository.path, cause)),
        None => Ok(()),
    }
}

/// `old` are the host's refs, and `new` those that the apply would leave.
pub fn check_refs(repository: &RelPath, old: &Refs, new: &Refs, after: View, trees: &mut Trees) -> Result<()> {
    let head = refs::head();
    if old.exists(&head) && !new.exists(&head) {
        return Err(refusal(repository, "the sandbox's HEAD is damaged"));
    }
    check_objects(repository, old, new, after, trees)
}

/// Checks that the refs in `new` name objects that the host's repository will have.
pub fn check_objects(repository: &RelPath, old: &Refs, new: &Refs, after: View, trees: &mut Trees) -> Result<()> {
    if (&old.digits() | &new.digits()).len() > old.digits().len().max(1) {
        return Err(refusal(repository, "the sandbox changed its hash function"));
    }
    let objects = Objects::of(repository, after);
    match new.values().find(|(name, id)| old.value(name) != Some(id) && !objects.may_have(trees, id)) {
        Some((name, _)) => Err(refusal(repository, &format!("{name} names an object that neither side has"))),
        None => Ok(()),
    }
}

fn find(repository: &Repository, after: View, sandbox: View, trees: &mut Trees) -> io::Result<Option<&'static str>> {
    let part = |name: &str| repository.path.join(name.as_bytes());
    let mut changed_text = |name| match after.change(&part(name)) {
        Some(_) => after.read(trees, &part(name), &mut { MAX_REFS_BYTES }),
        None => Ok(None),
    };
    let (head, packed, shallow) = (changed_text("HEAD")?, changed_text("packed-refs")?, changed_text("shallow")?);
    let is_head = |text: &[u8]| text.starts_with(b"ref: refs/") || Id::parse(text.trim_ascii_end()).is_some();
    let (hosts, reftable) = (Objects::of(&repository.path, View::HOST), part("reftable"));
    let is_replaced = || after.changes_within(&repository.path).iter().any(|entry| entry.path == part("config"));
    // Git follows a link in the place of these files or among its refs, and we do not.
    let is_link = |entry: &&Entry| entry.applied().is_some_and(|new| new.kind == FileType::Symlink);
    let is_no_file =
        |name| after.change(&part(name)).and_then(Entry::applied).is_some_and(|new| new.kind != FileType::File);
    Ok(Some(if head.is_some_and(|text| !is_head(&text)) {
        "the sandbox's HEAD is damaged"
    } else if is_no_file("packed-refs") || packed.is_some_and(|text| refs::parse_packed(&text).is_none()) {
        "the sandbox's packed-refs is damaged"
    } else if is_no_file("shallow") || shallow.is_some_and(|text| !refs::is_sound_shallow(&text)) {
        "the sandbox's list of shallow commits is damaged"
    } else if after.changes_within(&part("refs")).iter().any(is_link) {
        "the sandbox put a link among its refs"
    } else if after.changes_within(&reftable).iter().any(|entry| entry.conflict) {
        "both sides changed its reftable; `merge` brings the sandbox's commits over as a branch"
    } else if after.change(&reftable).is_some_and(|entry| entry.was_dir() != entry.is_dir()) {
        "the sandbox changed the format of its refs"
    } else if after.change(&part("shallow")).is_some_and(|entry| entry.conflict) {
        "both sides changed the depth of its history"
    } else if cuts_history(&repository.path, &hosts, after, trees)? {
        "the sandbox made its history shallow, which `git fetch --unshallow` in the sandbox undoes"
    } else if repository.kind == Kind::Host
        && is_replaced()
        && hosts.is_partial(trees)?
        && !Objects::of(&repository.path, sandbox).is_partial(trees)?
    {
        "the sandbox replaced a partial clone, whose commits are whole only with its remote"
    } else {
        return Ok(None);
    }))
}

/// Whether `shallow` gains a commit that the host has, which hides that commit's parents.
fn cuts_history(repository: &RelPath, hosts: &Objects, after: View, trees: &mut Trees) -> io::Result<bool> {
    if after.change(&repository.join(b"shallow")).is_none() {
        return Ok(false);
    }
    let (old, new) = (refs::shallow(repository, View::HOST, trees)?, refs::shallow(repository, after, trees)?);
    Ok(new.difference(&old).any(|id| hosts.may_have(trees, id)))
}

pub fn refusal(repository: &RelPath, cause: &str) -> Error {
    Error::conflict(format!("applying could break {repository} or lose its commits, as {cause}"))
        .advise(advice(repository))
}

pub fn read_error(repository: &RelPath, cause: io::Error) -> Error {
    let error = match Errno::from_io_error(&cause) {
        Some(Errno::FBIG) => {
            Error::limit(format!("the refs and reflogs of {repository} are past {} MiB", MAX_REFS_BYTES >> 20))
        }
        _ => Error::io(format!("read the refs of {repository}"), cause),
    };
    error.advise(advice(repository))
}

pub fn advice(repository: &RelPath) -> String {
    format!(
        "to keep the host's, save the sandbox's commits with `git bundle create FILE --all` in the sandbox, discard \
         {repository} and apply the rest; to take the sandbox's, clone that bundle on the host"
    )
}
