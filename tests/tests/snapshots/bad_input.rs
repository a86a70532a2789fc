//! What is wrong is named, and changes nothing.

use std::fs;

use sandboxd_tests::{Mode, World};

use crate::support::{KEEP_BUSY, count_layers, exec, record, refuses, sbx, store, world};

#[test]
fn a_wrong_name_or_a_snapshot_of_another_kind_is_refused() {
    let world = world(Mode::User);
    for (name, flags) in [("plain", ""), ("copy", "--cow"), ("image", "--image small"), ("private", "--no-workspace")] {
        sbx(&world, &format!("create --name {name} {flags}"));
        sbx(&world, &format!("snapshot {name} of-{name}"));
        exec(&world, name, "touch /tmp/mark");
    }
    for (words, cause) in [
        ("snapshot plain of-plain", "is named `of-plain` already"),
        ("snapshot plain ../up", "cannot name a snapshot"),
        ("snapshot plane", "did you mean `plain`?"),
        ("restore plain of-plane", "did you mean `of-plain`?"),
        ("snapshots rm ../records", "no snapshot has the id or name"),
        ("fork plain --name copy", "is named `copy` already"),
        ("restore plain of-image", "it is of the image sha256:"),
        ("restore image of-plain", "`sbx create --from of-plain`"),
        ("restore plain of-copy", "it is of a copy of"),
        ("restore copy of-plain", "it holds no workspace"),
        ("restore copy of-private", "it is of a private workspace"),
        ("run --from of-copy --workspace /usr true", "and not of a copy of /usr"),
        ("run --from of-plain --root true", "and not of a copy of the host's system"),
    ] {
        refuses(&world, words, cause);
    }
    ["plain", "copy", "image", "private"].iter().for_each(|name| _ = exec(&world, name, "test -e /tmp/mark"));
    assert_eq!((sbx(&world, "snapshots -q").lines().count(), sbx(&world, "ls -q").lines().count()), (4, 4));
}

#[test]
fn a_missing_workspace_is_named() {
    let mut world = World::new(Mode::User);
    sbx(&world, "create --name box --cow");
    exec(&world, "box", "echo 1 >a");
    sbx(&world, "snapshot box one");
    exec(&world, "box", "echo 2 >a");
    let (home, workspace) = (world.home.clone(), world.workspace.clone());
    fs::rename(&workspace, home.join("moved")).unwrap();
    world.workspace = home.join("moved");
    let missing = format!("its workspace {} is missing", workspace.display());
    ["run --from one true", "restore box one"].iter().for_each(|words| refuses(&world, words, &missing));
    assert!(sbx(&world, "snapshots").contains(&missing));
    ["snapshot box", "fork box"].iter().for_each(|words| refuses(&world, words, "open the workspace"));
    fs::rename(&world.workspace, &workspace).unwrap();
    world.workspace = workspace;
    assert_eq!((exec(&world, "box", "cat a"), sbx(&world, "run --from one cat a")), ("2".into(), "1".into()));
}

#[test]
fn a_snapshot_that_cannot_be_read_says_why_and_loses_nothing() {
    let world = World::new(Mode::User);
    sbx(&world, "create --name box --cow");
    exec(&world, "box", "echo 1 >a");
    sbx(&world, "snapshot box one");
    sbx(&world, "rm --discard box");
    sbx(&world, "prune");
    let (path, layers) = (record(&world, "one"), count_layers(&world));
    let whole = fs::read_to_string(&path).unwrap();
    for (content, cause) in [
        (whole.replace("\"version\":1", "\"version\":2"), "from a later release"),
        (whole.replace("\"history\":\"", "\"history\":\"../"), "damaged"),
        (String::new(), "damaged"),
    ] {
        fs::write(&path, content).unwrap();
        refuses(&world, "run --from one true", cause);
        assert!(sbx(&world, "snapshots").contains(cause) && sbx(&world, "df").contains("one"));
        sbx(&world, "prune");
        assert_eq!(count_layers(&world), layers);
    }
    fs::write(&path, whole).unwrap();
    assert_eq!(sbx(&world, "run --from one cat a"), "1");
    fs::remove_dir_all(fs::read_dir(store(&world).join("layers")).unwrap().next().unwrap().unwrap().path()).unwrap();
    refuses(&world, "run --from one true", "is missing");
    sbx(&world, "snapshots rm one");
    assert_eq!(sbx(&world, "snapshots -q"), "");
}

#[test]
fn a_tree_that_is_too_deep_fails_the_snapshot_and_not_the_sandbox() {
    let world = World::new(Mode::User);
    sbx(&world, "create --name box");
    let deep = "/tmp/".to_owned() + &"d/".repeat(300);
    exec(&world, "box", &format!("mkdir -p {deep}"));
    refuses(&world, "snapshot box", "directories deep");
    assert_eq!(count_layers(&world), 0);
    let long = "for level in $(seq 17); do name=$(printf %0255d 0); mkdir $name; cd -P $name; done; touch a; ln a b";
    exec(&world, "box", &format!("rm -r /tmp/d; cd /tmp; bash -c '{long}'"));
    refuses(&world, "snapshot box", "is a hard link");
    exec(&world, "box", "rm -r /tmp/0*");
    sbx(&world, "snapshot box");
}

#[test]
fn holes_are_neither_copied_nor_compared() {
    let world = World::new(Mode::User);
    sbx(&world, "create --name box --cow");
    exec(&world, "box", &format!("truncate -s 8T a /tmp/a; touch -r a b; {KEEP_BUSY}"));
    sbx(&world, "snapshot box");
    sbx(&world, "snapshot box");
    exec(&world, "box", "for it in a /tmp/a; do echo 1 | dd of=$it bs=1M seek=4M conv=notrunc; touch -r b $it; done");
    let read = "for it in a /tmp/a; do dd if=$it bs=2 skip=2048G count=1; done";
    assert_eq!(exec(&world, &sbx(&world, "fork box"), read), "1 1");
}

#[test]
fn a_sandbox_that_could_not_start_again_goes_on() {
    let world = World::new(Mode::User);
    world.on_host("touch ../file; ln -s file ../link");
    let granted = world.top.join("link");
    sbx(&world, &format!("create --name box --cow --ro {}", granted.display()));
    exec(&world, "box", "echo 1 >a");
    fs::remove_file(granted).unwrap();
    refuses(&world, "fork box", "link");
    exec(&world, "box", "true");
    sbx(&world, "snapshot box one");
    assert_eq!((exec(&world, "box", "cat a"), sbx(&world, "run --from one cat a")), ("1".into(), "1".into()));
}
