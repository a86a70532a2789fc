//! A stored copy whose record cannot be read never runs under other rules, and never drops out of sight.

use std::fs;

use sandboxd_tests::{Mode, World, in_every_mode};

use crate::support::*;

in_every_mode!(unreadable_rules_stop_commands_and_not_the_review, an_unreadable_copy_is_listed_and_can_be_dropped,);

/// Stores a copy that hides `secret`, edits its record, and starts another daemon. Returns the copy's id.
fn stored_with(world: &mut World, edit: impl Fn(&str) -> String) -> String {
    world.on_host("rm -f a b; echo dummy >secret");
    world.run(&["--cow", "--hide", "secret"], "touch a b").success();
    let id = sbx(world, &["ls", "-q"]);
    world.daemon.stop();
    let record = world.top.join(format!("daemon/state/users/{}/changes/{id}/sandbox.json", world.mode.uid()));
    let text = fs::read_to_string(&record).unwrap();
    assert_ne!(edit(&text), text);
    fs::write(&record, edit(&text)).unwrap();
    world.restart();
    id
}

fn unreadable_rules_stop_commands_and_not_the_review(mode: Mode) {
    let mut world = World::new(mode);
    for (old, new) in [
        (r#""filesystem":{"#, r#""filesystem":{"unheard_of":1,"#),
        (r#""filesystem":{"#, r#""unheard_of":1,"filesystem":{"#),
        (r#""protect":["#, r#""unheard_of":1,"protect":["#),
        (r#""hide":["#, r#""hide":[1,"#),
        (r#""spec":{"caller_env""#, r#""misspelt":{"caller_env""#),
    ] {
        let id = &stored_with(&mut world, |text| text.replacen(old, new, 1));
        sbx_fails(&world, &["exec", id, "--", "cat", "secret"], "its stored rules are damaged");
        sbx_fails(&world, &["cp", &format!("{id}:secret"), "../stolen"], "its stored rules are damaged");
        assert!(sbx(&world, &["ls"]).contains("its stored rules are damaged"));
        assert!(sbx(&world, &["diff", "--stat", id]).contains("2 files changed"));
        sbx(&world, &["discard", id, "a"]);
        sbx_fails(&world, &["exec", id, "--", "cat", "secret"], "its stored rules are damaged");
        sbx(&world, &["apply", id]);
        assert_eq!((&world.on_host("echo *")[..], sandboxes(&world).len()), ("b secret", 0));
    }
}

fn an_unreadable_copy_is_listed_and_can_be_dropped(mode: Mode) {
    let mut world = World::new(mode);
    for length in [0, 40] {
        let id = &stored_with(&mut world, |text| text[..length].to_owned());
        let listed = sbx(&world, &["ls"]);
        assert!(listed.contains(id) && listed.contains("sandbox.json"), "{listed}");
        for verb in ["diff", "apply", "rm"] {
            sbx_fails(&world, &[verb, id], &format!("`sbx rm --discard {id}`"));
        }
        sbx(&world, &["rm", "--discard", id]);
        assert_eq!(sandboxes(&world).len(), 0);
    }
}
