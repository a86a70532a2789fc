//! Finds the rule behind a complaint about a path. A flag is offered only if the host would let it work.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use sandboxd_policy::git::Repository;
use sandboxd_policy::{self as policy, CoverKind, Grant, GrantKind, Rule, flag};
use sandboxd_protocol::processes::{Denial, DenialKind};
use sandboxd_protocol::sandboxes::Access as Rights;

use super::complaints::Complaint;
use super::disks;
use super::rules::Rules;

/// How many entries of a read-only grant are looked at for a socket.
const ENTRIES: usize = 256;

/// The length of a script's first line that the kernel reads.
const FIRST_LINE_BYTES: u64 = 256;

pub fn about_file(rules: &Rules, cwd: &Path, word: &str, complaint: Complaint) -> Option<Denial> {
    if complaint == Complaint::NoProgram && !word.contains('/') {
        rules.enforced.image.is_none().then_some(())?;
        let mut dirs = std::env::split_paths(rules.search_path.as_ref()?);
        let program =
            dirs.find_map(|dir| Some(dir.join(word)).filter(|program| program.is_absolute() && program.is_file()))?;
        return unseen(rules, &program).or_else(|| unseen_interpreter(rules, &program));
    }
    let inside = cwd.join(word);
    let Some(written) = rules.view.on_host(&inside) else { return off_the_host(rules, &inside, complaint) };
    if complaint == Complaint::Busy {
        return pinned_link(rules, &written).or_else(|| about_file(rules, cwd, word, Complaint::ReadOnly));
    }
    let path = policy::locate(&written, cwd);
    // A bare word is a file only if there is one of that name.
    let found = path.symlink_metadata().ok();
    let parent = path.parent().filter(|_| word.contains('/') || complaint == Complaint::ReadOnly);
    // A flag has to name what exists.
    let nearest = if found.is_some() { &path } else { parent?.ancestors().find(|dir| dir.exists())? };
    match (complaint, rules.view.rule(&path)) {
        (Complaint::Missing | Complaint::NoProgram, _) if found.is_some() => {
            unseen(rules, &path).or_else(|| unseen_interpreter(rules, &path))
        }
        // The host has no such file either, so only a command that was to make it is helped.
        (Complaint::Missing, _) if is_unseen(rules, parent?) && rules.view.can_offer(nearest) => {
            let hint = format!("`{}` lets commands make files there", flag("--rw", nearest));
            can(nearest, Access::WRITE_OK).then(|| denial(rules, &path, nearest, Some(hint)))
        }
        (Complaint::NoSpace, Rule::Grant(grant)) => disks::no_space(rules, grant, &path.to_string_lossy()),
        (Complaint::Forbidden | Complaint::Unmapped, Rule::Grant(Grant { kind: GrantKind::Copy, .. })) => {
            others_file(rules, &path, nearest)
        }
        // The placeholder for a git worktree is read-only, also in a private directory.
        (Complaint::Forbidden, Rule::Grant(grant)) if !grant.kind.is_from_host() => {
            let worktree = nearest.ancestors().find(|dir| dir.join(".git").is_file() && is_unseen(rules, dir))?;
            let flag = flag("--rw", worktree);
            let hint = format!("the sandbox has only an empty placeholder for this git worktree; `{flag}` shows it");
            Some(with_hint(worktree, hint))
        }
        (Complaint::Forbidden, Rule::Grant(grant)) if found.is_some_and(|it| it.file_type().is_socket()) => {
            (!grant.kind.is_writable()).then(|| socket(&path))
        }
        (Complaint::ReadOnly | Complaint::Forbidden, Rule::Cover(cover)) if cover.kind.hides() => {
            // No flag can name what the host does not have.
            Some(if path.is_file() { explained(rules, &path, &path) } else { explained(rules, &path, &cover.path) })
        }
        (Complaint::ReadOnly | Complaint::Forbidden, Rule::Cover(_)) | (Complaint::ReadOnly, Rule::Nothing) => {
            Some(read_only(rules, &path, nearest))
        }
        (Complaint::ReadOnly | Complaint::Forbidden, Rule::Grant(grant)) => {
            (!grant.kind.is_writable() && !grant.kind.is_own()).then(|| read_only(rules, &path, nearest))
        }
        _ => None,
    }
}

/// For a path in an image or a mount, or where a workspace that has been moved would be.
fn off_the_host(rules: &Rules, path: &Path, complaint: Complaint) -> Option<Denial> {
    let why = rules.view.explain_inside(path, Path::to_owned);
    match (complaint, why.access) {
        (Complaint::NoSpace, Rights::Private) => Some(disks::system_full(rules, &why.target)),
        (Complaint::ReadOnly, Rights::Read) | (Complaint::Missing, Rights::None) => {
            Some(with_hint(path, [why.rule].into_iter().chain(why.hint).collect::<Vec<_>>().join("; ")))
        }
        _ => None,
    }
}

/// For a pinned link that a command tried to remove or replace. No flag is offered, since no grant allows that.
fn pinned_link(rules: &Rules, written: &Path) -> Option<Denial> {
    let link = policy::locate(written.parent()?, Path::new("/")).join(written.file_name()?);
    let hint = "filesystem.protect or filesystem.hide names a path through this link; change the link on the host";
    rules.view.pinned_links.contains(&link).then(|| with_hint(&link, hint.to_owned()))
}

/// The denial for a path that the host has and the sandbox does not show.
pub fn unseen(rules: &Rules, path: &Path) -> Option<Denial> {
    let real = policy::locate(path, Path::new("/"));
    let kind = real.symlink_metadata().ok()?.file_type();
    if matches!(rules.view.rule(&real), Rule::Kernel) {
        let is_offered =
            kind.is_char_device() && sandbox_core::plan::can_be_device(&real) && can(&real, Access::READ_OK);
        return (is_offered && !rules.view.devices.contains(&real)).then(|| explained(rules, path, &real));
    }
    match is_unseen(rules, &real) && can(&real, Access::READ_OK) {
        true if kind.is_socket() && rules.view.can_offer(&real) => Some(socket(&real)),
        is_unseen => is_unseen.then(|| explained(rules, path, &real)),
    }
}

/// For a refusal that names no path: a socket at the top of a read-only grant.
pub fn read_only_socket(rules: &Rules) -> Option<Denial> {
    rules.enforced.landlock.filter(|abi| *abi >= policy::limits::SOCKET_ABI && !rules.enforced.nested)?;
    let grants = rules.view.grants.iter().filter(|grant| grant.kind == GrantKind::Read && !grant.is_system);
    let mut paths = grants.flat_map(|grant| {
        let entries = grant.path.read_dir().into_iter().flatten().flatten().take(ENTRIES);
        [grant.path.clone()].into_iter().chain(entries.map(|entry| entry.path()))
    });
    let is_refused = |path: &PathBuf| {
        matches!(rules.view.rule(path), Rule::Grant(grant) if grant.kind == GrantKind::Read)
            && path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
    };
    paths.find(is_refused).map(|path| socket(&path))
}

/// The parts of the workspace's repository that are elsewhere, and that the sandbox does not show.
pub fn unseen_repository(rules: &Rules) -> Option<Denial> {
    let mut parts = Repository::of(&rules.view.workspace).unseen_parts(&rules.view);
    parts.retain(|(_, path)| rules.view.can_offer(path));
    let flags = Vec::from_iter(parts.iter().map(|(name, path)| flag(name, path))).join(" ");
    let hint =
        format!("the workspace's .git leads there, but that alone grants nothing; if it is yours, `{flags}` does");
    Some(with_hint(&parts.first()?.1, hint))
}

fn is_unseen(rules: &Rules, path: &Path) -> bool {
    let is_unseen = match rules.view.rule(path) {
        _ if rules.view.copy_of(path).is_some_and(|copy| copy.at == path && copy.left_out.is_empty()) => false,
        Rule::Cover(cover) => cover.kind.hides(),
        Rule::Grant(grant) => !grant.kind.is_from_host(),
        Rule::Nothing => true,
        Rule::Kernel => false,
    };
    // The parents of a grant are in the sandbox too.
    let is_parent = path == Path::new("/run") || rules.view.grants.iter().any(|grant| grant.path.starts_with(path));
    is_unseen && !is_parent
}

/// The kernel blames a script for the interpreter that its first line names.
fn unseen_interpreter(rules: &Rules, script: &Path) -> Option<Denial> {
    let (script, mut start) = (policy::locate(script, Path::new("/")), Vec::new());
    let is_shown = matches!(rules.view.rule(&script), Rule::Grant(grant) if grant.kind.is_from_host());
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).clone();
    let file = (is_shown && script.is_file()).then(|| file.open(&script).ok())??;
    file.take(FIRST_LINE_BYTES).read_to_end(&mut start).ok()?;
    let start = String::from_utf8_lossy(start.strip_prefix(b"#!")?).into_owned();
    let interpreter = Path::new(start.split_whitespace().next()?);
    // It needs its libraries too, and is often a link to a program that is shown.
    let dir = interpreter.parent().filter(|_| interpreter.is_absolute() && interpreter.exists())?;
    unseen(
        rules,
        dir.parent().filter(|prefix| dir.ends_with("bin") && rules.view.can_offer(prefix)).unwrap_or(interpreter),
    )
}

/// For a change to `path` that was refused. `nearest` is the last part of it that the host has.
fn read_only(rules: &Rules, path: &Path, nearest: &Path) -> Denial {
    let view = &rules.view;
    let granted = match view.rule(nearest) {
        Rule::Cover(cover) if matches!(cover.kind, CoverKind::Protect | CoverKind::Filtered) => {
            return explained(rules, path, nearest);
        }
        Rule::Nothing | Rule::Kernel => Some(nearest).filter(|dir| view.can_offer(dir) && is_unseen(rules, dir)),
        _ => view.to_make_writable(nearest),
    };
    let is_protected = matches!(view.rule(nearest), Rule::Cover(_));
    let hint = match granted {
        _ if !is_protected && !can(nearest, Access::WRITE_OK) => {
            Some("you cannot change it on the host either".to_owned())
        }
        Some(granted) => Some(format!("`{}` lifts that", flag("--rw", granted))),
        None if path != nearest && view.can_offer(path) => {
            Some(format!("make it on the host first, and add `{}`", flag("--rw", path)))
        }
        None => None,
    };
    denial(rules, path, if nearest == Path::new("/") { path } else { nearest }, hint)
}

/// To change a file, a copy has to copy it and its directories with their owners, and it can give only the user's own.
fn others_file(rules: &Rules, path: &Path, nearest: &Path) -> Option<Denial> {
    let own = match rustix::process::geteuid().is_root() {
        true => rules.view.workspace.metadata().map(|top| (top.uid(), top.gid())).ok()?,
        false => (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
    };
    let mut parts = nearest.ancestors().take_while(|part| *part != rules.view.workspace);
    let part = parts.find(|part| part.symlink_metadata().is_ok_and(|found| (found.uid(), found.gid()) != own))?;
    let hint = format!(
        "a copy can change only what has your own user and group, and {} does not; run without --cow, or change its \
        owner on the host",
        part.display()
    );
    Some(with_hint(path, hint))
}

fn socket(path: &Path) -> Denial {
    with_hint(path, format!("a socket of the host's needs a writable grant; `{}` gives that", flag("--rw", path)))
}

fn can(path: &Path, access: Access) -> bool {
    rustix::fs::access(path, access).is_ok()
}

/// With the rule for `ruled`, and the way out that `sbx why` gives for it.
fn explained(rules: &Rules, target: &Path, ruled: &Path) -> Denial {
    denial(rules, target, ruled, rules.view.explain(ruled).hint)
}

fn denial(rules: &Rules, target: &Path, ruled: &Path, way_out: Option<String>) -> Denial {
    let rule = rules.view.explain(ruled).rule;
    with_hint(target, way_out.map_or(rule.clone(), |way_out| format!("{rule}; {way_out}")))
}

fn with_hint(target: &Path, hint: String) -> Denial {
    Denial { kind: DenialKind::File, target: target.to_string_lossy().into_owned(), hint }
}
