//! A workspace's caches, a named home, and the trust in a project's profile.

use std::fs;
use std::path::Path;

use sandboxd_tests::{Mode, World, finish};

use super::{TOP, archive, load_sample, samples, save_sample, state, stopped_world};

const SAMPLE: &str = "storage.jsonl";
/// These formats are newer than the first release, so their first sample has a directory of its own.
const FIRST: &str = "storage-1";
/// Stands for [`cache_key`] in a sample, since each unpacked workspace is a new directory.
const CACHE_KEY: &str = "1593cce717c931364e568f00eb9fa31b";

#[test]
fn caches_come_back_and_go_on_growing() {
    for_each_sample(|world| {
        let read = "cd ~/.cache; cat link uv/own; ./tool; stat -c %Y tool";
        assert_eq!(world.run(&[], read).success(), "kept\nown\nran\n1000");
        world.write("home/.cache/uv/index", "newer\n");
        world.run(&[], "echo more >~/.cache/d/more").success();
        assert_eq!(world.run(&[], "cd ~/.cache; cat uv/index d/file d/more").success(), "newer\nkept\nmore");
    });
}

#[test]
fn a_home_comes_back_and_knows_which_settings_were_edited() {
    for_each_sample(|world| {
        world.write("home/.npmrc", "registry=https://new.test/");
        world.write("home/.asdfrc", "concurrency = 2");
        let read = world.run(&["--home", "sample"], "cat ~/note ~/.asdfrc ~/.npmrc");
        assert_eq!(read.success(), "note\nedited\nregistry=https://new.test/");
    });
}

#[test]
fn trust_holds_for_the_same_content_only() {
    for_each_sample(|world| {
        assert_eq!(world.run(&[], "echo $MARK").success(), "trusted");
        world.write("workspace/base.toml", "env.set.MARK = 'changed'");
        assert!(!world.run(&[], "echo $MARK").stdout.contains("changed"));
    });
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_storage() {
    let mut world = World::new(Mode::User);
    world.write("home/.cache/uv/index", "host\n");
    world.write("home/.npmrc", "registry=https://old.test/");
    world.write("home/.asdfrc", "concurrency = 1");
    world.write("workspace/sbx.toml", "extends = './base.toml'");
    world.write("workspace/base.toml", "env.set.MARK = 'trusted'");
    finish(&mut world.sbx(&["trust", "--yes"])).success();
    let fill = "cd ~/.cache; mkdir d; echo kept >d/file; ln -s d/file link; echo own >uv/own; echo shadow >uv/index
        echo 'echo ran' >tool; chmod +x tool; touch -d @1000 tool";
    world.run(&[], fill).success();
    world.run(&["--home", "sample"], "echo note >~/note; echo edited >~/.asdfrc").success();
    world.daemon.stop();

    let stored = ["caches", "homes", "trust"].map(|name| state(&world).join(name));
    let paths = ["home".into(), "workspace".into()].into_iter().chain(stored);
    let packed: String = paths.map(|path| archive::pack(&world.top, &path)).collect();
    save_sample(
        &world,
        SAMPLE,
        &packed
            .replace(&trust_key(&world, &world.top), &trust_key(&world, Path::new(TOP)))
            .replace(&cache_key(&world), CACHE_KEY),
    );
}

fn for_each_sample(check: impl Fn(&World)) {
    for path in samples(FIRST, SAMPLE) {
        let mut world = stopped_world(Mode::User);
        let sample = load_sample(&world, &path);
        archive::unpack(
            &world.top,
            &sample.replace(&trust_key(&world, Path::new(TOP)), &trust_key(&world, &world.top)),
        );
        let caches = world.top.join(state(&world)).join("caches");
        fs::rename(caches.join(CACHE_KEY), caches.join(cache_key(&world))).unwrap();
        world.restart();
        check(&world);
    }
}

fn trust_key(world: &World, top: &Path) -> String {
    world.on_host(&format!("printf %s {}/workspace | sha256sum | head -c 64", top.display()))
}

fn cache_key(world: &World) -> String {
    world.on_host(&format!("stat --printf '%i %.9W %n' {} | sha256sum | head -c 32", world.workspace.display()))
}
