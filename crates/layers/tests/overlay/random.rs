//! Seeded random operations on an overlay and on a plain copy, which must end up equal.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use sandboxd_protocol::Encoding;
use sandboxd_protocol::files::name_from_wire;
use serde_json::json;

use crate::support::*;

const NAMES: [&[u8]; 5] = [b"a", b"a.b", b"c d", b"e\n\"\x1b", b"\xff\xc3\xa9"];

#[test]
fn apply_and_the_patch_both_give_what_the_sandbox_saw() {
    in_both_modes(|| {
        for seed in seeds(40) {
            eprintln!("seed {seed}");
            let mut rng = Rng::with_seed(seed);
            let sandbox = populated(&mut rng);
            sh(&sandbox.top, "cp -a host plain; cp -a host patched; find patched -mindepth 1 -type d -empty -delete");
            let (plain, before) = (sandbox.top.join("plain"), snapshot(&sandbox.host));
            for _ in 0..5 {
                mutate(&mut rng, &[&sandbox.view, &plain], 5);
                restack(&mut rng, &sandbox, seed);
            }
            assert_eq!(snapshot(&sandbox.host), before);

            fs::write(sandbox.top.join("patch"), sandbox.diff(json!({})).patch).unwrap();
            sh(
                &sandbox.top.join("patched"),
                "test ! -s ../patch || git apply ../patch || { cat ../patch >&2; exit 1; }",
            );
            assert_eq!(as_git_sees(&sandbox.top.join("patched")), as_git_sees(&plain));

            assert_eq!(sandbox.apply(json!({})).unwrap().remaining, 0);
            assert_eq!(snapshot(&sandbox.host), snapshot(&plain));
            assert_eq!(snapshot(&sandbox.view), snapshot(&plain));
            assert!(sandbox.layer.is_untouched().unwrap());
        }
    });
}

#[test]
fn a_partial_apply_or_discard_leaves_exactly_the_rest() {
    in_both_modes(|| {
        for seed in seeds(40) {
            eprintln!("seed {seed}");
            let mut rng = Rng::with_seed(seed);
            let sandbox = populated(&mut rng);
            for _ in 0..6 {
                for _ in 0..2 {
                    mutate(&mut rng, &[&sandbox.view], 4);
                    restack(&mut rng, &sandbox, seed);
                }
                let Some(change) = rng.choice(sandbox.list(json!({})).changes) else { continue };
                let bytes = name_from_wire(&change.path, change.path_base64.as_deref()).unwrap();
                let ancestors = Path::new(OsStr::from_bytes(&bytes)).ancestors().filter(|path| path.parent().is_some());
                let path = rng.choice(ancestors.collect::<Vec<_>>()).unwrap();
                let paths = [Encoding::Base64.encode(path.as_os_str().as_bytes())];
                let request = json!({"paths": paths, "path_encoding": "base64", "force": true});
                let (mut host, mut view) = (snapshot(&sandbox.host), snapshot(&sandbox.view));
                if rng.bool() {
                    sandbox.apply(request).unwrap();
                    graft(&view, &mut host, path);
                } else {
                    sandbox.discard(request).unwrap();
                    graft(&host, &mut view, path);
                }
                assert_eq!((snapshot(&sandbox.host), snapshot(&sandbox.view)), (host, view), "{path:?}");
            }
            let view = snapshot(&sandbox.view);
            sandbox.apply(json!({})).unwrap();
            assert_eq!(snapshot(&sandbox.host), view);
        }
    });
}

#[test]
fn a_reset_gives_what_was_saved_whatever_came_after() {
    in_both_modes(|| {
        for seed in seeds(20) {
            eprintln!("seed {seed}");
            let mut rng = Rng::with_seed(seed);
            let (sandbox, mut saved) = (populated(&mut rng), Vec::<(Vec<String>, _, _, _)>::new());
            for _ in 0..10 {
                mutate(&mut rng, &[&sandbox.view], 5);
                let (view, status) = (snapshot(&sandbox.view), sandbox.status());
                let base = if rng.u8(..3) > 0 {
                    sandbox.seal();
                    sandbox.layer.base().unwrap()
                } else {
                    vec![sandbox.flatten(saved.last().and_then(|(base, ..)| base.first()))]
                };
                saved.push((base, sandbox.save_history(), view, status));
                if rng.u8(..3) == 0 {
                    mutate(&mut rng, &[&sandbox.view], 3);
                    let (base, history, view, status) = rng.choice(&saved).unwrap();
                    sandbox.reset(base, history);
                    assert_eq!((&snapshot(&sandbox.view), &sandbox.status()), (view, status));
                }
            }
            let view = snapshot(&sandbox.view);
            sandbox.apply(json!({})).unwrap();
            assert_eq!(snapshot(&sandbox.host), view);
            sandbox.remove();
        }
    });
}

/// Perhaps moves the changes into saved layers, which must alter neither what the sandbox sees nor what is listed. With
/// every other seed they stay in the upper directory. Each kind of check must agree with the list.
fn restack(rng: &mut Rng, sandbox: &Sandbox, seed: u64) {
    let (layer, host) = (&sandbox.layer, workspace(&sandbox.directory));
    let answers = [layer.last_check(), layer.check_in_background(host).unwrap(), layer.peek(host).ok()];
    let before = (snapshot(&sandbox.view), sandbox.status());
    let has_changes = Some(!before.1.is_empty());
    assert!(answers[0].is_none() || answers[0] == has_changes);
    assert_eq!(answers[1..], [has_changes; 2]);
    match rng.u8(..4) {
        _ if seed.is_multiple_of(2) => return,
        0 => return,
        1 => sandbox.reset(&[sandbox.flatten(layer.base().unwrap().first())], &sandbox.save_history()),
        _ => sandbox.seal(),
    }
    assert_eq!((snapshot(&sandbox.view), sandbox.status()), before);
    assert_eq!(layer.check_if_small(host).unwrap(), has_changes);
}

/// Makes `to` like `from` at and beneath `path`, with the directories that this needs.
fn graft(from: &Snapshot, to: &mut Snapshot, path: &Path) {
    to.retain(|other, _| !other.starts_with(path));
    for (other, file) in from {
        let needed = path.starts_with(other) && is_dir(file.0) && !to.get(other).is_some_and(|there| is_dir(there.0));
        if other.starts_with(path) || needed {
            to.insert(other.clone(), file.clone());
        }
    }
}

fn is_dir(mode: u32) -> bool {
    mode & 0o170000 == 0o040000
}

fn as_git_sees(top: &Path) -> Snapshot {
    let files = snapshot(top).into_iter().filter(|(_, (mode, _))| !is_dir(*mode));
    files.map(|(path, (mode, content))| (path, (mode & 0o170100, content))).collect()
}

fn populated(rng: &mut Rng) -> Sandbox {
    Sandbox::prepared(|host| {
        for _ in 0..25 {
            let path = host.join(PathBuf::from_iter((0..rng.usize(2..5)).map(|_| name(rng))));
            // A file may be in the way.
            let _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, content(rng)));
        }
        mutate(rng, &[host], 8);
    })
}

fn name(rng: &mut Rng) -> &'static OsStr {
    OsStr::from_bytes(NAMES[rng.usize(..NAMES.len())])
}

/// Never a loop, for `git apply` cannot replace one with a directory.
fn target(rng: &mut Rng) -> PathBuf {
    if rng.bool() { ".".into() } else { Path::new("nowhere").join(name(rng)) }
}

fn content(rng: &mut Rng) -> Vec<u8> {
    let lines = ["a\n", "b\n", "c\r\n", "\n", "-- é\n", "end"];
    match rng.u8(..8) {
        0 => Vec::new(),
        1 => (0..rng.usize(..300)).map(|_| rng.u8(..)).collect(),
        _ => (0..rng.usize(..40)).flat_map(|_| lines[rng.usize(..lines.len())].bytes()).collect(),
    }
}

/// Does the same to each tree. An operation that the first refuses is left out.
fn mutate(rng: &mut Rng, trees: &[&Path], count: usize) {
    for _ in 0..count {
        let (files, seed) = (snapshot(trees[0]), rng.u64(..));
        if operate(&mut Rng::with_seed(seed), trees[0], &files).is_ok() {
            trees[1..].iter().for_each(|tree| operate(&mut Rng::with_seed(seed), tree, &files).unwrap());
        }
    }
}

fn operate(rng: &mut Rng, top: &Path, files: &Snapshot) -> io::Result<()> {
    let directories: Vec<_> = files.iter().filter(|(_, file)| is_dir(file.0)).map(|(path, _)| top.join(path)).collect();
    let directory = rng.choice(&directories).filter(|_| rng.u8(..4) > 0).map_or(top, PathBuf::as_path);
    let fresh = directory.join(name(rng));
    let Some((old, (mode, bytes))) = rng.choice(files) else { return fs::create_dir(fresh) };
    let (old, is_file) = (top.join(old), mode & 0o170000 == 0o100000);
    let remove = || if is_dir(*mode) { fs::remove_dir_all(&old) } else { fs::remove_file(&old) };
    match rng.u8(..13) {
        0 => fs::File::create_new(fresh)?.write_all(&content(rng)),
        1 => fs::create_dir(fresh),
        2 => symlink(target(rng), fresh),
        3 => remove(),
        4 => remove().and_then(|()| fs::write(&old, content(rng))),
        5 => remove().and_then(|()| fs::create_dir(&old)).and_then(|()| fs::write(old.join(name(rng)), content(rng))),
        6 => remove().and_then(|()| symlink(target(rng), &old)),
        7 | 8 if is_file => {
            let (start, end) = (rng.usize(..=bytes.len()), rng.usize(..=bytes.len()));
            fs::write(old, [&bytes[..start.min(end)], &content(rng), &bytes[start.max(end)..]].concat())
        }
        9 if is_file => chmod(&old, [0o600, 0o644, 0o755][rng.usize(..3)]),
        9 if is_dir(*mode) => chmod(&old, [0o700, 0o755, 0o1777][rng.usize(..3)]),
        10 if is_file => fs::write(old, bytes),
        _ => fs::rename(old, fresh),
    }
}
