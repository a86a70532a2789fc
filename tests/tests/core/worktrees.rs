//! Git in a sandbox does not prune the worktrees that it cannot see.

use std::fs;

use sandboxd_tests::{Mode, PATIENCE, World, eventually, in_every_mode};
use serde_json::json;

use crate::commands::REPOSITORY;
use crate::host;
use crate::support::{Calls, contains, sbx, text, world_after};

in_every_mode!(
    a_worktree_outside_the_workspace_survives_a_prune,
    so_does_one_that_is_made_or_moved_while_the_sandbox_runs,
    three_hundred_survive,
    so_do_those_of_nested_moved_and_locked_repositories,
    a_placeholder_that_could_not_be_made_is_made_for_the_next_command,
    a_copy_prunes_none_either,
    a_hidden_worktree_gets_a_warning_whose_advice_works,
    a_forged_entry_shows_nothing_of_the_host,
    no_link_of_the_sandboxs_is_followed_on_the_host,
);

const PRUNE: &str = "git worktree prune; git -c gc.worktreePruneExpire=now gc -q";

/// Makes a worktree with one staged file.
fn add(world: &World, path: &str) {
    world.on_host(&format!("git worktree add -q --detach {path}; cd {path}; echo work >staged; git add staged"));
}

#[track_caller]
fn is_whole(world: &World, path: &str) {
    assert_eq!(world.on_host(&format!("git -C {path} status --short")), "A  staged", "{path}");
}

fn a_worktree_outside_the_workspace_survives_a_prune(mode: Mode) {
    // The sandbox has a /tmp and a home of its own, and no /mnt at all.
    let mut world = world_after(mode, "mkdir -m 777 $TOP/disk; mount --bind $TOP/disk /mnt");
    world.on_host(&format!("{REPOSITORY}; ln -s home ../link"));
    let paths = ["../side", "~/deep/er", "../link/linked", "'../a b'", "../disk/far", "inside"];
    paths.iter().for_each(|path| add(&world, path));
    world.on_host("echo /mnt/far/.git >.git/worktrees/far/gitdir");
    add(&world, "../gone");
    world.on_host("rm -r ../gone");

    let ran = world.run(&[], &format!("{PRUNE}; ls -A ../side /mnt/far; git worktree remove --force ../side 2>&-"));
    assert_eq!((&ran.stdout[..], &ran.stderr[..]), ("../side:\n.git\n\n/mnt/far:\n.git\n", ""));
    paths.iter().for_each(|path| is_whole(&world, path));
    assert!(!world.workspace.join(".git/worktrees/gone").exists());

    // From a linked worktree, the others are just as invisible.
    world.workspace = world.top.join("side");
    world.run(&[], PRUNE).success();
    world.workspace = world.top.join("workspace");
    paths.iter().for_each(|path| is_whole(&world, path));
}

fn so_does_one_that_is_made_or_moved_while_the_sandbox_runs(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let session_id = wire.call("open_shell", json!({}))["session_id"].take();
    world.on_host(REPOSITORY);
    add(&world, "../first");
    wire.output(PRUNE);
    is_whole(&world, "../first");

    world.on_host("git worktree move ../first ../moved");
    let ran = wire
        .call("shell_exec", json!({ "session_id": session_id, "command": PRUNE, "timeout_secs": PATIENCE.as_secs() }));
    assert_eq!(ran["exit_code"], 0, "{ran:#}");
    is_whole(&world, "../moved");
    assert_eq!(wire.output("ls .."), "home\nmoved\nworkspace");

    // No call comes between this worktree and the prune.
    let pid = wire.start(&format!("echo ready; until test -e ../late/.git; do sleep 0.01; done; {PRUNE}"));
    add(&world, "../late");
    assert_eq!(wire.wait(&pid)["exit_code"], 0);
    is_whole(&world, "../late");

    world.on_host("git worktree remove --force ../late");
    eventually("its placeholder has gone", || wire.run("test -e ../late")["exit_code"] == 1);
}

fn three_hundred_survive(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!(
        r#"{REPOSITORY}; git worktree add -q --detach ../trees/0; mkdir ../trees/{{1..299}} .git/worktrees/{{1..299}}
        for n in {{1..299}}; do
            echo $(<.git/worktrees/0/HEAD) >.git/worktrees/$n/HEAD; echo ../.. >.git/worktrees/$n/commondir
            echo ${{PWD%/*}}/trees/$n/.git >.git/worktrees/$n/gitdir; echo gitdir: $PWD/.git/worktrees/$n >../trees/$n/.git
        done"#
    ));
    assert_eq!(world.run(&[], "git worktree prune; git worktree list | wc -l").success(), "301");
    assert_eq!(world.on_host("git worktree list | grep -vc prunable"), "301");
}

fn so_do_those_of_nested_moved_and_locked_repositories(mode: Mode) {
    let world = World::new(mode);
    let repository = |dir: &str| format!("mkdir -p {dir}; cd {dir}; {REPOSITORY}");
    let submodule = "git -c protocol.file.allow=always submodule -q";
    let linked = format!(
        "({}); {}; {submodule} add ~/s sub; git commit -qm sub; git worktree add -q --detach w; cd w
        {submodule} update --init; cd sub",
        repository("~/s"),
        repository(".")
    );
    for (make, then, dir, inside) in [
        (format!("{}; {}", repository("."), repository("lib")), ":", "lib", PRUNE),
        (repository("org/project"), ":", "org/project", PRUNE),
        (format!("mkdir -p {{1..70}} z; {}", repository("z")), ":", "z", PRUNE),
        (linked, ":", "w/sub", PRUNE),
        (repository("old"), "cd ..; mv old new", "new", PRUNE),
        (
            repository("."),
            "git worktree lock ~/side",
            ".",
            "git worktree remove -ff ~/side; git worktree unlock ~/side",
        ),
    ] {
        world.on_host(&format!(
            "rm -rf ~/s ~/side * .git .gitmodules; {make}; git worktree add -q --detach ~/side
            (cd ~/side; echo work >staged; git add staged); {then}"
        ));
        world.run(&[], &format!("cd {dir} || exit; {inside}; git worktree prune")).success();
        world.on_host(&format!("git -C {dir} worktree repair 2>&1"));
        is_whole(&world, "~/side");
    }
}

fn a_placeholder_that_could_not_be_made_is_made_for_the_next_command(mode: Mode) {
    let world = World::new(mode);
    world.on_host(REPOSITORY);
    let (mut wire, _) = world.sandbox(json!({ "limits": { "tmp": "1M" } }));
    wire.output("cd /tmp; seq 2000 | xargs touch 2>&-; :");
    add(&world, "../side");
    for line in ["true", "true", "rm /tmp/[0-9]*"] {
        contains(text(&wire.run(line)["warnings"][0]), "cannot be shown to exist");
    }
    wire.output(PRUNE);
    is_whole(&world, "../side");
}

fn a_copy_prunes_none_either(mode: Mode) {
    let world = World::new(mode);
    world.on_host(REPOSITORY);
    add(&world, "../side");
    assert_eq!(world.run(&["--cow"], "git worktree prune; git worktree list | wc -l").success(), "2");
    eventually("it ends with no changes", || sbx(&world, &["ls", "-q"]).success().is_empty());
}

fn a_hidden_worktree_gets_a_warning_whose_advice_works(mode: Mode) {
    let world = World::new(mode);
    world.on_host(REPOSITORY);
    add(&world, "private");
    let warned = world.run(&["--hide", "private"], "true").stderr;
    contains(&warned, "is hidden");
    world.on_host(warned.split('`').rev().nth(1).unwrap());
    assert_eq!(world.run(&["--hide", "private"], PRUNE).stderr, "");
    is_whole(&world, "private");
}

fn a_forged_entry_shows_nothing_of_the_host(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!("{REPOSITORY}; git init -q ../other"));
    let (mut wire, _) = world.sandbox(json!({}));
    wire.output("mkdir -p .git/worktrees/forged; echo ${PWD%/*}/other/.git >.git/worktrees/forged/gitdir");
    assert_eq!(wire.output("ls .."), "home\nworkspace");

    // Whether a link's target exists on the host makes no difference.
    add(&world, "../side");
    for target in ["../../other/.git/HEAD", "../../other/missing"] {
        wire.output(&format!("ln -sf {target} .git/HEAD; mkdir .git/wake; rmdir .git/wake"));
        assert_eq!(wire.output("ls .."), "home\nside\nworkspace");
    }
}

fn no_link_of_the_sandboxs_is_followed_on_the_host(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!("{REPOSITORY}; mkdir ../exists"));
    // If the daemon followed these, the placeholder at the written path would show that it had found `real`.
    let forge = "mkdir -p real .git/worktrees/forged; echo worktrees/forged >real/.git; ln -sfn $1 link
        echo $2/.git >.git/worktrees/forged/gitdir";
    let cases = [
        "../exists/../workspace/real $PWD/link".to_owned(),
        "../missing/../workspace/real $PWD/link".to_owned(),
        format!("real /proc/{}/root$PWD/real", world.daemon.id()),
        "real /proc/0/root$PWD/real".to_owned(),
    ];
    for case in cases {
        world.on_host("rm -rf .git/worktrees");
        world.run(&[], &format!("set -- {case}; {forge}")).success();
        contains(world.run(&[], "true").stderr, "is behind a link that a command can change");
    }

    // A real worktree behind such a link gets no placeholder, so the warning's advice has to save it.
    world.on_host("rm -rf .git/worktrees");
    add(&world, "moved");
    world.on_host("mv moved ../moved; ln -s ../moved moved");
    let warned = world.run(&[], "test ! -e ../moved");
    world.on_host(warned.stderr.split('`').rev().nth(1).unwrap());
    warned.success();
    assert_eq!(world.run(&[], PRUNE).stderr, "");
    is_whole(&world, "moved");
}

#[test]
fn sandboxes_cannot_use_up_their_users_inotify_watches() {
    let world = World::new(Mode::Root);
    let mut wire = world.connect();
    let limit = wire.call("hello", json!({}))["limits"]["watched_directories"].as_u64().unwrap();
    for name in ["a", "b", "c"] {
        world
            .on_host(&format!("mkdir {name}; cd {name}; {REPOSITORY}; mkdir -p .git/modules/{{1..{}}}", limit * 2 / 5));
        let id = wire.call("create_sandbox", json!({ "workspace": world.workspace.join(name) }))["sandbox_id"].take();
        wire.call("use_sandbox", json!({ "sandbox_id": id }));
        wire.output("true");
    }
    let watches = |pid: u32| {
        let files = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
        files
            .flat_map(|file| fs::read_to_string(file.path()))
            .map(|info| info.matches("inotify wd:").count())
            .sum::<usize>()
    };
    let held = || host::descendants(&world).into_iter().map(watches).max();
    eventually("the worker holds as many as it may", || held() == Some(limit as usize));

    // The last sandbox has no watch on this worktree's entry, and follows it all the same.
    world.on_host("cd c; git worktree add -q --detach ../../side; cd ../../side; echo work >staged; git add staged");
    wire.output(PRUNE);
    is_whole(&world, "../side");
}
