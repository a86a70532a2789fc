//! `--mount`, `--workspace-at` and `--no-workspace`.

use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde_json::json;

use crate::support::{assert_fails, exec, sbx};

in_every_mode!(paths_are_shown_elsewhere, a_moved_workspace_keeps_its_guards, a_mount_keeps_its_covers);

fn paths_are_shown_elsewhere(mode: Mode) {
    let world = World::new(mode);
    world.write("data/a", "a\n");
    world.write("workspace/sub/b", "b\n");
    let flags = ["--mount", "../data:/data", "--mount", "sub:/in/sub:ro", "--mount", "../data/a:/tmp/file:ro"];
    // Later ones are made ahead.
    for _ in 0..3 {
        let ran =
            world.run(&flags, "cat /data/a /in/sub/b /tmp/file; touch /data/new sub/new; ls ../data; touch /in/sub/x");
        assert_eq!(ran.stdout, "a\nb\na\n");
        assert_fails(&ran, "leave out its `:ro`");
    }
    assert_eq!(world.on_host("ls ../data sub | xargs"), "../data: a new sub: b new");

    let in_sub = |args: &[&str]| {
        finish(world.sbx(&["run", "--workspace", ".."]).args(args).current_dir(world.workspace.join("sub"))).success()
    };
    assert_eq!(in_sub(&["--workspace-at", "/app", "pwd"]), "/app/sub");
    assert_eq!(in_sub(&["--mount", "..:/src", "-w", "..", "ls", "/src"]), "sub");
    assert_eq!(world.run(&["--no-workspace"], "pwd; ls -A").success(), "/workspace");
    assert_eq!(world.run(&["--no-workspace", "--workspace-at", "/app"], "pwd; touch a").success(), "/app");

    world.write(
        "workspace/p.toml",
        "[filesystem]\nworkspace_at = '/app'\nmounts = [{ from = '../data', to = '/app/sub', access = 'read' }]",
    );
    assert_eq!(world.run(&["--profile", "./p.toml"], "cat sub/a").success(), "a");
}

fn a_moved_workspace_keeps_its_guards(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.gitconfig", "[user]\nname = Ann\nemail = ann@example.test\n");
    world.write("workspace/d/secret", "canary");
    world.on_host(
        "git init -q; git commit -q --allow-empty -m a; git worktree add -q inner; git worktree add -q ../side",
    );
    sbx(&world, &["create", "--name", "box", "--workspace-at", "/app", "--hide", "d/secret"]);
    let attempts =
        format!("cat d/secret {}/d/secret; mv d e; touch .git/hooks/x; mv .git g; true", world.workspace.display());
    let ran = exec(&world, "box", &attempts);
    assert_eq!(ran.stdout, "");
    assert!(ran.stderr.contains("Read-only file system"), "{ran:?}");
    // The host replaces the file, which takes the mount off it.
    world.on_host("git config branch.main.remote origin");
    exec(&world, "box", "git config core.hooksPath x; git remote add up https://example.test/a; git worktree prune")
        .success();
    eventually("the remote has reached the host", || world.on_host("git remote") == "up");
    assert_eq!(
        world.on_host("ls .git/worktrees d | xargs; grep -c hooksPath .git/config || true"),
        ".git/worktrees: inner side d: secret\n0"
    );

    let mut wire = world.connect();
    assert_eq!(wire.call("use_sandbox", json!({ "sandbox_id": "box" }))["workspace"], "/app");
    assert_eq!(wire.call("explain", json!({ "target": "/app/.git/hooks" }))["access"], "read");
    assert_eq!(wire.call("explain", json!({ "target": world.workspace }))["access"], "none");
    assert_fails(&finish(&mut world.sbx(&["allow", "box", "--ro", "../side"])), "no more paths");
}

fn a_mount_keeps_its_covers(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.ssh/id", "canary");
    world.write("home/.bashrc", "");
    world.write("home/notes", "notes\n");
    let ran =
        world.run(&["--mount", "~:/h"], "cat /h/notes /h/.ssh/id; echo x >>/h/.bashrc; mv /h/.ssh /h/s; touch /h/new");
    assert_eq!(ran.stdout, "notes\n");
    assert_eq!(world.on_host("cd; cat .bashrc; ls -A | xargs"), ".bashrc .ssh new notes");
    let ran = world.run(&["--mount", "..:/top:ro"], "cat /top/home/notes; ls /top/daemon/state /top/home/.ssh");
    assert_eq!((ran.stdout.as_str(), ran.stderr.matches("Permission denied").count()), ("notes\n", 2), "{ran:?}");
}

#[test]
fn a_mount_that_would_undo_a_rule_is_refused() {
    let world = World::new(Mode::User);
    world.write("data/d/a", "");
    world.on_host("git init -q; ln -s ../data link; ln -s /etc ../data/out; mkdir sub");
    for (flags, words) in [
        ("--mount ..:/top", "cannot be mounted writable: it holds"),
        ("--mount .git/hooks:/h", "cannot be mounted writable"),
        ("--mount .git/refs:/h", "it is in the workspace's repository"),
        ("--ro ../data/d --mount ../data:/d", "which is granted read-only"),
        ("--cow --mount sub:/s", "in a copy-on-write workspace"),
        ("--mount link:/l", "a command could have made"),
        ("--mount ../data:/d --ro ../data/out", "a command could have made"),
        ("--hide ../data --mount ../data/d:/d", "it is hidden"),
        ("--mount ../data:/proc/x", "the sandbox's own"),
        ("--mount ../data:/usr", "since the sandbox has /usr there"),
        ("--mount ../data:/a --mount sub:/a", "choose another path"),
        ("--mount ../data:/usr/nothing", "the mount point must exist"),
        ("--mount ../missing:/a", "must exist"),
        ("--mount ../data:relative", "write it like ./data:/data"),
        ("--mount ../data:/a/../b", "not a plain absolute path"),
        ("--workspace-at app", "not a plain absolute path"),
        ("--workspace-at /app --ro ..", "cannot be shown elsewhere"),
    ] {
        assert_fails(&world.run(&Vec::from_iter(flags.split(' ')), "true"), words);
    }
}
