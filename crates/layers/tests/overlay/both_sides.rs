//! Seeded random work in a repository, in the sandbox and on the host, and then an apply with each flag. Nothing of
//! the host's is lost unasked, no commit becomes unreachable, and the diff accounts for all that is written.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::changes::{Applied, Change};
use serde_json::{Value, json};

use crate::support::*;

const PATHS: [&str; 9] = ["a", "b", "d", "d/a", "d/b", "e", "e/a", "out/a", ".envrc"];
const START: &str = "git init -q; mkdir d out; echo out >.gitignore; echo 0 | tee a b d/a out/a; git add .
    git commit -qm one; git checkout -qb old; echo 1 >b; git commit -qam two; git tag -am note first
    git checkout -q main; echo 2 >a; git stash -q";

#[derive(Clone, Copy, PartialEq, Debug)]
enum Side {
    Host,
    Sandbox,
}

#[test]
fn no_flag_loses_a_commit_or_an_unnamed_byte() {
    in_both_modes(|| {
        configure_git();
        for seed in seeds(16) {
            // Each mode has seeds of its own.
            let seed = 2 * seed + u64::from(is_privileged());
            eprintln!("seed {seed}");
            round(&mut Rng::with_seed(seed));
        }
    });
}

#[test]
fn a_merge_loses_no_commit_and_no_line() {
    in_both_modes(|| {
        configure_git();
        for seed in seeds(10) {
            let seed = 2 * seed + u64::from(is_privileged());
            eprintln!("seed {seed}");
            merge_round(&mut Rng::with_seed(seed));
        }
    });
}

fn merge_round(rng: &mut Rng) {
    let sandbox = Sandbox::new(START);
    let first = commits(&sandbox.host);
    sandbox.run(&script(rng, Side::Sandbox));
    let (mut wanted, view) = (&commits(&sandbox.view) - &first, snapshot(&sandbox.view));
    if rng.bool() {
        sandbox.status();
    }
    sandbox.on_host(&script(rng, Side::Host));
    let host = snapshot(&sandbox.host);
    wanted.extend(commits(&sandbox.host));
    match sandbox.apply(json!({"merge": true, "force": true})) {
        Err(error) => {
            assert!(error.kind == ErrorKind::Conflict && !error.message.contains(".git"), "{error:?}");
            assert!(snapshot(&sandbox.host) == host);
        }
        Ok(applied) => {
            check_repositories(&sandbox.host);
            assert!(commits(&sandbox.host).is_superset(&wanted), "{applied:#?}");
            let now = snapshot(&sandbox.host);
            assert!(lines(&now, Side::Host).is_superset(&lines(&host, Side::Host)), "{applied:#?}");
            let mut kept = &lines(&now, Side::Sandbox) | &lines(&snapshot(&sandbox.view), Side::Sandbox);
            for branch in &applied.branches {
                kept.extend(sandbox.on_host(&format!("git grep -h . {} || true", branch.name)).lines().map(Into::into));
            }
            assert!(kept.is_superset(&lines(&view, Side::Sandbox)), "{applied:#?}");
        }
    }
    sandbox.remove();
}

/// The lines in the work tree that one side wrote.
fn lines(tree: &Snapshot, side: Side) -> BTreeSet<String> {
    let files = tree.iter().filter(|(path, _)| !path.starts_with(".git"));
    let lines = files.flat_map(|(_, (_, content))| str::from_utf8(content).unwrap().lines());
    lines.filter(|line| line.starts_with(&format!("{side:?}-"))).map(Into::into).collect()
}

fn round(rng: &mut Rng) {
    let sandbox = Sandbox::new(&format!("{START}; {}", if rng.bool() { "git gc -q" } else { "" }));
    let start = snapshot(&sandbox.host);
    for _ in 0..rng.usize(1..3) {
        if rng.u8(..4) == 0 {
            sandbox.on_host(&script(rng, Side::Host));
        }
        sandbox.run(&script(rng, Side::Sandbox));
        // As the daemon does when a command ends.
        sandbox.status();
        sandbox.on_host(&script(rng, Side::Host));
    }
    let (host, view) = (snapshot(&sandbox.host), snapshot(&sandbox.view));
    // The copy shows the host's new refs, and may have pruned their parents. Git then lists what it can.
    let sandboxes = sandbox.run("git rev-list --all --reflog || true").lines().map(Into::into).collect();
    let hosts = commits(&sandbox.host);
    let changed = sandbox.list(json!({"all": true})).changes;
    let mut flags = [(false, false), (true, false), (false, true), (true, true)];
    rng.shuffle(&mut flags[1..3]);
    let part = rng.choice([".git", ".git/refs", ".git/logs", ".git/packed-refs", ".git/HEAD", "d"]).unwrap();
    let partly = rng.u8(..3) == 0 && !sandbox.list(json!({"paths": [part], "all": true})).changes.is_empty();
    for paths in partly.then(|| json!([part])).into_iter().chain([Value::Null]) {
        let applied = flags.iter().find_map(|(force, overwrite)| apply(&sandbox, &paths, *force, *overwrite, &start));
        assert!(applied.is_some());
        check_repositories(&sandbox.host);
        assert!(commits(&sandbox.host).is_superset(&hosts), "{applied:#?}");
    }
    assert!(commits(&sandbox.host).is_superset(&sandboxes));
    // Not `view` throughout: the kernel can show a file that the host renamed as the copy of its old name.
    let (now, is_plain) = (snapshot(&sandbox.host), |path: &&PathBuf| !path.starts_with(".git"));
    for path in [&host, &view, &now].into_iter().flat_map(Snapshot::keys).filter(is_plain) {
        let is_changed = changed.iter().any(|it| Path::new(&it.path).starts_with(path) || path.starts_with(&it.path));
        assert_eq!(now.get(path), if is_changed { &view } else { &host }.get(path), "{path:?}");
    }
    let is_object = |path: &Path| path.starts_with(".git/objects");
    assert!(host.iter().all(|(path, file)| !is_object(path) || now.get(path) == Some(file)));
    sandbox.remove();
}

/// `None` if it was refused, as it must be where the list marks a change that the flags do not allow.
fn apply(sandbox: &Sandbox, paths: &Value, force: bool, overwrite: bool, start: &Snapshot) -> Option<Applied> {
    let before = snapshot(&sandbox.host);
    let listed = sandbox.list(json!({"paths": paths, "all": true}));
    let diff = sandbox.diff(json!({"paths": paths}));
    let result = sandbox.apply(json!({"paths": paths, "force": force, "overwrite": overwrite}));
    let after = snapshot(&sandbox.host);
    let any = |marked: fn(&Change) -> bool| listed.changes.iter().any(marked);
    let refusal = (any(|it| it.conflict) && !overwrite).then_some(ErrorKind::Conflict);
    let refusal = refusal.or((any(|it| it.sensitive) && !force).then_some(ErrorKind::Denied));
    assert_eq!(result.as_ref().err().map(|error| error.kind), refusal, "{result:?}");
    let Ok(applied) = result else {
        assert!(after == before);
        return None;
    };

    let is_rescue = |path: &PathBuf| path.starts_with(".git/refs/sbx") || path.starts_with(".git/logs/refs/sbx");
    let is_file =
        |path: &PathBuf| [&before, &after].iter().any(|it| it.get(path).is_some_and(|(mode, _)| mode & 0o40000 == 0));
    let written = before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path));
    let written: BTreeSet<_> = written.filter(|path| is_file(path) && !is_rescue(path)).cloned().collect();
    let named = listed.changes.iter().map(|change| PathBuf::from(&change.path));
    assert_eq!(written, named.filter(|path| is_file(path) && !is_rescue(path)).collect());
    // What the host has written since the start goes only as a conflict.
    for change in listed.changes.iter().filter(|change| !change.conflict && paths.is_null()) {
        let path = PathBuf::from(&change.path);
        let is_hosts_work = before.get(&path).is_some_and(|file| is_file(&path) && start.get(&path) != Some(file));
        assert!(!is_hosts_work || before[&path].1.is_empty() && before[&path].0 & 0o40000 != 0, "{change:?}");
    }

    let summed: u64 = diff.summaries.iter().map(|summary| summary.added + summary.modified + summary.deleted).sum();
    let (withheld, not_shown): (Vec<_>, Vec<_>) = diff.skipped.into_iter().partition(|skipped| skipped.withheld);
    // A rename is two changes.
    let shown = diff.files.len() + diff.patch.matches("\nrename from ").count();
    assert_eq!([(shown + not_shown.len()) as u64 + summed, listed.total], [applied.applied; 2]);
    assert_eq!([&withheld, &listed.skipped], [&applied.skipped; 2]);
    assert_eq!(diff.rescued, applied.rescued);
    Some(applied)
}

/// A step that git or the filesystem refuses is left out.
fn script(rng: &mut Rng, side: Side) -> String {
    let steps: Vec<_> = (0..rng.usize(..9)).map(|_| format!("({}) >/dev/null 2>&1 || true", step(rng, side))).collect();
    eprintln!("{side:?}:\n{}", steps.join("\n"));
    steps.join("\n")
}

fn step(rng: &mut Rng, side: Side) -> String {
    let (path, other, unique) = (rng.choice(PATHS).unwrap(), rng.choice(PATHS).unwrap(), rng.u32(..));
    let branch = rng.choice(["main", "old", "new", "new/sub"]).unwrap();
    let write = format!("mkdir -p $(dirname {path}); echo {side:?}-{unique} >>{path}");
    match rng.u8(..24) {
        0..3 => write,
        3 => format!("mv {path} {other}"),
        4 => format!("rm -r {path}"),
        5 => format!("chmod 700 {path}"),
        6..10 => format!("{write}; git add -A; git commit -m {unique}"),
        10 => format!("git commit --amend -m {unique}"),
        11 => format!("git checkout -B {branch}"),
        12 => format!("git checkout {}", rng.choice(["--detach", branch]).unwrap()),
        13 => format!("git branch -D {branch}"),
        14 => format!("git tag -f {} first", rng.choice(["", "-am note"]).unwrap()),
        15 => format!("{write}; git stash -u"),
        16 => format!("git stash {}", rng.choice(["pop", "drop", "clear"]).unwrap()),
        17 => "git reset --hard @~".into(),
        18 => "git pack-refs --all".into(),
        19 => "git reflog expire --expire=now --all".into(),
        // The copy is no snapshot: an object that the host prunes is gone from it too.
        _ if side == Side::Host => rng.choice(["git gc", "git repack -d", "git repack -Ad"]).unwrap().into(),
        _ => rng.choice(["git gc", "git gc --prune=now", "git repack -ad", "git prune"]).unwrap().into(),
    }
}
