//! The commits that a list and a diff name, held against git's own log.

use std::fs;

use fastrand::Rng;
use sandboxd_layers::Reader;
use serde_json::json;

use crate::repositories::*;
use crate::support::*;

/// Like `main:two main:one`.
fn listed(sandbox: &Sandbox) -> String {
    let listed = sandbox.list(json!({}));
    assert!(listed.repositories.iter().all(|it| it.unreadable.is_none() && !it.more_commits), "{listed:#?}");
    assert_eq!(listed.commits, sandbox.diff(json!({})).commits);
    let shown =
        listed.commits.iter().map(|it| format!("{}:{}", it.branch.as_ref().unwrap_or(&it.ref_name), it.subject));
    shown.collect::<Vec<_>>().join(" ")
}

#[test]
fn commits_are_read_however_git_stores_them() {
    // The messages are much alike, so git stores these commits as deltas.
    let long = r#"for n in 1 2 3; do git commit -q --allow-empty -m $n -m "$(seq 500)"; done"#;
    let packings = ["", "git gc -q", "git -c repack.useDeltaBaseOffset=false repack -qadf"];
    in_both_modes(|| {
        for format in ["git gc -q", SHA256].into_iter().chain(has_reftable().then_some(REFTABLE)) {
            for packing in packings {
                let sandbox = diverged(format, &format!("c one; {long}; {packing}"), "");
                assert_eq!(listed(&sandbox), "main:3 main:2 main:1 main:one");
                let diff = sandbox.diff(json!({}));
                assert!(diff.commits.iter().map(|it| &it.id[..]).eq(sandbox.run("git rev-list -4 @").lines()));
                assert!(diff.files.iter().map(|file| &file.change.path).eq(["one"]), "{diff:#?}");
                sandbox.remove();
            }
        }
    });
}

#[test]
fn only_what_the_host_lacks_is_listed() {
    let cases = [
        ("c old", "git gc -q; git branch other @~; git tag -am note v1", "", ""),
        ("", "c mine", "c theirs; git gc -q", "main:mine"),
        ("", "c a; git checkout -qb side/x; c b", "", "side/x:b main:a"),
        ("", "git checkout -q --detach; c a", "", "HEAD:a"),
        ("", "c a; git tag -am note v1; git reset -q --hard @~", "", "refs/tags/v1:a"),
        ("", "c a; git commit -q --amend -m 'two\nlines\n\nbody'", "", "main:two lines"),
        ("", "git init -q n; cd n; c inner", "", "main:inner"),
    ];
    in_both_modes(|| {
        for (before, inside, after, wanted) in cases {
            let sandbox = diverged(before, inside, after);
            assert_eq!(listed(&sandbox), wanted);
            sandbox.remove();
        }
        let many = "for n in $(seq 201); do
            printf 'commit refs/heads/long\ncommitter n <n> %s +0000\ndata 0\n' $n; done | git fast-import --quiet";
        let listed = diverged("", many, "").list(json!({}));
        assert_eq!((listed.commits.len(), listed.repositories[0].more_commits), (200, true));
    });
}

#[test]
fn a_bad_object_is_named_and_hides_nothing_else() {
    let damages = [
        "echo junk >$object",
        ": >$object",
        "truncate -s 1T $object",
        "mkfifo $object",
        "ln -s /dev/zero $object",
        // A sound object under another's name.
        "cp $(path main) $object",
        // It unpacks to 17 MiB.
        "head -c 17M /dev/zero | git hash-object -w -t commit --literally --stdin >.git/refs/heads/bad",
        "echo junk | git hash-object -w -t commit --literally --stdin >.git/refs/heads/bad",
        "echo junk >.git/refs/heads/bad",
    ];
    let start = r#"git checkout -qb bad; c bad; git checkout -q main; c good
        path() { git rev-parse $1 | sed 's,^..,.git/objects/&/,'; }; object=$(path bad); rm -f $object"#;
    in_both_modes(|| {
        for damage in damages {
            let sandbox = diverged("", &format!("{start}; {damage}"), "c theirs");
            let diff = sandbox.diff(json!({}));
            assert!(diff.commits.iter().map(|it| &it.subject).eq(["good"]), "{diff:#?}");
            assert!(diff.repositories[0].unreadable.is_some() && diff.patch.contains("+good\n"), "{diff:#?}");
            sandbox.remove();
        }
        let sandbox =
            diverged("", "c mine; echo junk | tee $(find .git/objects -type f -newer base -delete -print)", "");
        sandbox.on_host(&format!("{PRELUDE}; c theirs"));
        let before = snapshot(&sandbox.host);
        let refusal = sandbox.apply(json!({"merge": true})).unwrap_err();
        assert!(refusal.message.contains("an object is damaged"), "{refusal:?}");
        assert!(snapshot(&sandbox.host) == before);
    });
}

#[test]
fn a_damaged_pack_gives_the_true_commits_or_says_that_it_cannot() {
    in_both_modes(|| {
        let commit = r#"for n in 1 2 3; do git commit -q --allow-empty -m $n -m "$(seq 200)"; done"#;
        let sandbox = diverged("", &format!("{commit}; git repack -qd; chmod -R u+w .git/objects/pack"), "");
        let (sound, mut rng, mut refused) = (sandbox.list(json!({})).commits, Rng::with_seed(0), 0);
        assert_eq!(sound.len(), 3);
        let files = sandbox.run("ls .git/objects/pack/*.idx .git/objects/pack/*.pack");
        for _ in seeds(150) {
            let file = sandbox.view.join(rng.choice(Vec::from_iter(files.lines())).unwrap());
            let whole = fs::read(&file).unwrap();
            let (mut bytes, at) = (whole.clone(), rng.usize(..whole.len()));
            match rng.u8(..3) {
                0 => bytes.truncate(at),
                1 => bytes[at] ^= 1 << rng.u8(..8),
                _ => bytes[at..].iter_mut().take(16).for_each(|byte| *byte = 0xff),
            }
            fs::write(&file, bytes).unwrap();
            let listed = sandbox.list(json!({}));
            let is_refused = listed.repositories[0].unreadable.is_some();
            assert!(sound.starts_with(&listed.commits) && is_refused == (listed.commits != sound), "{listed:#?}");
            refused += u32::from(is_refused);
            fs::write(&file, whole).unwrap();
        }
        assert!(refused > 0);
    });
}

#[test]
fn a_file_that_was_moved_among_the_refs_is_not_quoted() {
    let secret = "5ec2e7".repeat(7)[..40].to_owned();
    let before = format!(
        "mkdir private; echo {secret} >private/key; cp -a .git copy; echo {secret} refs/heads/{secret} >copy/packed-refs
        chmod 600 private/key copy/packed-refs; chown 1234 private/key copy/packed-refs"
    );
    in_both_modes(|| {
        // Only root's overlay renames a directory of the host's.
        let moves = ["mv private .git/refs/heads/s", "rm -rf .git; mv copy .git", "mv private/key .git/refs/heads/s"];
        for inside in moves.iter().filter(|_| is_privileged()) {
            let sandbox = diverged(&before, inside, "");
            let diff = sandbox.layer.diff(
                workspace(&sandbox.directory),
                &params(json!({"git": true})),
                Reader::WorkspaceOwner,
            );
            let (diff, list) = (diff.unwrap(), sandbox.list(json!({})));
            assert!(diff.refusal.is_some() && !format!("{diff:?} {list:?}").contains(&secret), "{diff:#?}");
        }
    });
}
