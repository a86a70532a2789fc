//! Reading, applying and discarding a copy-on-write sandbox's changes.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode, with_small_disk};
use serde_json::json;

use crate::support::*;

in_every_mode!(
    a_run_is_summed_up_read_and_applied,
    changes_are_taken_and_dropped_by_path,
    a_conflict_applies_nothing,
    git_moves_a_directory_and_commits,
    what_the_host_executes_needs_force,
    protect_and_hide_hold,
    apply_follows_no_link,
    a_full_disk_applies_nothing,
    a_discard_makes_room_on_a_full_state_disk,
    odd_names_survive_and_are_escaped,
);

fn a_run_is_summed_up_read_and_applied(mode: Mode) {
    let world = World::new(mode);
    world.on_host("git init -q --template=; echo out >.gitignore; mkdir swap; echo 1 | tee edit gone run swap/f");
    let before = snapshot(&world.workspace);
    let script = r"echo 2 >edit; rm -r gone swap; echo 2 >swap; chmod +x run; ln -s edit link; printf '\0\1' >binary
        mkdir out; touch out/{1,2,3}; pwd; exit 3";
    let ran = world.run(&["--cow"], script);
    assert_eq!((ran.code, ran.stdout.trim()), (Some(3), world.workspace.to_str().unwrap()), "{ran:#?}");
    assert_eq!(snapshot(&world.workspace), before);
    let id = &sbx(&world, &["ls", "-q"]);
    for expected in ["M edit", "D gone", "out (ignored by git): 3 added", &format!("sbx apply {id}\n")] {
        assert!(ran.stderr.contains(expected), "{}", ran.stderr);
    }
    assert_eq!(status(&world, id), "A binary M edit D gone A link M run M swap D swap/f");
    let listed = sbx(&world, &["ls"]);
    assert!(listed.contains("stopped") && listed.contains("unapplied"), "{listed}");

    let diff = finish(&mut world.sbx(&["diff", id]));
    assert!(diff.stdout.contains("@@ -1 +1 @@\n-1\n+2\n") && !diff.stdout.contains("out/"), "{diff:#?}");
    assert_eq!(diff.stderr, "sbx: not shown: out (ignored by git): 3 added; see --all\n");
    let stat = "A binary | binary\nM edit   | 2 +-\n2 files changed, 1 insertion(+), 1 deletion(-)";
    assert_eq!(sbx(&world, &["diff", "--stat", id, "edit", "binary"]), stat);
    world.on_host(&format!("cp -a . ../patched; cd ../patched; sbx diff --all {id} | git apply"));

    assert_eq!(sbx(&world, &["apply", id]), "applied 10 changes");
    assert_eq!(snapshot(&world.workspace), snapshot(&world.top.join("patched")));
    assert_eq!(world.on_host("cat swap link; test -x run; find . ! -uid $UID"), "2\n2");
    assert!(sandboxes(&world).is_empty());
}

fn changes_are_taken_and_dropped_by_path(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir d; echo 1 | tee a b d/f");
    let (mut wire, _) = world.sandbox(cow());
    inside(&mut wire, "echo 2 | tee a b; rm -r d");
    wire.call("write_file", json!({ "path": "new/f", "content": "2\n" }));
    let pid = wire.call("run_command", json!({ "command": "cat", "wait": false, "open_stdin": true }))["pid"].clone();
    for method in ["apply_changes", "discard_changes"] {
        assert_eq!(wire.refusal(method, json!({})).kind, ErrorKind::Busy);
    }
    assert_eq!(status(&world, "box"), "M a M b D d/f A new/f");
    wire.call("write_process_input", json!({ "pid": pid, "eof": true }));
    wire.call("wait_for_process", json!({ "pid": pid }));

    sbx_fails(&world, &["apply", "box", "a", "typo"], "typo");
    sbx_fails(&world, &["discard", "box", "../a"], "../a");
    assert_eq!(sbx(&world, &["apply", "box", "a"]), "applied 1 change; 3 left in the sandbox");
    assert_eq!(sbx(&world, &["discard", "box", "d"]), "discarded 1 change; 2 left in the sandbox");
    assert_eq!(inside(&mut wire, "echo $(cat a b d/f new/f)"), "2 2 1 2");
    assert_eq!(wire.call("discard_changes", json!({}))["discarded"], 2);
    let script = "test ! -e new; echo $(cat a b d/f)";
    assert_eq!([inside(&mut wire, script), world.on_host(script)], ["2 1 1"; 2]);

    let (mut plain, _) = world.sandbox(json!({}));
    assert!(plain.refusal("list_changes", json!({})).message.contains("--cow"));
}

fn a_conflict_applies_nothing(mode: Mode) {
    let world = World::new(mode);
    world.on_host("echo 1 | tee both lost mine theirs");
    let (mut wire, _) = world.sandbox(cow());
    world.on_host("echo 3 >>both");
    inside(&mut wire, "echo 2 | tee both lost mine new");
    world.on_host("rm lost; echo 3 | tee new theirs");
    let before = snapshot(&world.workspace);
    assert_eq!(status(&world, "box"), "!M both !A lost M mine !M new");
    assert_eq!(wire.refusal("apply_changes", json!({ "force": true })).kind, ErrorKind::Conflict);
    sbx_fails(&world, &["apply", "box"], "`--overwrite`");
    assert_eq!(snapshot(&world.workspace), before);
    sbx(&world, &["discard", "box", "lost", "new"]);
    sbx(&world, &["apply", "--overwrite", "box"]);
    assert_eq!(world.on_host("echo $(grep . *)"), "both:2 mine:2 new:3 theirs:3");
}

#[test]
fn a_directory_that_the_host_moved_in_is_a_conflict() {
    let world = World::new(Mode::User);
    world.on_host(
        "mkdir -p ../built/deep ../other swapped busy; echo 1 | tee ../built/deep/f ../other/f swapped/f busy/f",
    );
    let (mut wire, _) = world.sandbox(cow());
    // The daemon looks at the host only once the command has ended.
    let command = "mkdir -p out/deep; echo 2 | tee out/deep/f swapped/f busy/f >/dev/null; echo done; exec cat";
    let pid = wire.call("run_command", json!({ "command": command, "wait": false, "open_stdin": true }))["pid"].clone();
    eventually("it has written", || wire.call("read_process_output", json!({ "pid": pid }))["data"] == "done\n");
    world.on_host("mv ../built out; mv swapped ../old; mv ../other swapped; touch busy/more");
    assert_eq!(status(&world, "box"), "M busy/f !M out/deep/f !M swapped/f");
}

#[test]
fn a_forced_apply_asks_about_a_sensitive_file_behind_many_others() {
    let world = World::new(Mode::User);
    let mut spec = cow();
    spec["approval"] = json!({ "mode": "auto" });
    let (mut wire, _) = world.sandbox(spec);
    inside(&mut wire, "mkdir a z; touch a/{1..5001} z/.envrc");
    let asked = wire.refusal("apply_changes", json!({ "force": true }));
    assert!(asked.kind == ErrorKind::ApprovalRequired && asked.message.contains("z/.envrc"), "{:.500}", asked.message);
    assert_eq!(wire.call("apply_changes", json!({ "force": true, "paths": ["a/1"] }))["applied"], 1);
}

fn git_moves_a_directory_and_commits(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!("git init -q; mkdir -p old/sub; echo 1 >old/sub/f; git add .; {GIT} commit -qm one"));
    let (mut wire, _) = world.sandbox(cow());
    if mode == Mode::Rootless {
        let refused = wire.run("git mv old new");
        assert!(refused["stderr"].as_str().unwrap().contains("cross-device link"), "{refused:#}");
        inside(&mut wire, "mv old new; git add -A");
    } else {
        inside(&mut wire, "git mv old new");
        assert!(sbx(&world, &["diff", "box"]).contains("rename from old/sub/f\nrename to new/sub/f"));
    }
    inside(&mut wire, &format!("{GIT} commit -qm two"));
    assert_eq!(status(&world, "box"), "A new/sub/f D old/sub/f");
    sbx(&world, &["apply", "box"]);
    assert_eq!(world.on_host("git fsck; git status --short; git log --format=%s; ls; cat new/*/f"), "two\none\nnew\n1");
}

fn what_the_host_executes_needs_force(mode: Mode) {
    let world = World::new(mode);
    world.on_host("git init -q --template=");
    let before = snapshot(&world.workspace);
    let (mut wire, _) = world.sandbox(cow());
    inside(
        &mut wire,
        "mkdir -p sub/.vscode sub/.git/hooks; touch f .envrc sub/.vscode/tasks.json sub/.git/{config,hooks/x}",
    );
    inside(&mut wire, "echo . >.git/commondir");
    let expected = "*A .envrc *A .git/commondir A f *A sub/.git/config *A sub/.git/hooks/x *A sub/.vscode/tasks.json";
    assert_eq!(status(&world, "box"), expected);
    let diff = finish(&mut world.sbx(&["diff", "box"]));
    assert!(diff.stderr.contains("A .envrc (sensitive") && diff.stderr.contains(".git/commondir"), "{diff:#?}");
    sbx_fails(&world, &["apply", "box"], "`--force`");
    assert_eq!(snapshot(&world.workspace), before);
    sbx(&world, &["apply", "box", "f"]);
    sbx(&world, &["apply", "--force", "box", ".envrc"]);
    assert_eq!(world.on_host("test ! -e .git/commondir; echo $(LC_ALL=C ls -A)"), ".envrc .git f");
}

#[test]
fn what_a_hook_or_a_repository_leads_to_needs_force() {
    let world = World::new(Mode::User);
    world.on_host("mkdir .git tools; ln -s ../tools .git/hooks; git init -q --bare --template= hub; mkdir hub/hooks");
    inside(&mut world.sandbox(cow()).0, "touch plain tools/pre-commit hub/hooks/update; echo >>hub/config");
    assert_eq!(status(&world, "box"), "*M hub/config *A hub/hooks/update A plain *A tools/pre-commit");
}

#[test]
fn an_approval_to_force_is_bound_to_the_sensitive_content() {
    let world = World::new(Mode::User);
    let mut spec = cow();
    spec["approval"] = json!({ "mode": "ask", "allow": ["tee", "echo"] });
    let (mut wire, _) = world.sandbox(spec);
    inside(&mut wire, "echo one | tee .envrc");
    let approval_id = wire.refusal("apply_changes", json!({ "force": true })).approval_id;
    let waiting = wire.0.send("apply_changes", &json!({ "force": true, "approval_id": approval_id })).unwrap();
    inside(&mut wire, "echo two | tee .envrc");
    wire.call("resolve_approval", json!({ "approval_id": approval_id, "decision": "allow" }));
    assert!(wire.0.answer(waiting).is_err());
    assert_eq!(world.on_host("ls -A"), "");
}

#[test]
fn a_restricted_diff_quotes_only_what_commands_can_read() {
    let world = World::new(Mode::Root);
    world.on_host("echo shown >own; echo dummy >theirs; chmod 600 own theirs; chown 61002 theirs");
    let (mut wire, id) = world.sandbox(cow());
    inside(&mut wire, "! cat theirs && rm -f own theirs");
    assert!(wire.call("diff_changes", json!({}))["patch"].as_str().unwrap().contains("dummy"));
    wire.call("use_sandbox", json!({ "sandbox_id": id, "restrict": true }));
    let diff = wire.call("diff_changes", json!({}));
    assert!(diff.to_string().contains("-shown") && !diff.to_string().contains("dummy"), "{diff:#}");
    assert_eq!(diff["skipped"][0]["path"], "theirs");
}

#[test]
fn a_copy_does_not_uncover_what_a_mount_covers() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    finish(std::process::Command::new("mount").args(["--make-rprivate", "/"])).success();
    let world = World::new(Mode::User);
    let covered = world.write("workspace/covered/dummy", "").parent().unwrap().to_owned();
    let cover = world.write("cover/other", "").parent().unwrap().to_owned();
    assert_eq!(world.run(&["--cow"], "ls covered").success(), "dummy");
    rustix::mount::mount_bind(cover, &covered).unwrap();
    sbx_fails(&world, &["run", "--cow", "--", "ls", "covered"], "no mounts in it");
    rustix::mount::unmount(covered, rustix::mount::UnmountFlags::DETACH).unwrap();
}

fn protect_and_hide_hold(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir -p up/kept up/secrets; echo dummy secret | tee .env up/secrets/key; touch up/kept/f");
    let before = snapshot(&world.workspace);
    let mut spec = cow();
    spec["filesystem"]["protect"] = json!(["up/kept"]);
    spec["filesystem"]["hide"] = json!([".env", "up/secrets"]);
    let (mut wire, _) = world.sandbox(spec);
    let attempts = "touch up/kept/new; echo x >.env; rm -rf .env up/*
        perl -e 'rename q(up), q(moved)'; echo fine >up/f; cat .env */secrets/key";
    for _ in 0..2 {
        assert_eq!(wire.run(attempts)["stdout"], "");
        assert_eq!(status(&world, "box"), "A up/f");
        assert!(!sbx(&world, &["diff", "--all", "box"]).contains("dummy secret"));
        // This starts the sandbox again.
        sbx(&world, &["discard", "box"]);
    }
    assert_eq!(snapshot(&world.workspace), before);
}

fn apply_follows_no_link(mode: Mode) {
    let world = World::new(mode);
    let outside = world.write("outside/f", "dummy secret\n").parent().unwrap().to_owned();
    world.on_host("ln -s ../outside d; ln -s ../outside/f l; mkdir later; touch later/f");
    let before = snapshot(&outside);
    let (mut wire, _) = world.sandbox(cow());
    inside(&mut wire, "rm d l; mkdir d; echo planted | tee d/f l later/f; ln -s ../outside/f peek; mkfifo fifo");
    world.on_host("rm -r later; ln -s ../outside later");
    assert!(!sbx(&world, &["diff", "box"]).contains("dummy secret"));
    assert_eq!(wire.refusal("apply_changes", json!({})).kind, ErrorKind::Conflict);
    let applied = finish(&mut world.sbx(&["apply", "--overwrite", "box"]));
    assert_eq!((applied.code, &applied.stderr[..]), (Some(0), "sbx: not applied: fifo: a FIFO is never applied\n"));
    assert_eq!(snapshot(&outside), before);
    assert_eq!(world.on_host("echo $(cat d/f l later/f; find . -type l -o -type p)"), "planted planted planted ./peek");
}

fn a_full_disk_applies_nothing(mode: Mode) {
    with_small_disk(mode, "workspace", |world| {
        world.on_host("echo old | tee a b");
        let before = snapshot(&world.workspace);
        let (mut wire, _) = world.sandbox(cow());
        inside(&mut wire, "echo new >a; head -c 300k /dev/zero >b");
        assert_eq!(errno(&mut wire, "apply_changes", json!({})), "ENOSPC");
        assert_eq!((snapshot(&world.workspace), &status(world, "box")[..]), (before, "M a M b"));
        inside(&mut wire, "echo small >b");
        sbx(world, &["apply", "box"]);
        assert_eq!(world.on_host("cat a b"), "new\nsmall");
    });
}

fn a_discard_makes_room_on_a_full_state_disk(mode: Mode) {
    with_small_disk(mode, "daemon/state", |world| {
        let (mut wire, _) = world.sandbox(cow());
        assert_eq!(wire.run("echo kept >kept; cat /dev/zero >big")["exit_code"], 1);
        // The audit log's last page still has room.
        eventually("the log is full", || wire.try_call("run_command", json!({ "command": "true" })).is_err());
        sbx_fails(world, &["exec", "box", "--", "true"], "`sbx discard`");
        sbx(world, &["discard", "box", "big"]);
        assert_eq!(status(world, "box"), "A kept");
        assert!(sbx(world, &["audit"]).contains("discard_changes"));
        sbx(world, &["apply", "box"]);
        assert_eq!(world.on_host("cat *"), "kept");
    });
}

fn odd_names_survive_and_are_escaped(mode: Mode) {
    let world = World::new(mode);
    let ran = world.run(&["--cow"], r"printf 'a\e[2J\rb\n' | tee $'x y\n\e[2J' >$'\xff'");
    assert!(ran.stderr.contains("A x y\\n\\u{1b}[2J\n") && ran.stderr.contains("A \\xff\n"), "{ran:#?}");
    let id = &sbx(&world, &["ls", "-q"]);
    assert!(sbx(&world, &["diff", id]).contains("+a\x1b[2J\rb\n"));
    let patch = on_terminal(&world, &["diff", id]);
    assert!(patch.contains("\x1b[32m+a\\u{1b}[2J\\rb\x1b[m") && !patch.contains("\x1b[2J"), "{patch:?}");
    for args in [["diff", id, "--color=never"], ["diff", id, "--json"]] {
        let shown = on_terminal(&world, &args);
        assert!(shown.contains("[2J") && !shown.contains('\x1b'), "{shown:?}");
    }
    assert!(!on_terminal(&world, &["diff", id, "--stat"]).contains("\x1b[2J"));
    world.on_host(&format!(r"sbx apply {id} $'\xff'; test -f $'\xff'; sbx apply {id}; cmp $'\xff' $'x y\n\e[2J'"));
}

fn on_terminal(world: &World, args: &[&str]) -> String {
    use rustix::pty::{self, OpenptFlags};

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let near = pty::openpt(flags).unwrap();
    pty::unlockpt(&near).unwrap();
    let mut child = world.sbx(args).stdout(pty::ioctl_tiocgptpeer(&near, flags).unwrap()).spawn().unwrap();
    let mut shown = Vec::new();
    assert_eq!(fs::File::from(near).read_to_end(&mut shown).unwrap_err().raw_os_error(), Some(libc::EIO));
    assert!(child.wait().unwrap().success());
    String::from_utf8(shown).unwrap()
}

#[test]
fn roots_changes_land_with_the_workspaces_owner() {
    const OWNER: u32 = 61002;
    let world = World::new(Mode::Root);
    world.on_host(&format!("mkdir old; echo 1 | tee f old/f; chmod 600 f; chown -R {OWNER}:{OWNER} ."));
    let (mut wire, _) = world.sandbox(cow());
    inside(&mut wire, "echo 2 >>f; mv old moved; mkdir d; touch d/new rest; ln -s f link");
    sbx(&world, &["apply", "box", "f", "d"]);
    inside(&mut wire, "echo 3 | tee -a f d/new rest moved/f");
    sbx(&world, &["apply", "box"]);
    assert_eq!(world.on_host("echo $(cat f moved/f; stat -c %a f)"), "1 2 3 1 3 600");
    for path in snapshot(&world.workspace).keys() {
        let stat = world.workspace.join(path).symlink_metadata().unwrap();
        assert_eq!((stat.uid(), stat.gid()), (OWNER, OWNER), "{path:?}");
    }
}
