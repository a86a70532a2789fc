//! A recording that cannot be written to its end.

use std::path::Path;

use sandboxd_tests::{Mode, World, finish, in_every_mode, with_small_disk};
use serde_json::Value;

const FLOOD: &str = "seq 60000; exit 3";

in_every_mode!(a_recording_on_a_full_disk_is_valid_and_says_that_it_is_cut_short);
fn a_recording_on_a_full_disk_is_valid_and_says_that_it_is_cut_short(mode: Mode) {
    with_small_disk(mode, "disk", |world| check_full_disk(world, &world.top.join("disk/cast")));
}

fn check_full_disk(world: &World, cast: &Path) {
    let path = cast.to_str().unwrap();
    let printed: String = (1..=60000).map(|number| format!("{number}\r\n")).collect();
    let check = |said: &str| {
        assert!(said.contains(&format!("the recording {path} is cut short: no space left on device")), "{said}");
        let text = std::fs::read_to_string(cast).unwrap();
        let events: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let recorded: String = events[1..].iter().map(|event| event[2].as_str().unwrap()).collect();
        assert!(text.ends_with('\n') && recorded.len() > 1000 && printed.starts_with(&recorded));
        std::fs::remove_file(cast).unwrap();
    };

    let ran = world.run(&["--record", path], FLOOD);
    assert!(ran.code == Some(3) && ran.stdout == printed, "{}", ran.stderr);
    check(&ran.stderr);

    let ran: Value = serde_json::from_str(&world.run(&["--record", path, "--json"], FLOOD).stdout).unwrap();
    check(&ran["warnings"].to_string());

    let shell = world.write("workspace/flood", format!("#!/bin/sh\n{FLOOD}"));
    world.on_host("chmod +x flood");
    check(&finish(world.sbx(&["shell", "--record", path, "--shell"]).arg(shell)).stderr);

    let opened: Value = serde_json::from_str(&world.run(&["--record", path, "-d", "--json"], FLOOD).stdout).unwrap();
    let waited = finish(&mut world.sbx(&["wait", &opened["pid"].to_string()]));
    check(&waited.stderr);

    assert_eq!(world.run(&["--record", path], "echo fits").stderr, "");
}
