//! Two lasting sandboxes with their own systems, one on an image and one on the host's, and the record of id ranges.

use sandboxd_tests::{Mode, World, finish};
use serde_json::json;

use super::{archive, for_each_sample, save_sample, state};

const SAMPLE: &str = "systems.jsonl";

fn exec(world: &World, sandbox: &str, script: &str) -> String {
    finish(&mut world.sbx(&["exec", sandbox, "--", "/busybox", "sh", "-ec", script])).success()
}

#[test]
fn a_sandbox_comes_back_with_its_system_and_its_users() {
    for_each_sample("systems-1", SAMPLE, |world| {
        let read = "echo $MARK $(cat /etc/made) $(stat -c %u:%g:%a /etc/made)";
        assert_eq!(exec(world, "on-image", read), "kept made 33:34:4750");
        assert_eq!(exec(world, "on-image", "find /data | sort"), "/data\n/data/replaced\n/data/replaced/new");
        assert_eq!(exec(world, "on-host", read), "kept made 33:34:4750");
        exec(world, "on-host", "test -e /etc/passwd; test ! -e /etc/os-release");
    });
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_systems() {
    let mut world = World::new(Mode::User);
    // Root takes the first range, so only the record gives the user the same one again.
    sandboxd_tests::Wire(sandboxd_client::Client::over(world.socket_as(0).unwrap())).call("hello", json!({}));
    ["gone", "replaced/old"].iter().for_each(|name| _ = world.write(format!("tree/data/{name}"), ""));
    world.connect().call("import_image", json!({ "path": world.top.join("tree"), "name": "sample" }));
    let make = "echo made >/etc/made; chown 33:34 /etc/made; chmod 4750 /etc/made";
    for (name, system, change) in [
        ("on-image", "--image=sample", "cd /data; rm -r gone replaced; mkdir replaced; touch replaced/new"),
        ("on-host", "--root", "rm /etc/os-release"),
    ] {
        let flags = ["--no-workspace", "--mount", "/bin/busybox:/busybox:ro", "-e", "MARK=kept"];
        finish(world.sbx(&["create", "--name", name, system]).args(flags)).success();
        exec(&world, name, &format!("{make}; {change}"));
    }
    world.daemon.stop();
    let paths =
        [state(&world).join("images"), state(&world).join("systems"), state(&world).with_file_name("id-ranges")];
    save_sample(&world, SAMPLE, &String::from_iter(paths.iter().map(|path| archive::pack(&world.top, path))));
}
