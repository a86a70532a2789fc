//! What a person reviewing a sandbox sees, case by case.

use std::fs;
use std::os::unix::fs::MetadataExt;

use sandboxd_protocol::ErrorKind;
use serde_json::json;

use crate::support::*;

const GIT: &str = "git -c user.name=n -c user.email=n@example.test -c maintenance.auto=false";

#[test]
fn a_patch_names_objects_as_the_hosts_repository_does() {
    in_both_modes(|| {
        configure_git();
        let init = "git init -q --object-format=sha256";
        // Each sets up the host, and has the sandbox do something beside its changes.
        for (host, inside) in [
            (init.to_owned(), ""),
            (format!("{init} .."), ""),
            (format!("{init} --separate-git-dir ../store"), ""),
            (format!("{init} ../r; git -C ../r worktree add -q --orphan ../host"), ""),
            (format!(r#"{init}; sed -i 's/objectformat = sha256/objectFormat="sha256" ; set/' .git/config"#), ""),
            (format!("{init} ..; git init -q"), ""),
            (format!("git init -q; {init} d"), ""),
            ("true".to_owned(), init),
        ] {
            let files = r"mkdir -p d; printf '\0old' | tee d/edited gone; echo old >text";
            let sandbox = Sandbox::new(&format!("{host}; {files}"));
            sandbox.run(&format!("{inside}\n printf '\\0new' | tee d/edited added; rm gone; echo new >text"));
            let patch = sandbox.diff(json!({})).patch;
            fs::write(sandbox.top.join("patch"), &patch).unwrap();
            let text_id = sandbox.on_host("git hash-object text");
            assert!(patch.contains(&format!("index {}..", &text_id[..7])), "{host}: {patch}");
            let apply = r#"git apply --directory="$(git rev-parse --show-prefix)" ../patch; test ! -e gone"#;
            assert_eq!(sandbox.on_host(&format!("{apply}; cat added d/edited text")), "\0new\0newnew\n", "{host}");
        }
    });
}

#[test]
fn only_real_changes_are_listed() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("mkdir d e; echo 1 | tee same edit mode gone d/kept d/lost e/f");
        sandbox.run("touch mode; echo 1 >same; mkfifo pipe");
        assert!(!sandbox.layer.check(workspace(&sandbox.directory)).unwrap());
        sandbox
            .run("echo 2 >edit; chmod +x mode; rm -r gone d; mkdir d empty; echo 1 >d/kept; mv e moved; ln -s x link");
        assert_eq!(sandbox.status(), "D d/lost D e/f M edit A empty D gone A link M mode A moved/f");
        assert_eq!(sandbox.list(json!({})).skipped[0].path, "pipe");
        let diff = sandbox.diff(json!({"paths": [sandbox.host.join("edit")]}));
        let expected =
            "diff --git a/edit b/edit\nindex d00491f..0cfbf08 100644\n--- a/edit\n+++ b/edit\n@@ -1 +1 @@\n-1\n+2\n";
        assert_eq!((&diff.patch[..], diff.files[0].insertions, diff.files[0].deletions), (expected, 1, 1));
        assert_eq!(sandbox.diff(json!({})).patch.contains("rename from e/f\nrename to moved/f\n"), is_privileged());
        assert_eq!(sandbox.apply(json!({"paths": ["typo"]})).unwrap_err().kind, ErrorKind::NotFound);
        for paths in [json!([]), json!([""]), json!(["../x"]), json!(["/elsewhere"])] {
            assert_eq!(sandbox.discard(json!({"paths": paths})).unwrap_err().kind, ErrorKind::InvalidParams);
        }
        let applied = sandbox.apply(json!({})).unwrap();
        assert_eq!((applied.applied, applied.skipped.len(), sandbox.host.join("pipe").exists()), (8, 1, false));
    });
}

#[test]
fn the_hosts_own_changes_are_conflicts() {
    const CONFLICTS: [(&str, &str); 8] = [
        ("echo 2 >f", "echo 3 >f"),
        ("echo 2 >new", "echo 3 >new"),
        ("echo 2 >f", "rm f"),
        ("rm f", "echo 3 >f"),
        ("rm -r d", "touch d/new"),
        ("echo 2 >d/f", "rm -r d"),
        ("echo 2 >d/f", "chmod 700 d"),
        ("echo 2 >d/f", "mv d away; ln -s away d"),
    ];
    in_both_modes(|| {
        for sandbox in CONFLICTS.into_iter().flat_map(changed_on_both_sides) {
            let before = snapshot(&sandbox.host);
            assert_eq!(sandbox.apply(json!({"force": true})).unwrap_err().kind, ErrorKind::Conflict);
            assert!(sandbox.status().contains('!'));
            assert_eq!(snapshot(&sandbox.host), before);
            sandbox.apply(json!({"paths": ["unrelated"]})).unwrap();
            assert_eq!(sandbox.apply(json!({})).unwrap_err().kind, ErrorKind::Conflict);
            let view = snapshot(&sandbox.view);
            sandbox.apply(json!({"overwrite": true})).unwrap();
            assert_eq!(snapshot(&sandbox.host), view);
        }
    });
}

#[test]
fn the_hosts_other_changes_are_not() {
    const CASES: [(&str, &str); 4] = [
        ("echo 2 >f; touch new", "touch other; echo 3 >d/f"),
        ("mv f g; mv d e", "touch other"),
        ("echo 2 >f", "echo 2 >f"),
        ("rm f", "rm f"),
    ];
    in_both_modes(|| {
        for sandbox in CASES.into_iter().flat_map(changed_on_both_sides) {
            sandbox.unmount();
            sandbox.mount();
            let view = snapshot(&sandbox.view);
            sandbox.apply(json!({})).unwrap();
            assert_eq!(snapshot(&sandbox.host), view);
        }
    });
}

/// Two sandboxes: the host changes one before its changes were ever listed, and the other after.
fn changed_on_both_sides((inside, outside): (&str, &str)) -> [Sandbox; 2] {
    eprintln!("{inside} / {outside}");
    let sandboxes = [(); 2].map(|()| Sandbox::new("mkdir d; echo 1 | tee f d/f"));
    sandboxes.iter().for_each(|sandbox| drop(sandbox.run(&format!("{inside}; touch unrelated"))));
    sandboxes[1].status();
    sandboxes.iter().for_each(|sandbox| drop(sh(&sandbox.host, outside)));
    sandboxes
}

#[test]
fn our_own_applies_are_no_conflict_but_what_follows_them_is() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("echo 1 | tee a c; ln a b");
        sandbox.run("echo 2 | tee a b c");
        sandbox.apply(json!({"paths": ["a"]})).unwrap();
        sandbox.run("echo 3 >a; echo 3 >>c; mv c d");
        assert_eq!(sandbox.status(), "M a M b D c A d");
        sandbox.apply(json!({"paths": ["a"]})).unwrap();
        fs::write(sandbox.host.join("a"), "4\n").unwrap();
        sandbox.run("echo 5 >a");
        assert_eq!(sandbox.status(), "!M a M b D c A d");
        sandbox.discard(json!({"paths": ["a"]})).unwrap();
        assert_eq!(sandbox.run("cat a; echo 6 >a"), "4\n");
        assert_eq!(sandbox.status(), "M a M b D c A d");
    });
}

#[test]
fn a_commit_applies_but_a_hook_needs_force() {
    in_both_modes(|| {
        let sandbox =
            Sandbox::new(&format!("git init -q; echo out >.gitignore; touch f; git add .; {GIT} commit -qm one"));
        sandbox.run(&format!("echo 2 >f; {GIT} commit -qam two; mkdir -p out/x; echo abc | tee out/a out/x/b"));
        assert_eq!(sandbox.status(), "M f");
        let summaries = sandbox.list(json!({})).summaries;
        assert_eq!(summaries[0].path, ".git");
        assert_eq!((&summaries[1].path[..], summaries[1].added, summaries[1].bytes), ("out", 2, 8));
        assert_eq!(sandbox.list(json!({"paths": ["out/x"]})).changes[0].path, "out/x/b");
        assert_eq!(sandbox.diff(json!({})).files.len(), 1);
        assert_eq!(sandbox.diff(json!({"all": true})).files.len(), 3);
        sandbox.apply(json!({})).unwrap();
        assert_eq!(
            sh(&sandbox.host, "git fsck; git status --short; git log --format=%s; cat out/a"),
            "two\none\nabc\n"
        );

        sandbox.run("mkdir -p .git/hooks; echo '# hook' >.git/hooks/pre-commit; touch out/.envrc; echo f >>.gitignore; echo 3 >f");
        assert_eq!(sandbox.status(), "*A .git/hooks/pre-commit M .gitignore M f *A out/.envrc");
        assert_eq!(sandbox.diff(json!({})).skipped[0].path, ".git/hooks/pre-commit");
        assert!(sandbox.diff(json!({"paths": [".git/hooks"]})).patch.contains("+# hook"));
        assert_eq!(sandbox.apply(json!({})).unwrap_err().kind, ErrorKind::Denied);
        assert!(!sandbox.host.join(".git/hooks/pre-commit").exists());
        assert_eq!(sandbox.apply(json!({"force": true})).unwrap().applied, 4);
    });
}

#[test]
fn apply_follows_no_link_and_makes_nothing_set_id() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("mkdir ../outside; echo 1 >../outside/f; ln -s ../outside d; ln -s ../outside/f l");
        let outside = snapshot(&sandbox.top.join("outside"));
        sandbox.run("rm d l; mkdir d; echo 2 | tee d/f l; chmod 6755 l");
        sandbox.apply(json!({})).unwrap();
        assert_eq!(snapshot(&sandbox.top.join("outside")), outside);
        assert_eq!(sh(&sandbox.host, "cat d/f; stat -c %a l"), "2\n755\n");
    });
}

#[test]
fn modes_that_shut_the_owner_out_survive() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("mkdir ro; touch ro/old; chmod 555 ro");
        sandbox.run("mkdir -p a/b; echo 1 | tee a/b/f rest; chmod 0 a/b/f a/b a rest; chmod u+w ro; mv ro/old ro/new; chmod u-w ro");
        let view = snapshot(&sandbox.view);
        assert_eq!(sandbox.status(), "A a/b/f A rest A ro/new D ro/old");
        assert_eq!(sandbox.diff(json!({})).files.len(), 4);
        sandbox.apply(json!({"paths": ["ro"]})).unwrap();
        assert_eq!(snapshot(&sandbox.view), view);
        sandbox.apply(json!({})).unwrap();
        assert_eq!(snapshot(&sandbox.host), view);
    });
}

#[test]
fn new_files_land_with_the_workspaces_owner_and_replaced_ones_keep_theirs() {
    in_both_modes(|| {
        let sandbox = Sandbox::new(if is_privileged() { "touch f; chown 7:8 .; chown 9:10 f" } else { "touch f" });
        let owner = |name| fs::symlink_metadata(sandbox.host.join(name)).map(|stat| (stat.uid(), stat.gid())).unwrap();
        let (top, file) = (owner("."), owner("f"));
        sandbox.run("rm f; echo 2 >f; mkdir d; touch d/new; ln -s f l");
        sandbox.apply(json!({})).unwrap();
        assert_eq!(["f", "d", "d/new", "l"].map(owner), [file, top, top, top]);
    });
}

#[test]
fn a_layer_is_locked_versioned_and_removed_however_deep() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("true");
        let deepen = || {
            let mut directory = fs::File::open(&sandbox.view).unwrap();
            for _ in 0..3000 {
                rustix::fs::mkdirat(&directory, "d", rustix::fs::Mode::RWXU).unwrap();
                let next = rustix::fs::openat(&directory, "d", rustix::fs::OFlags::CLOEXEC, rustix::fs::Mode::empty());
                rustix::fs::fchmod(&directory, rustix::fs::Mode::empty()).unwrap();
                directory = next.unwrap().into();
            }
        };
        deepen();
        assert_eq!(
            sandbox.layer.list(workspace(&sandbox.directory), &params(json!({}))).unwrap_err().kind,
            ErrorKind::LimitExceeded
        );
        assert_eq!(sandbox.discard(json!({})).unwrap().discarded, None);
        assert!(sandbox.layer.is_untouched().unwrap());
        deepen();
        sandbox.unmount();

        let Sandbox { store, layer, top, .. } = sandbox;
        assert_eq!(store.load("s1").err().unwrap().kind, ErrorKind::Busy);
        assert_eq!(store.load("../s1").err().unwrap().kind, ErrorKind::InvalidParams);
        drop(layer);
        let path = top.join("state/s1/sandbox.json");
        fs::write(&path, r#"{"version":2,"data":[]}"#).unwrap();
        assert_eq!(store.load("s1").err().unwrap().kind, ErrorKind::Unsupported);
        let first_format = r#"{"version":1,"data":{"id":"s1","name":"n","workspace":"/w","created_ms":1,"spec":{}}}"#;
        fs::write(&path, first_format).unwrap();
        assert_eq!(store.list().unwrap(), ["s1"]);
        let layer = store.load("s1").unwrap();
        assert_eq!(layer.metadata().name.as_deref(), Some("n"));
        store.remove(&layer).unwrap();
        assert_eq!(fs::read_dir(top.join("state")).unwrap().count(), 0);
    });
}
