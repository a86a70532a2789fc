//! The originals that a copy keeps, to merge from.

use std::fs;
use std::path::PathBuf;

use sandboxd_tests::{Mode, World, finish};

use super::{samples, state};
use crate::frozen;

const SAMPLE: &str = "originals";
const ORIGINAL: &str = r"mkdir d; printf 'one\r\ntwo\r\nthree' >'d/a name'; chmod 644 d/*";
const EDIT: &str = "sed -i s/one/sandbox/ d/*";

#[test]
fn a_copy_merges_from_its_originals_and_says_when_it_has_none() {
    for sample in samples("originals-1", SAMPLE) {
        let (mut world, file) = stopped_copy();
        world.on_host("sed -i s/three/host/ d/*; chmod 600 d/*");
        // As 0.1.0 stored it.
        fs::remove_file(&file).unwrap();
        world.restart();
        let refused = finish(world.sbx(&["apply", "--merge"]).arg(world.on_host("sbx ls -q")));
        assert!(refused.stderr.contains("the sandbox started from is unknown"), "{refused:#?}");

        fs::copy(sample, file).unwrap();
        let merged = world.on_host("sbx apply --merge $(sbx ls -q) >&2; stat -c %a d/*; cat d/*");
        assert_eq!(merged, "600\nsandbox\r\ntwo\r\nhost");
    }
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_originals() {
    let (_world, file) = stopped_copy();
    frozen::write(SAMPLE, &frozen::read(&file));
}

/// A world with one copy, and the file of its originals.
fn stopped_copy() -> (World, PathBuf) {
    let mut world = World::new(Mode::Root);
    world.on_host(ORIGINAL);
    world.run(&["--cow"], EDIT).success();
    let file = world.top.join(state(&world)).join("changes").join(world.on_host("sbx ls -q")).join(SAMPLE);
    world.daemon.stop();
    (world, file)
}
