//! Names, shared layers, removal, `df` and `prune`.

use std::fs;

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::{Value, json};
use tar::EntryType;

use crate::handmade::{Layout, Tar};
use crate::stored::{as_root, contains, entries, import, names, refused_import, run_in, snapshot, store_dir};

in_every_mode!(layers_are_shared_until_the_last_image_goes, an_image_stays_while_a_sandbox_has_it);

/// All of these share their bottom layer.
fn import_version(world: &World, version: &str, name: &str) -> Value {
    let owned = Tar::with_busybox().entry(EntryType::Directory, "owned", b"", |header| header.set_uid(33));
    let layers = [owned.file("owned/file", "").end(), Tar::new().file("version", version).end()];
    import(world, Layout::of(world, "oci", &layers), name)
}

fn items(answer: &Value, kind: &str) -> Vec<(String, u64)> {
    let items = answer.as_array().unwrap().iter().filter(|item| item["kind"] == kind);
    items.map(|item| (item["name"].as_str().unwrap().to_owned(), item["bytes"].as_u64().unwrap())).collect()
}

fn layers_are_shared_until_the_last_image_goes(mode: Mode) {
    let world = World::with_range(mode);
    let (one, two) = (import_version(&world, "1", "app:1"), import_version(&world, "2", "app:2"));
    assert_eq!(import_version(&world, "1", "docker.io/library/alias")["image_id"], one["image_id"]);
    assert_eq!(
        (names(&world), entries(&world, "layers").len()),
        (["app:1", "alias:latest", "app:2"].map(String::from).into(), 3)
    );
    let mut wire = world.connect();
    assert_eq!(wire.call("list_images", json!({ "name": "app:2" }))["images"], json!([two]));

    let used = items(&wire.call("disk_usage", json!({}))["items"], "image");
    let on_disk = as_root(&world, "du -cB1 daemon/state/users/*/images/layers/*/upper | tail -1 | cut -f1");
    assert_eq!(used[0], ("app:1, alias:latest".to_owned(), one["size"].as_u64().unwrap()));
    assert_eq!((used[0].1 + used[1].1).to_string(), on_disk);
    contains(finish(&mut world.sbx(&["df"])).success(), "app:1, alias:latest");

    assert_eq!(wire.call("remove_image", json!({ "name": "app:1" }))["images"], json!([one]));
    assert_eq!((names(&world).len(), entries(&world, "layers").len()), (2, 3));
    assert_eq!(wire.refusal("remove_image", json!({ "name": "app:1" })).kind, ErrorKind::NotFound);
    wire.call("remove_image", json!({ "name": one["image_id"].as_str().unwrap()[7..15] }));
    assert_eq!((names(&world), entries(&world, "layers").len()), (vec!["app:2".to_owned()], 2));
    wire.call("remove_image", json!({ "name": two["image_id"] }));
    assert_eq!(["layers", "records", "staging"].map(|dir| entries(&world, dir).len()), [0; 3]);
}

fn an_image_stays_while_a_sandbox_has_it(mode: Mode) {
    let mut world = World::with_range(mode);
    let old = import_version(&world, "old", "app")["image_id"].take();
    let (mut wire, sandbox_id) = world.sandbox(json!({ "system": { "image": "app" } }));
    assert_eq!(wire.refusal("remove_image", json!({ "name": "app" })).kind, ErrorKind::Busy);

    import_version(&world, "new", "app");
    assert_eq!(names(&world), ["app:latest", ""]);
    assert_eq!(items(&wire.call("prune", json!({}))["in_use"], "image")[0].0, old);

    world.restart();
    let mut wire = world.connect();
    assert_eq!(wire.refusal("remove_image", json!({ "name": old })).kind, ErrorKind::Busy);
    wire.call("destroy_sandbox", json!({ "sandbox_id": sandbox_id }));
    assert_eq!(items(&wire.call("prune", json!({}))["removed"], "image")[0].0, old);
    assert_eq!((names(&world), entries(&world, "layers").len()), (vec!["app:latest".to_owned()], 2));

    // Nor does a sandbox that is made ahead for the next start keep it.
    assert_eq!(run_in(&world, "app", "cat /version"), "new");
    wire.call("remove_image", json!({ "name": "app" }));
}

#[test]
fn prune_deletes_leftovers_of_any_depth_and_owner() {
    let world = World::with_range(Mode::Rootless);
    import_version(&world, "1", "app");
    let (before, id) = (snapshot(&world), sandboxd_tests::RANGE + 5);
    let fill = format!(
        "cd {}/staging; mkdir left; chown --reference=. left; cd left; head -c 1M /dev/urandom >file
        for _ in 1 2; do mkdir -p new/$(printf 'deep/%.0s' {{1..600}}); [ ! -e old ] || mv old $(find new -empty)
        mv new old; done; chown -R {id}:{id} *; chmod -R 0 *",
        store_dir(&world).display()
    );
    as_root(&world, &fill);
    assert!(items(&world.connect().call("disk_usage", json!({}))["items"], "leftovers")[0].1 >= 1 << 20);
    contains(finish(&mut world.sbx(&["prune"])).success(), "removed leftovers of images");
    assert_eq!(snapshot(&world), before);
}

#[test]
fn a_home_with_files_of_other_users_can_be_removed() {
    let world = World::with_range(Mode::Rootless);
    world.run(&["--home", "work"], "mkdir ~/closed; touch ~/closed/file").success();
    let id = sandboxd_tests::RANGE + 5;
    as_root(&world, &format!("chown -R {id}:{id} daemon/state/users/*/homes/work/files/closed"));
    contains(finish(&mut world.sbx(&["prune", "--home", "work"])).success(), "removed home work");
    assert_eq!(as_root(&world, "ls -A daemon/state/users/*/homes"), "");
}

#[test]
fn a_later_or_damaged_store_is_refused_and_left_alone() {
    let mut world = World::new(Mode::User);
    import_version(&world, "1", "app");
    for (index, words) in [(r#"{"version":2,"images":{}}"#, "has format 2; use a newer sandboxd"), ("{", "damaged")] {
        fs::write(store_dir(&world).join("index.json"), index).unwrap();
        let before = snapshot(&world);
        world.restart();
        contains(world.connect().refusal("list_images", json!({})), words);
        contains(world.connect().refusal("remove_image", json!({ "name": "app" })), words);
        contains(refused_import(&world, "oci"), words);
        assert_eq!(world.connect().try_call("prune", json!({})).is_ok(), words != "damaged");
        assert_eq!(snapshot(&world), before);
    }
}

#[test]
fn importing_again_mends_a_damaged_record() {
    let world = World::new(Mode::User);
    import_version(&world, "1", "app");
    fs::write(&entries(&world, "records")[0], "").unwrap();
    contains(world.connect().call("list_images", json!({})), "its record is damaged");
    assert_eq!(import_version(&world, "1", "app").get("warnings"), None);
    assert_eq!(run_in(&world, "app", "cat /version"), "1");
}
