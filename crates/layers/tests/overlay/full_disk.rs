//! A discard needs no room, and an apply says which disk has none.

use std::path::Path;

use serde_json::json;

use crate::support::*;

/// Takes the last byte of the filesystem that the workspace and the layer share.
fn fill(sandbox: &Sandbox) {
    assert_eq!(sh(&sandbox.top, "stat -fc %T ."), "tmpfs\n", "this test needs a tmpfs that holds xattrs: Linux 6.6");
    sh(&sandbox.top, "head -c 100M /dev/zero >>filler || true");
}

#[test]
fn a_discard_works_on_a_full_disk() {
    const BIG: &str = "head -c 100k /dev/zero";
    let cases: [(&str, &str); 9] = [
        ("touch new", "new"),
        ("echo 2 >>f", "f"),
        ("echo 2 >>f; mv g h", "f"),
        ("rm f", "f"),
        ("mv f h", "f h"),
        ("rm -r d", "d"),
        ("rm -r d; mkdir d; echo 2 >d/f; chmod 555 d", "d"),
        ("rm -r d; mkdir d; touch d/new", "d/new"),
        ("mv d e; touch e/new", "e/new"),
    ];
    in_both_modes(|| {
        for (inside, paths) in cases {
            eprintln!("{inside} / {paths}");
            // What remains is too large to copy in the room that the discard makes.
            let sandbox = Sandbox::new(&format!("mkdir d; echo 1 | tee f g d/f; {BIG} >kept"));
            sandbox.run(&format!("echo 2 >>kept; {inside}"));
            let (host, mut view) = (snapshot(&sandbox.host), snapshot(&sandbox.view));
            let paths = Vec::from_iter(paths.split(' '));
            let is_dropped = |path: &Path| paths.iter().any(|dropped| path.starts_with(dropped));
            view.retain(|path, _| !is_dropped(path));
            view.extend(host.clone().into_iter().filter(|(path, _)| is_dropped(path)));
            fill(&sandbox);
            sandbox.discard(json!({"paths": paths})).unwrap();
            assert!(snapshot(&sandbox.view) == view);
            fill(&sandbox);
            let error = sandbox.apply(json!({})).unwrap_err();
            assert!(error.is_errno("ENOSPC") && error.message.contains("state directory"), "{error:?}");
            sandbox.discard(json!({})).unwrap();
            assert!(snapshot(&sandbox.view) == host && snapshot(&sandbox.host) == host);
            sandbox.remove();
        }
    });
}

#[test]
fn half_of_a_rename_is_discarded_once_there_is_room() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("echo 1 >f");
        sandbox.run("mv f g; head -c 100k /dev/zero >big");
        fill(&sandbox);
        assert!(sandbox.discard(json!({"paths": ["f"]})).unwrap_err().message.contains("both names"));
        assert_eq!(sandbox.status(), "A big D f A g");
        assert_eq!(sandbox.discard(json!({"paths": ["f", "big"]})).unwrap().discarded, Some(2));
        assert_eq!(sandbox.run("cat f g"), "1\n1\n");
    });
}

#[test]
fn one_file_of_a_removed_directory_does_not_bring_back_the_others() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("mkdir d; touch d/a d/b");
        sandbox.run("rm -r d; head -c 100k /dev/zero >big");
        let before = sandbox.status();
        fill(&sandbox);
        assert!(sandbox.discard(json!({"paths": ["d/a"]})).unwrap_err().message.contains("that whole directory"));
        assert_eq!(sandbox.status(), before);
        sandbox.discard(json!({"paths": ["d/a", "big"]})).unwrap();
        assert_eq!(sandbox.run("ls d"), "a\n");
    });
}
