//! Snapshots share their files, and give back their room when nothing needs it.

use sandboxd_tests::{Mode, World, eventually, in_every_mode};
use serde_json::json;

use crate::support::{KEEP_BUSY, count_layers, exec, refuses, sbx, world};

in_every_mode!(snapshots_and_forks_share_what_is_unchanged, a_snapshot_outlives_its_sandbox_and_keeps_its_image);

/// In MiB, rounded down.
fn stored(world: &World) -> u64 {
    let usage = world.connect().call("disk_usage", json!({}));
    let items = usage["items"].as_array().unwrap().iter().filter(|item| item["kind"] != "image");
    items.map(|item| item["bytes"].as_u64().unwrap()).sum::<u64>() >> 20
}

fn snapshots_and_forks_share_what_is_unchanged(mode: Mode) {
    let world = world(mode);
    sbx(&world, "create --name box --image small --cow");
    let fill = "for file in /a a; do head -c 2097152 /dev/urandom >$file; done";
    exec(&world, "box", &format!("{fill}; {KEEP_BUSY}"));
    // The sandbox has its own 4 MiB, and all copies of those are one.
    for words in ["snapshot box one", "snapshot box two", "fork box --name fork", "fork fork --name last"] {
        sbx(&world, words);
        sbx(&world, "prune");
        assert_eq!(stored(&world), 8, "{words}");
    }
    // A change that leaves the size and the time as they were is still seen.
    let read = "cat /a a | md5sum";
    let first = exec(&world, "box", read);
    let second =
        exec(&world, "box", &format!("touch -r /a /b; touch -r a b; {fill}; touch -r /b /a; touch -r b a; {read}"));
    assert_eq!(exec(&world, &sbx(&world, "fork box --name changed"), read), second);
    sbx(&world, "snapshots rm one two");
    sbx(&world, "rm --discard box fork changed");
    assert_eq!(exec(&world, "last", read), first);
    sbx(&world, "rm --discard last");
    eventually("the layers are deleted", || count_layers(&world) == 0);
}

fn a_snapshot_outlives_its_sandbox_and_keeps_its_image(mode: Mode) {
    let mut world = world(mode);
    sbx(&world, "create --name box --image small");
    exec(&world, "box", "su ann -c 'umask 077; mkdir ~/d; echo 1 >~/d/e'");
    let (named, nameless) = (sbx(&world, "snapshot box named"), sbx(&world, "snapshot box"));
    sbx(&world, "prune");
    assert_eq!(sbx(&world, "snapshots -q"), format!("{named}\n{nameless}"));
    sbx(&world, "rm box");
    world.restart();
    refuses(&world, "image rm small", "a sandbox or a snapshot has image");
    world.import_small_image("small", "touch newer", &[]);
    assert!(sbx(&world, "prune").contains(&format!("removed snapshot {nameless}")));
    sbx(&world, "run --from named -- test ! -e /newer");
    assert_eq!(sbx(&world, "run --from named -- cat /home/ann/d/e"), "1");
    sbx(&world, "snapshots rm named");
    eventually("the layers are deleted", || count_layers(&world) == 0);
}
