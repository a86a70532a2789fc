//! An apply that merges text files.

use std::fs;
use std::process::Command;

use fastrand::Rng;
use sandboxd_layers::Layer;
use sandboxd_protocol::ErrorKind;
use serde_json::json;

use crate::repositories::*;
use crate::support::*;

/// Each line is edited now and then. No two lines are alike, so that there is one right diff.
fn edit(rng: &mut Rng, lines: &[String], side: &str) -> Vec<String> {
    let edit = |line: &String| match rng.u8(..36) {
        0 => vec![],
        1 => vec![format!("{side} {line}")],
        2 => vec![line.clone(), format!("{side} after {line}")],
        3 => vec![format!("either {line}")],
        _ => vec![line.clone()],
    };
    lines.iter().flat_map(edit).collect()
}

#[test]
fn a_merge_gives_what_git_merge_file_gives() {
    in_both_modes(|| {
        let mut files = Vec::new();
        for seed in seeds(100) {
            let rng = &mut Rng::with_seed(2 * seed + u64::from(is_privileged()));
            let base = Vec::from_iter((0..rng.usize(1..30)).map(|number| format!("line {number}")));
            let (start, end) = (["", "\u{feff}"][rng.usize(..2)], ["\n", "\r\n"][rng.usize(..2)]);
            let last = ["", end][rng.usize(..2)];
            let versions = [edit(rng, &base, "host"), base.clone(), edit(rng, &base, "sandbox")];
            files.push((seed.to_string(), versions.map(|lines| format!("{start}{}{last}", lines.join(end)))));
        }
        files.retain(|(_, [ours, base, theirs])| theirs != base && theirs != ours);
        let write = |top: &std::path::Path, version: usize| {
            files.iter().for_each(|(name, versions)| fs::write(top.join(name), &versions[version]).unwrap());
        };
        let sandbox = Sandbox::prepared(|host| write(host, 1));
        write(&sandbox.view, 2);
        sandbox.status();
        sandbox.unmount();
        write(&sandbox.host, 0);
        sandbox.mount();

        let mut clean = 0;
        for (name, versions) in &files {
            let sides = ["ours", "base", "theirs"].map(|side| sandbox.top.join(side));
            sides.iter().zip(versions).for_each(|(path, text)| fs::write(path, text).unwrap());
            let git = Command::new("git").args(["merge-file", "-p"]).args(sides).output().unwrap();
            let refusal = sandbox.apply(json!({"paths": [name], "merge": true})).err().map(|error| error.kind);
            let wanted = match git.status.success() {
                true => (None, String::from_utf8(git.stdout).unwrap()),
                false => (Some(ErrorKind::Conflict), versions[0].clone()),
            };
            assert_eq!((refusal, fs::read_to_string(sandbox.host.join(name)).unwrap()), wanted, "{versions:?}");
            clean += usize::from(refusal.is_none());
        }
        assert!(0 < clean && clean < files.len());
    });
}

#[test]
fn what_cannot_be_merged_stops_all_and_says_why() {
    let cases = [
        ("sed -i 3s/$/s/ f", "sed -i 3s/$/h/ f", "the changes clash at line 3 of the host's"),
        ("sed -i 1d f", "rm f", "the host removed it"),
        ("rm f", "sed -i 1d f", "the sandbox removed it"),
        (r"printf '\0' >>f", "sed -i 1d f", "it is binary"),
        ("ln -sf g f", "sed -i 1d f", "it is a symbolic link"),
        ("yes | head -c 5M >>f", "sed -i 1d f", "it is larger than 4 MiB"),
        ("yes | head -n 200000 >>f", "sed -i 1d f", "it has more than 200000 lines"),
        ("chmod 700 f", "chmod 600 f", "both sides changed its mode"),
        ("echo s >new", "echo h >new", "both sides added it"),
    ];
    in_both_modes(|| {
        for (inside, after, reason) in cases {
            let sandbox = Sandbox::new("seq 5 | tee f g");
            sandbox.run(&format!("{inside}; sed -i 1s/$/s/ g; chmod +x g; touch plain"));
            sandbox.status();
            sandbox.on_host(&format!("{after}; sed -i 5s/$/h/ g"));
            let before = [&sandbox.host, &sandbox.view].map(|top| snapshot(top));
            let refusal = sandbox.apply(json!({"merge": true})).unwrap_err();
            assert!(refusal.kind == ErrorKind::Conflict && refusal.message.contains(reason), "{refusal:?}");
            assert!([&sandbox.host, &sandbox.view].map(|top| snapshot(top)) == before, "{reason}");

            let applied = sandbox.apply(json!({"merge": true, "overwrite": true})).unwrap();
            assert!(applied.merged.iter().map(|file| &file.path).eq(["g"]));
            assert_eq!(sandbox.on_host("test -x g; echo $(cat g)"), "1s 2 3 4 5h\n");
            sandbox.remove();
        }
    });
}

#[test]
fn a_sensitive_file_is_merged_only_with_force() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("seq 5 >.envrc");
        sandbox.run("sed -i 1d .envrc");
        sandbox.status();
        sandbox.on_host("sed -i 5d .envrc");
        assert_eq!(sandbox.apply(json!({"merge": true})).unwrap_err().kind, ErrorKind::Denied);
        sandbox.apply(json!({"merge": true, "force": true})).unwrap();
        assert_eq!(sandbox.on_host("echo $(cat .envrc)"), "2 3 4\n");
    });
}

#[test]
fn each_kind_of_check_keeps_originals() {
    in_both_modes(|| {
        for check in [Layer::check_if_small, Layer::check_in_background] {
            let sandbox = Sandbox::new("seq 3 >f");
            sandbox.run("sed -i 1d f");
            assert_eq!(check(&sandbox.layer, workspace(&sandbox.directory)), Ok(Some(true)));
            sandbox.on_host("sed -i 3d f");
            sandbox.apply(json!({"merge": true})).unwrap();
            assert_eq!(sandbox.on_host("cat f"), "2\n");
        }
    });
}

#[test]
fn an_original_lasts_as_long_as_its_change() {
    in_both_modes(|| {
        for end in ["apply", "discard"] {
            let sandbox = Sandbox::new("seq 7 | tee f g");
            sandbox.run("sed -i 1s/$/s/ f g");
            sandbox.status();
            if end == "apply" {
                sandbox.apply(json!({"paths": ["f"]})).unwrap();
            } else {
                sandbox.on_host("sed -i 1s/$/h/ f");
                sandbox.discard(json!({"paths": ["f"]})).unwrap();
            }
            // From the first original, this would look like no change, and the host's first line would stay.
            sandbox.run("seq 7 >f");
            sandbox.status();
            sandbox.on_host("sed -i 7s/$/h/ f g");
            sandbox.apply(json!({"merge": true})).unwrap();
            assert_eq!(sandbox.on_host("echo $(cat f); echo $(cat g)"), "1 2 3 4 5 6 7h\n1s 2 3 4 5 6 7h\n");
        }
    });
}

/// The host edits before the first look at the changes, as it does while a command runs.
#[test]
fn without_an_original_the_commit_at_the_start_stands_in() {
    let commit = "mkdir d; seq 5 >d/f; git add d; git commit -qm f";
    let cases = [
        ("", "", true),
        ("git gc -q", "git commit -qam h", true),
        ("", "GIT_COMMITTER_DATE='2001-01-01 00:00 +0000' git commit -qam h", true),
        ("git checkout -qb h; sed -i 5s/$/h/ d/f; git commit -qam h; git checkout -q -", "git checkout -qf h", true),
        ("git config core.logAllRefUpdates false; rm -r .git/logs", "git commit -qam h", false),
        ("rm -rf .git", "", false),
    ];
    in_both_modes(|| {
        configure_git();
        for (before, after, is_known) in cases {
            // An hour ago, since a reflog counts whole seconds.
            let date = "export GIT_COMMITTER_DATE=\"$(($(date +%s) - 3600)) +0000\"";
            let sandbox = Sandbox::new(&format!("{date}; git init -q; {commit}; git rev-parse @ >../start; {before}"));
            sandbox.run("sed -i 1s/$/s/ d/f");
            sandbox.on_host(&format!("sed -i 5s/$/h/ d/f; {after}"));
            match sandbox.apply(json!({"merge": true})) {
                Ok(applied) if is_known => {
                    assert_eq!(sandbox.on_host("echo $(cat d/f)"), "1s 2 3 4 5h\n", "{after}");
                    assert_eq!(applied.merged[0].base_commit.as_deref(), Some(sandbox.on_host("cat ../start").trim()));
                }
                Err(error) if !is_known => assert!(error.message.contains("started from is unknown"), "{error:?}"),
                other => panic!("{before} / {after}: {other:?}"),
            }
            sandbox.remove();
        }
        // The kept original has the host's uncommitted line, so the sandbox can take that back.
        let sandbox = diverged(&format!("{commit}; sed -i 1s/$/u/ d/f"), "seq 5 >d/f", "sed -i 5s/$/h/ d/f");
        assert_eq!(sandbox.apply(json!({"merge": true})).unwrap().merged[0].base_commit, None);
        assert_eq!(sandbox.on_host("echo $(cat d/f)"), "1 2 3 4 5h\n");
    });
}

#[test]
fn a_moved_file_of_another_owner_is_not_merged_into_the_hosts() {
    in_both_modes(|| {
        // Only root's overlay renames a directory of the host's.
        for inside in ["rm -r d; mv private d", "mv private/f d"].iter().filter(|_| is_privileged()) {
            let sandbox = Sandbox::new("mkdir d private; seq 5 >d/f; seq 6 >private/f; chown 1234 private/f");
            sandbox.run(inside);
            sandbox.status();
            sandbox.on_host("sed -i 1d d/f");
            let refusal = sandbox.apply(json!({"merge": true})).unwrap_err();
            assert!(refusal.message.contains("d/f (the sandbox moved a file with another owner"), "{refusal:?}");
        }
    });
}
