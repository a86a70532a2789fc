//! `edit_file` keeps all else about a file, has the sandbox's rights, and loses nothing.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{FlockOperation, XattrFlags};
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::files::{EditFile, ReadFile};
use sandboxd_tests::{Mode, World, in_every_mode, with_small_disk};
use serde_json::{Value, json};

use crate::support::*;

in_every_mode!(
    all_else_about_a_file_is_kept,
    it_is_refused_where_a_write_is,
    no_set_id_bit_outlives_an_edit,
    a_full_disk_leaves_the_old_content,
    edits_at_once_are_all_kept,
    a_copy_takes_only_an_edit_that_succeeds,
);

fn old_to_new(path: impl Into<Value>) -> Value {
    json!({ "path": path.into(), "old": "old", "new": "newer" })
}

fn all_else_about_a_file_is_kept(mode: Mode) {
    let world = World::new(mode);
    let alone = world.write("outside/alone", "old\n");
    world.on_host(
        r"mkdir sealed; printf 'a\r\nold\r\nz' | tee plain linked target marked sealed/f; chmod 751 plain; chmod 555 sealed
        ln linked twin; ln -s target link",
    );
    let at = |name: &str| world.workspace.join(name);
    rustix::fs::setxattr(at("marked"), "user.note", b"kept", XattrFlags::empty()).unwrap();
    let (mut wire, _) = world.sandbox(json!({ "filesystem": { "write": [alone] } }));
    let mut expected = snapshot(&world.workspace);
    expected
        .values_mut()
        .filter(|(_, content)| content.starts_with(b"a"))
        .for_each(|it| it.1 = b"a\r\nx\r\ny\r\nz".into());

    for path in ["plain", "linked", "link", "marked", "sealed/f"] {
        let edit = EditFile { path: path.into(), old: "old\n".into(), new: "x\ny\n".into(), ..EditFile::default() };
        let edited = wire.0.call(&edit).unwrap();
        assert_eq!((edited.replaced, &edited.context[..]), (1, "1:a\n2:x\n3:y\n4:z"), "{path}");
        assert_eq!(at(path).metadata().unwrap().uid(), mode.uid(), "{path}");
    }
    assert_eq!(snapshot(&world.workspace), expected);
    assert_eq!(rustix::fs::getxattr(at("marked"), "user.note", &mut [0; 8][..]), Ok(4));
    wire.call("edit_file", old_to_new(alone.to_str()));
    assert_eq!(fs::read(alone).unwrap(), b"newer\n");

    let lines = ReadFile { path: "twin".into(), start_line: Some(2), max_lines: Some(2), ..ReadFile::default() };
    let lines = wire.0.call(&lines).unwrap();
    assert_eq!((&lines.content[..], lines.next_line), ("x\r\ny\r\n", Some(4)));
}

#[test]
fn a_colleagues_file_stays_theirs() {
    let world = World::new(Mode::User);
    let path = world.write("workspace/shared", "old\n");
    world.on_host("chmod 666 shared");
    std::os::unix::fs::chown(&path, Some(4242), Some(4243)).unwrap();
    world.sandbox(json!({})).0.call("edit_file", old_to_new("shared"));
    let stat = path.metadata().unwrap();
    assert_eq!((stat.uid(), stat.gid(), fs::read(path).unwrap()), (4242, 4243, b"newer\n".into()));
    assert_eq!(snapshot(&world.workspace).len(), 1);
}

fn it_is_refused_where_a_write_is(mode: Mode) {
    let world = World::new(mode);
    let shown = world.write("shown/file", "old");
    world.on_host(&format!(
        "{GIT} init -q; mkdir -p kept .git/hooks; echo old | tee .env kept/f single locked .git/hooks/pre-commit
        chmod 444 locked
        ln -s ../shown/file ro; ln -s /proc/self/fd/0 own; ln -s loop loop"
    ));
    let filesystem = json!({ "read": [shown.parent()], "hide": [".env"], "protect": ["kept", "single"] });
    let (mut wire, _) = world.sandbox(json!({ "filesystem": filesystem }));
    inside(&mut wire, "mkfifo fifo");
    let before = snapshot(&world.workspace);
    for path in [
        "ro",
        "kept/f",
        "single",
        "locked",
        ".env",
        ".git/hooks/pre-commit",
        "own",
        "loop",
        "fifo",
        "/dev/zero",
        "kept",
    ] {
        let write = wire.refusal("write_file", json!({ "path": path, "content": "new" }));
        let edit = wire.refusal("edit_file", old_to_new(path));
        assert_eq!((edit.errno, edit.message.replacen("edit", "write", 1)), (write.errno, write.message));
    }
    assert_eq!(errno(&mut wire, "edit_file", old_to_new("missing/f")), "ENOENT");
    assert_eq!((snapshot(&world.workspace), fs::read(shown).unwrap()), (before, b"old".into()));
}

fn no_set_id_bit_outlives_an_edit(mode: Mode) {
    let world = World::new(mode);
    world.on_host(
        "printf 'an old' | tee plain linked cut; ln linked twin; ln cut cut-twin; chmod 6755 plain linked cut",
    );
    let (mut wire, _) = world.sandbox(json!({}));
    for (path, new) in [("plain", "newer"), ("linked", "newer"), ("cut", "")] {
        wire.call("edit_file", json!({ "path": path, "old": "old", "new": new }));
        assert_eq!(world.workspace.join(path).metadata().unwrap().mode() & 0o7777, 0o755, "{path}");
    }
}

fn a_full_disk_leaves_the_old_content(mode: Mode) {
    with_small_disk(mode, "workspace", |world| {
        let (mut wire, _) = world.sandbox(json!({}));
        inside(&mut wire, "echo 'old and the rest' | tee plain linked; ln linked twin");
        let before = snapshot(&world.workspace);
        for path in ["plain", "linked"] {
            let params = json!({ "path": path, "old": "old", "new": "x".repeat(300 << 10) });
            assert_eq!(errno(&mut wire, "edit_file", params), "ENOSPC");
        }
        assert_eq!(snapshot(&world.workspace), before);
    });
}

fn edits_at_once_are_all_kept(mode: Mode) {
    let world = World::new(mode);
    let text = |word: &str| String::from_iter((0..8).map(|number| format!("{word} {number}\n")));
    for name in ["plain", "linked"] {
        world.write(format!("workspace/{name}"), text("old"));
    }
    world.on_host("ln linked twin");
    // The copy comes first, while the host's files are as they were.
    for spec in [cow(), json!({})] {
        let (mut wire, _) = world.sandbox(spec);
        // All start while the files are locked, so that they meet.
        let locks = ["plain", "linked"].map(|name| File::open(world.workspace.join(name)).unwrap());
        locks.iter().for_each(|file| rustix::fs::flock(file, FlockOperation::LockExclusive).unwrap());
        let edits = (0..8).flat_map(|number| ["plain", "linked"].map(|path| (number, path))).map(|(number, path)| {
            let edit = json!({ "path": path, "old": format!("old {number}"), "new": format!("newer {number}") });
            wire.0.send("edit_file", &edit).unwrap()
        });
        let ids = Vec::from_iter(edits);
        drop(locks);
        for id in ids {
            assert_eq!(wire.0.answer(id).unwrap().get().parse::<Value>().unwrap()["replaced"], 1);
        }
        assert_eq!(inside(&mut wire, "cat plain linked"), text("newer").repeat(2).trim());
    }
}

fn a_copy_takes_only_an_edit_that_succeeds(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir d; echo old | tee d/edited untouched; chmod 750 d/edited");
    let before = snapshot(&world.workspace);
    let (mut wire, _) = world.sandbox(cow());
    let missed = wire.refusal("edit_file", json!({ "path": "untouched", "old": "older", "new": "" }));
    assert_eq!(missed.kind, ErrorKind::Conflict);
    wire.call("edit_file", old_to_new("d/edited"));
    assert_eq!((status(&world, "box"), snapshot(&world.workspace)), ("M d/edited".into(), before));
    assert_eq!(wire.call("search_files", json!({ "pattern": "newer" }))["matches"][0]["path"], "d/edited");
    sbx(&world, &["apply", "box"]);
    assert_eq!(world.on_host("stat -c %a d/edited; cat d/edited"), "750\nnewer");
}
