//! No apply makes a commit unreachable, the host's or the sandbox's.

use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::changes::Applied;
use serde_json::{Value, json};

use crate::repositories::*;
use crate::support::*;

const FORGET: &str = "git reflog expire --expire=now --all";

/// Makes the workspace a clone, with the flags that follow, of a repository with three commits.
const CLONE: &str = r#"c two; echo 3 >two; git commit -qam three; git config uploadpack.allowFilter true
    mv .git ../origin; rm base two; git clone -q "file://${PWD%/*}/origin" ."#;

fn everything() -> Value {
    json!({"force": true, "overwrite": true})
}

fn rescued(applied: &Applied) -> String {
    let names = applied.rescued.iter().map(|it| it.name.strip_prefix("refs/sbx/s1/").unwrap());
    names
        .map(|name| name.trim_end_matches(|c: char| name.starts_with("stash-") && c.is_ascii_hexdigit()))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn what_would_lose_its_name_gets_a_ref() {
    let topic = "git checkout -qb topic; c t; git checkout -q main";
    let stash = |text| format!("echo {text} >base; git stash -q");
    let submodule = "git init -q ../s; (cd ../s; c s); git submodule add -q ../s a/b; git commit -qm add";
    let cases: [(&str, &str, &str, &str); 23] = [
        ("", "c mine", "c theirs; c more", "heads/main"),
        ("", "c mine", "c theirs; git gc -q --prune=now", "heads/main"),
        ("git gc -q", "c mine; git gc -q --prune=now", "c theirs", "sandbox/heads/main"),
        (
            "git config core.logAllRefUpdates false; rm -r .git/logs",
            "c mine",
            "c theirs; git pack-refs --all",
            "heads/main",
        ),
        ("", "git pack-refs --all", "git tag -am note v1; git pack-refs --all", "tags/v1"),
        ("git checkout -q --detach", "c mine", "c theirs", "HEAD"),
        (topic, &format!("git branch -qD topic; {FORGET}; git gc -q --prune=now"), "", "heads/topic"),
        (topic, "git branch -qD topic; git branch topic/sub", "", "heads/topic"),
        ("c undone; git reset -q --hard @~", FORGET, "", "reflog"),
        ("", &stash(1), &format!("{}; {}", stash(2), stash(3)), "stash stash-"),
        (&format!("{}; {}", stash(2), stash(3)), "git stash drop -q stash@{1}", "", "stash-"),
        (
            "git worktree add -q --detach w",
            "cd w; sed -i s,/host/,/view/, .git; c mine; sed -i s,/view/,/host/, .git",
            "cd w; c theirs",
            "worktrees/w/HEAD",
        ),
        (submodule, "cd a/b; c mine", "cd a/b; c theirs", "heads/main"),
        ("git init -q n; cd n; c n", "cd n; c mine", "cd n; c theirs", "heads/main"),
        (
            "git clone -q --bare . hub; git -C hub fetch -q .. @:refs/heads/x; c x; git push -qf hub @:x",
            "git -C hub branch -qD x",
            "",
            "heads/x",
        ),
        ("", "rm -rf .git; git init -q; c other", "", "heads/main"),
        // What only one worktree sees, or what goes when it is pruned, keeps nothing.
        (topic, "git update-ref refs/worktree/x topic; git branch -qD topic", "", "heads/topic"),
        (
            &format!("{topic}; git worktree add -q --detach ../w; git -C ../w update-ref refs/bisect/bad topic"),
            "git branch -qD topic",
            "",
            "heads/topic",
        ),
        (
            &format!("{topic}; git worktree add -q --detach ../w; rm -r ../w"),
            "git rev-parse topic >.git/worktrees/w/HEAD; git branch -qD topic",
            "",
            "heads/topic",
        ),
        (
            "git worktree add -q --detach ../w; (cd ../w; c w); rm -r ../w",
            "rm .git/worktrees/w/index",
            "",
            "worktrees/w/HEAD",
        ),
        (
            "git worktree add -q --detach ../w; (cd ../w; c w); rm -r ../w",
            "ln -sf nowhere .git/worktrees/w/index",
            "",
            "worktrees/w/HEAD",
        ),
        // Git reads a worktree's reflog in that worktree's directory alone.
        (
            "git worktree add -q --detach ../w; (cd ../w; c w)",
            "git --git-dir=.git/worktrees/w update-ref HEAD main
            mkdir -p .git/logs/worktrees/w; mv .git/worktrees/w/logs/HEAD .git/logs/worktrees/w",
            "",
            "worktrees/w/HEAD",
        ),
        (
            "",
            &format!("{topic}; git pack-refs --all; {FORGET}; rm -r .git/logs/refs"),
            "git branch topic",
            "sandbox/heads/topic",
        ),
    ];
    in_both_modes(|| {
        for (before, inside, after, expected) in cases {
            let sandbox = diverged(before, inside, after);
            assert_eq!(rescued(&apply_keeping_commits(&sandbox, everything())), expected);
        }
    });
}

#[test]
fn neither_a_cut_history_nor_a_forged_reflog_hides_a_commit() {
    let forge = r#"old=$(git rev-parse @); git checkout -q --orphan o; c o; git branch -M main; new=$(git rev-parse @)
        echo "$old $new a <a@example.test> 1 +0000" | tee .git/logs/HEAD >.git/logs/refs/heads/main"#;
    let cases = [
        (&format!("{CLONE} --depth 1")[..], "rm -rf .git; git init -q; c mine"),
        ("", &format!("c mine; git rev-parse @ >.git/shallow; {FORGET}")),
        ("", "c mine; git rev-parse @ >.git/shallow"),
        ("", forge),
        ("", &forge.replace("a <a@example.test> 1", "a>b <a@example.test> $(date +%s)")),
        (
            "c two; git worktree add -q --detach ../w @~",
            "mkdir -p .git/worktrees/w/refs/heads; git rev-parse @ >.git/worktrees/w/refs/heads/x
            git reset -q --hard @~; rm -r .git/logs",
        ),
        (&format!("{CLONE} --depth 1")[..], "rm .git/shallow"),
        (
            "git checkout -qb topic; c t",
            "git checkout -q main; git worktree add -q --detach ../w topic; git branch -qD topic; rm -r ../w",
        ),
    ];
    in_both_modes(|| {
        for (before, inside) in cases {
            let sandbox = diverged(before, inside, "");
            let tip = sandbox.on_host("git rev-parse @");
            apply_keeping_commits(&sandbox, everything());
            let tidy = format!("git worktree prune; {FORGET}; git gc -q --prune=now; git rev-list --all");
            assert!(sandbox.on_host(&tidy).contains(&tip));
        }
        let long =
            "c t; echo $(git rev-parse @) refs/tags/$(printf 'a/%.0s' $(seq 1000))b >.git/packed-refs; git reset -q @~";
        let applied = apply_keeping_commits(&diverged(long, "rm .git/packed-refs", ""), everything());
        assert_eq!(rescued(&applied), applied.rescued[0].object);
        let sandbox = diverged(&format!("{CLONE} --depth 1"), "git fetch -q --unshallow", "");
        assert_eq!(rescued(&apply_keeping_commits(&sandbox, json!({}))), "");
        assert_eq!(sandbox.on_host("git rev-list --count @"), "3\n");
    });
}

#[test]
fn a_reftable_is_read_and_added_to() {
    let many = "seq 500 | sed 's,.*,create refs/heads/b& HEAD,' | git update-ref --stdin; git tag -am note v1";
    let cases = [
        (many, "c one; git commit -q --amend -m again; git tag v2; git pack-refs --all", ""),
        (
            "",
            "hash=$(git rev-parse --show-object-format); rm -rf .git
            git init -q --ref-format=reftable --object-format=$hash; c other",
            "heads/main",
        ),
        ("echo 1 >base; git stash -q", "git stash drop -q", "stash"),
        ("git checkout -qb topic; c t; git checkout -q main", "git branch -qD topic", "heads/topic"),
        ("c undone; c too; git reset -q --hard @~2", FORGET, "reflog"),
    ];
    in_both_modes(|| {
        if !has_reftable() {
            return eprintln!("skipped: this test needs git 2.45");
        }
        for hash in ["sha1", "sha256"] {
            for (before, inside, expected) in cases {
                let sandbox = diverged(&format!("export GIT_DEFAULT_HASH={hash}; {REFTABLE}; {before}"), inside, "");
                assert_eq!(rescued(&apply_keeping_commits(&sandbox, everything())), expected);
                // Git goes on from our table, and merges it with its own.
                let kept = commits(&sandbox.host);
                sandbox.on_host(&format!("{PRELUDE}; c next; git pack-refs --all; git fsck >&2"));
                assert!(commits(&sandbox.host).is_superset(&kept));
            }
        }
    });
}

#[test]
fn ordinary_work_needs_no_flag_and_gets_no_ref() {
    let cases = [
        ("", "c one; c two; git commit -q --amend -m again; git tag v1; git branch b"),
        ("", "c one; git gc -q --prune=now"),
        ("git worktree add -q --detach ../w; cd ../w; c w; git commit -q --amend -m again", "c one"),
        ("git config core.logAllRefUpdates false; rm -r .git/logs", "c one; c two"),
        ("git clone -q --bare . hub", "c one; git push -q hub main"),
        ("echo 1 >base; git stash -q", "echo 2 >base; git stash -q"),
        (
            "git checkout -qb topic; c t; git checkout -q main",
            "git merge -q topic; c one; git update-ref -d refs/heads/topic",
        ),
    ];
    in_both_modes(|| {
        for (before, inside) in cases {
            let sandbox = diverged(before, inside, "");
            let mine = commits(&sandbox.view);
            assert_eq!(rescued(&apply_keeping_commits(&sandbox, json!({}))), "");
            assert_eq!(commits(&sandbox.host), mine);
        }
    });
}

#[test]
fn gits_caches_are_left_out() {
    let caches = "find .git/objects -type f | grep -E 'graph|multi-pack|bitmap' || :";
    in_both_modes(|| {
        for make in [
            "git commit-graph write --reachable",
            "git commit-graph write --reachable --split",
            "git repack -adbq",
            "git repack -q; git multi-pack-index write --bitmap",
        ] {
            let sandbox = diverged("", &format!("c mine; {make}"), "");
            assert_ne!(sandbox.run(caches), "");
            let applied = apply_keeping_commits(&sandbox, json!({}));
            assert_eq!((&applied.skipped[0].path[..], applied.remaining), (".git/objects", 0));
            assert_eq!(sh(&sandbox.host, &format!("{caches}; git log --format=%s")), "mine\nbase\n");
        }
    });
}

#[test]
fn what_redirects_a_bare_repositorys_history_is_sensitive() {
    in_both_modes(|| {
        for (inside, path) in [
            ("mkdir hub/info; touch hub/info/grafts", "hub/info/grafts"),
            ("touch hub/objects/info/alternates", "hub/objects/info/alternates"),
            ("ln -s .. hub/info", "hub/info"),
        ] {
            assert_eq!(diverged("git clone -q --bare . hub", inside, "").status(), format!("*A {path}"));
        }
    });
}

#[test]
fn a_second_rescue_leaves_the_first_alone() {
    in_both_modes(|| {
        let sandbox = diverged("", "c mine", "c theirs");
        apply_keeping_commits(&sandbox, everything());
        sandbox.run(&format!("{PRELUDE}; c mine2"));
        sandbox.on_host(&format!("{PRELUDE}; c theirs2"));
        assert_eq!(apply_keeping_commits(&sandbox, everything()).rescued[0].name, "refs/sbx/s1-2/heads/main");
    });
}

#[test]
fn a_repository_is_not_removed() {
    let nested = "git init -q d/n; cd d/n; c n";
    let cases = [
        ("", "rm -rf .git", ".git"),
        ("", "rm -rf .git/*", ".git"),
        ("", "rm -rf .git/objects; ln -s ../../elsewhere .git/objects", ".git"),
        (nested, "rm -rf d", "d/n/.git"),
        (nested, "mv d e", "d/n/.git"),
        (nested, "rm -rf d; echo work >d", "d/n/.git d"),
        ("git worktree add -q --detach ../w; cd ../w; c w", "rm -r .git/worktrees", ".git/worktrees/w"),
        ("git init -q empty", "rm -rf empty", ""),
    ];
    in_both_modes(|| {
        for (before, inside, skipped) in cases {
            let sandbox = diverged(before, inside, "");
            let listed = sandbox.list(json!({})).skipped;
            let applied = apply_keeping_commits(&sandbox, everything());
            assert_eq!(applied.skipped, listed);
            assert_eq!(Vec::from_iter(listed.iter().map(|it| &it.path[..])).join(" "), skipped);
            // What the sandbox put in a repository's place stays there.
            assert_eq!(applied.remaining > 0, inside.contains(';'));
            if inside.ends_with(">d") {
                sandbox.on_host("mv d ../away");
                sandbox.apply(json!({"overwrite": true})).unwrap();
                assert_eq!(sh(&sandbox.host, "cat d"), "work\n");
            }
        }
    });
}

#[test]
fn refs_do_not_part_from_their_objects() {
    in_both_modes(|| {
        let sandbox = diverged("", "c mine", "");
        assert!(sandbox.discard(json!({"paths": [".git/objects"]})).unwrap_err().message.contains("all of .git"));
        let paths = json!({"paths": [".git/refs"]});
        let listed = sandbox.list(paths.clone());
        assert_eq!((listed.total, listed.summaries[0].added), (1, 3));
        assert_eq!(apply_keeping_commits(&sandbox, paths).applied, 4);
        assert_eq!(sh(&sandbox.host, "git log --format=%s"), "mine\nbase\n");
    });
}

#[test]
fn what_no_ref_can_keep_is_refused_with_a_way_out() {
    let partial = format!("{CLONE} --filter=blob:none");
    let mut cases = vec![
        ("c two", "git rev-parse @ >.git/shallow; c mine", ""),
        ("", "rm -rf .git; git init -q --object-format=sha256; c mine", ""),
        ("", "git update-ref refs/sbx @; c mine", "c theirs"),
        ("", "c mine; : >.git/HEAD", ""),
        ("", "c mine; echo not valid >.git/packed-refs", ""),
        ("c two", "echo $(git rev-parse @)x >.git/shallow; c mine", ""),
        ("c two", "c mine; git rev-parse @~ >cut; ln -s ../cut .git/shallow", ""),
        ("", "c mine; ln -s ../mine .git/packed-refs", ""),
        ("git tag v1; git pack-refs --all", "c mine; rm -rf .git/refs/tags; ln -s ../../t .git/refs/tags", ""),
        ("", "c mine; echo 1111111111111111111111111111111111111111 >.git/refs/heads/other", ""),
        (&partial, "rm -rf .git; git init -q; c mine", ""),
        ("mkdir ../outside", "c mine; ln -s ../../../outside .git/refs/sbx", "c theirs"),
    ];
    in_both_modes(|| {
        if has_reftable() {
            let migrate = "rm -rf .git; git init -q --ref-format=reftable; c mine";
            cases.extend([(REFTABLE, "c mine; git bundle create -q saved --all", "c theirs"), ("", migrate, "")]);
            cases.push((REFTABLE, "c mine; : >.git/reftable/tables.list", ""));
        }
        for (before, inside, after) in cases {
            let sandbox = diverged(before, inside, after);
            let host = snapshot(&sandbox.host);
            let error = sandbox.apply(everything()).unwrap_err();
            assert!(error.message.starts_with(&sandbox.diff(json!({})).refusal.unwrap()));
            assert!(error.kind == ErrorKind::Conflict && error.message.contains("discard .git"), "{error:?}");
            assert!(snapshot(&sandbox.host) == host);
            sandbox.discard(json!({"paths": [".git"]})).unwrap();
            apply_keeping_commits(&sandbox, json!({}));
            assert!(sandbox.host.join("mine").exists());
        }
    });
}
