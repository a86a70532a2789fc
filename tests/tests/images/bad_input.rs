//! A malformed or hostile image gets a clear error, touches nothing outside, and leaves the store as it was.

use std::fs;
use std::path::PathBuf;

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, World, in_every_mode};
use serde_json::{Value, json};
use tar::EntryType;

use crate::handmade::{Layout, Tar, config, digest, gzip};
use crate::stored::{as_root, contains, import, refused_import, run_in, snapshot};

in_every_mode!(no_entry_reaches_outside);

/// A world with one image stored.
struct Check {
    world: World,
    before: String,
}

impl Check {
    fn new(mode: Mode) -> Self {
        let world = World::with_range(mode);
        import(&world, Layout::of(&world, "good", &[Tar::new().file("good", "").end()]), "good");
        Self { before: snapshot(&world), world }
    }

    #[track_caller]
    fn refuses(&self, path: PathBuf, kind: ErrorKind, words: &str) {
        let error = refused_import(&self.world, path);
        contains(&error, words);
        assert_eq!(error.kind, kind, "{error}");
        assert_eq!(snapshot(&self.world), self.before, "{error}");
    }

    #[track_caller]
    fn refuses_file(&self, content: impl AsRef<[u8]>, kind: ErrorKind, words: &str) {
        self.refuses(self.world.write("bad.tar", content), kind, words);
    }
}

fn no_entry_reaches_outside(mode: Mode) {
    let check = Check::new(mode);
    let (world, canary) = (&check.world, check.world.write("outside/canary", "alive"));
    as_root(world, "chmod 777 outside; chmod 666 outside/canary");
    let look = || as_root(world, "stat -c '%n %a %u %h %s %z' outside outside/*");
    let (before, outside) = (look(), canary.parent().unwrap().to_str().unwrap());
    let climb = format!("{}{outside}", "../".repeat(12));
    let cases = [
        (Tar::new().file(&format!("{climb}/canary"), "dead"), "a name with `..`"),
        (Tar::new().link("link", &format!("{climb}/canary")), "a name with `..`"),
        (Tar::new().link("link", &format!("{outside}/canary")), "which is not in the image"),
        (Tar::new().symlink("out", outside).file("out/canary", "dead"), "the link `out` leads nowhere"),
        (Tar::new().symlink("out", &climb).dir("out/new"), "the link `out` leads nowhere"),
        (Tar::new().symlink("out", outside).link("link", "out/canary"), "which is not in the image"),
        (Tar::new().file("file", "").file("file/beneath", ""), "`file` is not a directory"),
        (Tar::new().entry(EntryType::Block, "disk", b"", |_| {}), "`disk`: an image can have no device node"),
        (Tar::new().entry(EntryType::Char, "etc/whiteout", b"", |_| {}), "no device node outside /dev"),
        (Tar::new().file("a/.wh...", ""), "a whiteout must name a file"),
        (Tar::new().symlink(".", outside), "the root must be a directory"),
    ];
    let base = Tar::new().file("base", "").end();
    for (tar, words) in cases {
        let tar = tar.end();
        check.refuses_file(&tar, ErrorKind::InvalidParams, words);
        check.refuses(Layout::of(world, "oci", &[base.clone(), tar]), ErrorKind::InvalidParams, words);
    }

    // These are valid, and mean paths in the image.
    let links = Tar::new().symlink("out", outside).symlink("file", canary.to_str().unwrap()).symlink("dir", outside);
    let top = Tar::new().file("out/.wh.canary", "").file("out/.wh..wh..opq", "").link("hard", "file");
    let top = top.file("file", "dead").dir("dir").file(&format!("{outside}/canary"), "dead");
    import(world, Layout::of(world, "oci", &[links.end(), top.end()]), "valid");
    assert_eq!((look(), fs::read_to_string(&canary).unwrap()), (before, "alive".to_owned()));
}

#[test]
fn each_limit_is_named() {
    let check = Check::new(Mode::User);
    let refuses = |content: Vec<u8>, words| check.refuses_file(content, ErrorKind::LimitExceeded, words);
    let declared = |kind, size| Tar::new().dir("etc").entry(kind, "large", b"", |header| header.set_size(size)).0;
    refuses(gzip(&declared(EntryType::Regular, 1 << 30)), "limit of 200 times its size plus 256 MiB");
    refuses(declared(EntryType::Regular, 1 << 40), "limit of 128 GiB");
    refuses(Tar::new().pax("GNU.sparse.size", (1_u64 << 60).to_string()).file("hollow", "").end(), "limit of 128 GiB");
    refuses(declared(EntryType::XHeader, 1 << 30), "headers are larger than the limit of 1 MiB");
    refuses(declared(EntryType::GNULongName, 1 << 30), "headers are larger than the limit of 1 MiB");
    refuses(Tar::new().pax("path", "d/".repeat(300)).dir("deep").end(), "limit of 256 names");
    refuses(Tar::new().symlink("loop", "loop").file("loop/file", "").end(), "limit of 40 links");
    refuses(b"\x28\xb5\x2f\xfd\x00\xa8".to_vec(), "zstd window is larger than the limit of 128 MiB");

    // No header announces these zeros, which come after the tar's end.
    check.world.write("start", Tar::new().dir("etc").end());
    check.world.write("whiteouts", Tar::new().file(".wh.file", "").0.repeat(1000));
    as_root(
        &check.world,
        "head -c 32M /dev/zero | zstd -q >zeros.zst; (zstd -c start; for _ in {1..200}; do cat zeros.zst; done) >bytes.zst
        for _ in {1..40}; do cat whiteouts; done | zstd -q >entries.zst",
    );
    check.refuses("bytes.zst".into(), ErrorKind::LimitExceeded, "decompression bomb");
    check.refuses("entries.zst".into(), ErrorKind::LimitExceeded, "more entries than the limit");

    let layers = vec![Tar::new().end(); 255];
    check.refuses(
        Layout::of(&check.world, "oci", &layers),
        ErrorKind::LimitExceeded,
        "255 layers, and the limit is 254",
    );
    check.world.write("oci/index.json", " ".repeat(9 << 20));
    check.refuses("oci".into(), ErrorKind::LimitExceeded, "limit of 8 MiB");
}

#[test]
fn damage_is_found() {
    let check = Check::new(Mode::User);
    let (world, invalid) = (&check.world, ErrorKind::InvalidParams);
    let tars = [Tar::new().file("base", "").end(), Tar::new().file("etc/top", "top ".repeat(999)).end()];
    let (layout, zipped) = (Layout::new(world, "oci"), gzip(&tars[1]));
    let image = |config: &Value, top: &[u8]| {
        layout.finish(&[layout.manifest(config, &[layout.layer(&tars[0]), layout.layer(top)])])
    };
    for top in [&zipped, &tars[1]] {
        let (path, blob) = (image(&config(&tars), top), layout.blob_path(&layout.layer(top)));
        world.write(&blob, &top[..top.len() / 2]);
        check.refuses(path.clone(), invalid, "layer 2 of 2: it is damaged: its digest is");
        fs::remove_file(&blob).unwrap();
        check.refuses(path, ErrorKind::NotFound, "it lacks blobs/sha256/");
    }
    check.refuses(image(&config(&tars), &zipped[..40]), invalid, "it ends too soon");
    check.refuses(image(&config(&tars), &gzip(&tars[0])), invalid, "and the configuration says");
    check.refuses(image(&config(&tars[..1]), &zipped), invalid, "manifest has 2 layers, and its configuration 1");
    check.refuses(image(&json!({ "os": 1 }), &zipped), invalid, "configuration is malformed");
    let mut escaping = config(&tars);
    escaping["config"] = json!({ "User": "\x1b[2J" });
    check.refuses(image(&escaping, &zipped), invalid, "a control character");
    for (key, value) in [("architecture", "s390x"), ("os", "windows")] {
        let mut other = config(&tars);
        other[key] = json!(value);
        contains(refused_import(world, image(&other, &zipped)), value);
        check.refuses(image(&other, &zipped), ErrorKind::Unsupported, "and this machine is linux/");
    }
    let path = image(&config(&tars), &zipped);
    let config_blob = layout.blob_path(&json!({ "digest": digest(config(&tars).to_string().as_bytes()) }));
    world.write(&config_blob, "{}");
    check.refuses(path.clone(), invalid, "is damaged: its digest is");
    as_root(world, &format!("ln -sf $PWD/good/index.json {}", config_blob.display()));
    check.refuses(path, invalid, "a link leads out of the layout");
    let climbing = json!({ "digest": "sha256:../../../good/index.json", "size": 1 });
    check.refuses(layout.finish(&[climbing]), ErrorKind::Unsupported, "is not a SHA-256 digest");

    // A root tarball has no digest to go by.
    for cut in [&tars[1][..1000], &tars[1][..tars[1].len() - 1024], &zipped[..zipped.len() - 4], b""] {
        check.refuses_file(cut, invalid, "it ends too soon");
    }
    check.refuses_file("text ".repeat(999), invalid, "it is not a tar file");
    check.refuses_file(Tar::new().dir("etc").entry(EntryType::XHeader, "x", b"99 a=b\n", |_| {}).end(), invalid, "pax");
    let overlapping = Tar::new().pax("GNU.sparse.size", "9").pax("GNU.sparse.map", "0,2,1,2").file("sparse", "abcd");
    check.refuses_file(overlapping.end(), invalid, "the map of a sparse file");
}

#[test]
fn a_path_is_opened_with_the_callers_rights() {
    let check = Check::new(Mode::User);
    as_root(&check.world, "mkdir root; install -m 600 /dev/null root/secret; mkfifo -m 666 fifo");
    check.refuses("root/secret".into(), ErrorKind::Io, "permission denied");
    check.refuses("root".into(), ErrorKind::Io, "read `./secret`: permission denied; have its owner make a tar");
    check.refuses("missing".into(), ErrorKind::Io, "no such file");
    check.refuses("fifo".into(), ErrorKind::InvalidParams, "neither a file nor a directory");
    contains(check.world.connect().refusal("import_image", json!({ "path": "images", "name": "a" })), "absolute");
}

#[test]
fn the_cost_of_unpacking_is_bounded() {
    let check = Check::new(Mode::User);
    let refuses = |tars: &[Vec<u8>], words| {
        let layout = Layout::new(&check.world, "oci");
        let blobs = Vec::from_iter(tars.iter().map(|tar| layout.layer(&gzip(tar))));
        check.refuses(layout.finish(&[layout.manifest(&config(tars), &blobs)]), ErrorKind::LimitExceeded, words);
    };
    // Each link to another name of a lower file makes a copy of it.
    let zeros = Tar::new().file("zeros", vec![0; 8 << 20]);
    let names = (0..40).fold(zeros.clone(), |tar, number| tar.link(&format!("a{number}"), "zeros"));
    let copies = (0..40).fold(Tar::new(), |tar, number| tar.link(&format!("b{number}"), &format!("a{number}")));
    refuses(&[names.end(), copies.end()], "decompression bomb");
    // Each of these stays within its own layer's limit.
    refuses(&vec![zeros.end(); 40], "decompression bomb");

    let detour = |to: &str| format!("{}{to}", "a/../".repeat(800));
    let link = |tar: Tar, number| tar.symlink(&format!("l{number}"), &detour(&format!("l{}", number + 1)));
    let maze = (0..39).fold(Tar::new().dir("a").dir("l39"), link);
    refuses(&[(0..30).fold(maze, |tar, number| tar.file(&format!("l0/{number}"), "")).end()], "steps through links");
}

#[test]
fn no_image_can_stand_in_for_another() {
    let world = World::new(Mode::User);
    let [a, b, c] = [Tar::with_busybox().file("gone", ""), Tar::new().file("b", ""), Tar::new().file(".wh.gone", "")];
    let tars = [a.end(), b.end(), c.end()];
    import(&world, Layout::of(&world, "base", &tars[..2]), "base");
    // Its bottom diff id is the chain id of the base's two layers.
    let chain = format!("{} {}", digest(&tars[0]), digest(&tars[1])).into_bytes();
    refused_import(&world, Layout::of(&world, "forged", &[chain, tars[2].clone()]));
    import(&world, Layout::of(&world, "real", &tars), "real");
    assert_eq!(run_in(&world, "real", "test ! -e /gone; echo /b*"), "/b /bin");

    let pinned = json!({ "path": world.top.join("base"), "name": format!("real@{}", digest(b"")) });
    contains(world.connect().refusal("import_image", pinned), "import it under a tag");
}
