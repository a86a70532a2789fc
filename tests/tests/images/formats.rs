//! Each form that an image can be imported from gives the same image.

use sandboxd_tests::{Mode, World};
use serde_json::{Value, json};

use crate::handmade::{ARCHITECTURE, Layout, Tar, config, digest, gzip};
use crate::stored::{as_root, contains, entries, import, refused_import};

/// Imports into an empty store, and returns the image's id.
#[track_caller]
fn unpack(world: &World, path: &str, layers: usize) -> Value {
    let id = import(world, path, "sample")["image_id"].take();
    let stored = entries(world, "layers");
    assert!(stored.len() == layers && stored.iter().any(|layer| layer.join("upper/etc/mark").exists()), "{path}");
    world.connect().call("remove_image", json!({ "name": "sample" }));
    id
}

#[test]
fn archives_and_layouts_of_other_tools() {
    let world = World::new(Mode::User);
    let (twice, top) = (Tar::new().file("twice", "").end(), Tar::new().file("etc/mark", "mark").end());
    let layers = [twice.clone(), top, twice];
    Layout::of(&world, "plain", &layers);
    let id = digest(config(&layers).to_string().as_bytes());
    let blob = |digest: &str| format!("blobs/{}", digest.replace(':', "/"));
    let saved = json!([{ "Config": blob(&id), "RepoTags": null, "Layers": layers.map(|tar| blob(&digest(&tar))) }]);
    world.write("manifest.json", saved.to_string());
    as_root(
        &world,
        "copy() { skopeo --insecure-policy copy --quiet --tmpdir . oci:plain \"$@\"; }
        copy oci:gzip; copy oci:zstd --dest-compress-format zstd; copy oci-archive:oci.tar; copy docker-archive:old.tar
        tar -cf new.tar manifest.json -C plain .; gzip -k old.tar; zstd -q oci.tar; chmod -R a+rX gzip zstd *.tar*",
    );
    for path in ["plain", "gzip", "zstd", "oci.tar", "oci.tar.zst", "new.tar"] {
        assert_eq!(unpack(&world, path, 3), id, "{path}");
    }
    // Here skopeo writes the configuration anew.
    assert_eq!(unpack(&world, "old.tar", 3), unpack(&world, "old.tar.gz", 3));
}

#[test]
fn a_root_tarball_in_each_compression() {
    let world = World::new(Mode::User);
    let tar = Tar::new().file("manifest.json", "[1]").file("large", "text ".repeat(99_999)).file("etc/mark", "").end();
    let (head, tail) = tar.split_at(5000);
    for (name, content) in [("root.tar", &tar[..]), ("head", head), ("tail", tail)] {
        world.write(name, content);
    }
    world.write("root.tgz", [gzip(head), gzip(tail)].concat());
    world.write("skip", b"\x50\x2a\x4d\x18\x03\0\0\0abc");
    as_root(&world, "zstd -q head tail; cat skip head.zst skip tail.zst skip >root.zst; xz -0c head tail >root.xz");
    let id = unpack(&world, "root.tar", 1);
    ["root.tgz", "root.zst", "root.xz"].iter().for_each(|path| assert_eq!(unpack(&world, path, 1), id, "{path}"));
    as_root(&world, "head -c -30 root.xz >cut.xz; xz -c --lzma2=preset=0,dict=192MiB root.tar >wide.xz");
    contains(refused_import(&world, "cut.xz"), "it is damaged");
    contains(refused_import(&world, "wide.xz"), "a smaller dictionary");

    for (name, start) in [("lzip", b"LZIP"), ("bzip2", b"BZh9")] {
        contains(refused_import(&world, world.write("other", start)), &format!("compressed with {name}"));
    }
}

#[test]
fn an_index_gives_the_image_for_this_machine_and_name() {
    let world = World::new(Mode::User);
    let layout = Layout::new(&world, "oci");
    let image = |content: &str, (os, architecture): (&str, &str)| {
        let tar = Tar::new().file("etc/mark", content).end();
        let (layer, config) = (layout.layer(&tar), config(&[tar]));
        let mut entry = layout.manifest(&config, &[layer]);
        entry["platform"] = json!({ "os": os, "architecture": architecture });
        (entry, digest(config.to_string().as_bytes()))
    };
    let others = [("linux", "s390x"), ("windows", ARCHITECTURE), ("unknown", "unknown")].map(|it| image("other", it).0);
    let ((first, first_id), (second, second_id)) =
        (image("1", ("linux", ARCHITECTURE)), image("2", ("linux", ARCHITECTURE)));
    let named = |mut entry: Value, name: &str| {
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
        entry
    };
    let platforms = layout.index(&[&others[..], &[named(first, "one-for-this-machine")]].concat());
    layout.finish(&[named(platforms, "one"), named(second, "docker.io/library/app:two")]);
    assert_eq!(import(&world, "oci", "any:one")["image_id"], first_id);
    assert_eq!(import(&world, "oci", "app:two")["image_id"], second_id);
    contains(refused_import(&world, "oci"), "several images (one, docker.io/library/app:two)");

    layout.finish(&[layout.index(&others)]);
    contains(refused_import(&world, "oci"), &format!("is for linux/s390x, windows/{ARCHITECTURE}, and this machine"));
}

#[test]
fn a_configuration_is_kept_in_each_form_that_docker_reads() {
    let (world, tar) = (World::new(Mode::User), Tar::new().file("file", "").end());
    let (layout, mut config) = (Layout::new(&world, "oci"), config(std::slice::from_ref(&tar)));
    config["config"] = json!({ "Cmd": "alone", "Entrypoint": null, "Labels": { "a": null }, "Volumes": { "/v": {} },
        "Healthcheck": { "Test": ["NONE"], "Interval": -1, "Timeout": 2_000_000_000, "Retries": -1 } });
    let kept =
        import(&world, layout.finish(&[layout.manifest(&config, &[layout.layer(&tar)])]), "sample")["config"].take();
    let check = &kept["healthcheck"];
    assert_eq!(
        json!([
            kept["cmd"],
            kept["labels"],
            kept["volumes"],
            check["interval_ms"],
            check["timeout_ms"],
            check["retries"]
        ]),
        json!([["alone"], { "a": "" }, ["/v"], null, 2000, null])
    );
}

#[test]
fn a_setting_that_no_sandbox_uses_is_dropped_if_it_cannot_be_kept() {
    let (world, tar) = (World::new(Mode::User), Tar::new().file("file", "").end());
    let layout = Layout::new(&world, "oci");
    let image = |settings: Value| {
        let mut config = config(std::slice::from_ref(&tar));
        (config["author"], config["config"]) = (json!(7), settings);
        layout.finish(&[layout.manifest(&config, &[layout.layer(&tar)])])
    };
    for (field, value) in [
        ("Volumes", json!([])),
        ("Labels", json!({ "a": 1 })),
        ("Healthcheck", json!({ "Interval": "30s" })),
        ("Labels", json!({ "a": "a".repeat(1 << 20) })),
    ] {
        let stored = import(&world, image(json!({ "Env": ["A=b"], "Cmd": ["kept"], field: value })), "sample");
        assert_eq!((&stored["config"]["env"], &stored["config"]["cmd"]), (&json!(["A=b"]), &json!(["kept"])));
        ["as malformed or too large", field, "author"].iter().for_each(|part| contains(&stored["warnings"], part));
    }
    let build = json!({ "context": world.workspace, "name": "built", "dockerfile_text": "FROM sample" });
    contains(&world.connect().call("build_image", build)["warnings"], "sample: dropped from its configuration");
    contains(refused_import(&world, image(json!({ "Env": "A=b" }))), "configuration is malformed: `Env`");
}
