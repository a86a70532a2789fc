//! The denials that are inferred: which rule is behind a command's own complaints, and the flag that lifts it.
//!
//! The complaints are untrusted text. They only choose which of the sandbox's rules is quoted. The paths in them are
//! looked up on the host, where a filesystem may be hung, so that is done on another thread and never waited out.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use sandboxd_policy::{self as policy, Grant, GrantKind, Rule, View};
use sandboxd_protocol::processes::{Denial, DenialKind};
use sandboxd_protocol::sandboxes::Enforced;
use sandboxd_protocol::spec::NetworkMode;
use sandboxd_protocol::values::Size;
use sandboxd_protocol::{Error, text};

use crate::instance::Instance;
use crate::{blocking, limits};

/// A disk with less room than this counts as full.
const LEAST_FREE_BYTES: u64 = 1 << 20;

/// How much of the end of a failed command's error output is examined.
pub const EXAMINED_BYTES: usize = 32 << 10;

/// How many of the words in one line are tried as paths.
const CANDIDATES: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Complaint {
    ReadOnly,
    Forbidden,
    Missing,
    NoProgram,
    NoSpace,
    NoNetwork,
    NotPermitted,
}

/// In lower case, as libc, shells and the usual runtimes word them.
const PHRASES: [(&str, Complaint); 21] = [
    ("read-only file", Complaint::ReadOnly),
    ("resource busy", Complaint::ReadOnly),
    ("permission denied", Complaint::Forbidden),
    ("command not found", Complaint::NoProgram),
    (": not found", Complaint::NoProgram),
    ("no such file", Complaint::Missing),
    ("directory nonexistent", Complaint::Missing),
    ("does not exist", Complaint::Missing),
    ("no space left", Complaint::NoSpace),
    ("network is unreachable", Complaint::NoNetwork),
    ("enetunreach", Complaint::NoNetwork),
    ("network unreachable", Complaint::NoNetwork),
    ("could not resolve", Complaint::NoNetwork),
    ("couldn't resolve", Complaint::NoNetwork),
    ("temporary failure in name resolution", Complaint::NoNetwork),
    ("temporary failure resolving", Complaint::NoNetwork),
    ("eai_again", Complaint::NoNetwork),
    ("operation not permitted", Complaint::NotPermitted),
    ("no new privileges", Complaint::NotPermitted),
    ("must be superuser", Complaint::NotPermitted),
    ("must be owned by uid 0", Complaint::NotPermitted),
];

const QUOTES: [char; 5] = ['\'', '"', '`', '‘', '’'];

/// Words in a `NotPermitted` line, and what no sandbox may do.
const ACTIONS: [(&[&str], &str, &str); 3] = [
    (&["sudo", "su"], "becoming root", "install what it needs on the host"),
    (
        &["unshare", "mount", "chroot", "bwrap", "namespace"],
        "making namespaces or mounts",
        "turn off the program's own sandbox",
    ),
    (&["chmod", "permissions", "mknod"], "making set-id files or devices", "leave out those bits, as in `chmod 00755`"),
];

/// What hints are made from. A thread that hangs keeps this, and not the sandbox.
struct Rules {
    view: Arc<View>,
    enforced: Enforced,
    /// The caller's `PATH`.
    search_path: Option<String>,
    state_dir: PathBuf,
}

/// For a command that failed, from the end of its error output.
pub async fn for_command(instance: &Instance, cwd: PathBuf, errors: Vec<u8>) -> Vec<Denial> {
    look_up(instance, move |rules, found| infer(rules, &cwd, &errors, found)).await
}

/// Adds the rule behind a file method's failure to its message, if a rule is behind it.
pub async fn for_file(instance: &Instance, path: String, error: Error) -> Error {
    let complaint = match error.errno.as_deref() {
        Some("EROFS" | "EBUSY") => Complaint::ReadOnly,
        Some("EACCES") => Complaint::Forbidden,
        Some("ENOENT") => Complaint::Missing,
        Some("ENOSPC") => Complaint::NoSpace,
        _ => return error,
    };
    advise(instance, error, move |rules| about_file(rules, &rules.view.workspace, &path, complaint)).await
}

/// The same for a directory that a command could not start in.
pub async fn for_directory(instance: &Instance, path: PathBuf, error: Error) -> Error {
    advise(instance, error, move |rules| unseen(rules, &path)).await
}

async fn advise(
    instance: &Instance,
    error: Error,
    find: impl FnOnce(&Rules) -> Option<Denial> + Send + 'static,
) -> Error {
    let denials = look_up(instance, |rules, found| find(rules).into_iter().for_each(found)).await;
    denials.into_iter().fold(error, |error, denial| error.advise(denial.hint))
}

/// Runs `work` on another thread, and returns what it has found by the deadline.
async fn look_up(instance: &Instance, work: impl FnOnce(&Rules, &dyn Fn(Denial)) + Send + 'static) -> Vec<Denial> {
    let rules = Rules {
        view: instance.view.clone(),
        enforced: instance.enforced.clone(),
        search_path: instance.caller_env.variables.get("PATH").cloned(),
        state_dir: instance.state_dir.clone(),
    };
    let (sender, found) = mpsc::channel();
    blocking::HINTS.run_within(limits::HINT_DEADLINE, move || work(&rules, &|denial| drop(sender.send(denial)))).await;
    found.try_iter().collect()
}

/// For a command that failed after it was let run only because it seemed read-only.
pub fn as_reader(errors: &[u8]) -> Option<Denial> {
    let errors = String::from_utf8_lossy(errors).to_lowercase();
    let hint = "it ran without asking because it seemed read-only, so it could neither write nor connect; \
        an `approval.allow` rule runs it with the sandbox's full rights";
    let is_refusal = |complaint| matches!(complaint, Complaint::ReadOnly | Complaint::Forbidden | Complaint::NoNetwork);
    let complains = PHRASES.iter().any(|(phrase, complaint)| is_refusal(*complaint) && errors.contains(phrase));
    complains.then(|| Denial {
        kind: DenialKind::File,
        target: "writing and connecting".to_owned(),
        hint: hint.to_owned(),
    })
}

fn infer(rules: &Rules, cwd: &Path, errors: &[u8], found: &dyn Fn(Denial)) {
    let mut given: Vec<String> = Vec::new();
    for line in String::from_utf8_lossy(errors).lines() {
        let lower = line.to_lowercase();
        let Some((_, complaint)) = PHRASES.iter().find(|(phrase, _)| lower.contains(phrase)) else { continue };
        // BusyBox writes "can't", whose apostrophe opens no quotation.
        let by_path =
            || candidates(&line.replace("n't ", "nt ")).find_map(|word| about_file(rules, cwd, word, *complaint));
        let denial = match complaint {
            Complaint::NoNetwork => no_network(rules),
            Complaint::NotPermitted => not_permitted(&lower),
            // After a redirection, the program does not know the path.
            Complaint::NoSpace if is_redirected(&lower) => {
                let target = "a redirected output";
                full_disk(rules, target).or_else(|| Some(private_directories_full(rules, target)))
            }
            Complaint::NoSpace => by_path().or_else(|| full_disk(rules, "a write")),
            _ => by_path(),
        };
        if let Some(denial) = denial.filter(|new| !given.contains(&new.hint)) {
            given.push(denial.hint.clone());
            found(denial);
        }
        if given.len() == limits::DENIALS {
            break;
        }
    }
}

/// The denial for a path that the host has and the sandbox does not show.
fn unseen(rules: &Rules, path: &Path) -> Option<Denial> {
    let path = policy::locate(path, Path::new("/"));
    let is_unseen = match rules.view.rule(&path) {
        Rule::Cover(cover) => cover.kind.hides(),
        Rule::Grant(grant) => grant.kind == GrantKind::Private,
        Rule::Nothing => true,
        Rule::Kernel => false,
    };
    // The parents of a grant are in the sandbox too.
    let is_parent = rules.view.grants.iter().any(|grant| grant.path.starts_with(&path));
    (is_unseen && !is_parent && path.symlink_metadata().is_ok()).then(|| file_denial(rules, &path, &path))
}

fn about_file(rules: &Rules, cwd: &Path, word: &str, complaint: Complaint) -> Option<Denial> {
    if complaint == Complaint::NoProgram && !word.contains('/') {
        let mut dirs = std::env::split_paths(rules.search_path.as_ref()?);
        let program =
            dirs.find_map(|dir| Some(dir.join(word)).filter(|program| program.is_absolute() && program.is_file()))?;
        return unseen(rules, &program).map(|_| file_denial(rules, &program, &policy::locate(&program, cwd)));
    }
    let path = policy::locate(Path::new(word), cwd);
    // A bare word is a file only if there is one of that name.
    let exists = path.symlink_metadata().is_ok();
    let parent = path.parent().filter(|_| word.contains('/') || complaint == Complaint::ReadOnly);
    // A flag has to name what exists.
    let nearest = if exists { &path } else { parent?.ancestors().find(|dir| dir.exists())? };
    let refused = match (complaint, rules.view.rule(&path)) {
        (Complaint::Missing | Complaint::NoProgram, _) if exists => return unseen(rules, &path),
        (Complaint::Missing, _) => return unseen(rules, parent?).map(|_| file_denial(rules, &path, nearest)),
        (Complaint::NoSpace, Rule::Grant(grant)) => return no_space(rules, grant, &path.to_string_lossy()),
        // The placeholder for a git worktree is read-only, also in a private directory.
        (Complaint::Forbidden, Rule::Grant(Grant { kind: GrantKind::Private, .. })) => {
            let worktree = nearest.ancestors().find(|dir| dir.join(".git").is_file())?;
            let flag = format!("--rw {}", text::quote(&worktree.to_string_lossy()));
            let hint = format!("the sandbox has only an empty placeholder for this git worktree; `{flag}` shows it");
            return unseen(rules, worktree).map(|denial| Denial { hint, ..denial });
        }
        (Complaint::ReadOnly | Complaint::Forbidden, Rule::Cover(_)) | (Complaint::ReadOnly, Rule::Nothing) => true,
        (Complaint::ReadOnly | Complaint::Forbidden, Rule::Grant(grant)) => {
            !grant.kind.is_writable() && !matches!(grant.kind, GrantKind::Private | GrantKind::Cache)
        }
        _ => false,
    };
    refused.then(|| file_denial(rules, &path, nearest))
}

fn file_denial(rules: &Rules, target: &Path, explained: &Path) -> Denial {
    let why = rules.view.explain(if explained == Path::new("/") { target } else { explained });
    let hint = why.hint.map_or(why.rule.clone(), |hint| format!("{}; {hint}", why.rule));
    Denial { kind: DenialKind::File, target: target.to_string_lossy().into_owned(), hint }
}

fn is_redirected(line: &str) -> bool {
    line.contains("standard output") || line.contains("write error")
}

/// For a write beneath `grant` that found no room.
fn no_space(rules: &Rules, grant: &Grant, target: &str) -> Option<Denial> {
    let hint = match grant.kind {
        GrantKind::Private | GrantKind::Cache => return Some(private_directories_full(rules, target)),
        GrantKind::Copy => format!(
            "a copy's changes are kept in the daemon's state directory, {}, whose disk is full; \
            make room there, or drop some changes with `sbx discard`",
            rules.state_dir.display()
        ),
        GrantKind::Workspace | GrantKind::Write => {
            format!("the host's disk that holds {} is full; make room there", grant.path.display())
        }
        _ => return None,
    };
    Some(Denial { kind: DenialKind::File, target: target.to_owned(), hint })
}

/// For a write to an unknown path: a disk of the host's that the sandbox can write to, and that is full now.
fn full_disk(rules: &Rules, target: &str) -> Option<Denial> {
    let is_full = |grant: &&Grant| {
        // The worker runs in its user's state directory.
        let disk = rustix::fs::statvfs(if grant.kind == GrantKind::Copy { Path::new(".") } else { &grant.path });
        disk.is_ok_and(|disk| {
            (disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < LEAST_FREE_BYTES)
                || (disk.f_files > 0 && disk.f_favail == 0)
        })
    };
    no_space(rules, rules.view.grants.iter().filter(|grant| grant.kind.is_writable()).find(is_full)?, target)
}

fn private_directories_full(rules: &Rules, target: &str) -> Denial {
    let size = Size::Bytes(rules.enforced.tmp);
    let hint = format!("/tmp and the other private directories hold {size} together; `--tmp-size` raises that");
    Denial { kind: DenialKind::File, target: target.to_owned(), hint }
}

fn no_network(rules: &Rules) -> Option<Denial> {
    let hint = "network.mode is `none`; `--allow HOST` lets it reach one host, and `--net host` all".to_owned();
    (rules.enforced.network == NetworkMode::None).then(|| Denial {
        kind: DenialKind::Network,
        target: "the network".to_owned(),
        hint,
    })
}

fn not_permitted(line: &str) -> Option<Denial> {
    let mentions =
        |words: &[&str]| line.split(|character: char| !character.is_alphanumeric()).any(|word| words.contains(&word));
    let (_, action, advice) = ACTIONS.iter().find(|(words, ..)| mentions(words))?;
    Some(Denial {
        kind: DenialKind::Syscall,
        target: (*action).to_owned(),
        hint: format!("no sandbox allows that, and no flag lifts it; {advice}"),
    })
}

/// What could be a path in a line of error output, likeliest first. The program's own name at the start is left out.
fn candidates(line: &str) -> impl Iterator<Item = &str> {
    let line = line
        .split_once(": ")
        .filter(|(_, rest)| rest.contains(": ") || rest.contains(QUOTES))
        .map_or(line, |(_, rest)| rest);
    let quoted = line.split(QUOTES).skip(1).step_by(2);
    let fields = line.rsplit(": ").skip(1).take(1).map(|field| field.trim_matches(QUOTES));
    let words = line
        .split_whitespace()
        .rev()
        .map(|word| word.trim_matches([':', ',', ';', '(', ')']).trim_matches(QUOTES))
        .filter(|word| word.contains(['/', '.']));
    let is_plausible = |word: &&str| {
        (word.starts_with('/') || !word.contains(' ') || line.contains(&format!("{word}'")))
            && text::escape(word) == *word
    };
    quoted
        .chain(fields)
        .chain(words)
        .filter(|word| !word.is_empty() && word.len() < libc::PATH_MAX as usize)
        .filter(is_plausible)
        .take(CANDIDATES)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_likeliest_path_comes_first() {
        let cases = [
            ("touch: cannot touch '/usr/a b': Read-only file system", "/usr/a b"),
            ("/bin/bash: line 1: /usr/a b: Read-only file system", "/usr/a b"),
            ("error: could not write config file .git/config: Device or resource busy", ".git/config"),
            ("PermissionError: [Errno 13] Permission denied: '.env'", ".env"),
            ("Error: EROFS: read-only file system, open '/etc/x'", "/etc/x"),
            ("mkdir: cannot create directory ‘/x’: Read-only file system", "/x"),
            ("open /srv/data: no such file or directory", "/srv/data"),
            ("sh: 1: cannot create out.txt: Read-only file system", "out.txt"),
            ("bash: line 1: tool: command not found", "tool"),
        ];
        for (line, path) in cases {
            assert_eq!(super::candidates(line).next(), Some(path), "{line}");
            assert!(super::candidates(line).all(|word| !word.starts_with(super::QUOTES)), "{line}");
        }
    }
}
