//! What `sbx diff` and `sbx apply` say and do in a git repository.

use sandboxd_tests::{Mode, World, finish, in_every_mode};

use crate::support::*;

in_every_mode!(
    the_diff_shows_a_tracked_file_that_is_ignored_and_counts_what_it_leaves_out,
    overwriting_keeps_the_hosts_commit,
);

fn the_diff_shows_a_tracked_file_that_is_ignored_and_counts_what_it_leaves_out(mode: Mode) {
    let world = World::new(mode);
    world
        .on_host(r"git init -q --template=; printf '*.env\n*.{js,map}\n' >.gitignore; echo 1 >a.env; git add -f a.env");
    world.run(&["--cow"], "echo 2 | tee a.env b.env app.js .git/ORIG_HEAD").success();
    let id = &sbx(&world, &["ls", "-q"]);
    let diff = |flags: &[&str]| {
        let shown = finish(world.sbx(&["diff", id]).args(flags));
        let paths = shown.stdout.lines().filter_map(|line| line.strip_prefix("+++ b/"));
        (paths.collect::<Vec<_>>().join(" "), shown.stderr)
    };
    let (paths, said) = diff(&[]);
    assert_eq!(paths, "a.env app.js");
    let [git, ignored] = said.lines().collect::<Vec<_>>()[..] else { panic!("{said}") };
    assert!(git.contains(".git") && git.ends_with("1 added; see --git"), "{git}");
    assert!(ignored.contains("b.env") && ignored.ends_with("1 added; see --all"), "{ignored}");
    assert_eq!(diff(&["--all", "--git"]), (".git/ORIG_HEAD a.env app.js b.env".to_owned(), String::new()));
    assert_eq!(sbx(&world, &["apply", id]), "applied 4 changes");
}

fn overwriting_keeps_the_hosts_commit(mode: Mode) {
    let world = World::new(mode);
    let commit = |name| format!("touch {name}; git add {name}; {GIT} commit -qm {name}");
    world.on_host(&format!("git init -q -b main --template=; {}", commit("base")));
    world.run(&["--cow"], &commit("mine")).success();
    world.on_host(&commit("theirs"));
    let id = &sbx(&world, &["ls", "-q"]);
    sbx_fails(&world, &["apply", id], "--overwrite");

    let applied = finish(&mut world.sbx(&["apply", "--overwrite", id]));
    let (_, advice) = applied.stderr.trim().split_once("kept the host's refs/heads/main: ").expect(&applied.stderr);
    world.on_host("git reflog expire --expire=now --all; git gc -q --prune=now; git fsck");
    assert_eq!(world.on_host(&format!("{advice} --format=%s; git log --format=%s")), "theirs\nbase\nmine\nbase");
}
