//! An apply that brings the sandbox's commits over as a branch.

use sandboxd_layers::Workspace;
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::changes::Applied;
use serde_json::json;

use crate::repositories::*;
use crate::support::*;

/// It leaves the host's `HEAD`, branches and index as they are, and loses no commit of either side.
fn merge(sandbox: &Sandbox) -> Applied {
    let state =
        "git rev-parse --symbolic-full-name @; git rev-parse @ --exclude='sbx[-/]*' --branches; git ls-files -s";
    // In root's overlay, a directory that the sandbox made in `objects` hides one that the host makes under that name.
    let (before, sandboxes) = (sandbox.on_host(state), sandbox.run("git rev-list --ignore-missing --all --reflog"));
    let applied = apply_keeping_commits(sandbox, json!({"merge": true}));
    assert_eq!(sandbox.on_host(state), before);
    assert!(commits(&sandbox.host).is_superset(&sandboxes.lines().map(Into::into).collect()), "{applied:#?}");
    applied
}

/// The paths with a line, but for `objects`, which has one by chance if both sides made the same directory in it.
fn skipped(applied: &Applied) -> Vec<&str> {
    applied.skipped.iter().map(|it| &it.path[..]).filter(|path| *path != ".git/objects").collect()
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
        assert_eq!((applied.remaining, skipped(&applied)[0], &applied.merged[0].path[..]), (1, "f", "g"));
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

#[test]
fn a_branch_that_brings_a_sensitive_file_needs_force() {
    // Git reads the mode 40755 as a directory's.
    let odd_mode = r#"mkdir d; c d/.envrc; git cat-file tree @^{tree} | LC_ALL=C sed 's/40000 d/40755 d/' >../tree
        git reset -q $(git commit-tree -p @~ -m odd $(git hash-object -w -t tree --literally ../tree)); rm -r d"#;
    let cases = [
        ("", "c .envrc; rm .envrc", ".envrc", "main"),
        (
            "mkdir .husky; c .husky/h",
            "echo 2 >.husky/h; git commit -qam 2; git checkout -q @~ .husky",
            ".husky/h",
            "main",
        ),
        ("", "git checkout -qb side; c .envrc; git checkout -q main; c mine", ".envrc", "side"),
        ("", "c guarded; rm guarded", "guarded", "main"),
        ("", odd_mode, "d/.envrc", "main"),
    ];
    in_both_modes(|| {
        for (before, inside, path, branch) in cases {
            let sandbox = diverged(before, inside, "c theirs");
            let guarded = Workspace { protect: &["guarded".into()], ..workspace(&sandbox.directory) };
            let (merge, before) = (params(json!({"merge": true})), snapshot(&sandbox.host));
            assert_eq!(sandbox.layer.sensitive(guarded, &merge).unwrap().paths, [path]);
            sandbox.unmount();
            let refusal = sandbox.layer.apply(guarded, &merge).unwrap_err();
            sandbox.mount();
            assert!(refusal.message.contains(&format!("{path} (as committed on {branch})")), "{refusal:?}");
            assert!(refusal.kind == ErrorKind::Denied && snapshot(&sandbox.host) == before);
            let applied = sandbox.apply(json!({"merge": true, "force": true})).unwrap();
            // What the sandbox took back without a commit gets a line.
            assert!(skipped(&applied).into_iter().eq((branch == "main").then_some(path)), "{applied:#?}");
            sandbox.remove();
        }
    });
}

#[test]
fn a_worktree_that_the_sandbox_added_leaves_its_commits() {
    in_both_modes(|| {
        let inside = "c mine; git worktree add -q --detach w; cd w; c first; git commit -q --amend -m second";
        let sandbox = diverged("", inside, "c theirs");
        let sandboxes = commits(&sandbox.view);
        assert_eq!(sandbox.list(json!({})).commits[1].subject, "second");
        let applied = apply_keeping_commits(&sandbox, json!({"merge": true, "force": true}));
        assert!(commits(&sandbox.host).is_superset(&sandboxes), "{applied:#?}");
        assert_eq!(sandbox.on_host("git log -1 --format=%s refs/sbx/s1/sandbox/worktrees/w/HEAD"), "second\n");
        assert_eq!(skipped(&applied), [".git/worktrees/w"]);
    });
}

#[test]
fn a_reflog_entry_of_the_other_hash_function_is_passed_over() {
    let inside = r#"c mine; id=$(printf %064d 1); mkdir -p .git/objects/00; touch .git/objects/00/${id#00}
        echo "$id $id a <a@example.test> 9999999999 +0000" | tee -a .git/logs/HEAD >.git/logs/refs/stash"#;
    in_both_modes(|| {
        let sandbox = diverged("", inside, "c theirs");
        let applied = sandbox.apply(json!({"merge": true})).unwrap();
        assert_eq!((&branches(&applied)[..], applied.rescued.len()), ("main>sbx/s1", 0));
        assert_eq!(sandbox.on_host("git log --all --format=%s | sort"), "base\nmine\ntheirs\n");
    });
}

#[test]
fn a_merge_is_bounded_in_refs_parents_and_memory() {
    let tags = r#"seq -f "$(git rev-parse @) refs/tags/%g" 10001 >.git/packed-refs"#;
    // 800 commits with 256 parents each. None of those exists, so a walk that gets as far as them fails otherwise.
    let parents = r#"mkdir ../c; tree=$(git rev-parse @^{tree}); missing=$(yes "parent $(printf %040d 1)" | head -n 256)
        text() { printf 'tree %s\n%s\nauthor n <n> 1 +0000\ncommitter n <n> %s +0000\n\n' $tree "$1" $2; }
        store() { git hash-object -w -t commit --literally "$@"; }
        for n in $(seq 800); do text "$missing" $n >../c/$n; done
        store ../c/* | sed 's/^/parent /' | split -l 200 - ../part
        for part in ../part*; do text "$(cat $part)" 900 | store --stdin; done | sed 's/^/parent /' >../tips
        git update-ref HEAD $(text "$(cat ../tips)" 901 | store --stdin)"#;
    let log = r#"name=refs/$(yes $(printf %0250d 0) | head -n 15 | tr '\n' /); mkdir -p .git/logs/$name
        yes "$(git rev-parse @) $(git rev-parse @) a <a> 1 +0000" | head -n 20000 >.git/logs/${name}x
        git tag $(yes a | head -n 100 | tr '\n' /)a"#;
    in_both_modes(|| {
        // These take some seconds, and do not depend on the mode.
        if is_privileged() {
            return;
        }
        let merge = |inside| {
            let sandbox = diverged("", "c mine", "");
            sandbox.run(inside);
            sandbox.on_host(&format!("{PRELUDE}; c theirs"));
            sandbox.apply(json!({"merge": true}))
        };
        for (inside, cause) in [(tags, "more than 10000 new refs"), (parents, "more than 200000 commits apart")] {
            let refusal = merge(inside).unwrap_err();
            assert!(refusal.message.contains(cause), "{refusal:?}");
        }
        let tag = &merge(log).unwrap().rescued[0];
        assert_eq!(tag.name, format!("refs/sbx/s1/{}", tag.object));
        // A copy of the log's name for each of its ids would take 150 MB.
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
        assert!(peak.trim().parse::<u64>().unwrap() < 120_000, "{peak}");
    });
}

#[test]
fn a_ref_that_replaces_an_object_needs_force_however_it_is_stored() {
    let replace = "git replace @:base $(echo other | git hash-object -w --stdin)";
    let symbolic = "git tag other $(echo other | git hash-object -w --stdin)
        git symbolic-ref refs/replace/$(git rev-parse @:base) refs/tags/other";
    let packed = format!("{replace}; git pack-refs --all");
    let cases = [("", replace), ("", &packed), ("", symbolic), (REFTABLE, replace)];
    in_both_modes(|| {
        for (before, inside) in cases.into_iter().filter(|case| case.0 != REFTABLE || has_reftable()) {
            let sandbox = diverged(before, inside, "");
            let name = format!(".git/refs/replace/{}", sandbox.on_host("git rev-parse @:base").trim());
            let refusal = sandbox.apply(json!({})).unwrap_err();
            assert!(refusal.kind == ErrorKind::Denied && refusal.message.contains(&name), "{refusal:?}");
            assert_eq!(
                sandbox.layer.sensitive(workspace(&sandbox.directory), &params(json!({}))).unwrap().paths,
                [name]
            );
            sandbox.apply(json!({"force": true})).unwrap();
            assert_eq!(sandbox.on_host("git show @:base"), "other\n");
            sandbox.remove();
        }
        diverged(replace, "git pack-refs --all", "").apply(json!({})).unwrap();
    });
}
