//! Works out what the sandbox refused a command: from the kernel's counters, and from the command's own complaints.
//!
//! The complaints are untrusted text. They only choose which of the sandbox's rules is quoted.

use std::path::Path;

use sandbox_core::policy::{self, GrantKind, Rule};
use sandboxd_protocol::processes::{Denial, DenialKind};
use sandboxd_protocol::spec::NetworkMode;
use sandboxd_protocol::values::Size;
use sandboxd_protocol::{Error, text};

use crate::bounds;
use crate::worker::sandbox::{Counts, Instance};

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

pub fn observed(instance: &Instance, before: Counts, after: Counts) -> Vec<Denial> {
    let memory = (after.killed_for_memory > before.killed_for_memory).then(|| {
        let limit = Size::Bytes(instance.enforced.memory.unwrap_or_default());
        let hint = format!("a process was killed at the sandbox's memory limit of {limit}; `--memory` raises it");
        Denial { kind: DenialKind::Memory, target: limit.to_string(), hint }
    });
    let pids = (after.refused_forks > before.refused_forks).then(|| pids(instance));
    memory.into_iter().chain(pids).chain(instance.network.refused_since(before.refused_connections)).collect()
}

pub fn pids(instance: &Instance) -> Denial {
    let limit = instance.enforced.pids.map_or_else(|| "the machine's limit".to_owned(), |limit| limit.to_string());
    let hint = format!("the sandbox reached its limit on processes and threads, {limit}; `--pids` raises it");
    Denial { kind: DenialKind::Pids, target: limit, hint }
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

/// This looks at the host's files, so it can block.
pub fn inferred(instance: &Instance, cwd: &Path, errors: &[u8]) -> Vec<Denial> {
    let mut denials: Vec<Denial> = Vec::new();
    for line in String::from_utf8_lossy(errors).lines() {
        let lower = line.to_lowercase();
        let Some((_, complaint)) = PHRASES.iter().find(|(phrase, _)| lower.contains(phrase)) else { continue };
        let denial = match complaint {
            Complaint::NoNetwork => no_network(instance),
            Complaint::NotPermitted => not_permitted(&lower),
            // After a redirection, the program does not know the path.
            Complaint::NoSpace if is_redirected(&lower) => Some(no_space(instance, "a redirected output".to_owned())),
            // BusyBox writes "can't", whose apostrophe opens no quotation.
            _ => candidates(&line.replace("n't ", "nt ")).find_map(|word| about_file(instance, cwd, word, *complaint)),
        };
        denials.extend(denial.filter(|new| denials.iter().all(|known| known.hint != new.hint)));
        if denials.len() == bounds::DENIALS {
            break;
        }
    }
    denials
}

/// Adds the rule behind a file method's failure to its message, if a rule is behind it. This can block.
pub fn hint_for_file(instance: &Instance, path: &Path, error: Error) -> Error {
    let complaint = match error.errno.as_deref() {
        Some("EROFS" | "EBUSY") => Complaint::ReadOnly,
        Some("EACCES") => Complaint::Forbidden,
        Some("ENOENT") => Complaint::Missing,
        Some("ENOSPC") => Complaint::NoSpace,
        _ => return error,
    };
    let denial = about_file(instance, &instance.view.workspace, &path.to_string_lossy(), complaint);
    denial.into_iter().fold(error, |error, denial| error.advise(denial.hint))
}

/// The denial for a path that the host has and the sandbox does not show.
pub fn unseen(instance: &Instance, path: &Path) -> Option<Denial> {
    let path = policy::locate(path, Path::new("/"));
    let is_unseen = match instance.view.rule(&path) {
        Rule::Cover(cover) => cover.kind.hides(),
        Rule::Grant(grant) => grant.kind == GrantKind::Private,
        Rule::Nothing => true,
        Rule::Kernel => false,
    };
    // The parents of a grant are in the sandbox too.
    let is_parent = instance.view.grants.iter().any(|grant| grant.path.starts_with(&path));
    (is_unseen && !is_parent && path.symlink_metadata().is_ok()).then(|| file_denial(instance, &path, &path))
}

fn about_file(instance: &Instance, cwd: &Path, word: &str, complaint: Complaint) -> Option<Denial> {
    if complaint == Complaint::NoProgram && !word.contains('/') {
        let mut dirs = std::env::split_paths(instance.surroundings.variables.get("PATH")?);
        let program =
            dirs.find_map(|dir| Some(dir.join(word)).filter(|program| program.is_absolute() && program.is_file()))?;
        return unseen(instance, &program).map(|_| file_denial(instance, &program, &policy::locate(&program, cwd)));
    }
    let path = policy::locate(Path::new(word), cwd);
    // A bare word is a file only if there is one of that name.
    let exists = path.symlink_metadata().is_ok();
    let parent = path.parent().filter(|_| word.contains('/') || complaint == Complaint::ReadOnly);
    // A flag has to name what exists.
    let nearest = if exists { &path } else { parent?.ancestors().find(|dir| dir.exists())? };
    let refused = match (complaint, instance.view.rule(&path)) {
        (Complaint::Missing | Complaint::NoProgram, _) if exists => return unseen(instance, &path),
        (Complaint::Missing, _) => return unseen(instance, parent?).map(|_| file_denial(instance, &path, nearest)),
        (Complaint::NoSpace, Rule::Grant(grant)) if matches!(grant.kind, GrantKind::Private | GrantKind::Cache) => {
            return Some(no_space(instance, path.to_string_lossy().into_owned()));
        }
        (Complaint::ReadOnly | Complaint::Forbidden, Rule::Cover(_)) | (Complaint::ReadOnly, Rule::Nothing) => true,
        (Complaint::ReadOnly | Complaint::Forbidden, Rule::Grant(grant)) => {
            !grant.kind.is_writable() && !matches!(grant.kind, GrantKind::Private | GrantKind::Cache)
        }
        _ => false,
    };
    refused.then(|| file_denial(instance, &path, nearest))
}

fn file_denial(instance: &Instance, target: &Path, explained: &Path) -> Denial {
    let why = instance.view.explain(if explained == Path::new("/") { target } else { explained });
    let hint = why.hint.map_or(why.rule.clone(), |hint| format!("{}; {hint}", why.rule));
    Denial { kind: DenialKind::File, target: target.to_string_lossy().into_owned(), hint }
}

fn is_redirected(line: &str) -> bool {
    line.contains("standard output") || line.contains("write error")
}

fn no_space(instance: &Instance, target: String) -> Denial {
    let size = Size::Bytes(instance.enforced.tmp);
    let hint = format!("/tmp and the other private directories hold {size} together; `--tmp-size` raises that");
    Denial { kind: DenialKind::File, target, hint }
}

fn no_network(instance: &Instance) -> Option<Denial> {
    let hint = "network.mode is `none`; `--allow HOST` lets it reach one host, and `--net host` all".to_owned();
    (instance.enforced.network == NetworkMode::None).then(|| Denial {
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
