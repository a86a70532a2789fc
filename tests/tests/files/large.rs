//! A copy with too many changes to be checked while a command waits.

use std::fs;
use std::path::PathBuf;

use sandboxd_tests::{Mode, World, eventually, in_every_mode};
use serde_json::json;

use crate::support::*;

in_every_mode!(
    what_the_host_does_right_after_a_command_is_a_conflict,
    the_list_of_sandboxes_is_right_and_an_apply_leaves_nothing,
);

/// More names than are checked at once, in a directory that the host has.
const FILL: &str = "seq -f wide/%g 1100 | xargs touch";

fn what_the_host_does_right_after_a_command_is_a_conflict(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir wide; echo 1 | tee edited gone replaced later");
    let (mut wire, _) = world.sandbox(cow());
    let conflicts = || status(&world, "box").split(" A wide/").next().unwrap().to_owned();

    inside(&mut wire, "mkdir x; seq -f x/%g 1100 | xargs touch; sed -i s/1/2/ replaced");
    world.on_host("rm replaced");
    inside(&mut wire, &format!("{FILL}; echo 2 | tee edited gone new"));
    world.on_host("echo 3 | tee edited new; rm gone");
    assert_eq!(conflicts(), "!M edited !A gone !M new !A replaced");

    // Only the daemon's own look can tell that the host had this one.
    let baseline = || fs::read(stored(&world)[0].join("baseline.json")).unwrap();
    let before = baseline();
    inside(&mut wire, "echo 2 >x/draft; mv x/draft later");
    eventually("the copy is checked", || baseline() != before);
    world.on_host("rm later");
    assert_eq!(conflicts(), "!M edited !A gone !A later !M new !A replaced");
}

fn the_list_of_sandboxes_is_right_and_an_apply_leaves_nothing(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!("mkdir wide; {FILL}; ln wide/1 link"));
    let (mut wire, _) = world.sandbox(cow());
    let steps = [
        (FILL, false),
        ("echo 1 >wide/7", true),
        ("true", true),
        (": >wide/7", false),
        ("mkdir new; seq -f new/%g 1100 | xargs touch", true),
    ];
    for (script, has_changes) in steps {
        inside(&mut wire, script);
        let listed = wire.call("list_sandboxes", json!({}));
        assert_eq!(listed["sandboxes"][0]["unapplied_changes"], has_changes, "{script}");
    }
    inside(&mut wire, "rm wide/*");
    assert_eq!(sbx(&world, &["apply", "box"]), "applied 2200 changes");
    assert_eq!(world.on_host("echo $(ls -A)"), "link new wide");
    eventually("the sandbox's files and the host's old ones are deleted", || stored(&world).len() == 1);
    assert_eq!(fs::read_dir(stored(&world)[0].join("upper")).unwrap().count(), 0);
    assert_eq!(sandboxes(&world)[0]["unapplied_changes"], false);
    assert_eq!(world.on_host("ls new | wc -l"), "1100");
    inside(&mut wire, "echo 1 >link");
    assert_eq!(status(&world, "box"), "M link");
}

/// All that is in the store of copies.
fn stored(world: &World) -> Vec<PathBuf> {
    let children = |path: PathBuf| fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
    children(world.top.join("daemon/state/users")).flat_map(|user| children(user.join("changes"))).collect()
}
