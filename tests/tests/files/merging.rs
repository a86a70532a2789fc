//! Commits in `sbx diff`, and `sbx apply --merge`.

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::json;

use crate::support::*;

in_every_mode!(
    commits_are_listed_and_come_over_as_a_branch,
    a_clash_applies_nothing_and_the_rest_merges_after_a_restart,
    originals_travel_with_a_snapshot,
);

fn commits_are_listed_and_come_over_as_a_branch(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!("git init -q -b main --template=; seq 5 | tee f g; git add .; {GIT} commit -qm base"));
    let script = format!(r"sed -i 1s/$/s/ f; {GIT} commit -qam $'red \e[31m'; sed -i 1s/$/s/ g; git rev-parse @");
    let ran = world.run(&["--cow"], &script);
    let line = format!(r"commit {:.7} (main) red \u{{1b}}[31m", ran.stdout);
    assert!(ran.stderr.contains(&line) && !ran.stderr.contains(".git"), "{ran:#?}");
    let id = &sbx(&world, &["ls", "-q"]);
    let diff = finish(&mut world.sbx(&["diff", id]));
    assert!(diff.stderr.contains(&line) && !diff.stdout.contains(".git/"), "{diff:#?}");
    world.on_host(&format!("sbx diff {id} | git apply --check"));
    let commits = world.connect().call("diff_changes", json!({ "sandbox_id": id }))["commits"].take();
    assert_eq!((&commits[0]["id"], &commits[0]["subject"]), (&json!(ran.stdout.trim()), &json!("red \x1b[31m")));

    world.on_host(&format!("sed -i 5s/$/h/ f g; {GIT} commit -qam theirs"));
    let said = finish(&mut world.sbx(&["diff", id])).stderr;
    assert!(said.contains("`sbx apply --merge`") && said.contains("`--overwrite` will keep"), "{said}");
    sbx_fails(&world, &["apply", id], "the host changed f, g, .git/");
    let applied = finish(&mut world.sbx(&["apply", "--merge", id]));
    assert!(applied.stderr.contains("merged g\n"), "{applied:#?}");
    assert!(applied.stderr.contains(&format!("to take them: git merge sbx/{id}\n")), "{applied:#?}");
    let script = format!("git fsck >&2; {GIT} merge -q --no-edit sbx/{id} >&2; echo $(cat f g); find . ! -uid $UID");
    assert_eq!(world.on_host(&script), "1s 2 3 4 5h 1s 2 3 4 5h");
    assert!(sandboxes(&world).is_empty());
}

fn a_clash_applies_nothing_and_the_rest_merges_after_a_restart(mode: Mode) {
    let mut world = World::new(mode);
    world.on_host("seq 5 | tee clash fine");
    world.run(&["--cow"], "sed -i 1s/$/s/ clash fine").success();
    world.restart();
    world.on_host("sed -i 1s/$/h/ clash; sed -i 5s/$/h/ fine");
    let (id, before) = (&sbx(&world, &["ls", "-q"]), snapshot(&world.workspace));
    sbx_fails(&world, &["apply", "--merge", id], "clash (the changes clash at line 1 of the host's)");
    assert_eq!(snapshot(&world.workspace), before);
    assert_eq!(sbx(&world, &["apply", "--merge", id, "fine"]), "applied 1 change; 1 left in the sandbox");
    assert_eq!(world.on_host("echo $(cat clash fine)"), "1h 2 3 4 5 1s 2 3 4 5h");
}

fn originals_travel_with_a_snapshot(mode: Mode) {
    let world = World::new(mode);
    world.on_host("seq 5 | tee f g");
    world.on_host(
        "sbx create --cow --name box; sbx exec box -- sed -i 1s/$/s/ f g; sbx snapshot box saved; sbx discard box
        sed -i 5s/$/h/ f g
        sbx create --from saved --name fork; sbx apply --merge fork f
        sbx restore box saved; sbx apply --merge box g",
    );
    assert_eq!(world.on_host("echo $(cat f g)"), "1s 2 3 4 5h 1s 2 3 4 5h");
}
