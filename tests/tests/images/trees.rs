//! An image's files come out as other unpackers have them.

use std::process::Command;

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::json;
use tar::EntryType;

use crate::handmade::{Layout, Tar};
use crate::stored::{as_root, contains, entries, import, run_in};

in_every_mode!(the_tree_is_umocis, a_directory_keeps_its_files, nothing_stored_has_power_on_the_host);

/// All about each file beneath /t. A directory's size and count of links depend on the filesystem.
const LIST: &str = "cd /t; export LC_ALL=C TZ=UTC
    find . -type d -exec stat -c '%n %a %u:%g %y' {} + | sort
    find . ! -type d -exec stat -c '%N %F %a %u:%g %y %h %s' {} + | sort
    find . -type f -size -4000 -exec md5sum {} + | sort";

fn list_on_host(world: &World, root: &str) -> String {
    // Its shell finds its other programs through /proc.
    let script =
        format!("mkdir -p {root}/proc; mount -t proc proc {root}/proc; exec chroot {root} /bin/busybox sh -ec \"$0\"");
    finish(Command::new("unshare").args(["--mount", "sh", "-ec", &script, LIST]).current_dir(&world.top)).success()
}

#[track_caller]
fn assert_same(ours: &str, theirs: &str) {
    let only = |one: &str, other: &str| Vec::from_iter(one.lines().filter(|line| !other.contains(line))).join("\n");
    assert!(ours == theirs, "only ours:\n{}\nonly theirs:\n{}", only(ours, theirs), only(theirs, ours));
}

fn the_tree_is_umocis(mode: Mode) {
    let world = World::with_range(mode);
    let by_hand = Tar::new()
        .file("t/late/kept/new", "written before the marker")
        .file("t/late/.wh..wh..opq", "")
        .file("t/same-layer", "a whiteout hides only what is below")
        .file("t/.wh.same-layer", "")
        .link("t/.wh.hidden-by-link", "t/.wh.same-layer")
        .file("t/.wh.never-there", "")
        .link("t/link-to-lower", "t/lower")
        .file("t/absolute/through", "1")
        .file("t/real/up/through-too", "2")
        .file("t/implied/parents/file", "3")
        .dir("t/implied/parents")
        .dir("t/implied")
        .file("t/shared/in-set-gid", "4")
        .file("/t/./slashes", "5")
        .symlink("t/out", "../../../../etc/shadow")
        // Else umoci leaves these with the time of the unpacking.
        .dir("t/late/kept")
        .dir("t");
    world.write("by-hand.tar", by_hand.end());
    as_root(
        &world,
        r#"umoci init --layout oci; umoci new --image oci:1; umoci unpack --image oci:1 b; cd b/rootfs
        mkdir -p bin t; cp /bin/busybox bin; cd t
        mkdir -p gone/deep opaque/old late/kept late/old to-file/sub real closed sticky shared
        for name in gone/deep/f opaque/old/f late/kept/old late/old/f to-file/sub/f to-dir to-link removed changed \
            hidden-by-link lower same-layer suid sgid closed/secret one $(printf 'n%.0s' {1..200}) $'caf\xe9' 'a b'
        do echo "$name" >"$name"; done
        ln one two; ln -s /t/real absolute; ln -s ../../t/real real/up; ln -s nowhere dangling; mkfifo -m 620 fifo
        chown 1000:1001 suid closed closed/secret fifo; chown 0:50 sgid shared; chown -h 65535:7 dangling
        chmod 4755 suid; chmod 2711 sgid; chmod 2775 shared; chmod 1777 sticky; chmod 0 closed/secret; chmod 500 closed
        touch -d @12345 one real; cd ../../..; umoci repack --refresh-bundle --image oci:1 b; cd b/rootfs/t

        rm -r gone removed to-file to-dir to-link; echo file >to-file; mkdir to-dir; echo in >to-dir/f; ln -s one to-link
        echo more >>changed; chown 33:33 sticky; echo new >closed/new
        cd ../../..; umoci repack --image oci:1 b
        mkdir fresh; echo fresh >fresh/f; umoci insert --opaque --image oci:1 fresh /t/opaque
        umoci raw add-layer --image oci:1 by-hand.tar
        umoci unpack --image oci:1 theirs; chmod -R a+rX oci"#,
    );
    assert_eq!(import(&world, "oci", "sample").get("warnings"), None);
    let ours = run_in(&world, "sample", LIST);
    assert_same(&ours, &list_on_host(&world, "theirs/rootfs"));
    for line in ["./suid regular file 4755 1000:1001", "./late/kept/new", "./opaque/f"] {
        contains(ours.replace('\'', ""), line);
    }
}

/// A tree with what the formats of tar write in different ways.
const AWKWARD: &str = r#"mkdir -p root/bin root/t; cp /bin/busybox root/bin; cd root/t
    long=$(printf 'long%.0s' {1..50}); mkdir -p $long/$long; echo deep >$long/$long/$long; ln -s $long/$long/$long link
    ln $long/$long/$long hard; echo odd >$'caf\xe9\nline'; mkfifo fifo; : >empty
    for part in $(seq 0 39); do echo $part | dd of=sparse bs=32k seek=$part status=none; done; truncate -s 1500k sparse
    truncate -s 20G hollow; echo old >old; chmod 4750 hard; find . -exec touch -h -d @5000 {} +; touch -d @-5000 old"#;

#[test]
fn each_format_of_tar_is_read() {
    let world = World::new(Mode::User);
    as_root(&world, &format!("{AWKWARD}; chown 40000:50000 empty"));
    let theirs = list_on_host(&world, "root");
    for format in ["gnu", "posix --sparse-version=0.0", "posix --sparse-version=0.1", "posix --sparse-version=1.0"] {
        as_root(&world, &format!("tar -C root -cSf root.tar --format={format} ."));
        assert!(import(&world, "root.tar", "sample")["size"].as_u64().unwrap() < 10 << 20, "{format}");
        assert_same(&run_in(&world, "sample", LIST), &theirs);
    }
}

fn a_directory_keeps_its_files(mode: Mode) {
    sandboxd_tests::unshare_mounts();
    let world = World::with_range(mode);
    as_root(&world, &format!("{AWKWARD}; touch -d @1.5 empty"));
    let theirs = list_on_host(&world, "root");
    // All but one are the caller's, and both kinds are root's in the image.
    let uid = mode.uid();
    as_root(&world, &format!("chown -hR {uid}:{uid} root; chmod 4750 root/t/hard; chown 0:0 root/t/old"));
    as_root(&world, "mkdir root/mnt; mount -t tmpfs tmpfs root/mnt; touch root/mnt/other; ln -s /etc root/out");
    let (first, second) = (import(&world, "root", "sample"), import(&world, "root", "again"));
    as_root(&world, "umount root/mnt");
    assert_eq!(first["image_id"], second["image_id"]);
    assert_same(&run_in(&world, "sample", LIST), &theirs);
    let upper = entries(&world, "layers")[0].join("upper");
    assert!(upper.join("mnt").is_dir() && !upper.join("mnt/other").exists() && upper.join("out").is_symlink());
}

#[test]
fn a_directory_of_range_ids_gets_its_users_back() {
    let world = World::with_range(Mode::Rootless);
    let id = sandboxd_tests::RANGE + 32;
    as_root(
        &world,
        &format!("mkdir -p root/bin; cp /bin/busybox root/bin; install -o {id} -g {id} /dev/null root/www"),
    );
    import(&world, "root", "sample");
    assert_eq!(run_in(&world, "sample", "stat -c %u:%g /www /bin"), "33:33\n0:0");
}

fn nothing_stored_has_power_on_the_host(mode: Mode) {
    let world = World::with_range(mode);
    let capability = [1, 0, 0, 2, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let marked = |tar: Tar, name: &str| {
        tar.entry(EntryType::Regular, &format!("suid-{name}"), b"", |header| header.set_mode(0o6755))
            .pax("SCHILY.xattr.security.capability", capability)
            .pax("SCHILY.xattr.user.note", "two\nlines")
            .file(&format!("capable-{name}"), "")
            .pax("SCHILY.xattr.user.overlay.opaque", "y")
            .pax("SCHILY.xattr.trusted.overlay.opaque", "y")
            .dir("bin")
            .entry(EntryType::Regular, &format!("high-{name}"), b"", |header| header.set_uid(70_000))
            .entry(EntryType::Char, &format!("dev/{name}"), b"", |_| {})
            .link(&format!("dev/{name}-too"), &format!("dev/{name}"))
    };
    let layers = [marked(Tar::with_busybox(), "bottom").end(), marked(Tar::new(), "top").end()];
    let warnings = import(&world, Layout::of(&world, "oci", &layers), "sample")["warnings"].take();
    for it in ["file capabilities of 2 files", "attributes of 2 files", "2 files is above 65535"] {
        contains(&warnings, it);
    }

    assert_eq!(as_root(&world, "find daemon/state -type f -perm /6000 '(' -uid 0 -o -gid 0 ')' -o -type c"), "");
    let attribute = |path: &std::path::Path, name: &str| {
        let mut value = [0; 64];
        rustix::fs::lgetxattr(path, name, &mut value[..]).ok().map(|length| value[..length].to_vec())
    };
    for path in as_root(&world, "find daemon/state/users/*/images -name 'capable-*' -o -name bin").lines() {
        let path = world.top.join(path);
        for name in ["security.capability", "user.overlay.opaque", "trusted.overlay.opaque"] {
            assert_eq!(attribute(&path, name), None, "{name} of {path:?}");
        }
        assert_eq!(attribute(&path, "user.note"), path.is_file().then(|| b"two\nlines".to_vec()));
    }
    assert_eq!(run_in(&world, "sample", "stat -c '%a %u' /suid-top /high-top"), "6755 0\n644 65534");
}

#[test]
fn without_a_range_all_is_roots_until_it_is_imported_again() {
    let mut world = World::new(Mode::Rootless);
    let top = Tar::new().entry(EntryType::Regular, "owned", b"", |header| header.set_uid(33));
    let layout = Layout::of(&world, "oci", &[Tar::with_busybox().end(), top.end()]);
    let warnings = import(&world, &layout, "sample")["warnings"].take();
    for word in ["/etc/subuid", "uidmap"] {
        contains(&warnings, word);
    }
    assert_eq!(run_in(&world, "sample", "stat -c %u /owned"), "0");

    sandboxd_tests::give_user_a_range();
    world.restart();
    contains(
        finish(&mut world.sbx(&["run", "--image", "sample", "--", "/bin/busybox"])).stderr,
        "pull or import it again",
    );
    assert_eq!(import(&world, &layout, "sample").get("warnings"), None);
    assert_eq!(run_in(&world, "sample", "stat -c %u /owned"), "33");
    world.connect().call("prune", json!({}));
    assert_eq!(entries(&world, "layers").len(), 2);
}

#[test]
fn an_image_can_have_as_many_layers_as_the_limit() {
    let world = World::new(Mode::User);
    let upper = (2..=254).map(|number| Tar::new().file("top", number.to_string()).file(&format!("all/{number}"), ""));
    let layers = Vec::from_iter([Tar::with_busybox()].into_iter().chain(upper).map(Tar::end));
    import(&world, Layout::of(&world, "oci", &layers), "sample");
    assert_eq!(run_in(&world, "sample", "echo $(cat /top) $(ls /all | wc -l)"), "254 253");
}
