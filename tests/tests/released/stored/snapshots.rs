//! Snapshots of a sandbox with an image and a copy and of a plain one, and the sandbox that stands on the first.

use sandboxd_tests::{Mode, World, finish};
use serde_json::json;

use super::{archive, for_each_sample, save_sample, state};

const SAMPLE: &str = "snapshots.jsonl";

const BUSYBOX: &str = "--mount=/bin/busybox:/busybox:ro";

/// `place` is a subcommand with its flags.
fn run(world: &World, place: &[&str], script: &str) -> String {
    let output = finish(world.sbx(place).args(["--", "/busybox", "sh", "-ec", script])).success();
    Vec::from_iter(output.split_whitespace()).join(" ")
}

#[test]
fn a_snapshot_starts_restores_and_applies() {
    for_each_sample("snapshots-1", SAMPLE, |world| {
        let read = "cat /etc/made /run/made; stat -c %u:%g:%a /etc/made; find /data . -type f | sort";
        let first = "made run 33:34:4750 ./kept ./moved/file /data/replaced/new";
        assert_eq!(run(world, &["run", BUSYBOX, "--from=idle"], read), first);
        let second = "made run 33:34:4750 ./later ./moved/file /data/later";
        assert_eq!(run(world, &["run", BUSYBOX, "--from=busy"], read), second);
        assert_eq!(run(world, &["run", BUSYBOX, "--from=plain"], "cat ~/a /tmp/b c"), "1 2 3");
        assert_eq!(run(world, &["exec", "box"], "find /data . -type f | sort"), "./later ./moved/file /data/later");
        finish(&mut world.sbx(&["restore", "box", "idle"])).success();
        assert_eq!(run(world, &["exec", "box"], read), first);
        finish(&mut world.sbx(&["apply", "box"])).success();
        assert_eq!(world.on_host("find . -type f | sort | xargs"), "./kept ./moved/file");
    });
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_snapshots() {
    let mut world = World::new(Mode::User);
    let files = ["tree/data/gone", "tree/data/replaced/old", "workspace/kept", "workspace/gone", "workspace/old/file"];
    files.iter().for_each(|path| _ = world.write(path, ""));
    world.connect().call("import_image", json!({ "path": world.top.join("tree"), "name": "sample" }));
    let sbx = |args: &[&str]| finish(&mut world.sbx(args)).success();
    sbx(&["create", "--name=box", "--image=sample", "--cow", "--workspace-at=/app", BUSYBOX]);
    let make = "echo made >/etc/made; chown 33:34 /etc/made; chmod 4750 /etc/made; echo run >/run/made
        rm gone; mv old moved; cd /data; rm -r gone replaced; mkdir replaced; touch replaced/new";
    run(&world, &["exec", "box"], make);
    sbx(&["snapshot", "box", "idle"]);
    run(&world, &["exec", "box"], "rm -r kept /data/replaced; touch later /data/later");
    sbx(&["exec", "box", "-d", "/busybox", "sleep", "1000"]);
    sbx(&["snapshot", "box", "busy"]);
    sbx(&["create", "--name=plain", "--no-workspace", BUSYBOX]);
    run(&world, &["exec", "plain"], "echo 1 >~/a; echo 2 >/tmp/b; echo 3 >c");
    sbx(&["snapshot", "plain", "plain"]);
    world.daemon.stop();
    let stored = ["images", "systems", "changes", "snapshots"].map(|name| state(&world).join(name));
    let paths = stored.into_iter().chain([state(&world).with_file_name("id-ranges"), "workspace".into()]);
    save_sample(&world, SAMPLE, &String::from_iter(paths.map(|path| archive::pack(&world.top, &path))));
}
