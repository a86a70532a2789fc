//! Git repositories in which the sandbox and the host both work.

use sandboxd_protocol::changes::Applied;
use serde_json::Value;

use crate::support::*;

/// `c NAME` commits a file of that name.
pub const PRELUDE: &str = r#"c() { echo "$1" >"$1"; git add "$1"; git commit -qm "$1"; }"#;
pub const REFTABLE: &str = "rm -rf .git; git init -q --ref-format=reftable; c base";
pub const SHA256: &str = "rm -rf .git; git init -q --object-format=sha256; c base";

/// Git has had reftables since 2.45.
pub fn has_reftable() -> bool {
    let has = sh(&std::env::temp_dir(), "git init -h 2>&1 || true").contains("ref-format");
    assert!(has || std::env::var_os("CI").is_none(), "this test needs git 2.45");
    has
}

/// A repository with one commit. Then `before` runs on the host, `inside` in the sandbox, and `after` on the host.
pub fn diverged(before: &str, inside: &str, after: &str) -> Sandbox {
    eprintln!("{before} / {inside} / {after}");
    configure_git();
    let sandbox = Sandbox::new(&format!("{PRELUDE}; git init -q; c base; {before}"));
    sandbox.run(&format!("{PRELUDE}; {inside}"));
    sandbox.status();
    sandbox.on_host(&format!("{PRELUDE}; {after}"));
    sandbox
}

pub fn apply_keeping_commits(sandbox: &Sandbox, request: Value) -> Applied {
    let before = commits(&sandbox.host);
    let applied = sandbox.apply(request).unwrap();
    check_repositories(&sandbox.host);
    assert!(commits(&sandbox.host).is_superset(&before), "{applied:#?}");
    applied
}
