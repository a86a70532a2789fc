//! The store of images: two that share a layer, one of them with two names, and the other with none. The range
//! of ids that owns their files is part of the sample.

use std::process::Command;

use sandboxd_tests::{Mode, World, finish};
use serde_json::{Value, json};

use super::{archive, for_each_sample, save_sample, state};

const SAMPLE: &str = "images.jsonl";
const FIRST: &str = "images-1";

#[test]
fn an_image_comes_back_with_its_layers_and_settings() {
    for_each_sample(FIRST, SAMPLE, |world| {
        let system = json!({ "system": { "image": "sample:1" } });
        let (mut wire, _) = world.sandbox(system);
        let mut names = |path| {
            let listed = wire.call("list_dir", json!({ "path": path }));
            Vec::from_iter(listed["entries"].as_array().unwrap().iter().map(|entry| entry["name"].clone()))
        };
        assert_eq!(names("/data"), ["changed", "link", "owned", "replaced"]);
        assert_eq!(names("/data/replaced"), ["new"]);
        assert_eq!(wire.call("read_file", json!({ "path": "/data/link" }))["content"], "second\n");

        let flags = ["--image", "sample:1", "--mount", "/bin/busybox:/busybox:ro", "--"];
        let mut run = world.sbx(&["run"]);
        run.args(flags).args(["/busybox", "sh", "-c", "echo $MARK; id -u; stat -c %u:%g:%a /data/owned"]);
        assert_eq!(finish(&mut run).success(), "kept\n33\n33:34:4750");
    });
}

#[test]
fn images_are_listed_and_removed() {
    for_each_sample(FIRST, SAMPLE, |world| {
        let mut wire = world.connect();
        let listed = wire.call("list_images", json!({}))["images"].take();
        let names = Vec::from_iter(listed.as_array().unwrap().iter().map(|image| &image["name"]));
        assert_eq!(names, ["sample:1", "registry.example/alias:latest", ""]);
        assert_eq!(wire.call("prune", json!({}))["removed"][0]["name"], listed[2]["image_id"]);
        wire.call("remove_image", json!({ "name": listed[0]["image_id"] }));
        assert_eq!(world.top.join(state(world)).join("images/layers").read_dir().unwrap().count(), 0);
    });
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_images() {
    let mut world = World::new(Mode::User);
    let store = |script: &str, name: &str| -> Value {
        let script = format!("{script}\nchmod -R a+rX {}/oci", world.top.display());
        finish(Command::new("bash").args(["-ec", &script]).current_dir(&world.top)).success();
        world.connect().call("import_image", json!({ "path": world.top.join("oci"), "name": name }))
    };
    let first = "umoci init --layout oci; umoci new --image oci:1; umoci unpack --image oci:1 b
        (cd b/rootfs; mkdir -p data/replaced; cd data; touch gone replaced/old owned; echo first >changed
        ln -s changed link; chown 33:34 owned; chmod 4750 owned); umoci repack --refresh-bundle --image oci:1 b";
    store(first, "sample:1");
    let second = "rm b/rootfs/data/gone; echo second >b/rootfs/data/changed; umoci repack --image oci:1 b
        mkdir -p top/data/replaced; touch top/data/{.wh.replaced,replaced/new}
        tar -C top -cf top.tar data/.wh.replaced data/replaced; umoci raw add-layer --image oci:1 top.tar
        umoci config --image oci:1 --config.env MARK=kept --config.user 33:34";
    store(second, "sample:1");
    store("", "registry.example/alias");
    world.daemon.stop();
    let paths = [state(&world).with_file_name("id-ranges"), state(&world).join("images")];
    save_sample(&world, SAMPLE, &paths.map(|path| archive::pack(&world.top, &path)).concat());
}
