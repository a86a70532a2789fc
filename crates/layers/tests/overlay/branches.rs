//! An apply that brings the sandbox's commits over as a branch.

use sandboxd_protocol::changes::Applied;
use serde_json::json;

use crate::repositories::*;
use crate::support::*;

/// It leaves the host's `HEAD`, branches and index as they are, and loses no commit of either side.
fn merge(sandbox: &Sandbox) -> Applied {
    let state =
        "git rev-parse --symbolic-full-name @; git rev-parse @ --exclude='sbx[-/]*' --branches; git ls-files -s";
    let (before, sandboxes) = (sandbox.on_host(state), sandbox.run("git rev-list --all --reflog"));
    let applied = apply_keeping_commits(sandbox, json!({"merge": true}));
    assert_eq!(sandbox.on_host(state), before);
    assert!(commits(&sandbox.host).is_superset(&sandboxes.lines().map(Into::into).collect()), "{applied:#?}");
    applied
}

/// Like `main>sbx/s1`.
fn branches(applied: &Applied) -> String {
    applied.branches.iter().map(|it| format!("{}>{}", it.was, it.name)).collect::<Vec<_>>().join(" ")
}

#[test]
fn git_merges_the_branch_into_the_hosts() {
    let inside = "mkdir d; c d/mine; git rm -q base; ln -s d link; git add link; git commit -qm more; touch untracked";
    let cases = [
        ("", "", "", "main>sbx/s1"),
        ("", "git gc -q", "git gc -q", "main>sbx/s1"),
        (SHA256, "git gc -q", "", "main>sbx/s1"),
        (REFTABLE, "", "", "main>sbx/s1"),
        (REFTABLE, "git gc -q", "git gc -q", "main>sbx/s1"),
        ("", "git commit -q --amend -m again; git tag -am note v1; echo 2 >d/mine; git stash -q", "", "main>sbx/s1"),
        ("", "git checkout -qb a/b; c side; git checkout -q main", "", "main>sbx/s1 a/b>sbx/s1-a-b"),
        ("", "c undone; git reflog expire --expire=now --all; git reset -q --hard @~", "", "main>sbx/s1"),
        ("", "", "git checkout -qb elsewhere", "main>sbx/s1"),
        ("git checkout -q --detach", "", "", "HEAD>sbx/s1"),
        ("git branch sbx/s1", "", "", "main>sbx/s1-2"),
        ("git branch sbx", "", "", "main>sbx-s1"),
    ];
    in_both_modes(|| {
        for (before, more, after, wanted) in cases.into_iter().filter(|case| case.0 != REFTABLE || has_reftable()) {
            let sandbox = diverged(before, &format!("{inside}; {more}"), &format!("c theirs; {after}"));
            let applied = merge(&sandbox);
            assert_eq!((&branches(&applied)[..], applied.remaining, applied.branches[0].files), (wanted, 0, 3));
            let name = &applied.branches[0].name;
            let script = format!("git merge -q --no-edit {name}; git status --short; echo $(git ls-files)");
            assert_eq!(sandbox.on_host(&script), "?? untracked\nd/mine link theirs\n");
            sandbox.remove();
        }
    });
}

#[test]
fn uncommitted_changes_wait_for_the_branch_and_are_merged_then() {
    in_both_modes(|| {
        let sandbox = diverged(
            "seq 7 | tee f g; git add .; git commit -qm files",
            "sed -i 1s/$/c/ f; git commit -qam mine; sed -i 3s/$/u/ f g",
            "sed -i 7s/$/h/ f g; git commit -qam theirs",
        );
        let applied = merge(&sandbox);
        assert_eq!((applied.remaining, &applied.skipped[0].path[..], &applied.merged[0].path[..]), (1, "f", "g"));
        // Too early: the host's file lacks the commit that the change is on top of.
        let before = snapshot(&sandbox.host);
        assert!(sandbox.apply(json!({})).is_err() && snapshot(&sandbox.host) == before);
        sandbox.on_host("git merge -q --no-edit sbx/s1");
        assert_eq!(sandbox.apply(json!({"merge": true})).unwrap().remaining, 0);
        assert_eq!(sandbox.on_host("echo $(cat f); echo $(cat g)"), "1c 2 3u 4 5 6 7h\n1 2 3u 4 5 6 7h\n");
    });
}

#[test]
fn commits_that_clash_are_left_for_git_to_merge() {
    in_both_modes(|| {
        let sandbox = diverged("", "echo s >base; git commit -qam mine", "echo h >base; git commit -qam theirs");
        assert_eq!(branches(&merge(&sandbox)), "main>sbx/s1");
        assert_eq!(sandbox.on_host("git status --short; cat base; git show sbx/s1:base"), "h\ns\n");
    });
}

#[test]
fn no_branch_is_made_unless_the_host_has_moved() {
    in_both_modes(|| {
        for (after, wanted) in [("", ""), ("touch -d @0 base; git status", ""), ("touch x; git add x", "main>sbx/s1")] {
            let sandbox = diverged("", "c mine", after);
            assert_eq!(branches(&apply_keeping_commits(&sandbox, json!({"merge": true}))), wanted);
            let wanted = if wanted.is_empty() { "mine\n" } else { "base\nA  x\n" };
            assert_eq!(sandbox.on_host("git log -1 --format=%s; git status --short"), wanted);
        }
    });
}

#[test]
fn a_submodule_and_a_nested_repository_get_their_own_branches() {
    let before = "git init -q ../s; (cd ../s; c s); git submodule add -q ../s a/b; git commit -qm add
        git init -q n; (cd n; c n)";
    in_both_modes(|| {
        let sandbox = diverged(before, "(cd a/b; c mine); (cd n; c mine)", "(cd a/b; c theirs); (cd n; c theirs)");
        let applied = apply_keeping_commits(&sandbox, json!({"merge": true}));
        assert!(applied.branches.iter().map(|it| it.work_tree.as_deref()).eq([Some("a/b"), Some("n")]));
        let script = "for top in a/b n; do git -C $top merge -q --no-edit sbx/s1; cat $top/mine; done";
        assert_eq!(sandbox.on_host(script), "mine\nmine\n");
    });
}
